"""Train on the digits with the step of DP-SGD: clip each sample's gradient, and add noise.

This shows the step, and gives no privacy guarantee. The usual accountants assume Poisson sampling,
and these batches are shuffled. The noise comes from the trainer's seed, which is no secret, through
a generator that is not cryptographic. The costs and metrics of events get no noise at all.

It needs the extra `optax`.
"""

import jax
import jax.numpy as jnp
import optax

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer

CLIP = 1.0  # the largest norm of one sample's gradient
NOISE = 1.0  # the noise's standard deviation, in units of CLIP


def clipped_and_noisy(loss, params, batch, key):
    def clipped(sample):
        single = jax.tree.map(lambda x: x[None], sample)
        cost, gradients = jax.value_and_grad(lambda p: loss(p, single)[0])(params)
        scale = CLIP / jnp.maximum(optax.tree.norm(gradients), CLIP)
        return cost, optax.tree.scale(scale, gradients)

    costs, gradients = jax.vmap(clipped)(batch)
    noise = optax.tree.random_like(key, params, jax.random.normal)
    noisy = jax.tree.map(lambda g, z: g.sum(axis=0) + NOISE * CLIP * z, gradients, noise)
    return costs.mean(), optax.tree.scale(1 / len(costs), noisy)


pixel = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
hidden = layer.fc(pixel, 32, act="tanh", name="hidden")
output = layer.fc(hidden, 10, act="softmax", name="output")
model = parse_network(layer.classification_cost(output, label))

# A short last batch would divide the same noise by fewer samples.
train = readers.batch(readers.shuffle(readers.datasets.digits("train"), 2048), 128, drop_last=True)
test = readers.datasets.digits("test")

for name, gradient in {"plain SGD": None, "clipped and noisy": clipped_and_noisy}.items():
    pool = parameters.create(model)
    trainer = SGDTrainer(optax.sgd(0.5), gradient=gradient)
    trainer.train(train, model, pool, num_passes=30)
    error = trainer.test(test, model, pool).metrics["classification_error"]
    print(f"{name}: test accuracy {1 - error:.1%}")
