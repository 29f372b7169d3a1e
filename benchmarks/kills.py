"""Send SIGKILL to a training process at random moments, and check that no run is lost.

Each run is started again after every kill until it ends, and its weights must then be identical
to those of a run that was never killed. It saves every few batches, so many kills hit a save.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, optimizer

PASSES = 10


def train(folder):
    pixel = layer.data("pixel", data_type.dense_vector(64))
    label = layer.data("label", data_type.integer_value(10))
    hidden = layer.dropout(layer.batch_norm(layer.fc(pixel, 256), act="relu"), 0.3)
    topology = parse_network(layer.classification_cost(layer.fc(hidden, 10), label))

    def augment(sample, rng):
        return {**sample, "pixel": sample["pixel"] + rng.normal(0, 0.1, 64)}

    def report(event):
        if isinstance(event, EndIteration):
            print(event.step, flush=True)

    shuffled = readers.shuffle(readers.datasets.digits("train"), 500)
    reader = readers.buffered(readers.xmap_readers(augment, shuffled, 2), 64)
    trainer, pool = SGDTrainer(optimizer.Adam()), parameters.create(topology)
    options = Checkpoints(folder, every=3, keep=2)
    trainer.train(reader, topology, pool, PASSES, None, report, checkpoint=options, progress=False)


def start(folder, cache):
    # With JAX's cache of compiled steps, a restart is soon training again.
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-W", "error", "-m", "benchmarks.kills", "--train", str(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, **settings})


def was_killed(child, chance):
    """Kill one start in five while it is still starting, and the others while they train."""
    with child:
        if chance.random() < 0.2:
            time.sleep(chance.uniform(0, 2))
        else:
            # Waiting for batches, and not for a time, gets past compiling on any machine.
            for _ in range(chance.randint(1, 40)):
                child.stdout.readline()
            time.sleep(chance.uniform(0, 0.01))
        child.kill()
    if child.returncode > 0:
        sys.exit("A restarted run failed.")
    return child.returncode < 0


def finish(child):
    child.communicate()
    if child.returncode:
        sys.exit("A run failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", metavar="FOLDER", help="be the training process")
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    chance, kills, in_a_save, runs, places = random.Random(options.seed), 0, 0, 0, set()
    with tempfile.TemporaryDirectory() as scratch:
        cache, unbroken = Path(scratch, "cache"), Path(scratch, "unbroken")
        finish(start(unbroken, cache))
        expected = parameters.load(unbroken)
        while kills < options.kills:
            runs += 1
            folder = Path(scratch, f"run-{runs}")
            while kills < options.kills and was_killed(start(folder, cache), chance):
                kills += 1
                in_a_save += any(folder.glob(".checkpoint-*"))
                places.add((runs, newest_step(folder)))
                if newest_step(folder) == newest_step(unbroken):
                    break
            finish(start(folder, cache))
            found = parameters.load(folder)
            if not all(np.array_equal(found[name], expected[name]) for name in expected):
                sys.exit(f"Run {runs} ended with other weights than the unbroken one.")
    print(f"{kills} kills left {len(places)} different checkpoints to resume from.")
    print(f"After {in_a_save} of them, the folder held an unfinished save or removal.")
    print(f"All {runs} runs ended bit-identical to the unbroken one.")
    return None


def newest_step(folder):
    return max((int(each.name.split("-")[-1]) for each in folder.glob("checkpoint-*")), default=0)


if __name__ == "__main__":
    main()
