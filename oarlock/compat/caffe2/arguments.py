"""Python values as an operator's arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.proto.arrays import extend_field
from oarlock.proto.caffe2_pb2 import Argument, NetDef

_INT64 = range(-(2**63), 2**63)
# For each kind of value, the field for one and the field for several. The first that fits counts.
_FIELDS: list[tuple[Any, str, str]] = [
    (float | np.floating, "f", "floats"),
    (int | np.integer | np.bool_, "i", "ints"),
    (bytes | str, "s", "strings"),
    (NetDef, "n", "nets"),
    (Message, "s", "strings"),
]


def MakeArgument(key: str, value: object) -> Argument:
    """An Argument with `value` in the field for its type.

    It may be a number, a string, a message, an iterable of one of these, or an array, which is
    flattened. Floats are rounded to float32.
    """
    if not isinstance(key, str):
        raise ArgumentError(f"An argument's key must be a string, got {describe(key)}.")
    argument = Argument(name=key)
    for kind, field, _ in _FIELDS:
        if isinstance(value, kind):
            argument.MergeFrom(Argument(**{field: _stored(key, field, value)}))
            return argument
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind not in "OSUT":
            _add_numbers(argument, array)
            return argument
        value = array.reshape(-1).tolist()
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        raise _refusal(key, value, type(value).__name__)
    values = list(value)
    for kind, field, several in _FIELDS:
        if all(isinstance(each, kind) for each in values):
            getattr(argument, several).extend(_stored(key, field, each) for each in values)
            return argument
    types = " and ".join(sorted({type(each).__name__ for each in values}))
    raise _refusal(key, values, f"{type(value).__name__} of {types}")


def _add_numbers(argument: Argument, array: NDArray[Any]) -> None:
    if array.dtype.kind in "biu":
        if array.dtype.kind == "u":
            _stored(argument.name, "i", array.max(initial=0))
        extend_field(argument, "ints", array)
    elif array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        extend_field(argument, "floats", array)
    else:
        raise _refusal(argument.name, array, f"array of {array.dtype}")


def _stored(key: str, field: str, value: Any) -> Any:
    if field == "f":
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if field == "i":
        if int(value) not in _INT64:
            raise ArgumentError(f"Argument {key!r} holds {describe(value)}, which is beyond int64.")
        return int(value)
    if field == "n":
        return value
    if isinstance(value, Message):
        return value.SerializeToString()
    return value.encode() if isinstance(value, str) else bytes(value)


def _refusal(key: str, value: object, type_name: str) -> ArgumentError:
    return ArgumentError(
        f"Argument {key!r} cannot hold {describe(value)} ({type_name}). Give a number, a string or "
        "a message, or a flat list of one of these."
    )
