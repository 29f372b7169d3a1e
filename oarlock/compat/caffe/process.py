"""What pycaffe sets for the whole process, and where lines are printed."""

import sys
import time

import numpy as np

from oarlock.backend.device import is_cpu, platform
from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.ranks import is_root, rank, world_size

_seeds: np.random.SeedSequence | None = None
_is_quiet = False


def say(line: str) -> None:
    """Print a line of the log, on the root process alone."""
    if is_root() and not _is_quiet:
        print(line, flush=True)


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Set the least severity that is logged. From 1 on, the solvers' lines are left out.

    The lines go to standard output, whatever `stderr` is.
    """
    global _is_quiet
    _is_quiet = whole_number("level", level, least=0) > 0


def log(message: str) -> None:
    """Add a line to the log."""
    say(str(message))


def notify(line: str) -> None:
    """Print a notice, apart from a program's output."""
    if is_root():
        print(line, file=sys.stderr, flush=True)


def device_notice(wants_gpu: bool) -> str | None:
    """What to say if JAX's device is not of the type that was asked for."""
    backend = platform()
    if wants_gpu and backend == "cpu":
        return "The GPU was asked for, but JAX has none, so this runs on the CPU."
    if not wants_gpu and backend != "cpu":
        return f"The CPU was asked for, but this runs on the {backend}. Set JAX_PLATFORMS=cpu."
    return None


def set_mode_cpu() -> None:
    """JAX chooses the device. This says so if that is not the CPU."""
    if notice := device_notice(wants_gpu=False):
        notify(notice)


def set_mode_gpu() -> None:
    """JAX chooses the device. This says so if that is the CPU."""
    if notice := device_notice(wants_gpu=True):
        notify(notice)


def set_device(device_id: int) -> None:
    """JAX uses the first device that it sees. This says so if another is asked for."""
    if whole_number("device_id", device_id, least=0) and not is_cpu():
        notify(f"This runs on JAX's first device. To choose, set CUDA_VISIBLE_DEVICES={device_id}.")


def set_random_seed(seed: int) -> None:
    """Make the nets and solvers repeatable that are made from now on with no seed of their own."""
    global _seeds
    _seeds = np.random.SeedSequence(whole_number("seed", seed, least=0))


def has_nccl() -> bool:
    """False: JAX sums the gradients of several devices. See the solvers' `devices`."""
    return False


def solver_count() -> int:
    """The number of processes that train together, as `oarlock launch` has started them."""
    return world_size()


def solver_rank() -> int:
    """This process's number among them."""
    return rank()


def set_solver_count(count: int) -> None:
    """Refuses any but the present number, since `oarlock launch` starts the processes."""
    _keep("solver_count", count, solver_count())


def set_solver_rank(rank: int) -> None:
    """Refuses any but the present rank, since `oarlock launch` gives them out."""
    _keep("solver_rank", rank, solver_rank())


def set_multiprocess(multiprocess: bool) -> None:
    """Has no effect, since a process never holds several ranks."""


def _keep(name: str, given: int, present: int) -> None:
    if given != present:
        raise ArgumentError(
            f"{name} is {present}, and cannot become {given}. To train on several devices, give "
            "the solver devices=, or start the script with oarlock launch."
        )


class Timer:
    """A stopwatch: `start()`, `stop()`, and then `ms`."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Start from zero, unless it is running."""
        if self._began is None:
            self._began = time.perf_counter()

    def stop(self) -> None:
        """Stop, if it is running."""
        if self._began is not None:
            self._seconds, self._began = time.perf_counter() - self._began, None

    @property
    def ms(self) -> float:
        """The milliseconds from the latest start to its stop. Reading stops it."""
        self.stop()
        return 1000 * self._seconds


def seed_or_new(seed: int | None) -> int:
    """`seed`, or one for this net. Processes that train together must draw the same numbers."""
    if seed is not None:
        return whole_number("seed", seed, least=0)
    if _seeds is None and world_size() > 1:
        set_random_seed(0)
    sequence = np.random.SeedSequence() if _seeds is None else _seeds.spawn(1)[0]
    return int(sequence.generate_state(1)[0])
