"""The backward pass by a function of the user's: `SGDTrainer(gradient=f)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.topology.compiler.batch_statistics import layers_that_learn_statistics
from oarlock.topology.compiler.compiled import Outcome, mean_of
from oarlock.topology.functions.function import Padded
from oarlock.topology.functions.pins import FirstTrace
from oarlock.topology.inputs.ragged import Level, Packed, SparseRows, along, whole_samples
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.rules.cost_functions import with_gradient
from oarlock.trainer.rules.trees import ParameterTree
from oarlock.trainer.step.loss import Differentiated, Loss
from oarlock.trainer.step.state import Batch, TrainState

GradientFunction = Callable[[Any, Any, Any, jax.Array], tuple[Any, Any]]

# No objective has this position, so the function's key is not that of a layer.
_OWN_KEY = 2**32 - 1


@dataclass(frozen=True)
class OwnGradientLoss(Loss):
    """Metrics and buffers come from a plain forward pass, and the cost from the function."""

    gradient: GradientFunction = field(compare=False)
    tree: ParameterTree = field(compare=False)
    _first: FirstTrace = field(default_factory=FirstTrace, compare=False)

    @property
    def is_shareable(self) -> bool:
        return False

    def differentiate(
        self,
        params: Arrays,
        state: TrainState,
        frozen: Arrays,
        batch: Batch,
        as_weights: Callable[[Arrays], Mapping[str, Any]] = dict,
    ) -> Differentiated:
        if self._first.has_changed(self._call, params, state, frozen, list(batch)):
            raise ConfigError(
                "The gradient function reads a value from outside, such as a global, that has "
                "changed since it was first compiled. It must now be compiled for another batch "
                "shape, and only those batches would see the change. Pass the value as a field of "
                "the samples, or go on with a new trainer. For random numbers, use its key."
            )
        cost, gradients = self._call(params, state, frozen, batch)
        outcome = self.forward(params, state, frozen, self.fields(batch))
        effects, kinds = self.effects(outcome, state), self.graph.costs
        costs = dict(effects.statistics.costs)
        # One cost makes up the difference to the function's, if possible one that is never empty.
        counted = [name for name in self.costs if kinds[name].conf.coeff]
        for name in sorted(counted, key=lambda it: kinds[it].has_own_normaliser)[:1]:
            others = tuple(each for each in self.costs if each != name)
            own = cost - self.total(outcome, others, mean=True) if others else cost
            costs[name] = own * costs[name][1] / kinds[name].conf.coeff, costs[name][1]
        statistics = effects.statistics._replace(costs=costs)
        return (cost, effects._replace(statistics=statistics)), gradients

    def function(
        self, state: TrainState, frozen: Arrays, batch: Batch
    ) -> Callable[[Arrays], jax.Array]:
        return with_gradient(lambda params: self._call(params, state, frozen, batch))

    def _call(
        self, params: Arrays, state: TrainState, frozen: Arrays, batch: Batch
    ) -> tuple[jax.Array, Arrays]:
        like, size = self.fields(batch), len(batch[0])
        whole = self._normalisers(params, state, frozen, like)

        def loss(tree: Any, samples: Mapping[str, Any], key: jax.Array | None = None) -> jax.Array:
            fields = {name: _packed(name, samples, each) for name, each in like.items()}
            if key is None:
                key = _apart_under_vmap(self.key(state), jax.tree.leaves(fields))
            if (count := len(next(iter(fields.values())))) == 1 < size:
                self._refuse_batch_norms()
            function = self.rewritten(partial(by_sample, fields, key, count), state, frozen)
            return function(self.tree.named(tree, params))

        def by_sample(fields: Any, key: jax.Array, count: int, weights: Arrays) -> jax.Array:
            outcome = self.forward(weights, state, frozen, fields, key)
            costs = {name: self._by_sample(outcome, name, count) for name in self.costs}
            # Normalised by its own weights, a part would count as much as any other of its size.
            for name, normaliser in whole.items() if count != size else ():
                costs[name] *= mean_of(
                    jnp.asarray(outcome.costs[name][1] * size / count), normaliser
                )
            first, *rest = costs.values()
            return sum(rest, first)

        given = self.tree.arranged(params)
        samples = {name: _padded(each) for name, each in like.items()}
        result = self.gradient(loss, given, samples, jax.random.fold_in(self.key(state), _OWN_KEY))
        cost, gradients = _checked(result, given)
        found = self.tree.named(gradients, params)
        return cost, {name: each.astype(params[name].dtype) for name, each in found.items()}

    def _normalisers(
        self, params: Arrays, state: TrainState, frozen: Arrays, fields: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Those of the whole batch, for the costs that do not count by sample."""
        names = [name for name in self.costs if self.graph.costs[name].has_own_normaliser]
        costs = self.forward(params, state, frozen, fields).costs if names else {}
        return {name: jax.lax.stop_gradient(costs[name][1]) for name in names}

    def _refuse_batch_norms(self) -> None:
        layers = self.graph.needed_for(self.costs)
        if found := [name for name in layers_that_learn_statistics(self.graph) if name in layers]:
            raise ArgumentError(
                f"The gradient function gives loss a single sample, but batch norm {found[0]!r} "
                "mixes a batch's samples, so they have no gradients of their own. Use layer_norm, "
                f"or keep its statistics with freeze='_{found[0]}.*'."
            )

    def _by_sample(self, outcome: Outcome, name: str, count: int) -> jax.Array:
        """A cost for each sample, whose mean is the batch's cost."""
        kind, value = self.graph.costs[name], outcome.values[name]
        total, normaliser = outcome.costs[name]
        if value.levels:
            rows = jnp.where(along(value.valid, value.rows), value.rows, 0)
            costs = whole_samples(value.levels).sum(rows.sum(axis=1))
        elif value.data.shape[:1] == (count,):
            costs = value.rows.sum(axis=1)
        else:
            costs = jnp.full(count, total / count)
        if kind.has_own_normaliser and not kind.outputs_shares:
            costs = mean_of(count * costs + (total - costs.sum()), normaliser)
        return kind.conf.coeff * costs


def _padded(field: Any) -> Any:
    """A field as a loss gets it, with the samples on the first axis of every array."""
    data = field.data if isinstance(field, Packed) else field
    data = data.dense() if isinstance(data, SparseRows) else data
    if isinstance(field, Packed):
        return Padded(field.levels[0].to_padded(data), field.levels[0].mask)
    return data


def _packed(name: str, samples: Mapping[str, Any], like: Any) -> Any:
    """The inverse of `_padded`, for any number of samples."""
    if not (isinstance(samples, Mapping) and name in samples):
        raise ArgumentError(
            f"The gradient function must give loss a dict of fields with {name!r}, like the batch "
            f"that it got, but gave {describe(samples)}."
        )
    data, usual = samples[name], jax.eval_shape(_padded, like)
    if [each.ndim for each in jax.tree.leaves(data)] != [e.ndim for e in jax.tree.leaves(usual)]:
        raise ArgumentError(
            f"The gradient function gave loss field {name!r} with other axes than it has in the "
            "batch, though it must keep its type. Under jax.vmap, make a batch of one: "
            "jax.tree.map(lambda x: x[None], sample)."
        )
    levels: tuple[Level, ...] = ()
    if isinstance(like, Packed):
        values, mask = data
        levels = (Level(mask.sum(axis=1, dtype=jnp.int32), mask.size, mask.shape[1]),)
        data = levels[0].from_padded(values)
    if isinstance(like.data if isinstance(like, Packed) else like, SparseRows):
        rows, columns = jnp.indices(data.shape, jnp.int32).reshape(2, -1)
        data = SparseRows(rows, columns, data.ravel(), *data.shape)
    return Packed(data, levels) if levels else data


def _apart_under_vmap(key: jax.Array, arrays: list[Any]) -> jax.Array:
    """`key`, or where `arrays` are mapped over, one of its own for each sample."""

    @custom_vmap
    def spread(data: jax.Array, arrays: list[Any]) -> jax.Array:
        return data

    @spread.def_vmap
    def mapped(size: int, is_mapped: Any, data: jax.Array, arrays: list[Any]) -> tuple[Any, bool]:
        def own(data: jax.Array, at: jax.Array) -> jax.Array:
            return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(data), at))

        return jax.vmap(own, (0 if is_mapped[0] else None, 0))(data, jnp.arange(size)), True

    data = spread(jax.random.key_data(key), jax.lax.stop_gradient(arrays))
    spread_key: jax.Array = jax.random.wrap_key_data(data)
    return spread_key


def _checked(result: Any, params: Any) -> tuple[jax.Array, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError(
            f"The gradient function must return (cost, gradients), but returned {describe(result)}."
        )
    cost, gradients = result
    if not (isinstance(cost, int | float) or getattr(cost, "shape", None) == ()):
        raise ArgumentError(
            "The gradient function must return the batch's cost as one number, and then the "
            f"gradients, but its first result is {describe(cost)}. Take the mean."
        )
    found, wanted = (jax.tree.map(jnp.shape, each) for each in (gradients, params))
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
        raise ArgumentError(
            f"The gradient function must return gradients like its params, of the shapes {wanted}, "
            f"but returned {found}. Gradients of single samples need their mean."
        )
    return jnp.asarray(cost, jnp.result_type(cost, jnp.float32)), gradients
