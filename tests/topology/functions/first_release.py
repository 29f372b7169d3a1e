"""A script whose files in kept/ were written by the first release, with `write(folder)`.

kept/x64 is from `train_in_x64(1, folder)`.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from oarlock import parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, StopTraining, optimizer

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(12, 2)
PARAMS = {"w": np.float32([0.5, -1]), "half": np.ones(2, jnp.bfloat16)}
STATE = {
    "seen": -(2**24) - 1,
    "key": jax.random.key(3),
    "odd": np.array([False, True]),
    "small": np.int8(-3),
    "mean": np.zeros(2, np.float16),
}


def predict(params, batch, state):
    return batch["x"] @ (params["w"] * params["half"]) + state["seen"] % 7 + state["odd"][0]


def loss(params, batch, state):
    key, own = jax.random.split(state["key"])
    noise = jax.random.uniform(own, (len(batch["x"]),))
    later = {
        "seen": state["seen"] + len(noise),
        "key": key,
        "odd": ~state["odd"],
        "small": state["small"] - 1,
        "mean": 0.5 * state["mean"] + batch["x"].max(axis=0),
    }
    return (predict(params, batch, state) - noise) ** 2, later


def model():
    inputs = {"x": data_type.array(2)}
    return topology.from_function(loss, PARAMS, inputs, predict=predict, state=STATE)


def train(model, pool, folder=None, stop=None):
    """Each batch's cost."""
    costs = []

    def handler(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            if event.step == stop:
                raise StopTraining

    trainer, saves = (
        SGDTrainer(optimizer.Momentum(0.05, 0.5)),
        folder and Checkpoints(folder, keep=1),
    )
    trainer.train(list(X), model, pool, 2, None, handler, 4, checkpoint=saves)
    return costs


def train_in_x64(passes, folder=None):
    """The weights and the state."""

    def loss(w, batch, state):
        return (batch["x"] @ w - batch["n"]) ** 2, state + 1

    with jax.enable_x64(True):
        inputs = {"x": data_type.array(2), "n": data_type.array((), "int64")}
        made = topology.from_function(loss, np.ones(2), inputs, state=2**40 + 1)
        pool, samples = parameters.create(made), [([0.1 * n, 0.2 * n], n) for n in range(8)]
        saves = folder and Checkpoints(folder, keep=1)
        trainer = SGDTrainer(optimizer.Adam(0.1))
        trainer.train(samples, made, pool, passes, batch_size=4, checkpoint=saves)
        return jax.tree.map(np.asarray, made.trained(pool))


def write(folder):
    from oarlock import infer

    made = model()
    unbroken = train(made, parameters.create(made))
    train(made, pool := parameters.create(made), Path(folder, "run"), stop=1)
    pool.save(Path(folder, "weights.safetensors"))
    figures = {
        "unbroken": unbroken,
        "inferred": infer(made, pool, list(X)).tolist(),
        "tested": SGDTrainer(optimizer.Adam()).test(list(X), made, pool).cost,
        "trained_on": train(made, pool),
    }
    Path(folder, "figures.json").write_text(json.dumps(figures) + "\n")
