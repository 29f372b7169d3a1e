"""A step that fails leaves the weights of the batch before it."""

import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock
from oarlock import parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.metrics import Transfer
from oarlock.trainer.runtime import preflight
from oarlock.trainer.runtime.executor import Executor
from tests.trainer.models import OwnPool, regression, regression_samples

GOOD = [{"x": np.full((3, 1), at + 1.0)} for at in range(3)]


def quadratic_in_length():
    def loss(params, batch):
        x = batch["x"][0][..., 0] * params["w"]
        return jnp.sort(x[:, :, None] * x[:, None, :], axis=-1)[:, :, -1].mean(1)

    inputs = {"x": data_type.dense_vector_sequence(1)}
    return topology.from_function(loss, {"w": np.ones(1)}, inputs)


def trained(model, *parts, rule=None):
    trainer, pool = SGDTrainer(rule or optimizer.Adam(0.1)), parameters.create(model)
    for samples in parts:
        trainer.train(samples, model, pool, batch_size=1)
    return trainer, pool


def test_a_batch_too_large_for_the_machine_is_named_and_training_can_go_on():
    model, too_long = quadratic_in_length(), [{"x": np.ones((2**20, 1))}]
    trainer, pool = trained(model)
    with pytest.raises(oarlock.OutOfMemoryError) as raised:
        trainer.train(GOOD + too_long, model, pool, batch_size=1)
    raised.match(r"pass 0, batch 3 \(step 4\), which has 1 sample, padded to 1,048,576 steps")
    raised.match(r"needs [\d,.]+ GiB")
    assert pool["w"] == trained(model, GOOD)[1]["w"] != 1
    trainer.train(GOOD, model, pool, batch_size=1)
    assert pool["w"] == trained(model, GOOD, GOOD)[1]["w"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_memory_that_goes_after_a_shape_has_run_is_missed_before_the_step():
    import resource

    model, samples = quadratic_in_length(), [{"x": np.ones((4096, 1))}] * 2
    (trainer, pool), before = trained(model), resource.getrlimit(resource.RLIMIT_AS)

    def take_memory(event):
        if isinstance(event, EndIteration) and event.cost:
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used - (1 << 28), before[1]))

    try:
        with pytest.raises(oarlock.OutOfMemoryError, match="step 2"):
            trainer.train(samples, model, pool, event_handler=take_memory, batch_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert pool["w"] == trained(model, samples[:1])[1]["w"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.parametrize("step", [1, 3])
def test_an_allocation_that_gets_past_the_check_costs_no_small_state(monkeypatch, step):
    import resource

    model, long = quadratic_in_length(), [{"x": np.ones((2**14, 1))}]
    samples = [*GOOD[: step - 1], *long * 3]
    (trainer, pool), before = trained(model), resource.getrlimit(resource.RLIMIT_AS)

    def take_memory(needs, *_, **__):
        if needs > 1 << 30:
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29), before[1]))

    monkeypatch.setattr(preflight, "_lack", take_memory)
    try:
        with pytest.raises(oarlock.OutOfMemoryError, match=f"step {step}.*16,384 steps.*as they"):
            trainer.train(samples, model, pool, batch_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert pool["w"] == trained(model, *[GOOD[: step - 1]] * (step > 1))[1]["w"]


def test_a_small_state_outlives_a_fault_that_shows_some_steps_later():
    fetch, transfers = Transfer.fetch, []

    def failing(transfer):
        if any(transfer is each for each in transfers[2:]):
            raise jax.errors.JaxRuntimeError("INTERNAL: the device is gone")
        return fetch(transfer)

    def handler(event):
        if isinstance(event, EndIteration):
            transfers.append(event._report.transfer)

    model, samples = quadratic_in_length(), [{"x": np.full((64, 1), at + 1.0)} for at in range(9)]
    trainer, pool = trained(model)
    with mock.patch.object(Transfer, "fetch", failing), pytest.raises(Exception, match="step 3"):
        trainer.train(samples, model, pool, event_handler=handler, batch_size=1)
    assert len(transfers) > 3
    trainer.train(samples[2:], model, pool, batch_size=1)
    assert pool["w"] == trained(model, samples)[1]["w"]


def test_an_accelerator_is_asked_how_much_it_has_left():
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 5 << 30, "bytes_in_use": 3 << 30})
    with (
        mock.patch.object(preflight, "is_cpu", lambda: False),
        mock.patch.object(jax, "local_devices", lambda: [device]),
    ):
        assert preflight._lack(1 << 30, (), is_first=True) is None
        assert "needs 3.0 GiB" in preflight._lack(3 << 30, (), is_first=True)


def test_memory_that_the_last_step_is_still_freeing_is_waited_for(monkeypatch):
    answers = iter(["leaves 1 GiB", "leaves 2 GiB", None])
    monkeypatch.setattr(preflight, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(preflight, "_lack_now", lambda needs: next(answers))
    assert preflight._lack(3 << 30, (), is_first=True) is None


def refuse_seven(x):
    if np.any(np.asarray(x) == 7):
        raise KeyError("seven")
    return x


@pytest.mark.parametrize("own_pool", [False, True])
def test_a_callback_that_raises_in_the_loss_costs_no_weights(own_pool):
    def loss(params, batch):
        x = jax.pure_callback(refuse_seven, batch["x"], batch["x"], vmap_method="expand_dims")
        return (params["w"] * x - 1) ** 2

    model = topology.from_function(loss, {"w": np.zeros(())}, {"x": data_type.array(())})
    trainer, pool = trained(model)
    pool = OwnPool(pool) if own_pool else pool
    with pytest.raises(Exception, match=r"(?s)seven.*batch 6 \(step 7\), which has 1 sample"):
        trainer.train(np.arange(1.0, 10).tolist(), model, pool, batch_size=1)
    trainer.train([1.0], model, pool, batch_size=1)
    assert pool.get_parameter("w") == trained(model, np.arange(1.0, 7).tolist(), [1.0])[1]["w"]


def test_a_callback_that_raises_in_a_rule_is_put_down_to_its_own_batch(either_step):
    def update(gradients, count, params=None):
        count = jax.pure_callback(refuse_seven, count, count + 1)
        return jax.tree.map(lambda each: -0.1 * each, gradients), count

    rule = optax.GradientTransformation(lambda params: jnp.zeros(()), update)
    (model, pool), samples = regression(), regression_samples(12)
    with pytest.raises(Exception, match=r"(?s)seven.*\(step 7\)"):
        SGDTrainer(rule).train(samples, model, pool, batch_size=1)
    expected = trained(model, samples[:6], rule=optax.sgd(0.1))[1]
    np.testing.assert_allclose(pool["_out.w0"], expected["_out.w0"], rtol=1e-6)


def test_a_device_that_fails_in_mid_step_never_leaves_wrong_weights(either_step):
    fetch, broken = Transfer.fetch, []

    def failing(transfer):
        if broken and not isinstance(transfer._numbers[0], np.ndarray):
            raise jax.errors.JaxRuntimeError("INTERNAL: the device is gone")
        return fetch(transfer)

    def handler(event):
        if isinstance(event, EndIteration):
            broken.extend([None] * (event.step == 3))
            assert event.cost > 0 and event.parameters["_out.w0"].any()

    (model, pool), samples = regression(), regression_samples(6)
    trainer, expected = SGDTrainer(optimizer.Adam(0.1)), trained(model, samples[:2])[1]
    with mock.patch.object(Transfer, "fetch", failing), pytest.raises(Exception, match="step 3"):
        trainer.train(samples, model, pool, event_handler=handler, batch_size=1)
    if Executor.speculates:
        np.testing.assert_array_equal(pool["_out.w0"], expected["_out.w0"])
    else:
        with pytest.raises(oarlock.OarlockError, match="freed"):
            pool["_out.w0"]
        pool.update(parameters.create(model))
        trainer.train(samples[:2], model, pool, batch_size=1)
        np.testing.assert_array_equal(pool["_out.w0"], expected["_out.w0"])
