"""The end of a guarded step: new values, a check that all are finite, and a choice of new or old.

XLA would store each new value, read it for the check, and copy it into place. Where an update is
elementwise, one kernel checks it without storing anything, and another makes it in place.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from oarlock.backend.cpu.loops import MOST_FOR_ONE_CORE
from oarlock.backend.finite import all_finite
from oarlock.backend.kernels.product import Product
from oarlock.backend.kernels.update import (
    MOST_ARRAYS,
    MOST_VALUES,
    OPERATIONS,
    Equation,
    Update,
    UpdateCheck,
)
from oarlock.backend.native.primitive import Arrays, backward_of
from oarlock.backend.patterns.graph import Graph, Node, Value
from oarlock.backend.patterns.match import Match, Operand, as_it_is
from oarlock.backend.patterns.views import View, long_axes, rearrangement, source, whole

LARGE = 1 << 15
"""The kernels serve a model with an array this large. Its small ones then spare XLA a compile."""

_FLOAT32 = jnp.dtype("float32")
_Step = tuple[int, list[Value]]
"""A place in OPERATIONS, and the operands."""
_StepOf = Callable[[Value], _Step | None]


class _Choice(NamedTuple):
    """`where(halted, old, new)`."""

    node: Node
    halted: Value
    old: Value
    new: Value


def guarded_updates(graph: Graph) -> dict[Node, Match]:
    """The matches for a step that calls `jax.jit(all_finite)`. This adds nodes to the graph."""
    checks = [it for it in graph.nodes if it.name == "jit" and it.params["name"] == "all_finite"]
    if len(checks) != 1:
        return {}
    (check,), step_of = checks, cache(_step)
    matches: dict[Node, Match] = {}
    unchecked = dict.fromkeys(source(each).value for each in check.inputs)
    later = (each for each in _choices(graph) if each.node.place > check.place)
    choices = [each for each in later if each.new in unchecked and step_of(each.new)]
    for group in _groups(choices, step_of):
        if not (found := _equation(group, step_of)):
            continue
        matches |= _in_place(group, *found, before=check)
        verdict, operands = _before(check, 0.25, 1), matches[group[0].node].operands[:-1]
        matches[verdict] = Match(partial(_call, UpdateCheck(found[0])), operands, [])
        for each in group:
            unchecked.pop(each.new, None)
        unchecked[verdict.outputs[0]] = None
    if matches:
        rest = list(map(as_it_is, unchecked))
        matches[check] = Match(lambda *arrays: [all_finite(arrays)], rest, [])
    return matches


def unguarded_updates(graph: Graph) -> dict[Node, Match]:
    """The matches for a graph whose first outputs replace its inputs. This changes its outputs."""
    never = Value(jax.typeof(np.False_), given=np.False_)
    step_of, choices = cache(_step), {}
    matches: dict[Node, Match] = {}
    for at, (old, new) in enumerate(zip(graph.inputs, graph.outputs, strict=False)):
        if math.prod(old.shape) >= LARGE and new.node and step_of(new):
            node = Node(new.node.equation, graph.nodes[-1].place + 1, [])
            node.outputs = [Value(new.aval, node)]
            choices[at] = _Choice(node, never, old, new)
    for group in _groups(list(choices.values()), step_of):
        if found := _equation(group, step_of):
            equation = replace(
                found[0], is_small=math.prod(group[0].old.shape) <= MOST_FOR_ONE_CORE
            )
            steps = _steps([each.new for each in group], step_of)
            equation, arrays = _with_product_inside(equation, found[1], steps)
            matches |= _in_place(group, equation, arrays, found[2], before=group[0].node)
            graph.nodes.append(group[0].node)
            for at in (at for at, choice in choices.items() if choice in group):
                graph.outputs[at] = choices[at].node.outputs[0]
    return matches


def _with_product_inside(
    equation: Equation, arrays: list[Value], steps: Collection[Value]
) -> tuple[Equation, list[Value]]:
    """If the last array is a small layer's gradient that only `steps` read, with its factors."""
    gradient = arrays[-1]
    is_private = _is_read_only_by(steps, gradient)
    if not (gradient.node and is_private) or equation.arrays == len(equation.results):
        return equation, arrays
    if not (found := backward_of(gradient.node.equation, gradient.node.inputs)):
        return equation, arrays
    kernel, operands, d_y, wanted = found
    if kernel != Product(is_small=True) or wanted[gradient.node.outputs.index(gradient)] != 1:
        return equation, arrays
    return replace(equation, has_product=True), [*arrays[:-1], operands[0], d_y]


def _is_read_only_by(steps: Collection[Value], value: Value) -> bool:
    return all(
        node
        and (
            node.outputs[0] in steps
            or (rearrangement(node) and _is_read_only_by(steps, node.outputs[0]))
        )
        for node in value.readers
    )


def _in_place(
    group: Sequence[_Choice],
    equation: Equation,
    arrays: Sequence[Value],
    numbers: Sequence[Value],
    before: Node,
) -> dict[Node, Match]:
    joined = _before(before, 0.5, len(numbers))
    update = Match(
        partial(_call, Update(equation)),
        [*map(as_it_is, [*arrays, *joined.outputs]), _raveled(group[0].halted)],
        long_axes(group[0].old.shape),
        [each.node.outputs for each in group[1:]],
    )
    return {joined: _joined(numbers), group[0].node: update}


def _before(later: Node, distance: float, length: int) -> Node:
    """A node that gives a float32 vector, by its match."""
    node = Node(later.equation, later.place - distance, [])
    node.outputs = [Value(later.outputs[0].aval.update(shape=(length,), dtype=_FLOAT32), node)]
    return node


def _joined(numbers: Sequence[Value]) -> Match:
    """As one vector. The constants among them come last."""
    constants = np.array([it.number for it in numbers if it.number is not None], _FLOAT32)
    operands = [_raveled(it) for it in numbers if it.number is None]
    order = long_axes([len(numbers)])
    return Match(lambda *others: [lax.concatenate([*others, constants], 0)], operands, order)


def _call(kernel: Update | UpdateCheck, *operands: Any) -> Arrays:
    alike = kernel.equation.arrays - kernel.equation.has_product
    count = kernel.equation.arrays + kernel.equation.has_product
    arrays = [lax.reshape(each, operands[0].shape) for each in operands[:alike]]
    # An update is told whether it is halted. A check gets no ranges.
    last = operands[-1].astype(_FLOAT32) if isinstance(kernel, Update) else None
    return kernel(*arrays, *operands[alike : count + 1], last)


def _raveled(value: Value) -> Operand:
    return Operand(whole(value), [range(len(value.shape))])


def _choices(graph: Graph) -> Iterator[_Choice]:
    for node in graph.nodes:
        if node.name == "select_n" and len(node.inputs) == 3 and 0 not in node.outputs[0].shape:
            halted, new, old = map(source, node.inputs)
            is_flag = not halted.varying and halted.value.dtype == bool
            if is_flag and _is_flat(old) and _is_flat(new):
                yield _Choice(node, halted.value, old.value, new.value)


def _is_flat(view: View) -> bool:
    """Whether it has the values of its array, in their order."""
    return [axis for axis in view.axes if axis is not None] == long_axes(view.value.shape) and (
        not view.repeated
    )


def _step(value: Value) -> _Step | None:
    """The operation that makes an array, and its operands, if the library has it."""
    if not (node := value.node) or math.prod(value.shape) == 1:
        return None
    if any(each.dtype != _FLOAT32 for each in (value, *node.inputs)):
        return None
    name, views = {"add_any": "add"}.get(node.name, node.name), whole(value).operands(node.name)
    if name == "square" or (name == "integer_pow" and node.params["y"] == 2):
        name, views = "mul", views * 2
    if name not in OPERATIONS or not any(each.varying for each in views):
        return None
    inputs = (node.inputs * 2)[: len(views)]
    # A transposition or a broadcast is left to XLA, and is an operand.
    operands = [
        it.value if _is_flat(it) or not it.varying else own
        for it, own in zip(views, inputs, strict=True)
    ]
    if any(math.prod(each.shape) not in (1, math.prod(value.shape)) for each in operands):
        return None
    return OPERATIONS.index(name), operands


def _steps(roots: Sequence[Value], step_of: _StepOf) -> dict[Value, _Step]:
    """Those that lead to `roots`, in the program's order. It stops once there are too many."""
    found: dict[Value, _Step] = {}
    waiting = list(roots)
    while waiting and len(found) < MOST_VALUES:
        if (value := waiting.pop()) not in found and (step := step_of(value)):
            found[value] = step
            waiting += step[1]
    return dict(sorted(found.items(), key=lambda each: each[0].node.place if each[0].node else 0))


def _groups(choices: Sequence[_Choice], step_of: _StepOf) -> list[list[_Choice]]:
    """Those that share a step, as a weight and its momentum do, are made together."""
    groups: list[tuple[set[Value], list[_Choice]]] = []
    for choice in choices:
        values, members = set(_steps([choice.new], step_of)), [choice]
        for other in [each for each in groups if not values.isdisjoint(each[0])]:
            groups.remove(other)
            values, members = values | other[0], other[1] + members
        groups.append((values, members))
    return [members for _, members in groups]


def _equation(
    group: Sequence[_Choice], step_of: _StepOf
) -> tuple[Equation, list[Value], list[Value]] | None:
    """With its arrays and its single numbers."""
    steps, olds = _steps([each.new for each in group], step_of), [each.old for each in group]
    read = dict.fromkeys([*olds, *(each for _, operands in steps.values() for each in operands)])
    numbers = [each for each in read if math.prod(each.shape) == 1]
    arrays = [each for each in read if each not in steps and each not in numbers]
    numbers.sort(key=lambda each: each.number is not None)
    places = {each: at for at, each in enumerate([*arrays, *numbers, *steps])}
    fits = numbers and len(arrays) <= MOST_ARRAYS and len(places) <= MOST_VALUES
    if not fits or arrays[: len(olds)] != olds or len({each.halted for each in group}) > 1:
        return None
    coded = tuple((name, places[it[0]], places[it[-1]]) for name, it in steps.values())
    results = tuple(places[each.new] for each in group)
    return Equation(len(arrays), len(numbers), coded, results), arrays, numbers
