"""Data, and the loop that a user would write without oarlock."""

import zlib

import jax
import numpy as np
import optax

from oarlock import parameters
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer

INPUTS = {"x": data_type.array(3), "y": data_type.array(())}
_random = np.random.default_rng(0)
X, Y = _random.standard_normal((11, 3), "f"), _random.standard_normal(11, "f")
SAMPLES = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
WHOLE = {"x": X, "y": Y}
# Two passes, each with a short last batch.
BATCHES = [{"x": X[at : at + 4], "y": Y[at : at + 4]} for at in (0, 4, 8)] * 2


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def trained(model, rule, samples=SAMPLES, passes=2, **options):
    """The pool after the same batches, and each batch's cost."""
    pool, costs = parameters.create(model), []

    def note(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)

    SGDTrainer(rule, **options).train(samples, model, pool, passes, None, note, batch_size=4)
    return pool, costs


def key_at(step):
    """What a function model draws from at this step, under the trainer's default seed."""
    key = jax.random.key(0)
    for number in (step, zlib.crc32(b"cost"), 1):
        key = jax.random.fold_in(key, number)
    return key


def by_hand(mean_loss, params, rule, state=None, batches=BATCHES):
    """`mean_loss(params, state, batch, key)` gives the cost and the next state."""

    @jax.jit
    def step(params, moments, state, batch, number):
        def cost_of(params):
            return mean_loss(params, state, batch, key_at(number))

        (cost, later), slopes = jax.value_and_grad(cost_of, has_aux=True)(params)
        extras = {"value": cost, "grad": slopes, "value_fn": lambda params: cost_of(params)[0]}
        changes, moments = optax.chain(rule).update(slopes, moments, params, **extras)
        return optax.apply_updates(params, changes), moments, later, cost

    moments, costs = optax.chain(rule).init(params), []
    for number, batch in enumerate(batches, 1):
        params, moments, state, cost = step(params, moments, state, batch, number)
        costs.append(cost)
    return params, state, costs


def assert_trees_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)
