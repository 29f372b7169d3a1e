"""SINGA's snapshot: a file of named tensors, and beside it a `.desc` with a line for each."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import atomic_path, file_errors, read_bytes
from oarlock.parameters.formats.common import Arrays, Weights, by_name, check_room, check_types
from oarlock.proto.arrays import packed_field, read_field, shaped
from oarlock.proto.io import MOST_BYTES, parsed, unknown_fields
from oarlock.proto.singa_pb2 import TensorProto, kDouble, kFloat32, kInt

MAGIC = b"sg"
# In the order in which SINGA looks for them. Version 1.0 knows only the second.
SUFFIXES = (".bin", ".model")
VERSION_NAME = "SINGA_VERSION"

_CODES = {"float32": kFloat32, "float64": kDouble, "int32": kInt}
_FIELDS = {kFloat32: "float_data", kDouble: "double_data", kInt: "int_data"}
_LENGTH = struct.Struct("<Q")
_KEYED, _UNKEYED = MAGIC + b"\1", MAGIC + b"\0"


def records_of(prefix: Path) -> list[Path]:
    """The files of tensors that have this prefix."""
    return list(filter(Path.is_file, (Path(f"{prefix}{each}") for each in SUFFIXES)))


def find_records(prefix: Path) -> Path | None:
    """The file of tensors that SINGA would read for `prefix`."""
    found = records_of(prefix)
    if len(found) > 1 and found[0].stat().st_mtime_ns < found[1].stat().st_mtime_ns:
        warnings.warn(
            f"Reading {found[0]}, as SINGA would, though {found[1].name} is newer. To read that "
            "one, give its whole name.",
            stacklevel=1,
        )
    return found[0] if found else None


def description_of(records: Path) -> Path:
    """The `.desc` that goes with a file of tensors."""
    return records.with_suffix(".desc") if records.suffix in SUFFIXES else Path(f"{records}.desc")


def read_records(path: Path) -> dict[str, NDArray[Any]]:
    """Every record of a snapshot, SINGA_VERSION included."""
    with file_errors("read", path), path.open("rb") as file:
        size = path.stat().st_size
        check_room(2 * size, path)
        arrays = by_name(_records(file, size, path), path)
    _check_whole(arrays, path)
    return arrays


def read_snapshot(path: Path) -> Weights:
    """The parameters of a snapshot."""
    arrays = read_records(path)
    arrays.pop(VERSION_NAME, None)
    return Weights(arrays)


def write_snapshot(arrays: Arrays, path: Path) -> None:
    """Write both files, in a form that every version of SINGA reads."""
    if VERSION_NAME in arrays:
        raise ArgumentError(f"SINGA reserves the name {VERSION_NAME!r}. Rename that parameter.")
    with record_writer(path) as writer:
        for name, array in arrays.items():
            writer.write(name, array)


class RecordWriter:
    """Appends records to a file, and keeps their lines for the `.desc`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.lines: dict[str, bytes] = {}

    def write(self, name: str, array: NDArray[Any]) -> int:
        """Add a record and return its size, or refuse it before any byte is written."""
        check_types({name: array}, _CODES, "a SINGA snapshot")
        if not name or name in self.lines:
            raise ArgumentError(
                f"Each tensor of a snapshot needs a name of its own, and {name!r} is "
                f"{'taken' if name else 'empty'}."
            )
        if not array.size:
            raise ArgumentError(f"SINGA cannot read {name!r}, which has no elements. Leave it out.")
        array = np.atleast_1d(array)
        code, key = _CODES[array.dtype.name], name.encode()
        head = TensorProto(shape=array.shape, data_type=code, stride=_row_major(array.shape))
        value = [head.SerializeToString(), *packed_field(TensorProto, _FIELDS[code], array)]
        length = sum(map(len, value))
        start = _KEYED + b"\0" + _LENGTH.pack(len(key)) + key + _LENGTH.pack(length)
        if len(start) + length > MOST_BYTES:
            raise ArgumentError(f"SINGA cannot read {name!r}, which takes 2 GiB. Split it.")
        self._file.writelines([start, *value])
        self.lines[name] = _line(name, array)
        return len(start) + length


@contextmanager
def record_writer(path: Path, version: int = 1100) -> Iterator[RecordWriter]:
    """Yield a writer. Both files replace the earlier ones only if the block succeeds."""
    with atomic_path(description_of(path)) as description, atomic_path(path) as records:
        with records.open("wb") as file:
            writer = RecordWriter(file)
            yield writer
        first = f"SINGA VERSION: {version}\n" if version >= 2000 else f"{version}\n"
        lines = b"".join(writer.lines.values())
        description.write_bytes(lines if path.suffix == ".model" else first.encode() + lines)


def _records(file: IO[bytes], size: int, path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    def take(count: int) -> bytes:
        if count > size - file.tell():
            raise FileFormatError(f"{path} is cut short, or damaged near byte {file.tell():,}.")
        return file.read(count)

    def counted() -> bytes:
        return take(_LENGTH.unpack(take(_LENGTH.size))[0])

    while (start := file.tell()) < size:
        kind = take(len(_KEYED) + 1)[:-1]
        # Only the first record may lack a name: SINGA would give a later one the name before it.
        if kind != _KEYED and (kind != _UNKEYED or start):
            raise FileFormatError(f"{path} has no SINGA record at byte {start:,}.")
        try:
            name = counted().decode() if kind == _KEYED else ""
        except UnicodeDecodeError:
            raise FileFormatError(f"{path} has a damaged name at byte {start:,}.") from None
        yield name, _array(parsed(TensorProto, counted()), f"Tensor {name!r} in {path}")


def _array(tensor: TensorProto | None, what: str) -> NDArray[Any]:
    if tensor is None or unknown_fields(tensor) or min(tensor.shape, default=0) == 0:
        raise FileFormatError(f"{what} is damaged.")
    if tensor.data_type not in _FIELDS:
        raise FileFormatError(f"{what} has the type {tensor.data_type}, which SINGA cannot store.")
    array = shaped(read_field(tensor, _FIELDS[tensor.data_type]), tensor.shape, what)
    strides = list(tensor.stride)
    if strides in ([], [0], _row_major(array.shape)):
        return array
    if strides == [1] and array.ndim == 2:
        return np.ascontiguousarray(array.reshape(array.shape[::-1]).T)
    last = sum(stride * (length - 1) for stride, length in zip(strides, array.shape, strict=False))
    if len(strides) != array.ndim or min(strides) < 0 or last >= array.size:
        raise FileFormatError(f"{what} has strides {strides} that do not fit {array.shape}.")
    steps = [stride * array.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(array, array.shape, steps, writeable=False).copy()


def _check_whole(arrays: Arrays, path: Path) -> None:
    """A file that is cut between records shows it only by the lines left over in its `.desc`."""
    description = description_of(path)
    content = read_bytes(description) if description.is_file() else b""
    start = content.find(b"parameter name: ")
    # A `.bin` and a `.model` share the file, which has a version line if it is the former's.
    if len(records_of(path.with_suffix(""))) > 1 and (start > 0) != (path.suffix == SUFFIXES[0]):
        return
    found = b"".join(_line(name, array) for name, array in arrays.items())
    if start >= 0 and content.startswith(found + b"parameter name: ", start):
        raise FileFormatError(
            f"{path} is cut short: it has {len(arrays)} tensors, and {description.name} lists more."
        )


def _line(name: str, array: NDArray[Any]) -> bytes:
    code, shape = _CODES[array.dtype.name], " ".join(map(str, array.shape))
    return (
        f"parameter name: {name}\tdata type: {code}\tdim: {array.ndim}\tshape: {shape}\n".encode()
    )


def _row_major(shape: tuple[int, ...]) -> list[int]:
    return [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
