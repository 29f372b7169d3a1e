"""pycaffe's `caffe.io`: arrays to and from messages, and images on their way into a net."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError, FileFormatError, UnknownNameError, choices
from oarlock.base.files import PathLike, as_path, read_bytes
from oarlock.compat.caffe.data.pictures import opened
from oarlock.compat.caffe.fillers import Array
from oarlock.proto import caffe_pb2 as caffe_pb2
from oarlock.proto.arrays import extend_field, read_field, shaped
from oarlock.proto.blobs import blob_to_array, fill_blob
from oarlock.proto.caffe_pb2 import BlobProto, BlobProtoVector, Datum

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]

_LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)


def blobproto_to_array(blob: BlobProto, return_diff: bool = False) -> NDArray[np.float64]:
    """The blob's data, or its diff, as float64 in the blob's shape.

    Example:
        blob = caffe_pb2.BlobProto.FromString(Path("mean.binaryproto").read_bytes())
        mean = caffe.io.blobproto_to_array(blob)[0]
    """
    return blob_to_array(blob, diff=return_diff).astype(np.float64)


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> BlobProto:
    """A blob with the array's shape and its values as float32, and with `diff` if that is given."""
    data, gradient = _reals(arr, "arr"), None if diff is None else _reals(diff, "diff")
    if gradient is not None and gradient.shape != data.shape:
        raise ArgumentError(f"diff needs the shape {data.shape} of arr, but has {gradient.shape}.")
    return fill_blob(BlobProto(), data, gradient)


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    """The arrays as a serialized BlobProtoVector."""
    return BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    """The arrays of a serialized BlobProtoVector."""
    try:
        return [blobproto_to_array(each) for each in BlobProtoVector.FromString(str).blobs]
    except DecodeError:
        raise FileFormatError("These bytes are not a whole BlobProtoVector.") from None


def array_to_datum(arr: ArrayLike, label: int | None = None) -> Datum:
    """A record for a database, from [channels, height, width]. All but uint8 is kept as float32."""
    array = np.asarray(arr)
    channels, height, width = _reals(array, "arr", axes=3).shape
    datum = Datum(channels=channels, height=height, width=width)
    if array.dtype == np.uint8:
        datum.data = array.tobytes()
    else:
        extend_field(datum, "float_data", array.astype(np.float32))
    if label is not None:
        datum.label = whole_number("label", label, -(2**31), 2**31 - 1)
    return datum


def datum_to_array(datum: Datum) -> NDArray[Any]:
    """A record's [channels, height, width], as uint8 or as float64."""
    if datum.encoded:
        raise ArgumentError(
            "The datum holds an image file. Decode its `data` with an image library."
        )
    if datum.data:
        values: NDArray[Any] = np.frombuffer(datum.data, np.uint8).copy()
    else:
        values = read_field(datum, "float_data").astype(np.float64)
    return shaped(values, (datum.channels, datum.height, datum.width), "The datum")


def load_image(filename: PathLike, color: bool = True) -> Array:
    """An image file as float32 from 0 to 1: [height, width, 3] in RGB, or with no `color` 1.

    Transparency is dropped, and the pixels are taken as they are stored, whatever EXIF says.
    """
    path = as_path(filename, "filename")
    with opened(read_bytes(path), path) as image:
        image.info.pop("transparency", None)
        if image.mode.startswith("I") or image.mode == "F":
            pixels: NDArray[Any] = np.asarray(image, np.float32) / (
                1 if image.mode == "F" else 65535
            )
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            pixels = np.asarray(image.convert(mode), np.float32) / 255
    if pixels.ndim == 2:
        return np.repeat(pixels[:, :, None], 3 if color else 1, axis=2)
    return pixels if color else (pixels @ _LUMINANCE)[:, :, None]


def resize_image(im: ArrayLike, new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """[height, width, channels] resized to `new_dims`, by splines of the order 0 to 5.

    One or three channels are resized as scikit-image does for pycaffe: smoothed first where they
    shrink, and with the image's least value beyond its edge. Others keep their corner pixels.
    """
    from scipy import ndimage

    image, order = _reals(im, "im", axes=3), whole_number("interp_order", interp_order, 0, 5)
    shape = (*_pair(new_dims, "new_dims"), image.shape[2])
    if not image.size:
        raise ArgumentError(f"An image of shape {image.shape} has no pixels to resize.")
    if shape == image.shape:
        return image.copy()
    zoom = np.divide(shape, image.shape)
    if shape[2] not in (1, 3):
        return np.asarray(ndimage.zoom(image, zoom, order=order), np.float32)
    least, most = image.min(), image.max()
    smooth = ndimage.gaussian_filter(image - least, (1 / zoom - 1).clip(0) / 2, mode="constant")
    resized = ndimage.zoom(smooth, zoom, order=order, mode="grid-constant", grid_mode=True)
    return np.asarray((resized + least).clip(least, most), np.float32)


def oversample(images: Iterable[ArrayLike], crop_dims: Sequence[int]) -> Array:
    """Ten crops of each [height, width, channels]: the corners, the centre, and their mirrors."""
    crops = []
    for each in images:
        image = _reals(each, "Each image", axes=3)
        centre = centre_crop(image, crop_dims)
        height, width = centre.shape[:2]
        rows, columns = (np.s_[:height], np.s_[-height:]), (np.s_[:width], np.s_[-width:])
        five = [*(image[row, column] for row in rows for column in columns), centre]
        crops += [*five, *(crop[:, ::-1] for crop in five)]
    return np.array(crops, np.float32)


def centre_crop(image: Array, crop_dims: Sequence[int]) -> Array:
    """The middle of [height, width, channels]."""
    height, width = _pair(crop_dims, "crop_dims")
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    if min(top, left) < 0:
        raise ArgumentError(f"An image of {image.shape[:2]} has no crop of {(height, width)}.")
    return image[top : top + height, left : left + width]


class Transformer:
    """Turns images into a net's inputs, and back.

    `preprocess` resizes, and then applies those of these that are set: `transpose`, `channel_swap`,
    `raw_scale`, `mean` and `input_scale`. Each is a dict by the input's name.

    Args:
        inputs: The shape of each input blob, by its name.

    Example:
        transformer = caffe.io.Transformer({"data": net.blobs["data"].shape})
        transformer.set_transpose("data", (2, 0, 1))
        transformer.set_raw_scale("data", 255)
        net.blobs["data"].data[0] = transformer.preprocess("data", caffe.io.load_image("cat.jpg"))
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, Any] = {}

    def preprocess(self, in_: str, data: ArrayLike) -> Array:
        """One image of [height, width, channels] as a row of the input `in_`. It is not changed."""
        x, size = _reals(data, "data"), self._shape(in_)[2:]
        if x.shape[:2] != size:
            x = resize_image(x, size)
        if in_ in self.transpose:
            x = _reals(x, "data", axes=len(self.transpose[in_])).transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            if len(x) <= max(order := list(self.channel_swap[in_])):
                raise ArgumentError(f"An image of shape {x.shape} lacks the channels {order}.")
            x = x[order]
        scaled = x * self.raw_scale.get(in_, 1) - self.mean.get(in_, 0)
        return np.asarray(scaled * self.input_scale.get(in_, 1), np.float32)

    def deprocess(self, in_: str, data: ArrayLike) -> Array:
        """Undo `preprocess`, but for its resizing. `data` is one row, or a batch of one."""
        x = _reals(data, "data")
        x = x[0] if x.ndim == len(self._shape(in_)) and len(x) == 1 else x
        x = (x / self.input_scale.get(in_, 1) + self.mean.get(in_, 0)) / self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            x = x[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            x = _reals(x, "data", axes=len(self.transpose[in_]))
            x = x.transpose(np.argsort(self.transpose[in_]))
        return x.astype(np.float32)

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Put an image's axes in this order. (2, 0, 1) brings the channels to the front."""
        if sorted(order) != [*range(count := len(self._shape(in_)) - 1)]:
            raise ArgumentError(f"The order {order} must name each of {count} axes once.")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Take the channels in this order, after the transpose. (2, 1, 0) turns RGB into BGR."""
        if len(order) != (count := self._shape(in_)[1]):
            raise ArgumentError(f"The order {order} needs an entry for each of {count} channels.")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply by this before the mean is subtracted: 255 for a net that learned on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = number("scale", scale)

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Subtract one value for each channel, or an image, which is resized to fit."""
        given, row = _reals(mean, "mean"), self._shape(in_)[1:]
        image = (
            given[:, None, None] if given.ndim == 1 else given[None] if given.ndim == 2 else given
        )
        if image.ndim != 3 or len(image) != row[0]:
            raise ArgumentError(
                f"Input {in_!r} needs a mean of {row[0]} values, or of shape {row}, got shape "
                f"{given.shape}."
            )
        if image.shape[1:] not in ((1, 1), row[1:]):
            image = resize_image(image.transpose(1, 2, 0), row[1:]).transpose(2, 0, 1)
        self.mean[in_] = image

    def set_input_scale(self, in_: str, scale: ArrayLike) -> None:
        """Multiply by this after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = _reals(scale, "scale")

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise UnknownNameError(f"There is no input {name!r}. {choices(name, self.inputs)}")
        return tuple(self.inputs[name])


def _reals(given: ArrayLike, name: str, axes: int | None = None) -> Array:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or axes not in (None, array.ndim):
        needed = "real numbers" if axes is None else f"real numbers on {axes} axes"
        raise ArgumentError(f"{name} must be an array of {needed}, got {describe(given)}.")
    return array.astype(np.float32, copy=False)


def _pair(given: Sequence[int], name: str) -> tuple[int, int]:
    if np.shape(given) != (2,):
        raise ArgumentError(f"{name} must be a height and a width, got {describe(given)}.")
    height, width = (whole_number(name, int(n) if n == int(n) else n) for n in given)
    return height, width
