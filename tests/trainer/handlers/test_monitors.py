import contextlib
import math
from types import SimpleNamespace

import numpy as np
import optax
import pytest

from oarlock import ArgumentError, parameters
from oarlock.trainer import (
    BeginIteration,
    Checkpoints,
    EndIteration,
    EndPass,
    EndTraining,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.handlers import (
    EarlyStopping,
    EvaluateEvery,
    History,
    ReduceOnPlateau,
    SaveBest,
    on,
)
from tests.trainer.handlers.runs import (
    HELD_OUT,
    SAMPLES,
    Killed,
    Witness,
    raise_at,
    result,
    run,
    trainer_of,
)
from tests.trainer.models import assert_close, assert_identical, classifier

# Learning the training labels makes the cost of these rise.
WRONG = [{**sample, "label": (sample["label"] + 1) % 3} for sample in SAMPLES[:8]]


def stops_at(stopper, values, name="cost"):
    for at, value in enumerate(values):
        try:
            stopper(result(value, at) if name == "cost" else result(0.0, at, **{name: value}))
        except StopTraining:
            return at
    return None


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"patience": 2}, [3, 2, 2, 1, 1.5, 1, 0], 5),
        ({"patience": 1}, [3, 2, 1], None),
        ({"patience": 2, "min_delta": 0.5}, [3, 2.7, 2.4, 2.2, 2], 4),
        ({"patience": 2}, [math.nan, 1, -math.inf, math.nan], 3),
        ({"patience": 1, "mode": "max"}, [1, 2, 1], 2),
        ({"patience": 1, "monitor": "chunk.F1-score"}, [1, 2, 1], 2),
        ({"patience": 1, "monitor": "classification_error"}, [2, 1, 2], 2),
    ],
)
def test_when_early_stopping_stops(options, values, expected):
    assert stops_at(EarlyStopping(**options), values, options.get("monitor", "cost")) == expected


def results_of(witness):
    return [(cost, step) for kind, step, cost, _ in witness.rows if kind == "test"]


@pytest.mark.parametrize("wrap", [lambda handler: handler, on(TestResult)])
def test_a_stopped_run_has_its_best_weights_and_stays_stopped(wrap, tmp_path):
    def script(patience=2):
        stopper, witness = EarlyStopping(patience=patience, restore_best=True), Witness()
        pool = run([wrap(stopper), witness], 20, test=WRONG, checkpoint=tmp_path)
        assert stopper.stopped
        return pool, stopper, witness

    pool, stopper, witness = script()
    assert (stopper.best, stopper.best_step) == min(results_of(witness))
    assert witness.rows[-1][1] == stopper.best_step + 10
    assert_identical(pool, run([], stopper.best_step // 5))

    again, _, witness = script()
    assert witness.rows == []
    assert_identical(again, pool)
    assert results_of(script(patience=3)[2])[0][1] == stopper.best_step + 15


def test_the_last_pass_of_a_stopped_run_is_announced():
    events = []
    run([EarlyStopping(patience=1), events.append], 20, test=WRONG)
    assert [type(each) for each in events[-3:]] == [TestResult, EndPass, EndTraining]
    assert events[-1].stopped and events[-1].step < 100


def test_short_calls_stop_where_one_call_does_and_a_new_run_starts_afresh():
    stopper, (topology, pool), trainer = EarlyStopping(patience=2), classifier(), trainer_of()
    for _ in range(20):
        trainer.train(SAMPLES, topology, pool, 1, WRONG, stopper, 4)
    assert stopper.stopped
    assert_identical(run(stopper, 20, test=WRONG), pool)


@pytest.mark.parametrize("error", [Killed, StopTraining])
@pytest.mark.parametrize("rate", [0.2, optimizer.Warmup(0.2, 4)])
def test_a_run_cut_anywhere_makes_the_same_decisions(error, rate, tmp_path):
    def script(folder, *extra):
        rule, history = optimizer.Momentum(rate), History()
        handlers = [
            EvaluateEvery(3),
            ReduceOnPlateau(rule, factor=0.5, patience=1, cooldown=1),
            EarlyStopping(patience=6, restore_best=True),
            SaveBest(folder / "best.safetensors"),
            history,
        ]
        checkpoint = Checkpoints(folder / "run", every=3)
        pool = run([*handlers, *extra], 20, rule=rule, test=WRONG, checkpoint=checkpoint)
        rates, tests = history.batches["learning_rate"], history.tests["step"]
        return pool, parameters.load(folder / "best.safetensors"), list(rates), list(tests)

    pool, best, rates, tests = script(tmp_path / "unbroken")
    assert_identical(best, pool)
    last = len(rates)
    assert rates[-1] <= 0.05 and last < 50
    places = [(EndIteration, 4), (TestResult, 6), (BeginIteration, 7), (TestResult, 10)]
    for at, place in enumerate([*places, (EndPass, 10), (EndIteration, last), (TestResult, last)]):
        with contextlib.suppress(Killed):
            script(tmp_path / str(at), raise_at(error, *place))
        resumed = script(tmp_path / str(at))
        assert resumed[2:] == (rates, tests), place
        assert_identical(resumed[0], pool)
        assert_identical(resumed[1], best)


def test_save_best_saves_the_weights_that_were_tested(tmp_path):
    topology, pool = classifier()
    saver, witness = SaveBest(path := tmp_path / "best.safetensors"), Witness()
    trainer = SGDTrainer(optimizer.Momentum(0.2), ema=0.5)
    trainer.train(SAMPLES, topology, pool, 4, WRONG, [saver, witness], 4)
    assert (saver.best, saver.best_step) == min(results_of(witness)) and saver.best_step < 20
    assert trainer_of().test(WRONG, topology, parameters.load(path), 4).cost == saver.best


def test_the_training_figures_can_be_watched(tmp_path):
    saver = SaveBest(tmp_path / "a.safetensors", source="train")
    run([saver, history := History()], test=None)
    assert saver.best == history.passes["cost"].min()
    with pytest.warns(UserWarning, match="EarlyStopping saw no test result"):
        run(EarlyStopping(), test=None)


def test_evaluate_every_tests_between_batches_and_changes_nothing():
    pool = run([EvaluateEvery(2, HELD_OUT), witness := Witness()], 1, test=None)
    assert_identical(pool, run([], 1))
    topology, _ = classifier()
    expected = [
        (trainer_of().test(HELD_OUT, topology, run([], 1, samples=SAMPLES[: 4 * n]), 4).cost, n)
        for n in (2, 4)
    ]
    assert results_of(witness) == expected


def test_a_second_test_at_one_step_does_not_count():
    stopper = EarlyStopping(patience=1)
    run([EvaluateEvery(5), stopper], 2, test=SAMPLES)
    assert not stopper.stopped and stopper.best_step == 10


def test_results_count_by_updates_when_gradients_accumulate():
    # Five batches make updates at steps 4 and 5, the latter after that step's own test.
    stopper, witness, (topology, pool) = EarlyStopping(patience=1), Witness(), classifier()
    trainer = SGDTrainer(optimizer.Momentum(0.1), accumulate=4)
    trainer.train(SAMPLES, topology, pool, 1, SAMPLES, [EvaluateEvery(1), stopper, witness], 4)
    assert not stopper.stopped and (stopper.best, 5) == results_of(witness)[-1]


def on_the_host(value, gradient, velocity):
    velocity[:] = 0.5 * velocity + (gradient if np.isfinite(gradient).all() else 0)
    value -= 0.2 * velocity


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("equation", [optax.sgd(0.2, 0.5), on_the_host])
def test_an_equation_without_a_rate_is_slowed_as_a_rule_is_and_resumes(equation, tmp_path):
    trainer = SGDTrainer(equation)

    def script(*extra, checkpoint=None):
        plateau, (topology, pool) = ReduceOnPlateau(equation, factor=0.5, patience=1), classifier()
        trainer.train(
            SAMPLES, topology, pool, 4, WRONG, [plateau, *extra], 4, checkpoint=checkpoint
        )
        return pool, plateau.scale

    pool, scale = script()
    rule = optimizer.Momentum(0.2, 0.5)
    assert_close(pool, run(ReduceOnPlateau(rule, factor=0.5, patience=1), 4, rule=rule, test=WRONG))
    assert scale == rule.learning_rate / 0.2 <= 0.25
    script(raise_at(StopTraining, EndIteration, 17), checkpoint=tmp_path)
    assert_identical(script(checkpoint=tmp_path)[0], pool)


def rates_after(costs, rate=1.0, **options):
    rule, rates = SimpleNamespace(learning_rate=rate), []
    plateau = ReduceOnPlateau(rule, factor=0.5, **options)
    for step, cost in enumerate(costs):
        plateau(result(cost, step))
        rates.append(rule.learning_rate(2) if callable(rate) else rule.learning_rate)
    return rates


def test_when_the_rate_is_reduced():
    assert rates_after([3, 3, 3, 2, 2, 2, 2, 2], patience=2) == [1, 1, 0.5, 0.5, 0.5] + [
        0.25
    ] * 2 + [0.125]
    assert rates_after([1] * 5, patience=1, cooldown=2) == [1, 0.5, 0.5, 0.5, 0.25]
    assert rates_after([1] * 4, patience=1, min_rate=0.3) == [1, 0.5, 0.3, 0.3]
    assert rates_after([1] * 2, patience=1, min_rate=2) == [1, 1]
    assert rates_after([1] * 4, lambda step: step / 2, patience=1, min_rate=0.2) == [
        1,
        0.5,
        0.25,
        0.2,
    ]


@pytest.mark.parametrize(("given", "expected"), [(1.0, 0.1), (0.7, 0.7)])
def test_the_rate_of_any_object_is_resumed_unless_the_script_changed_it(given, expected):
    first = ReduceOnPlateau(SimpleNamespace(learning_rate=1.0), patience=1)
    first(result(1.0, 1))
    first(result(1.0, 2))
    second = ReduceOnPlateau(rule := SimpleNamespace(learning_rate=given), patience=1)
    second.load_state_dict(first.state_dict())
    assert rule.learning_rate == expected


def test_the_best_of_another_figure_is_not_resumed():
    (first := EarlyStopping())(result(0.1, 1))
    (second := EarlyStopping("auc")).load_state_dict(first.state_dict())
    assert first.best == 0.1 and second.best is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EarlyStopping("score"), "Pass mode='min' or mode='max'"),
        (lambda: EarlyStopping(5), "monitor must be 'cost' or"),
        (lambda: EarlyStopping(patience=0), "patience must be"),
        (lambda: EarlyStopping("auc")(result(1.0, 1, error=1.0)), "There is no metric 'auc'"),
        (lambda: SaveBest("best.pt"), "ends in .safetensors"),
        (lambda: ReduceOnPlateau("cost"), "first needs a rule from trainer.optimizer"),
        (lambda: ReduceOnPlateau(print, min_rate=0.1), "cannot keep to min_rate"),
        (lambda: run(ReduceOnPlateau(optimizer.Momentum(0.1))), "Give the same object to both"),
        (lambda: ReduceOnPlateau(optimizer.Adam(0.1), factor=1), "factor must be"),
        (lambda: run(EvaluateEvery(2), test=None), "reader"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_an_undefined_metric_uses_up_no_patience():
    stopper = EarlyStopping("auc", patience=1)
    stopper(result(1.0, 1, auc=0.7))
    with pytest.warns(UserWarning, match="'auc', which is undefined"):
        stopper(result(1.0, 2, auc=np.nan))
    with pytest.raises(StopTraining):
        stopper(result(1.0, 3, auc=0.6))
