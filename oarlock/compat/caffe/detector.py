"""A net that classifies windows of images, as R-CNN does."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.compat.caffe import io
from oarlock.compat.caffe.classifier import NetOfImages
from oarlock.compat.caffe.fillers import Array


class Detector(NetOfImages):
    """A trained net that warps windows of images to its input, and classifies them.

    Args:
        model_file, pretrained_file: The net's `.prototxt`, and its weights.
        mean, input_scale, raw_scale, channel_swap: As in `caffe.io.Transformer`.
        context_pad: So many pixels on each side of the input show what surrounds the window.

    Example:
        net = caffe.Detector("deploy.prototxt", "rcnn.caffemodel", raw_scale=255, context_pad=16)
        (found,) = net.detect_windows([("cat.jpg", [(10, 20, 110, 220)])])
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """Set `context_pad`, `crop_dims`, and `crop_mean`, which fills in beyond the image."""
        name = self.inputs[0]
        channels, height, width = self.blobs[name].shape[1:]
        if context_pad:
            whole_number("context_pad", context_pad, 0, (min(height, width) - 1) // 2)
        self.context_pad, self.crop_dims = context_pad, np.array([height, width, channels])
        self.crop_mean = self.transformer.deprocess(name, np.zeros((channels, height, width)))

    def detect_windows(
        self, images_windows: Iterable[tuple[PathLike, Iterable[ArrayLike]]]
    ) -> list[dict[str, Any]]:
        """A dict of "filename", "window" and "prediction" for each window of each image file.

        A window is its top, left, bottom and right, in pixels.
        """
        found, crops = [], []
        for filename, windows in images_windows:
            image = io.load_image(filename, color=self.crop_dims[2] != 1)
            for window in windows:
                found.append({"window": window, "filename": filename})
                crops.append(self.crop(image, window))
        scores = list(self._scores(crops)) if crops else []
        return [{**each, "prediction": row} for each, row in zip(found, scores, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[PathLike]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the module `selective_search_ijcv_with_python`."""
        search = import_module("selective_search_ijcv_with_python")
        paths = [os.path.abspath(each) for each in image_fnames]
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: Array, window: ArrayLike) -> Array:
        """A window of [height, width, channels]. With `context_pad`, it has the input's size."""
        if np.shape(window) != (4,):
            raise ArgumentError(f"A window is its top, left, bottom and right: {describe(window)}.")
        low, high = np.reshape(window, (2, 2)).astype(float)
        if not self.context_pad:
            return _part(im, low, high)
        size = self.crop_dims[:2]
        half = (high - low + 1) / 2
        reach = half * size / (size - 2 * self.context_pad)
        low, high = np.round(low + half - reach), np.round(low + half + reach)
        scale = size / (high - low + 1)
        corner = np.round((-low).clip(0) * scale).astype(int)
        low, high = low.clip(0, im.shape[:2]), high.clip(0, im.shape[:2])
        height, width = np.minimum(np.round((high - low + 1) * scale).astype(int), size - corner)
        crop = self.crop_mean.copy()
        shown = io.resize_image(_part(im, low, high), (height, width))
        crop[corner[0] : corner[0] + height, corner[1] : corner[1] + width] = shown
        return crop


def _part(image: Array, low: Any, high: Any) -> Array:
    (top, left), (bottom, right) = low.clip(0).astype(int), high.clip(0).astype(int)
    if not (part := image[top:bottom, left:right]).size:
        raise ArgumentError(
            f"The window from ({top}, {left}) to ({bottom}, {right}) has no pixel of an image of "
            f"{image.shape[:2]}. A window is its top, left, bottom and right."
        )
    return part
