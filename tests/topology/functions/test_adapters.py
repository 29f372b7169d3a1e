"""Models of Flax and Equinox, with batch norm and dropout, against each library's usual loop."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import freeze

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer
from tests.topology.functions.loops import (
    BATCHES,
    INPUTS,
    SAMPLES,
    X,
    Y,
    assert_trees_close,
    by_hand,
    trained,
)


def decaying_matrices():
    def matrices(params):
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    return optax.chain(optax.add_decayed_weights(0.5, matrices), optax.sgd(0.05, 0.9))


def check_test_mode(model, pool, guesses):
    assert_trees_close(infer(model, pool, list(X)), guesses)
    cost = SGDTrainer(optax.sgd(0)).test(SAMPLES, model, pool).cost
    assert cost == pytest.approx(np.mean((guesses - Y) ** 2), rel=1e-5)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Sequential(
            nnx.Linear(3, 5, rngs=rngs), jnp.tanh, nnx.Dropout(0.3, rngs=rngs)
        )
        self.norm = nnx.BatchNorm(5, momentum=0.8, rngs=rngs)
        self.head = nnx.Linear(5, 1, rngs=rngs)

    def __call__(self, x):
        self.hidden = nnx.Intermediate(self.norm(self.body(x)))
        return self.head(self.hidden[...])[:, 0]


def nnx_loss(model, batch):
    return (model(batch["x"]) - batch["y"]) ** 2


new_nnx_net = nnx.jit(lambda: NnxNet(nnx.Rngs(0)))


@pytest.mark.slow
def test_nnx():
    @nnx.jit
    def step(model, optimizer, batch):
        cost, slopes = nnx.value_and_grad(lambda model: nnx_loss(model, batch).mean())(model)
        nnx.pop(model, nnx.Intermediate)
        optimizer.update(model, slopes)
        return cost

    theirs = new_nnx_net()
    optimizer = nnx.Optimizer(theirs, decaying_matrices(), wrt=nnx.Param)
    costs = [step(theirs, optimizer, batch) for batch in BATCHES]

    net = new_nnx_net()
    model = topology.from_nnx(nnx_loss, net, INPUTS, predict=lambda net, batch: net(batch["x"]))
    pool, reported = trained(model, decaying_matrices())
    ours, numbers = model.trained(pool), nnx.Not(nnx.RngKey)
    assert {"head.kernel", "norm.mean", "body.layers.0.bias"} < set(pool)
    assert_trees_close((nnx.state(ours, numbers), reported), (nnx.state(theirs, numbers), costs))
    assert not net.norm.mean[...].any()
    ours.eval()
    check_test_mode(model, pool, np.array(nnx.jit(lambda net: net(X))(ours)))


def test_a_frozen_part_of_an_nnx_model_still_draws_new_masks():
    model = topology.from_nnx(nnx_loss, net := new_nnx_net(), INPUTS)
    pool, _ = trained(model, decaying_matrices(), SAMPLES[:8], freeze="body.*")
    after = model.trained(pool)
    assert np.array_equal(after.body.layers[0].kernel[...], net.body.layers[0].kernel[...])
    assert not np.array_equal(after.head.kernel[...], net.head.kernel[...])
    assert after.body.layers[2].rngs.count[...] == 4


class Sampler(nnx.Module):
    def __init__(self):
        self.scale, self.rngs = nnx.Param(jnp.ones(())), nnx.Rngs(0)

    def __call__(self, x):
        return x + self.scale * self.rngs.normal(x.shape)


def test_nnx_streams_follow_the_key_outside_training():
    def sample(net, batch):
        return net(batch["y"])

    model = topology.from_nnx(sample, Sampler(), INPUTS, predict=sample)
    forward, pool = (
        jax.jit(topology.compile(model).forward, static_argnames="outputs"),
        dict(parameters.create(model)),
    )
    first, again, other = (
        forward(pool, {"y": Y}, outputs="prediction", key=jax.random.key(seed))["prediction"]
        for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).all()


@pytest.mark.slow
def test_a_transform_does_not_round_the_master_of_a_half_precision_parameter():
    """Each step is too small to change a bfloat16, and nnx.remat assigns to all that it reads."""
    net = nnx.Linear(
        3, 1, param_dtype=jnp.bfloat16, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    call = nnx.remat(lambda net, batch: net(batch["x"])[:, 0])
    pool, _ = trained(topology.from_nnx(lambda net, b: call(net, b), net, INPUTS), optax.sgd(1e-3))
    assert pool["bias"][0] == pytest.approx(1 - 6e-3, abs=1e-4)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dropout(0.3, deterministic=not train)(jnp.tanh(linen.Dense(5)(x)))
        return linen.Dense(1)(linen.BatchNorm(not train, momentum=0.8)(x))[:, 0]


@pytest.mark.slow
def test_linen():
    net = LinenNet()
    variables = jax.jit(net.init, static_argnums=2)(jax.random.key(0), X, False)

    def mean_loss(params, state, batch, key):
        guess, state = net.apply(
            {"params": params, **state}, batch["x"], True, rngs={"dropout": key}, mutable=[*state]
        )
        return jnp.mean((guess - batch["y"]) ** 2), state

    def loss(net, batch, training):
        return (net(batch["x"], training) - batch["y"]) ** 2

    state = {"batch_stats": variables["batch_stats"]}
    params, state, costs = by_hand(mean_loss, variables["params"], decaying_matrices(), state)
    model = topology.from_linen(loss, net, variables, INPUTS, predict=lambda m, b: m(b["x"], False))
    pool, reported = trained(model, decaying_matrices())
    assert {"Dense_0.kernel", "batch_stats.BatchNorm_0.mean"} < set(pool)
    assert_trees_close((model.trained(pool), reported), ({"params": params, **state}, costs))
    guesses = jax.jit(net.apply, static_argnums=2)(model.trained(pool), X, False)
    check_test_mode(model, pool, np.array(guesses))
    assert list(parameters.create(topology.from_linen(loss, net, freeze(variables), INPUTS))) == [
        *pool
    ]


@pytest.mark.slow
def test_a_jitted_linen_module_draws_afresh_in_each_topology():
    """Its first trace is made while the streams are still unknown, and must not be reused."""
    dropout = linen.jit(linen.Dropout)(0.5, deterministic=False)
    net = linen.Sequential([linen.Dense(64), dropout])
    variables = net.init({"params": jax.random.key(0), "dropout": jax.random.key(1)}, X)
    for _ in range(2):
        model = topology.from_linen(lambda m, b: m(b["x"]).sum(1), net, variables, INPUTS)
        assert len(set(trained(model, optax.sgd(0), SAMPLES[:4], 3)[1])) == 3


def test_state_that_the_backward_pass_sets_is_refused():
    net = linen.Dense(2, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.eval_shape(net.init, jax.random.key(0), X)
    with pytest.raises(OarlockError, match="FP8"):
        topology.from_linen(nnx_loss, net, variables, {"x": data_type.array(3)})


class EquinoxNet(eqx.Module):
    layers: eqx.nn.Sequential
    order: jax.Array

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.order = jnp.array([2, 0, 1])
        self.layers = eqx.nn.Sequential(
            [
                eqx.nn.Linear(3, 5, key=first),
                eqx.nn.Lambda(jnp.tanh),
                eqx.nn.Dropout(0.3),
                eqx.nn.BatchNorm(5, "batch", momentum=0.8, mode="batch"),
                eqx.nn.Linear(5, "scalar", key=second),
            ]
        )

    def __call__(self, x, state, key):
        def one(x, key):
            return self.layers(x[self.order], state, key=key)

        keys = jax.random.split(key, len(x))
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, keys)


def test_equinox():
    net, state = eqx.nn.make_with_state(EquinoxNet)(jax.random.key(0))
    arrays, rest = eqx.partition(net, eqx.is_inexact_array)

    def loss(net, batch, key, state):
        guess, state = net(batch["x"], state, key)
        return (guess - batch["y"]) ** 2, state

    def predict(net, batch, key, state):
        return net(batch["x"], state, key)[0]

    def mean_loss(arrays, state, batch, key):
        costs, state = loss(eqx.combine(arrays, rest), batch, key, state)
        return costs.mean(), state

    expected = by_hand(mean_loss, arrays, decaying_matrices(), state)
    model = topology.from_equinox(loss, net, INPUTS, predict=predict, state=state)
    pool, reported = trained(model, decaying_matrices())
    net, state = model.trained(pool)
    assert_trees_close((eqx.filter(net, eqx.is_inexact_array), state, reported), expected)
    assert (net.layers[2].p, net.layers[2].inference) == (0.3, False)
    guesses, _ = eqx.filter_jit(eqx.nn.inference_mode(net))(X, state, jax.random.key(1))
    check_test_mode(model, pool, np.array(guesses))


def test_mistakes_are_refused(monkeypatch):
    net = new_nnx_net()
    with pytest.raises(OarlockError, match="the second argument is a function"):
        topology.from_nnx(net, nnx_loss, INPUTS)
    with pytest.raises(OarlockError, match="all that model.init returned"):
        topology.from_linen(nnx_loss, LinenNet(), {"Dense_0": {}}, INPUTS)
    net.hidden = nnx.Intermediate(1.0)
    with pytest.raises(OarlockError, match="nnx.pop"):
        topology.from_nnx(nnx_loss, net, INPUTS)
    monkeypatch.setitem(sys.modules, "equinox", None)
    with pytest.raises(ImportError, match="extra 'equinox'"):
        topology.from_equinox(nnx_loss, net, INPUTS)
