"""Small models with gradients in closed form, and plain NumPy loops to compare with."""

import inspect
from contextlib import contextmanager

import jax
import numpy as np

from oarlock import parameters
from oarlock.parameters import IParameterPool, ParameterFlag
from oarlock.topology import attr, data_type, layer, parse_network

W, B = "_out.w0", "_out.wbias"

_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration, **_: _compiles.append(event) if "backend_compile" in event else None
)


@contextmanager
def counting_compiles():
    """Yields a function that gives the number of XLA compilations since the block began."""
    before = len(_compiles)
    yield lambda: len(_compiles) - before


class OwnPool(IParameterPool):
    def __init__(self, arrays):
        self.arrays = dict(arrays)

    def get_parameter(self, name, flag=ParameterFlag.READ_WRITE):
        return self.arrays[name]

    def get_names(self):
        return list(self.arrays)


def regression(weight=None, bias=None):
    x = layer.data("x", data_type.dense_vector(4))
    y = layer.data("y", data_type.dense_vector(3))
    out = layer.fc(x, 3, name="out", param_attr=weight, bias_attr=bias or attr.Param(initial_std=1))
    topology = parse_network(layer.square_error_cost(out, y))
    return topology, parameters.create(topology)


def regression_samples(count=24, seed=0):
    random = np.random.default_rng(seed)
    xs, ys = random.standard_normal((count, 4), "f"), random.standard_normal((count, 3), "f")
    return [{"x": x, "y": y} for x, y in zip(xs, ys, strict=True)]


def cost_and_gradients(weights, samples):
    x, y = (np.stack([sample[name] for sample in samples]) for name in "xy")
    error = x @ weights[W] + weights[B] - y
    slope = 2 * error / len(x)
    return (error**2).sum() / len(x), {W: x.T @ slope, B: slope.sum(axis=0, keepdims=True)}


def numpy_training(equation, weights, samples, batch_size=4, after_batch=None):
    """The definition of an update equation: call it on float32 arrays, parameter by parameter."""
    declared = inspect.signature(equation).parameters.values()
    required = [p for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    wanted = [p.name for p in declared if p.kind is p.KEYWORD_ONLY]
    weights = {name: np.array(value) for name, value in weights.items()}
    states = {name: [np.zeros_like(w) for _ in required[2:]] for name, w in weights.items()}
    costs = []
    for step, start in enumerate(range(0, len(samples), batch_size), 1):
        cost, gradients = cost_and_gradients(weights, samples[start : start + batch_size])
        costs.append(cost)
        for name, value in weights.items():
            filled = {
                key: each for key, each in {"step": step, "name": name}.items() if key in wanted
            }
            result = equation(value, gradients[name], *states[name], **filled)
            if result is not None:
                results = result if isinstance(result, tuple) else (result,)
                weights[name], *state = (np.array(each, np.float32) for each in results)
                states[name] = state or states[name]
        if after_batch:
            after_batch(step, weights)
    return weights, costs


def classifier(dropout=0.0, normalize=False):
    x = layer.data("x", data_type.dense_vector(5))
    label = layer.data("label", data_type.integer_value(3))
    hidden = layer.fc(x, 8, act="tanh", name="hidden")
    if normalize:
        hidden = layer.batch_norm(hidden, name="norm")
    out = layer.fc(layer.dropout(hidden, dropout), 3, act="softmax", name="out")
    topology = parse_network(layer.classification_cost(out, label, name="cost"))
    return topology, parameters.create(topology)


def classifier_samples(count=40, seed=0):
    xs = np.random.default_rng(seed).standard_normal((count, 5), "f")
    return [{"x": x, "label": int(x[:3].argmax())} for x in xs]


def probabilities(weights, samples):
    x = np.stack([sample["x"] for sample in samples]).astype(np.float64)
    hidden = np.tanh(x @ weights["_hidden.w0"] + weights["_hidden.wbias"])
    scores = np.exp(hidden @ weights[W] + weights[B])
    return scores / scores.sum(axis=1, keepdims=True)


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2e-5, atol=2e-6, err_msg=name)


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
