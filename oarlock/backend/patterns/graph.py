"""A jaxpr as one flat graph, in which a pattern can be followed from a value to its sources."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from oarlock.backend.patterns.constants import folded, number_in
from oarlock.backend.rewrite import opened

_SOFTMAX = f"_softmax at {Path(jax.__file__).parent}/"


@dataclass(eq=False, repr=False)
class Value:
    """An array of the program.

    Attributes:
        node: What computes it. An input has None. So has a constant, whose array is `given`.
        number: The constant that it is filled with, if that is known.
        softmax: Newer versions of JAX keep a softmax whole. This is its result in single steps.
        readers: The nodes that count and read it. None stands for an output of the graph.
    """

    aval: Any
    node: "Node | None" = None
    given: Any = None
    number: float | None = None
    softmax: "Value | None" = None
    readers: "list[Node | None]" = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return len(self.readers) > 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def maker(self) -> str:
        """The name of its node's primitive, or ""."""
        return self.node.name if self.node else ""


@dataclass(eq=False, repr=False)
class Node:
    """One equation, its place in the program, and the inlined calls that it lies in."""

    equation: Any
    place: float
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    callers: Sequence[Any] = ()

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self.equation.params
        return params


class Graph:
    """The equations of `traced` that its outputs or its effects need, with `jit` calls inlined."""

    def __init__(self, traced: Any) -> None:
        self._all: list[Node] = []
        self.inputs = [Value(each.aval) for each in opened(traced).invars]
        self.outputs = self._add(traced, self.inputs)
        for value in self.outputs:
            value.readers.append(None)
        self.nodes: list[Node] = []
        for node in reversed(self._all):
            if node.equation.effects or any(each.readers for each in node.outputs):
                self.nodes.append(node)
                for value in node.inputs:
                    value.readers.append(node)
        self.nodes.reverse()

    def _add(self, traced: Any, inputs: Sequence[Value], *callers: Any) -> list[Value]:
        jaxpr = opened(traced)
        constants = zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True)
        values = {variable: _constant(variable.aval, it) for variable, it in constants}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return _constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        # A call that XLA is told how to compile stays a call.
        marked = {
            id(each.invars[0]) for each in jaxpr.eqns if each.primitive.name == "xla_metadata_value"
        }
        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if _is_inlined(equation) and marked.isdisjoint(map(id, equation.outvars)):
                results = self._add(equation.params["jaxpr"], operands, *callers, equation)
            else:
                self._all.append(node := Node(equation, len(self._all), operands, [], callers))
                results = node.outputs = [Value(each.aval, node) for each in equation.outvars]
                if len(results) == 1:
                    results[0].number = folded(equation, [each.number for each in operands])
                if node.name == "custom_jvp_call" and origin(equation).startswith(_SOFTMAX):
                    (results[0].softmax,) = self._add(equation.params["call_jaxpr"], operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def origin(equation: Any) -> str:
    """The name and the place in the source of a function with a custom gradient."""
    return str(opened(equation.params["call_jaxpr"]).debug_info.func_src_info)


def _constant(aval: Any, given: Any) -> Value:
    return Value(aval, given=given, number=number_in(given))


def _is_inlined(equation: Any) -> bool:
    """No pattern runs through a call that gives only keys, indices or flags."""
    dtypes = (getattr(each.aval, "dtype", bool) for each in equation.outvars)
    return equation.primitive.name == "jit" and any(
        jnp.issubdtype(it, jnp.floating) for it in dtypes
    )
