"""Averaging, freezing and precision, and what handlers can ask of a run."""

import copy

import jax
import numpy as np
import pytest

from oarlock import ArgumentError, DivergenceError, StaleEventError, parameters
from oarlock.parameters import ParameterPool
from oarlock.topology import data_type, from_function
from oarlock.trainer import (
    BeginTraining,
    CompleteTrainOneBatch,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.runtime import stopwatch
from oarlock.trainer.sgd import session_of
from tests.trainer.models import (
    B,
    W,
    assert_close,
    assert_identical,
    classifier,
    classifier_samples,
    cost_and_gradients,
    numpy_training,
    regression,
    regression_samples,
)


def plain(value, gradient):
    value -= 0.1 * gradient


def average_of(start, samples, decay):
    history = []
    numpy_training(
        plain,
        start,
        samples,
        after_batch=lambda _, weights: history.append({n: w.copy() for n, w in weights.items()}),
    )
    shares = decay ** np.arange(len(history))[::-1]
    return {name: np.average([each[name] for each in history], 0, shares) for name in start}


@pytest.mark.optimized
def test_an_average_is_tested_and_leaves_training_as_it_is(either_step):
    topology, pool = regression()
    samples, other, seen = regression_samples(80), ParameterPool(pool), []
    expected = average_of(pool, samples, 0.8)

    def handler(event):
        if isinstance(event, TestResult):
            seen.extend([event.cost, event.averaged_parameters])

    trainer = SGDTrainer(plain, ema=0.8)
    trainer.train(samples, topology, pool, 1, samples[:8], handler, 4)
    SGDTrainer(plain).train(samples, topology, other, batch_size=4)
    assert_identical(pool, other)
    assert_close(trainer.averaged(topology, pool), expected)
    assert_close(seen[1], expected)
    assert seen[0] == pytest.approx(cost_and_gradients(expected, samples[:8])[0], rel=1e-5)
    with pytest.raises(ArgumentError, match="no averaged weights"):
        trainer.averaged(topology, other)


def test_a_divergence_stays_out_of_the_average(either_step):
    topology, pool = regression()
    samples, trainer = regression_samples(60), SGDTrainer(plain, ema=0.5)
    expected = average_of(pool, samples[:20], 0.5)
    samples[21]["y"][0] = np.inf
    with pytest.raises(DivergenceError):
        trainer.train(samples, topology, pool, batch_size=4)
    assert_close(trainer.averaged(topology, pool), expected)


def test_frozen_parameters_stay_and_the_others_train():
    def all_but_bias(value, gradient, *, name):
        if name != B:
            plain(value, gradient)

    topology, pool = regression()
    start, samples = dict(pool), regression_samples()
    SGDTrainer(plain, freeze="*.wbias").train(samples, topology, pool, batch_size=4)
    assert_close(pool, numpy_training(all_but_bias, start, samples)[0])
    np.testing.assert_array_equal(pool[B], start[B])


def test_freezing_covers_statistics_and_decay_and_binds_a_resume(tmp_path):
    topology, pool = classifier(normalize=True)
    start, rule = dict(pool), optimizer.Momentum(0.1, weight_decay=0.1)
    data = classifier_samples(32), topology, pool
    SGDTrainer(rule, freeze=["_norm.*", "_hidden.w?"]).train(*data, checkpoint=tmp_path)
    moved = {name for name in pool if not np.array_equal(pool[name], start[name])}
    assert moved - {"_hidden.wbias"} == {W, B}
    with pytest.raises(ValueError, match="'_hidden.w0' is frozen in only one"):
        SGDTrainer(rule, freeze="_norm.*").train(*data, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"freeze": "out"}, "matches no whole parameter name.*_out.w0"),
        ({"freeze": "*"}, "leaves no parameter"),
        ({"freeze": [1]}, "freeze must be a pattern"),
        ({"ema": 1}, "ema"),
        ({"accumulate": 0}, "accumulate"),
        ({"precision": "float16"}, "bfloat16"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        SGDTrainer(plain, **options).train(regression_samples(), *regression())


def test_bfloat16_rounds_the_products_and_not_the_weights():
    def tiny(value, gradient):
        value -= 1e-4 * gradient

    topology, pool = regression()
    start, samples = dict(pool), regression_samples()
    expected, _ = numpy_training(tiny, start, samples)
    trainer = SGDTrainer(tiny, precision="bfloat16")
    trainer.train(samples, topology, pool, batch_size=4)
    # Changes this small would be lost in a bfloat16 weight. Its 8 bits bound their error.
    changes, exact = pool[W] - start[W], expected[W] - start[W]
    assert pool[W].dtype == np.float32
    assert 1e-4 < np.linalg.norm(changes - exact) / np.linalg.norm(exact) < 2**-6
    session = session_of(trainer, topology, pool)
    loss, state = session.parts[0].loss, session.get_state()
    batch = {"x": np.zeros((4, 4), "f"), "y": np.zeros((4, 3), "f")}
    traced = jax.make_jaxpr(lambda w: loss.forward(w, state, {}, batch).costs)(start)
    (product,) = [each for each in traced.eqns if each.primitive.name == "dot_general"]
    assert {str(each.aval.dtype) for each in product.invars} == {"bfloat16"}


def test_gradient_norms_come_on_request_and_before_clipping(either_step):
    topology, pool = regression()
    samples, start, events = regression_samples(), dict(pool), []

    def asking(event):
        if isinstance(event, BeginTraining):
            event.ask_for_gradient_norms()

    trainer = SGDTrainer(optimizer.Momentum(0.0), clip_norm=0.01)
    trainer.train(samples, topology, pool, event_handler=[asking, events.append], batch_size=4)
    batches = [each for each in events if isinstance(each, CompleteTrainOneBatch)]
    for at, event in enumerate(batches):
        cost, gradients = cost_and_gradients(start, samples[4 * at : 4 * at + 4])
        norms = {name: np.linalg.norm(each) for name, each in gradients.items()}
        assert (event.cost, event.gradient_norms) == (pytest.approx(cost), pytest.approx(norms))
    trainer.train(samples, topology, pool, event_handler=events.append, batch_size=4)
    with pytest.raises(ArgumentError, match="ask_for_gradient_norms"):
        _ = events[-3].gradient_norms


def test_a_handler_can_test_and_have_the_result_announced_even_as_it_stops():
    topology, pool = regression()
    samples, events = regression_samples(), []

    def handler(event):
        if isinstance(event, BeginTraining):
            event.at_exit(lambda: events.append("exit"))
            with pytest.raises(ArgumentError, match="no reader to test on"):
                event.test()
        if isinstance(event, CompleteTrainOneBatch) and event.step == 3:
            event.test(samples[:4], announce=True)
            raise StopTraining

    SGDTrainer(plain).train(samples, topology, pool, 1, None, [handler, events.append], 4)
    batch, result, _, last = events[-4:]
    assert (batch.step, result.pass_id, result.step, last) == (3, 0, 3, "exit")
    assert result.cost == pytest.approx(cost_and_gradients(pool, samples[:4])[0])
    with pytest.raises(StaleEventError):
        batch.test(samples)


def test_the_stopwatch_gives_each_moment_to_its_part(monkeypatch):
    class Clock:
        now = 0.0

        def time(self):
            return self.now

    clock, watches = Clock(), []

    def reader(seconds):
        for sample in regression_samples(8):
            clock.now += seconds
            yield sample

    def handler(event):
        if isinstance(event, BeginTraining):
            watches.append(event.watch_time())
        elif isinstance(event, CompleteTrainOneBatch):
            start, clock.now = clock.now, clock.now + 100
            for span in [(10, 20), (5, 35)]:
                times = [start + each for each in span]
                jax.monitoring.record_event_time_span("/jax/core/compile/test", *times)

    def train(handler):
        trainer.train(lambda: reader(1), topology, pool, 1, lambda: reader(3), handler, 4)

    (topology, pool), trainer = regression(), SGDTrainer(plain)
    train(None)
    monkeypatch.setattr(stopwatch, "time", clock)
    train(handler)
    clock.now += 1000
    expected = {"reader": 8, "compile": 60, "step": 0, "handlers": 140, "test": 24, "checkpoint": 0}
    assert watches[0].seconds == expected


def test_the_averages_are_tested_at_the_step_that_training_has_reached():
    model = from_function(
        lambda w, batch, step: step + w * batch["x"], 0.0, {"x": data_type.array(())}
    )
    pool, trainer = parameters.create(model), copy.deepcopy(SGDTrainer(optimizer.Adam(), ema=0.5))
    trainer.train([0.0] * 3, model, pool, batch_size=1)
    assert trainer.test([0.0], model, trainer.averaged(model, pool)).cost == 3
