"""The layers that run on the host, between compiled runs of the others.

They are the user's Python layers, and those whose tops' shapes depend on values or that use files.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from enum import IntEnum
from importlib import import_module
from sys import modules

from oarlock.compat.aliases import CAFFE, importable
from oarlock.compat.caffe.blobs import Blob
from oarlock.compat.caffe.host.detection import DetectionOutput
from oarlock.compat.caffe.host.layer import Layer, OwnBlobs
from oarlock.compat.caffe.host.small import Filter, HDF5Output, Parameter
from oarlock.compat.caffe.translation import Use
from oarlock.compat.caffe.translators.site import Site
from oarlock.compat.caffe.weights import Weights
from oarlock.proto import caffe_pb2


class _Phase(IntEnum):
    """A number as in Caffe, whose text is its name as in Faster R-CNN's fork."""

    TRAIN = caffe_pb2.TRAIN
    TEST = caffe_pb2.TEST

    def __str__(self) -> str:
        return self.name


def _python_layer(site: Site) -> Layer:
    """Its module may say `import caffe`, wherever the program itself has that name from."""
    given = site.message.python_param
    if not (given.layer and all(each.isidentifier() for each in given.module.split("."))):
        raise site.error("needs a python_param with the names of a module and of a layer.")
    has_alias = modules.get("caffe") is modules[CAFFE["caffe"]]
    try:
        with nullcontext() if has_alias else importable(CAFFE):
            module = import_module(given.module)
    except ModuleNotFoundError as error:
        if not f"{given.module}.".startswith(f"{error.name}."):
            raise
        raise site.error(
            f"names the module {given.module!r}, which Python cannot find. Add its folder to "
            "PYTHONPATH."
        ) from None
    kind = getattr(module, given.layer, None)
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise site.error(
            f"needs a subclass of caffe.Layer, and {given.module}.{given.layer} is none."
        )
    return kind(site.message)


HOST_TYPES: dict[str, Callable[[Site], Layer]] = {
    "Python": _python_layer,
    "DetectionOutput": DetectionOutput,
    "Filter": Filter,
    "HDF5Output": HDF5Output,
    "Parameter": Parameter,
}


class Host:
    """A layer that has been set up, with its bottoms and its tops.

    Attributes:
        shapes: Those of its own blobs.
    """

    def __init__(self, site: Site, blobs: Mapping[str, Blob]) -> None:
        self._site, message = site, site.message
        self._bottom = [blobs[name] for name in message.bottom]
        self._top = [blobs[name] for name in message.top]
        self.layer = layer = HOST_TYPES[message.type](site)
        layer.blobs = self._own = OwnBlobs()
        layer.type, layer.param_str = message.type, message.python_param.param_str
        # The name in Faster R-CNN's fork.
        vars(layer)["param_str_"] = layer.param_str
        state = site.net.message.state
        layer.phase = _Phase(message.phase if message.HasField("phase") else state.phase)
        self._call(layer.setup)
        self.reshape()
        self._own._is_open = False
        self.shapes = [each.shape for each in self._own]

    def join(self, weights: Weights, uses: Sequence[Use]) -> None:
        """Make its own blobs weights of the net."""
        for blob, use in zip(self._own, uses, strict=True):
            blob._join(weights, use)

    def reshape(self) -> None:
        self._call(self.layer.reshape)

    def forward(self) -> float:
        """Fill the tops, and give their part of the loss."""
        self.reshape()
        self._call(self.layer.forward)
        return sum(float((top.data * top.diff).sum()) for top in self._top if top._loss_weight)

    def backward(self, passes: Sequence[bool]) -> None:
        self.layer.backward([*self._top], [*passes], [*self._bottom])

    def _call(self, method: Callable[[list[Blob], list[Blob]], None]) -> None:
        shapes = [each.shape for each in self._bottom]
        method([*self._bottom], [*self._top])
        for blob, shape in zip(self._bottom, shapes, strict=True):
            if blob.shape != shape:
                raise self._site.error(
                    f"changes the shape of its bottom {blob.name!r} from {shape} to {blob.shape}. "
                    "Give it a top of another name, and reshape that."
                )
