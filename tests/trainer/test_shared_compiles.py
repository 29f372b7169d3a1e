"""Trainers share compiled steps, where that can change no result."""

import gc
import weakref

import jax
import optax
import pytest

from oarlock import parameters
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, from_function
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.sgd import session_of
from tests.trainer.models import (
    assert_close,
    counting_compiles,
    numpy_training,
    regression,
    regression_samples,
)

SAMPLES = regression_samples(8)


def descent(rate):
    return lambda value, gradient: value - rate * gradient


def trained(trainer, samples=SAMPLES, handler=None):
    topology, pool = regression()
    trainer.train(samples, topology, pool, batch_size=4, event_handler=handler)
    return pool


@pytest.mark.parametrize("make", [optimizer.Momentum, descent])
def test_a_sweep_over_the_rate_and_the_seed_compiles_once(make, either_step):
    trained(SGDTrainer(make(0.2), clip_norm=100))
    for seed, rate in enumerate([0.1, 0.01], 1):
        with counting_compiles() as compiles:
            pool = trained(SGDTrainer(make(rate), seed=seed, clip_norm=100))
        assert compiles() == 0
        assert_close(pool, numpy_training(descent(rate), regression()[1], SAMPLES)[0])


def test_a_new_trainer_sees_what_its_own_functions_close_over():
    settings = {}
    rule = optax.sgd(lambda count: settings["rate"])

    def gradient(loss, params, batch, key):
        return jax.value_and_grad(lambda p: settings["rate"] * loss(p, batch).mean())(params)

    for settings["rate"] in (0.1, 0.01):
        expected = numpy_training(descent(settings["rate"]), regression()[1], SAMPLES)[0]
        assert_close(trained(SGDTrainer(rule)), expected)
        assert_close(trained(SGDTrainer(optimizer.Momentum(1), gradient=gradient)), expected)


def test_a_short_batch_sees_the_optax_schedule_that_the_others_saw():
    settings, samples = {"rate": 0.1}, SAMPLES[:6]

    def change(event):
        settings["rate"] += isinstance(event, EndIteration)

    pool = trained(SGDTrainer(optax.sgd(lambda count: settings["rate"])), samples, change)
    assert_close(pool, numpy_training(descent(0.1), regression()[1], samples)[0])


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_new_trainer_sees_a_change_that_a_small_batch_would_hide(by_callback):
    settings = {"count": 30}

    def loss(w, batch):
        count = min(settings["count"], len(batch["x"]))
        if by_callback:
            return w * jax.pure_callback(lambda x: count + x, batch["x"], batch["x"])
        return w * (count + batch["x"])

    model = from_function(loss, 0.0, {"x": data_type.array(())})
    for settings["count"] in (30, 40):
        pool = parameters.create(model)
        SGDTrainer(optimizer.Momentum(1)).train([0.0] * 64, model, pool, batch_size=64)
        assert pool["params"] == -settings["count"]


def test_a_pool_and_its_state_go_at_once_when_they_are_dropped():
    trainer = SGDTrainer(optimizer.Adam())
    gc.disable()
    try:
        pool = trained(trainer, handler=lambda event: None)
        kept = [store_of(pool), session_of(trainer, regression()[0], pool)]
        references = list(map(weakref.ref, kept))
        del pool, kept
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()
