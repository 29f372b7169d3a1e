"""Images in a folder for each class, and images that have no class."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from oarlock.base.checks import describe, flag, number, one_of, whole_number
from oarlock.base.errors import ArgumentError, FileFormatError, choices
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.base.labels import named_labels
from oarlock.readers.draws import Draw, Draws
from oarlock.readers.protocol import Reader
from oarlock.readers.seeking import SeekingReader
from oarlock.readers.sources.pixels import read_pixels, require_pillow
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.columns import Sample, name_list

# HEIC and the like are listed so that they are refused by name, rather than skipped as strays.
_IMAGE_NAME = re.compile(
    r"\.(png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|p[bgnp]m|tga|jp2|avif|hei[cf]|jxl)$", re.IGNORECASE
)
_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")


class ImageFolder:
    """The reader that `image_folder` returns.

    `classes` are the names in the order of their labels, `files` the images class by class, and
    `shape` the channels, height and width of each.
    """

    def __init__(
        self,
        images: dict[str, list[str]],
        size: tuple[int, int] | None,
        mode: str,
        background: float,
        seed: int | None,
        *,
        has_chosen_classes: bool = False,
    ) -> None:
        self.classes = list(images)
        self.files = tuple(file for files in images.values() for file in files)
        labels = named_labels(self.classes, is_chosen=has_chosen_classes)
        self._labels = [labels[at] for at, files in enumerate(images.values()) for _ in files]
        self._options = size, mode, background
        self._draws = None if seed is None else Draws(seed)
        self.shape: tuple[int, ...] = read_pixels(self.files[0], *self._options).shape

    def __call__(self) -> Iterator[Sample]:
        if self._draws is None:
            return self._in_order(range(len(self.files)))
        return self._shuffled(self._draws.next_round())

    def _shuffled(self, this: AbstractContextManager[Draw]) -> Iterator[Sample]:
        with this as draw:
            yield from self._in_order(draw.generator().permutation(len(self.files)).tolist())

    def _in_order(self, order: Sequence[int]) -> Iterator[Sample]:
        for at in order:
            pixels = read_pixels(self.files[at], *self._options)
            if pixels.shape != self.shape:
                _, height, width = self.shape
                raise FileFormatError(
                    f"{self.files[at]} is {pixels.shape[1]} high and {pixels.shape[2]} wide, but "
                    f"{self.files[0]} is {height} high and {width} wide. Pass "
                    f"size=({height}, {width}) to resize them all."
                )
            yield {"pixel": pixels.reshape(-1), "label": self._labels[at]}


def image_folder(
    folder: PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    mode: str = "RGB",
    classes: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    background: float = 1.0,
) -> ImageFolder:
    """`{"pixel": float32 vector in [0, 1], "label": int}` for each image below `folder`.

    Each sub-folder is a class, numbered in sorted order unless `classes` gives another. Pixels
    are in channel, height, width order; `size` is (height, width), and `mode` "RGB" or "L" (grey).
    `shuffle` gives each pass and each further reading within one an order of its own, from
    `seed`. Transparent pixels show the grey level `background`.
    """
    root = as_path(folder, "folder").absolute()
    mode = one_of("mode", mode, ("RGB", "L"))
    background = number("background", background, least=0, most=1)
    seed = whole_number("seed", seed, least=0)
    order = seed if flag("shuffle", shuffle) else None
    names = None if classes is None else name_list("classes", classes, least=1)
    height_and_width = None if size is None else _size(size)
    require_pillow()
    options = height_and_width, mode, background, order
    return ImageFolder(_by_class(root, names), *options, has_chosen_classes=names is not None)


def images(
    source: Any,
    *,
    size: int | tuple[int, int] | None = None,
    mode: str = "RGB",
    background: float = 1.0,
) -> Reader[Sample]:
    """`{"pixel": float32 vector in [0, 1]}` for images that have no class, as for `infer`.

    Args:
        source: An image file, a Pillow image, or a folder, whose images at any depth come in the
            order of their names. Or a list of those.
        size, mode, background: As for `image_folder`.

    Example:
        >>> from oarlock import readers
        >>> from PIL import Image
        >>> list(readers.images(Image.new("L", (4, 4), 255), size=1, mode="L")())
        [{'pixel': array([1.], dtype=float32)}]
    """
    mode = one_of("mode", mode, ("RGB", "L"))
    background = number("background", background, least=0, most=1)
    height_and_width = None if size is None else _size(size)
    require_pillow()
    found: list[Any] = []
    for each in source if isinstance(source, list | tuple) else [source]:
        if _is_pillow_image(each):
            found.append(each)
        elif not (path := as_path(each, "source")).is_dir():
            found.append(str(existing_file(path)))
        elif below := images_below(path.absolute()):
            found += below
        else:
            raise FileFormatError(f"{path} has no images.")

    def samples(first: int) -> Iterator[Sample]:
        for image in found[first:]:
            yield {"pixel": read_pixels(image, height_and_width, mode, background).reshape(-1)}

    return SeekingReader(samples, None)


def is_image(source: object) -> bool:
    """Whether it is a Pillow image, or a path with an image's suffix."""
    is_path = isinstance(source, str | os.PathLike)
    return bool(_IMAGE_NAME.search(str(source))) if is_path else _is_pillow_image(source)


def _is_pillow_image(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _size(size: object) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"size must be a number or (height, width), got {describe(size)}.")
    height, width = (whole_number("size", side, most=16_384) for side in sides)
    return height, width


def _by_class(root: Path, classes: list[str] | None) -> dict[str, list[str]]:
    above = {os.path.realpath(root)}
    found = {each.name: _images(each.path, above) for each in _entries(root) if each.is_dir()}
    if not any(found.values()):
        raise FileFormatError(
            f"{root} has no sub-folder with images. Put each class in a folder of its own, as in "
            f"{root / 'cat' / '1.jpg'}."
        )
    for name, files in found.items():
        if classes is None and not files:
            raise FileFormatError(
                f"{root / name} has no images. Remove it, or say with classes=[...] whether it is "
                "a class."
            )
        if classes is not None and files and name not in classes:
            raise FileFormatError(
                f"{root / name} has images, but is not in classes. {choices(name, classes)}"
            )
    return {name: found.get(name, []) for name in classes or found}


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    with file_errors("read", folder), os.scandir(folder) as entries:
        shown = [each for each in entries if not each.name.startswith(_HIDDEN)]
    return sorted(shown, key=lambda each: each.name)


def images_below(folder: PathLike) -> list[str]:
    """The paths of the images in `folder`, at any depth."""
    return _images(str(folder), set())


def _images(folder: str, above: set[str]) -> list[str]:
    """The images at any depth. A link back to a folder `above` is not followed."""
    if (real := os.path.realpath(folder)) in above:
        return []
    files = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += _images(entry.path, above | {real})
        elif _IMAGE_NAME.search(entry.name):
            files.append(entry.path)
    return files
