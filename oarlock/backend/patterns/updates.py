"""The end of a guarded step: new values, a check that all are finite, and a choice of new or old.

XLA would store each new value, read it for the check, and copy it into place. Where an update is
elementwise, one kernel checks it without storing anything, and another makes it in place.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from oarlock.backend.finite import all_finite
from oarlock.backend.kernels.update import (
    MOST_ARRAYS,
    MOST_VALUES,
    OPERATIONS,
    Equation,
    Update,
    UpdateCheck,
)
from oarlock.backend.native.primitive import Arrays
from oarlock.backend.patterns.graph import Graph, Node, Value
from oarlock.backend.patterns.match import Match, Operand, in_order
from oarlock.backend.patterns.views import View, long_axes, source, whole

LARGE = 1 << 15
"""The kernels serve a model with an array this large. Its small ones then spare XLA a compile."""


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
    (check,), matches = checks, {}
    unchecked = dict.fromkeys(source(each).value for each in check.inputs)
    for group in _groups([each for each in _choices(graph) if each.new in unchecked]):
        if not (found := _equation(group)):
            continue
        equation, values = found
        operands = list(map(_as_it_is, values))
        verdict = Node(check.equation, check.place - 0.5, values)
        verdict.outputs = [Value(group[0].new.aval.update(shape=(1,)), verdict)]
        matches[verdict] = Match(partial(_call, UpdateCheck(equation)), operands, [])
        matches[group[0].node] = Match(
            partial(_call, Update(equation)),
            [*operands, _as_it_is(group[0].halted)],
            long_axes(group[0].old.shape),
            [each.node.outputs for each in group[1:]],
        )
        for each in group:
            unchecked.pop(each.new, None)
        unchecked[verdict.outputs[0]] = None
    if matches:
        rest = list(map(_as_it_is, unchecked))
        matches[check] = Match(lambda *arrays: [all_finite(arrays)], rest, [])
    return matches


def _call(kernel: Update | UpdateCheck, *operands: Any) -> Arrays:
    arrays, end = kernel.equation.arrays, kernel.equation.arrays + kernel.equation.numbers
    shaped = [each.reshape(operands[0].shape) for each in operands[:arrays]]
    numbers = jnp.concatenate([each.ravel() for each in operands[arrays:end]])
    return kernel(*shaped, numbers, *(each.astype(jnp.float32).ravel() for each in operands[end:]))


def _as_it_is(value: Value) -> Operand:
    return in_order(whole(value), range(len(value.shape)))


def _choices(graph: Graph) -> Iterator[_Choice]:
    for node in graph.nodes:
        if node.name == "select_n" and len(node.inputs) == 3 and 0 not in node.outputs[0].shape:
            halted, new, old = map(source, node.inputs)
            is_flag = not halted.varying and halted.value.dtype == bool
            if is_flag and _is_flat(old) and _is_flat(new) and _step(new.value):
                yield _Choice(node, halted.value, old.value, new.value)


def _is_flat(view: View) -> bool:
    """Whether it has the values of its array, in their order."""
    return [axis for axis in view.axes if axis is not None] == long_axes(view.value.shape) and (
        not view.repeated
    )


def _step(value: Value) -> tuple[int, list[Value]] | None:
    """The operation that makes an array, and its operands, if the library has it."""
    if not (node := value.node) or value.dtype != jnp.float32 or math.prod(value.shape) == 1:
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


def _steps(roots: Sequence[Value]) -> dict[Value, tuple[int, list[Value]]]:
    """Those that lead to `roots`, in the program's order. It stops once there are too many."""
    found: dict[Value, tuple[int, list[Value]]] = {}
    waiting = list(roots)
    while waiting and len(found) < MOST_VALUES:
        if (value := waiting.pop()) not in found and (step := _step(value)):
            found[value] = step
            waiting += step[1]
    return dict(sorted(found.items(), key=lambda each: each[0].node.place if each[0].node else 0))


def _groups(choices: Sequence[_Choice]) -> list[list[_Choice]]:
    """Those that share a step, as a weight and its momentum do, are made together."""
    groups: list[tuple[set[Value], list[_Choice]]] = []
    for choice in choices:
        values, members = set(_steps([choice.new])), [choice]
        for other in [each for each in groups if not values.isdisjoint(each[0])]:
            groups.remove(other)
            values, members = values | other[0], other[1] + members
        groups.append((values, members))
    return [members for _, members in groups]


def _equation(group: Sequence[_Choice]) -> tuple[Equation, list[Value]] | None:
    """With its arrays and its single numbers."""
    steps, olds = _steps([each.new for each in group]), [each.old for each in group]
    read = dict.fromkeys([*olds, *(each for _, operands in steps.values() for each in operands)])
    numbers = [each for each in read if math.prod(each.shape) == 1]
    arrays = [each for each in read if each not in steps and each not in numbers]
    places = {each: at for at, each in enumerate([*arrays, *numbers, *steps])}
    fits = numbers and len(arrays) <= MOST_ARRAYS and len(places) <= MOST_VALUES
    if not fits or arrays[: len(olds)] != olds or len({each.halted for each in group}) > 1:
        return None
    coded = tuple((name, places[it[0]], places[it[-1]]) for name, it in steps.values())
    results = tuple(places[each.new] for each in group)
    return Equation(len(arrays), len(numbers), coded, results), [*arrays, *numbers]
