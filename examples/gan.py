"""Train a GAN to draw points on a circle, with one objective for each of its two networks.

The run is saved in `gan-run`. Kill it at any moment and start it again: it ends with the same
weights, bit for bit.
"""

from itertools import pairwise

import jax
import numpy as np

from oarlock import infer, parameters, readers, topology
from oarlock.topology import data_type
from oarlock.trainer import Checkpoints, Objective, SGDTrainer, optimizer

rng = np.random.default_rng(0)


def init(*sizes):
    return [{"w": rng.normal(0, m**-0.5, (m, n)), "b": np.zeros(n)} for m, n in pairwise(sizes)]


def mlp(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.tanh(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def generate(params, batch, key):
    return mlp(params["generator"], jax.random.normal(key, (len(batch["point"]), 8)))


def critic_loss(params, batch, key):
    real = mlp(params["critic"], batch["point"])[:, 0]
    fake = mlp(params["critic"], generate(params, batch, key))[:, 0]
    return jax.nn.softplus(-real) + jax.nn.softplus(fake)


def generator_loss(params, batch, key):
    return jax.nn.softplus(-mlp(params["critic"], generate(params, batch, key))[:, 0])


params = {"critic": init(2, 64, 64, 1), "generator": init(8, 64, 64, 2)}
losses = {"critic": critic_loss, "generator": generator_loss}
model = topology.from_function(losses, params, {"point": data_type.array(2)}, predict=generate)
pool = parameters.create(model)

angles = rng.uniform(0, 2 * np.pi, 12800)
points = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.normal(2, 0.1, (12800, 1))
reader = readers.shuffle(readers.np_array(point=points), len(points))

objectives = [
    Objective("critic", optimizer.Adam(5e-3, beta1=0.5), only="critic.*"),
    Objective("generator", optimizer.Adam(5e-4, beta1=0.5), only="generator.*"),
]
trainer = SGDTrainer(objectives, ema=0.995)
checkpoint = Checkpoints("gan-run", every=250)
trainer.train(reader, model, pool, num_passes=20, batch_size=128, checkpoint=checkpoint)

# The generator takes only the number of rows from its input.
generated = infer(model, trainer.averaged(model, pool), points)
for name, (x, y) in {"real": points.T, "generated": generated.T}.items():
    radius, quadrants = np.hypot(x, y), np.bincount(2 * (x > 0) + (y > 0)) / len(x)
    print(
        f"{name}: radius {radius.mean():.2f} +/- {radius.std():.2f}, quadrants", quadrants.round(2)
    )
