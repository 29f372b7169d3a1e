"""The formula in the docstring of each built-in rule and schedule is what its code computes."""

import inspect
import textwrap
from dataclasses import fields

import numpy as np
import pytest

from oarlock.trainer import optimizer

MATHS = {"sqrt": np.sqrt, "maximum": np.maximum, "cos": np.cos, "pi": np.pi}
# No setting is at its default, and epsilon is large enough for its place to matter.
MOMENTS = {"beta1": 0.7, "beta2": 0.8, "epsilon": 0.3, "weight_decay": 0.2}
RULES = [
    optimizer.Momentum(0.1, weight_decay=0.2),
    optimizer.Momentum(0.1, 0.7, weight_decay=0.2),
    optimizer.Momentum(0.1, 0.7, nesterov=True, weight_decay=0.2),
    optimizer.Adam(0.1, **MOMENTS),
    optimizer.AdamW(0.1, **MOMENTS),
    optimizer.Adamax(0.1, **MOMENTS),
    optimizer.AdaGrad(0.1, 0.3, weight_decay=0.2),
    optimizer.RMSProp(0.1, 0.7, 0.3, weight_decay=0.2),
    optimizer.AdaDelta(0.1, 0.7, 0.3, weight_decay=0.2),
]
SCHEDULES = [
    optimizer.StepDecay(0.1, 3, 0.7),
    optimizer.ExponentialDecay(0.1, 3, 0.7),
    optimizer.CosineDecay(0.1, 7, 0.02),
    optimizer.PolynomialDecay(0.1, 7, 0.02, 1.5),
    optimizer.PiecewiseConstant([2, 6], [0.3, 0.2, 0.1]),
    optimizer.Warmup(0.1, 4),
    optimizer.Warmup(optimizer.CosineDecay(0.1, 5), 4),
]


def formula_of(value):
    """The indented paragraph."""
    paragraphs = inspect.getdoc(value).split("\n\n")
    return textwrap.dedent(next(each for each in paragraphs if each.startswith("    ")))


def names_of(value):
    return {**MATHS, **{each.name: getattr(value, each.name) for each in fields(value)}}


def test_none_is_left_out():
    assert {type(each).__name__ for each in RULES + SCHEDULES} == set(optimizer.__all__)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_a_rule_follows_its_formula(rule):
    first, *gradients = np.random.default_rng(0).normal(size=(12, 5))
    value, names = first.copy(), {**names_of(rule), **dict.fromkeys("msuv", 0), "w": first}
    state = np.zeros((len(inspect.signature(rule).parameters) - 3, 5))
    for step, gradient in enumerate(gradients, 1):
        names.update(t=step, g=gradient, lr=rule.learning_rate)
        exec(formula_of(rule), names)
        rule(value, gradient.copy(), *state, step=step)
        np.testing.assert_allclose(value, names["w"], rtol=1e-12)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
def test_a_schedule_follows_its_formula(schedule):
    for step in range(1, 13):
        names = {**names_of(schedule), "t": step}
        exec(formula_of(schedule), names)
        assert schedule(step) == pytest.approx(names["lr"], rel=1e-12, abs=1e-15)
