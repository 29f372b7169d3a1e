"""The files of a checkpoint, which also open as plain weights."""

import errno
import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError, MissingFileError
from oarlock.base.files import file_errors, read_bytes
from oarlock.parameters.files import read_weights, weights_bytes

FORMAT_VERSION = 1
FILES = _MANIFEST, _WEIGHTS, _ARRAYS, _TOPOLOGY = (
    "manifest.json",
    "weights.safetensors",
    "state.safetensors",
    "topology.pb",
)

_NAME = re.compile(r"checkpoint-(\d+)-step-\d+")

Arrays = Mapping[str, NDArray[Any]]


class _Damaged(FileFormatError):
    """An older checkpoint may do instead."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint's content. `run` is the trainer's, and may refer to `arrays` by name."""

    path: Path
    run: dict[str, Any]
    weights: dict[str, NDArray[Any]]
    arrays: dict[str, NDArray[Any]]
    topology: bytes


def checkpoint_files(
    run: Mapping[str, Any], weights: Arrays, arrays: Arrays, topology: bytes
) -> dict[str, bytes]:
    """The content of each file. The manifest has the others' checksums, and its own."""
    files = {
        _WEIGHTS: weights_bytes(weights),
        _ARRAYS: weights_bytes(arrays),
        _TOPOLOGY: topology,
    }
    manifest: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "parameters": list(weights),
        "run": run,
    }
    return {**files, _MANIFEST: json.dumps({**manifest, "sha256": _digest(manifest)}).encode()}


def list_checkpoints(folder: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    with file_errors("read", folder):
        found = [each for each in folder.iterdir() if _NAME.fullmatch(each.name) and each.is_dir()]
    return sorted(found, key=_serial)


def holds_checkpoint(folder: Path) -> bool:
    """Whether `folder` is a checkpoint or a run's folder, whole or not."""
    return (folder / _MANIFEST).exists() or bool(list_checkpoints(folder))


def checkpoint_name(earlier: Sequence[Path], step: int) -> str:
    """A name that sorts after the `earlier` checkpoints, even those of the same or a later step."""
    return f"checkpoint-{max(map(_serial, earlier), default=0) + 1:06}-step-{step}"


def read_newest(folder: Path) -> Saved:
    """One checkpoint, or the newest whole one in a run's folder, with a warning for each newer."""
    if (folder / _MANIFEST).exists() and not list_checkpoints(folder):
        return _read(folder)
    errors: list[_Damaged] = []
    for path in reversed(list_checkpoints(folder)):
        try:
            saved = _read(path)
        except _Damaged as error:
            errors.append(error)
            continue
        for each in errors:
            warnings.warn(f"{each} Falling back to {path.name}.", stacklevel=1)
        return saved
    if errors:
        raise FileFormatError(f"{errors[0]} There is no whole one before it in {folder}.")
    raise MissingFileError(
        errno.ENOENT, f"Cannot read {folder}: a folder with no checkpoint in it."
    )


def _read(path: Path) -> Saved:
    try:
        manifest = json.loads(read_bytes(path / _MANIFEST))
        whole = isinstance(manifest, dict) and manifest.pop("sha256", None) == _digest(manifest)
    except (ValueError, RecursionError, MissingFileError):
        whole = False
    if not whole:
        raise _Damaged(f"Checkpoint {path} is damaged: its {_MANIFEST} is missing or altered.")
    if manifest["format"] != FORMAT_VERSION:
        raise FileFormatError(
            f"Checkpoint {path} has format {manifest['format']}, and this version of oarlock reads "
            f"format {FORMAT_VERSION}. Upgrade oarlock to read it."
        )
    for name in (_WEIGHTS, _ARRAYS, _TOPOLOGY):
        if not (path / name).is_file() or _file_digest(path / name) != manifest["files"][name]:
            raise _Damaged(f"Checkpoint {path} is damaged: its {name} is missing or altered.")
    weights = read_weights(path / _WEIGHTS)
    return Saved(
        path,
        manifest["run"],
        {name: weights[name] for name in manifest["parameters"]},
        read_weights(path / _ARRAYS),
        read_bytes(path / _TOPOLOGY),
    )


def _serial(path: Path) -> int:
    return int(path.name.split("-")[1])


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with file_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
