"""Decoding and resizing images as OpenCV does for Caffe: bytes, in the order blue, green, red."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError, MissingExtraError

Pixels = NDArray[np.uint8]


@contextmanager
def opened(content: bytes, name: object) -> Iterator[Any]:
    """Pillow's image, any fault in which says that it is damaged."""
    try:
        from PIL import Image
    except ImportError as error:
        raise MissingExtraError.of(f"Decoding {name}", "Pillow", "caffe") from error
    try:
        yield Image.open(BytesIO(content))
    except MemoryError:
        raise
    # Pillow's decoders report damage as OSError, SyntaxError, ValueError, EOFError and more.
    except Exception as error:
        raise FileFormatError(
            f"{name} is damaged, or is no image that Pillow can read. Replace or remove it."
        ) from error


def decode(content: bytes, name: object, color: bool | None) -> Pixels:
    """[channels, height, width]. With `color` None, the image keeps the channels that it has."""
    with opened(content, name) as image:
        from PIL import Image, ImageOps

        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if color is None:
            mode = "L" if image.mode in ("1", "L") else "RGBA" if "A" in image.mode else "RGB"
        else:
            image, mode = ImageOps.exif_transpose(image), "RGB" if color else "L"
        image.info.pop("transparency", None)
        planes: Pixels = np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)
    return planes[[2, 1, 0, 3][: len(planes)]] if len(planes) > 1 else planes


def resized(pixels: Pixels, height: int, width: int) -> Pixels:
    """Bilinear, between the two nearest pixel centres. Pillow would also smooth when shrinking."""
    values = pixels.astype(np.float32)
    for axis, count in ((1, height), (2, width)):
        length = values.shape[axis]
        places = ((np.arange(count) + 0.5) * length / count - 0.5).clip(0, length - 1)
        below = places.astype(int)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        low, high = values.take(below, axis), values.take(below + 1, axis, mode="clip")
        values = low + (high - low) * share
    return (values + 0.5).astype(np.uint8)
