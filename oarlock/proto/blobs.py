"""Caffe's BlobProto to and from NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.proto.arrays import extend_field, read_field, shaped
from oarlock.proto.caffe_pb2 import BlobProto

_LEGACY_AXES = ("num", "channels", "height", "width")


def is_legacy(blob: BlobProto) -> bool:
    """Whether the shape is the old four numbers, which fit any shape padded with 1s on the left."""
    old = [getattr(blob, axis) for axis in _LEGACY_AXES]
    if blob.HasField("shape") and (not blob.num or old == [1, 1, 1, *blob.shape.dim]):
        return False
    return any(blob.HasField(axis) for axis in _LEGACY_AXES)  # type: ignore[arg-type]


def blob_to_array(blob: BlobProto, what: str = "The blob", *, diff: bool = False) -> NDArray[Any]:
    """The data or the diff: float64 if stored so, else float32. `what` starts an error."""
    name = "diff" if diff else "data"
    values = read_field(blob, f"double_{name}" if getattr(blob, f"double_{name}") else name)
    dims = [getattr(blob, axis) for axis in _LEGACY_AXES] if is_legacy(blob) else blob.shape.dim
    return shaped(values, dims, what)


def fill_blob(blob: BlobProto, array: NDArray[Any], diff: NDArray[Any] | None = None) -> BlobProto:
    """Fill an empty blob, such as `layer.blobs.add()`. All but float64 is stored as float32."""
    if array.ndim:
        blob.shape.dim.extend(array.shape)
    prefix = "double_" if array.dtype.type is np.float64 else ""
    extend_field(blob, f"{prefix}data", array)
    if diff is not None:
        extend_field(blob, f"{prefix}diff", diff)
    return blob
