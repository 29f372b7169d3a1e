"""Train a Flax Linen model and an Equinox model on the digits, and get each of them back.

It needs the extras `flax`, `equinox` and `optax`.
"""

import equinox as eqx
import jax
import numpy as np
import optax
from flax import linen

from oarlock import parameters, readers, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

inputs = {"pixel": data_type.array(64), "label": data_type.integer_value(10)}
train = readers.batch(readers.shuffle(readers.datasets.digits("train"), 2048), 32, drop_last=True)
test = list(readers.datasets.digits("test")())
images, labels = (np.array([sample[name] for sample in test]) for name in inputs)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def trained(model, transformation):
    pool = parameters.create(model)
    SGDTrainer(transformation).train(train, model, pool, num_passes=5)
    return model.trained(pool)


def report(library, scores):
    print(f"{library}: test accuracy {np.mean(np.asarray(scores).argmax(axis=1) == labels):.1%}")


class Classifier(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(32, name="body")(x)
        x = linen.relu(linen.BatchNorm(not train, momentum=0.9, name="norm")(x))
        return linen.Dense(10, name="head")(x)


def linen_loss(module, batch, training):
    return cross_entropy(module(batch["pixel"], train=training), batch["label"])


module = Classifier()
variables = jax.jit(module.init, static_argnums=2)(jax.random.key(0), images[:1], False)

# Optax sees the pytree of variables["params"], so its labels and masks go by that.
by_part = optax.multi_transform(
    {"adam": optax.adam(0.01), "sgd": optax.sgd(0.1)},
    {"body": "adam", "norm": "sgd", "head": "sgd"},
)
variables = trained(topology.from_linen(linen_loss, module, variables, inputs), by_part)
report("Linen", jax.jit(module.apply, static_argnums=2)(variables, images, False))


def equinox_loss(net, batch):
    return cross_entropy(jax.vmap(net)(batch["pixel"]), batch["label"])


net = eqx.nn.MLP(64, 10, width_size=32, depth=1, key=jax.random.key(0))
net = trained(topology.from_equinox(equinox_loss, net, inputs), optax.adam(0.01))
report("Equinox", jax.vmap(net)(images))
