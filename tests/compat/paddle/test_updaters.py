"""Rules and equations as a machine's updaters and in the trainer, and the pruning hook."""

import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError, parameters
from oarlock.compat.paddle import optimizer, swig_paddle
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.compat.paddle import v2 as paddle
from oarlock.trainer import (
    CompleteTrainOneBatch,
    CustomizeUpdateEquation,
    LazyParameterPool,
    Objective,
    SGDTrainer,
)
from oarlock.trainer.optimizer import Momentum
from tests.compat.paddle.common import (
    LINE_TYPES,
    arguments,
    buffers,
    line,
    line_gradient,
    line_samples,
    machine_of,
    outputs,
)

SAMPLES = line_samples(4)
START = np.array([[1, -0.2], [0.1, 2], [-3, 0.3]], "float32")
HOOKED = {"update_hooks": p.HookAttr("pruning", 0.5), "initializer": lambda name: START}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def momentum(value, gradient, velocity):
    velocity[:] = 0.5 * velocity - 0.02 * gradient
    value += velocity


def returning(value, gradient, velocity):
    return value + (new := 0.5 * velocity - 0.02 * gradient), new


def two_steps(mask=1, scale=1):
    w, velocity = START * mask, 0
    for _ in range(2):
        velocity = 0.5 * velocity - 0.02 * scale * mask * line_gradient(w, SAMPLES)
        w = w + velocity
    return w


def by_hand(rule, attr):
    machine = machine_of(line(attr), swig_paddle.CREATE_MODE_NORMAL, rule.enable_types())
    updater = rule.create_local_updater()
    updater.init(machine)
    updater.startPass()
    for _ in range(2):
        machine.forwardBackward(arguments(LINE_TYPES, SAMPLES), outputs(), updater.startBatch(4))
        for parameter in machine.getParameters():
            updater.update(parameter)
        updater.finishBatch(0)
    updater.finishPass()
    return machine


def trained(trainer, attr=None, pool=None):
    model = line(attr).model_config
    pool = pool or parameters.ParameterPool({"w": START})
    trainer.train(SAMPLES, model, pool, 2, data_types=LINE_TYPES)
    return pool["w"]


def rule():
    return optimizer.Momentum(0.5, learning_rate=0.02)


@pytest.mark.parametrize(
    "given", [rule(), CustomizeUpdateEquation(momentum), CustomizeUpdateEquation(returning)]
)
def test_a_rule_or_an_equation_makes_its_updater(given):
    close(buffers(by_hand(given, {"initializer": lambda name: START}))["w"], two_steps())


def test_the_trainer_takes_paddles_step_for_paddles_rule():
    close(trained(SGDTrainer(rule())), two_steps())
    close(trained(SGDTrainer(Objective("__square_error_cost_0__", rule()))), two_steps())
    close(trained(SGDTrainer(rule(), reduction="mean")), two_steps(scale=1 / 4))
    with pytest.raises(ArgumentError, match="reduction"):
        SGDTrainer([Objective("a", rule()), Objective("b", Momentum(0.1))])


def test_the_early_v2_trainer_sums_for_an_equation_too():
    pool = paddle.parameters.create(line().model_config)
    pool.get_parameter("w", paddle.parameters.ParameterFlag.WRITE_ONLY)[:] = START
    close(trained(paddle.trainer.SGDTrainer(update_equation=momentum), pool=pool), two_steps())


def test_pruning_zeroes_the_smallest_weights_for_good():
    expected = two_steps(mask=abs(START) > 0.5)
    close(buffers(by_hand(rule(), HOOKED))["w"], expected)
    close(trained(SGDTrainer(rule()), HOOKED), expected)
    config = line(HOOKED, learning_rate=0.02, learning_method=p.MomentumOptimizer(0.5))
    trainer = swig_paddle.Trainer.create(config, machine := machine_of(config))
    for _ in range(2):
        trainer.trainOneDataBatch(4, arguments(LINE_TYPES, SAMPLES))
    close(buffers(machine)["w"], expected)


def test_what_would_ignore_a_hook_a_printer_or_a_method_says_so():
    with pytest.raises(ConfigError, match="update_hooks"):
        trained(SGDTrainer(Momentum(0.1)), HOOKED)
    config = line(HOOKED)
    with pytest.raises(ConfigError, match="Use a ParameterUpdater"):
        swig_paddle.ParameterOptimizer(config.opt_config).init(3, config.model_config.parameters[0])
    model = line().model_config
    model.evaluators.add(name="text", type="seq_text_printer", input_layers=["y"])
    with pytest.warns(UserWarning, match="'text' writes no file"):
        SGDTrainer(rule()).train(SAMPLES, model, parameters.create(model), 0, data_types=LINE_TYPES)

    class Counting(CustomizeUpdateEquation):
        def startPass(self):
            self.passes = 1

    with pytest.raises(ArgumentError, match="startPass of its own"):
        SGDTrainer(Counting(momentum))


def test_an_event_made_by_hand_shows_a_machine():
    machine = machine_of(line())
    pool = LazyParameterPool(gradient_machine=machine)
    event = CompleteTrainOneBatch(1, 2, 0.5, pool)
    assert (event.pass_id, event.batch_id, event.cost, event.metrics) == (1, 2, 0.5, {})
    event.paramters.get_parameter("w")[:] = START
    close(buffers(machine)["w"], START)
    assert (pool.get_names(), pool.need_copy, pool.arrays) == (["w"], False, {})
    with pytest.raises(ValueError, match="'v'"):
        pool.get_parameter("v")
    by_name = CompleteTrainOneBatch(pass_id=0, batch_id=0, cost=1, parameters=None)
    assert (by_name.parameters, by_name.skipped, by_name.learning_rate) == (None, False, None)
