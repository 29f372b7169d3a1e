"""Operands that were cut from one array, which a kernel can then read where they lie."""

import math
from collections.abc import Sequence

from oarlock.backend.patterns.graph import Value
from oarlock.backend.patterns.match import Operand, as_it_is
from oarlock.backend.patterns.views import long_axes


def side_by_side(operands: Sequence[Operand]) -> Operand | None:
    """The array whose equal parts they are, in order, after their first two groups of axes."""
    lengths, parts = operands[0].lengths, list(map(_cut, operands))
    if not parts[0] or any(each.lengths != lengths for each in operands):
        return None
    source, axis, _ = parts[0]
    width, rest = divmod(source.shape[axis], len(parts))
    expected = [(source, axis, (at * width, (at + 1) * width)) for at in range(len(parts))]
    if rest or parts != expected or math.prod(source.shape[:axis]) != math.prod(lengths[:2]):
        return None
    return as_it_is(source)


def _cut(operand: Operand) -> tuple[Value, int, tuple[int, int]] | None:
    """If it is a range along one axis of an array, in order: that array, axis and range."""
    view, value = operand.view, operand.view.value
    axes = [view.axes[at] for group in operand.groups for at in group if view.shape[at] != 1]
    if axes != long_axes(value.shape):
        return None
    while (node := value.node) and node.name in ("reshape", "squeeze"):
        if node.name == "reshape" and node.params["dimensions"]:
            return None
        value = node.inputs[0]
    if node and node.name == "split":
        axis, sizes, at = node.params["axis"], node.params["sizes"], node.outputs.index(value)
        return node.inputs[0], axis, (sum(sizes[:at]), sum(sizes[: at + 1]))
    if not node or node.name != "slice" or set(node.params["strides"] or ()) - {1}:
        return None
    (source,), starts = node.inputs, node.params["start_indices"]
    cut = [at for at, length in enumerate(value.shape) if length != source.shape[at]]
    if len(cut) != 1:
        return None
    return source, cut[0], (starts[cut[0]], starts[cut[0]] + value.shape[cut[0]])
