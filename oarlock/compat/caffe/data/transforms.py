"""`transform_param`, and the data layers that apply it to records."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError
from oarlock.compat.caffe.data.sources import Batch, Source
from oarlock.compat.caffe.fillers import Array
from oarlock.proto.blobs import blob_to_array
from oarlock.proto.caffe_pb2 import TRAIN, BlobProto
from oarlock.proto.io import read_message
from oarlock.proto.shapes import Shape


class Record(NamedTuple):
    """An image as [channels, height, width], its label, and what errors call it."""

    pixels: NDArray[Any]
    label: int
    name: object


class TransformingSource(Source):
    """Its tops are images and perhaps labels.

    Attributes:
        mean: An image, or one pixel that stands for all, with one channel or the images' number.
    """

    reads_files = True

    def open_transform(self) -> None:
        """Check the settings, and read the mean."""
        self.site.expect(0, (1, 2))
        self.transform = given = self.site.message.transform_param
        if given.HasField("mean_file") and given.mean_value:
            raise self.site.error("has both a mean_file and a mean_value. Give one of them.")
        if given.force_color and given.force_gray:
            raise self.site.error("has both force_color and force_gray. Give one of them.")
        self.mean: Array = np.array(given.mean_value or [0], np.float32).reshape(-1, 1, 1)
        if given.HasField("mean_file"):
            path = self.existing("mean_file", given.mean_file)
            mean = blob_to_array(read_message(path, [BlobProto]), f"The mean in {path}")
            if not (mean.ndim == 3 or (mean.ndim == 4 and len(mean) == 1)):
                raise FileFormatError(f"{path} has shape {mean.shape}, which is not one image.")
            self.mean = mean.reshape(mean.shape[-3:]).astype(np.float32)


class RecordSource(TransformingSource):
    """Batches of consecutive records."""

    def start(self, batch_size: int, first: Record) -> dict[str, Shape]:
        """The tops' shapes, as a first record gives them."""
        self._size = self.site.positive("batch_size", batch_size)
        message, state = self.site.message, self.site.net.message.state
        self._training = (message.phase if message.HasField("phase") else state.phase) == TRAIN
        return self.named((self._size, *self._cropped_shape(first)), (self._size,))

    def records(self, count: int) -> list[Record]:
        """The next ones."""
        raise NotImplementedError

    def read(self) -> Batch:
        records, given = self.records(self._size), self.transform
        for record in {each.pixels.shape: each for each in records}.values():
            if self._cropped_shape(record) != self._cropped_shape(records[0]):
                raise self.data_error(
                    f"has {record.name!r} of shape {record.pixels.shape} in one batch with "
                    f"{records[0].name!r} of shape {records[0].pixels.shape}. Resize or crop them."
                )
        if given.crop_size:
            images = np.stack([self._cropped(each.pixels) for each in records])
        else:
            images = np.array([each.pixels for each in records], np.float32)
            images -= self.mean
        if given.mirror:
            flipped = self.random.random(len(images)) < 0.5
            images[flipped] = images[flipped, :, :, ::-1]
        images *= given.scale
        return self.named(images, np.array([each.label for each in records], np.float32))

    def _cropped_shape(self, record: Record) -> Shape:
        shape, size = record.pixels.shape, self.transform.crop_size
        if self.transform.HasField("mean_file"):
            if self.mean.shape != shape:
                raise self.data_error(
                    f"has a mean_file of shape {self.mean.shape}, but {record.name!r} has {shape}."
                )
        elif len(self.mean) not in (1, shape[0]):
            raise self.data_error(
                f"has {len(self.mean)} mean_value, but {record.name!r} has {shape[0]} channel(s)."
            )
        if size > min(shape[1:]):
            raise self.data_error(f"has crop_size {size}, but {record.name!r} has shape {shape}.")
        return (shape[0], size, size) if size else shape

    def _cropped(self, pixels: NDArray[Any]) -> Array:
        size = self.transform.crop_size
        room = np.array(pixels.shape[1:]) - size
        top, left = self.random.integers(room + 1) if self._training else room // 2
        window = np.s_[:, top : top + size, left : left + size]
        centred: Array = pixels[window] - np.broadcast_to(self.mean, pixels.shape)[window]
        return centred
