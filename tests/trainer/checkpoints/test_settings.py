"""What a handler changed in a rule is the same after a resume, or the resume is refused."""

from functools import partial

import numpy as np
import pytest

from oarlock import CheckpointError
from oarlock.trainer import BeginPass, EndIteration, EndPass, SGDTrainer, optimizer
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.models import assert_identical, regression, regression_samples


def script(rate, folder=None, stop=None, wrap=lambda rule: rule, given=0.1, at=EndPass):
    rule, (topology, pool) = optimizer.Momentum(given, 0.5), regression()

    def change(event):
        if isinstance(event, at) and event.pass_id == (at is BeginPass):
            rule.learning_rate = rate

    handlers, samples = [change, stop_at(EndIteration, stop)], regression_samples(12)
    SGDTrainer(wrap(rule)).train(samples, topology, pool, 2, None, handlers, 4, checkpoint=folder)
    return pool


def calling(rule):
    def equation(value, gradient, velocity, *, step):
        rule(value, gradient, velocity, step=step)

    return equation


@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (optimizer.Warmup(optimizer.CosineDecay(0.02, 4), 2), {}),
        (optimizer.PiecewiseConstant(np.array([4]), (0.01, 0.03)), {}),
        (0.01, {"given": optimizer.StepDecay(0.1, 2, 0.5)}),
        (0.01, {"given": lambda step: 0.1}),
        (0.01, {"wrap": calling}),
        (optimizer.ExponentialDecay(0.01, 2, 0.5), {"wrap": partial}),
        (lambda step: 0.1 / step, {"at": BeginPass}),
    ],
)
def test_a_changed_rate_stays_changed(rate, options, tmp_path):
    script(rate, tmp_path, 4, **options)
    assert_identical(script(rate, tmp_path, **options), script(rate, **options))


@pytest.mark.parametrize("wrap", [lambda rule: rule, calling])
def test_a_function_that_no_one_sets_again_is_refused_until_the_script_gives_it(wrap, tmp_path):
    def rate(step):
        return 0.1 / step

    script(rate, tmp_path, 4, wrap)
    with pytest.raises(CheckpointError, match="set Momentum's learning_rate to a function"):
        script(rate, tmp_path, wrap=wrap)
    assert_identical(script(rate, tmp_path, wrap=wrap, given=rate), script(rate, wrap=wrap))


def test_the_state_of_an_object_behind_a_partial_is_saved(tmp_path):
    class Counting:
        calls = 0

        def __call__(self, value, gradient, rate):
            self.calls += 1
            value -= rate / self.calls * gradient

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    options = {"wrap": lambda _: partial(Counting(), rate=0.1)}
    script(0, tmp_path, 4, **options)
    assert_identical(script(0, tmp_path, **options), script(0, **options))
