"""Batch norm's moving statistics under the trainer's options."""

import itertools

import numpy as np
import pytest

from oarlock import DataError, DivergenceError, parameters, readers
from oarlock.topology import data_type, from_function, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.trainer.models import assert_close, assert_identical, classifier, classifier_samples

SAMPLES = classifier_samples(12)


def test_the_statistics_are_averaged_as_the_weights_are(either_step):
    (model, pool), seen = classifier(normalize=True), []

    def note(event):
        if isinstance(event, EndIteration):
            seen.append(dict(event.parameters))

    trainer = SGDTrainer(optimizer.Adam(0.1), ema=0.5)
    trainer.train(SAMPLES, model, pool, batch_size=4, event_handler=note)
    expected = {name: np.average([it[name] for it in seen], 0, [1, 2, 4]) for name in pool}
    assert_close(trainer.averaged(model, pool), expected)


def test_a_batch_size_of_one_is_refused_before_any_step():
    model, pool = classifier(normalize=True)
    start = dict(pool)
    with pytest.raises(DataError, match=r"one sample.*'norm'.*freeze='_norm\.\*'"):
        SGDTrainer(optimizer.Adam()).train(SAMPLES, model, pool, batch_size=1)
    assert_identical(pool, start)
    SGDTrainer(optimizer.Adam(), freeze="_norm.*").train(SAMPLES, model, pool, batch_size=1)
    assert (pool["_out.w0"] != start["_out.w0"]).any()


@pytest.mark.parametrize("samples", [SAMPLES, lambda: itertools.cycle(SAMPLES)])
def test_ready_batches_of_one_are_refused(samples):
    with pytest.raises(DataError, match="Every batch has one sample"):
        SGDTrainer(optimizer.Adam()).train(readers.batch(samples, 1), *classifier(normalize=True))


def test_some_batches_of_one_are_trained_on():
    trainer, model, events = SGDTrainer(optimizer.Adam()), classifier(normalize=True), []
    trainer.train([SAMPLES[:1], SAMPLES[:4]], *model, batch_size=None)
    trainer.train(SAMPLES[:1], *model, event_handler=events.append)
    assert events[-1].step == 3


def test_a_batch_norm_that_feeds_no_cost_learns_its_statistics():
    x = layer.data("x", data_type.dense_vector(5))
    model = parse_network(layer.sum_cost(layer.fc(x, 1)), layer.batch_norm(x, name="aside"))
    pool = parameters.create(model)
    SGDTrainer(optimizer.Adam()).train(SAMPLES, model, pool)
    mean = np.mean([each["x"] for each in SAMPLES], axis=0)
    np.testing.assert_allclose(pool["_aside.w1"][0], 0.1 * mean, 1e-4)


def test_a_statistic_that_is_not_finite_for_one_step_is_a_divergence(either_step):
    def loss(w, batch, state):
        return w * batch["x"], 1 / batch["x"].mean()

    model = from_function(loss, 0.0, {"x": data_type.array(())}, state=1.0)
    trainer, samples = SGDTrainer(optimizer.Adam()), [1.0] * 9 + [0.0] + [1.0] * 9
    with pytest.raises(DivergenceError, match="step 10.*'state'"):
        trainer.train(samples, model, parameters.create(model), batch_size=1)
