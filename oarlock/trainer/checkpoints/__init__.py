"""Saving a run as it goes, and resuming it exactly."""

from dataclasses import KW_ONLY, dataclass

from oarlock.base.checks import flag, whole_number
from oarlock.base.files import PathLike, as_path

__all__ = ["Checkpoints"]


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often `train` saves. If the folder holds a checkpoint, `train` resumes from it.

    Attributes:
        folder: Made if it is missing.
        every: Save after this many batches. A run is also saved after each pass, and when a
            handler, a signal or an error of the reader stops it. None saves at those times alone.
        keep: How many of the newest checkpoints to keep. None keeps all.
        check_data: Refuse to resume if the reader does not give the batches that it gave before.
        replay_all: On a resume, first read every earlier pass in full, without training. This is
            for a reader that carries state from one pass to the next.
    """

    folder: PathLike
    every: int | None = 1000
    keep: int | None = 3
    _: KW_ONLY
    check_data: bool = True
    replay_all: bool = False

    def __post_init__(self) -> None:
        as_path(self.folder, "The checkpoint folder")
        flag("check_data", self.check_data)
        flag("replay_all", self.replay_all)
        for name in ("every", "keep"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
