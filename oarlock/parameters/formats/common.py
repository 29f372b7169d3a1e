"""What the formats share: the result of reading, and the checks before reading and writing."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.memory import shortfall
from oarlock.base.urls import Location
from oarlock.proto import ModelConfig

Arrays = Mapping[str, NDArray[Any]]


class NotWeightsError(FileFormatError):
    """A file does not show itself to hold weights, so it may be a config."""


@dataclass(frozen=True)
class Weights:
    """A file's arrays, which share no memory, so that each can be freed alone.

    `repeats` names those that only repeat another, as the layers that share a Caffe blob do.
    `note` says which checkpoint or pass of a folder this is.
    """

    arrays: dict[str, NDArray[Any]]
    repeats: frozenset[str] = frozenset()
    topology: ModelConfig | None = None
    note: str = ""


def by_name(pairs: Iterable[tuple[str, NDArray[Any]]], path: Location) -> dict[str, NDArray[Any]]:
    """The pairs as a dict, unless one would hide another."""
    arrays: dict[str, NDArray[Any]] = {}
    for name, array in pairs:
        if name in arrays:
            raise FileFormatError(f"{path} holds two arrays named {name!r}.")
        arrays[name] = array
    return arrays


def check_room(needed: int, path: Path) -> None:
    """Refuse to load what would not fit in memory."""
    if problem := shortfall(needed):
        raise FileFormatError(
            f"Loading {path} {problem}. If the file is not damaged, use a larger machine."
        )


def type_name(array: NDArray[Any]) -> str:
    """NumPy's name for the type, whatever the byte order, or "bytes" for byte strings."""
    return "bytes" if array.dtype.kind in "OS" else array.dtype.name


def check_types(arrays: Arrays, allowed: Collection[str], holder: str) -> None:
    """Refuse an array that `holder`, such as "a Paddle tar", would not give back as it is."""
    for name, array in arrays.items():
        if type_name(array) not in allowed:
            raise ArgumentError(
                f"Parameter {name!r} is {type_name(array)}, and {holder} holds only "
                f"{', '.join(allowed)}. Convert it, leave it out, or choose another format."
            )


def check_text(names: Iterable[str]) -> None:
    """Refuse a name that has no form in UTF-8."""
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise ArgumentError(f"The name {name!r} is not valid text. Rename that parameter.")


def check_member_names(names: Iterable[str], holder: str) -> None:
    """Refuse a name that would lead out of the folder in which someone unpacks an archive."""
    for name in names:
        parts = name.replace("\\", "/").split("/")
        if {"", ".", ".."} & set(parts) or "\0" in name or name[1:3] in (":/", ":\\"):
            raise ArgumentError(
                f"In {holder} a parameter's name is a relative path, which {name!r} cannot be. "
                "Rename that parameter, or save as .safetensors."
            )
