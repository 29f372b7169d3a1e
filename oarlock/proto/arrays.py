"""Arrays to and from repeated number fields, with no Python object for each element.

protobuf's `extend` converts element by element, but its parser copies a packed field at once. So
an array goes in as the bytes that a file would hold.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.proto.io import MOST_BYTES

_DTYPES: dict[int, np.dtype[Any]] = {
    FieldDescriptor.TYPE_FLOAT: np.dtype("<f4"),
    FieldDescriptor.TYPE_DOUBLE: np.dtype("<f8"),
    FieldDescriptor.TYPE_INT32: np.dtype("i4"),
    FieldDescriptor.TYPE_INT64: np.dtype("i8"),
    FieldDescriptor.TYPE_UINT32: np.dtype("u4"),
}
_CHUNK = 1 << 16
_MOST_AXES = 64


def as_array(value: object, what: str) -> NDArray[Any]:
    """`value` as an array. `what` starts the error's sentence."""
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"{what} cannot be made an array: {error}") from None


def read_field(message: Message, name: str) -> NDArray[Any]:
    """A flat copy of a repeated number field, in the field's own type."""
    values = getattr(message, name)
    dtype = _DTYPES[message.DESCRIPTOR.fields_by_name[name].type]
    if hasattr(values, "__array__"):
        return np.asarray(values).astype(dtype, copy=False)
    return np.fromiter(values, dtype, len(values))


def extend_field(message: Message, name: str, array: NDArray[Any]) -> None:
    """Append `array` in row-major order. Integers must be within the field's range."""
    if pieces := packed_field(type(message), name, array):
        # NumPy asks for huge pages, which fill faster than those of a bytes object.
        content: Any = np.concatenate([np.frombuffer(each, np.uint8) for each in pieces]).data
        del pieces
        message.MergeFromString(content)


def packed_field(kind: type[Message], name: str, array: NDArray[Any]) -> list[Any]:
    """The bytes of a field that holds `array`, in pieces. Floats are not copied if they fit."""
    field = kind.DESCRIPTOR.fields_by_name[name]
    dtype = _DTYPES[field.type]
    if not array.size:
        return []
    parts: list[Any]
    if dtype.kind == "f":
        # As for a Python float, what float32 cannot hold becomes infinite.
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)]
    else:
        flat = array.reshape(-1)
        parts = [_varints(flat[at : at + _CHUNK]) for at in range(0, flat.size, _CHUNK)]
    size = sum(map(len, parts))
    head = field_head(field.number, size)
    if len(head) + size > MOST_BYTES:
        raise ArgumentError(
            f"An array of shape {array.shape} takes {size:,} bytes, and a protobuf message holds "
            "less than 2 GiB. Split it, or save it as .safetensors."
        )
    return [head, *parts]


def field_head(number: int, size: int) -> bytes:
    """The bytes that announce `size` bytes of a message, a string or packed numbers."""
    head = bytearray()
    for value in (number << 3 | 2, size):
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)


def checked_shape(dims: Iterable[int], what: str) -> tuple[int, ...]:
    """`dims` as a shape that NumPy can make. `what` starts the error's sentence."""
    shape = tuple(map(int, dims))
    if len(shape) > _MOST_AXES:
        raise FileFormatError(f"{what} has {len(shape):,} axes, which no array can have.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**59:
        raise FileFormatError(f"{what} has the impossible shape {shape}.")
    return shape


def shaped(values: NDArray[Any], dims: Iterable[int], what: str) -> NDArray[Any]:
    """Flat `values` in the shape that their message states, which they must fill exactly."""
    shape = checked_shape(dims, what)
    if math.prod(shape) != values.size:
        raise FileFormatError(
            f"{what} has {values.size:,} values, but its shape {shape} needs {math.prod(shape):,}."
        )
    return values.reshape(shape)


def _varints(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Seven bits a byte, lowest first. A negative number takes all 64 bits."""
    rest = values.astype(np.int64).view(np.uint64)
    width = max(1, math.ceil(int(rest.max()).bit_length() / 7))
    digits = np.empty((rest.size, width), np.uint8)
    used = np.ones((rest.size, width), bool)
    for at in range(width):
        low = rest.astype(np.uint8) & 0x7F
        rest >>= np.uint64(7)
        more = rest != 0
        digits[:, at] = low | more.view(np.uint8) << 7
        if at + 1 < width:
            used[:, at + 1] = more
    return digits[used]
