"""An ONNX graph while it is put together, as plain Python values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock.proto.shapes import Shape
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.kinds.base import BIAS


class Refusal(Exception):
    """A layer has a setting with no translation. The message goes on from "Layer x, which"."""


class Tensor(NamedTuple):
    """A value of the graph, and its axes after that of the batch."""

    name: str
    shape: Shape


@dataclass
class Node:
    """One ONNX operation."""

    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Builder:
    """The nodes and constants so far. No name that it makes up is one of those `reserved`."""

    def __init__(self, weights: Mapping[str, NDArray[Any]], reserved: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.weights = weights
        self._stored: dict[tuple[str, Shape], str] = {}
        self._taken = set(reserved)

    def fresh(self, wanted: str) -> str:
        """`wanted`, with a number if it is taken."""
        name, count = wanted, 0
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def constant(self, wanted: str, value: Any) -> str:
        """Store whole numbers as int64, and all others as float32."""
        name, array = self.fresh(wanted), np.asarray(value)
        self.constants[name] = np.asarray(array, np.int64 if array.dtype.kind == "i" else "float32")
        return name

    def parameter(self, name: str, shape: Shape) -> str:
        """A parameter in that shape. Layers that share it also share the constant."""
        if (name, shape) not in self._stored:
            array = np.asarray(self.weights[name], np.float32).reshape(shape)
            self._stored[name, shape] = self.constant(name, array)
        return self._stored[name, shape]


class Site:
    """One layer's place in the graph: what its translation reads, and how it adds nodes.

    Attributes:
        kind: The layer, of the class that its type is registered for.
        shape: The axes of a sample of its output.
    """

    def __init__(self, builder: Builder, vertex: Vertex, inputs: Sequence[Tensor]) -> None:
        self._builder, self._slots = builder, vertex.slots
        self.kind: Any = vertex.kind
        self.conf, self.shape = vertex.kind.conf, vertex.kind.output.shape
        self.inputs = inputs

    def op(self, type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output. An input that is not a name becomes a constant."""
        return self.outputs(1, type, *inputs, **attributes)[0]

    def outputs(self, count: int, type: str, *inputs: Any, **attributes: Any) -> list[str]:
        """The same for a node with `count` outputs."""
        builder = self._builder
        made = [builder.fresh(f"{self.conf.name}/{type}") for _ in range(count)]
        names = [
            each if isinstance(each, str) else builder.constant(f"{made[0]}/{at}", each)
            for at, each in enumerate(inputs)
        ]
        builder.nodes.append(Node(type, names, made, attributes))
        return made

    def cast(self, name: str, type: Literal["FLOAT", "INT64"]) -> str:
        """A value in another of ONNX's types."""
        return self.op("Cast", name, to={"FLOAT": 1, "INT64": 7}[type])

    def look_up(self, slot: str, ids: str) -> str:
        """The rows of a weight. An id out of range is an error when the graph runs."""
        # Gather would count a negative id from the end.
        ids = self.op("Where", self.op("Less", ids, 0), self.kind.weights[slot].shape[0], ids)
        return self.op("Gather", self.weight(slot), ids)

    def shaped(self, tensor: Tensor, shape: Shape) -> str:
        """`tensor` with samples of `shape`."""
        if tensor.shape == tuple(shape):
            return tensor.name
        # In a Reshape, 0 keeps that axis as it is.
        return self.op("Reshape", tensor.name, [0, *shape])

    def input(self, index: int = 0, shape: Shape | None = None) -> str:
        """An input, with samples of `shape`, or else of the output's shape."""
        return self.shaped(self.inputs[index], self.shape if shape is None else shape)

    def rows(self, index: int = 0) -> str:
        """An input, with flat samples."""
        return self.input(index, (self.kind.inputs[index].size,))

    def result(self, name: str) -> Tensor:
        """A value whose samples have the output's shape."""
        return Tensor(name, self.shape)

    def has(self, slot: str) -> bool:
        """Whether the layer has that weight."""
        return slot in self._slots

    def weight(self, slot: str, shape: Shape | None = None) -> str:
        """A weight in `shape`, or else in the shape that the layer declares."""
        declared = self.kind.weights[slot].shape
        return self._builder.parameter(self._slots[slot], declared if shape is None else shape)

    def values(self, slot: str) -> NDArray[np.float64]:
        """A weight's numbers, flat, for a constant that is computed from them."""
        return np.asarray(self._builder.weights[self._slots[slot]], np.float64).reshape(-1)

    def sum(self, terms: Iterable[str]) -> str:
        """The sum of values of one shape."""
        return reduce(lambda a, b: self.op("Add", a, b), terms)

    def biased(self, name: str, shape: Shape) -> str:
        """Add the layer's bias in that shape, if it has one."""
        return self.op("Add", name, self.weight(BIAS, shape)) if self.has(BIAS) else name


Translation = Callable[[Site], Tensor]
TRANSLATIONS: dict[str, Translation] = {}

T = TypeVar("T", bound=Translation)


def translates(*types: str) -> Callable[[T], T]:
    """Register what gives the output of layers of these types, before their activation."""

    def register(translation: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(types, translation))
        return translation

    return register
