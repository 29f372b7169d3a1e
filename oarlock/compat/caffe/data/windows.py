"""The WindowData layer of R-CNN."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.base.errors import FileFormatError
from oarlock.base.files import read_bytes
from oarlock.compat.caffe.data.pictures import decode, resized
from oarlock.compat.caffe.data.sources import Batch
from oarlock.compat.caffe.data.transforms import TransformingSource
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.process import notify
from oarlock.proto.shapes import Shape


class _Window(NamedTuple):
    """`rows` and `columns` each give the first and the last pixel."""

    image: Path
    label: int
    overlap: float
    rows: tuple[int, int]
    columns: tuple[int, int]


def _rounded(value: float) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


class WindowSource(TransformingSource):
    """Random background boxes and then random foreground boxes, each warped to `crop_size`."""

    def open(self) -> dict[str, Shape]:
        self.open_transform()
        self._given = given = self.site.message.window_data_param
        self._size = size = self.transform.crop_size
        if size <= 2 * given.context_pad or not 0 <= given.fg_fraction <= 1:
            raise self.site.error(
                "needs a crop_size above twice its context_pad, and an fg_fraction from 0 to 1."
            )
        if self.transform.scale not in (1, given.scale):
            notify(
                f"As in Caffe, layer {self.site.message.name!r} ignores the scale of its "
                "transform_param. Its own is in the window_data_param of a `layer`."
            )
        if self.transform.HasField("mean_file"):
            start = max(self.mean.shape[2] - size, 0) // 2
            self.mean = self.mean[:, start : start + size, start : start + size]
        if self.mean.shape not in ((1, 1, 1), (3, 1, 1), (3, size, size)):
            raise self.site.error("needs a mean for three channels that covers its crop_size.")
        windows, count = self._windows(), self.site.positive("batch_size", given.batch_size)
        ahead = int(np.float32(count) * np.float32(given.fg_fraction))
        behind = min(given.bg_threshold, given.fg_threshold)
        self._draws = [
            (count - ahead, [each._replace(label=0) for each in windows if each.overlap < behind]),
            (ahead, [each for each in windows if each.overlap >= given.fg_threshold]),
        ]
        for (wanted, found), name in zip(self._draws, ("background", "foreground"), strict=True):
            if wanted and not found:
                raise self.data_error(f"finds no {name} box in {given.source}.")
        if any(each.label < 1 for each in self._draws[1][1]):
            raise self.data_error(f"finds a foreground box with a class below 1 in {given.source}.")
        return self.named((count, 3, size, size), (count,))

    def read(self) -> Batch:
        windows = [
            found[self.random.integers(len(found))]
            for wanted, found in self._draws
            for _ in range(wanted)
        ]
        labels = np.array([each.label for each in windows], np.float32)
        return self.named(np.stack([self._warped(each) for each in windows]), labels)

    def _windows(self) -> list[_Window]:
        path, text = self.source_text(self._given.source)
        words, windows, images = iter(text.split()), [], 0
        try:
            for mark in words:
                _, name, _, _, _, count = (next(words) for _ in range(6))
                if mark != "#":
                    raise ValueError(mark)
                image = Path(self._given.root_folder + name).absolute()
                for _ in range(int(count)):
                    label, overlap = int(next(words)), float(np.float32(next(words)))
                    left, top, right, bottom = [int(next(words)) for _ in range(4)]
                    windows.append(_Window(image, label, overlap, (top, bottom), (left, right)))
                images += 1
        except (StopIteration, RuntimeError, ValueError):
            raise FileFormatError(
                f"In {path}, the entry after {images} whole one(s) is not `# index path channels "
                "height width count`, and then `class overlap x1 y1 x2 y2` for each box."
            ) from None
        return windows

    def _warped(self, window: _Window) -> Array:
        pixels, size = decode(read_bytes(window.image), window.image, True), self._size
        mirrored = self.transform.mirror and self.random.random() < 0.5
        halves = [(last - first + 1) / 2 for first, last in (window.rows, window.columns)]
        square = self._given.crop_mode == "square"
        taken, placed = [], []
        for axis, (first, last) in enumerate((window.rows, window.columns)):
            if self._given.context_pad or square:
                reach = max(halves) if square else halves[axis]
                reach *= size / (size - 2 * self._given.context_pad)
                centre = first + halves[axis]
                first, last = _rounded(centre - reach), _rounded(centre + reach)
            inside = range(max(first, 0), min(last + 1, pixels.shape[1 + axis]))
            if not inside:
                raise self.data_error(f"has a box with no pixel of {window.image} in it.")
            scale = size / (last - first + 1)
            lost = last + 1 - inside.stop if axis and mirrored else inside.start - first
            start = min(_rounded(lost * scale), size - 1)
            taken.append(slice(inside.start, inside.stop))
            placed.append(slice(start, min(start + max(_rounded(len(inside) * scale), 1), size)))
        part = resized(pixels[:, taken[0], taken[1]], *(each.stop - each.start for each in placed))
        image, where = np.zeros((3, size, size), np.float32), np.s_[:, placed[0], placed[1]]
        image[where] = part[:, :, ::-1] if mirrored else part
        image[where] -= np.broadcast_to(self.mean, image.shape)[where]
        image *= self._given.scale
        return image
