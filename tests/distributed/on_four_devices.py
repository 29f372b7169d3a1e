"""Scenarios for one process with four devices."""

import gc
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import ArgumentError, DivergenceError, infer, parameters
from oarlock.distributed import buckets
from oarlock.distributed.mesh import Layout, choose_mesh
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, from_function
from oarlock.trainer import CompleteTrainOneBatch, EndPass, SGDTrainer, StopTraining, optimizer
from tests.distributed import cases
from tests.distributed.cases import VECTORS, assert_same_weights
from tests.trainer import models

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


@scenario
def numpy_agrees_for_a_count_a_list_and_a_pool_of_the_users():
    def equation(value, gradient, velocity):
        velocity[:] = 0.5 * velocity - 0.05 * gradient
        value += velocity

    samples = models.regression_samples(12)
    for devices, kind in ((2, parameters.ParameterPool), (jax.devices()[1:], models.OwnPool)):
        topology, start = models.regression()
        pool = kind(dict(start))
        SGDTrainer(equation, devices=devices).train(samples, topology, pool, batch_size=4)
        found = {name: pool.get_parameter(name) for name in start}
        models.assert_close(found, models.numpy_training(equation, start, samples)[0])


@scenario
def each_device_computes_its_share_of_a_batch_that_does_not_divide():
    shares = []

    def loss(weights, batch):
        jax.debug.inspect_array_sharding(batch["x"], callback=shares.append)
        return (batch["x"] @ weights["w"]) ** 2

    topology = from_function(loss, {"w": np.ones(16, "f")}, {"x": data_type.dense_vector(16)})
    pool = parameters.create(topology)
    SGDTrainer(optimizer.Momentum(0.1), devices="all").train(VECTORS[:7], topology, pool)
    assert shares[-1].shard_shape((8, 16)) == (2, 16)
    x = np.stack([sample["x"] for sample in VECTORS[:7]])
    np.testing.assert_allclose(*pool.values(), 1 - 0.1 * 2 * x.T @ x.sum(1) / 7, 1e-4, 1e-5)


@scenario
def sharding_lowers_the_memory_of_each_device():
    def most_on_a_device(**options):
        held = Counter()

        def count(event):
            if isinstance(event, EndPass):
                gc.collect()
                parts = [part for array in jax.live_arrays() for part in array.addressable_shards]
                for device, _, size in {
                    (each.device, each.data.unsafe_buffer_pointer(), each.data.nbytes)
                    for each in parts
                }:
                    held[device] += size

        topology = cases.dense(width=4096)
        trainer = SGDTrainer(optimizer.Adam(), devices="all", **options)
        trainer.train(VECTORS[:8], topology, parameters.create(topology), event_handler=count)
        return max(held.values())

    whole, cut = most_on_a_device(), most_on_a_device(shard_weights=True)
    assert whole > 3 * 4 * 19 * 4096 and cut < 0.27 * whole, (whole, cut)


@scenario
def a_checkpoint_moves_between_numbers_of_devices_and_writes_count():
    topology = cases.dense()

    def train(stop_at=None, checkpoint=None, **options):
        def handler(event):
            if isinstance(event, CompleteTrainOneBatch):
                event.parameters["_hidden.w0"] = event.parameters["_hidden.w0"] * 0.9
                compiled.append(compiles())
                if event.step == stop_at:
                    raise StopTraining

        pool, trainer = parameters.create(topology), SGDTrainer(cases.momentum(), **options)
        compiled = []
        with models.counting_compiles() as compiles:
            trainer.train(VECTORS[:24], topology, pool, 2, None, handler, 8, checkpoint=checkpoint)
        assert "devices" not in options or compiled[0] == compiled[-1], "Only step 1 may compile."
        return pool

    expected = train()
    train(2, "run", devices="all", shard_weights=True)
    train(4, "run")
    pool = train(None, "run", devices=2)
    assert_same_weights(pool, expected)
    found, wanted = (infer(topology, each, VECTORS[:3], "out") for each in (pool, expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@scenario
def trainers_on_other_devices_take_turns_at_one_pool():
    topology, pool = models.regression()
    samples = models.regression_samples(20)
    expected, _ = models.numpy_training(lambda v, g: v - 0.1 * g, pool, samples)
    trainers = {n: SGDTrainer(optimizer.Momentum(0.1), devices=n) for n in (None, 2, 4)}
    for turn, devices in enumerate([4, None, 2, None, 4]):
        trainers[devices].train(samples[4 * turn : 4 * turn + 4], topology, pool)
        assert len(store_of(pool).get([models.W])[models.W].devices()) == (devices or 1)
    models.assert_close(pool, expected)


@scenario
def a_divergence_keeps_the_last_good_weights():
    topology, pool = models.regression()
    samples = models.regression_samples(8)
    expected, _ = models.numpy_training(lambda v, g: v - 0.1 * g, pool, samples[:4])
    samples[7]["x"] = np.full(4, np.nan, "f")
    with pytest.raises(DivergenceError, match="step 2.*field 'x'"):
        SGDTrainer(optimizer.Momentum(0.1), devices=4).train(samples, topology, pool, batch_size=4)
    models.assert_close(pool, expected)


@scenario
def sums_in_one_bucket_are_numpys():
    layout, random = Layout(choose_mesh("all")), np.random.default_rng(0)
    x, w = random.normal(size=(8, 8, 8)).astype("f"), random.normal(size=(8, 8)).astype("f")

    def sums(numpy, x):
        centred = x - x.sum(axis=0) / 8
        hidden = numpy.einsum("fg,btf->gtb", w, centred)
        outer = numpy.einsum("btf,gtb->fg", x, hidden)
        rows = x.reshape(64, 8)
        return [
            outer.transpose(1, 0) * 2,
            [each := rows.T @ rows, each.T],
            numpy.einsum("btf,btg->tfg", x, centred),
            hidden.sum(axis=(0, 2)),
            (x > 0).sum(axis=0),
            (x > 2).reshape(64, 8).T @ (x > 0).reshape(64, 8),
            x * abs(centred).sum(),
            # This only looks as if its first axis were the samples'.
            numpy.tensordot(w, w + x[0], 1).sum(axis=0),
        ]

    for largest in 1 << 18, 8:
        with mock.patch.object(buckets, "_LARGEST", largest):
            run = jax.jit(lambda x: buckets.in_one_bucket(layout, lambda it: sums(jnp, it), x))
            found = run(jax.device_put(x, layout.sample_sharding))
        for ours, wanted in zip(*map(jax.tree.leaves, (found, sums(np, x))), strict=True):
            assert ours.dtype.kind == wanted.dtype.kind
            np.testing.assert_allclose(ours, wanted, 1e-4, 1e-4)


@scenario
def bad_choices_are_refused():
    for devices, complaint in [
        (5, "only 4.*JAX_NUM_CPU_DEVICES=5"),
        (0, "at least 1"),
        (True, "whole number"),
        ("gpu", "'all', a count"),
        ([], "'all', a count"),
        ([0, 0], "must all differ"),
        ([4], "from 0 to 3"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            SGDTrainer(cases.momentum(), devices=devices)
    with pytest.raises(ArgumentError, match="Pass devices='all' too"):
        SGDTrainer(cases.momentum(), shard_weights=True)


if __name__ == "__main__":
    cases.play(SCENARIOS)
