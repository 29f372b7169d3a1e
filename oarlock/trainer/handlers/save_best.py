"""Keeping the best weights in a file."""

import itertools
import secrets
import warnings
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike, file_errors
from oarlock.base.ranks import is_root
from oarlock.base.runs import entries
from oarlock.base.urls import Location, as_location, uploaded
from oarlock.parameters.files import read_notes, write_weights
from oarlock.trainer.events import BaseEvent, BeginTraining, EndPass, TestResult
from oarlock.trainer.handlers.monitor import Mode, Monitor, Source

_RUN = "oarlock.run"
_UNMARKED = ""


class SaveBest(Monitor):
    """Writes the weights that were tested to a `.safetensors` file whenever a result is the best.

    The run's own file is replaced atomically. Any other file at `path` is moved aside with a
    warning, as from `best.safetensors` to `best.1.safetensors`, since scores are compared only
    within a run.

    Args:
        path: The file, or an fsspec URL.
        monitor: "cost", or the name of a metric.
        min_delta: A result must beat the best by more than this.
        mode: "min" or "max". None goes by the name, and refuses one that does not tell.
        source: "test" watches each `TestResult`, and "train" each `EndPass`.
        reader: The name of the test reader to watch, if `train()` has several. None is the first.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
        >>> best = handlers.SaveBest("best.safetensors")
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train(samples, model, pool, 3, test_data_reader=samples, event_handler=best)
        >>> trainer.test(samples, model, parameters.load("best.safetensors")).cost == best.best
        True
    """

    _run: str

    def __init__(
        self,
        path: PathLike,
        monitor: str = "cost",
        *,
        min_delta: float = 0.0,
        mode: Mode = None,
        source: Source = "test",
        reader: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, source, min_delta, reader)
        self._path = as_location(path).absolute()
        if self._path.suffix.lower() != ".safetensors":
            raise ArgumentError(f"SaveBest needs a path that ends in .safetensors, got {path}.")

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        goes_on = isinstance(event, BeginTraining) and self.best is not None
        if goes_on and is_root() and self._holds_another_file():
            warnings.warn(
                f"{self._path} no longer holds this run's best weights, of step {self.best_step}. "
                "If another run's SaveBest took the name, it moved them to a numbered file beside "
                "it. Give each run a path of its own.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        """It holds the mark by which the run knows its own file."""
        return {**super().state_dict(), "run": self._run}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        super().load_state_dict(state)
        if state["watches"] == self._watches() and (run := _run_of_state(state)) is not None:
            self._run = run

    def _fit(self, state: Any) -> int:
        fit = super()._fit(state)
        # The file outweighs any setting.
        if fit and (run := _run_of_state(state)) is not None and run == _run_of_file(self._path):
            return fit + len(self._settings()) + 1
        return fit

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        if improved:
            # Fetching weights can need every process.
            weights = dict(event.averaged_parameters)
            if is_root():
                if self._holds_another_file():
                    self._move_aside()
                with uploaded(self._path) as local:
                    write_weights(weights, local, {_RUN: self._run})

    def _forget(self) -> None:
        super()._forget()
        # The mark is in the file, since after a kill that may be newer than the checkpoint.
        self._run = secrets.token_hex(8)

    def _holds_another_file(self) -> bool:
        with file_errors("read", self._path):
            return self._path.is_file() and _run_of_file(self._path) != self._run

    def _move_aside(self) -> None:
        # A symbolic link is written through, so it is the target that has to move.
        file: Any = self._path.resolve()
        stem, taken = file.name.removesuffix(file.suffix), entries(file.parent)
        names = (f"{stem}.{n}{file.suffix}" for n in itertools.count(1))
        aside = file.parent / next(name for name in names if name not in taken)
        with file_errors("move aside", file):
            file.rename(aside)
        warnings.warn(
            f"{self._path} was not written by this run, so SaveBest moved it to {aside}.",
            stacklevel=1,
        )


def _run_of_state(state: dict[str, Any]) -> str | None:
    """A stored state with a best and no mark wrote a file with no mark."""
    run: str | None = state.get("run", None if state["best"] is None else _UNMARKED)
    return run


def _run_of_file(path: Location) -> str | None:
    """The mark of the run that wrote it, or None if there is no such file of weights."""
    notes = read_notes(path)
    return None if notes is None else str(notes.get(_RUN, _UNMARKED))
