"""Functions among built layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.topology.functions.loops import SAMPLES, X, assert_trees_close, by_hand, normal, trained

GATE = {"w": normal(3, 4), "gain": 2.0}


def gate(params, hidden, x, *, training, state):
    mean = hidden.mean(axis=0) if training else state
    opened = params["gain"] * jax.nn.sigmoid(x @ params["w"])
    return (hidden - mean) * opened, 0.5 * (state + mean)


def dense(size=3, nesting=0):
    return layer.data("x", data_type.dense_vector(size, nesting))


def test_a_layer_and_a_cost_train_with_the_built_ones():
    def distance(guess, y):
        return jnp.abs(guess[:, 0] - y), {"high": guess[:, 0] > y}

    x, y = dense(), layer.data("y", data_type.array(()))
    options = {"state": np.zeros(4), "act": "tanh", "param_attr": {"w": attr.Param(l2_rate=0.5)}}
    hidden = layer.fc(x, 4, name="in", bias_attr=False)
    gated = layer.custom(gate, [hidden, x], GATE, name="gate", **options)
    out = layer.fc(gated, 1, name="out", bias_attr=False)
    model = parse_network(layer.custom(distance, [out, y], cost=True))

    def network(params, state, x, training):
        hidden, state = gate(params, x @ params["in"], x, training=training, state=state)
        return jnp.tanh(hidden) @ params["out"], state

    def mean_loss(params, state, batch, key):
        guess, state = network(params, state, batch["x"], True)
        return jnp.abs(guess[:, 0] - batch["y"]).mean() + 0.25 * (params["w"] ** 2).sum(), state

    start = parameters.create(model)
    given = {**GATE, "in": start["_in.w0"], "out": start["_out.w0"]}
    params, state, _ = by_hand(mean_loss, given, optax.sgd(0.1), np.zeros(4, "f"))
    pool, _ = trained(model, optimizer.Momentum(0.1))
    assert list(pool) == ["_in.w0", "_gate.gain", "_gate.w", "_gate.state", "_out.w0"]
    assert_trees_close(model.trained(pool, "gate"), ({k: params[k] for k in GATE}, state))
    guesses = np.array(jax.jit(network, static_argnums=3)(params, state, X, False)[0])
    assert_trees_close(infer(model, pool, list(X)), guesses)
    high = np.mean([guess[0] > each["y"] for guess, each in zip(guesses, SAMPLES, strict=True)])
    result = SGDTrainer(optimizer.Adam()).test(SAMPLES, model, pool)
    assert result.metrics["high"] == pytest.approx(high)
    with pytest.raises(OarlockError, match="Choose one with layer="):
        model.trained(pool)


def test_equal_configs_run_their_own_functions():
    models = [parse_network(layer.custom(each, dense())) for each in (jnp.sin, jnp.cos)]
    assert models[0].config == models[1].config
    results = [infer(each, parameters.create(each), list(X)) for each in models]
    assert_trees_close(results, [np.sin(X), np.cos(X)])


def test_sequences_come_as_rows_with_their_validity():
    def centred(rows, valid):
        return rows - jnp.where(valid[:, None], rows, 0).sum(axis=0) / valid.sum()

    model = parse_network(layer.custom(centred, dense(nesting=1)))
    found = infer(model, parameters.create(model), [X[:4], X[4:]])
    assert_trees_close(found, np.split(X - X.mean(axis=0), [4]))


def test_a_function_runs_inside_a_recurrent_group():
    def step(x):
        before = layer.memory("h", 3)
        return layer.custom(
            lambda w, x, h: jnp.tanh(x + h @ w), [x, before], normal(3, 3), name="h"
        )

    model = parse_network(layer.last_seq(layer.recurrent_group(step, dense(nesting=1))))
    expected = np.zeros(3)
    for row in X:
        expected = np.tanh(row + expected @ normal(3, 3))
    assert_trees_close(infer(model, parameters.create(model), [X])[0], expected)


def test_layers_draw_their_own_numbers_and_may_share_a_parameter():
    def noisy(scale, x, key):
        return scale * jax.random.uniform(key, x.shape)

    x, shared = dense(), attr.Param("scale")
    model = parse_network([layer.custom(noisy, x, 2.0, name=n, param_attr=shared) for n in "ab"])
    params = dict(parameters.create(model))
    assert list(params) == ["scale"]

    @jax.jit
    def run(key):
        return topology.compile(model).forward(params, {"x": X}, training=True, key=key)

    first, again, other = (run(jax.random.key(seed)) for seed in (0, 0, 1))
    assert np.array_equal(first["a"], again["a"]) and 1 < np.max(first["a"]) < 2
    assert not np.array_equal(first["a"], first["b"])
    assert not np.array_equal(first["a"], other["a"])


def test_bfloat16_reaches_convolutions_and_their_gradients():
    def convolved(kernel, image):
        return jax.lax.conv(image, kernel, (1, 1), "VALID").reshape(len(image))

    image, kernel = normal(1, 1, 2, 2), np.full((1, 1, 2, 2), 1 / 3, "f")
    cost = layer.custom(convolved, layer.data("x", data_type.array((1, 2, 2))), kernel, cost=True)
    model = parse_network(cost)
    pool, _ = trained(model, optimizer.Momentum(1.0), list(image), 1, precision="bfloat16")
    assert_trees_close(model.trained(pool), kernel - image.astype(jnp.bfloat16).astype("f"))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.sum(), {}, "one row for each sample"),
        (lambda x: (x, x), {}, "one row for each sample"),
        (lambda x: x * 1j, {}, "complex numbers"),
        (lambda x: x, {"cost": True}, "one real number for each sample"),
        (lambda x: x, {"cost": True, "act": "relu"}, "takes no act"),
        (lambda w, x: x, {}, r"must take \(input0\)"),
        (lambda x, state: (x, state), {"state": 0.0}, "argument named valid"),
        (lambda w, x: x, {"params": GATE, "param_attr": attr.Param("w")}, "by path"),
        (lambda w, x: x, {"params": GATE, "param_attr": {"v": attr.Param()}}, "no parameter 'v'"),
        (lambda w, x: x, {"params": 1.0, "param_attr": attr.Param(initializer=0)}, "starts from"),
    ],
)
def test_mistakes_are_refused(function, options, message):
    with pytest.raises(OarlockError, match=message):
        layer.custom(function, dense(nesting=1), **options)
