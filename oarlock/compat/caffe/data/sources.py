"""What data layers share, and those that read no files."""

import errno
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.errors import ArgumentError, DataError, MissingFileError
from oarlock.base.files import read_bytes, refuse_url
from oarlock.base.text import decode_text
from oarlock.compat.caffe.fillers import Array, fill, filler_complaint
from oarlock.compat.caffe.translators.site import Site
from oarlock.proto.caffe_pb2 import FillerParameter
from oarlock.proto.shapes import Shape

T = TypeVar("T")

Batch = dict[str, Array]


class Source:
    """The endless batches of one data layer.

    Attributes:
        is_input: Its tops are the net's inputs.
        reads_files: The program has no hand in its batches, so they may be read ahead.
        shapes: Those of its tops, by name.
        constants: What the tops hold that no batch changes, where that is not zeros.
    """

    is_input = False
    reads_files = False

    def __init__(self, site: Site, random: np.random.Generator) -> None:
        site.expect(0, (1, math.inf))
        self.site, self.random, self.tops = site, random, list(site.message.top)
        self.constants: Batch = {}
        self._unused: deque[Batch] = deque()
        self.shapes = self.open()

    def open(self) -> dict[str, Shape]:
        """Check the layer, and give its tops' shapes."""
        raise NotImplementedError

    def read(self) -> Batch:
        """A new batch, for the tops that change."""
        return {}

    def take(self) -> Batch:
        """The next batch."""
        return self._unused.popleft() if self._unused else self.read()

    def give_back(self, batch: Batch) -> None:
        """Have a batch that was read ahead come next."""
        self._unused.appendleft(batch)

    def for_each_top(self, name: str, given: Sequence[T]) -> list[T]:
        """A setting that is given once for all tops, or once for each."""
        if len(given) not in (1, len(self.tops)):
            raise self.site.error(
                f"has {len(given)} {name} for {len(self.tops)} top(s). Give one, or one for each."
            )
        return list(given) * (len(self.tops) // len(given))

    def named(self, *values: T) -> dict[str, T]:
        """Data and labels by top. The layer may have no top for the labels."""
        return dict(zip(self.tops, values, strict=False))

    def existing(self, name: str, given: str) -> Path:
        """The file or folder that a setting names, as it is found now."""
        refuse_url(given, f"A data layer's {name}")
        if not (given and os.path.exists(given)):
            complaint = (
                f"has the {name} {given!r}, which does not exist. As in Caffe, paths start from "
                f"the working directory, {os.getcwd()}. To feed the net yourself, give Net the "
                f"shape of a batch, as in input_shapes={{{self.tops[0]!r}: (1, 3, 227, 227)}}."
            )
            raise MissingFileError(errno.ENOENT, str(self.site.error(complaint)))
        return Path(given).absolute()

    def source_text(self, given: str) -> tuple[Path, str]:
        """A text file that lists the data."""
        path = self.existing("source", given)
        return path, decode_text(read_bytes(path), path)

    def rounds(self, count: int, shuffle: bool) -> Iterator[int]:
        """The numbers below `count`, again and again."""
        while True:
            yield from self.random.permutation(count).tolist() if shuffle else range(count)

    def data_error(self, complaint: str) -> DataError:
        return DataError(str(self.site.error(complaint)))


class InputSource(Source):
    """Tops that keep what is written to them."""

    is_input = True

    def open(self) -> dict[str, Shape]:
        shapes = [tuple(each.dim) for each in self.site.message.input_param.shape]
        return self.named(*self.for_each_top("shape", shapes or [()]))


class StandIn(InputSource):
    """Inputs in place of any data layer. A top with no shape given is one label a sample."""

    def __init__(self, site: Site, random: np.random.Generator, given: Mapping[str, Shape]) -> None:
        self._given = given
        super().__init__(site, random)

    def open(self) -> dict[str, Shape]:
        first = next(self._given[top] for top in self.tops if top in self._given)
        own = super().open() if self.site.message.type == "Input" else {}
        return {top: self._given.get(top, own.get(top, first[:1])) for top in self.tops}


class DummySource(Source):
    """Tops that fillers fill: constant ones once, and others for each batch."""

    def open(self) -> dict[str, Shape]:
        given = self.site.message.dummy_data_param
        shapes = [tuple(each.dim) for each in given.shape]
        legacy = given.num, given.channels, given.height, given.width
        if any(legacy):
            if shapes:
                raise self.site.error("has a shape and also num, channels, height or width.")
            name = "of num, channels, height or width"
            shapes = list(zip(*(self.for_each_top(name, each) for each in legacy), strict=True))
        by_top = self.named(*self.for_each_top("shape", shapes))
        fillers = self.for_each_top("data_filler", given.data_filler or [FillerParameter()])
        self._fillers = self.named(*fillers)
        for top, shape in by_top.items():
            if min(shape, default=1) < 1:
                raise self.site.error(f"has the shape {shape}, which holds no values.")
            if complaint := filler_complaint(self._fillers[top], shape):
                raise self.site.error(complaint)
            if self._fillers[top].type == "constant":
                self.constants[top] = fill(self._fillers.pop(top), shape, self.random)
        return by_top

    def read(self) -> Batch:
        return {
            top: fill(each, self.shapes[top], self.random) for top, each in self._fillers.items()
        }


class MemorySource(Source):
    """Consecutive batches of arrays that the program sets, and may go on changing."""

    def open(self) -> dict[str, Shape]:
        self.site.expect(0, 2)
        given = self.site.message.memory_data_param
        names = ("batch_size", "channels", "height", "width")
        shape = tuple(self.site.positive(name, getattr(given, name)) for name in names)
        self._arrays: list[Any] = []
        self._start = 0
        return self.named(shape, (shape[0], 1, 1, 1))

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Start on these samples."""
        (size, *image), arrays = self.shapes[self.tops[0]], [np.asarray(data), np.asarray(labels)]
        count = len(arrays[0]) if arrays[0].ndim else 0
        fits = list(arrays[0].shape[1:]) == image and arrays[1].size == count
        numeric = all(each.dtype.kind in "biuf" for each in arrays)
        if not (fits and numeric and count and count % size == 0):
            raise ArgumentError(
                f"Layer {self.site.message.name!r} needs numbers of shape {('n', *image)} and n "
                f"labels, where n is a multiple of its batch_size {size}. It was given shapes "
                f"{arrays[0].shape} and {arrays[1].shape}."
            )
        self._arrays, self._start = [arrays[0], arrays[1].reshape(count, 1, 1, 1)], 0
        self._unused.clear()

    def read(self) -> Batch:
        if not self._arrays:
            raise self.data_error("has no data yet. Call net.set_input_arrays(data, labels).")
        rows = slice(self._start, self._start + self.shapes[self.tops[0]][0])
        self._start = rows.stop % len(self._arrays[0])
        return self.named(*(np.array(each[rows], np.float32) for each in self._arrays))
