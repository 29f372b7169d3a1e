"""The update by an Optax transformation. Optax itself is never imported."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from oarlock.base.errors import ArgumentError
from oarlock.proto import ParameterConfig
from oarlock.proto.shapes import Shape, parameter_shape
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.functions.kinds import WholeModelCost
from oarlock.topology.functions.trees import Tree
from oarlock.trainer.rules.base import Arrays, Compiled, Fetch, RowRule, Update

# No signature says which of these a chain takes, so they are tried in turn.
_EXTRA_ARGUMENTS = (("value", "grad", "value_fn"), ("value",), (), ("obj_fn",), ("grad_fn",))


@runtime_checkable
class Transformation(Protocol):
    """Optax's GradientTransformation."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class _Lookahead:
    """It trains two sets of weights. The pool has the fast ones, and the state the slow ones."""

    inner: Transformation

    def init(self, params: Any) -> Any:
        return self.inner.init(self._both(params, params)), params

    def update(self, gradients: Any, state: Any, params: Any, **extras: Any) -> Any:
        own, slow = state
        changes, own = self.inner.update(gradients, own, self._both(params, slow), **extras)
        return changes.fast, (own, jax.tree.map(jnp.add, slow, changes.slow))

    def _both(self, fast: Any, slow: Any) -> Any:
        return sys.modules["optax"].LookaheadParams(fast, slow)


@dataclass(frozen=True)
class _Layout:
    """The pytree that the transformation sees: the user's own `tree`, or else a dict by name.

    Frozen parameters keep their places, so that a mask fits with or without them. They are None,
    which costs nothing, or with `zeros` are arrays, for a mask that looks at every leaf.
    """

    names: tuple[str, ...]
    frozen: tuple[tuple[str, Shape], ...]
    tree: Tree | None
    zeros: bool = False

    def arranged(self, values: Arrays) -> Any:
        arrays: dict[str, Any] = dict(zip(self.names, values, strict=True))
        for name, shape in self.frozen:
            arrays[name] = jnp.zeros(shape, jnp.float32) if self.zeros else None
        return arrays if self.tree is None else self.tree.arranged(arrays)

    def listed(self, tree: Any, like: Arrays) -> Arrays:
        arrays: Mapping[str, Any] = tree if self.tree is None else self.tree.named(tree)
        return [
            # Optax takes None for no change.
            jnp.zeros_like(each) if arrays[name] is None else arrays[name].reshape(each.shape)
            for name, each in zip(self.names, like, strict=True)
        ]


@dataclass(frozen=True)
class _OptaxProgram:
    update: Callable[..., Any]
    layout: _Layout
    extras: tuple[str, ...] = ()

    @property
    def reads_objective(self) -> bool:
        return bool(self.extras)

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, numbers: jax.Array, arrays: Any
    ) -> tuple[Arrays, Any]:
        layout, (cost, cost_of) = self.layout, arrays or (None, None)

        def value_fn(params: Any) -> Any:
            if cost_of is None:
                raise ArgumentError(
                    "This Optax transformation evaluates the cost again, as a line search does, "
                    "which it cannot do over several batches. Leave out accumulate=."
                )
            return cost_of(layout.listed(params, values))

        offered = {
            "value": cost,
            "grad": layout.arranged(gradients),
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda params, _: jax.grad(value_fn)(params),
        }
        extras = {name: offered[name] for name in self.extras}
        changes, state = self.update(offered["grad"], state, layout.arranged(values), **extras)
        pairs = zip(values, layout.listed(changes, values), strict=True)
        return [(value + change).astype(value.dtype) for value, change in pairs], state

    def row_rule(self, at: int) -> RowRule:
        return RowRule.NEEDS_WHOLE


class OptaxUpdate(Update):
    """The transformation sees a function's own params, or a dict of built layers' by name."""

    def __init__(
        self, configs: Sequence[ParameterConfig], transformation: Transformation, graph: Graph
    ) -> None:
        super().__init__(configs)
        if getattr(transformation.init, "__module__", "") == "optax._src.lookahead":
            transformation = _Lookahead(transformation)
        self._init = transformation.init
        names = tuple(each.name for each in configs)
        self._program = _OptaxProgram(transformation.update, _layout(names, graph))

    def initial_state(self, values: Arrays) -> Any:
        """This also settles the form in which the transformation is called."""
        layout, errors = self._program.layout, []
        for zeros, extras in product((False, True)[: 1 + bool(layout.frozen)], _EXTRA_ARGUMENTS):
            program = replace(self._program, layout=replace(layout, zeros=zeros), extras=extras)
            try:
                state = self._first_state(program, values)
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                errors.append(error)
            else:
                self._program = program
                return state
        cause = next((each for each in errors if "unexpected keyword" not in str(each)), errors[0])
        seen = jax.tree.structure(jax.eval_shape(layout.arranged, values))
        cause.add_note(
            f"oarlock gives the Optax transformation parameters of the structure {seen}, and the "
            f"extra arguments {', '.join(_EXTRA_ARGUMENTS[0])}."
        )
        raise cause

    def plan(self, step: int, fetch: Fetch) -> Compiled:
        return Compiled(self._program)

    def _first_state(self, program: _OptaxProgram, values: Arrays) -> Any:
        def step(values: Arrays, state: Any) -> Any:
            objective = jnp.float32(0), lambda others: sum(each.sum() for each in others)
            return program(values, values, state, jnp.zeros(0), objective)[1]

        state = self._init(program.layout.arranged(values))
        # The step donates every leaf, so none may be a weight, or appear twice.
        state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
        self.keeps_state_types = _types(jax.eval_shape(step, values, state)) == _types(state)
        return state


def _layout(names: tuple[str, ...], graph: Graph) -> _Layout:
    settled = {*names, *graph.state}
    frozen = tuple(
        (name, parameter_shape(config))
        for name, config in graph.parameters.items()
        if not (config.is_static or name in settled)
    )
    models = [each for each in graph.costs.values() if isinstance(each, WholeModelCost)]
    return _Layout(names, frozen, models[0].code.function.params if models else None)


def _types(state: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
