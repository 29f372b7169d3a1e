"""Batch normalization and response normalization."""

import math

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, as_paddle, dense, image, retype


def batch_statistics(x):
    """The mean and the biased variance of each channel of [samples, channels, ...]."""
    channels = [x[:, c].ravel().tolist() for c in range(x.shape[1])]
    means = [math.fsum(values) / len(values) for values in channels]
    variances = [
        math.fsum((each - mean) ** 2 for each in values) / len(values)
        for values, mean in zip(channels, means, strict=True)
    ]
    return means, variances


def normalized(shape, statistics, epsilon, act):
    def reference(v):
        x = v["x"].reshape(-1, *shape)
        means, variances = (
            (v["w1"][0], v["w2"][0]) if statistics == "moving" else batch_statistics(x)
        )
        y = np.zeros(x.shape)
        for c in range(shape[0]):
            y[:, c] = v["w0"][0, c] * (x[:, c] - means[c]) / math.sqrt(variances[c] + epsilon)
            y[:, c] += v["wbias"][0, c] if "wbias" in v else 0
        return np.tanh(y) if act else y

    return reference


def batch_norm(name, shape, test="moving", training="batch", *, flat=False, edit=None, **options):
    def build():
        x = dense("x", math.prod(shape)) if flat else image("x", *shape)
        return layer.batch_norm(x, name="out", **options)

    settings = options.get("epsilon", 1e-5), options.get("act")
    return Case(
        f"batch-norm-{name}",
        build,
        normalized(shape, test, *settings),
        in_training=normalized(shape, training, *settings),
        values={"w2": lambda w: 0.1 + abs(w)},
        edit=edit,
    )


def response_norm(name, size, **options):
    scale, power = options.get("scale", 0.0128), options.get("power", 0.75)

    def reference(v):
        x = v["x"].reshape(-1, 5, 1, 2)
        y = np.zeros(x.shape)
        for c in range(5):
            first = c - math.floor((size - 1) / 2)
            squares = sum(x[:, d] ** 2 for d in range(first, first + size) if 0 <= d < 5)
            y[:, c] = x[:, c] / (1 + scale / size * squares) ** power
        return y

    def build():
        return layer.img_cmrnorm(image("x", 5, 1, 2), size, name="out", **options)

    return Case(f"response-norm-{name}", build, reference)


IMAGE = (2, 2, 3)

CASES = [
    batch_norm("image", IMAGE),
    batch_norm("columns", (4,), flat=True, act="tanh", epsilon=0.1),
    batch_norm("flat-image-no-bias", (3, 2, 2), flat=True, num_channels=3, bias_attr=False),
    batch_norm("frozen", IMAGE, "moving", "moving", use_global_stats=True),
    batch_norm("never-global", IMAGE, "batch", "batch", use_global_stats=False),
    batch_norm("paddle-global", IMAGE, "moving", "batch", use_global_stats=True, edit=as_paddle),
    batch_norm("cudnn", IMAGE, edit=retype("cudnn_batch_norm")),
    response_norm("defaults", 5),
    response_norm("odd", 3, scale=2.0, power=0.6),
    response_norm("even", 4, scale=2.0),
    response_norm("wider-than-the-channels", 12, scale=3.0),
]
