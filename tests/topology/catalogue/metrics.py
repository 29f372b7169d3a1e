"""Evaluators."""

import numpy as np

from oarlock.topology import evaluator, layer
from tests.topology.catalogue.case import MetricCase, dense, integer


def weighted_share(v, errors):
    weights = v["weight"][:, 0] if "weight" in v else [1] * len(errors)
    wrong = sum(weight * error for weight, error in zip(weights, errors, strict=True))
    return {"error": wrong / sum(weights) if sum(weights) else np.nan}


def outside_top(k):
    def reference(v):
        tie = 1 if k == 1 else -1
        ranked = [sorted(range(len(row)), key=lambda at: (-row[at], tie * at)) for row in v["x"]]
        return weighted_share(
            v, [y not in best[:k] for best, y in zip(ranked, v["y"], strict=True)]
        )

    return reference


def wrong_side(threshold):
    def reference(v):
        errors = [
            sum((p[at] > threshold) != (y[at] == 1) for at in range(len(p))) / len(p)
            for p, y in zip(v["x"], v["y"], strict=True)
        ]
        return weighted_share(v, errors)

    return reference


def error(name, reference, values, *, label=integer, act=None, **options):
    def build():
        out = layer.addto(dense("x", 4), act, "out")
        weight = dense("weight", 1) if "weight" in values else None
        metric = evaluator.classification_error(
            out, label("y", 4), "error", weight=weight, **options
        )
        return [out, metric]

    return MetricCase(f"classification-error-{name}", build, reference, values=values)


_random = np.random.default_rng(0)
RANDOM = {"x": _random.random((41, 4)), "y": _random.integers(4, size=41)}
TIED = {**RANDOM, "x": _random.integers(2, size=(41, 4))}
MULTI_HOT = {**RANDOM, "y": _random.integers(2, size=(41, 4))}
WEIGHT = {"weight": _random.random((41, 1))}

METRIC_CASES = [
    error("top-1", outside_top(1), RANDOM),
    error("top-3-weighted", outside_top(3), RANDOM | WEIGHT, top_k=3),
    error("ties", outside_top(1), TIED),
    error("ties-top-2", outside_top(2), TIED, top_k=2),
    error("no-weight-at-all", outside_top(1), RANDOM | {"weight": np.zeros((41, 1))}),
    error("saturated", outside_top(2), RANDOM | {"x": 1e4 * RANDOM["x"]}, act="softmax", top_k=2),
    error("multi-hot", wrong_side(0.5), MULTI_HOT, label=dense),
    error("threshold-weighted", wrong_side(0.8), MULTI_HOT | WEIGHT, label=dense, threshold=0.8),
]
