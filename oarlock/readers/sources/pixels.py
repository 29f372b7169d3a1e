"""Decoding one image file into floats. Pillow is imported on use."""

import struct
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError, MissingExtraError
from oarlock.base.files import file_errors
from oarlock.readers.sources.image_metadata import without_metadata

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.float32]

# ITU-R BT.601, as in JPEG.
_LUMA = np.array([0.299, 0.587, 0.114])


def require_pillow() -> None:
    try:
        import_module("PIL.Image")
    except ImportError as error:
        raise MissingExtraError.of("Reading images", "Pillow", "images") from error


def read_pixels(
    file: "str | Image", size: tuple[int, int] | None, mode: str, background: float
) -> Pixels:
    """The image as a viewer shows it: [channels, height, width], in [0, 1]."""
    if isinstance(file, str):
        planes = _planes(_decode(file), file, background)
    else:
        planes = _planes(_upright(file.copy()), "The image", background)
    if mode == "L" and len(planes) == 3:
        planes = np.einsum("c,chw->hw", _LUMA, planes)[None].astype(np.float32)
    if size is not None and planes.shape[1:] != size:
        planes = np.stack([_resized(plane, size) for plane in planes])
    if mode == "RGB" and len(planes) == 1:
        planes = planes.repeat(3, axis=0)
    return np.ascontiguousarray(planes.clip(0, 1))


def _decode(file: str) -> "Image":
    from PIL import Image, UnidentifiedImageError

    with file_errors("read", file), open(file, "rb") as stream:
        content = stream.read()
    try:
        # Pillow's decoders report damage as OSError, SyntaxError, ValueError, EOFError and more.
        with suppress(Exception):
            return _upright(Image.open(BytesIO(content)))
        return _upright(Image.open(BytesIO(without_metadata(content))))
    except MemoryError:
        raise
    except Exception as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is damaged, or in a format that Pillow lacks" if unknown else error
        raise FileFormatError(
            f"{file} cannot be read as an image ({reason}). Replace it, convert it to PNG or "
            "JPEG, or remove it."
        ) from error


def _upright(image: "Image") -> "Image":
    from PIL import ImageOps

    image.load()
    # EXIF that cannot be read gives no orientation. That which cannot be written again has
    # turned the image by then.
    with suppress(OSError, SyntaxError, ValueError, TypeError, struct.error, UserWarning):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _planes(image: "Image", file: str, background: float) -> Pixels:
    """One plane or three, laid over the background."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion would clip these at 255, not scale them.
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image)
        if not (levels.min() >= 0 and levels.max() <= white):
            raise FileFormatError(
                f"{file} has values from {levels.min()} to {levels.max()}, outside 0 to {white}, "
                "so its white is unknown. Rescale it, or save it as a 16-bit PNG."
            )
        grey = levels.astype(np.float32) / np.float32(white)
        if (clear := image.info.get("transparency")) is not None:
            grey[levels == clear] = background
        return grey[None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    transparent = image.mode in ("RGBA", "LA", "P", "PA") or "transparency" in image.info
    levels = np.atleast_3d(np.asarray(image.convert("RGBA" if transparent else mode)))
    planes: Pixels = np.ascontiguousarray(levels.transpose(2, 0, 1), np.float32) / np.float32(255)
    if transparent:
        alpha = planes[3]
        planes = planes[: len(mode)] * alpha + np.float32(background) * (1 - alpha)
    return planes


def _resized(plane: Pixels, size: tuple[int, int]) -> Pixels:
    from PIL import Image

    height, width = size
    return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
