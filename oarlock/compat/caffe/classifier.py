"""A net that classifies whole images."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.compat.caffe import io
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.net import Net
from oarlock.proto.caffe_pb2 import TEST


class NetOfImages(Net):
    """A trained net whose first input is images, with a `transformer` for them."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise self._machine.net.error("needs an Input of four axes. Use its deploy.prototxt.")
        name = self.inputs[0]
        self.transformer = transformer = io.Transformer({name: self.blobs[name].shape})
        transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            transformer.set_mean(name, mean)
        if input_scale is not None:
            transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            transformer.set_channel_swap(name, channel_swap)

    def _scores(self, images: Iterable[ArrayLike]) -> Array:
        """The first output, with a row for each image."""
        name = self.inputs[0]
        rows = np.array([self.transformer.preprocess(name, each) for each in images])
        return self.forward_all(None, **{name: rows})[self.outputs[0]]


class Classifier(NetOfImages):
    """A trained net that resizes, crops and classifies images.

    Args:
        model_file, pretrained_file: The net's `.prototxt`, and its weights.
        image_dims: The height and the width to resize to before cropping. By default the input's.
        mean, input_scale, raw_scale, channel_swap: As in `caffe.io.Transformer`.

    Example:
        net = caffe.Classifier("deploy.prototxt", "net.caffemodel", raw_scale=255)
        best = net.predict([caffe.io.load_image("cat.jpg")])[0].argmax()
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> Array:
        """[images, classes], for images of [height, width, channels] as `load_image` gives them.

        It is the mean over the ten crops of `caffe.io.oversample`, or else that of the centre.
        """
        size, crop = [*self.image_dims], [*self.crop_dims]
        images = [io.resize_image(each, size) for each in inputs]
        if not images:
            raise ArgumentError("predict needs a list of at least one image.")
        if not oversample:
            return self._scores(io.centre_crop(each, crop) for each in images)
        means: Array = (
            self._scores(io.oversample(images, crop)).reshape(len(images), 10, -1).mean(1)
        )
        return means
