"""Arithmetic, products, selection and reshaping."""

from itertools import combinations, product

import numpy as np

from oarlock.topology import attr, data_type, layer
from tests.topology.catalogue.case import Case, conf_of, dense, each_sequence, image, integer


def by_row(name, build, formula, sizes, nesting=0, **options):
    """`formula(v, *rows)` is one row of what `build(*inputs)` gives."""

    def reference(v):
        def one(*fields):
            rows = [np.ravel(formula(v, *each)) for each in zip(*fields, strict=True)]
            return np.array(rows)

        return each_sequence(one, *(v[field] for field in sizes))

    return Case(
        name,
        lambda: build(*(dense(field, size, nesting) for field, size in sizes.items())),
        reference,
        **options,
    )


def length(x):
    return sum(value**2 for value in x) ** 0.5


def cosine(a, b):
    return a @ b / (length(a) * length(b))


def positive(x):
    return abs(x) + 0.5


def shifted(v, a, b):
    y = np.zeros(len(a))
    for i, j in product(range(len(a)), range(len(b))):
        y[i] += a[(i + j - (len(b) - 1) // 2) % len(a)] * b[j]
    return y


def interactions(v, x):
    pairs = combinations(range(len(x)), 2)
    return sum(x[i] * x[j] * (v["w0"][i] @ v["w0"][j]) for i, j in pairs)


def bilinear(v, a, b):
    return np.tanh([a @ w @ b for w in v["w0"].reshape(4, 2, 3)] + v["wbias"][0])


def paddles_dims(config):
    config.parameters[0].dims[:] = [2, 3, 4]


def leaky(x, slopes, run):
    return [value if value > 0 else value * slopes[0, at // run] for at, value in enumerate(x)]


def runs_of_channels(v):
    return v["x"].reshape(3, 2, 3, 1, 2)


def first_channel_of_ties(v, cotangent, training):
    x = runs_of_channels(v)
    gradient = np.zeros(x.shape)
    for n, c, i, j in np.ndindex(cotangent.shape):
        gradient[n, c, x[n, c, :, i, j].argmax(), i, j] = cotangent[n, c, i, j]
    return {"x": gradient.reshape(3, -1)}


def ignored_epilogue(config):
    conf_of(config).active_type, conf_of(config).drop_rate = "tanh", 0.5


def multiplexed(v):
    def one(ids, *choices):
        return np.array([choices[pick][row] for row, pick in enumerate(ids)])

    return each_sequence(one, v["id"], v["a"], v["b"], v["c"])


ARITHMETIC = [
    by_row(
        "scaling",
        lambda x, w: layer.scaling(x, w, "out"),
        lambda v, x, w: w[0] * x,
        {"x": 3, "w": 1},
        nesting=1,
    ),
    by_row(
        "power",
        lambda x, w: layer.power(x, w, "out"),
        lambda v, x, w: x ** w[0],
        {"x": 3, "w": 1},
        values={"x": positive},
    ),
    by_row(
        "interpolation",
        lambda a, b, w: layer.interpolation([a, b], w, "out"),
        lambda v, a, b, w: w[0] * a + (1 - w[0]) * b,
        {"a": 3, "b": 3, "w": 1},
    ),
    by_row(
        "slope_intercept, which has no activation and no dropout",
        lambda x: layer.slope_intercept(x, "out", slope=0.7, intercept=-2),
        lambda v, x: 0.7 * x - 2,
        {"x": 3},
        edit=ignored_epilogue,
    ),
    by_row(
        "scale_shift",
        lambda x: layer.scale_shift(x, "out"),
        lambda v, x: v["w0"][0, 0] * x + v["wbias"][0, 0],
        {"x": 3},
    ),
    by_row(
        "clip",
        lambda x: layer.clip(x, -1, 2, "out"),
        lambda v, x: [min(max(value, -1), 2) for value in x],
        {"x": 2},
        values={"x": [[-3, -1], [0, 1], [2, 5]]},
        gradients=lambda v, cotangent, training: {"x": cotangent * [[0, 1], [1, 1], [1, 0]]},
    ),
    by_row(
        "prelu",
        lambda x: layer.prelu(x, "out", partial_sum=2),
        lambda v, x: leaky(x, v["w0"], 2),
        {"x": 6},
    ),
    Case(
        "prelu by channel",
        lambda: layer.prelu(image("x", 2, 1, 3), "out", channel_shared=False),
        lambda v: np.reshape([leaky(x, v["w0"], 3) for x in v["x"]], (3, 2, 1, 3)),
    ),
    by_row(
        "sum_to_one_norm",
        lambda x: layer.sum_to_one_norm(x, "out"),
        lambda v, x: x / sum(x),
        {"x": 3},
        values={"x": positive},
    ),
    by_row(
        "row_l2_norm", lambda x: layer.row_l2_norm(x, "out"), lambda v, x: x / length(x), {"x": 3}
    ),
]

PRODUCTS = [
    by_row(
        "dot_prod",
        lambda a, b: layer.dot_prod(a, b, "out"),
        lambda v, a, b: a @ b,
        {"a": 4, "b": 4},
    ),
    by_row(
        "l2_distance",
        lambda a, b: layer.l2_distance(a, b, "out"),
        lambda v, a, b: length(a - b),
        {"a": 2, "b": 2},
        values={"a": [[0, 0], [1, 2], [3, 1]], "b": [[0, 0], [-1, 3], [2, 5]]},
    ),
    by_row(
        "cos",
        lambda a, b: layer.cos_sim(a, b, 5, name="out"),
        lambda v, a, b: 5 * cosine(a, b),
        {"a": 4, "b": 4},
        nesting=1,
    ),
    Case(
        "cos of each step with one row",
        lambda: layer.cos_sim(dense("a", 4, 1), dense("b", 4), name="out"),
        lambda v: [
            np.reshape([cosine(step, b) for step in a], (-1, 1))
            for a, b in zip(v["a"], v["b"], strict=True)
        ],
        lengths={"a": [0, 2, 3]},
    ),
    by_row(
        "cos_vm",
        lambda a, b: layer.cos_sim(a, b, 2, 2, "out"),
        lambda v, a, b: [2 * cosine(a, b[:3]), 2 * cosine(a, b[3:])],
        {"a": 3, "b": 6},
    ),
    by_row(
        "convex_comb",
        lambda w, m: layer.linear_comb(w, m, name="out"),
        lambda v, w, m: w[0] * m[:3] + w[1] * m[3:],
        {"w": 2, "m": 6},
    ),
    by_row(
        "out_prod",
        lambda a, b: layer.out_prod(a, b, "out"),
        lambda v, a, b: [i * j for i in a for j in b],
        {"a": 2, "b": 3},
    ),
    by_row("conv_shift", lambda a, b: layer.conv_shift(a, b, "out"), shifted, {"a": 6, "b": 5}),
    by_row(
        "tensor, with the dims that Paddle records",
        lambda a, b: layer.tensor(a, b, 4, "tanh", "out"),
        bilinear,
        {"a": 2, "b": 3},
        edit=paddles_dims,
    ),
    by_row(
        "factorization_machine",
        lambda x: layer.factorization_machine(x, 2, "tanh", "out"),
        lambda v, x: np.tanh(interactions(v, x)),
        {"x": 4},
    ),
    Case(
        "factorization_machine of a sparse input",
        lambda: layer.factorization_machine(
            layer.data("x", data_type.sparse_float_vector(9)), 2, name="out"
        ),
        lambda v: np.array([[interactions(v, x)] for x in v["x"]]),
    ),
]

SELECTION = [
    by_row(
        "repeat a row",
        lambda x: layer.repeat(x, 3, act="tanh", name="out"),
        lambda v, x: np.tanh([*x, *x, *x]),
        {"x": 2},
    ),
    by_row(
        "repeat each value",
        lambda x: layer.repeat(x, 3, as_row_vector=False, name="out"),
        lambda v, x: x[[0, 0, 0, 1, 1, 1]],
        {"x": 2},
    ),
    Case(
        "maxout, with its gradient to the first tie",
        lambda: layer.maxout(image("x", 6, 1, 2), 3, name="out"),
        lambda v: runs_of_channels(v).max(axis=2),
        values={"x": np.round},
        gradients=first_channel_of_ties,
    ),
    Case(
        "multiplex",
        lambda: layer.multiplex([integer("id", 3, 1), *(dense(x, 2, 1) for x in "abc")], "out"),
        multiplexed,
    ),
]

RESHAPING = [
    Case("trans", lambda: layer.trans(dense("x", 2), "out"), lambda v: v["x"].T),
    Case(
        "trans and back", lambda: layer.trans(layer.trans(dense("x", 2)), "out"), lambda v: v["x"]
    ),
    Case(
        "resize",
        lambda: layer.resize(dense("x", 6), 2, "out"),
        lambda v: [x.reshape(3, 2) for x in v["x"]],
    ),
    Case(
        "resize, fc and resize",
        lambda: layer.resize(
            layer.fc(
                layer.resize(dense("x", 6), 3), 2, param_attr=attr.Param("w"), bias_attr=False
            ),
            4,
            "out",
        ),
        lambda v: (v["x"].reshape(-1, 3) @ v["w"]).reshape(-1, 4),
    ),
    Case(
        "seqconcat",
        lambda: layer.seq_concat(dense("a", 2, 1), dense("b", 2, 1), "tanh", "out", bias_attr=True),
        lambda v: each_sequence(lambda *x: np.tanh(np.vstack(x) + v["wbias"]), v["a"], v["b"]),
        lengths={"a": [0, 2, 3], "b": [2, 0, 4]},
    ),
    Case(
        "seqreshape",
        lambda: layer.seq_reshape(dense("x", 6, 1), 4, "tanh", "out", bias_attr=True),
        lambda v: [np.tanh(x.reshape(-1, 4) + v["wbias"]) for x in v["x"]],
        lengths={"x": [2, 0, 4]},
    ),
]

CASES = [*ARITHMETIC, *PRODUCTS, *SELECTION, *RESHAPING]
