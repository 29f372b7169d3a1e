"""Saving a run as it goes, and resuming it exactly."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

from oarlock.base.checks import flag, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.base.runs import list_checkpoints
from oarlock.base.urls import as_location

if TYPE_CHECKING:
    from oarlock.trainer.checkpoints.scores import KeepBest

__all__ = ["Checkpoints"]


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often `train` saves. If the folder holds a checkpoint, `train` resumes from it.

    Attributes:
        folder: Made if it is missing. It may be an fsspec URL, such as "s3://bucket/run".
        every: Save after this many batches. A run is also saved after each pass, and when a
            handler, a signal or an error of the reader stops it. None saves at those times alone.
        keep: How many of the newest checkpoints to keep. None keeps all.
        minutes: Also save after the first batch that ends this long after the last save.
        keep_best: Also keep this many checkpoints with the best results.
        monitor, mode, source, reader: What `keep_best` goes by, as for `handlers.EarlyStopping`.
            That is the cost on the first test reader, unless they say otherwise.
        check_data: Refuse to resume if the reader does not give the batches that it gave before.
        replay_all: On a resume, first read every earlier pass in full, without training. This is
            for a reader that carries state from one pass to the next.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import Checkpoints, SGDTrainer, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> saves = Checkpoints("run", minutes=10, keep_best=1)
        >>> trainer.train(samples, model, pool, 3, test_data_reader=samples, checkpoint=saves)
        >>> list(parameters.load(saves.best()[0])) == list(pool)
        True
    """

    folder: PathLike
    every: int | None = 1000
    keep: int | None = 3
    _: KW_ONLY
    minutes: float | None = None
    keep_best: int | None = None
    monitor: str = "cost"
    mode: Literal["min", "max"] | None = None
    source: Literal["test", "train"] = "test"
    reader: str | None = None
    check_data: bool = True
    replay_all: bool = False

    def __post_init__(self) -> None:
        as_location(self.folder, "The checkpoint folder")
        flag("check_data", self.check_data)
        flag("replay_all", self.replay_all)
        for name in ("every", "keep", "keep_best"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.minutes is not None:
            number("minutes", self.minutes, above=0)
        watched = self.monitor, self.mode, self.source, self.reader
        if self._keeper() is None and watched != ("cost", None, "test", None):
            raise ArgumentError(
                "monitor, mode, source and reader say what keep_best goes by, which is not set. "
                "Pass keep_best=1 or more."
            )

    def best(self) -> list[str]:
        """The paths of the checkpoints that `keep_best` keeps, the best first."""
        if (keeper := self._keeper()) is None:
            raise ArgumentError("Checkpoints are ranked only with keep_best=1 or more.")
        scores = keeper.scores_of(list_checkpoints(as_location(self.folder)))
        return [str(each) for each in sorted(scores, key=scores.__getitem__)[: self.keep_best]]

    def _keeper(self) -> "KeepBest | None":
        # The handlers import this package.
        from oarlock.trainer.checkpoints.scores import KeepBest

        if self.keep_best is None:
            return None
        return KeepBest(self.monitor, self.mode, self.source, 0.0, self.reader)
