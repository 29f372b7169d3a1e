"""A function that treats each value of some large arrays alike, as one native pass over them.

It is for a table's rows that have no gradient. XLA would take a pass for each array that changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import is_on_one_cpu
from oarlock.backend.kernels.update import (
    MOST_ARRAYS,
    MOST_VALUES,
    OPERATIONS,
    Equation,
    Update,
    UpdateCheck,
)
from oarlock.backend.native import library
from oarlock.backend.patterns.graph import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Sweep:
    """Call it as the function that it stands for."""

    equation: Equation
    numbers: jax.Array

    def __call__(self, arrays: Any) -> Any:
        return self.with_ranges(arrays)[0]

    def with_ranges(self, arrays: Any) -> tuple[Any, jax.Array]:
        """The results, and if they are finite a row with a lower and an upper bound for each."""
        leaves, structure = jax.tree.flatten(arrays)
        update = Update(self.equation, gives_ranges=True)
        *found, ranges = update(*leaves, self.numbers, jnp.zeros(1, jnp.float32))
        return jax.tree.unflatten(structure, found), ranges

    def is_finite(self, arrays: Any, ranges: Any = None) -> Any:
        """Whether all that it would give for these is finite. It keeps no array.

        `ranges` starts with a row of bounds for each array, which may spare it reading them.
        """
        ranges = None if ranges is None else ranges[: self.equation.arrays]
        (verdict,) = UpdateCheck(self.equation)(*jax.tree.leaves(arrays), self.numbers, ranges)
        return jnp.isfinite(verdict[0])


def as_sweep(function: Callable[[Any], Any], arrays: Any) -> Sweep | None:
    """`function`, from and to a pytree like `arrays`, if it is only arithmetic on their values."""
    leaves = jax.tree.leaves(arrays)
    if not is_on_one_cpu(*leaves) or library.in_use() == library.PLAIN:
        return None
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(arrays)
    types = {(each.shape, each.dtype) for each in (*leaves, *jax.tree.leaves(shapes))}
    if types != {(leaves[0].shape, jnp.dtype("float32"))} or len(leaves) > MOST_ARRAYS:
        return None
    if traced.effects or len({jax.tree.structure(each) for each in (shapes, arrays)}) > 1:
        return None
    graph = Graph(traced)
    program = _Program(graph.inputs)
    try:
        for node in graph.nodes:
            program.add(node)
        results = [program.result(each) for each in graph.outputs]
    except _NoSweepError:
        return None
    first = {"array": 0, "number": len(leaves), "step": len(leaves) + len(program.numbers)}
    steps = tuple((it, first[a.kind] + a.at, first[b.kind] + b.at) for it, a, b in program.steps)
    if first["step"] + len(steps) > MOST_VALUES:
        return None
    stored = tuple(first["step"] + each.at for each in results)
    equation = Equation(len(leaves), len(program.numbers), steps, stored)
    return Sweep(equation, jnp.stack(program.numbers))


class _NoSweepError(Exception):
    pass


class _Register(NamedTuple):
    kind: str
    at: int


class _Program:
    """A value of the arrays' shape is a register. All else is computed by JAX."""

    def __init__(self, arrays: Sequence[Value]) -> None:
        self.numbers: list[Any] = [jnp.float32(1)]
        self.steps: list[tuple[int, _Register, _Register]] = []
        self._shape = arrays[0].shape
        self._known: dict[Value, Any] = {it: _Register("array", at) for at, it in enumerate(arrays)}

    def add(self, node: Node) -> None:
        if all(each.shape != self._shape for each in (*node.inputs, *node.outputs)):
            primitive, given = node.equation.primitive, map(self._read, node.inputs)
            found = primitive.bind(*given, **primitive.get_bind_params(node.params))
            found = found if primitive.multiple_results else [found]
            self._known.update(zip(node.outputs, found, strict=True))
        elif [(each.shape, each.dtype) for each in node.outputs] == [(self._shape, jnp.float32)]:
            operands = list(map(self.register, node.inputs))
            self._known[node.outputs[0]] = self._computed(node, operands)
        else:
            raise _NoSweepError

    def register(self, value: Value) -> _Register:
        if type(found := self._read(value)) is _Register:
            return found
        if value.dtype != jnp.float32 or any(length != 1 for length in value.shape):
            raise _NoSweepError
        self.numbers.append(jnp.asarray(found, jnp.float32).reshape(()))
        return _Register("number", len(self.numbers) - 1)

    def result(self, value: Value) -> _Register:
        """The kernel stores only what a step gives, so any other value is multiplied by 1."""
        found = self.register(value)
        return found if found.kind == "step" else self._step("mul", [found, _Register("number", 0)])

    def _read(self, value: Value) -> Any:
        return self._known.get(value, value.given)

    def _computed(self, node: Node, operands: Sequence[_Register]) -> _Register:
        name, power = node.name, node.params.get("y")
        if name in ("convert_element_type", "copy", "broadcast_in_dim"):
            return operands[0]
        if name == "square" or (name, power) == ("integer_pow", 2):
            return self._step("mul", operands)
        return self._step(name, operands)

    def _step(self, name: str, operands: Sequence[_Register]) -> _Register:
        if name not in OPERATIONS:
            raise _NoSweepError
        self.steps.append((OPERATIONS.index(name), operands[0], operands[-1]))
        return _Register("step", len(self.steps) - 1)
