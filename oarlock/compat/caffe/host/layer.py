"""What a layer that runs on the host is written against."""

from typing import Any

import numpy as np

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.caffe.blobs import BaseBlob, Blob, LiveArray, checked_shape
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.translation import Use
from oarlock.compat.caffe.translators.site import Site
from oarlock.compat.caffe.weights import ParameterBlob, Weights
from oarlock.parameters.loans import LentArray
from oarlock.proto.caffe_pb2 import LayerParameter
from oarlock.proto.shapes import Shape


class OwnBlob(BaseBlob):
    """A blob that a layer adds in `setup`. Once the net is built, it is one of its weights."""

    def __init__(self, name: str, shape: Shape) -> None:
        self.name = name
        self._stored: ParameterBlob | None = None
        self._allocate(shape)

    @property
    def shape(self) -> Shape:
        return self._diff.shape

    def reshape(self, *shape: Any) -> None:
        """Give it another shape and zeros, while the net is being built."""
        if self._stored is not None:
            self._stored.reshape(*shape)
        elif (new := checked_shape(self.name, shape)) != self.shape:
            self._allocate(new)

    def _allocate(self, shape: Shape) -> None:
        self._first, self._diff = np.zeros(shape or 1, np.float32).view(LentArray), LiveArray(shape)

    def _arrays(self, diff: bool) -> Array:
        if self._stored is not None:
            return self._stored._arrays(diff)
        return self._diff.get() if diff else self._first.reshape(self.shape)

    def _join(self, weights: Weights, use: Use) -> None:
        if use.owns:
            weights.adopt(use.name, self._first)
            weights.diffs[use.name] = self._diff
        self._stored, self.name = ParameterBlob(weights, use), use.name


class OwnBlobs(list[OwnBlob]):
    """A layer's `blobs`."""

    _is_open = True

    def add_blob(self, *shape: Any) -> None:
        """Append a blob of zeros, which the net will save, share and train."""
        if not self._is_open:
            raise ArgumentError("The net is built, so it takes no more blobs. Add them in setup.")
        name = f"blobs[{len(self)}]"
        self.append(OwnBlob(name, checked_shape(name, shape)))


class Layer:
    """The base of a layer of the type "Python", which computes on the blobs' NumPy arrays.

    `bottom` and `top` are lists of blobs. A net names the class in its `python_param`.

    Attributes:
        param_str: The text that `python_param` gives.
        phase: TRAIN or TEST.
        blobs: Its own weights. `self.blobs.add_blob(*shape)` in `setup` makes one.
        type: The layer's type.

    Example:
        class Double(caffe.Layer):
            def reshape(self, bottom, top):
                top[0].reshape(*bottom[0].shape)

            def forward(self, bottom, top):
                top[0].data[...] = 2 * bottom[0].data

            def backward(self, top, propagate_down, bottom):
                bottom[0].diff[...] = 2 * top[0].diff
    """

    param_str: str
    phase: int
    type: str

    def __init__(self, layer_param: LayerParameter | None = None) -> None:
        self.blobs = OwnBlobs()

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Called once, when the net is built."""

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Give the tops their shapes. Called after `setup`, and before each `forward`."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Fill the tops' `data`. It may reshape them too."""
        raise ConfigError(f"The Python layer {self.__class__.__name__} has no method forward.")

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Set the `diff` of the bottoms that `propagate_down` marks, and add to that of `blobs`."""
        if any(propagate_down) or self.blobs:
            raise ConfigError(
                f"A gradient must pass through {self.__class__.__name__}, which has no method "
                "backward. Write one, or give the layer propagate_down: false."
            )


class BuiltInLayer(Layer):
    """One of Caffe's own layers that a compiled topology cannot hold."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def require(self, holds: object, needed: str, bottom: list[Blob]) -> None:
        """Refuse bottoms that are not as `needed`."""
        if not holds:
            found = " and ".join(f"{each.name!r} of shape {each.shape}" for each in bottom)
            raise self.site.error(f"needs {needed}, but has {found}.")
