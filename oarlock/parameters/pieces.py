"""Arrays in a checkpoint's files, read in parts, so that no process needs room for all of them.

A file of shards is a safetensors file. The name of each of its arrays is that of the whole, an "@",
and where it starts on each axis, as in "weights/_fc.w0@0,512".
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError
from oarlock.base.files import file_errors
from oarlock.base.shards import Box, LazyArray, box_of, from_pieces, from_rows, shape_of
from oarlock.base.urls import Location, Url

_KINDS = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}


class Piece(NamedTuple):
    """The values in a box of an array, which start at a byte of a file."""

    file: str
    offset: int
    box: Box


class Stored(NamedTuple):
    """Where an array is, as plain JSON."""

    dtype: str
    shape: Sequence[int]
    pieces: list[Piece]


def own_shards(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """What this process's file holds of these arrays of JAX. Each shard is in just one file."""
    return {
        f"{name}@{','.join(str(at) for at, _ in box_of(each.index, array.shape))}": each.data
        for name, array in arrays.items()
        for each in array.addressable_shards
        if each.replica_id == 0
    }


def stored_in(path: Location) -> dict[str, Stored]:
    """The arrays of a file that `weights_chunks` has written, from its header."""
    start = 8 + int.from_bytes(read_range(path, 0, 8), "little")
    header = json.loads(read_range(path, 8, start))
    encoded = json.loads(header.pop("__metadata__", {}).get("oarlock.dtypes", "{}"))
    found = {}
    for name, entry in header.items():
        kind = entry["dtype"].rstrip("0123456789")
        dtype = encoded.get(name) or entry["dtype"].replace(kind, _KINDS[kind])
        shape = entry["shape"][:-1] if name in encoded else entry["shape"]
        piece = Piece(path.name, start + entry["data_offsets"][0], tuple((0, it) for it in shape))
        found[name] = Stored(dtype, shape, [piece])
    return found


def stored_as_shards(paths: Sequence[Location], shapes: Mapping[str, Any]) -> dict[str, Stored]:
    """The whole arrays of these shapes, from the headers of all files of shards."""
    found: dict[str, Stored] = {}
    for path in paths:
        for key, (dtype, shape, (piece,)) in stored_in(path).items():
            name, _, starts = key.rpartition("@")
            pairs = zip(map(int, starts.split(",")), shape, strict=True)
            piece = piece._replace(box=tuple((at, at + length) for at, length in pairs))
            found.setdefault(name, Stored(dtype, shapes[name], [])).pieces.append(piece)
    for name, shape in shapes.items():
        pieces = found[name].pieces if name in found else []
        if sum(math.prod(shape_of(each.box)) for each in pieces) != math.prod(shape):
            raise FileFormatError(f"The shards in {paths[0].parent} do not make up {name!r}.")
    return found


def lazy_array(stored: Sequence[Any], find: Callable[[str], Location]) -> LazyArray:
    """Its recipe is `stored` as JSON, of which another process can make the same array."""
    name, shape, pieces = stored
    dtype = np.dtype(getattr(ml_dtypes, name, name))

    def rows(file: str, offset: int, width: int, first: int, end: int) -> NDArray[Any]:
        return np.frombuffer(
            read_range(find(file), offset + first * width, offset + end * width), dtype
        )

    def piece(file: str, offset: int, box: Box) -> Any:
        own = shape_of(box)
        reader = partial(rows, file, offset, math.prod(own[1:]) * dtype.itemsize)
        return from_rows(own, dtype, lambda: reader) if own else reader(0, 1).reshape(())

    parts = [(tuple(map(tuple, box)), piece(file, offset, box)) for file, offset, box in pieces]
    return replace(from_pieces(shape, dtype, parts), recipe=json.dumps(stored))


def read_range(path: Location, start: int, end: int) -> bytes:
    """Those bytes of a file, or fewer at its end."""
    with file_errors("read", path):
        if isinstance(path, Url):
            return path.read_bytes(start, end) if start < end else b""
        with path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)
