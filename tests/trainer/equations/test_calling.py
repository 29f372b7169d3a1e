"""Side effects, changing rates, compile counts and mistakes."""

import functools
import io
import sys
import types
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import ArgumentError
from oarlock.topology import attr
from oarlock.trainer import CustomizeUpdateEquation, EndIteration, SGDTrainer, optimizer
from oarlock.trainer.rules.equations.purity import outside_values
from tests.trainer.models import (
    B,
    W,
    assert_close,
    assert_identical,
    cost_and_gradients,
    counting_compiles,
    numpy_training,
    regression,
    regression_samples,
)

RATE = 0.1
RATES = [0.1, 0.05, 0, np.float64(0.02), np.float32(0.07), 1e-3, 0.1]


def in_a_global():
    def rule(value, gradient):
        value -= RATE * gradient

    return rule, lambda rate: globals().update(RATE=rate)


def in_a_global_with_jax():
    return lambda v, g: v - jnp.multiply(g, float(RATE)), lambda rate: globals().update(RATE=rate)


def in_a_closure():
    current = None

    def change(rate):
        nonlocal current
        current = rate

    return lambda value, gradient: value - current * gradient, change


def in_a_dict():
    settings = {}
    return lambda v, g: v - settings["rate"] * g, lambda rate: settings.update(rate=rate)


def in_a_default_argument():
    box = [None]
    return lambda v, g, box=box: v - box[0] * g, lambda rate: box.__setitem__(0, rate)


def in_an_array():
    box = np.zeros(1, np.float32)
    return lambda v, g: v - box * g, box.fill


def in_nested_attributes():
    class Rule:
        options = types.SimpleNamespace()

        def __call__(self, value, gradient):
            value -= self.options.rate * gradient

    return Rule(), lambda rate: setattr(Rule.options, "rate", rate)


def in_a_property():
    class Rule:
        rate = property(lambda self: self.hidden[0])

        def apply(self, value, gradient):
            value -= self.rate * gradient

    rule = Rule()
    return rule.apply, lambda rate: setattr(rule, "hidden", [rate])


def in_a_helper():
    box = {}

    def rate():
        return box["rate"]

    return lambda v, g: v - rate() * g, lambda new: box.update(rate=new)


def in_a_partial():
    rule = functools.partial(lambda v, g, *, rate: v - rate * g, rate=0)
    return rule, lambda rate: rule.keywords.update(rate=rate)


def in_a_built_in():
    rule = optimizer.Momentum(0.3)
    return rule, lambda rate: setattr(rule, "learning_rate", rate)


@pytest.mark.parametrize(
    "place",
    [value for name, value in list(globals().items()) if name.startswith("in_")],
    ids=lambda place: place.__name__,
)
def test_a_rate_that_a_handler_changes_counts_from_the_next_batch_with_no_compile(place):
    topology, pool = regression()
    samples, expected = regression_samples(), dict(pool)
    for at, rate in enumerate(RATES[:-1]):
        _, gradients = cost_and_gradients(expected, samples[4 * at : 4 * at + 4])
        expected = {name: value - rate * gradients[name] for name, value in expected.items()}
    rule, change = place()
    change(RATES[0])
    counts = []

    def handler(event):
        if isinstance(event, EndIteration):
            change(RATES[event.step])
            counts.append(compiles())

    with counting_compiles() as compiles:
        SGDTrainer(rule).train(samples, topology, pool, event_handler=handler, batch_size=4)
    assert_close(pool, expected)
    assert counts[0] >= 1
    assert counts == counts[:1] * 6


@pytest.mark.parametrize(
    "place", [in_a_global, in_a_closure, in_a_dict, in_nested_attributes, in_a_partial]
)
def test_plain_equations_are_known_to_be_pure(place):
    rule, change = place()
    change(0.25)
    before = outside_values(rule)
    assert before is not None
    assert outside_values(rule) == before
    change(0.5)
    assert outside_values(rule) != before


def test_equations_with_side_effects_are_not_taken_for_pure():
    counts, box, numbers = {"n": 0}, types.SimpleNamespace(n=0), iter(range(9))

    def by_item(v, g):
        counts["n"] += 1

    def by_attribute(v, g):
        box.n += 1

    def by_alias(v, g):
        alias = counts
        alias["n"] = 1

    def by_import(v, g):
        import random

        v -= random.random()

    def by_iterating(v, g):
        for number in numbers:
            return v * number
        return None

    class BySelf:
        def __call__(self, v, g):
            other = self
            other.log.append(1)

    impure = [by_item, by_attribute, by_alias, by_import, by_iterating, BySelf()]
    impure += [
        lambda v, g: print(1),
        lambda v, g: v - np.random.rand(),
        lambda v, g: counts.pop("n"),
    ]
    impure += [
        lambda v, g: (box if v.ndim else np).sqrt(v),
        functools.partial(lambda v, g, c: 0, c=[]),
    ]
    assert [outside_values(each) for each in impure] == [None] * len(impure)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("host_from", [None, 1, 3])
def test_the_equation_is_called_once_per_parameter_and_batch(host_from):
    calls = []

    def rule(value, gradient, *, name, step):
        calls.append((step, name))
        if host_from and step >= host_from and gradient.sum() > 1e9:
            return
        value -= 0.1 * gradient

    SGDTrainer(rule).train(regression_samples(10), *regression(), num_passes=2, batch_size=4)
    assert calls == [(step, name) for step in range(1, 7) for name in (W, B)]


def test_values_that_an_equation_logs_are_the_real_ones():
    def logging_into(norms):
        def rule(value, gradient):
            norms.append(np.linalg.norm(gradient))
            value -= 0.1 * gradient

        return rule

    topology, pool = regression()
    actual, expected = [], []
    numpy_training(logging_into(expected), dict(pool), regression_samples())
    with pytest.warns(UserWarning, match="keeps an array"):
        SGDTrainer(logging_into(actual)).train(regression_samples(), topology, pool, batch_size=4)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert f"{actual[0]:.3f}" == f"{expected[0]:.3f}"


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("on_host", [False, True])
def test_subtracting_a_jax_array_in_place_is_not_lost(on_host):
    def rule(value, gradient):
        if on_host and not np.isfinite(gradient).all():
            return
        flat = value.reshape(-1)
        flat -= 0.1 * jnp.tanh(gradient).reshape(-1)

    topology, pool = regression()
    expected, _ = numpy_training(
        lambda v, g: v - 0.1 * np.tanh(g), dict(pool), regression_samples()
    )
    SGDTrainer(rule).train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)


def test_an_equation_whose_course_never_settles_moves_to_the_host(monkeypatch):
    def rule(value, gradient, *, step):
        value.reshape(-1)[: step + 1] -= 0.1 * gradient.reshape(-1)[: step + 1]

    monkeypatch.setattr("oarlock.trainer.rules.equations.update.MOST_PROGRAMS", 2)
    topology, pool = regression()
    expected, _ = numpy_training(rule, dict(pool), regression_samples())
    with pytest.warns(UserWarning, match="different courses"):
        SGDTrainer(rule).train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)


@pytest.mark.parametrize("bound", [{"step": 0.05}, {"scale": 0.1}])
def test_a_partial_does_not_turn_a_step_size_into_the_step_number(bound):
    def rule(value, gradient, scale=1.0, step=0.5):
        value -= scale * step * gradient

    topology, pool = regression()
    expected, _ = numpy_training(lambda v, g: v - 0.05 * g, dict(pool), regression_samples())
    trainer = SGDTrainer(functools.partial(rule, **bound))
    trainer.train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)


def test_built_in_rules_work_while_numpy_raises_its_errors():
    with np.errstate(invalid="raise"):
        SGDTrainer(optimizer.Adam()).train(regression_samples(), *regression())


def test_random_numbers_into_a_stand_in_are_refused_and_not_written_elsewhere():
    def rule(value, gradient, noise):
        hidden = getattr(np.random.default_rng(0), "standard_" + "normal")
        hidden(dtype=np.float32, out=noise)

    with pytest.raises(ValueError, match="output array"):
        SGDTrainer(rule).train(regression_samples(), *regression())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python classes have no buffers before 3.12")
def test_an_array_can_be_written_to_a_file():
    topology, pool = regression()
    file, before = io.BytesIO(), pool[W].tobytes() + pool[B].tobytes()

    def rule(value, gradient):
        file.write(value)
        value -= gradient

    with pytest.warns(UserWarning, match="real array"):
        SGDTrainer(rule).train(regression_samples(), topology, pool)
    assert file.getvalue() == before


def test_a_whole_number_in_jax_arithmetic_takes_no_new_course(monkeypatch):
    def rule(value, gradient, *, step):
        return value - 0.1 * jnp.divide(gradient, step)

    monkeypatch.setattr("oarlock.trainer.rules.equations.update.MOST_PROGRAMS", 1)
    topology, pool = regression()
    expected, _ = numpy_training(rule, dict(pool), regression_samples())
    with warnings.catch_warnings(action="error"):
        SGDTrainer(rule).train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)


def only_rebinds(value, gradient):
    value = value - 0.1 * gradient


def edits_the_gradient_and_rebinds(value, gradient):
    gradient *= 0.1
    value = value - gradient


def edits_state_and_rebinds(value, gradient, velocity):
    velocity[:] = 0.9 * velocity - gradient
    value = value + velocity


def rebinds_on_the_host(value, gradient):
    if gradient.any():
        value = value - gradient


@pytest.mark.parametrize(
    "rule",
    [only_rebinds, edits_the_gradient_and_rebinds, edits_state_and_rebinds, rebinds_on_the_host],
)
def test_an_equation_that_changes_nothing_is_an_error(rule):
    with pytest.raises(ArgumentError, match=f"{rule.__name__} neither wrote.*`value -= ...`"):
        SGDTrainer(rule).train(regression_samples(), *regression())


def rebinds_state(value, gradient, velocity, rate=0.1):
    velocity = 0.9 * velocity + gradient
    value -= rate * velocity


def returns_no_state(value, gradient, square, velocity):
    square += gradient**2
    velocity = 0.9 * velocity + gradient
    return value - velocity / np.sqrt(square + 1)


@pytest.mark.parametrize(
    "rule", [rebinds_state, returns_no_state, functools.partial(rebinds_state, rate=1)]
)
def test_state_that_is_only_rebound_is_refused(rule):
    with pytest.raises(ArgumentError, match=r"state velocity at zero.*`velocity\[:\] = ...`"):
        SGDTrainer(rule)


def writes_then_rebinds(value, gradient, mean):
    mean += gradient
    mean = mean / 10
    value -= mean


def rebinds_to_a_view(value, gradient, mean):
    mean = mean.reshape(-1)
    mean += gradient.ravel()
    value -= mean.reshape(value.shape) / 10


def returns_its_state(value, gradient, mean):
    mean = mean + gradient
    both = value - mean / 10, mean
    return both  # noqa: RET504


@pytest.mark.parametrize("rule", [writes_then_rebinds, rebinds_to_a_view, returns_its_state])
def test_state_that_is_kept_may_be_rebound(rule):
    assert CustomizeUpdateEquation(rule).local_params_count == 1


def test_an_equation_may_skip_some_parameters():
    topology, pool = regression()
    before = dict(pool)
    rule = lambda value, gradient, *, name: None if name == W else value + 1  # noqa: E731
    SGDTrainer(rule).train(regression_samples(), topology, pool)
    assert_identical(pool, {W: before[W], B: before[B] + 1})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda v, g: v.T, r"shape \(3, 4\) for parameter '_out.w0', whose shape is \(4, 3\)"),
        (lambda v, g: 0.5, "returned 0.5 for parameter"),
        (lambda v, g, m, s: (v, m), r"returned 2 values. Return the new \(v, m, s\)"),
    ],
)
def test_a_wrong_result_is_refused(rule, message):
    with pytest.raises(ArgumentError, match=message):
        SGDTrainer(rule).train(regression_samples(), *regression())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda value: None, "names 1 positional"),
        (lambda *arrays: None, "names 0 positional"),
        (lambda v, g, *, rate: None, "needs 'rate'"),
        (lambda v, g, step: None, "takes `step` by position"),
        (optax.adam, r"Call it, as in optax.adam\("),
        (optimizer.Adam, "is the class Adam"),
        ("adam", "must be a Python function"),
    ],
)
def test_an_unusable_equation_is_refused_at_once(rule, message):
    with pytest.raises(ArgumentError, match=message):
        SGDTrainer(rule)


@pytest.mark.parametrize(
    ("mistake", "error"), [(lambda v: 1 / 0, ZeroDivisionError), (lambda v: v[:, 7], IndexError)]
)
def test_an_error_in_the_equation_passes_through_and_leaves_that_batch_undone(mistake, error):
    def rule(value, gradient, *, step, name):
        value -= 0.1 * gradient
        if step == 3 and name == B:
            mistake(value)

    topology, pool = regression()
    samples = regression_samples()
    expected, _ = numpy_training(rule, dict(pool), samples[:8])
    with pytest.raises(error):
        SGDTrainer(rule).train(samples, topology, pool, batch_size=4)
    assert_close(pool, expected)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("takes_config", [False, True])
def test_decay_and_rate_multiplier_are_applied_exactly_once(takes_config, on_host):
    def plain(value, gradient):
        value -= 0.1 * gradient * (bool(value.any()) if on_host else 1)

    def with_config(value, gradient, *, config):
        decayed = gradient + config.decay_rate * value + config.decay_rate_l1 * np.sign(value)
        plain(value, config.learning_rate * decayed)

    def reference(value, gradient, *, name):
        if name == W:
            value -= 0.5 * 0.1 * (np.clip(gradient, -1, 1) + 0.3 * value + 0.2 * np.sign(value))

    weight = attr.Param(learning_rate=0.5, l2_rate=0.3, l1_rate=0.2, gradient_clipping_threshold=1)
    topology, pool = regression(weight, attr.Param(is_static=True, initial_std=1))
    expected, _ = numpy_training(reference, dict(pool), regression_samples())
    trainer = SGDTrainer(CustomizeUpdateEquation(with_config if takes_config else plain))
    trainer.train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)
