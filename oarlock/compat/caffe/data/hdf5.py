"""The HDF5Data layer, and opening any HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.base.errors import FileFormatError, MissingExtraError, OarlockError, choices
from oarlock.base.files import atomic_path, file_errors
from oarlock.base.memory import shortfall
from oarlock.compat.caffe.data.sources import Batch, Source
from oarlock.proto.shapes import Shape


def hdf5_library(path: Path) -> Any:
    """The h5py module, which `path` needs."""
    try:
        import h5py
    except ImportError as error:
        raise MissingExtraError.of(f"The HDF5 file {path}", "h5py", "caffe") from error
    return h5py


@contextmanager
def reading_hdf5(path: Path, content: str) -> Iterator[Any]:
    """An open file, any fault in which says that it does not hold `content`."""
    h5py = hdf5_library(path)
    with file_errors("read", path):
        path.open("rb").close()
    try:
        with h5py.File(path, "r") as file:
            yield file
    except OarlockError:
        raise
    except (OSError, LookupError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} is not {content} in HDF5 ({error}).") from error


@contextmanager
def writing_hdf5(path: Path) -> Iterator[Any]:
    """A new file, which replaces `path` once it is whole."""
    h5py = hdf5_library(path)
    with atomic_path(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        yield file


def numbers_of(dataset: Any, path: Path) -> Any:
    """All of a dataset, as float32."""
    if problem := shortfall(dataset.size * (4 + dataset.dtype.itemsize)):
        raise FileFormatError(f"Reading {dataset.name} of {path} {problem}. Split the file.")
    return np.asarray(dataset[()], np.float32)


class HDF5Source(Source):
    """The rows of the datasets that have its tops' names, with one file in memory at a time."""

    reads_files = True

    def open(self) -> dict[str, Shape]:
        message = self.site.message
        self._given = given = message.hdf5_data_param
        if message.HasField("transform_param"):
            raise self.site.error("cannot apply a transform_param. Transform the data beforehand.")
        self._size = self.site.positive("batch_size", given.batch_size)
        path, text = self.source_text(given.source)
        self._files = [self.existing("listed file", name) for name in text.split()]
        if not self._files:
            raise FileFormatError(f"{path} lists no files.")
        self._order = self.rounds(len(self._files), given.shuffle)
        self._loaded: Path | None = None
        self._arrays: Batch = {}
        self._rows: Any = ()
        self._next_file()
        return {top: (self._size, *each.shape[1:]) for top, each in self._arrays.items()}

    def read(self) -> Batch:
        pieces, needed = [], self._size
        while needed:
            if not len(self._rows):
                self._next_file()
            rows, self._rows = self._rows[:needed], self._rows[needed:]
            pieces.append({top: each[rows] for top, each in self._arrays.items()})
            needed -= len(rows)
        return {top: np.concatenate([piece[top] for piece in pieces]) for top in self.tops}

    def _next_file(self) -> None:
        path = self._files[next(self._order)]
        if path != self._loaded:
            self._arrays, self._loaded = self._load(path), path
        count = len(self._arrays[self.tops[0]])
        self._rows = self.random.permutation(count) if self._given.shuffle else np.arange(count)

    def _load(self, path: Path) -> Batch:
        with reading_hdf5(path, "a set of arrays") as file:
            for top in self.tops:
                if top not in file:
                    raise self.data_error(f"finds no {top!r} in {path}. {choices(top, file)}")
            arrays = {top: numbers_of(file[top], path) for top in self.tops}
        shapes = {top: each.shape for top, each in arrays.items()}
        counts = {shape[:1] for shape in shapes.values()}
        if len(counts) > 1 or counts & {(), (0,)}:
            raise self.data_error(f"needs one number of rows, above 0, but {path} has {shapes}.")
        for top, earlier in self._arrays.items():
            if earlier.shape[1:] != shapes[top][1:]:
                raise self.data_error(
                    f"reads rows of shape {earlier.shape[1:]} for {top!r}, but those in {path} "
                    f"have shape {shapes[top][1:]}."
                )
        return arrays
