"""The training scripts that `benchmarks.kills` kills. Importing this starts no JAX backend."""

import hashlib
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from oarlock import distributed, parameters, readers, topology
from oarlock.distributed.joining import connect
from oarlock.distributed.membership import LOOPBACK, Membership
from oarlock.topology import data_type, layer
from oarlock.trainer import Checkpoints, EndIteration, Objective, SGDTrainer, optimizer

PASSES, SAVE_EVERY = 4, 3
INPUTS = {"pixel": data_type.array(64), "label": data_type.integer_value(10)}
DIGITS = list(readers.datasets.digits("train")())


def jitter(sample, rng):
    return {**sample, "pixel": sample["pixel"] + rng.normal(0, 0.1, 64)}


def augmented(part=lambda whole: whole):
    return readers.buffered(readers.xmap_readers(jitter, part(readers.shuffle(DIGITS, 500)), 2), 64)


@dataclass
class Script:
    model: Any
    trainer: SGDTrainer
    reader: Any = field(default_factory=lambda: readers.shuffle(DIGITS, 500))
    tests: Any = None


def classifier(*widths):
    hidden = layer.data("pixel", data_type.dense_vector(64))
    for at, width in enumerate(widths):
        hidden = layer.fc(hidden, width, name=f"base{at}", act="relu")
    hidden = layer.dropout(layer.batch_norm(layer.fc(hidden, 128), act="relu"), 0.3)
    label = layer.data("label", data_type.integer_value(10))
    return topology.parse_network(layer.classification_cost(layer.fc(hidden, 10), label))


def layers():
    """Dropout and batch norm, with shuffling and augmentation on threads."""
    return Script(classifier(), SGDTrainer(optimizer.Adam()), augmented())


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(64, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs)
        self.drop, self.out = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.norm(self.hidden(x)))))


def flax():
    """An NNX module with dropout and batch statistics, under Optax with a schedule."""

    def loss(net, batch):
        return optax.softmax_cross_entropy_with_integer_labels(net(batch["pixel"]), batch["label"])

    rule = optax.adamw(optax.cosine_decay_schedule(0.01, 200))
    return Script(topology.from_nnx(loss, Net(nnx.Rngs(0)), INPUTS), SGDTrainer(rule))


def objectives():
    """A GAN, whose generator is updated at every other step."""

    def judged(params, images):
        return jnp.tanh(images @ params["critic"]["hidden"]) @ params["critic"]["out"]

    def fake(params, batch, key):
        return jax.random.normal(key, (len(batch["pixel"]), 8)) @ params["generator"]

    def critic(params, batch, key):
        real, made = judged(params, batch["pixel"]), judged(params, fake(params, batch, key))
        return jax.nn.softplus(-real) + jax.nn.softplus(made)

    def generator(params, batch, key):
        return jax.nn.softplus(-judged(params, fake(params, batch, key)))

    def drawn(*shape):
        return np.random.default_rng(shape).normal(0, 0.1, shape).astype(np.float32)

    params = {"critic": {"hidden": drawn(64, 32), "out": drawn(32)}, "generator": drawn(8, 64)}
    losses = {"critic": critic, "generator": generator}
    parts = [
        Objective("critic", optimizer.Adam(), only="critic.*"),
        Objective("generator", optax.adam(0.001), only="generator", every=2),
    ]
    model = topology.from_function(losses, params, {"pixel": INPUTS["pixel"]})
    return Script(model, SGDTrainer(parts))


def accumulation():
    """Windows of four batches, so most saves are inside one. All readers share np.random."""

    def noisy(samples):
        return lambda: (jitter(samples[n], np.random) for n in np.random.permutation(len(samples)))

    np.random.seed(0)
    trainer = SGDTrainer(optimizer.Adam(), accumulate=4, ema=0.9)
    tests = {"dev": noisy(DIGITS[:64]), "other": noisy(DIGITS[64:128])}
    return Script(classifier(), trainer, noisy(DIGITS), tests)


def frozen():
    """A small head on a frozen base of 1.2 MB."""
    return Script(classifier(512, 512), SGDTrainer(optimizer.Adam(), freeze="_base*"))


def processes():
    """Each reads its own shard."""
    trainer = SGDTrainer(optimizer.Adam(), devices="all")
    return Script(classifier(), trainer, augmented(readers.shard))


def s3():
    """As `layers`, in a bucket."""
    return layers()


def train(name, folder, keep, parent, log, *, place, caches):
    """Be one start of a script, which sends `parent` each step, and at last what it ends with."""
    os.dup2(output := os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
    os.dup2(output, 2)
    warnings.simplefilter("error", UserWarning)
    # A kill could leave half an entry in JAX's cache, so only starts that are spared write to it.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if caches else 1e9)
    port, rank, size = place
    if size > 1:
        connect(Membership(LOOPBACK, port, rank, size, rank, size))

    def report(event):
        if isinstance(event, EndIteration) and distributed.is_root():
            parent.send(event.step)

    script = globals()[name]()
    model, trainer, pool = script.model, script.trainer, parameters.create(script.model)
    saves = Checkpoints(folder, every=SAVE_EVERY, keep=keep)
    trainer.train(
        script.reader, model, pool, PASSES, script.tests, report, checkpoint=saves, progress=False
    )
    ending = {"weights": dict(pool), "optimizer state": trainer.optimizer_state(model, pool)}
    if name == "accumulation":
        ending["averages"] = dict(trainer.averaged(model, pool))
    if distributed.is_root():
        ending["saved weights"] = dict(parameters.load(folder))
    parent.send({what: digest(arrays) for what, arrays in ending.items()})
    # No process of several may end before the others, so the parent ends them all.
    parent.recv()


def digest(tree):
    total = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(leaf)
        assert np.isfinite(array).all(), path
        total.update(f"{path} {array.dtype} {array.shape}".encode() + array.tobytes())
    return total.hexdigest()
