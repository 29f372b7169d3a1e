"""A run with sharded weights, of which one process is killed at PLACE in its second save."""

import os
import signal
import sys
from unittest import mock

import jax

from oarlock import distributed, parameters, readers
from oarlock.trainer import Checkpoints, SGDTrainer, optimizer
from oarlock.trainer.checkpoints import disk, sharded
from tests.distributed import cases

TOPOLOGY = cases.dense(width=64)


def train(folder, steps=7, **where):
    pool = parameters.create(TOPOLOGY)
    SGDTrainer(optimizer.Adam(0.01, epsilon=0.01), **where).train(
        readers.shard(cases.VECTORS[: 4 * steps]),
        TOPOLOGY,
        pool,
        batch_size=4,
        checkpoint=folder and Checkpoints(folder, every=1, keep=1),
    )
    return pool


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main(place):
    calls = []
    chunks, write, remove = sharded.weights_chunks, disk._write, disk._remove

    def is_second(here, fits):
        calls.extend([here] * (here == place and fits))
        return here == place and fits and len(calls) == 2

    def cut_short(arrays):
        dies = is_second("shards", not distributed.is_root())
        for at, chunk in enumerate(chunks(arrays)):
            yield die() if dies and at == 2 else chunk

    def writing(path, content):
        return (
            die() if is_second("manifest", path.name == "manifest.json") else write(path, content)
        )

    def removing(path):
        if place == "pruning" and path.name.endswith(".pruned"):
            next(path.glob("shards-*")).unlink()
            die()
        remove(path)

    with (
        mock.patch.object(sharded, "weights_chunks", cut_short),
        mock.patch.multiple(disk, _write=writing, _remove=removing),
    ):
        train("run", devices=jax.device_count(), shard_weights=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
