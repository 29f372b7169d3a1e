"""An equation that takes `step` gets exactly the plans that recording it at every batch gives."""

import math
from functools import partial
from math import cos

import numpy as np
import pytest

from oarlock.proto import ParameterConfig
from oarlock.trainer import CustomizeUpdateEquation, EndIteration, SGDTrainer
from oarlock.trainer.rules.equations import update
from tests.trainer.models import assert_identical, regression, regression_samples

RATE = 0.1
BASE = np.float64(0.9)
SMALL = 7


def adam(value, gradient, mean, square, *, step):
    mean[:] = 0.9 * mean + 0.1 * gradient
    square[:] = 0.999 * square + 0.001 * gradient**2
    value -= RATE * math.sqrt(1 - 0.999**step) / (1 - 0.9**step) * mean / (np.sqrt(square) + 1e-8)


def every_third(value, gradient, *, step, name):
    if step % 3 == 0 and name == "a":
        value -= gradient / step
    value *= 0.99


def masked(value, gradient, *, step):
    value[gradient > step] -= gradient[gradient > step]


class Scheduled:
    def __init__(self):
        self.peak = np.float32(0.1)

    def __call__(self, value, gradient, *, step):
        value -= self.peak * min(step / 10, 1.0) * (1 + cos(math.pi * step / 80)) * gradient


FOLLOWED = {
    "adam": adam,
    "a branch": every_third,
    "an object": Scheduled(),
    "a partial": partial(lambda v, g, *, step, rate: v - rate / float(step) * g, rate=0.5),
    "ufuncs": lambda v, g, *, step: v - np.multiply(np.sqrt(step), np.clip(g, -step, step)),
    "whole numbers": lambda v, g, *, step: v - 0.5 ** int(step / 7) * round(step / 3) * g * v.size,
    "a truth": lambda v, g, *, step: v - g * (step > 20) * (step in (3, 30)),
    "a change of type": lambda v, g, *, step: v - g * 2 ** (20 - step),
}
NOT_FOLLOWED = {
    "a mask": masked,
    "an exponent": lambda v, g, *, step: v - abs(g) ** (step / 10),
    "an index": lambda v, g, *, step: v - g * (0.1, 0.2, 0.3)[step % 3],
    "a set": lambda v, g, *, step: v - g * (step in {9, 12}),
    "identity": lambda v, g, *, step: v - g * (step is SMALL),
    "text": lambda v, g, *, step: v - g * len("%s" % step),  # noqa: UP031
    "an attribute": lambda v, g, *, step: v - g * step.bit_length(),
    "a conversion": lambda v, g, *, step: v - g * np.float32(step),
    "a power of NumPy's": lambda v, g, *, step: v - g * BASE**step,
    "an array function": lambda v, g, *, step: v - g * np.clip(step, 0, 9),
}


def update_of(rule):
    configs = [ParameterConfig(name=name, size=1) for name in "ab"]
    equation = CustomizeUpdateEquation(rule)
    made = update.EquationRule(configs, equation, update.Experience())
    made.init({"a": np.zeros((2, 3), "f"), "b": np.zeros(4, "f")})
    return made


@pytest.mark.parametrize("name", [*FOLLOWED, *NOT_FOLLOWED])
def test_plans_and_predictions_are_those_of_a_recording(name):
    rule = (FOLLOWED | NOT_FOLLOWED)[name]
    kept = update_of(rule)
    latest = kept.plan(1, None)
    for step in range(2, 41):
        fresh, guess = update_of(rule).plan(step, None), kept.predict(step)
        assert guess is latest or guess == fresh
        latest = kept.plan(step, None)
        assert latest == fresh
    assert kept._known.recordings <= 6 if name in FOLLOWED else kept._known.recordings == 40


def test_a_step_at_which_a_call_would_raise_still_does():
    kept = update_of(lambda v, g, *, step: v - g / (1 / (9 - step)))
    plans = [kept.plan(step, None) for step in range(1, 9)]
    assert kept.predict(9) is plans[-1]
    with pytest.raises(ZeroDivisionError):
        kept.plan(9, None)


def test_training_is_bit_identical_and_follows_a_changed_rate(monkeypatch):
    def handler(event):
        if isinstance(event, EndIteration) and event.step == 37:
            monkeypatch.setitem(globals(), "RATE", 0.01)

    def trained(rule):
        monkeypatch.setitem(globals(), "RATE", 0.1)
        topology, pool = regression()
        SGDTrainer(rule).train(regression_samples() * 10, topology, pool, 1, None, handler, 4)
        return dict(pool)

    def called_every_time(value, gradient, mean, square, *, step):
        adam(value, gradient, mean, square, step=step)

    assert_identical(trained(adam), trained(called_every_time))


def test_an_equation_that_belongs_to_no_module():
    rule = eval("lambda v, g, *, step: v - g / step", {})
    assert update_of(rule).plan(4, None).numbers == (4, 4)
