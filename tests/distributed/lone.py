"""A small sharded run that goes quiet early, for scenarios in which one process acts alone."""

import faulthandler
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock import parameters
from oarlock.distributed import rank, side_channel, world_size
from oarlock.distributed.processes import WORLD
from oarlock.distributed.progress import Stage
from oarlock.trainer import (
    BeginIteration,
    EndIteration,
    SGDTrainer,
    optimizer,
)
from oarlock.trainer.runtime.lockstep import Lockstep
from tests.distributed import cases
from tests.distributed.cases import VECTORS, assert_same_weights

Lockstep.calm_steps_needed = 2
SCENARIOS, RUN = {}, SimpleNamespace()
TOPOLOGY, W, SAMPLES = cases.dense(width=48), "_hidden.w0", VECTORS[:24] * 2
IS_LAST = rank() == world_size() - 1
# The processes are quiet at the last two of these events, and not at the first two.
END, BEGIN = (EndIteration, 5), (BeginIteration, 6)
PLACES = (BeginIteration, 1), (EndIteration, 1), END, BEGIN


def scenario(function):
    def with_deadline():
        faulthandler.dump_traceback_later(240, exit=True)
        wanted()
        function()
        faulthandler.cancel_dump_traceback_later()

    SCENARIOS[function.__name__] = with_deadline


def collective(devices, width=1):
    """A jitted sum over those devices, of an array from earlier. No hook hears of it."""
    mesh, row = Mesh(np.array(devices), "all"), np.ones((1, width), "f")
    shape, sharding = (len(devices), width), NamedSharding(mesh, P("all"))
    ones = jax.make_array_from_callback(shape, sharding, lambda _: row)
    total = jax.jit(lambda each: each.sum(0), out_shardings=NamedSharding(mesh, P()))
    sync_global_devices("compile")
    return lambda: total(ones)


def train(*handlers, samples=SAMPLES, rate=0.1, checkpoint=None, read_ahead=32, **where):
    pool, where = parameters.create(TOPOLOGY), {"devices": "all", "shard_weights": True} | where
    RUN.pool, RUN.trainer = pool, SGDTrainer(optimizer.Momentum(rate, 0.5), ema=0.5, **where)

    def handle(event):
        for each in handlers:
            each(event)

    RUN.trainer.train(
        samples, TOPOLOGY, pool, 1, None, handle, 6, checkpoint=checkpoint, read_ahead=read_ahead
    )
    return pool


def averaged():
    return dict(RUN.trainer.averaged(TOPOLOGY, RUN.pool))


@cache
def wanted():
    """On one device, the weights and their averages after each number of steps."""
    found = {0: (dict(parameters.create(TOPOLOGY)), None)}

    def note(event):
        if isinstance(event, EndIteration):
            found[event.step] = dict(event.parameters), averaged()

    train(note, devices=1, shard_weights=False)
    return found


def read(event):
    weights, averages = wanted()[event.step - isinstance(event, BeginIteration)]
    assert_same_weights(dict(event.parameters), weights)
    if averages:
        assert_same_weights(averaged(), averages)


def assert_sound(pool):
    assert_same_weights(dict(pool), wanted()[8][0])


def fill(event):
    event.parameters.get_parameter(W)[...] = 0.25


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.01)


def wait_until_begun(other):
    """Until that process is inside the quiet step."""
    last_event = WORLD.peers.progress.position._replace(left_out=1)
    while not side_channel.ask(WORLD.peers.addresses[other], ["stage", last_event, Stage.GONE_ON]):
        time.sleep(0.01)
    time.sleep(0.1)


def overwrite(event=None):
    RUN.pool[W] = np.full((16, 48), 0.25)


def add_one(event):
    event.parameters[W] += 1
