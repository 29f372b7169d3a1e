"""Evaluators other than the classification error, on plain rows and on sequences."""

import numpy as np

from oarlock.topology import data_type, evaluator, layer
from tests.topology.catalogue.case import MetricCase, dense, integer

TAGS = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "-"}


def rows(field):
    """All steps of all samples."""
    return [row for part in field for row in rows(part)] if isinstance(field, list) else list(field)


def weights_of(v, count):
    return [row[0] for row in rows(v["weight"])] if "weight" in v else [1] * count


def best(row):
    return max(range(len(row)), key=lambda at: row[at]) if np.ndim(row) else row


def f1(precision, recall):
    return 2 * precision * recall / (precision + recall) if precision + recall else 0


def mean_of(value):
    def reference(v):
        values = [value(row) for row in rows(v["x"])]
        weights = weights_of(v, len(values))
        return {"m": sum(w * x for w, x in zip(weights, values, strict=True)) / sum(weights)}

    return reference


def sequence_error(v):
    wrong = [
        any(best(p) != y for p, y in zip(rows(steps), rows(labels), strict=True))
        for steps, labels in zip(v["x"], v["y"], strict=True)
    ]
    weights = weights_of(v, len(wrong))
    return {"m": sum(w for w, bad in zip(weights, wrong, strict=True) if bad) / sum(weights)}


def area(v):
    labels = [np.ravel(y)[0] for y in rows(v["y"])]
    scored = list(zip(rows(v["x"]), labels, weights_of(v, len(labels)), strict=True))
    won = total = 0
    for high, _, w in (each for each in scored if each[1]):
        for low, _, other in (each for each in scored if not each[1]):
            won += w * other * (1 if high[-1] > low[-1] else 0.5 if high[-1] == low[-1] else 0)
            total += w * other
    return {"m": won / total if total else np.nan}


def precision_recall(classes, positive=None, threshold=None):
    def scores(v, among):
        hits = said = had = 0
        labels = rows(v["y"])
        for p, y, w in zip(rows(v["x"]), labels, weights_of(v, len(labels)), strict=True):
            for at in among:
                says, has = (
                    (p[at] >= threshold, y[at] == 1) if threshold else (best(p) == at, y == at)
                )
                hits, said, had = hits + w * (says and has), said + w * says, had + w * has
        return hits / said if said else 0, hits / had if had else 0

    def reference(v):
        if positive is not None:
            p, r = scores(v, [positive])
            return {"m.precision": p, "m.recal": r, "m.F1-score": f1(p, r)}
        among = range(classes) if threshold else {*map(best, rows(v["x"])), *rows(v["y"])}
        p, r, f = np.mean([(*(each := scores(v, [at])), f1(*each)) for at in among], axis=0)
        micro = scores(v, range(classes))
        figures = {
            "m.macro-average-precision": p,
            "m.macro-average-recall": r,
            "m.macro-average-F1-score": f,
            "m.micro-average-precision": micro[0],
        }
        if threshold:
            figures |= {"m.micro-average-recall": micro[1], "m.micro-average-F1-score": f1(*micro)}
        return figures

    return reference


def spans(ids, scheme, types):
    """Each chunk as (first, last, type), read from left to right."""
    found, is_open = [], False
    for at, each in enumerate(ids):
        type, tag = each // len(TAGS[scheme]), TAGS[scheme][each % len(TAGS[scheme])]
        if type == types:
            is_open = False
            continue
        if is_open and found[-1][2] == type and tag not in "BS":
            found[-1] = (found[-1][0], at, type)
        else:
            found.append((at, at, type))
        is_open = tag not in "ES"
    return set(found)


def chunk_scores(scheme, types, excluded=()):
    def reference(v):
        right = said = had = 0
        for pair in zip(v["x"], v["y"], strict=True):
            p, y = (spans([best(row) for row in rows(each)], scheme, types) for each in pair)
            p, y = ({span for span in each if span[2] not in excluded} for each in (p, y))
            right, said, had = right + len(p & y), said + len(p), had + len(y)
        p, r = right / said if said else 0, right / had if had else 0
        return {"m.precision": p, "m.recall": r, "m.F1-score": f1(p, r)}

    return reference


def case(name, builder, x, y, reference, *, weight=None, shape=41, values=None, **options):
    """`x` and `y` are data types. `weight` is its nesting, and `shape` the fields' lengths."""

    def build():
        inputs = [layer.data(name, type) for name, type in (("x", x), ("y", y)) if type]
        if weight is not None:
            options["weight"] = dense("weight", 1, weight)
        return [inputs[0], getattr(evaluator, builder)(*inputs, name="m", **options)]

    lengths = {
        "x": shape,
        "y": shape,
        "weight": len(shape) if weight == 0 and x.seq_type else shape,
    }
    values = (values or {}) | ({} if weight is None else {"weight": abs})
    return MetricCase(name, build, reference, lengths=lengths, values=values)


def printer():
    def edit(config):
        config.evaluators.add(name="m", type="seq_text_printer", input_layers=["x", "y"])

    return MetricCase(
        "text-printer", lambda: [integer("x", 3), integer("y", 3, 2)], lambda v: {}, edit=edit
    )


reals, ids = data_type.dense_vector, data_type.integer_value
SPARSE = data_type.sparse_float_vector(4)
STEPS = [5, 0, 9, 1, 2, 1, 1, 12, 2, 1]
NESTED = [[2, 0, 3], [], [1], [4, 1, 6], [1, 1], [1]]
LONG = [30, 0, 41, 1, 17]
COARSE = {"x": lambda x: np.round(2 * x) / 2}

METRIC_CASES = [
    printer(),
    case("sum-weighted-steps", "sum", reals(3, 1), None, mean_of(sum), weight=1, shape=STEPS),
    case("sum-of-ids", "sum", ids(9), None, mean_of(int)),
    case("sum-sparse", "sum", SPARSE, None, mean_of(sum), values={"x": abs}),
    case("column-sum", "column_sum", reals(3), None, mean_of(lambda row: row[-1]), weight=0),
    case("column-sum-sparse", "column_sum", SPARSE, None, mean_of(lambda row: row[-1])),
    case(
        "sequence-error-weighted",
        "seq_classification_error",
        reals(2, 1),
        ids(2, 1),
        sequence_error,
        weight=0,
        shape=STEPS,
    ),
    case(
        "sequence-error-nested-ids",
        "seq_classification_error",
        ids(2, 2),
        ids(2, 2),
        sequence_error,
        shape=NESTED,
    ),
    case("auc-ties-weighted", "auc", reals(2), ids(2), area, weight=0, values=COARSE),
    case(
        "auc-steps-real-labels",
        "auc",
        reals(1, 1),
        reals(1, 1),
        area,
        shape=STEPS,
        values={"y": lambda y: y > 0},
    ),
    case("auc-one-class", "auc", reals(1), ids(2), area, values={"y": np.ones(41)}),
    case(
        "precision-one-class",
        "precision_recall",
        reals(3),
        ids(3),
        precision_recall(3, 2),
        weight=0,
        positive_label=2,
        values=COARSE,
    ),
    case(
        "precision-unseen-classes-steps",
        "precision_recall",
        ids(6, 1),
        ids(6, 1),
        precision_recall(6),
        shape=STEPS,
        values={"x": lambda x: x % 4, "y": lambda y: y % 5},
    ),
    case(
        "precision-multi-label",
        "precision_recall",
        reals(4),
        data_type.sparse_binary_vector(4),
        precision_recall(4, threshold=1),
        weight=0,
        threshold=1,
        values=COARSE,
    ),
    case(
        "chunk-scores-excluded",
        "chunk",
        reals(5, 1),
        ids(5, 1),
        chunk_scores("IOB", 2, [0]),
        shape=LONG,
        chunk_scheme="IOB",
        num_chunk_types=2,
        excluded_chunk_types=[0],
    ),
    case(
        "chunk-nested",
        "chunk",
        ids(2, 2),
        ids(2, 2),
        chunk_scores("plain", 1),
        shape=NESTED,
        chunk_scheme="plain",
        num_chunk_types=1,
    ),
]
