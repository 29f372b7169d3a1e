"""Models and options whose training on many devices must equal that on one."""

import json
import sys
import warnings
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pytest

from oarlock import distributed, parameters
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

RANDOM = np.random.default_rng(0)
VECTORS = [{"x": x, "label": int(x[0] > x[1])} for x in RANDOM.standard_normal((31, 16), "f")]
SENTENCES = [
    {
        "words": RANDOM.integers(400, size=length).tolist(),
        "tags": RANDOM.integers(40, size=2).tolist(),
        "label": int(RANDOM.integers(2)),
    }
    # Both batches pad to one shape, and so compile once.
    for length in [1, 5, 3, 2, 4, 5, 2, 4, 2, 5, 1, 5, 2, 3]
]


def dense(*, normalized=False, width=24):
    x = layer.data("x", data_type.dense_vector(16))
    label = layer.data("label", data_type.integer_value(2))
    hidden = layer.fc(x, width, act="tanh", name="hidden")
    if normalized:
        hidden = layer.dropout(layer.batch_norm(hidden, name="norm"), 0.25)
    out = layer.fc(hidden, 2, act="softmax", name="out")
    cost = layer.classification_cost(out, label)
    return parse_network(cost, evaluator.auc(out, label)) if normalized else parse_network(cost)


def sequences():
    words = layer.data("words", data_type.integer_value_sequence(400))
    tags = layer.data("tags", data_type.sparse_binary_vector(40))
    table = attr.Param("table", initial_std=1, sparse_update=True)
    last = layer.last_seq(layer.gru(layer.embedding(words, 4, param_attr=table), 4))
    out = layer.fc([last, tags], 2, act="softmax", name="out")
    label = layer.data("label", data_type.integer_value(2))
    return parse_network(layer.classification_cost(out, label))


def momentum():
    return optimizer.Momentum(0.1, momentum=0.9)


def on_the_host(value, gradient, velocity):
    velocity[:] = 0.5 * velocity + gradient
    if np.abs(velocity).max() > 0:
        value -= 0.1 * velocity


def noisy_adam():
    import optax

    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(0.01))


class Case(NamedTuple):
    topology: Any
    samples: list
    batch_size: int
    equation: Any = momentum
    options: Any = MappingProxyType({})
    tested: bool = True


# Neither 7 nor 3 samples divide among the devices, and 12 do.
CASES = {
    "batch norm, dropout and AUC": Case(lambda: dense(normalized=True), VECTORS[:14], 7),
    "sequences and sparse rows": Case(sequences, SENTENCES, 7, tested=False),
    "on the host": Case(dense, VECTORS[:24], 12, lambda: on_the_host, {"clip_norm": 0.5}, False),
    "optax, accumulate, ema and freeze": Case(
        dense, VECTORS[:9], 3, noisy_adam, {"accumulate": 2, "ema": 0.5, "freeze": "*.wb*"}
    ),
}


def figures(event):
    """All numbers of an event."""
    found = [getattr(event, name, 0) or 0 for name in ("step", "num_samples", "cost")]
    return [*found, *getattr(event, "metrics", {}).values()]


def trained(case, reader=None, **options):
    """The weights after two passes, and the name and figures of each event."""
    topology, events = case.topology(), []
    pool, reader = parameters.create(topology), reader or case.samples
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs on the host")
        SGDTrainer(case.equation(), **case.options, **options).train(
            reader,
            topology,
            pool,
            2,
            reader if case.tested else None,
            lambda event: events.append((type(event).__name__, figures(event))),
            case.batch_size,
        )
    return dict(pool), events


def assert_same_weights(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-4, 1e-5, err_msg=name)


def assert_same_run(found, expected):
    assert_same_weights(found[0], expected[0])
    assert [name for name, _ in found[1]] == [name for name, _ in expected[1]]
    for (_, numbers), (_, wanted) in zip(found[1], expected[1], strict=True):
        assert numbers == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def play(scenarios):
    """Run those named after the script, and write what they return to RANK.json.

    With "--but" first, all others are run.
    """
    warnings.simplefilter("error")
    names = sys.argv[1:]
    if names[0] == "--but":
        assert set(names[1:]) <= set(scenarios)
        names = [name for name in scenarios if name not in names]
    results = {name: scenarios[name]() for name in names}
    Path(f"{distributed.rank()}.json").write_text(json.dumps(results, default=np.ndarray.tolist))
