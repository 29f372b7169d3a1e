"""What pycaffe sets for the whole process, and where lines are printed."""

import sys

import numpy as np

from oarlock.backend.device import is_cpu, platform
from oarlock.base.checks import whole_number
from oarlock.base.ranks import is_root, world_size

_seeds: np.random.SeedSequence | None = None


def say(line: str) -> None:
    """Print a line of the log, on the root process alone."""
    if is_root():
        print(line, flush=True)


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


def seed_or_new(seed: int | None) -> int:
    """`seed`, or one for this net. Processes that train together must draw the same numbers."""
    if seed is not None:
        return whole_number("seed", seed, least=0)
    if _seeds is None and world_size() > 1:
        set_random_seed(0)
    sequence = np.random.SeedSequence() if _seeds is None else _seeds.spawn(1)[0]
    return int(sequence.generate_state(1)[0])
