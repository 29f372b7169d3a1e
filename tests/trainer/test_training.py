"""What train() and test() compute."""

import gc
import threading
import weakref

import jax
import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError, parameters, readers
from oarlock.parameters.pool import store_of
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, EndPass, ITrainer, SGDTrainer, TestResult, optimizer
from tests.trainer.models import (
    B,
    OwnPool,
    W,
    assert_close,
    assert_identical,
    classifier,
    classifier_samples,
    counting_compiles,
    numpy_training,
    probabilities,
    regression,
    regression_samples,
)

pytestmark = pytest.mark.usefixtures("either_step")


def sgd(value, gradient):
    value -= 0.1 * gradient


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def test_weights_and_costs_match_a_numpy_loop_with_a_short_last_batch():
    topology, pool = regression()
    samples, events = regression_samples(203), []
    expected, costs = numpy_training(sgd, dict(pool), samples)
    trainer = SGDTrainer(sgd)
    with counting_compiles() as compiles:
        trainer.train(samples, topology, pool, event_handler=events.append, batch_size=4)
        assert compiles() == 2
    assert isinstance(trainer, ITrainer)
    assert_close(pool, expected)
    np.testing.assert_allclose([e.cost for e in of_type(events, EndIteration)], costs, rtol=2e-5)
    (end,) = of_type(events, EndPass)
    assert end.num_samples == 203
    assert end.cost == pytest.approx(np.average(costs, weights=[4] * 50 + [3]), rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_figures_do_not_depend_on_the_batch_size(batch_size):
    topology, pool = classifier(dropout=0.5)
    samples = classifier_samples()
    labels, p = [sample["label"] for sample in samples], probabilities(pool, samples)
    before = dict(pool)
    result = SGDTrainer(sgd).test(samples, topology, pool, batch_size)
    assert result.num_samples == 40
    assert result.cost == pytest.approx(-np.log(p[range(40), labels]).mean(), rel=1e-6)
    assert result.metrics == {"classification_error": np.mean(p.argmax(axis=1) != labels)}
    assert_identical(pool, before)


def test_the_test_reader_is_measured_after_each_pass():
    topology, pool = classifier()
    held_out, trainer, pairs = classifier_samples(11, seed=1), SGDTrainer(sgd), []

    def handler(event):
        if isinstance(event, TestResult):
            pairs.append((event, trainer.test(held_out, topology, event.parameters)))

    trainer.train(classifier_samples(), topology, pool, 3, held_out, handler)
    assert [event.pass_id for event, _ in pairs] == [0, 1, 2]
    assert pairs[2][0].cost < pairs[0][0].cost
    for event, again in pairs:
        assert (event.cost, event.metrics, event.num_samples) == (again.cost, again.metrics, 11)


def test_batch_norm_statistics_come_from_real_samples_and_training_alone():
    x = layer.data("x", data_type.dense_vector(4))
    y = layer.data("y", data_type.dense_vector(3))
    out = layer.fc(layer.batch_norm(x, name="norm", use_global_stats=False), 3)
    topology = parse_network(layer.square_error_cost(out, y))
    pool, samples = parameters.create(topology), regression_samples(11)
    SGDTrainer(sgd).train(samples, topology, pool, 1, regression_samples(5, seed=1), batch_size=8)
    mean, variance, xs = 0, 1, np.stack([sample["x"] for sample in samples])
    for batch in (xs[:8], xs[8:]):
        mean, variance = 0.9 * mean + 0.1 * batch.mean(0), 0.9 * variance + 0.1 * batch.var(0)
    np.testing.assert_allclose(pool["_norm.w1"][0], mean, rtol=1e-5)
    np.testing.assert_allclose(pool["_norm.w2"][0], variance, rtol=1e-5)


def test_a_second_call_continues_the_first_and_compiles_nothing():
    reader = readers.shuffle(classifier_samples(), 40)
    topology, whole = classifier(dropout=0.3, normalize=True)
    parts, steps = parameters.ParameterPool(whole), []
    SGDTrainer(optimizer.Adam(0.01)).train(reader, topology, whole, 3, reader, batch_size=6)

    trainer = SGDTrainer(optimizer.Adam(0.01))
    trainer.train(reader, topology, parts, 1, batch_size=6)
    with counting_compiles() as compiles:
        rebuilt, _ = classifier(dropout=0.3, normalize=True)
        trainer.train(reader, rebuilt, parts, 2, reader, steps.append, batch_size=6)
        assert compiles() == 0
    assert [event.step for event in of_type(steps, EndIteration)] == list(range(8, 22))
    assert_identical(parts, whole)


def test_another_pool_starts_afresh_and_is_not_kept_alive():
    trainer, samples = SGDTrainer(optimizer.Adam(0.01)), regression_samples()
    (topology, first), (_, second) = regression(), regression()
    trainer.train(samples, topology, first, batch_size=4)
    trainer.train(samples, topology, second, batch_size=4)
    assert_identical(first, second)
    alive = weakref.ref(store_of(first))
    del first
    gc.collect()
    assert alive() is None


def test_dropout_depends_on_the_seed_and_the_step():
    def costs(seed):
        events, batch = [], classifier_samples(8)
        trainer = SGDTrainer(optimizer.Momentum(0), seed=seed)
        trainer.train(batch * 6, *classifier(0.5), event_handler=events.append, batch_size=8)
        return [event.cost for event in of_type(events, EndIteration)]

    first = costs(0)
    assert costs(0) == first
    assert len({*first, *costs(1)}) == 12


def test_several_costs_add_up_with_their_coefficients():
    x = layer.data("x", data_type.dense_vector(4))
    y = layer.data("y", data_type.dense_vector(3))
    out = layer.fc(x, 3, name="out", bias_attr=attr.Param(initial_std=1))
    topology = parse_network([layer.square_error_cost(out, y, coeff=c) for c in (0.25, 0.75)], out)
    pool, events = parameters.create(topology), []
    expected, costs = numpy_training(sgd, dict(pool), regression_samples())
    SGDTrainer(sgd).train(regression_samples(), topology, pool, 1, None, events.append, 4)
    assert_close(pool, expected)
    np.testing.assert_allclose([e.cost for e in of_type(events, EndIteration)], costs, rtol=2e-5)


def test_weights_stay_on_the_device_between_calls():
    topology, pool = regression()
    trainer = SGDTrainer(sgd)
    trainer.train(regression_samples(), topology, pool)
    before = store_of(pool).get([W])[W]
    trainer.train(regression_samples(), topology, pool, num_passes=0)
    trainer.test(regression_samples(), topology, pool)
    assert isinstance(before, jax.Array)
    assert store_of(pool).get([W])[W] is before


def test_an_edit_before_training_counts_and_a_late_one_fails():
    topology, pool = regression()
    lent = pool.get_parameter(W)
    lent[:] = 0.5
    expected, _ = numpy_training(sgd, dict(pool), regression_samples())
    SGDTrainer(sgd).train(regression_samples(), topology, pool, batch_size=4)
    assert_close(pool, expected)
    with pytest.raises(ValueError, match="read-only"):
        lent[:] = 1


def test_a_users_own_pool_is_current_at_every_event():
    topology, start = regression()
    pool, seen, wanted = OwnPool(start), [], []

    def edit(step, weights):
        wanted.append(weights[W].copy())
        weights[W] *= 0.9
        weights[B] += 0.1

    def handler(event):
        if isinstance(event, EndIteration):
            seen.append(pool.arrays[W].copy())
            pool.arrays[W] *= 0.9
            event.parameters[B] += 0.1

    expected, _ = numpy_training(sgd, dict(start), regression_samples(), after_batch=edit)
    SGDTrainer(sgd).train(regression_samples(), topology, pool, 1, None, handler, 4)
    np.testing.assert_allclose(seen, wanted, rtol=2e-5, atol=2e-6)
    assert_close(pool.arrays, expected)


def test_training_in_a_thread_while_another_reads_the_pool():
    (topology, pool), (_, expected) = regression(), regression()
    samples = regression_samples(800)
    SGDTrainer(sgd).train(samples, topology, expected, batch_size=4)
    thread = threading.Thread(
        target=SGDTrainer(sgd).train, args=(samples, topology, pool, 1, None, None, 4)
    )
    thread.start()
    while thread.is_alive():
        assert np.isfinite(pool[W]).all()
        thread.join(0.001)
    assert_identical(pool, expected)


def test_a_model_with_only_static_parameters_is_left_alone():
    topology, pool = regression(attr.Param(is_static=True), attr.Param(is_static=True))
    before = dict(pool)
    SGDTrainer(sgd, clip_norm=1).train(regression_samples(), topology, pool)
    assert_identical(pool, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"train_data_reader": iter([])}, ArgumentError, "train_data_reader .* read only once"),
        ({"test_data_reader": 3}, ArgumentError, "test_data_reader must be"),
        ({"topology": "model.pbtxt"}, ArgumentError, "must be a ModelConfig"),
        ({"parameters": {}}, ArgumentError, "must be a parameter pool"),
        ({"parameters": parameters.ParameterPool({})}, ConfigError, "'_out.w0' is missing"),
        ({"parameters": OwnPool({W: np.ones((3, 4))})}, ConfigError, r"shape \(3, 4\).*\(4, 3\)"),
        ({"num_passes": -1}, ArgumentError, "num_passes must be"),
        ({"batch_size": 0}, ArgumentError, "batch_size must be"),
        ({"event_handler": "print"}, ArgumentError, "event_handler must be"),
        ({"event_handler": [print, lambda: None]}, ArgumentError, "event_handler must be"),
        ({"event_handler": lambda event: (yield)}, ArgumentError, "generator"),
        ({"data_types": {"x": data_type.dense_vector(5)}}, ConfigError, "'x'.*data_types gives"),
        (
            {"topology": parse_network(layer.data("x", data_type.dense_vector(4)))},
            ConfigError,
            "no cost",
        ),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_read(change, error, message):
    topology, pool = regression()
    arguments = {"train_data_reader": pytest.fail, "topology": topology, "parameters": pool}
    with pytest.raises(error, match=message):
        SGDTrainer(sgd).train(**{**arguments, **change})
