"""Rules that wrap rules: clipping, decay, rate multipliers, and scaling on a plateau.

Each applies to the batch's gradient, and also to the cost that a rule such as a line search
evaluates for itself.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.trainer.rules.base import Arrays, Cost, Fetch, Hyper, RowRule, Rule, Update, UpdateFn
from oarlock.trainer.rules.cost_functions import straight_through, with_gradient
from oarlock.trainer.rules.norms import clipping_factor

ByName = tuple[tuple[str, float], ...]


def configured(rule: Rule, clip_norm: float | None) -> Rule:
    """`rule`, inside what the trainer and the parameters' attributes ask for.

    From the outside in: clipping by norm, clipping by value, decay, and rate multipliers.
    """

    def those(attribute: str, usual: float) -> ByName:
        values = ((each.name, getattr(each, attribute)) for each in rule.configs)
        return tuple((name, value) for name, value in values if value != usual)

    if not rule.reads_config:
        if rates := those("learning_rate", 1):
            rule = _Wrapped(rule, partial(_Multiply, rates=rates))
        l2, l1 = those("decay_rate", 0), those("decay_rate_l1", 0)
        if l2 or l1:
            lazy = frozenset(each.name for each in rule.configs if each.sparse_update)
            rule = _Wrapped(rule, partial(_Decay, l2=l2, l1=l1, lazy=lazy))
    if limits := tuple(each for each in those("gradient_clipping_threshold", 0) if each[1] > 0):
        rule = _Wrapped(rule, partial(_ClipByValue, limits=limits))
    if clip_norm is not None and rule.names:
        rule = _Wrapped(rule, partial(_ClipByNorm, names=rule.names, limit=clip_norm))
    return rule


def scaled(rule: Rule, scale: Callable[[], float]) -> Rule:
    """`rule`, with each change to a weight times `scale()`. At 1 it is `rule` bit for bit."""
    return _Scaled(rule, scale)


class _Wrapped(Rule):
    """`inner`, with `wrap` applied to the function of each of its plans."""

    def __init__(self, inner: Rule, wrap: Callable[[UpdateFn], UpdateFn]) -> None:
        super().__init__(inner.configs)
        self._inner = inner
        self._wrap = wrap
        self._latest: tuple[UpdateFn, UpdateFn] | None = None

    @property
    def unwrapped(self) -> Rule:
        return self._inner.unwrapped

    @property
    def learning_rate(self) -> Any:
        return self._inner.learning_rate

    def note_batch(self, step: int, size: int, pass_number: int) -> None:
        self._inner.note_batch(step, size, pass_number)

    def init(self, params: Arrays) -> Any:
        return self._inner.init(params)

    def plan(self, number: int, fetch: Fetch) -> Update:
        return self._around(self._inner.plan(number, lambda it: fetch(self._around(it))))

    def predict(self, number: int) -> Update:
        return self._around(self._inner.predict(number))

    def named_state(self, state: Any) -> dict[str, Any]:
        return self._inner.named_state(state)

    def adapt(self, params: Arrays, fits: Callable[[Any], bool]) -> Any:
        return self._inner.adapt(params, fits)

    def in_use(self) -> AbstractContextManager[None]:
        return self._inner.in_use()

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)

    def _around(self, update: Update) -> Update:
        # The same object again makes comparing plans quick.
        if self._latest is None or self._latest[0] is not update.function:
            self._latest = update.function, self._wrap(update.function)
        return Update(self._latest[1], update.numbers, update.arrays)


class _Scaled(_Wrapped):
    def __init__(self, inner: Rule, scale: Callable[[], float]) -> None:
        super().__init__(inner, _Scale)
        self._scale = scale

    def _around(self, update: Update) -> Update:
        if (scale := self._scale()) == 1:
            return update
        return super()._around(update._replace(numbers=(*update.numbers, scale)))


@dataclass(frozen=True)
class _Around(UpdateFn):
    inner: UpdateFn

    @property
    def is_shareable(self) -> bool:
        return self.inner.is_shareable

    @property
    def ignores_state(self) -> bool:
        return self.inner.ignores_state

    def row_rule(self, name: str) -> RowRule:
        return self.inner.row_rule(name)

    def for_zero_gradients(self) -> UpdateFn:
        return replace(self, inner=self.inner.for_zero_gradients())


@dataclass(frozen=True)
class _Clip(_Around):
    """A rule that asks for curvature, as Sophia does, gets that of the unclipped cost."""

    @abstractmethod
    def clipped(self, gradients: Arrays) -> Arrays: ...

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        if function := cost.function:

            def value_and_grad(others: Arrays) -> tuple[jax.Array, Arrays]:
                value, found = jax.value_and_grad(function)(others)
                return value, straight_through(self.clipped(jax.lax.stop_gradient(found)), found)

            cost = Cost(cost.value, with_gradient(value_and_grad))
        return self.inner(self.clipped(gradients), state, params, hyper, cost)

    def for_zero_gradients(self) -> UpdateFn:
        return self.inner.for_zero_gradients()


@dataclass(frozen=True)
class _ClipByNorm(_Clip):
    names: tuple[str, ...]
    limit: float

    def clipped(self, gradients: Arrays) -> Arrays:
        factor = clipping_factor([gradients[name] for name in self.names], self.limit)
        return {name: (factor * each).astype(each.dtype) for name, each in gradients.items()}

    def row_rule(self, name: str) -> RowRule:
        return min(self.inner.row_rule(name), RowRule.SKIPS_ZEROS)


@dataclass(frozen=True)
class _ClipByValue(_Clip):
    limits: ByName

    def clipped(self, gradients: Arrays) -> Arrays:
        return gradients | {name: jnp.clip(gradients[name], -at, at) for name, at in self.limits}

    def row_rule(self, name: str) -> RowRule:
        most = RowRule.SKIPS_ZEROS if name in dict(self.limits) else RowRule.LINEAR
        return min(self.inner.row_rule(name), most)


@dataclass(frozen=True)
class _Decay(_Around):
    """The tables that are `lazy` decay only in the rows that a batch uses."""

    l2: ByName
    l1: ByName
    lazy: frozenset[str]

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        decayed = dict(gradients)
        for name, rate in self.l2:
            decayed[name] += rate * params[name]
        for name, rate in self.l1:
            decayed[name] += rate * jnp.sign(params[name])
        function = cost.function
        cost = Cost(
            cost.value + self._penalty(params),
            function and (lambda others: function(others) + self._penalty(others)),
        )
        return self.inner(decayed, state, params, hyper, cost)

    def row_rule(self, name: str) -> RowRule:
        if name not in dict(self.l2 + self.l1):
            return self.inner.row_rule(name)
        most = RowRule.BY_ELEMENT if name in self.lazy else RowRule.NEEDS_WHOLE
        return min(self.inner.row_rule(name), most)

    def _penalty(self, params: Arrays) -> Any:
        """What has the decay for its gradient."""

        def dot(first: jax.Array, second: jax.Array) -> jax.Array:
            return jnp.real(first * jnp.conj(second)).sum()

        signs = {name: jnp.sign(jax.lax.stop_gradient(params[name])) for name, _ in self.l1}
        squares = sum(rate / 2 * dot(params[name], params[name]) for name, rate in self.l2)
        return squares + sum(rate * dot(params[name], signs[name]) for name, rate in self.l1)


@dataclass(frozen=True)
class _Multiply(_Around):
    """A rule that tries a step out gets the cost at the place where that step would land."""

    rates: ByName

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        def landed(new: Arrays) -> Arrays:
            return new | {name: _part_way(params[name], new[name], it) for name, it in self.rates}

        if function := cost.function:
            cost = Cost(cost.value, lambda new: function(straight_through(landed(new), new)))
        new, state = self.inner(gradients, state, params, hyper, cost)
        return landed(new), state


@dataclass(frozen=True)
class _Scale(_Around):
    """Its last number is the scale."""

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        own, scale = hyper._replace(numbers=hyper.numbers[:-1]), hyper.numbers[-1]
        new, state = self.inner(gradients, state, params, own, cost)
        return {name: _part_way(params[name], new[name], scale) for name in new}, state


def _part_way(old: jax.Array, new: jax.Array, share: Any) -> jax.Array:
    return jnp.asarray(old + share * (new - old), old.dtype)
