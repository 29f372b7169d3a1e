"""Train a diffusion model (DDPM) on three labelled clouds of points, and sample from it.

Training averages the weights with `ema`. `predict` is the whole sampler, so `infer` turns labels
into points, and its `seed` picks the noise. It needs the extra `optax`.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from oarlock import infer, parameters, readers, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

MEANS = np.array([[-1.5, 0.0], [1.0, 1.0], [0.5, -1.5]])
DEVIATIONS = np.array([[0.2, 0.6], [0.5, 0.2], [0.3, 0.3]])

STEPS = 200
betas = jnp.linspace(1e-4, 0.08, STEPS)
signal = jnp.cumprod(1 - betas)  # the share of a point's variance that is left after each step


def predicted_noise(layers, x, t, label):
    phases = t[:, None] / STEPS * 2.0 ** jnp.arange(5)
    x = jnp.hstack([x, jnp.sin(phases), jnp.cos(phases), jax.nn.one_hot(label, 3)])
    for w, b in layers[:-1]:
        x = jax.nn.silu(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


def loss(layers, batch, key):
    point, (time_key, noise_key) = batch["point"], jax.random.split(key)
    t = jax.random.randint(time_key, len(point), 0, STEPS)
    noise = jax.random.normal(noise_key, point.shape)
    noisy = jnp.sqrt(signal[t, None]) * point + jnp.sqrt(1 - signal[t, None]) * noise
    return jnp.square(predicted_noise(layers, noisy, t, batch["label"]) - noise).mean(axis=1)


def sample(layers, batch, key):
    label = batch["label"]
    draws = jax.random.normal(key, (STEPS + 1, len(label), 2))

    def denoise(x, t):
        noise = predicted_noise(layers, x, jnp.full(len(x), t), label)
        mean = (x - betas[t] / jnp.sqrt(1 - signal[t]) * noise) / jnp.sqrt(1 - betas[t])
        return mean + (t > 0) * jnp.sqrt(betas[t]) * draws[t], None

    return jax.lax.scan(denoise, draws[STEPS], jnp.arange(STEPS), reverse=True)[0]


rng = np.random.default_rng(0)
shapes = itertools.pairwise([15, 64, 64, 2])
layers = [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in shapes]
inputs = {"point": data_type.array(2), "label": data_type.integer_value(3)}
model = topology.from_function(loss, layers, inputs, predict=sample)
pool = parameters.create(model)

labels = rng.integers(3, size=12800)
points = rng.normal(MEANS[labels], DEVIATIONS[labels])
reader = readers.shuffle(readers.np_array(point=points, label=labels), len(labels))

trainer = SGDTrainer(optax.adam(5e-3), ema=0.995)
trainer.train(reader, model, pool, num_passes=20, batch_size=128)
averaged = trainer.averaged(model, pool)

for label in range(3):
    drawn = infer(model, averaged, [{"label": label}] * 2048, seed=label)
    print(f"cloud {label}: mean", drawn.mean(axis=0).round(2), "for", MEANS[label], end=", ")
    print("deviation", drawn.std(axis=0).round(2), "for", DEVIATIONS[label])
