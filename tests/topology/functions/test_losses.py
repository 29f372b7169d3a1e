"""Several losses, the argument `step`, and weighted means."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type, from_function, layer, parse_network, weighted
from oarlock.trainer import SGDTrainer, optimizer
from tests.topology.functions.loops import INPUTS, SAMPLES, WHOLE, X, Y, normal, trained

W = normal(3)
MASKED = {**INPUTS, "mask": data_type.array(3)}
MASK = np.float32(np.random.default_rng(1).integers(0, 3, X.shape))
MASK[4:8] = 0
MASKED_SAMPLES = [{**sample, "mask": row} for sample, row in zip(SAMPLES, MASK, strict=True)]


def measured(model, samples=SAMPLES, **options):
    return SGDTrainer(optimizer.Adam()).test(samples, model, parameters.create(model), **options)


@pytest.mark.slow
def test_each_loss_of_a_dict_is_a_cost_of_that_name():
    def squares(w, batch, state):
        error = batch["x"] @ w - batch["y"]
        return (error**2, {"error": error, "high": error > 0}), state + 1

    def sizes(w, batch, state):
        guess = batch["x"] @ w
        return (abs(guess), {"error": guess, "squares": guess**2}), state * 10

    def predict(w, batch):
        return batch["x"] @ w

    losses = {"squares": squares, "sizes": sizes}
    model = from_function(losses, W, INPUTS, predict=predict, state=1.0)
    pool, guess = parameters.create(model), X @ W
    compiled = topology.compile(model)
    values = compiled.forward(dict(pool), WHOLE)
    assert list(values) == ["squares", "sizes", "prediction"]
    assert values["sizes"][:, 0] == pytest.approx(abs(guess), rel=1e-5)
    (_, state), _ = compiled.value_and_grad(dict(pool), WHOLE, with_state=True)
    assert state["state"] == 20

    expected = {
        "squares.error": np.mean(guess - Y),
        "high": np.mean(guess > Y),
        "sizes.error": np.mean(guess),
        "sizes.squares": np.mean(guess**2),
    }
    found = measured(model).metrics
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert infer(model, pool, list(X)) == pytest.approx(guess, rel=1e-5)
    assert np.array_equal(model.trained(pool)[0], W)


def test_a_loss_gets_the_step():
    def loss(w, batch, step):
        assert step.dtype == jnp.int32
        return step + 0 * (batch["x"] @ w)

    model = from_function(loss, W, INPUTS)
    assert trained(model, optimizer.Momentum(0.1))[1] == [1, 2, 3, 4, 5, 6]
    assert topology.compile(model).value_and_grad({"params": W}, WHOLE, step=7)[0] == 7

    scaled = layer.custom(lambda x, step: x * step, layer.data("x", INPUTS["x"]), name="scaled")
    found = topology.compile(parse_network(scaled)).forward({}, WHOLE, step=2)
    assert np.array_equal(found["scaled"], 2 * X)


def test_a_step_size_is_not_taken_for_the_step():
    model = from_function(lambda w, batch, step=0.25: step + 0 * (batch["x"] @ w), W, INPUTS)
    assert topology.compile(model).value_and_grad({"params": W}, WHOLE, step=7)[0] == 0.25


def masked_squares(w, batch):
    squares, mask = (batch["x"] * w - batch["y"][:, None]) ** 2, batch["mask"]
    metrics = {
        "flat": weighted(jnp.where(mask > 0, squares, jnp.nan).ravel(), mask.ravel()),
        "by_column": weighted(batch["x"] > 0, jnp.arange(3)),
        "of_batch": batch["y"].mean(),
    }
    return weighted(squares, mask), metrics


MODEL = from_function(masked_squares, W, MASKED)
ERRORS = np.float64(X) * W - Y[:, None]


@pytest.mark.parametrize("batch_size", [4, 11])
def test_weighted_means_do_not_depend_on_the_batches(batch_size):
    result = measured(MODEL, MASKED_SAMPLES, batch_size=batch_size)
    assert result.cost == pytest.approx(np.average(ERRORS**2, weights=MASK), rel=1e-6)
    expected = {
        "flat": result.cost,
        "by_column": np.average(X > 0, axis=1, weights=[0, 1, 2]).mean(),
        "of_batch": Y.mean(),
    }
    assert result.metrics == pytest.approx(expected, rel=1e-6)


def test_accumulated_batches_give_the_gradient_of_the_weighted_mean():
    pool, costs = trained(MODEL, optax.sgd(0.1), MASKED_SAMPLES, passes=1, accumulate=3)
    gradient = (2 * ERRORS * X * MASK).sum(axis=0) / MASK.sum()
    assert pool["params"] == pytest.approx(W - 0.1 * gradient, rel=1e-5)
    assert costs[1] == 0


def test_weights_have_no_gradient_and_none_at_all_give_zero():
    model = from_function(lambda w, b: weighted(b["x"] * w, b["mask"] * w**2), W, MASKED)
    value_and_grad = jax.jit(topology.compile(model).value_and_grad)
    _, found = value_and_grad({"params": W}, {**WHOLE, "mask": MASK})
    weights = MASK * W**2
    assert found["params"] == pytest.approx((X * weights).sum(axis=0) / weights.sum(), rel=1e-5)
    cost, found = value_and_grad({"params": W}, {**WHOLE, "mask": 0 * MASK})
    assert cost == 0 and not found["params"].any()
    assert np.isnan(measured(MODEL, MASKED_SAMPLES[4:8], batch_size=4).metrics["flat"])


def test_a_weighted_custom_cost_leaves_out_the_padding_of_sequences():
    def cost(x):
        return weighted(x[:, 0], x[:, 1]), {"swapped": weighted(x[:, 1], x[:, 0])}

    steps = layer.data("x", data_type.dense_vector_sequence(2))
    rows = abs(normal(7, 2))
    samples = [{"x": rows[:2]}, {"x": rows[2:]}]
    result = measured(parse_network(layer.custom(cost, steps, cost=True)), samples)
    assert result.cost == pytest.approx(np.average(rows[:, 0], weights=rows[:, 1]), rel=1e-6)
    swapped = np.average(rows[:, 1], weights=rows[:, 0])
    assert result.metrics["swapped"] == pytest.approx(swapped, rel=1e-6)
    with pytest.raises(OarlockError, match="first axis must be the rows"):
        layer.custom(lambda x: weighted(x.ravel(), 1), steps, cost=True)


def line(w, batch):
    return batch["x"] @ w


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({}, "or a dict of them by name"),
        ({"x": line}, "'x' has the name of an input"),
        ({"fit": 3}, "or a dict of them by name"),
        (lambda w, b, step=2: line(w, b), "step=2, which may be a setting"),
        (lambda w, b: weighted(b["x"], b["y"]), "do not broadcast"),
        (lambda w, b: weighted(b["y"], b["y"][:, None]), "every value with every weight"),
        (lambda w, b: weighted(b["y"], None), "real numbers as its weights"),
        (
            lambda w, b, training: weighted(b["y"], 1) if training else b["y"],
            "its cost with topology.weighted always or never",
        ),
    ],
)
def test_mistakes_are_refused(loss, message):
    with pytest.raises(OarlockError, match=message):
        measured(from_function(loss, W, INPUTS))
