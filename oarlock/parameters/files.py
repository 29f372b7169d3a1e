"""Weights as safetensors files.

Format 1 is plain safetensors. Format 1.1 is written only for a dtype that not every
version of that library knows. A complex array is then stored with a last axis for its real and
imaginary parts, and a float or an integer of 8 bits or fewer as bytes. The metadata names those.
"""

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from oarlock.base.errors import ArgumentError, FileAccessError, FileFormatError
from oarlock.base.files import atomic_path, file_errors
from oarlock.parameters.formats.common import check_room, type_name

FORMATS = _PLAIN, _ENCODED = "1", "1.1"

_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_PARTS: dict[str, np.dtype[Any]] = {
    "complex64": np.dtype(np.float32),
    "complex128": np.dtype(np.float64),
}


def write_weights(
    arrays: Mapping[str, NDArray[Any]], path: Path, notes: Mapping[str, str] | None = None
) -> None:
    """Write arrays atomically. safetensors sorts them, so the order is noted too."""
    stored, metadata = _encoded(arrays)
    metadata.update(notes or {})
    metadata["oarlock.order"] = json.dumps(list(arrays))
    with atomic_path(path) as temporary:
        try:
            save_file(stored, temporary, {"oarlock.format": _PLAIN, **metadata})
        except SafetensorError as error:
            raise FileAccessError(f"Cannot write {path}: {error}.") from error
        with temporary.open("r+b") as file:
            header = _sorted_header(file)
            file.seek(0)
            file.write(header)


def weights_bytes(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """The content of a file that `read_weights` reads, in sorted order."""
    stored, metadata = _encoded(arrays)
    content = save(stored, metadata or None)
    if not metadata:
        return content
    header = _sorted_header(io.BytesIO(content))
    return header + memoryview(content)[len(header) :]


def _sorted_header(file: BinaryIO) -> bytes:
    """The start of a file with its metadata sorted, which the library writes in random order."""
    prefix = file.read(8)
    size = int.from_bytes(prefix, "little")
    header = json.loads(file.read(size))
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    # No JSON for it is shorter than this, so it fits where the library's was.
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":"))
    return prefix + text.encode().ljust(size)


def _encoded(arrays: Mapping[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays as the library takes them, and the metadata that tells how to get them back."""
    stored, dtypes = {}, {}
    for name, given in arrays.items():
        if name == "__metadata__":
            raise ArgumentError(f"safetensors reserves the name {name!r}. Rename that parameter.")
        # safetensors copies an array's memory as it lies, whatever its strides.
        array = np.asarray(given, order="C")
        if array.dtype.kind in "biu" or array.dtype.name in _FLOAT_TYPES:
            stored[name] = array
        elif (stand_in := _stand_in(array.dtype.name)) is not None:
            dtypes[name] = array.dtype.name
            native = array.astype(array.dtype.newbyteorder("="), copy=False)
            stored[name] = native[..., None].view(stand_in)
        else:
            # The library would write some of these, to a file that it then cannot read.
            raise ArgumentError(
                f"Parameter {name!r} is {type_name(array)}, which safetensors cannot hold. Convert "
                f"it to one of {', '.join(_FLOAT_TYPES)}, or leave it out."
            )
    metadata = {"oarlock.format": _ENCODED, "oarlock.dtypes": json.dumps(dtypes, sort_keys=True)}
    return stored, metadata if dtypes else {}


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
