"""The functions of `caffe2.python.utils`, under their names."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import ArrayLike, NDArray

from oarlock.base import debugging
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import PathLike, as_path, write_bytes
from oarlock.compat.caffe2.arguments import MakeArgument
from oarlock.proto import caffe2_pb2, caffe_pb2
from oarlock.proto.arrays import as_array
from oarlock.proto.blobs import blob_to_array
from oarlock.proto.guessing import identify
from oarlock.proto.io import M, parse_text, read_content
from oarlock.proto.tensors import fill_tensor, tensor_to_array

if TYPE_CHECKING:
    from oarlock.parameters import ParameterPool

__all__ = [
    "Caffe2TensorToNumpyArray",
    "CaffeBlobToNumpyArray",
    "ConvertProtoToBinary",
    "DebugMode",
    "GetContentFromProto",
    "GetContentFromProtoString",
    "GetGPUMemoryUsageStats",
    "MakeArgument",
    "NumpyArrayToCaffe2Tensor",
    "ResetBlobs",
    "TryReadProtoWithClass",
    "debug",
]

P = ParamSpec("P")
T = TypeVar("T")


class _UndecodableError(FileFormatError, DecodeError):
    """Programs written for Caffe2 catch protobuf's error."""


def CaffeBlobToNumpyArray(blob: caffe_pb2.BlobProto) -> NDArray[Any]:
    """The data of one of the original Caffe's blobs: float32, or float64 if it is stored so."""
    _check_message("blob", blob, "BlobProto", "double_diff")
    return blob_to_array(blob)


def Caffe2TensorToNumpyArray(tensor: caffe2_pb2.TensorProto) -> NDArray[Any]:
    """A tensor's values in their own type and shape. Strings are `bytes` objects."""
    _check_message("tensor", tensor, "TensorProto", "byte_data")
    return tensor_to_array(tensor, f"Tensor {tensor.name!r}" if tensor.name else "The tensor")


def NumpyArrayToCaffe2Tensor(arr: ArrayLike, name: str | None = None) -> caffe2_pb2.TensorProto:
    """A tensor of the array's own type, int64 included."""
    if not isinstance(name, str | bytes | None):
        raise ArgumentError(f"A tensor's name must be a string, got {describe(name)}.")
    return fill_tensor(caffe2_pb2.TensorProto(), as_array(arr, "arr"), name)


def TryReadProtoWithClass(cls: type[M], s: str | bytes) -> M:
    """The message of class `cls` that `s` holds as text or as binary, or else a DecodeError."""
    return _read(s, [cls], "The content", lenient=True)


def GetContentFromProto(obj: Message, function_map: Mapping[Any, Callable[[Any], T]]) -> T:
    """Call the function whose key is the class of `obj`."""
    if type(obj) not in function_map:
        known = ", ".join(getattr(each, "__name__", repr(each)) for each in function_map)
        raise ArgumentError(
            f"function_map has no function for {type(obj).__name__}, only for: {known or 'none'}."
        )
    return function_map[type(obj)](obj)


def GetContentFromProtoString(s: str | bytes, function_map: Mapping[Any, Callable[[Any], T]]) -> T:
    """Read `s` as the class among the keys that fits it best, and call that key's function."""
    if not function_map:
        raise _UndecodableError("function_map is empty, so no class can fit the content.")
    return GetContentFromProto(_read(s, list(function_map), "The content"), function_map)


def ConvertProtoToBinary(
    proto_class: type[Message], filename: PathLike, out_filename: PathLike
) -> None:
    """Read a message from a text or binary file, and write it in binary, atomically."""
    source, target = as_path(filename, "filename"), as_path(out_filename, "out_filename")
    message = _read(read_content(source), [proto_class], source, lenient=True)
    write_bytes(target, message.SerializePartialToString())


def GetGPUMemoryUsageStats() -> dict[str, Any]:
    """Bytes in use and at the peak on each of JAX's devices, which with no GPU are the CPU's.

    `total` is the sum in use. The devices' peaks may come at different moments, so `max_total` is
    the most that is known to have been held at once.
    """
    from oarlock.parameters.memory import memory_stats

    stats = memory_stats()
    devices = [stats[name] for name in stats if not name.startswith("cpu")] or list(stats.values())
    used = np.array([each["bytes_in_use"] for each in devices], np.int64)
    peaks = np.maximum(used, [each.get("peak_bytes_in_use", 0) for each in devices])
    total = int(used.sum())
    return {
        "total_by_gpu": used,
        "max_by_gpu": peaks,
        "total": total,
        "max_total": max(total, int(peaks.max())),
    }


def ResetBlobs(blobs: Iterable[str], pool: "ParameterPool | None" = None) -> None:
    """Free the memory of these parameters. A pool stands in for Caffe2's global workspace.

    It may be left out if exactly one pool in this process has them all.
    """
    from oarlock.parameters import ParameterPool
    from oarlock.parameters.store import stores_with

    if pool is None:
        names = [blobs] if isinstance(blobs, str) else list(blobs)
        found = stores_with(names)
        if names and len(found) != 1:
            raise ArgumentError(f"{len(found)} pools have {describe(names)}. Give one as pool=.")
        for store in found:
            store.free(names)
        return
    if not isinstance(pool, ParameterPool):
        raise ArgumentError(f"pool must be a ParameterPool, got {describe(pool)}.")
    pool.free(blobs)


class DebugMode:
    """Runs a function, and opens the debugger if it raises."""

    @classmethod
    def run(cls, func: Callable[[], T]) -> T:
        """Return `func()`. On an exception, debug it and exit with status 1.

        With no terminal the exception is raised as it is.
        """
        try:
            with debugging.debug():
                return func()
        except Exception as error:
            if debugging.was_debugged(error):
                raise SystemExit(1) from error
            raise


def debug(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it runs under `DebugMode`."""

    @functools.wraps(f)
    def watched(*arguments: P.args, **keywords: P.kwargs) -> T:
        return DebugMode.run(functools.partial(f, *arguments, **keywords))

    return watched


def _read(
    content: str | bytes, classes: Sequence[type[M]], source: PathLike, *, lenient: bool = False
) -> M:
    if not isinstance(content, str | bytes | bytearray | memoryview):
        raise ArgumentError(f"A message is read from str or bytes, got {describe(content)}.")
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, Message)):
            raise ArgumentError(f"A protobuf message class is needed, got {describe(each)}.")
    try:
        if isinstance(content, str):
            return parse_text(content.encode(errors="surrogatepass"), source, classes)
        return identify(bytes(content), classes, source, lenient=lenient)
    except FileFormatError as error:
        raise _UndecodableError(str(error)) from None


def _check_message(name: str, value: object, type_name: str, telling_field: str) -> None:
    """Not by class, so that the messages of a real Caffe or Caffe2 in this process work too."""
    if not (isinstance(value, Message) and hasattr(value, telling_field)):
        raise ArgumentError(f"{name} must be a {type_name}, got {type(value).__name__}.")
