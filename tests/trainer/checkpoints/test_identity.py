"""A folder never stands in for another run, and never undoes later training."""

import json
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import CheckpointError, parameters, topology
from oarlock.compat.paddle import optimizer as paddle
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, EndPass, SGDTrainer, StopTraining, handlers, optimizer

INPUTS = {"x": data_type.array(())}


def slope(scale=1.0):
    """Under plain SGD its one weight climbs by the rate at each step."""
    return topology.from_function(lambda w, b: -scale * w * b["x"], np.float32(0), INPUTS)


def script(folder, rule, passes=1, model=None, handler=None, **options):
    model = model or slope()
    pool = parameters.create(model)
    SGDTrainer(rule, **options).train([1.0], model, pool, passes, None, handler, checkpoint=folder)
    return float(model.trained(pool))


def descend(value, gradient, rate):
    value -= rate * gradient


def closing_over(rate):
    return lambda value, gradient: value - rate * gradient


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


RULES = [
    optimizer.Momentum,
    lambda rate: optax.inject_hyperparams(optax.sgd)(learning_rate=rate),
    closing_over,
    slow(optax.sgd),
    slow(lambda rate: optax.sgd(lambda count: rate)),
    slow(lambda rate: optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(rate))),
    slow(lambda rate: optimizer.Momentum(lambda step: rate)),
    slow(lambda rate: optimizer.Momentum(optimizer.StepDecay(rate, 100, 0.5))),
    slow(lambda rate: partial(descend, rate=rate)),
    slow(lambda rate: paddle.Momentum(learning_rate=rate)),
]


@pytest.mark.parametrize("rule", RULES)
def test_a_new_rate_needs_more_passes_and_applies_to_those(tmp_path, capsys, rule):
    assert script(tmp_path, rule(1.0), 2) == 2
    assert not capsys.readouterr().err
    with pytest.raises(CheckpointError, match="its 2 passes with another learning rate"):
        script(tmp_path, rule(5.0), 2)
    assert script(tmp_path, rule(1.0), 2) == 2
    assert "has had 2 passes, so it is loaded" in capsys.readouterr().err
    assert script(tmp_path, rule(5.0), 3) == script(tmp_path, rule(5.0), 3) == 7
    with pytest.raises(CheckpointError):
        script(tmp_path, rule(1.0), 3)


def test_other_options_count_as_settings(tmp_path):
    script(tmp_path, optimizer.Momentum(1.0))
    with pytest.raises(CheckpointError, match="other settings"):
        script(tmp_path, optimizer.Momentum(1.0), clip_norm=0.5)


@pytest.mark.parametrize("make", [optax.sgd, slow(optax.inject_hyperparams(optax.sgd))])
def test_an_optax_rate_can_become_a_schedule_and_back(tmp_path, make):
    script(tmp_path, make(1.0), 2)
    assert script(tmp_path, make(lambda count: 10.0 * count), 4) == 2 + 20 + 30
    assert script(tmp_path, make(1.0), 5) == 53


def test_a_run_that_was_stopped_early_does_not_stand_in_for_another_rate(tmp_path, capsys):
    def stopped(rate):
        stopper = handlers.EarlyStopping(mode="max", patience=1, source="train")
        return script(tmp_path, optimizer.Momentum(rate), 9, handler=stopper)

    assert stopped(1.0) == stopped(1.0) == 2
    assert "A handler has ended the run" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="ended by a handler with another learning rate"):
        stopped(3.0)
    assert stopped(1.0) == 2


@pytest.mark.parametrize("stop", [None, 2, 5])
def test_a_script_in_stages_can_be_started_again(tmp_path, stop):
    def staged(stop):
        def handler(event):
            if isinstance(event, EndIteration) and event.step == stop:
                raise KeyboardInterrupt

        model, rule = slope(), optimizer.Momentum(1.0)
        pool, trainer = parameters.create(model), SGDTrainer(rule)
        SGDTrainer(optimizer.Momentum(100.0)).train([1.0], model, pool)
        for passes, rule.learning_rate in [(2, 1.0), (4, 0.5), (6, 0.25)]:
            trainer.train([1.0], model, pool, passes, None, handler, checkpoint=tmp_path)
        return float(model.trained(pool))

    if stop:
        with pytest.raises(KeyboardInterrupt):
            staged(stop)
    assert staged(None) == staged(None) == 103.5


def by_sign(value, gradient):
    value -= np.sign(gradient)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (optax.adam(0.1), optax.yogi(0.1), r"\(scale_by_adam\).*\(scale_by_yogi\)"),
        (by_sign, closing_over(1.0), "by_sign, and this run has <lambda>"),
        slow(optax.adam(0.1), optax.adamw(0.1), "add_decayed_weights"),
        slow(optax.sgd(0.1), by_sign, "Optax, and this run has by_sign"),
        slow(*(optax.inject_hyperparams(it)(0.1) for it in (optax.adam, optax.nadamw)), "adam"),
        slow(*(optax.MultiSteps(it(0.1), 2) for it in (optax.adam, optax.adamax)), "adamax"),
    ],
)
def test_another_rule_is_refused(tmp_path, first, second, named):
    before = script(tmp_path, first)
    with pytest.raises(CheckpointError, match=named):
        script(tmp_path, second, 2)
    assert script(tmp_path, first) == before


def test_an_equation_may_be_renamed_and_an_edit_is_said(tmp_path):
    def renamed(value, gradient):
        value -= np.sign(gradient)

    script(tmp_path, by_sign)
    assert script(tmp_path, renamed, 2) == 2

    def renamed(value, gradient):
        value -= 2 * np.tanh(99 * gradient)

    with pytest.warns(UserWarning, match="code of the rule renamed has changed"):
        assert script(tmp_path, renamed, 3) == 4


def test_a_changed_loss_is_said_once(tmp_path):
    rule = partial(optimizer.Momentum, 1.0)
    script(tmp_path, rule())
    with pytest.warns(UserWarning, match="computes something else"):
        assert script(tmp_path, rule(), 2, slope(3.0)) == 4
    assert script(tmp_path, rule(), 3, slope(3.0)) == 7


class Before(NamedTuple):
    trace: object


class Renamed(NamedTuple):
    velocity: object


class Grown(NamedTuple):
    trace: object
    extra: object


def momentum(kind):
    """As three versions of a library might write it."""

    def init(params):
        return kind(*[jnp.zeros(())] * len(kind._fields))

    def update(gradients, state, params=None):
        velocity = state[0] + (gradients if kind is Before else 1 * gradients + 0)
        return -velocity, kind(velocity, *state[1:])

    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize("library", [jax, slow(optax)])
def test_an_upgrade_never_refuses_a_resume(tmp_path, monkeypatch, library):
    assert script(tmp_path, momentum(Before), 2) == 1 + 2
    monkeypatch.setattr(library, "__version__", "98")
    assert script(tmp_path, momentum(Renamed), 2) == 3
    with pytest.warns(UserWarning, match="no optimizer state 'extra'"):
        assert script(tmp_path, momentum(Grown), 2) == 3
    assert script(tmp_path, momentum(Renamed), 3) == 3 + 3


def test_the_trainer_that_finished_a_run_is_told_that_passes_count_from_its_start(tmp_path):
    model, trainer = slope(), SGDTrainer(optimizer.Momentum(1.0))
    train = partial(trainer.train, [1.0], model, parameters.create(model), checkpoint=tmp_path)
    train(1)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="counts from the start"):
            train(1)
    train(2)
    assert list(parameters.load(tmp_path).values()) == [2]


@pytest.mark.parametrize("pool_is", ["the same", "loaded", "another"])
def test_later_training_is_not_undone(tmp_path, pool_is):
    model = slope()
    pool = parameters.create(model)

    def train(passes, **options):
        SGDTrainer(optimizer.Momentum(1.0)).train([1.0], model, pool, passes, **options)

    train(1, checkpoint=tmp_path)
    pool = {"the same": pool, "loaded": parameters.load(tmp_path)}.get(pool_is)
    pool = pool or parameters.create(model)
    train(5)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="trained outside the run"):
            train(2, checkpoint=tmp_path)
    assert model.trained(pool) == (5 if pool_is == "another" else 6)


def test_a_pool_goes_on_after_restore_best_and_an_edit_is_said(tmp_path):
    model, trainer = slope(), SGDTrainer(optimizer.Momentum(1.0))
    pool = parameters.create(model)
    stopper = handlers.EarlyStopping(mode="max", patience=99, source="train", restore_best=True)
    train = partial(trainer.train, [1.0], model, pool, checkpoint=tmp_path)
    train(3, None, stopper)
    train(4, None, stopper)
    assert model.trained(pool) == 1
    pool[next(iter(pool))] = np.full(next(iter(pool.values())).shape, 9)
    with pytest.warns(UserWarning, match="pool was changed"):
        train(5, None, stopper)


def test_a_stop_by_a_handler_is_no_reason_to_refuse_a_new_rate(tmp_path):
    def stop(event):
        if isinstance(event, EndIteration):
            raise StopTraining

    script(tmp_path, optimizer.Momentum(1.0), 3, handler=stop)
    assert script(tmp_path, optimizer.Momentum(2.0), 3, handler=stop) == 3


IN_ANOTHER_PROCESS = """
import json, numpy as np, optax
from flax import nnx
from oarlock import parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

rngs, RATE = nnx.Rngs(0), 0.1
parts = nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
loss = lambda net, batch: nnx.gelu(net(batch["x"])).sum(1)
model = topology.from_nnx(loss, nnx.Sequential(*parts), {"x": data_type.array(2)})

def equation(value, gradient, mean):
    mean += 0.1 * (gradient - mean)
    value -= RATE * np.sign(mean) + sum({1.5, 2.5}) * 0

for at, rule in enumerate([optax.adamw(optax.cosine_decay_schedule(RATE, 9)), equation]):
    SGDTrainer(rule).train(list(np.eye(2)), model, parameters.create(model), checkpoint=f"run{at}")
"""


@pytest.mark.slow
def test_the_same_script_is_known_in_another_process(tmp_path, monkeypatch):
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        command = [sys.executable, "-W", "error::UserWarning", "-c", IN_ANOTHER_PROCESS]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stderr.count("loaded and not trained") == 2
    (manifest,) = tmp_path.glob("run0/*/manifest.json")
    assert json.loads(manifest.read_text())["run"]["identity"]["stages"][0]["losses"]


class Counting:
    """Its rate falls with a count of its own."""

    def __init__(self, rate):
        self.rate, self.calls = rate, 0

    def __call__(self, value, gradient):
        self.calls += 1
        value -= self.rate / 2**self.calls * gradient

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def at_step(step, error):
    def handler(event):
        if isinstance(event, EndIteration) and event.step == step:
            raise error

    return handler


def halving(rule):
    def handler(event):
        if isinstance(event, EndIteration):
            rule.learning_rate /= 2

    return handler


@pytest.mark.parametrize("kill", [None, 4])
@pytest.mark.parametrize(("first_passes", "halves"), [(5, False), (6, False), (6, True)])
def test_a_stage_that_a_handler_ended_stays_ended(tmp_path, kill, first_passes, halves):
    def staged(kill):
        model, first = slope(), optimizer.Momentum(100.0)
        pool = parameters.create(model)
        stages = [
            (first, first_passes, [at_step(2, StopTraining), *[halving(first)] * halves]),
            (optimizer.Momentum(1.0), 6, at_step(kill, KeyboardInterrupt)),
        ]
        for rule, passes, chosen in stages:
            SGDTrainer(rule).train([1.0], model, pool, passes, None, chosen, checkpoint=tmp_path)
        return float(model.trained(pool))

    if kill:
        with pytest.raises(KeyboardInterrupt):
            staged(kill)
    assert staged(None) == staged(None) == (154 if halves else 204)


def test_a_cell_that_is_stopped_and_run_again_is_no_stage(tmp_path):
    model, rule = slope(), optimizer.Momentum(8.0)
    pool = parameters.create(model)
    for step in (1, 2):
        chosen = [halving(rule), at_step(step, StopTraining)]
        SGDTrainer(rule).train([1.0], model, pool, 3, None, chosen, checkpoint=tmp_path)
    assert script(tmp_path, optimizer.Momentum(8.0), 3) > 8 + 4


def in_stages(folder, rules, handler=None):
    model = slope()
    pool = parameters.create(model)
    for passes, rule in enumerate(rules, 1):
        SGDTrainer(rule).train([1.0], model, pool, passes, None, handler, checkpoint=folder)
    return float(model.trained(pool))


def test_another_rate_in_a_finished_middle_stage_is_refused(tmp_path):
    assert in_stages(tmp_path, map(optimizer.Momentum, [4.0, 2.0, 1.0])) == 7
    with pytest.raises(CheckpointError, match="another learning rate"):
        in_stages(tmp_path, map(optimizer.Momentum, [4.0, 3.0, 1.0]))


def test_stages_whose_settings_training_changes_can_be_started_again(tmp_path):
    for _ in range(2):
        rule = optimizer.Momentum(4.0)
        assert in_stages(tmp_path / "handler", [rule] * 3, halving(rule)) == 7
        assert in_stages(tmp_path / "equation", [Counting(8.0)] * 3) == 7


def test_a_new_rate_is_refused_if_only_the_last_events_are_left(tmp_path):
    def fails(event):
        if isinstance(event, EndPass):
            raise ValueError

    with pytest.raises(ValueError, match="saved at step 1"):
        script(tmp_path, optimizer.Momentum(1.0), handler=fails)
    with pytest.raises(CheckpointError, match="another learning rate"):
        script(tmp_path, optimizer.Momentum(2.0))
    assert script(tmp_path, optimizer.Momentum(1.0)) == 1


def test_an_edit_in_place_is_said_too(tmp_path):
    model, trainer = slope(), SGDTrainer(optimizer.Momentum(1.0))
    pool = parameters.create(model)
    trainer.train([1.0], model, pool, 1, checkpoint=tmp_path)
    pool.get_parameter(next(iter(pool)), parameters.ParameterFlag.READ_WRITE)[...] = 9
    with pytest.warns(UserWarning, match="pool was changed"):
        trainer.train([1.0], model, pool, 2, checkpoint=tmp_path)


def test_a_schedule_with_other_code_and_the_same_numbers_is_another_rate(tmp_path, monkeypatch):
    falling, rising = (optimizer.Momentum(it) for it in (lambda n: 4.0 / n, lambda n: 4.0 * n))
    assert script(tmp_path, falling, 2) == 6
    with pytest.raises(CheckpointError, match="another learning rate"):
        script(tmp_path, rising, 2)
    assert script(tmp_path, rising, 3) == 18
    # Another version may compile or write the same function with other constants.
    monkeypatch.setattr(jax, "__version__", "98")
    assert script(tmp_path, optimizer.Momentum(lambda n: 8.0 * n / 2), 3) == 18


def test_other_training_before_the_folder_is_said(tmp_path):
    def pretrained(rate):
        model = slope()
        pool = parameters.create(model)
        SGDTrainer(optimizer.Momentum(rate)).train([1.0], model, pool)
        SGDTrainer(optimizer.Momentum(1.0)).train([1.0], model, pool, checkpoint=tmp_path)
        return float(model.trained(pool))

    assert pretrained(10.0) == pretrained(10.0) == 11
    with pytest.warns(UserWarning, match="began from other weights"):
        assert pretrained(20.0) == 11
