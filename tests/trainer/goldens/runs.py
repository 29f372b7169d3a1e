"""Small runs, one for each way through the step, whose results a release has recorded in `kept/`.

They use documented names alone. With that release first on the path, this records them:

    python tests/trainer/goldens/runs.py FOLDER
"""

import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

from oarlock import parameters, topology
from oarlock.compat.paddle import optimizer as paddle
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import Checkpoints, EndIteration, EndPass, SGDTrainer, StopTraining, optimizer

STOPPED_AT = 8

_DRAW = np.random.default_rng(0)
SAMPLES = [
    {"x": x, "ids": _DRAW.integers(200, size=3).tolist(), "label": int(x[:3].argmax())}
    for x in _DRAW.standard_normal((24, 5), "f")
]


def classified(hidden):
    label = layer.data("label", data_type.integer_value(3))
    out = layer.fc(hidden, 3, act="softmax", name="out")
    return parse_network(layer.classification_cost(out, label, name="cost"))


def dense(**attributes):
    x = layer.data("x", data_type.dense_vector(5))
    hidden = layer.fc(x, 4, act="tanh", name="hidden", param_attr=attr.Param(**attributes))
    return classified(layer.dropout(layer.batch_norm(hidden, name="norm"), 0.2, name="drop"))


def table(**attributes):
    ids = layer.data("ids", data_type.integer_value_sequence(200))
    rows = layer.embedding(ids, 2, name="rows", param_attr=attr.Param(**attributes))
    return classified(layer.pooling(rows, "avg", name="mean"))


def function():
    def loss(params, batch, state):
        mean = 0.9 * state["mean"] + 0.1 * batch["x"].mean(0)
        logits = jnp.tanh(batch["x"] - mean) @ params["w"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]), {
            "mean": mean
        }

    inputs = {"x": data_type.array(5), "label": data_type.integer_value(3)}
    state = {"mean": np.zeros(5)}
    return topology.from_function(loss, {"w": np.zeros((5, 3))}, inputs, state=state)


def on_the_host(value, gradient, velocity):
    velocity[:] = 0.5 * velocity + gradient
    value -= 0.1 * velocity / max(1, float(np.abs(velocity).max()))


RUNS = {
    "adam": lambda: (dense(), SGDTrainer(optimizer.Adam(0.01), seed=3)),
    "attributes": lambda: (
        dense(learning_rate=0.5, l2_rate=0.1, l1_rate=0.01, gradient_clipping_threshold=0.05),
        SGDTrainer(optimizer.Momentum(0.1, 0.9), clip_norm=0.5, freeze="_out.wbias"),
    ),
    "window": lambda: (dense(), SGDTrainer(optimizer.RMSProp(0.01), accumulate=4, ema=0.9)),
    "host": lambda: (dense(learning_rate=2), SGDTrainer(on_the_host, accumulate=3)),
    "optax": lambda: (dense(), SGDTrainer(optax.adam(0.01))),
    "muon": lambda: (dense(), SGDTrainer(optax.contrib.muon(0.01))),
    "paddle": lambda: (dense(), SGDTrainer(paddle.AdaGrad(learning_rate=0.01), reduction="sum")),
    "bag": lambda: (table(), SGDTrainer(optimizer.Momentum(0.5))),
    "rows": lambda: (table(), SGDTrainer(optimizer.AdaGrad(0.1))),
    "sparse": lambda: (table(sparse_update=True), SGDTrainer(optimizer.Adam(0.1), accumulate=3)),
    "function": lambda: (function(), SGDTrainer(optax.adamw(0.05))),
}


def run(name, checkpoint=None, stop=None):
    """The weights after two passes of six batches, and the costs of the batches and passes."""
    (model, trainer), costs = RUNS[name](), []
    pool = parameters.create(model)

    def handler(event):
        if isinstance(event, EndIteration | EndPass):
            costs.append(event.cost)
            if event.step == stop:
                raise StopTraining

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The update equation on_the_host runs on the host")
        trainer.train(SAMPLES, model, pool, 2, None, handler, 4, checkpoint=checkpoint)
    return {**pool, "costs": np.array(costs)}


if __name__ == "__main__":
    for each in RUNS:
        folder = Path(sys.argv[1]) / each
        run(each, Checkpoints(folder, keep=1), STOPPED_AT)
        parameters.ParameterPool(run(each)).save(folder / "results.safetensors")
