"""Paddle's pass folder: a file for each parameter, under its name, and `done`.

Those files hold no shapes, and nothing says how many there should be. Paddle only looks whether
`done` exists, so ours lists the names and shapes in it.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError, MissingFileError
from oarlock.base.files import atomic_folder, copy_file, file_errors, read_bytes
from oarlock.parameters.formats.common import Arrays, Weights
from oarlock.parameters.formats.paddle import (
    HEADER,
    check_one_type,
    is_parameter,
    put_parameter,
    read_parameter,
)
from oarlock.proto.arrays import shaped
from oarlock.proto.io import BINARY_SUFFIXES

PASS_NAME = re.compile(r"pass-\d+(-\d+)?")

_DONE = "done"


def find_pass(folder: Path) -> Path | None:
    """`folder` if it holds parameters, else the last finished pass in it, if there is one."""
    with file_errors("read", folder):
        if (folder / _DONE).is_file() or any(is_parameter(_head(at)) for at in _files(folder)):
            return folder
        passes = [each for each in folder.iterdir() if PASS_NAME.fullmatch(each.name)]
        finished = [each for each in passes if (each / _DONE).is_file()]
    return max(finished, key=_position, default=None)


def read_folder(folder: Path) -> Weights:
    """Every parameter in a folder. Those that Paddle wrote are flat, and sorted by name."""
    with file_errors("read", folder):
        listed = _listed_shapes(folder)
        if listed is not None:
            arrays = {name: _read_listed(folder, name, listed[name]) for name in listed}
            added = [
                at for at in _files(folder) if at.name not in listed and is_parameter(_head(at))
            ]
            return Weights(arrays | {each.name: read_parameter(each) for each in added})
        if PASS_NAME.fullmatch(folder.name) and not (folder / _DONE).exists():
            raise FileFormatError(
                f"{folder} has no file {_DONE!r}, so Paddle did not finish writing it. If it is "
                "whole all the same, make an empty file of that name."
            )
        files = [each for each in _files(folder) if not (_is_text(each) or _is_config(each))]
    if not files:
        raise FileFormatError(f"{folder} holds no Paddle parameter files.")
    return Weights({each.name: read_parameter(each) for each in files})


def write_folder(arrays: Arrays, folder: Path) -> None:
    """Replace the folder as a whole. Its other files, such as a copy of the config, stay."""
    check_one_type(arrays, "a Paddle pass folder")
    for name in arrays:
        if not _is_file_name(name):
            raise ArgumentError(
                f"In a pass folder a parameter's name is a file's name, which {name!r} cannot be. "
                "Rename that parameter, or save as .safetensors."
            )
    with file_errors("write", folder):
        others = _other_files(folder, arrays)
    with atomic_folder(folder) as temporary:
        for name, array in arrays.items():
            # Where a file system ignores case, two names may be one file.
            with (temporary / name).open("xb") as file:
                put_parameter(file, array)
        shapes = {name: array.shape for name, array in arrays.items()}
        (temporary / _DONE).write_text(json.dumps({"oarlock.shapes": shapes}) + "\n")
        for each in others:
            copy_file(each, temporary / each.name)


def _other_files(folder: Path, arrays: Arrays) -> list[Path]:
    entries = list(folder.iterdir()) if folder.exists() else []
    if entries and not ((folder / _DONE).is_file() and all(map(Path.is_file, entries))):
        raise ArgumentError(
            f"{folder} is not a pass folder, and saving would replace all of it. Give a new or "
            f"empty folder, such as {folder / 'pass-00000'}."
        )
    kept = [each for each in entries if each.name != _DONE and each.name not in arrays]
    return [each for each in kept if not is_parameter(_head(each))]


def _listed_shapes(folder: Path) -> dict[str, list[int]] | None:
    content = read_bytes(folder / _DONE) if (folder / _DONE).is_file() else b""
    if not content.startswith(b"{"):
        return None
    try:
        shapes = json.loads(content)["oarlock.shapes"]
        if all(map(_is_file_name, shapes)):
            return {name: list(map(int, shape)) for name, shape in shapes.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    raise FileFormatError(f"{folder / _DONE} has a damaged list of parameters.")


def _read_listed(folder: Path, name: str, shape: list[int]) -> NDArray[Any]:
    try:
        return shaped(read_parameter(folder / name), shape, str(folder / name))
    except MissingFileError:
        raise FileFormatError(f"{folder} has lost the file of parameter {name!r}.") from None


def _is_file_name(name: str) -> bool:
    forbidden = "/\\\0:" if os.name == "nt" else "/\\\0"
    return name not in ("", ".", "..", _DONE) and not set(name) & set(forbidden)


def _files(folder: Path) -> list[Path]:
    shown = [each for each in folder.iterdir() if each.name != _DONE and each.name[0] != "."]
    return sorted(filter(Path.is_file, shown))


def _is_text(path: Path) -> bool:
    """A parameter that is cut short, even to nothing, does not pass for text."""
    head = _head(path)
    return len(head) > 1 and b"\0" not in head


def _is_config(path: Path) -> bool:
    return path.suffix in (".protobuf", *BINARY_SUFFIXES) and not is_parameter(_head(path))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER.size)


def _position(path: Path) -> tuple[float, ...]:
    """`pass-00002-001` is saved during pass 2, and so before `pass-00002`."""
    return (*map(int, path.name.split("-")[1:]), float("inf"))
