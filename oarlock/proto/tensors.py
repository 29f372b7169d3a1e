"""Caffe2's TensorProto to and from NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.proto.arrays import checked_shape, extend_field, read_field, shaped
from oarlock.proto.caffe2_pb2 import TensorProto

# For each of Caffe2's types, NumPy's name for it and the field that holds its values.
TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.FLOAT16: ("float16", "int32_data"),
    TensorProto.INT8: ("int8", "int32_data"),
    TensorProto.INT16: ("int16", "int32_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.UINT8: ("uint8", "int32_data"),
    TensorProto.UINT16: ("uint16", "int32_data"),
    TensorProto.BOOL: ("bool", "int32_data"),
    TensorProto.STRING: ("bytes", "string_data"),
}
CODES = {name: code for code, (name, _) in TYPES.items()}

_BFLOAT16_FORMAT = 1


class UnsupportedTypeError(ArgumentError, RuntimeError):
    """Programs written for Caffe2 catch a RuntimeError here."""


class NoArrayError(FileFormatError, RuntimeError):
    """The same, for a tensor that is of a type with no array."""


def tensor_to_array(tensor: TensorProto, what: str = "The tensor") -> NDArray[Any]:
    """The values in their own type. Strings are `bytes` objects. `what` starts an error."""
    return join_segments([tensor], what)


def join_segments(pieces: Sequence[TensorProto], what: str) -> NDArray[Any]:
    """The array of one tensor, which Caffe2 may have split among several messages."""
    first, parts, end = pieces[0], [], 0
    size = math.prod(checked_shape(first.dims, what))
    for piece in sorted(pieces, key=lambda piece: piece.segment.begin):
        parts.append(_flat_values(piece, what))
        if piece.HasField("segment") or len(pieces) > 1:
            span = piece.segment.begin, piece.segment.end
            alike = (piece.dims, piece.data_type) == (first.dims, first.data_type)
            if not alike or span != (end, end + parts[-1].size):
                raise FileFormatError(
                    f"{what} is given twice, or its segment {span[0]}..{span[1]} does not hold "
                    f"the values that follow the first {end:,} of its {size:,}."
                )
            end = span[1]
    return shaped(parts[0] if len(parts) == 1 else np.concatenate(parts), first.dims, what)


def fill_tensor(tensor: TensorProto, array: NDArray[Any], name: str | None = None) -> TensorProto:
    """Fill an empty tensor. Text is stored as UTF-8."""
    code = CODES.get("bytes" if array.dtype.kind in "OSUT" else array.dtype.name)
    if code is None:
        raise UnsupportedTypeError(
            f"Caffe2 has no type for {array.dtype}. Convert the array to one of {', '.join(CODES)}."
        )
    tensor.dims.extend(array.shape)
    tensor.data_type = code  # type: ignore[assignment]
    if name:
        tensor.name = name
    if code == TensorProto.STRING:
        tensor.string_data.extend(map(_encoded, array.reshape(-1).tolist()))
    elif code == TensorProto.FLOAT16:
        extend_field(tensor, "int32_data", array.astype(np.float16, copy=False).view(np.uint16))
    else:
        extend_field(tensor, TYPES[code][1], array)
    return tensor


def narrowed(values: NDArray[Any], dtype: str, what: str) -> NDArray[Any]:
    """Integers from a wider field in their own type, which must hold them all."""
    result = values.astype(dtype, copy=False)
    if result is not values and not np.array_equal(result, values):
        raise FileFormatError(f"{what} holds a value that is not {dtype}, so it is damaged.")
    return result


def byte_strings(values: Sequence[bytes]) -> NDArray[Any]:
    """An array of objects, since NumPy's own byte strings lose their trailing zeros."""
    return np.fromiter(values, object, len(values))


def _flat_values(tensor: TensorProto, what: str) -> NDArray[Any]:
    code = tensor.data_type
    if code == TensorProto.BYTE:
        return _from_bytes(tensor.byte_data, "uint8", what)
    # A real Caffe2's message has only one of storage_type and data_format, or neither.
    storage = getattr(tensor, "storage_type", TensorProto.TYPED)
    if code not in TYPES or storage in (TensorProto.EXTERNAL, TensorProto.NO_CONTENT):
        raise NoArrayError(
            f"{what} holds no array: its type is {TensorProto.DataType.Name(code)}, and its "
            f"storage {TensorProto.StorageType.Name(storage)}."
        )
    dtype, field = TYPES[code]
    if code == TensorProto.STRING:
        return byte_strings(tensor.string_data)
    if code == TensorProto.FLOAT and getattr(tensor, "data_format", 0) == _BFLOAT16_FORMAT:
        halves = _from_bytes(tensor.raw_data, "uint16", what)
        return (halves.astype(np.uint32) << 16).view(np.float32)
    if not getattr(tensor, field):
        return _from_bytes(tensor.raw_data or tensor.byte_data, dtype, what)
    values = read_field(tensor, field)
    if code == TensorProto.FLOAT16:
        return narrowed(values, "uint16", what).view(np.float16)
    return narrowed(values, dtype, what)


def _from_bytes(content: bytes, dtype: str, what: str) -> NDArray[Any]:
    stored = np.dtype("uint8" if dtype == "bool" else dtype).newbyteorder("<")
    if len(content) % stored.itemsize:
        raise FileFormatError(f"{what} has {len(content):,} bytes, which are not whole {dtype}s.")
    values = np.frombuffer(content, stored).copy()
    return narrowed(values, dtype, what) if dtype == "bool" else values.astype(dtype, copy=False)


def _encoded(value: object) -> bytes:
    if not isinstance(value, str | bytes):
        raise ArgumentError(
            f"An array of objects must hold bytes or str, but has a {type(value).__name__}."
        )
    return value.encode() if isinstance(value, str) else value
