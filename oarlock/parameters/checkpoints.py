"""The files of a checkpoint, which also open as plain weights.

In format 1 they hold everything. Format 2 is written only where something is left out of them, and
its manifest says what: `bases` are files of frozen weights that a run's checkpoints share, `zeros`
are arrays of zeros, and `repeats` are arrays that equal a weight. Format 3 is written
only where arrays are `sharded` across processes, each of which has added a file of its `shards`.
"""

import errno
import hashlib
import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError, MissingFileError, OarlockError
from oarlock.base.files import file_errors
from oarlock.base.runs import ARRAYS, BASE, MANIFEST, TOPOLOGY, WEIGHTS, list_checkpoints
from oarlock.base.shards import LazyArray
from oarlock.base.urls import Location, Url, staging
from oarlock.parameters.files import Chunks, open_weights, weights_chunks
from oarlock.parameters.formats.common import check_room
from oarlock.parameters.pieces import lazy_array, read_range, stored_as_shards, stored_in

FORMATS = _WHOLE, _PARTIAL, _SHARDED = 1, 2, 3

OF_WEIGHTS, OF_STATE = "weights/", "state/"
"""What the name of a sharded array starts with."""

_LEAST_LAZY = 1 << 10
_HASHED_AT_ONCE = 1 << 25

Arrays = Mapping[str, NDArray[Any]]


class _Damaged(FileFormatError):
    """An older checkpoint may do instead."""


class Base(NamedTuple):
    """A file of frozen weights in a run's folder."""

    file: str
    sha256: str


class Shards(NamedTuple):
    """The files that the processes have written, each with its SHA-256, and the arrays in them."""

    files: Mapping[str, str]
    shapes: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Saved:
    """A checkpoint's content. `run` is the trainer's, and may refer to `arrays` by name.

    `bases` says, for each of the weights that came from a base in its run's folder, from which.
    """

    path: Location
    run: dict[str, Any]
    weights: dict[str, Any]
    arrays: dict[str, Any]
    topology: bytes
    bases: Mapping[str, Base] = field(default_factory=dict)


def checkpoint_files(
    run: Mapping[str, Any],
    weights: Mapping[str, NDArray[Any] | Base | None],
    arrays: Mapping[str, NDArray[Any] | str],
    topology: bytes,
    shards: Shards | None = None,
) -> Iterator[tuple[str, Chunks]]:
    """Each file's name and content, to be written in turn, since the last has their checksums.

    Args:
        weights: Each one's values, or the base that has them, or None if `shards` have them.
        arrays: Each one's values, or the name of a weight that it equals. Zeros that take no
            memory, as `np.broadcast_to` gives them, take none in the file.
    """
    own = {name: each for name, each in weights.items() if not isinstance(each, Base | None)}
    given = {name: each for name, each in arrays.items() if not isinstance(each, str)}
    zeros = {name: [it.dtype.name, it.shape] for name, it in given.items() if _is_one_zero(it)}
    contents: dict[str, Chunks] = {
        WEIGHTS: weights_chunks(own),
        ARRAYS: weights_chunks({name: it for name, it in given.items() if name not in zeros}),
        TOPOLOGY: [topology],
    }
    digests = {name: hashlib.sha256() for name in contents}
    for name, chunks in contents.items():
        yield name, hashed(chunks, digests[name])
    bases: dict[str, Any] = {}
    for name, each in weights.items():
        if isinstance(each, Base):
            base = bases.setdefault(each.file, {"sha256": each.sha256, "parameters": []})
            base["parameters"].append(name)
    repeats = {name: each for name, each in arrays.items() if isinstance(each, str)}
    parts: dict[str, Any] = {"bases": bases, "zeros": zeros, "repeats": repeats}
    if shards:
        parts |= {"shards": dict(shards.files), "sharded": dict(shards.shapes)}
    left_out = {name: part for name, part in parts.items() if part}
    manifest: dict[str, Any] = {
        "format": _SHARDED if shards else _PARTIAL if left_out else _WHOLE,
        "files": {name: digest.hexdigest() for name, digest in digests.items()},
        "parameters": list(weights),
        **left_out,
        "run": run,
    }
    yield MANIFEST, [json.dumps({**manifest, "sha256": _digest(manifest)}).encode()]


def hashed(chunks: Chunks, digest: "hashlib._Hash") -> Chunks:
    """The same chunks, each of which is added to `digest` as it passes."""
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def read_manifest(checkpoint: Location) -> dict[str, Any] | None:
    """A checkpoint's manifest, or None if that is missing or damaged."""
    path = checkpoint / MANIFEST
    with file_errors("read", path), suppress(ValueError, RecursionError, FileNotFoundError):
        manifest = json.loads(path.read_bytes())
        if isinstance(manifest, dict) and manifest.pop("sha256", None) == _digest(manifest):
            return manifest
    return None


def read_newest(folder: Location, *, lazy: bool = False) -> Saved:
    """One checkpoint, or the newest whole one in a run's folder, with a warning for each newer.

    The run may be going on, and remove a checkpoint as soon as it has written a newer one. If it
    is not, the larger arrays can be `lazy`: they are checked, and then left in their files.
    """
    listed = list_checkpoints(folder)
    with file_errors("read", folder):
        if not listed and (folder / MANIFEST).exists():
            try:
                return _read(folder, lazy)
            except _Damaged:
                _mark_of(folder).stat()
                raise
        while True:
            try:
                return _read_first_whole(folder, listed, lazy)
            except OarlockError:
                earlier, listed = listed, list_checkpoints(folder)
                if listed == earlier:
                    raise


def _mark_of(checkpoint: Location) -> Location:
    """What exists as long as a checkpoint has not been pruned."""
    return checkpoint / MANIFEST if isinstance(checkpoint, Url) else checkpoint


def _read_first_whole(folder: Location, listed: Sequence[Location], lazy: bool) -> Saved:
    errors: list[_Damaged] = []
    for path in reversed(listed):
        try:
            saved = _read(path, lazy)
        except _Damaged as error:
            if not _mark_of(path).exists():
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


def _read(path: Location, lazy: bool) -> Saved:
    if (manifest := read_manifest(path)) is None:
        raise _altered(path, MANIFEST)
    if manifest["format"] not in FORMATS:
        raise FileFormatError(
            f"Checkpoint {path} has format {manifest['format']}, and this version of oarlock reads "
            f"formats {FORMATS[0]} to {FORMATS[-1]}. Upgrade oarlock to read it."
        )
    bases = {
        name: Base(file, base["sha256"])
        for file, base in manifest.get("bases", {}).items()
        for name in base["parameters"]
    }
    shared = dict(bases.values())
    digests = {name: manifest["files"][name] for name in (WEIGHTS, ARRAYS, TOPOLOGY)} | shared
    read = _read_lazily if lazy else _read_at_once
    contents, topology = read(path, digests)
    weights, arrays = contents[WEIGHTS], contents[ARRAYS]
    for name in shared:
        weights |= _only(contents[name], manifest["bases"][name]["parameters"])
    for name, array in _sharded(path, manifest).items():
        if not lazy:
            check_room(array.nbytes, Path(str(path)))
        kind, _, own = name.partition("/")
        (weights if f"{kind}/" == OF_WEIGHTS else arrays)[own] = _unless(lazy, array)
    for name, (dtype, shape) in manifest.get("zeros", {}).items():
        arrays[name] = _unless(lazy, array_in(path, [dtype, shape, []]))
    arrays |= {name: weights[weight] for name, weight in manifest.get("repeats", {}).items()}
    ordered = _only(weights, manifest["parameters"])
    beside = [name for name in shared if _find(path, name).parent == path.parent.resolve()]
    bases = {name: base for name, base in bases.items() if base.file in beside}
    return Saved(path, manifest["run"], ordered, arrays, topology, bases)


def _read_at_once(path: Location, digests: Mapping[str, str]) -> tuple[dict[str, Any], bytes]:
    """The arrays of each file, and the topology."""
    # All is opened before anything is read, which may take longer than a live run keeps it.
    with ExitStack() as stack:
        local = stack.enter_context(_local_files(path, digests))
        files = {name: stack.enter_context(_open(path, name, local[name])) for name in digests}
        try:
            read = {
                name: stack.enter_context(open_weights(local[name]))
                for name in digests
                if name != TOPOLOGY
            }
        finally:
            # Damage is the better explanation for a file that did not open.
            for name, file in files.items():
                with file_errors("read", local[name]):
                    if hashlib.file_digest(file, "sha256").hexdigest() != digests[name]:
                        raise _altered(path, name)
        contents = {name: each() for name, each in read.items()}
        with file_errors("read", local[TOPOLOGY]):
            files[TOPOLOGY].seek(0)
            return contents, files[TOPOLOGY].read()


def _read_lazily(path: Location, digests: Mapping[str, str]) -> tuple[dict[str, Any], bytes]:
    files = _verified(path, digests)
    contents = {
        name: {key: _unless(True, array_in(path, it)) for key, it in stored_in(file).items()}
        for name, file in files.items()
        if name != TOPOLOGY
    }
    with file_errors("read", files[TOPOLOGY]):
        return contents, files[TOPOLOGY].read_bytes()


def array_in(checkpoint: Location, stored: Sequence[Any]) -> LazyArray:
    """An array that is left in the checkpoint's files, where `stored` says."""
    return lazy_array(stored, partial(_find, checkpoint))


def _sharded(path: Location, manifest: Mapping[str, Any]) -> dict[str, LazyArray]:
    files = list(_verified(path, manifest.get("shards", {})).values())
    stored = stored_as_shards(files, manifest.get("sharded", {}))
    return {name: array_in(path, each) for name, each in stored.items()}


def _unless(lazy: bool, array: LazyArray) -> Any:
    return array if lazy and array.size >= _LEAST_LAZY else np.asarray(array)


def _verified(path: Location, digests: Mapping[str, str]) -> dict[str, Location]:
    """Where each of these files is, after a reading that keeps none of it."""
    files = {name: _find(path, name) for name in digests}
    for name, file in files.items():
        with file_errors("read", file):
            if not file.is_file():
                raise _altered(path, name)
            size = file.stat()["size"] if isinstance(file, Url) else file.stat().st_size
        digest = hashlib.sha256()
        for start in range(0, size, _HASHED_AT_ONCE):
            digest.update(read_range(file, start, min(start + _HASHED_AT_ONCE, size)))
        if digest.hexdigest() != digests[name]:
            raise _altered(path, name)
    return files


@contextmanager
def _local_files(checkpoint: Location, names: Collection[str]) -> Iterator[dict[str, Path]]:
    """Where each of its files can be opened, if it is there at all."""
    if isinstance(checkpoint, Path):
        yield {name: _find(checkpoint, name) for name in names}
        return
    with staging(checkpoint) as folder:
        for name in names:
            with file_errors("read", checkpoint / name), suppress(FileNotFoundError):
                _find(checkpoint, name).download(folder / name)
        yield {name: folder / name for name in names}


def _find(checkpoint: Any, name: str) -> Any:
    """A base is in the run's folder, unless it was put into a checkpoint that has left that."""
    if "/" in name or "\\" in name:
        raise _altered(checkpoint, MANIFEST)
    inside = checkpoint / name
    if not BASE.fullmatch(name) or inside.exists():
        return inside
    return checkpoint.resolve().parent / name


def _open(checkpoint: Location, name: str, path: Path) -> BufferedReader:
    with file_errors("read", path):
        if not path.is_file():
            raise _altered(checkpoint, name)
        return path.open("rb")


def _altered(checkpoint: Location, name: str) -> _Damaged:
    if BASE.fullmatch(name):
        return _Damaged(
            f"Checkpoint {checkpoint} has its frozen weights in its run's {name}, which is missing "
            "or altered. Copy that file from the run's folder, into the checkpoint or beside it."
        )
    return _Damaged(f"Checkpoint {checkpoint} is damaged: its {name} is missing or altered.")


def _only(arrays: Arrays, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    return {name: arrays[name] for name in names}


def _is_one_zero(array: NDArray[Any]) -> bool:
    is_one = bool(array.ndim and array.size) and not any(array.strides)
    return is_one and not any(np.asarray(array.flat[0]).tobytes())


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
