"""Weights as safetensors files.

Format 1 is plain safetensors. Format 1.1 is written only for a dtype that not every
version of that library knows. A complex array is then stored with a last axis for its real and
imaginary parts, and a float or an integer of 8 bits or fewer as bytes. The metadata names those.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import atomic_path, file_errors
from oarlock.base.shards import held_here
from oarlock.base.urls import Location, Url
from oarlock.parameters.formats.common import check_room, type_name

FORMATS = _PLAIN, _ENCODED = "1", "1.1"

Chunks = Iterable[bytes | memoryview]

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_CHUNK_BYTES = 4 << 20
_CODES = {"bool": "BOOL", "bfloat16": "BF16"}
_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_PARTS: dict[str, np.dtype[Any]] = {
    "complex64": np.dtype(np.float32),
    "complex128": np.dtype(np.float64),
}


def write_weights(
    arrays: Mapping[str, NDArray[Any]], path: Path, notes: Mapping[str, str] | None = None
) -> None:
    """Write arrays atomically."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines(ordered_chunks(arrays, notes))


def ordered_chunks(arrays: Mapping[str, Any], notes: Mapping[str, str] | None = None) -> Chunks:
    """The content of a weight file. That has the arrays sorted, so their order is noted too."""
    order = json.dumps(list(arrays))
    metadata = {"oarlock.format": _PLAIN, **(notes or {}), "oarlock.order": order}
    return weights_chunks(arrays, metadata)


def weights_chunks(arrays: Mapping[str, Any], notes: Mapping[str, str] | None = None) -> Chunks:
    """The content of a safetensors file, in pieces of the arrays' own memory.

    The library writes only to a local path or to one bytes object, and its metadata in random
    order. A JAX array among `arrays` comes to the host for its turn alone.
    """
    # The widest come first, so that each array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
    header: dict[str, Any] = {}
    dtypes, end = {}, 0
    for name in names:
        dtype, shape = np.dtype(arrays[name].dtype), list(arrays[name].shape)
        stored = _stored_type(name, arrays[name])
        if stored.name != dtype.name:
            dtypes[name], shape = dtype.name, [*shape, dtype.itemsize // stored.itemsize]
        start, end = end, end + math.prod(shape) * stored.itemsize
        code = _CODES.get(stored.name) or f"{stored.kind.upper()}{8 * stored.itemsize}"
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    metadata = dict(notes or {})
    if dtypes:
        listed = json.dumps(dtypes, sort_keys=True)
        metadata |= {"oarlock.format": _ENCODED, "oarlock.dtypes": listed}
    if metadata:
        header = {_METADATA: dict(sorted(metadata.items())), **header}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    for name in names:
        array = on_host(arrays[name])
        if array.dtype.byteorder == ">":
            array = array.astype(array.dtype.newbyteorder("<"))
        memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield from (memory[at : at + _CHUNK_BYTES] for at in range(0, len(memory), _CHUNK_BYTES))


def on_host(array: Any) -> NDArray[Any]:
    """An array's values, in its own memory if that is the host's. They must not be kept."""
    if isinstance(array := held_here(array), jax.Array):
        # JAX keeps what it has fetched for as long as the array that was asked lives.
        parts = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return np.asarray(array)


def read_notes(path: Location) -> dict[str, str] | None:
    """The metadata of a safetensors file, or None if it is no such file. It reads no arrays."""

    def part(start: int, size: int) -> bytes:
        if isinstance(path, Url):
            return path.read_bytes(start, start + size)
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    with file_errors("read", path), suppress(ValueError, TypeError, AttributeError, RecursionError):
        if path.is_file():
            size = int.from_bytes(part(0, _LENGTH_BYTES), "little")
            if 0 < size <= _LONGEST_HEADER:
                return dict(json.loads(part(_LENGTH_BYTES, size)).get(_METADATA, {}))
    return None


def _stored_type(name: str, array: Any) -> np.dtype[Any]:
    if name == _METADATA:
        raise ArgumentError(f"safetensors reserves the name {name!r}. Rename that parameter.")
    dtype: np.dtype[Any] = np.dtype(array.dtype)
    if dtype.kind in "biu" or dtype.name in _FLOAT_TYPES:
        return dtype
    if (stand_in := _stand_in(dtype.name)) is None:
        raise ArgumentError(
            f"Parameter {name!r} is {type_name(array)}, which safetensors cannot hold. Convert "
            f"it to one of {', '.join(_FLOAT_TYPES)}, or leave it out."
        )
    return stand_in


def _stand_in(dtype: str) -> np.dtype[Any] | None:
    is_byte = dtype.startswith(("float", "int", "uint")) and hasattr(ml_dtypes, dtype)
    return np.dtype(np.uint8) if is_byte else _PARTS.get(dtype)


def _decoded(array: NDArray[Any], name: str) -> NDArray[Any]:
    if (stand_in := _stand_in(name)) is None or array.dtype != stand_in:
        raise ValueError(f"{array.dtype} does not stand for {name}")
    return array.view(getattr(ml_dtypes, name, name)).squeeze(-1)


def read_weights(path: Path) -> dict[str, NDArray[Any]]:
    """Read every array of a safetensors file, which need not be one of ours."""
    with open_weights(path) as read:
        return read()


@contextmanager
def open_weights(path: Path) -> Iterator[Callable[[], dict[str, NDArray[Any]]]]:
    """Yield a function that reads the file, even if that has been removed by then."""

    def read() -> dict[str, NDArray[Any]]:
        with _read_errors(path):
            # The library has checked the header against the file's size. A pool copies these.
            check_room(2 * size, path)
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _as_written(arrays, metadata, path)

    with ExitStack() as stack:
        # Python's errors for a folder or a missing file are clearer than the library's.
        with _read_errors(path), path.open("rb") as plain:
            size = os.fstat(plain.fileno()).st_size
            file = stack.enter_context(safe_open(path, framework="numpy"))
        yield read


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    with file_errors("read", path):
        try:
            yield
        except MemoryError as error:
            raise FileFormatError(f"{path} is too large for this process's memory.") from error
        except (SafetensorError, AttributeError, TypeError) as error:
            raise FileFormatError(
                f"{path} is not a whole safetensors file of types that NumPy holds ({error})."
            ) from error


def _as_written(
    arrays: dict[str, NDArray[Any]], metadata: Mapping[str, str], path: Path
) -> dict[str, NDArray[Any]]:
    """The arrays with the dtypes and in the order that the metadata notes."""
    if (version := metadata.get("oarlock.format", _PLAIN)) not in FORMATS:
        raise FileFormatError(
            f"{path} has weight format {version}, and this version of oarlock reads formats "
            f"{' and '.join(FORMATS)}. Upgrade oarlock to read it."
        )
    try:
        dtypes = json.loads(metadata["oarlock.dtypes"]) if version == _ENCODED else {}
        arrays |= {name: _decoded(arrays[name], dtype) for name, dtype in dtypes.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileFormatError(f"{path} has a damaged list of its arrays' dtypes.") from error
    try:
        rank = {name: at for at, name in enumerate(json.loads(metadata.get("oarlock.order", "[]")))}
    except (ValueError, TypeError, RecursionError) as error:
        raise FileFormatError(f"{path} has a damaged list of parameter names.") from error
    return {name: arrays[name] for name in sorted(arrays, key=lambda n: rank.get(n, len(rank)))}
