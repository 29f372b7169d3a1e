"""`oarlock train solver.prototxt`, with the flags of `caffe train`."""

import argparse
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from oarlock.base.errors import ArgumentError
from oarlock.cli.caffe_flags import add_common_flags, add_flag, file_of, gpu_numbers, listed

if TYPE_CHECKING:
    from oarlock.compat.caffe import Solver

_EFFECTS = ("stop", "snapshot", "none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser, "solver", "a Caffe solver's .prototxt")
    add_flag(parser, "snapshot", "a .solverstate to resume from", metavar="FILE")
    for name, default in (("sigint", "stop"), ("sighup", "snapshot")):
        help = f"what {name.upper()} does (default: {default})"
        add_flag(parser, f"{name}_effect", help, choices=_EFFECTS, default=default)


def run(options: argparse.Namespace) -> int:
    from oarlock import distributed
    from oarlock.compat.caffe import Solver
    from oarlock.compat.caffe.settings import settings_of

    if options.snapshot and options.weights:
        raise ArgumentError("Give -snapshot to resume or -weights to fine-tune, and not both.")
    distributed.initialize()
    settings = settings_of(file_of(options, "solver"))
    given = settings.message
    given.train_state.stage.extend(listed(options.stage))
    if options.level is not None:
        given.train_state.level = options.level
    if options.snapshot or options.weights:
        given.weights[:] = listed(options.weights)
    if options.gpu:
        given.solver_mode = given.GPU
    solver = Solver(settings, devices=_devices(options) if options.gpu else None)
    effects = {"SIGINT": options.sigint_effect, "SIGHUP": options.sighup_effect, "SIGTERM": "stop"}
    with _Signals(solver).handled(effects) as signals:
        solver.solve(options.snapshot, signals)
    return 128 + signals.stopped_by if signals.stopped_by else 0


def _devices(options: argparse.Namespace) -> Any:
    import jax

    from oarlock.backend.device import is_cpu

    numbers, devices = gpu_numbers(options), jax.devices()
    if is_cpu():
        return None
    if numbers and max(numbers) >= len(devices):
        raise ArgumentError(f"-gpu names GPU {max(numbers)}, but JAX has {len(devices)}.")
    return "all" if numbers is None else [devices[at] for at in numbers]


class _Signals:
    """A handler that does what signals have asked for, between two iterations."""

    def __init__(self, solver: "Solver") -> None:
        self._solver = solver
        self._wants_snapshot = False
        self.stopped_by = 0

    @contextmanager
    def handled(self, effects: Mapping[str, str]) -> Iterator["_Signals"]:
        with ExitStack() as stack:
            for name, effect in effects.items():
                number = getattr(signal, name, None)
                # Under nohup a signal is ignored, and must stay so.
                if number is None or signal.getsignal(number) is signal.SIG_IGN:
                    continue
                if threading.current_thread() is threading.main_thread():
                    notes = {"stop": self._note_stop, "snapshot": self._note_snapshot}
                    earlier = signal.signal(number, notes.get(effect, signal.SIG_IGN))
                    stack.callback(signal.signal, number, earlier)
            yield self

    def _note_stop(self, number: int, frame: object) -> None:
        if number == self.stopped_by == signal.SIGINT:
            raise KeyboardInterrupt
        self.stopped_by = number

    def _note_snapshot(self, number: int, frame: object) -> None:
        self._wants_snapshot = True

    def __call__(self, event: object) -> None:
        from oarlock.trainer import BeginIteration, StopTraining

        if isinstance(event, BeginIteration) and event.batch_id % self._solver.param.iter_size == 0:
            if self._wants_snapshot:
                self._wants_snapshot = False
                self._solver.snapshot()
            if self.stopped_by:
                raise StopTraining
