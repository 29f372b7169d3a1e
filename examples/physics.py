"""Solve u'' = -π² sin(πx), with u(0) = u(1) = 0, by a physics-informed net in float64.

The net sees no value of the solution, sin(πx): its cost is the equation's squared residual. Run it
with `--float32` to see where rounding stops it. It needs the extra `optax`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from oarlock import infer, parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

# Before the topology is made, since that fixes the dtypes.
jax.config.update("jax_enable_x64", "--float32" not in sys.argv)


def u(params, x):
    # The factor makes any weights meet the boundary conditions.
    return x * (1 - x) * (jnp.tanh(params["w"] * x + params["b"]) @ params["v"])


def loss(params, batch):
    curvature = jax.vmap(jax.grad(jax.grad(lambda x: u(params, x))))(batch["x"])
    return jnp.square(curvature + np.pi**2 * jnp.sin(np.pi * batch["x"]))


def predict(params, batch):
    return jax.vmap(lambda x: u(params, x))(batch["x"])


rng = np.random.default_rng(0)
params = {"w": rng.normal(0, 2, 32), "b": rng.normal(0, 1, 32), "v": rng.normal(0, 0.1, 32)}
model = topology.from_function(loss, params, {"x": data_type.array(())}, predict=predict)
pool = parameters.create(model)

# L-BFGS needs the same cost at each step, so every batch is the whole grid.
batches = [{"x": np.linspace(0, 1, 64)}] * 3000
SGDTrainer(optax.lbfgs(memory_size=100)).train(batches, model, pool, batch_size=None)

x = np.linspace(0, 1, 1001)
solution = infer(model, pool, x)
print(f"{solution.dtype}: largest error {np.abs(solution - np.sin(np.pi * x)).max():.1e}")
