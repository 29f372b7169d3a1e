"""Pooling over steps, first and last step, expand, and row-wise layers on sequences."""

import numpy as np

from oarlock.topology import data_type, evaluator, layer
from tests.topology.catalogue.case import Case, MetricCase, conf_of, dense, each_sequence, integer

POOLS = {
    "max": lambda x: x.max(axis=0),
    "avg": lambda x: x.mean(axis=0),
    "sum": lambda x: x.sum(axis=0),
    "sqrt": lambda x: x.sum(axis=0) / len(x) ** 0.5,
    "last": lambda x: x[-1],
    "first": lambda x: x[0],
}


def reduced(how, nesting, **options):
    x = dense("x", 2, nesting)
    if how in ("last", "first"):
        return getattr(layer, f"{how}_seq")(x, name="out", **options)
    return layer.pooling(x, how, name="out", **options)


def windows(x, how):
    cuts = range(len(x) % 3 or 3, len(x), 3) if how == "first" else range(3, len(x), 3)
    return np.split(x, list(cuts))


def reductions(how):
    def pooled(sequences):
        return np.array([POOLS[how](x) if len(x) else np.zeros(2) for x in sequences]).reshape(
            -1, 2
        )

    may_be_empty = how not in ("last", "first")
    return [
        Case(
            f"{how} of a sequence",
            lambda: reduced(how, 1),
            lambda v: pooled(v["x"]),
            lengths={"x": [0 if may_be_empty else 2, 1, 18]},
        ),
        Case(
            f"{how} of each sub-sequence",
            lambda: reduced(how, 2, agg_level="seq"),
            lambda v: [pooled(sample) for sample in v["x"]],
            lengths={"x": [[2, 0, 3], [], [1, 2]]} if may_be_empty else {},
        ),
        Case(
            f"{how} of windows",
            lambda: reduced(how, 1, stride=3),
            lambda v: [pooled(windows(x, how) if len(x) else []) for x in v["x"]],
            lengths={"x": [7, 0, 3]},
        ),
    ]


def normalized(v, rows):
    scale = v["w0"] / np.sqrt(rows.var(axis=0) + 1e-5)
    return each_sequence(lambda x: (x - rows.mean(axis=0)) * scale + v["wbias"], v["x"])


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis=axis, keepdims=True)


def first_ties(v, cotangent, training):
    def one(x, row):
        return (np.arange(len(x))[:, None] == x.argmax(axis=0)) * row

    return {"x": [one(x, row) for x, row in zip(v["x"], cotangent, strict=True)]}


def sparse_fc(type, nesting):
    return Case(
        f"fc of {type(7, nesting)}",
        lambda: layer.fc(layer.data("x", type(7, nesting)), 2, act="tanh", name="out"),
        lambda v: each_sequence(lambda x: np.tanh(x @ v["w0"] + v["wbias"]), v["x"]),
    )


CASES = [
    *(case for how in POOLS for case in reductions(how)),
    *(
        Case(
            f"{how} of a whole nested sample",
            lambda how=how: reduced(how, 2),
            lambda v, how=how: np.array([POOLS[how](np.concatenate(x)) for x in v["x"]]),
        )
        for how in ("max", "sqrt", "last")
    ),
    Case(
        "pooling with a bias",
        lambda: reduced("sum", 1, bias_attr=True),
        lambda v: np.array([x.sum(axis=0) for x in v["x"]]) + v["wbias"],
    ),
    Case(
        "max gives its gradient to the first tie",
        lambda: reduced("max", 1),
        lambda v: np.array([x.max(axis=0) for x in v["x"]]),
        values={"x": np.sign},
        gradients=first_ties,
    ),
    Case(
        "max as row numbers",
        lambda: layer.addto([reduced("max", 1), dense("y", 2)], name="sum"),
        lambda v: v["y"] + [x.argmax(axis=0) + at for x, at in zip(v["x"], (0, 3, 4), strict=True)],
        edit=lambda config: as_row_numbers(config),
        mixes_samples=True,
    ),
    Case(
        "expand",
        lambda: layer.expand(dense("x", 2), integer("like", 3, 1), "out", bias_attr=True),
        lambda v: [
            np.tile(x + v["wbias"], (len(s), 1)) for x, s in zip(v["x"], v["like"], strict=True)
        ],
        lengths={"like": [0, 2, 3]},
    ),
    Case(
        "expand a row over a nested sample",
        lambda: layer.expand(dense("x", 2), integer("like", 3, 2), "out"),
        lambda v: [
            [np.tile(x, (len(s), 1)) for s in sample]
            for x, sample in zip(v["x"], v["like"], strict=True)
        ],
    ),
    Case(
        "expand steps over sub-sequences",
        lambda: layer.expand(dense("x", 2, 1), integer("like", 3, 2), "out"),
        lambda v: [
            [np.tile(row, (len(s), 1)) for row, s in zip(x, sample, strict=True)]
            for x, sample in zip(v["x"], v["like"], strict=True)
        ],
    ),
    Case(
        "a sequence paired with pooled sub-sequences",
        lambda: layer.addto(
            [layer.pooling(dense("x", 2, 2), "sum", agg_level="seq"), dense("y", 2, 1)], name="out"
        ),
        lambda v: [y + [s.sum(axis=0) for s in x] for x, y in zip(v["x"], v["y"], strict=True)],
    ),
    *(
        Case(
            f"sequence_softmax, nested {nesting}",
            lambda nesting=nesting: layer.addto(dense("x", 1, nesting), "sequence_softmax", "out"),
            lambda v: each_sequence(lambda x: softmax(x, 0), v["x"]),
        )
        for nesting in (1, 2)
    ),
    Case(
        "padding makes no NaN",
        lambda: layer.fc(layer.addto(layer.addto(dense("x", 2, 1), "sqrt"), "log"), 2, name="out"),
        lambda v: each_sequence(lambda x: np.log(x**0.5) @ v["w0"] + v["wbias"], v["x"]),
        values={"x": lambda x: abs(x) + 0.5},
        lengths={"x": [0, 2, 3]},
    ),
    Case(
        "batch_norm of real steps alone",
        lambda: layer.batch_norm(dense("x", 2, 1), name="out", use_global_stats=False),
        lambda v: normalized(v, np.concatenate(v["x"])),
        mixes_samples=True,
    ),
    Case(
        "a cost for each step",
        lambda: layer.classification_cost(
            layer.addto(dense("x", 3, 1), "softmax"), integer("y", 3, 1), name="out"
        ),
        lambda v: each_sequence(
            lambda x, y: -np.log(softmax(x, 1)[range(len(y)), y, None]), v["x"], v["y"]
        ),
    ),
    Case(
        "sparse labels",
        lambda: layer.multi_binary_label_cross_entropy_cost(
            layer.addto(dense("x", 4), "sigmoid"),
            layer.data("y", data_type.sparse_binary_vector(4)),
            "out",
        ),
        lambda v: (np.log1p(np.exp(v["x"])) - v["x"] * v["y"]).sum(axis=1, keepdims=True),
    ),
    *(
        sparse_fc(type, nesting)
        for type in (data_type.sparse_binary_vector, data_type.sparse_float_vector)
        for nesting in range(3)
    ),
    *(
        Case(
            f"embedding, nested {nesting}",
            lambda nesting=nesting: layer.embedding(integer("x", 5, nesting), 2, "out"),
            lambda v: each_sequence(lambda ids: v["w0"][ids], v["x"]),
        )
        for nesting in range(3)
    ),
]


def as_row_numbers(config):
    pool, total = conf_of(config), conf_of(config, "sum")
    pool.output_max_index = True
    pool.name = total.inputs[0].input_layer_name = "rows"
    total.name = config.output_layer_names[0] = "out"


def errors_by_step():
    x = dense("x", 3, 1)
    return [x, evaluator.classification_error(x, integer("y", 3, 1))]


METRIC_CASES = [
    MetricCase(
        "classification_error of real steps alone",
        errors_by_step,
        lambda v: {
            "classification_error": np.mean(
                np.concatenate(v["x"]).argmax(1) != np.concatenate(v["y"])
            )
        },
    )
]
