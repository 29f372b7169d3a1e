"""Paddle's rules at every entry point, against the formulas in float64."""

import math

import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError, DivergenceError, parameters
from oarlock.compat.paddle import optimizer, parse_config, swig_paddle
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.compat.paddle.updates import rules
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer, StopTraining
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

TYPES = {
    "momentum": [0, 1, 2],
    "torch_momentum": [0, 1, 2],
    "adagrad": [0, 1, 2, 10, 11, 6],
    "decayed_adagrad": [0, 1, 2, 10, 6],
    "rmsprop": [0, 1, 2, 11, 10, 6],
    "adadelta": [0, 1, 2, 10, 11, 6],
    "adam": [0, 1, 2, 14],
    "adamax": [0, 1, 2, 15],
}
START = np.linspace(-0.5, 0.7, 6).reshape(3, 2)
SAMPLES = line_samples(12)
BATCHES = [SAMPLES[at : at + 4] for at in (0, 4, 8)]
POLY = {"learning_rate": 0.05, "learning_rate_decay_a": 0.1, "learning_rate_decay_b": 0.5}


def reference(method, passes, rate, mu=0, l2=0, l1=0, clip=math.inf, multiplier=1):
    """The weights after each batch. `rate` is a function of the samples so far and the pass."""
    w, m, s, f, n, t, history = START, 0, 0, 0, 0, 0, []
    for pass_id, batches in enumerate(passes):
        for batch in batches:
            n, t, g = n + len(batch), t + 1, np.clip(line_gradient(w, batch), -clip, clip)
            plain = multiplier * rate(0, 0)
            eta = plain if method in ("adagrad", "adamax") else multiplier * rate(n, pass_id)
            r = 1 - mu if method == "torch_momentum" and t > 1 else 1
            if method == "adagrad":
                r = 1 / np.sqrt((s := s + g**2) + 1e-6)
            elif method in ("decayed_adagrad", "rmsprop"):
                s = g**2 if t == 1 else 0.95 * s + 0.05 * g**2
                f = 0.95 * f + 0.05 * g if method == "rmsprop" else 0
                r = 1 / np.sqrt(s - f**2 + 1e-6)
            elif method == "adadelta":
                r = np.sqrt((f + 1e-6) / ((s := 0.95 * s + 0.05 * g**2) + 1e-6))
                f = 0.95 * f + 0.05 * (r * g) ** 2
            if method == "adam":
                m, s = 0.9 * m + 0.1 * g, 0.999 * s + 0.001 * g**2
                w = w - eta * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(s) + 1e-8)
            elif method == "adamax":
                m, s = 0.9 * m + 0.1 * g, np.maximum(0.999 * s, abs(g))
                w = w - eta / (1 - 0.9**t) * m / s
            else:
                w = w + (m := mu * m - eta * r * (g + (0 if l1 else l2) * w))
            if l1:
                eta = plain if method == "adam" else eta
                w = np.sign(w) * np.maximum(abs(w) - eta * r * l1, 0) / (1 + eta * r * l2)
            history.append(w)
    return history


def poly(n, _):
    return 0.05 * (1 + 0.1 * n) ** -0.5


def start(machine):
    machine.getParameter(0).getBuf(swig_paddle.PARAMETER_VALUE).copyFromNumpyArray(START)
    return machine


def by_optimizer(config, passes):
    rule, seen = swig_paddle.ParameterOptimizer.create(config.opt_config), 0
    machine = start(machine_of(config, 0, rule.getParameterTypes()))
    for batches in passes:
        rule.startPass()
        for batch in batches:
            rule.startBatch(seen := seen + len(batch))
            machine.forwardBackward(
                arguments(LINE_TYPES, batch),
                outputs(),
                swig_paddle.PASS_TRAIN,
                lambda each: rule.update(list(each.getBufs()), each.getConfig()),
            )
            rule.finishBatch()
        rule.finishPass()
    return buffers(machine)["w"]


def run_updater(config, machine, passes, types=LINE_TYPES):
    updater = swig_paddle.ParameterUpdater.createLocalUpdater(config.opt_config)
    updater.init(machine)
    for batches in passes:
        updater.startPass()
        for batch in batches:
            mode = updater.startBatch(len(batch))
            machine.forwardBackward(arguments(types, batch), outputs(), mode, updater.update)
            updater.finishBatch(0.0)
        updater.finishPass()
    return updater


def by_updater(config, passes):
    run_updater(config, machine := start(machine_of(config)), passes).apply()
    return buffers(machine)["w"]


def run_trainer(trainer, passes, types=LINE_TYPES):
    for batches in passes:
        trainer.startTrainPass()
        for batch in batches:
            trainer.trainOneDataBatch(len(batch), arguments(types, batch))
        trainer.finishTrainPass()


def by_trainer(config, passes):
    trainer = swig_paddle.Trainer.create(config, machine := machine_of(config))
    start(machine)
    run_trainer(trainer, passes)
    trainer.startTestPeriod()
    return buffers(machine)["w"]


def by_sgd_trainer(config, passes):
    model, pool = config.model_config, parameters.ParameterPool({"w": START.astype("float32")})
    trainer = SGDTrainer(optimizer.Optimizer(config.opt_config), reduction="sum")
    samples = [sample for batch in passes[0] for sample in batch]
    trainer.train(samples, model, pool, len(passes), None, batch_size=4, data_types=LINE_TYPES)
    return optimizer.averaged_parameters(trainer, model, pool, LINE_TYPES)["w"]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("method", TYPES)
def test_each_method_with_momentum_decay_a_multiplier_and_a_schedule(method):
    config = line({"momentum": 0.6, "l2_rate": 0.3, "learning_rate": 0.5}, **POLY)
    config.opt_config.learning_method = method
    assert (
        swig_paddle.ParameterOptimizer.create(config.opt_config).getParameterTypes()
        == TYPES[method]
    )
    expected = reference(method, [BATCHES] * 2, poly, 0.6, 0.3, multiplier=0.5)[-1]
    for run in (by_optimizer, by_updater, by_trainer if method == "rmsprop" else by_sgd_trainer):
        close(run(config, [BATCHES] * 2), expected)


@pytest.mark.parametrize("method", ["momentum", "decayed_adagrad", "adam"])
def test_l1_shrinks_after_the_update_and_clipping_is_by_element(method):
    config = line({"l1_rate": 0.9, "l2_rate": 0.3}, gradient_clipping_threshold=1.5, **POLY)
    config.opt_config.learning_method = method
    expected = reference(method, [BATCHES] * 2, poly, l2=0.3, l1=0.9, clip=1.5)[-1]
    for run in (by_optimizer, by_updater, *[by_trainer] * (method == "adam")):
        close(run(config, [BATCHES] * 2), expected)


SCHEDULES = {
    "constant": (9, 9, "", lambda n, _: 1),
    "caffe_poly": (17, 2, "", lambda n, _: max(1 - n / 17, 0) ** 2),
    "exp": (0.5, 7, "", lambda n, _: 0.5 ** (n / 7)),
    "discexp": (0.5, 8, "", lambda n, _: 0.5 ** (n // 8)),
    "linear": (0.002, 0.02, "", lambda n, _: max(0.05 - 0.002 * n, 0.02) / 0.05),
    "manual": (0, 0, "8:1,14:0.5,15:0.1", lambda n, _: 1 if n <= 8 else 0.5 if n <= 14 else 0.1),
    "pass_manual": (0, 0, "0:1,1:0.5,2:0.1", lambda _, pass_id: [1, 0.5, 0.1][pass_id]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_count_the_samples_of_short_batches_and_the_passes(name):
    a, b, text, factor = SCHEDULES[name]
    config = line(
        learning_rate=0.05,
        learning_rate_schedule=name,
        learning_rate_decay_a=a,
        learning_rate_decay_b=b,
        learning_rate_args=text,
    )
    passes = [[*BATCHES[:2], BATCHES[2][:2]]] * 3
    expected = reference("momentum", passes, lambda n, at: 0.05 * factor(n, at))[-1]
    more = {"exp": [by_sgd_trainer], "pass_manual": [by_sgd_trainer, by_trainer]}.get(name, [])
    for run in (by_optimizer, by_updater, *more):
        close(run(config, passes), expected)


@pytest.mark.parametrize(
    ("longest", "first", "runs"),
    # Blocks end after updates 2, 4, 6 and 8; and after 4 and 7, since a pass sets both bounds to 3.
    [(2, 6, [by_updater]), (None, 4, [by_updater, by_trainer, by_sgd_trainer])],
)
def test_the_average_covers_the_current_block_and_the_one_before(longest, first, runs, monkeypatch):
    monkeypatch.setattr(rules, "FOLD_EVERY", 3)
    config = line(model_average=p.ModelAverage(0.5, longest), **POLY)
    history = reference("momentum", [BATCHES] * 3, poly)
    for run in runs:
        close(run(config, [BATCHES] * 3), np.mean(history[first:], axis=0))


def test_restore_brings_back_the_latest_weights_and_training_waits_for_it():
    config = line(model_average=p.ModelAverage(1.0), **POLY)
    updater = run_updater(config, machine := start(machine_of(config)), [BATCHES])
    latest = buffers(machine)["w"]
    updater.apply()
    updater.apply()
    with pytest.raises(swig_paddle.UnsupportError, match="restore"):
        updater.finishBatch(0)
    updater.restore()
    assert (buffers(machine)["w"] == latest).all()


def test_folding_adagrads_sums_changes_no_result(monkeypatch):
    monkeypatch.setattr(rules, "FOLD_EVERY", 2)
    config = line(learning_method=p.AdaGradOptimizer(), **POLY)
    close(by_updater(config, [BATCHES]), reference("adagrad", [BATCHES], poly)[-1])
    rule = swig_paddle.ParameterOptimizer.create(config.opt_config)
    parameter = machine_of(config, 0, rule.getParameterTypes()).getParameter(0)
    parameter.getBuf(11).toNumpyArrayInplace()[:] = 3
    for _ in range(16_383):
        assert rule.needSpecialTraversal(None) is None
        rule.finishBatch()
    rule.needSpecialTraversal(None)(
        list(parameter.getBufs()), parameter.getConfig(), swig_paddle.NO_SPARSE_ID
    )
    assert (list(parameter.getBuf(10)), list(parameter.getBuf(11))) == ([3] * 6, [0] * 6)


def test_decay_every_second_batch_catches_up_at_the_end_of_the_pass():
    config, w = line({"l2_rate": 0.3}, learning_rate=0.05), START
    config.model_config.parameters[0].num_batches_regularization = 2
    for batch, batches_due in zip(BATCHES * 2, [0, 2, 1] * 2, strict=True):
        w = (w - 0.05 * line_gradient(w, batch)) / (1 + 0.05 * 0.3 * batches_due)
    for run in (by_updater, by_trainer):
        close(run(config, [BATCHES] * 2), w)


def table(method=None):
    p.settings(2, 0.1, learning_method=method)
    attr = p.ParamAttr("w", sparse_update=True, l2_rate=0.5, momentum=0.5)
    p.outputs(p.sum_cost(p.embedding_layer(p.data_layer("id", 3), 2, param_attr=attr)))


def test_a_sparse_row_moves_only_when_seen_and_then_decays_for_the_batches_missed():
    config, types = parse_config(table), {"id": data_type.integer_value(3)}
    config.save_dir = ""
    passes = [[[(0,), (1,)], [(0,), (0,)], [(1,), (1,)]]]
    expected = [
        ((START[0] - 0.1) / 1.05 - 0.25) / 1.05 / 1.05,
        ((START[1] - 0.1) / 1.05 - 0.25) / 1.1,
        START[2] / 1.15,
    ]
    run_updater(config, machine := start(machine_of(config)), passes, types)
    close(buffers(machine)["w"], expected)
    trainer = swig_paddle.Trainer.create(config, machine := machine_of(config))
    start(machine)
    run_trainer(trainer, passes, types)
    close(buffers(machine)["w"], expected)


def test_adamax_leaves_a_weight_whose_gradient_has_always_been_zero():
    batch = [(x * [1, 0, 1], y) for x, y in BATCHES[0]]
    found = by_optimizer(line(learning_method=p.AdamaxOptimizer()), [[batch]])
    close(found, START - 0.001 * np.sign(line_gradient(START, batch)))


def test_a_v2_rule_gives_its_momentum_and_decay_to_parameters_without_their_own():
    rule = optimizer.Momentum(0.6, regularization=optimizer.L2Regularization(0.3), **POLY)
    events = []
    for attr, l2 in (({}, 0.3), ({"l2_rate": 0}, 0)):
        config, pool = line(attr).model_config, parameters.ParameterPool({"w": START})
        SGDTrainer(rule, reduction="sum").train(
            SAMPLES, config, pool, 1, None, events.append, 4, LINE_TYPES
        )
        close(pool["w"], reference("momentum", [BATCHES], poly, 0.6, l2)[-1])
    rates = [each.learning_rate for each in events if isinstance(each, EndIteration)]
    assert rates[:3] == pytest.approx([poly(n, 0) for n in (4, 8, 12)])
    with pytest.raises(ArgumentError, match="fixed once made"):
        rule.learning_rate = 0.1


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        (optimizer.Adam(0.8, 0.7, 0.1), p.AdamOptimizer(0.8, 0.7, 0.1)),
        (optimizer.Adamax(0.8, 0.7), p.AdamaxOptimizer(0.8, 0.7)),
        (optimizer.AdaGrad(), p.AdaGradOptimizer()),
        (optimizer.DecayedAdaGrad(0.8, 0.1), p.DecayedAdaGradOptimizer(0.8, 0.1)),
        (optimizer.AdaDelta(0.8, 0.1), p.AdaDeltaOptimizer(0.8, 0.1)),
        (optimizer.RMSProp(0.8, 0.1), p.RMSPropOptimizer(0.8, 0.1)),
    ],
)
def test_the_v2_names_are_those_of_the_config(rule, method):
    config = line(learning_method=method).opt_config
    config.batch_size = 1
    assert rule._rule.config == config
    assert config.learning_method.replace("_", "") == type(rule).__name__.lower()


def test_a_run_with_accumulation_resumes_with_its_counts(tmp_path):
    config = line(model_average=p.ModelAverage(0.5, 2), **POLY)
    model, rule = config.model_config, swig_paddle.ParameterOptimizer.create(config.opt_config)

    def stop(event):
        if isinstance(event, EndIteration) and event.step == 7:
            raise StopTraining

    for handler in (stop, None):
        trainer, pool = (
            SGDTrainer(rule, reduction="sum", accumulate=2),
            parameters.ParameterPool({"w": START.astype("float32")}),
        )
        trainer.train(SAMPLES, model, pool, 3, None, handler, 2, LINE_TYPES, checkpoint=tmp_path)
    history = reference("momentum", [BATCHES] * 3, poly)
    close(pool["w"], history[-1])
    close(
        optimizer.averaged_parameters(trainer, model, pool, LINE_TYPES)["w"],
        np.mean(history[6:], 0),
    )


def test_a_batch_that_diverges_changes_nothing():
    config = line({"momentum": 0.6}, **POLY)
    trainer = swig_paddle.Trainer.create(config, machine := machine_of(config))
    start(machine)
    for batch in BATCHES:
        with pytest.raises(DivergenceError):
            trainer.trainOneDataBatch(4, arguments(LINE_TYPES, [(x * np.inf, y) for x, y in batch]))
        trainer.trainOneDataBatch(4, arguments(LINE_TYPES, batch))
    close(buffers(machine)["w"], reference("momentum", [BATCHES], poly, 0.6)[-1])


def test_settings_that_do_not_combine_are_refused():
    for config, complaint in (
        (line({"l1_rate": 0.1, "momentum": 0.9}), "'w' has an L1 rate and a momentum"),
        (parse_config(lambda: table(p.AdamOptimizer())), "'w' has sparse_update under adam"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            swig_paddle.Trainer.create(config)
    for settings, complaint in (
        ({"learning_rate_schedule": "pol"}, "Did you mean 'poly'"),
        ({"learning_rate_schedule": "exp"}, "no usable rate"),
        ({"learning_rate_schedule": "manual", "learning_rate_args": "5:1,3:2"}, "rising counts"),
        ({"learning_method": "adam"}, r"learning_method=AdamOptimizer\(\)"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            line(**settings)
    with pytest.raises(ArgumentError, match="no buffer of type 14.*getParameterTypes"):
        config = line(learning_method=p.AdamOptimizer())
        parameter = machine_of(config).getParameter(0)
        swig_paddle.ParameterOptimizer.create(config.opt_config).update(
            parameter.getBufs(), parameter.getConfig()
        )
