"""Costs, as one value a sample."""

import math

import numpy as np

from oarlock.topology import data_type, layer
from tests.topology.catalogue.activations import each, sigmoid, softmax
from tests.topology.catalogue.case import Case, as_paddle, dense, integer, retype
from tests.topology.catalogue.dense import product


def cost(name, builder, prediction, label, per_sample, *, weighted=False, options=None, **more):
    """`prediction` is a function that builds that layer, and one that gives its values."""
    build_prediction, predict = prediction

    def build():
        weight = dense("weight", 1) if weighted else None
        function = getattr(layer, builder)
        return function(build_prediction(), label(), name="out", weight=weight, **options or {})

    def reference(v):
        costs = np.array([[per_sample(p, y)] for p, y in zip(predict(v), v["y"], strict=True)])
        return costs * v["weight"] if weighted else costs

    return Case(name, build, reference, **more)


def fed(size):
    return lambda: dense("x", size), lambda v: v["x"]


def scores(act, probabilities):
    return (
        lambda: layer.fc(dense("x", 2), 4, act, "p", bias_attr=False),
        lambda v: probabilities(product(v["x"], v["_p.w0"])),
    )


def sigmoids(x):
    return each(sigmoid, x)


def one_class():
    return integer("y", 4)


def vector():
    return dense("y", 4)


def cross_entropy(p, y):
    return -math.log(p[y])


def binary_cross_entropy(p, y):
    has = [each > 0.5 for each in y] if np.ndim(y) else [at == y for at in range(len(p))]
    return -sum(math.log(p[at] if has[at] else 1 - p[at]) for at in range(len(p)))


def square_error(p, y):
    return sum(d * d for d in p - y)


def huber(delta):
    return lambda p, y: sum(
        d * d / 2 if d <= delta else delta * (d - delta / 2) for d in abs(p - y)
    )


def modified_huber(p, y):
    m = p[0] * (2 * y - 1)
    return -4 * m if m < -1 else (1 - m) ** 2 if m < 1 else 0.0


def classification(name, act, **more):
    prediction = scores(act, softmax)
    return cost(name, "classification_cost", prediction, one_class, cross_entropy, **more)


def multi_label(name, prediction, label, **more):
    builder = "multi_binary_label_cross_entropy_cost"
    return cost(f"multi-label-{name}", builder, prediction, label, binary_cross_entropy, **more)


def margins(name, **more):
    values = {"x": [[-2.5], [-0.4], [0.6], [1.7]] * 2, "y": [0] * 4 + [1] * 4, **more.pop("v", {})}
    builder, label = "huber_classification_cost", lambda: integer("y", 2)
    return cost(name, builder, fed(1), label, modified_huber, values=values, **more)


def self_normalizing(name, prediction, alpha=0.1, **more):
    def per_sample(p, y):
        return -math.log(p[y]) + math.log(sum(p)) + alpha * math.log(sum(p)) ** 2

    builder, options = "cross_entropy_with_selfnorm_cost", {"softmax_selfnorm_alpha": alpha}
    name = f"selfnorm-{name}"
    return cost(name, builder, prediction, one_class, per_sample, options=options, **more)


def soft_labels(name, prediction, values, **more):
    def per_sample(p, y):
        return -sum(y[at] * math.log(p[at]) + (1 - y[at]) * math.log(1 - p[at]) for at in range(4))

    builder, values = "soft_binary_class_cross_entropy_cost", {"y": sigmoids, **values}
    return cost(f"soft-{name}", builder, prediction, vector, per_sample, values=values, **more)


def ranking(name, label, values, *, weighted=False, **more):
    def build():
        weight = dense("weight", 1) if weighted else None
        return layer.rank_cost(dense("a", 1), dense("b", 1), label(), weight, "out")

    def reference(v):
        pairs = zip((v["a"] - v["b"])[:, 0], v["y"].ravel(), strict=True)
        costs = np.array([[math.log(1 + math.exp(o)) - y * o] for o, y in pairs])
        return costs * v["weight"] if weighted else costs

    return Case(name, build, reference, values=values, **more)


def tree(name, classes, sizes, *, bias, **more):
    def build():
        inputs = [dense(f"x{at}", size) for at, size in enumerate(sizes)]
        return layer.hsigmoid(inputs, integer("y", classes), name="out", bias_attr=bias)

    def per_sample(v, row):
        code, longest = int(v["y"][row]) + classes, len(f"{2 * classes - 1:b}") - 1
        length = len(f"{code:b}") - 1
        total = (longest - length) * math.log(2) if "edit" in more else 0
        for j in range(length):
            node = (code >> (j + 1)) - 1
            z = v["wbias"][0, node] if bias else 0
            z += sum(sum(v[f"w{at}"][node] * v[f"x{at}"][row]) for at in range(len(sizes)))
            total += math.log(1 + math.exp(z)) - (code >> j & 1) * z
        return [total]

    return Case(
        name,
        build,
        lambda v: np.array([per_sample(v, row) for row in range(classes)]),
        lengths={f"x{at}": classes for at in range(len(sizes))} | {"y": classes},
        values={"y": range(classes)},
        **more,
    )


PROBABILITIES = {"x": lambda x: 0.1 + 0.8 * sigmoids(x)}
SHARES = {"y": sigmoids}

CASES = [
    classification("classification-softmax", "softmax"),
    classification("classification-scores-weighted", None, weighted=True),
    classification("classification-paddle", "softmax", edit=as_paddle),
    classification("coeff-leaves-the-layer-value-alone", "softmax", options={"coeff": 3}),
    cost(
        "cross-entropy-of-probabilities",
        "cross_entropy_cost",
        fed(4),
        one_class,
        cross_entropy,
        weighted=True,
        values=PROBABILITIES,
    ),
    multi_label("sigmoid", scores("sigmoid", sigmoids), vector, weighted=True, values=SHARES),
    multi_label("scores-one-id", scores(None, sigmoids), one_class),
    multi_label("softmax", scores("softmax", softmax), vector, values=SHARES),
    multi_label(
        "probabilities-and-soft-labels",
        fed(4),
        vector,
        values={**PROBABILITIES, "y": [[0, 1, 0.4, 0.6]] * 3},
    ),
    cost("square-error", "square_error_cost", fed(4), vector, square_error),
    cost("square-error-weighted", "square_error_cost", fed(4), vector, square_error, weighted=True),
    cost("huber-regression", "huber_regression_cost", fed(4), vector, huber(1)),
    cost(
        "huber-regression-delta-weighted",
        "huber_regression_cost",
        fed(4),
        vector,
        huber(0.6),
        weighted=True,
        options={"delta": 0.6},
    ),
    margins("huber-classification", weighted=True, v={"weight": np.arange(1, 9)[:, None] / 4}),
    margins("huber-classification-old-name", edit=retype("huber")),
    multi_label(
        "sparse", scores(None, sigmoids), lambda: layer.data("y", data_type.sparse_binary_vector(4))
    ),
    self_normalizing("scores-weighted", scores(None, np.exp), 0.7, weighted=True),
    self_normalizing("exponential", scores("exponential", np.exp)),
    self_normalizing("sigmoid", scores("sigmoid", sigmoids), edit=as_paddle),
    self_normalizing("softmax", scores("softmax", softmax)),
    soft_labels("scores-weighted", scores(None, sigmoids), {}, weighted=True),
    soft_labels("probabilities", fed(4), PROBABILITIES),
    cost("smooth-l1", "smooth_l1_cost", fed(4), vector, huber(1), weighted=True),
    ranking("rank-weighted", lambda: dense("y", 1), {"y": sigmoids}, weighted=True),
    ranking("rank-ids-paddle", lambda: integer("y", 2), {"y": [0, 1, 1]}, edit=as_paddle),
    Case(
        "sum-cost",
        lambda: layer.sum_cost(dense("x", 4, 1), "out"),
        lambda v: [np.array([[sum(row)] for row in steps]) for steps in v["x"]],
    ),
    tree("hsigmoid-uneven-two-inputs", 6, [2, 3], bias=True),
    tree("hsigmoid-uneven-paddle", 5, [2], bias=False, edit=as_paddle),
]
