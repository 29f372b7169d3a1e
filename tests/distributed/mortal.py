"""A user's script that resumes, and whose last process meets the fate FATE at step STEP."""

import json
import os
import signal
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    os.environ["JAX_DEFAULT_PRNG_IMPL"] = "rbg"

import jax

from oarlock import distributed, readers
from oarlock.trainer import BeginTraining, Checkpoints, CompleteTrainOneBatch, SGDTrainer
from tests.trainer import models

SAMPLES = models.regression_samples(60)


def equation(value, gradient, velocity):
    velocity[:] = 0.5 * velocity - 0.05 * gradient
    value += velocity


def main(fate="", step="0"):
    distributed.initialize()
    assert jax.config.jax_default_prng_impl == "rbg", "JAX was imported before the script began."
    record = {"steps": []}

    def note(event):
        if isinstance(event, BeginTraining | CompleteTrainOneBatch):
            record["steps"].append(event.step)
            Path(f"{distributed.rank()}.json").write_text(json.dumps(record))
        is_last = distributed.rank() == distributed.world_size() - 1
        if is_last and isinstance(event, CompleteTrainOneBatch) and event.step == int(step):
            if fate == "raise":
                raise KeyError("no such key")
            if fate == "SIGKILL":
                while not list(Path("run").glob("checkpoint-*")):
                    time.sleep(0.05)
            os.kill(os.getpid(), getattr(signal, fate))

    topology, pool = models.regression()
    SGDTrainer(equation, devices="all").train(
        readers.shard(SAMPLES),
        topology,
        pool,
        event_handler=note,
        batch_size=4,
        checkpoint=Checkpoints("run", every=2),
        progress=True,
    )
    record |= {"weights": {name: each.tolist() for name, each in pool.items()}}
    Path(f"{distributed.rank()}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
