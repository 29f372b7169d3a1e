"""The loop that a JAX user writes by hand: one jitted, donating step over ready batches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import MOMENTUM, RATE


def cost_of(weights, x, labels):
    convolutions = [name for name in ("conv1", "conv2") if name in weights]
    if convolutions:
        x = x.reshape(-1, 1, 28, 28)
    for name in convolutions:
        w, b = weights[name]
        x = jax.lax.conv(x, w, (1, 1), "VALID") + b[:, None, None]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    x = x.reshape(len(x), -1)
    for name in ("fc1", "fc2"):
        if name in weights:
            x = jax.nn.relu(x @ weights[name][0] + weights[name][1])
    logits = x @ weights["out"][0] + weights["out"][1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def step(weights, velocity, x, labels):
    cost, gradients = jax.value_and_grad(cost_of)(weights, x, labels)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    return jax.tree.map(lambda w, v: w - RATE * v, weights, velocity), velocity, cost


def prepare(workload, images, labels):
    """Returns a function that trains one pass and gives its batches' costs."""
    size, labels = workload.batch_size, labels.astype(np.int32)
    batches = [
        (images[at : at + size], labels[at : at + size]) for at in range(0, len(images), size)
    ]
    weights = jax.tree.map(jnp.array, workload.initial_weights())
    velocity = jax.tree.map(jnp.zeros_like, weights)

    def one_pass():
        nonlocal weights, velocity
        costs = []
        for x, y in batches:
            weights, velocity, cost = step(weights, velocity, x, y)
            costs.append(cost)
        # The loop never waits for a cost before the pass is over, which is its best setting.
        return jax.block_until_ready(costs)

    return one_pass
