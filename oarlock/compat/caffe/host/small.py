"""Filter, HDF5Output and Parameter."""

import math
from pathlib import Path

import numpy as np

from oarlock.base.files import file_errors
from oarlock.compat.caffe.blobs import Blob
from oarlock.compat.caffe.data.hdf5 import hdf5_library, writing_hdf5
from oarlock.compat.caffe.host.layer import BuiltInLayer


class Filter(BuiltInLayer):
    """The rows of each bottom for which the last bottom is not 0."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.site.expect((2, math.inf), max(len(bottom) - 1, 1))
        self._is_built = False

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        count = bottom[-1].count
        fits = all(each.shape[:1] == (count,) for each in bottom)
        self.require(fits, "a last bottom with one number for each row of the others", bottom)
        # The layers after it are built for all rows, since nothing is selected yet.
        self._rows = np.flatnonzero(bottom[-1].data) if self._is_built else np.arange(count)
        self._is_built = True
        for given, kept in zip(bottom, top, strict=False):
            kept.reshape(len(self._rows), *given.shape[1:])

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for given, kept in zip(bottom, top, strict=False):
            kept.data[...] = given.data[self._rows]

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        for kept, passes, given in zip(top, propagate_down, bottom, strict=False):
            if passes:
                gradient = kept.diff.copy()
                given.diff[...] = 0
                given.diff[self._rows] = gradient


class HDF5Output(BuiltInLayer):
    """Writes its bottoms as the datasets "data" and "label", with four axes, batch after batch."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.site.expect(2, 0)
        if not (name := self.site.message.hdf5_output_param.file_name):
            raise self.site.error("needs a file_name.")
        self._path = Path(name).absolute()
        self._h5py = hdf5_library(self._path)
        self._rows: list[tuple[int, ...]] | None = None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        fits = bottom[0].num == bottom[1].num and all(len(each.shape) <= 4 for each in bottom)
        self.require(fits, "bottoms of up to four axes, with one length on the first", bottom)
        rows = [(each.channels, each.height, each.width) for each in bottom]
        self.require(self._rows in (None, rows), f"rows like the earlier {self._rows}", bottom)
        arrays = {
            name: blob.data.reshape(blob.num, *row)
            for name, blob, row in zip(("data", "label"), bottom, rows, strict=True)
        }
        if self._rows is None:
            with writing_hdf5(self._path) as file:
                for name, array in arrays.items():
                    file.create_dataset(name, data=array, maxshape=(None, *array.shape[1:]))
            self._rows = [*rows]
            return
        with file_errors("write", self._path), self._h5py.File(self._path, "r+") as file:
            for name, array in arrays.items():
                file[name].resize((count := len(file[name])) + len(array), axis=0)
                file[name][count:] = array

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Nothing depends on the file."""


class Parameter(BuiltInLayer):
    """Its top is its one blob."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.site.expect(0, 1)
        shape = [self.site.positive("dim", n) for n in self.site.message.parameter_param.shape.dim]
        self.blobs.add_blob(*shape)
        top[0].reshape(*shape)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        top[0].data[...] = self.blobs[0].data

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        self.blobs[0].diff[...] += top[0].diff
