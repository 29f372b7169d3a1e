"""The built-in rules and schedules, against Optax."""

import functools

import jax
import numpy as np
import optax
import pytest

from oarlock import ArgumentError
from oarlock.topology import attr
from oarlock.trainer import BeginIteration, SGDTrainer, optimizer
from tests.trainer.models import (
    assert_close,
    cost_and_gradients,
    counting_compiles,
    numpy_training,
    regression,
    regression_samples,
)


def decayed(rate, transformation):
    return optax.chain(optax.add_decayed_weights(rate), transformation)


def adagrad(rate, epsilon):
    # Optax keeps AdaGrad's epsilon inside the root, so at 0 both forms agree.
    return optax.adagrad(rate, initial_accumulator_value=0, eps=epsilon)


RULES = {
    "sgd": (optimizer.Momentum(0.1), optax.sgd(0.1)),
    "momentum": (
        optimizer.Momentum(0.05, 0.9, weight_decay=0.1),
        decayed(0.1, optax.sgd(0.05, 0.9)),
    ),
    "nesterov": (optimizer.Momentum(0.05, 0.9, nesterov=True), optax.sgd(0.05, 0.9, nesterov=True)),
    "adam": (optimizer.Adam(), optax.adam(1e-3)),
    "adam_set": (
        optimizer.Adam(0.05, 0.8, 0.9, 0.1, weight_decay=0.2),
        decayed(0.2, optax.adam(0.05, 0.8, 0.9, 0.1)),
    ),
    "adamw": (
        optimizer.AdamW(0.05, beta2=0.9, weight_decay=0.2),
        optax.adamw(0.05, b2=0.9, weight_decay=0.2),
    ),
    "adamax": (
        optimizer.Adamax(0.05, epsilon=0.1, weight_decay=0.1),
        decayed(0.1, optax.adamax(0.05, eps=0.1)),
    ),
    "adagrad": (optimizer.AdaGrad(0.1, weight_decay=0.1), decayed(0.1, adagrad(0.1, 0))),
    "adadelta": (
        optimizer.AdaDelta(epsilon=1e-3, weight_decay=0.1),
        optax.adadelta(1.0, 0.95, 1e-3, 0.1),
    ),
    "rmsprop": (
        optimizer.RMSProp(0.02, epsilon=0.1, weight_decay=0.1),
        decayed(0.1, optax.rmsprop(0.02, eps=0.1, eps_in_sqrt=False)),
    ),
    "scheduled": (
        optimizer.Momentum(optimizer.CosineDecay(0.1, 5), 0.5),
        optax.sgd(optax.cosine_decay_schedule(0.1, 5), 0.5),
    ),
}


def optax_training(transformation, weights, samples):
    state = transformation.init(weights)
    for start in range(0, len(samples), 4):
        _, gradients = cost_and_gradients(weights, samples[start : start + 4])
        changes, state = transformation.update(gradients, state, weights)
        weights = optax.apply_updates(weights, changes)
    return weights


def trained(equation, model=None, **options):
    topology, pool = model or regression()
    SGDTrainer(equation, **options).train(regression_samples(), topology, pool, batch_size=4)
    return pool


@pytest.mark.parametrize("name", RULES)
def test_rule_matches_optax_compiled_and_on_numpy_arrays(name):
    ours, theirs = RULES[name]
    start = dict(regression()[1])
    expected = optax_training(theirs, start, regression_samples())
    assert_close(trained(ours), expected)
    assert_close(numpy_training(ours, start, regression_samples())[0], expected)


def test_every_rule_is_compared():
    rules = {name for name in optimizer.__all__ if hasattr(getattr(optimizer, name), "_rule")}
    assert rules == {type(ours).__name__ for ours, _ in RULES.values()}


def test_a_rule_works_inside_a_users_equation_and_as_a_base_class():
    class Halved(optimizer.Momentum):
        def __call__(self, value, gradient, velocity, *, step):
            super().__call__(value, gradient / 2, velocity, step=step)

    expected = trained(optimizer.Momentum(0.05, 0.9))
    assert_close(trained(Halved(0.1, 0.9)), expected)
    assert_close(trained(functools.partial(optimizer.Momentum(0.05, 0.9))), expected)


@pytest.mark.usefixtures("either_step")
def test_momentum_that_a_handler_switches_on_and_off_keeps_its_velocity():
    momenta = [0, 0, 0.5, 0.5, 0, 0.9]

    def twin(value, gradient, velocity, *, step):
        if momenta[step - 1]:
            gradient = velocity[:] = momenta[step - 1] * velocity + gradient
        value -= 0.1 * gradient

    def handler(event):
        if isinstance(event, BeginIteration):
            rule.momentum = momenta[event.step - 1]

    rule, (topology, pool), samples = optimizer.Momentum(0.1), regression(), regression_samples()
    expected, _ = numpy_training(twin, pool, samples)
    SGDTrainer(rule).train(samples, topology, pool, event_handler=handler, batch_size=4)
    assert_close(pool, expected)


def test_a_subclass_that_computes_its_rate_is_asked_at_every_batch():
    rates, now = [0.1, 0.1, 0.02, 0.02, 0.02, 0.05], {"rate": 0.1}

    class Steered(optimizer.Momentum):
        learning_rate = property(lambda self: now["rate"], lambda self, value: None)

    def twin(value, gradient, *, step):
        value -= rates[step - 1] * gradient

    def handler(event):
        if isinstance(event, BeginIteration):
            now["rate"] = rates[event.step - 1]

    (topology, pool), samples = regression(), regression_samples()
    expected, _ = numpy_training(twin, pool, samples)
    SGDTrainer(Steered(0.1)).train(samples, topology, pool, event_handler=handler, batch_size=4)
    assert_close(pool, expected)


def test_bursts_train_alike_under_disable_jit():
    with jax.disable_jit():
        eager = trained(optimizer.Momentum(0.1, 0.9))
    assert_close(eager, trained(optimizer.Momentum(0.1, 0.9)))


def test_a_schedule_compiles_nothing_more():
    with counting_compiles() as compiles:
        trained(optimizer.Adam(optimizer.Warmup(optimizer.ExponentialDecay(0.1, 2, 0.5), 2)))
        assert compiles() == 1


def test_an_optax_transformation_is_an_update_equation():
    transformation = optax.chain(optax.clip(0.5), optax.adamw(optax.linear_schedule(0.1, 0, 8)))
    expected = optax_training(transformation, dict(regression()[1]), regression_samples())
    assert_close(trained(transformation), expected)


def test_rate_multipliers_scale_an_optax_update():
    halved = regression(attr.Param(learning_rate=0.5), attr.Param(learning_rate=0.5, initial_std=1))
    assert_close(trained(optax.adam(0.2), halved), trained(optax.adam(0.1)))


def test_clip_norm_scales_all_gradients_together():
    transformation = optax.chain(optax.clip_by_global_norm(4.0), optax.sgd(0.1))
    expected = optax_training(transformation, dict(regression()[1]), regression_samples())
    assert_close(trained(optimizer.Momentum(0.1), clip_norm=4.0), expected)


def test_clip_norm_holds_where_squares_overflow():
    topology, pool = regression()
    before = dict(pool)
    samples = [{"x": np.full(4, 1e12), "y": np.zeros(3)}]
    SGDTrainer(optimizer.Momentum(1.0), clip_norm=1.0).train(samples, topology, pool)
    moved = np.sqrt(sum(((pool[name] - before[name]) ** 2).sum() for name in pool))
    assert moved == pytest.approx(1, rel=1e-5)


def test_a_summed_gradient_is_the_mean_times_the_batch_size():
    assert_close(
        trained(optimizer.Momentum(0.025), reduction="sum"), trained(optimizer.Momentum(0.1))
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optimizer.StepDecay(0.1, 3, 0.5), optax.exponential_decay(0.1, 3, 0.5, staircase=True)),
        (optimizer.ExponentialDecay(0.1, 3, 0.5), optax.exponential_decay(0.1, 3, 0.5)),
        (optimizer.CosineDecay(0.1, 8, 0.01), optax.cosine_decay_schedule(0.1, 8, alpha=0.1)),
        (
            optimizer.PolynomialDecay(0.1, 8, 0.01, power=2),
            optax.polynomial_schedule(0.1, 0.01, 2, 8),
        ),
        (optimizer.PiecewiseConstant([2, 5], [4, 2, 1]), [4, 4, 2, 2, 2, *[1] * 7].__getitem__),
        (optimizer.Warmup(4, 4), [1, 2, 3, *[4] * 9].__getitem__),
        (
            optimizer.Warmup(optimizer.StepDecay(8, 4, 0.5), 2),
            [4, *[8] * 5, *[4] * 4, 2, 2].__getitem__,
        ),
    ],
)
def test_schedule(ours, theirs):
    np.testing.assert_allclose(
        [ours(n + 1) for n in range(12)], [theirs(n) for n in range(12)], 1e-5
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizer.Momentum(-0.1), "learning_rate must be a finite number, at least 0"),
        (lambda: optimizer.Momentum(float("nan")), "learning_rate must be"),
        (lambda: optimizer.Momentum("0.1"), "learning_rate must be"),
        (lambda: optimizer.Adam(beta2=1), "beta2 must be .* below 1"),
        (lambda: setattr(optimizer.Adam(), "lr", 0.1), "Adam has no setting 'lr'"),
        (lambda: optimizer.StepDecay(0.1, 0, 0.5), "every must be"),
        (lambda: optimizer.PiecewiseConstant([5, 2], [1, 2, 3]), "rising boundaries"),
        (lambda: trained(optimizer.Adam(lambda step: 2.5 - step)), "rate at step 3 must be"),
        (lambda: trained(optimizer.Adam(), clip_norm=0), "clip_norm must be"),
        (lambda: trained(optimizer.Adam(), reduction="avg"), "reduction cannot be 'avg'"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
