"""Caffe2's `init_net.pb`, which has an operator that fills each blob, and its TensorProtos."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.parameters.formats.common import (
    Arrays,
    NotWeightsError,
    Weights,
    by_name,
    check_room,
    check_types,
    type_name,
)
from oarlock.parameters.formats.sealed import text_of, write_sealed
from oarlock.proto.arrays import checked_shape, extend_field, read_field, shaped
from oarlock.proto.caffe2_pb2 import Argument, NetDef, OperatorDef, TensorProto, TensorProtos
from oarlock.proto.tensors import CODES, TYPES, byte_strings, fill_tensor, join_segments, narrowed

INIT_NET_SEAL, TENSORS_SEAL = b"n", b"t"

# No float64: GivenTensorDoubleFill holds its values as float32.
_WRITTEN = {
    "float32": "GivenTensorFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "uint8": "GivenTensorByteStringToUInt8Fill",
    "bool": "GivenTensorBoolFill",
    "bytes": "GivenTensorStringFill",
}
_GIVEN = {operator: dtype for dtype, operator in _WRITTEN.items()}
_GIVEN["GivenTensorDoubleFill"] = "float64"
_CONSTANT = "ConstantFill"


def init_net_weights(net: NetDef, path: Path) -> Weights:
    """The blobs that running `net` would make, less the exporter's stand-ins for the inputs."""
    if others := [op.type for op in net.op if op.input]:
        raise NotWeightsError(
            f"{path} computes with operators such as {others[0]!r}, so it is not an init_net. "
            "The weights of a predict_net.pb are in its init_net.pb."
        )
    filled = [(op, _run(op, path)) for op in net.op]
    while filled and _is_stand_in(*filled[-1]):
        filled.pop()
    return Weights(by_name(((text_of(op.output[0], path), array) for op, array in filled), path))


def write_init_net(arrays: Arrays, path: Path) -> None:
    """Write a net whose operators make these arrays."""
    check_types(arrays, _WRITTEN, "a Caffe2 init_net")
    write_sealed((_filling(name, array) for name, array in arrays.items()), INIT_NET_SEAL, path)


def tensor_weights(bundle: TensorProtos, path: Path) -> Weights:
    """The tensors by name. One that has none is named by its position."""
    pieces: dict[str, list[TensorProto]] = {}
    for at, tensor in enumerate(bundle.protos):
        pieces.setdefault(text_of(tensor.name, path) or str(at), []).append(tensor)
    return Weights(
        {name: join_segments(pieces[name], f"Tensor {name!r} in {path}") for name in pieces}
    )


def write_tensors(arrays: Arrays, path: Path) -> None:
    """Write a TensorProtos message."""
    check_types(arrays, CODES, "a Caffe2 TensorProtos")
    if "" in arrays:
        raise ArgumentError("A Caffe2 tensor's name cannot be empty. Rename that parameter.")

    def pieces() -> Iterator[TensorProtos]:
        for name, array in arrays.items():
            bundle = TensorProtos()
            fill_tensor(bundle.protos.add(), array, name)
            yield bundle

    write_sealed(pieces(), TENSORS_SEAL, path)


def _filling(name: str, array: NDArray[Any]) -> NetDef:
    net, dtype = NetDef(), type_name(array)
    op = net.op.add(output=[name], name=name, type=_WRITTEN[dtype])
    op.arg.add(name="shape", ints=array.shape)
    values = op.arg.add(name="values")
    if dtype == "uint8":
        values.strings.append(array.tobytes())
    elif dtype == "bytes":
        values.strings.extend(array.flat)
    else:
        extend_field(values, "floats" if dtype == "float32" else "ints", array)
    return net


def _is_stand_in(op: OperatorDef, array: NDArray[Any]) -> bool:
    """Our own operators have names, so that a 1 x 1 bias of zero is not taken for one of these."""
    plain = op.type == _WRITTEN["float32"] and not op.name
    return plain and array.shape == (1, 1) and array.tobytes() == bytes(4)


def _run(op: OperatorDef, path: Path) -> NDArray[Any]:
    if len(op.output) != 1:
        raise FileFormatError(f"{path} has an operator with {len(op.output)} outputs, not one.")
    what = f"Blob {op.output[0]!r} in {path}"
    if op.type not in (*_GIVEN, _CONSTANT):
        raise FileFormatError(
            f"{what} is made by the operator {op.type!r}. oarlock reads the GivenTensor fills that "
            "are not quantized, and ConstantFill; a random fill holds no weights."
        )
    given = {each.name: each for each in op.arg}
    shape = checked_shape(given["shape"].ints if "shape" in given else (), what)
    if op.type == _CONSTANT:
        value = given.get("value", Argument())
        dtype = _dtype(given, "int64" if value.HasField("i") else "float32", what)
        check_room(8 * math.prod(shape), path)
        return np.full(shape, _constant(value, dtype, what))
    dtype = _GIVEN[op.type]
    if dtype == "float32":
        dtype = _dtype(given, dtype, what)
    values = given.get("values", Argument())
    if op.type == _WRITTEN["uint8"]:
        return shaped(np.frombuffer(b"".join(values.strings), np.uint8), shape, what)
    if dtype == "bytes":
        return shaped(byte_strings(values.strings), shape, what)
    if dtype.startswith("float"):
        with np.errstate(invalid="ignore"):
            return shaped(read_field(values, "floats").astype(dtype, copy=False), shape, what)
    return shaped(narrowed(read_field(values, "ints"), dtype, what), shape, what)


def _dtype(given: dict[str, Argument], default: str, what: str) -> str:
    if "dtype" not in given:
        return default
    code = given["dtype"].i
    if code not in TYPES or code == TensorProto.FLOAT16:
        raise FileFormatError(f"{what} has the dtype {code}, which Caffe2 cannot fill.")
    return TYPES[code][0]


def _constant(value: Argument, dtype: str, what: str) -> NDArray[Any]:
    field = "s" if dtype == "bytes" else "f" if dtype.startswith("float") else "i"
    if {each.name for each, _ in value.ListFields()} - {"name", field}:
        raise FileFormatError(f"{what} is {dtype}, but the value that fills it is not.")
    if field == "i":
        return narrowed(np.array(value.i, np.int64), dtype, what)
    return np.array(value.s, object) if field == "s" else np.array(value.f, dtype)
