"""Batches that are not finite, left out by `skip_nonfinite` or by the rule."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock
from oarlock import parameters, topology
from oarlock.compat.paddle import optimizer as paddle
from oarlock.topology import data_type, evaluator, layer
from oarlock.trainer import EndIteration, EndPass, Objective, SGDTrainer, handlers, optimizer
from tests.trainer.models import (
    OwnPool,
    classifier,
    classifier_samples,
    regression,
    regression_samples,
)

SAMPLES = regression_samples(40)


def spoiled(samples, *places):
    """With a bad sample put in at each of these places of the result."""
    samples = list(samples)
    for at in places:
        samples.insert(at, {**samples[0], "x": np.full_like(samples[0]["x"], np.nan)})
    return samples


def run(rule, samples, made=None, batch_size=1, **options):
    (model, pool), events = made or regression(), []
    trainer = SGDTrainer(rule, **options)
    trainer.train(samples, model, pool, event_handler=events.append, batch_size=batch_size)
    (end,) = [each for each in events if isinstance(each, EndPass)]
    skipped = [each.batch_id for each in events if isinstance(each, EndIteration) and each.skipped]
    weights = trainer.averaged(model, pool) if "ema" in options else pool
    return {name: weights.get_parameter(name) for name in pool.get_names()}, skipped, end


def on_host():
    """It keeps its momentum itself, where one NaN would stay for good."""
    velocities = {}

    def equation(value, gradient):
        velocity = 0.5 * velocities.get(value.shape, 0) + np.array(gradient)
        velocities[value.shape] = velocity
        value -= 0.01 * velocity

    return equation


@pytest.mark.filterwarnings("ignore:.*on the host")
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (lambda: optimizer.Adam(optimizer.CosineDecay(0.05, 40)), {}),
        (lambda: optimizer.Adam(0.05), {"accumulate": 3, "ema": 0.9}),
        pytest.param(lambda: optax.adam(0.05), {"clip_norm": 1.0}, marks=pytest.mark.slow),
        pytest.param(on_host, {}, marks=pytest.mark.slow),
        pytest.param(on_host, {"accumulate": 2}, marks=pytest.mark.slow),
    ],
)
def test_training_goes_as_if_skipped_batches_were_not_in_the_data(either_step, rule, options):
    places = [0, 5, 6, 30, 44]
    found, skipped, end = run(rule(), spoiled(SAMPLES, *places), skip_nonfinite=2, **options)
    expected, _, clean_end = run(rule(), SAMPLES, **options)
    assert skipped == places
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5)
    assert (end.cost, end.num_samples, end.step) == (pytest.approx(clean_end.cost), 40, 45)


@pytest.mark.parametrize("own_pool", [False, True])
def test_one_more_in_a_row_diverges(own_pool):
    model, pool = regression()
    pool = OwnPool(pool) if own_pool else pool
    with pytest.raises(oarlock.DivergenceError, match=r"step 7\), after 2 skipped.*field 'x'"):
        run(optimizer.Adam(0.05), spoiled(SAMPLES, 1, 4, 5, 6), (model, pool), skip_nonfinite=2)
    expected = run(optimizer.Adam(0.05), SAMPLES[:3])[0]
    np.testing.assert_allclose(pool.get_parameter("_out.w0"), expected["_out.w0"], rtol=1e-5)


def test_an_infinite_gradient_is_skipped_even_if_the_rule_would_clip_it(either_step):
    def by_sign(value, gradient):
        value -= np.sign(gradient)

    inputs = {"x": data_type.array(())}
    model = topology.from_function(lambda w, b: jnp.sqrt(w + b["x"]), np.float32(5), inputs)
    made = model, parameters.create(model)
    weights, skipped, _ = run(by_sign, [1.0, -4.0, 1.0], made, skip_nonfinite=1)
    assert (list(weights.values()), skipped) == ([3], [1])


def test_a_skipped_batch_counts_for_no_objective():
    losses = {
        "first": lambda p, b: (p["a"] - 1) ** 2 + 0 * jnp.nan_to_num(b["x"]),
        "second": lambda p, b: (p["b"] - b["x"]) ** 2,
    }
    start = {"a": np.float32(0), "b": np.float32(0)}
    model = topology.from_function(losses, start, {"x": data_type.array(())})
    rules = [Objective(name, optimizer.Momentum(0.25)) for name in losses]
    found, skipped, _ = run(
        rules, [2.0, np.nan, 2.0], (model, parameters.create(model)), skip_nonfinite=1
    )
    assert (found, skipped) == ({"a": 0.75, "b": 1.5}, [1])


def test_a_pass_of_skipped_batches_alone_has_no_cost():
    _, skipped, end = run(optimizer.Adam(0.05), spoiled(SAMPLES, 0)[:1], skip_nonfinite=2)
    assert skipped == [0] and np.isnan(end.cost) and end.num_samples == 0


def test_apply_if_finite_keeps_batch_statistics_and_totals_clean(either_step):
    def fit(samples):
        rule = optax.apply_if_finite(optax.adam(0.05), 2)
        return run(rule, samples, classifier(normalize=True), batch_size=4)

    samples = classifier_samples(16)
    (found, skipped, end), (expected, _, clean) = fit(spoiled(samples, 4, 5, 6, 7)), fit(samples)
    assert skipped == [1] and (end.cost, end.metrics) == (clean.cost, clean.metrics)
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


def test_under_accumulation_apply_if_finite_drops_the_window_as_it_would_one_large_batch():
    rule, samples = optax.apply_if_finite(optax.adam(0.05), 2), spoiled(SAMPLES[:10], 4)
    found, skipped, _ = run(rule, samples, accumulate=3)
    expected = run(optax.adam(0.05), samples[:3] + samples[6:], batch_size=3)[0]
    assert skipped == [4, 5]
    np.testing.assert_allclose(found["_out.w0"], expected["_out.w0"], rtol=1e-5)


@pytest.mark.slow
def test_apply_if_finite_diverges_once_it_gives_up(either_step):
    with pytest.raises(oarlock.DivergenceError, match="step 5"):
        run(optax.apply_if_finite(optax.sgd(0.05), 2), spoiled(SAMPLES, 2, 3, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        optax.chain(optax.zero_nans(), optax.sgd(0.05)),
        optax.MultiSteps(optax.sgd(0.05), 2, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_optaxs_other_defences_cope_too(rule):
    found, skipped, _ = run(rule, spoiled(SAMPLES, 3))
    assert skipped == [3]
    np.testing.assert_allclose(found["_out.w0"], run(rule, SAMPLES)[0]["_out.w0"], rtol=1e-6)


@pytest.mark.slow
def test_handlers_can_read_all_of_a_skipped_batch(tmp_path):
    x, label = layer.data("x", data_type.array(5)), layer.data("label", data_type.integer_value(2))
    out = layer.fc(x, 2, act="softmax")
    metrics = evaluator.auc(out, label), evaluator.precision_recall(out, label)
    model = topology.parse_network(layer.classification_cost(out, label), *metrics)
    samples = [{**each, "label": each["label"] % 2} for each in classifier_samples(8)]

    def last_row(samples):
        logs = [handlers.JSONLinesLog(tmp_path / "log", every=1), handlers.History()]
        trainer = SGDTrainer(optimizer.Adam(0.05), skip_nonfinite=1)
        trainer.train(samples, model, parameters.create(model), 1, None, logs, 4, progress=True)
        rows = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
        (tmp_path / "log").unlink()
        return {k: it for k, it in rows[-1].items() if k not in ("step", "seconds", "time")}

    assert last_row(spoiled(samples, 4, 5, 6, 7)) == last_row(samples)


class Counting:
    calls = 0

    def __call__(self, value, gradient):
        self.calls += 1
        value -= 0.1 / self.calls * gradient

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def falling_with_the_samples():
    decay = {"learning_rate_decay_a": 1.0, "learning_rate_decay_b": 1.0}
    return paddle.Momentum(learning_rate=0.1, learning_rate_schedule="poly", **decay)


@pytest.mark.parametrize("rule", [Counting, falling_with_the_samples])
def test_a_skipped_batch_is_not_in_a_count_that_the_rule_keeps(rule):
    expected, *_ = run(rule(), SAMPLES[:6])
    found, skipped, _ = run(rule(), spoiled(SAMPLES[:6], 0, 3, 4), skip_nonfinite=2)
    assert skipped == [0, 3, 4]
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)
