"""The errors that oarlock raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class OarlockError(Exception):
    """The base of everything that oarlock raises on purpose."""


class ArgumentError(OarlockError, ValueError):
    """A function was given an argument that it cannot use."""


class UnknownNameError(ArgumentError, KeyError):
    """A look-up by name found nothing."""

    # KeyError would print the message's repr.
    __str__ = Exception.__str__


class ConfigError(OarlockError, ValueError):
    """A topology is inconsistent, or does not fit its parameters."""


class DataError(OarlockError, ValueError):
    """A reader gave a sample or a batch that does not fit the topology, or gave nothing."""


class FileFormatError(OarlockError, ValueError):
    """A file's content is damaged, or is not in the format that was asked for."""


class FileAccessError(OarlockError, OSError):
    """A file could not be read, written or downloaded."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or its folder does not exist."""


class CheckpointError(OarlockError, ValueError):
    """A checkpoint belongs to another run, or its folder is in use."""


class DivergenceError(OarlockError, FloatingPointError):
    """A cost, a weight or the optimizer's state stopped being finite, at the batch named."""

    def __init__(self, message: str, pass_id: int = 0, batch_id: int = 0, step: int = 0) -> None:
        super().__init__(message)
        self.pass_id = pass_id
        self.batch_id = batch_id
        self.step = step


class OutOfMemoryError(OarlockError, MemoryError):
    """A batch needs more memory than the machine or the device has left."""


class MissingExtraError(OarlockError, ImportError):
    """A feature needs a package that only one of oarlock's extras installs."""

    @classmethod
    def of(cls, feature: str, package: str, extra: str) -> "MissingExtraError":
        """The error for a `feature` that needs `package`, which comes with `extra`."""
        return cls(
            f"{feature} needs {package}, which could not be imported. Install oarlock with its "
            f"extra {extra!r}, or run: pip install {package}"
        )


class StaleEventError(OarlockError, RuntimeError):
    """An event's weights were asked for after its handlers had returned."""


def choices(name: object, known: Iterable[object], most: int = 12) -> str:
    """End a message about an unknown `name` with the nearest known one, or else a list of them."""
    names = [str(each) for each in known]
    if nearest := get_close_matches(str(name), names, n=1, cutoff=0.8):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There are none."
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"Choose from {', '.join(map(repr, names[:most]))}{more}."
