"""The update by an Optax transformation. Optax itself is never imported."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.proto import ParameterConfig
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.functions.traces import Trace
from oarlock.trainer.rules.base import Arrays, Cost, Fetch, Hyper, Rule, Update, UpdateFn
from oarlock.trainer.rules.fingerprints import Fingerprint, of_transformation
from oarlock.trainer.rules.trees import ParameterTree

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
class _OptaxFn(UpdateFn):
    """With `traced_once`, a short batch cannot see a global that has changed since the first."""

    update: Callable[..., Any]
    tree: ParameterTree
    extras: tuple[str, ...] = ()
    traced_once: Callable[..., Any] | None = field(default=None, compare=False)

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        if self.traced_once:
            result: tuple[Arrays, Any] = self.traced_once(gradients, state, params, cost.value)
            return result
        return self.apply(gradients, state, params, *cost)

    def apply(
        self,
        gradients: Arrays,
        state: Any,
        params: Arrays,
        value: jax.Array,
        function: Callable[[Arrays], jax.Array] | None = None,
    ) -> tuple[Arrays, Any]:
        tree = self.tree

        def value_fn(others: Any) -> Any:
            assert function is not None
            return function(tree.named(others, params))

        offered = {
            "value": value,
            "grad": tree.arranged(gradients),
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda others, _: jax.tree.map(jnp.conj, jax.grad(value_fn)(others)),
        }
        extras = {name: offered[name] for name in self.extras}
        changes, state = self.update(offered["grad"], state, tree.arranged(params), **extras)
        changes = tree.named(changes, params)
        return {name: (it + changes[name]).astype(it.dtype) for name, it in params.items()}, state


class OptaxRule(Rule):
    """The transformation sees a function's own params, or a dict of built layers' by name.

    Attributes:
        injected: The settings that `inject_hyperparams` starts its state with, by name.
    """

    plans_purely = True

    def __init__(
        self, configs: Sequence[ParameterConfig], transformation: Transformation, graph: Graph
    ) -> None:
        super().__init__(configs)
        self.injected: dict[str, Any] = {}
        self._given = transformation.update
        if getattr(transformation.init, "__module__", "") == "optax._src.lookahead":
            transformation = _Lookahead(transformation)
        self._transformation = transformation
        self._update: Update
        self._tree = ParameterTree.of(graph, self.names)

    def init(self, params: Arrays) -> Any:
        """This also settles the form in which the transformation is called."""
        state, self._update, self.keeps_state_types = self._fitting(self._tree, params)
        self.skips_nonfinite = any(map(_is_guard, jax.tree.leaves(state, _is_guard)))
        self.injected = {
            _name(path): np.asarray(leaf).tolist()
            for path, leaf in jax.tree.leaves_with_path(state)
            if any(getattr(each, "name", None) == "hyperparams" for each in path)
        }
        return state

    def plan(self, number: int, fetch: Fetch) -> Update:
        return self._update

    def predict(self, number: int) -> Update:
        return self._update

    def named_state(self, state: Any) -> dict[str, Any]:
        return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}

    def fingerprint(self) -> Fingerprint:
        return of_transformation(self._given, Trace(self._traced).digest)

    def adapt(self, params: Arrays, fits: Callable[[Any], bool]) -> Any:
        """A stored run may have had its parameters in the pool's shapes. It goes on with those."""
        shapes = dict(self._tree.shapes) | {name: each.shape for name, each in params.items()}
        state, *form = self._fitting(replace(self._tree, shapes=tuple(shapes.items())), params)
        if not fits(state):
            return None
        self._update, self.keeps_state_types = form
        return state

    def _fitting(self, tree: ParameterTree, params: Arrays) -> tuple[Any, Any, Any]:
        """The first state, the update, and whether that keeps the state's types."""
        errors = []
        for zeros, extras in product((False, True)[: 1 + bool(tree.untrained)], _EXTRA_ARGUMENTS):
            function = _OptaxFn(self._transformation.update, replace(tree, zeros=zeros), extras)
            try:
                return self._tried(function, params)
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                errors.append(error)
        cause = next((each for each in errors if "unexpected keyword" not in str(each)), errors[0])
        seen = jax.tree.structure(jax.eval_shape(tree.arranged, params))
        cause.add_note(
            f"oarlock gives the Optax transformation parameters of the structure {seen}, and the "
            f"extra arguments {', '.join(_EXTRA_ARGUMENTS[0])}."
        )
        raise cause

    def _tried(self, function: _OptaxFn, params: Arrays) -> tuple[Any, Update, bool]:
        calls: list[None] = []

        def stand_in(others: Arrays) -> Any:
            calls.append(None)
            return sum(jnp.real(each).sum() for each in others.values())

        def step(params: Arrays, state: Any) -> Any:
            value = jnp.zeros((), jnp.result_type(*map(jnp.real, params.values()), jnp.float32))
            return function.apply(params, state, params, value, stand_in)[1]

        state = self._transformation.init(function.tree.arranged(params))
        # The step donates every leaf, so none may be a weight, or appear twice.
        state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
        self._traced, after = jax.make_jaxpr(step, return_shape=True)(params, state)
        keeps_types = _types(after) == _types(state)
        self.evaluates_cost = bool(calls)
        if not calls:
            function = replace(function, traced_once=jax.jit(function.apply, inline=True))
        return state, Update(function), keeps_types


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_guard(state: Any) -> bool:
    """Whether this is the state of one of Optax's defences against bad gradients."""
    is_multi_steps_test = isinstance(state, dict) and "should_skip" in state
    return is_multi_steps_test or type(state).__name__ in ("ApplyIfFiniteState", "ZeroNansState")


def _types(state: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
