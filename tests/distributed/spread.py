"""Scenarios for two processes of two devices, whose weights are sharded across the processes."""

import json
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock import DivergenceError, infer, parameters, readers
from oarlock.base.shards import LazyArray
from oarlock.distributed import is_root, rank
from oarlock.distributed.processes import WORLD
from oarlock.distributed.serving import Holders
from oarlock.parameters.checkpoints import list_checkpoints
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, from_function
from oarlock.trainer import EndIteration, SGDTrainer, StopTraining, optimizer
from oarlock.trainer.runtime.lockstep import Lockstep
from oarlock.trainer.runtime.preflight import CheckedJit
from tests.backend.accelerators import on_an_accelerator, strays_in
from tests.distributed import cases
from tests.distributed.cases import VECTORS, assert_same_weights
from tests.trainer import models

Lockstep.calm_steps_needed = 2
SCENARIOS = {}
# The axis "model" leads from one process to the other, and so the devices are not in their order.
MESH = Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
PATTERNS = {"_hidden.w0": P(None, "model"), "_hidden.wbias": P("model"), "_out.w0": P("model")}
ON_THE_MESH = {"devices": MESH, "shard_weights": PATTERNS}
EVERYWHERE = {"devices": "all", "shard_weights": True}
TOPOLOGY, W = cases.dense(width=4096), "_hidden.w0"


def scenario(function):
    SCENARIOS[function.__name__] = function


def train(where, handler=None, stop=None, checkpoint=None, samples=VECTORS[:24], **options):
    def handle(event):
        if isinstance(event, EndIteration):
            if handler:
                handler(event)
            if event.step == stop:
                raise StopTraining

    pool = parameters.create(TOPOLOGY)
    trainer = SGDTrainer(optimizer.Adam(0.001, epsilon=0.01), ema=0.5, **where, **options)
    reader = samples if where["devices"] == 1 else readers.shard(samples)
    trainer.train(reader, TOPOLOGY, pool, 1, None, handle, 4, checkpoint=checkpoint)
    return pool, trainer


def alone(*arguments, **options):
    return train({"devices": 1}, *arguments, **options)


def format_of(folder):
    return json.loads((list_checkpoints(Path(folder))[-1] / "manifest.json").read_text())["format"]


@scenario
def initial_values_are_made_in_shards_and_are_those_of_one_process():
    pool = parameters.create(TOPOLOGY)
    assert isinstance(store_of(pool).peek(W), LazyArray)
    with mock.patch("oarlock.base.ranks._place", (0, 1)):
        whole = parameters.create(TOPOLOGY)
    models.assert_identical(pool, whole)
    SGDTrainer(optimizer.Adam(), **ON_THE_MESH).train(VECTORS, TOPOLOGY, pool, 0)
    assert store_of(pool).offered[0][W].addressable_data(0).shape == (16, 2048)
    models.assert_identical(pool, whole)


@scenario
def a_checkpoint_moves_between_meshes_and_opens_in_one_process():
    if is_root():
        alone(stop=1, checkpoint="moving")
    train(ON_THE_MESH, stop=2, checkpoint="moving")
    with (
        mock.patch.object(WORLD, "gather", side_effect=AssertionError),
        mock.patch.object(Holders, "part", side_effect=AssertionError),
    ):
        train(EVERYWHERE, stop=4, checkpoint="moving")
    assert format_of("moving") == 3
    WORLD.all_gather("both have looked")
    if is_root():
        assert_same_weights(parameters.load("moving"), alone(stop=4)[0])
        (pool, trainer), (wanted, other) = alone(checkpoint="moving"), alone()
        assert_same_weights(pool, wanted)
        assert_same_weights(trainer.averaged(TOPOLOGY, pool), other.averaged(TOPOLOGY, wanted))


@scenario
def a_resume_is_exact_with_a_window_and_frozen_weights_and_with_no_shared_disk():
    options = {"accumulate": 2, "freeze": W}
    wanted = dict(train(ON_THE_MESH, **options)[0])
    for folder, stored_as in [
        ("shared", 3),
        (f"own-{rank()}", 2),
        (Path("url").absolute().as_uri(), 3),
    ]:
        train(ON_THE_MESH, stop=3, checkpoint=folder, **options)
        models.assert_identical(train(ON_THE_MESH, checkpoint=folder, **options)[0], wanted)
        assert not is_root() or format_of(folder.rpartition("/")[2]) == stored_as
    assert not Path("own-1").exists()
    assert len(list(Path("shared").glob("frozen-*"))) == 1


@scenario
def one_process_reads_and_writes_in_a_handler():
    def halve(event):
        if event.step == 4:
            event.parameters[W] *= 0.5

    pool, trainer = train(ON_THE_MESH, None if is_root() else halve)
    if is_root():
        found = dict(pool), infer(TOPOLOGY, pool, VECTORS[:3]), trainer.averaged(TOPOLOGY, pool)
        wanted, other = alone(halve)
        assert_same_weights(found[0], wanted)
        np.testing.assert_allclose(found[1], infer(TOPOLOGY, wanted, VECTORS[:3]), 1e-4)
        assert_same_weights(found[2], other.averaged(TOPOLOGY, wanted))


@scenario
def the_root_reads_while_the_other_is_at_a_barrier():
    read = []

    def look(pool):
        read.append(pool[W] if is_root() else None)
        sync_global_devices("read")

    look(train(ON_THE_MESH, lambda event: event.step == 4 and look(event.parameters))[0])
    if is_root():
        np.testing.assert_allclose(read, [alone(stop=4)[0][W], alone()[0][W]], 1e-4, 1e-5)


@scenario
def a_divergence_names_its_cause():
    samples = [*VECTORS[:17], {**VECTORS[0], "x": np.full(16, np.nan)}, *VECTORS[:6]]
    with pytest.raises(DivergenceError, match="step 5.*field 'x'"):
        train(ON_THE_MESH, samples=samples, checkpoint="diverged")
    assert_same_weights(parameters.load("diverged/rescued-step-4.safetensors"), alone(stop=4)[0])


@scenario
def an_overflow_in_one_shard_alone_halts_all():
    inputs, start = {"x": data_type.array((512,))}, {"w": np.ones(512, "f")}
    model = from_function(lambda params, batch: batch["x"] @ params["w"], start, inputs)
    patterns = {"devices": MESH, "shard_weights": {"w": P("model")}}
    for where, column, rule in [
        (patterns, 0, optimizer.Momentum(1e20, 0)),
        (EVERYWHERE, 511, optimizer.Momentum(1e20, 0)),
        # Here only the optimizer's state overflows.
        (patterns, 511, optimizer.AdaGrad(0.1)),
    ]:
        rows, pool = np.zeros((24, 512), "f"), parameters.create(model)
        rows[17, column] = 1e25
        with pytest.raises(DivergenceError, match="step 5"):
            SGDTrainer(rule, **where).train([{"x": it} for it in rows], model, pool, batch_size=4)
        assert (pool["w"] == 1).all()


@scenario
def a_function_starts_from_arrays_that_were_made_in_shards():
    def start():
        return {"net": {"up": jax.random.normal(jax.random.key(0), (16, 8))}}

    def trained(params, **where):
        def loss(params, batch):
            return jnp.tanh(batch["x"] @ params["net"]["up"]).sum(axis=1)

        model = from_function(loss, params, {"x": data_type.dense_vector(16)})
        pool = parameters.create(model)
        SGDTrainer(optax.sgd(0.1, 0.5), **where).train(VECTORS[:8], model, pool, 2)
        return model.trained(pool)["net"]

    spec = P(None, "model")
    params = jax.jit(start, out_shardings=NamedSharding(MESH, spec))()
    found = trained(params, devices=MESH, shard_weights={"*.up": spec})
    assert_same_weights(found, trained(start(), devices=1))


@scenario
def the_step_lowers_for_accelerators():
    def lowering(checked, *arguments, **options):
        raise KeyError(strays_in(checked.jitted, *arguments))

    with (
        on_an_accelerator(),
        mock.patch.object(CheckedJit, "ready", lowering),
        pytest.raises(KeyError, match=r"^\[\]"),
    ):
        train(ON_THE_MESH, clip_norm=1)


@scenario
def the_root_saves_after_the_others_have_finished():
    pool, _ = train(ON_THE_MESH)
    if is_root():
        time.sleep(0.5)
        pool.save("last.safetensors")
        assert_same_weights(parameters.load("last.safetensors"), alone()[0])


if __name__ == "__main__":
    cases.play(SCENARIOS)
