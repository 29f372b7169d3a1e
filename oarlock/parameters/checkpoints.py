"""The files of a checkpoint, which also open as plain weights."""

import errno
import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError, MissingFileError, OarlockError
from oarlock.base.files import file_errors, read_bytes
from oarlock.parameters.files import open_weights, weights_bytes

FORMAT_VERSION = 1
FILES = _MANIFEST, _WEIGHTS, _ARRAYS, _TOPOLOGY = (
    "manifest.json",
    "weights.safetensors",
    "state.safetensors",
    "topology.pb",
)

_CONTENTS = (_WEIGHTS, _ARRAYS, _TOPOLOGY)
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
    # An entry knows its type from the listing, so one that a live run prunes just now still counts.
    with file_errors("read", folder), os.scandir(folder) as entries:
        found = [folder / at.name for at in entries if _NAME.fullmatch(at.name) and at.is_dir()]
    return sorted(found, key=_serial)


def holds_checkpoint(folder: Path) -> bool:
    """Whether `folder` is a checkpoint or a run's folder, whole or not."""
    return (folder / _MANIFEST).exists() or bool(list_checkpoints(folder))


def checkpoint_name(earlier: Sequence[Path], step: int) -> str:
    """A name that sorts after the `earlier` checkpoints, even those of the same or a later step."""
    return f"checkpoint-{max(map(_serial, earlier), default=0) + 1:06}-step-{step}"


def read_newest(folder: Path) -> Saved:
    """One checkpoint, or the newest whole one in a run's folder, with a warning for each newer.

    The run may be going on, and remove a checkpoint as soon as it has written a newer one.
    """
    listed = list_checkpoints(folder)
    if not listed and (folder / _MANIFEST).exists():
        try:
            return _read(folder)
        except _Damaged:
            with file_errors("read", folder):
                folder.stat()
            raise
    while True:
        try:
            return _read_first_whole(folder, listed)
        except OarlockError:
            earlier, listed = listed, list_checkpoints(folder)
            if listed == earlier:
                raise


def _read_first_whole(folder: Path, listed: Sequence[Path]) -> Saved:
    errors: list[_Damaged] = []
    for path in reversed(listed):
        try:
            saved = _read(path)
        except _Damaged as error:
            if not path.exists():
                raise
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
        raise _altered(path / _MANIFEST)
    if manifest["format"] != FORMAT_VERSION:
        raise FileFormatError(
            f"Checkpoint {path} has format {manifest['format']}, and this version of oarlock reads "
            f"format {FORMAT_VERSION}. Upgrade oarlock to read it."
        )
    # All is opened before anything is read, which may take longer than a live run keeps it.
    with ExitStack() as stack:
        files = {name: stack.enter_context(_open(path / name)) for name in _CONTENTS}
        try:
            read_weights = stack.enter_context(open_weights(path / _WEIGHTS))
            read_arrays = stack.enter_context(open_weights(path / _ARRAYS))
        finally:
            # Damage is the better explanation for a file that did not open.
            for name, file in files.items():
                _verify(path / name, file, manifest["files"][name])
        weights = read_weights()
        with file_errors("read", path / _TOPOLOGY):
            files[_TOPOLOGY].seek(0)
            topology = files[_TOPOLOGY].read()
        ordered = {name: weights[name] for name in manifest["parameters"]}
        return Saved(path, manifest["run"], ordered, read_arrays(), topology)


def _open(path: Path) -> BufferedReader:
    with file_errors("read", path):
        if not path.is_file():
            raise _altered(path)
        return path.open("rb")


def _verify(path: Path, file: BufferedReader, digest: str) -> None:
    with file_errors("read", path):
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise _altered(path)


def _altered(path: Path) -> _Damaged:
    return _Damaged(f"Checkpoint {path.parent} is damaged: its {path.name} is missing or altered.")


def _serial(path: Path) -> int:
    return int(path.name.split("-")[1])


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
