"""What the translation of one Caffe layer works with.

Axis 0 of a blob is its rows, whose number the topology leaves free. A scalar is one row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from oarlock.base.errors import ConfigError
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.fillers import filler_complaint
from oarlock.proto.caffe_pb2 import FillerParameter, LayerParameter
from oarlock.proto.shapes import Shape
from oarlock.topology import Layer, layer


class Tensor(NamedTuple):
    """One value of a blob.

    Attributes:
        node: The layer that computes it.
        shape: Caffe's, for the net's present inputs.
        by_sample: For a figure of the whole batch, a layer whose mean over samples it is.
    """

    node: Layer
    shape: Shape
    by_sample: Layer | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def then(self, node: Layer) -> "Tensor":
        """The value of a layer that keeps the number of rows."""
        return Tensor(node, (*self.shape[:1], *node.shape))

    def reshaped(self, *shape: int) -> "Tensor":
        """The same values in the same order."""
        if shape[1:] == self.node.shape:
            return Tensor(self.node, shape)
        return Tensor(layer.reshape(self.node, shape[1:], regroup=True), shape)


class Learned(NamedTuple):
    """One of a layer's blobs, and the slot that it fills in `nodes`."""

    nodes: Sequence[Layer]
    slot: str
    shape: Shape
    filler: FillerParameter


@dataclass
class Site:
    """One layer of a net, with its bottoms. Its translation declares its blobs here, in order."""

    net: Definition
    message: LayerParameter
    bottoms: Sequence[Tensor]
    blobs: list[Learned] = field(default_factory=list)

    def error(self, complaint: str) -> ConfigError:
        """An error that goes on from the layer's name."""
        return self.net.layer_error(self.message, complaint)

    def expect(self, bottoms: int | tuple[int, float], tops: int | tuple[int, float] = 1) -> None:
        """Refuse other numbers of bottoms and tops, each exact or a (least, most) pair."""
        for name, wanted in (("bottom", bottoms), ("top", tops)):
            least, most = (wanted, wanted) if isinstance(wanted, int) else wanted
            if not least <= (count := len(getattr(self.message, name))) <= most:
                more = "" if least == most else " or more" if most == math.inf else f" to {most}"
                raise self.error(f"takes {least}{more} {name}(s), but has {count}.")

    def only_bottom(self) -> Tensor:
        """The bottom of a layer that has one, and one top."""
        self.expect(1)
        return self.bottoms[0]

    def axis(self, given: int) -> int:
        """An axis of the first bottom, counted from the front."""
        count = len(self.bottoms[0].shape)
        if not -count <= given < count:
            raise self.error(f"works on axis {given}, which its {self.described(0)} lacks.")
        return given % count

    def described(self, *bottoms: int) -> str:
        """These bottoms, or all, with their shapes."""
        return " and ".join(
            f"bottom {self.message.bottom[at]!r} of shape {self.bottoms[at].shape}"
            for at in bottoms or range(len(self.bottoms))
        )

    def require(self, holds: object, needed: str) -> None:
        """Refuse bottoms that are not as `needed`."""
        if not holds:
            raise self.error(f"needs {needed}, but has the {self.described()}.")

    def positive(self, name: str, count: int) -> int:
        """A setting that must be given."""
        if count < 1:
            raise self.error(f"needs a {name} of at least 1.")
        return count

    def learn(
        self, nodes: Layer | Sequence[Layer], slot: str, shape: Shape, filler: FillerParameter
    ) -> None:
        """Declare the next blob."""
        if complaint := filler_complaint(filler, shape):
            raise self.error(complaint)
        self.blobs.append(
            Learned([nodes] if isinstance(nodes, Layer) else nodes, slot, shape, filler)
        )


Translator = Callable[[Site], Tensor | Sequence[Tensor]]

T = TypeVar("T", bound=Translator)

TRANSLATORS: dict[str, Translator] = {}


def translates(*types: str) -> Callable[[T], T]:
    """Register the function that gives the tops of layers of these types."""

    def register(translator: T) -> T:
        TRANSLATORS.update(dict.fromkeys(types, translator))
        return translator

    return register
