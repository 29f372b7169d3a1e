"""The loop that a JAX user writes by hand: one jitted, donating step over batches on the device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import (
    EPSILON,
    RATE,
    channels_last,
    repeated,
    resnet_blocks,
    trimmed,
    weights_for_channels_last,
)


def dense(x, layer):
    return x @ layer["w"] + layer["b"]


def convolved(x, w, stride=1, padding=0):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, w, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layout
    )


def mlp(weights, statistics, x):
    for name in ("fc1", "fc2"):
        x = jax.nn.relu(dense(x, weights[name]))
    return x


def lenet(weights, statistics, x):
    for name in ("conv1", "conv2"):
        x = convolved(x, weights[name]["w"]) + weights[name]["b"]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jax.nn.relu(dense(x.reshape(len(x), -1), weights["fc1"]))


def lstm(weights, statistics, ids, lengths):
    def step(state, projected):
        h, c = state
        i, f, g, o = jnp.split(projected + h @ weights["state"]["w"], 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(ids), len(weights["state"]["w"])))
    projected = dense(weights["table"]["w"][ids.T], weights["lstm"])
    return jax.lax.scan(step, (zeros, zeros), projected)[1][lengths - 1, jnp.arange(len(ids))]


def bag(weights, statistics, ids, lengths):
    real = jnp.arange(ids.shape[1]) < lengths[:, None]
    return (weights["table"]["w"][ids] * real[:, :, None]).sum(axis=1) / lengths[:, None]


def resnet(weights, statistics, x):
    def unit(x, name, stride=1):
        layer = weights[name]
        x = convolved(x, layer["w"], stride, len(layer["w"]) // 2)
        mean = x.mean(axis=(0, 1, 2))
        variance = jnp.square(x).mean(axis=(0, 1, 2)) - jnp.square(mean)
        statistics[name] = 0.9 * statistics[name] + 0.1 * jnp.stack([mean, variance])
        return (x - mean) * (layer["scale"] * jax.lax.rsqrt(variance + EPSILON)) + layer["b"]

    x = jax.nn.relu(unit(x, "stem"))
    for name, stride in resnet_blocks(weights):
        y = unit(jax.nn.relu(unit(x, f"{name}_a", stride)), f"{name}_b")
        x = jax.nn.relu(y + (x if stride == 1 else unit(x, f"{name}_skip", stride)))
    return x.mean(axis=(1, 2))


NETWORKS = {each.__name__: each for each in (mlp, lenet, lstm, bag, resnet)}


def initial_state(workload):
    weights, statistics = {}, {}
    for name, w in weights_for_channels_last(workload).items():
        weights[name], zeros = {"w": w}, np.zeros(w.shape[-1], np.float32)
        if name not in ("table", "state"):
            weights[name]["b"] = zeros
        if workload.model == "resnet" and w.ndim == 4:
            weights[name]["scale"], statistics[name] = zeros + 1, np.stack([zeros, zeros + 1])
    velocity = jax.tree.map(np.zeros_like, weights) if workload.momentum else None
    return jax.tree.map(jnp.array, (weights, velocity, statistics))


def ready_inputs(workload, x):
    if workload.image is None:
        # Each new width is a compile, and each padded step is wasted.
        return trimmed(x, multiple=8)
    return (x if workload.model == "mlp" else channels_last(x, workload.image),)


def prepare(workload, data):
    def cost_of(weights, statistics, inputs, labels):
        statistics = dict(statistics)
        logits = dense(NETWORKS[workload.model](weights, statistics, *inputs), weights["out"])
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)
        return -picked.mean(), statistics

    @partial(jax.jit, donate_argnums=0)
    def step(state, inputs, labels):
        weights, velocity, statistics = state
        differentiated = jax.value_and_grad(cost_of, has_aux=True)
        (cost, statistics), change = differentiated(weights, statistics, inputs, labels)
        if workload.momentum:
            change = velocity = jax.tree.map(
                lambda v, g: workload.momentum * v + g, velocity, change
            )
        weights = jax.tree.map(lambda w, each: w - RATE * each, weights, change)
        return (weights, velocity, statistics), cost

    state = initial_state(workload)
    ready = jax.device_put(
        [(ready_inputs(workload, x), labels) for x, labels in data.batches(workload.batch_size)]
    )

    def train(batches, clock):
        nonlocal state
        costs = []
        for inputs, labels in repeated(ready, batches):
            state, cost = step(state, inputs, labels)
            costs.append(cost)
        # Waiting once, and reading the costs off the clock, is this loop's best setting.
        jax.block_until_ready(state)
        clock.stop()
        return float(np.mean(jax.device_get(costs)))

    return train
