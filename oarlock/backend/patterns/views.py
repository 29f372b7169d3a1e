"""Looking through broadcasts and transpositions, so that a pattern need not spell them out.

A pattern is followed in the axes of the value where it starts. Each value that it meets is a View
in those axes, however that value is stored, so two are the same numbers if they are equal.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from oarlock.backend.patterns.activations import activation
from oarlock.backend.patterns.graph import Node, Value

Axes = tuple[int | None, ...]


class View(NamedTuple):
    """`value` as an array of `shape`.

    Attributes:
        axes: For each axis, the one of `value` that runs along it. It is None where the view does
            not vary, as on any axis of length 1.
        is_shared: Whether something else reads a value on the way here.
    """

    value: Value
    axes: Axes
    shape: tuple[int, ...]
    is_shared: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> set[int]:
        return {at for at, axis in enumerate(self.axes) if axis is not None}

    @property
    def repeated(self) -> list[int]:
        """The axes that it is broadcast along."""
        return [at for at in long_axes(self.shape) if self.axes[at] is None]

    def equals(self, other: "View | None") -> bool:
        return other is not None and self[:3] == other[:3]

    def places(self, axes: Sequence[int]) -> list[int]:
        """Where these axes of the value are. Those of length 1 are nowhere."""
        return [self.axes.index(axis) for axis in axes if axis in self.axes]

    def moved(self, places: dict[int, int], shape: Sequence[int]) -> "View":
        """In the axes of `shape`, where `places` says where each of its long axes goes."""
        axes = {place: self.axes[axis] for axis, place in places.items()}
        return self._replace(axes=tuple(map(axes.get, range(len(shape)))), shape=tuple(shape))

    def operands(self, *names: str) -> list["View"]:
        """If one of these elementwise primitives computes it, that one's operands."""
        if not (node := self.value.node) or node.name not in names:
            return []
        # Its operands would have another type than it has.
        if node.params.get("out_dtype") is not None:
            return []
        return [self._into(each) for each in node.inputs]

    def either_way(self, name: str) -> Iterator[tuple["View", "View"]]:
        """The operands of a commutative primitive, in both orders."""
        if found := self.operands(name):
            yield found[0], found[1]
            yield found[1], found[0]

    def reduced(self, name: str) -> "View | None":
        """If it is that reduction over just the axes that it is broadcast along, of what."""
        if not (node := self.value.node) or node.name != name:
            return None
        (source,), gone = node.inputs, sorted(node.params["axes"])
        kept = [axis for axis in range(len(source.shape)) if axis not in gone]
        gone = [axis for axis in gone if source.shape[axis] > 1]
        if [source.shape[axis] for axis in gone] != [self.shape[at] for at in self.repeated]:
            return None
        restored = dict(zip(self.repeated, gone, strict=True))
        axes = [restored.get(at) if it is None else kept[it] for at, it in enumerate(self.axes)]
        return _peeled(View(source, tuple(axes), self.shape))

    def after_relu(self) -> "View | None":
        """If it is `jax.nn.relu` of something, that."""
        node = self.value.node
        is_relu = node and activation(node.equation) is jax.nn.relu
        return self._into(node.inputs[0]) if node and is_relu else None

    def scalar(self) -> float | None:
        """Its number, if it is a constant."""
        return None if self.varying else self.value.number

    def is_near(self, number: float) -> bool:
        """Whether it is that constant, up to float32's rounding."""
        return (own := self.scalar()) is not None and math.isclose(own, number, rel_tol=3e-7)

    def _into(self, operand: Value) -> "View":
        long = long_axes(operand.shape)
        axes = tuple(axis if axis in long else None for axis in self.axes)
        return _peeled(View(operand, axes, self.shape, operand.is_shared))


def long_axes(shape: Sequence[int]) -> list[int]:
    return [at for at, length in enumerate(shape) if length != 1]


def whole(value: Value) -> View:
    """A value in its own axes."""
    axes = tuple(at if length != 1 else None for at, length in enumerate(value.shape))
    return View(value, axes, value.shape)


def source(value: Value) -> View:
    """A value in its own axes, as a view of the first value that has its numbers."""
    return _peeled(whole(value)._replace(is_shared=value.is_shared))


def _peeled(view: View) -> View:
    while (node := view.value.node) and (found := rearrangement(node)):
        inner, by_axis = found
        axes = tuple(None if axis is None else by_axis.get(axis) for axis in view.axes)
        view = View(inner, axes, view.shape, view.is_shared or inner.is_shared)
    return view


def rearrangement(node: Node) -> tuple[Value, dict[int, int]] | None:
    """For a node that only moves or repeats an input: that, and its axis for each of the result."""
    name, inputs, result = node.name, node.inputs, node.outputs[0]
    if name == "select_n" and (chosen := inputs[0].number) is not None:
        name, inputs = "copy", [inputs[1 + int(chosen)]]
    if name == "convert_element_type" and inputs[0].dtype == result.dtype:
        name = "copy"
    # Optax takes a gradient's first moment so.
    if name == "integer_pow" and node.params["y"] == 1:
        name = "copy"
    places: Sequence[int]
    if name == "broadcast_in_dim":
        places = [node.params["broadcast_dimensions"][at] for at in long_axes(inputs[0].shape)]
    elif name == "transpose":
        places = [node.params["permutation"].index(at) for at in long_axes(inputs[0].shape)]
    elif name in ("copy", "squeeze") or (name == "reshape" and not node.params["dimensions"]):
        places = long_axes(result.shape)
        if [result.shape[at] for at in places] != [n for n in inputs[0].shape if n != 1]:
            return None
    else:
        return None
    return inputs[0], dict(zip(map(int, places), long_axes(inputs[0].shape), strict=True))
