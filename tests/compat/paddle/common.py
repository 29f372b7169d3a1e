"""What the tests of the step-by-step API share."""

import numpy as np

from oarlock.compat.paddle import DataProviderConverter, parse_config, swig_paddle
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.topology import data_type

DIGITS_CONFIG = """
from paddle.trainer_config_helpers import *

settings(batch_size=100, learning_method=AdamOptimizer())
hidden = data_layer(name="input", size=784)
for name in ("hidden1", "hidden2"):
    hidden = fc_layer(input=hidden, size=100, name=name)
scores = fc_layer(input=hidden, size=10, act=SoftmaxActivation())
outputs(classification_cost(input=scores, label=data_layer(name="lbl", size=10)))
"""

LINE_TYPES = {"x": data_type.dense_vector(3), "y": data_type.dense_vector(2)}


def line(attr=None, **settings):
    """A linear map with one parameter, "w", of 3 x 2."""

    def config():
        p.settings(4, **settings)
        weights = p.ParamAttr("w", **attr or {})
        x = p.fc_layer(p.data_layer("x", 3), 2, p.LinearActivation(), None, weights, False)
        p.outputs(p.square_error_cost(x, p.data_layer("y", 2)))

    parsed = parse_config(config)
    parsed.save_dir = ""
    return parsed


def line_samples(count, seed=0):
    random = np.random.default_rng(seed)
    return list(zip(random.normal(size=(count, 3)), random.normal(size=(count, 2)), strict=True))


def line_gradient(w, samples):
    x, y = map(np.array, zip(*samples, strict=True))
    return 2 * x.T @ (x @ w - y)


def arguments(types, samples):
    return DataProviderConverter(list(types.values()))(samples)


def machine_of(config, *more):
    parsed = parse_config(config) if callable(config) else config
    machine = swig_paddle.GradientMachine.createFromConfigProto(parsed.model_config, *more)
    machine.randParameters()
    return machine


def buffers(machine, type=swig_paddle.PARAMETER_VALUE):
    """Copies in float64 by name, in the shapes of their dims."""
    return {
        each.getName(): buffer.copyToNumpyArray()
        .reshape(each.getConfig().toProto().dims or -1)
        .astype(float)
        for each in machine.getParameters()
        if (buffer := each.getBuf(type)) is not None
    }


def outputs():
    return swig_paddle.Arguments.createArguments(0)
