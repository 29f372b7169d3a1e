"""Images as Paddle has them from OpenCV: [height, width, channels], as blue, green and red."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import whole_number
from oarlock.base.files import PathLike, as_path, read_bytes
from oarlock.compat.caffe.data.pictures import decode

__all__ = [
    "center_crop",
    "left_right_flip",
    "load_and_transform",
    "load_image",
    "load_image_bytes",
    "random_crop",
    "resize_short",
    "simple_transform",
    "to_chw",
]

Image = NDArray[Any]


def load_image(file: PathLike, is_color: bool = True) -> Image:
    """An image file's pixels as bytes. A grey image has no axis of channels."""
    return _decoded(read_bytes(as_path(file)), file, is_color)


def load_image_bytes(bytes: bytes, is_color: bool = True) -> Image:
    """As `load_image`, from a file's content."""
    return _decoded(bytes, "The image", is_color)


def _decoded(content: bytes, name: object, is_color: bool) -> Image:
    planes = decode(content, name, bool(is_color))
    return np.array(planes.transpose(1, 2, 0) if is_color else planes[0], order="C")


def resize_short(im: Image, size: int) -> Image:
    """Scale an image so that its shorter side is `size`, by OpenCV's bicubic rule."""
    values, size = im.astype(np.float32), whole_number("size", size)
    for axis, length in enumerate(im.shape[:2]):
        count = size * length // min(im.shape[:2])
        places = (np.arange(count) + 0.5) * length / count - 0.5
        taps = np.floor(places).astype(int) + np.arange(-1, 3)[:, None]
        gaps = np.abs(taps - places).astype(np.float32)
        near, far = (1.25 * gaps - 2.25) * gaps**2 + 1, -0.75 * (gaps - 1) * (gaps - 2) ** 2
        weights = np.where(gaps <= 1, near, far).reshape(4, count, *[1] * (im.ndim - 1 - axis))
        parts = [values.take(taps[at], axis, mode="clip") * weights[at] for at in range(4)]
        values = np.sum(parts, axis=0)
    if im.dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(im.dtype).min, np.iinfo(im.dtype).max)
    return values.astype(im.dtype)


def to_chw(im: Image, order: Sequence[int] = (2, 0, 1)) -> Image:
    """With the channels first."""
    return im.transpose(order)


def center_crop(im: Image, size: int, is_color: bool = True) -> Image:
    """The square of this size in the middle."""
    top, left = (room // 2 for room in _room(im, size))
    return im[top : top + size, left : left + size]


def random_crop(im: Image, size: int, is_color: bool = True) -> Image:
    """A square of this size, at a place that NumPy's global generator draws."""
    top, left = (np.random.randint(room + 1) for room in _room(im, size))
    return im[top : top + size, left : left + size]


def _room(im: Image, size: int) -> list[int]:
    whole_number("A crop's size", size, most=min(im.shape[:2]))
    return [length - size for length in im.shape[:2]]


def left_right_flip(im: Image) -> Image:
    """The mirror image."""
    return im[:, ::-1]


def simple_transform(
    im: Image,
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: ArrayLike | None = None,
) -> Image:
    """Resize, crop, put the channels first, and subtract a `mean` for each channel or each value.

    For training the crop is random, and half the images are mirrored. The result is float32.
    """
    im = (random_crop if is_train else center_crop)(resize_short(im, resize_size), crop_size)
    if is_train and np.random.randint(2) == 0:
        im = left_right_flip(im)
    im = (to_chw(im) if im.ndim == 3 else im).astype(np.float32)
    means = np.asarray(0 if mean is None else mean, np.float32)
    im -= means[:, None, None] if means.ndim == 1 and im.ndim == 3 else means
    return im


def load_and_transform(
    filename: PathLike,
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: ArrayLike | None = None,
) -> Image:
    """`simple_transform` of an image file."""
    image = load_image(filename, is_color)
    return simple_transform(image, resize_size, crop_size, is_train, is_color, mean)
