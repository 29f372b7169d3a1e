import numpy as np
import optax
import pytest

from oarlock import ArgumentError, DivergenceError
from oarlock.trainer import optimizer
from oarlock.trainer.handlers import RateSweep, find_learning_rate
from tests.trainer.models import (
    OwnPool,
    assert_identical,
    numpy_training,
    regression,
    regression_samples,
)

SAMPLES = regression_samples(4)


def descent(rate):
    def equation(value, gradient, *, step):
        value -= rate(step) * gradient

    return equation


@pytest.mark.parametrize("rule", [optimizer.Momentum(0.5), optax.sgd, descent])
def test_the_costs_are_those_of_a_numpy_loop_and_nothing_is_touched(rule):
    topology, pool = regression()
    before, own = dict(pool), OwnPool(pool)
    given = own if rule is descent else pool
    sweep = find_learning_rate(rule, SAMPLES, topology, given, low=1e-3, high=0.1, steps=12)
    rates = np.geomspace(1e-3, 0.1, 12)
    _, costs = numpy_training(descent(lambda step: [*rates, 0][step - 1]), before, SAMPLES * 13)
    np.testing.assert_allclose(sweep.rates, rates, rtol=1e-12)
    np.testing.assert_allclose(sweep.costs, costs[1:], rtol=2e-5)
    assert_identical(pool, before)
    assert_identical(own.arrays, before)
    assert getattr(rule, "learning_rate", 0.5) == 0.5


def test_it_ends_at_the_blow_up_and_suggests_a_stable_rate():
    sweep = find_learning_rate(optimizer.Momentum(0.5), SAMPLES, *regression(), high=1e4)
    x = np.array([[*sample["x"], 1] for sample in SAMPLES])
    unstable = 2 / np.linalg.eigvalsh(2 * x.T @ x / len(x)).max()
    assert unstable < sweep.rates[-1] < 10 * unstable
    assert unstable / 30 < sweep.suggestion < unstable
    (axes,) = sweep.plot().axes
    np.testing.assert_equal(axes.lines[0].get_data(), (sweep.rates, sweep.costs))


@pytest.mark.parametrize("costs", [[], [1.0], [1.0] * 20, list(range(1, 20))])
def test_a_cost_that_never_fell_suggests_nothing(costs):
    sweep = RateSweep(np.geomspace(1e-3, 1, len(costs)), np.array(costs, float))
    assert sweep.suggestion is None and len(sweep.plot().axes[0].lines) == 2


def test_bad_data_is_not_taken_for_a_high_rate():
    samples = [{**sample, "x": np.full(4, np.nan)} for sample in SAMPLES]
    with pytest.raises(DivergenceError, match="step 1"):
        find_learning_rate(optimizer.Momentum(0.5), samples, *regression())


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (optax.sgd(0.1), {}, "cannot set the rate"),
        (descent(float), {}, "cannot set the rate"),
        (optax.sgd, {"low": 1, "high": 0.1}, "high must be"),
        (optax.sgd, {"accumulate": 2}, "In place of accumulate"),
    ],
)
def test_mistakes_are_named(rule, options, message):
    with pytest.raises(ArgumentError, match=message):
        find_learning_rate(rule, SAMPLES, *regression(), **options)
