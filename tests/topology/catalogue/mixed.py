"""Projections and operators, in mixed and concat2, and convolution over steps."""

import numpy as np

from oarlock.topology import data_type, layer
from tests.topology.catalogue.case import Case, conf_of, dense, each_sequence, image, integer
from tests.topology.catalogue.convolution import Conv


def context(x, start, length, padding=None):
    steps, width = x.shape
    before, y = max(0, -start), np.zeros((steps, length, width))
    for t in range(steps):
        for j in range(length):
            s = t + start + j
            if 0 <= s < steps:
                y[t, j] = x[s]
            elif padding is not None:
                y[t, j] = padding[before + s if s < 0 else before + s - steps]
    return y.reshape(steps, length * width)


def context_case(name, length, given_start, start, trained):
    return Case(
        f"context {name}",
        lambda: layer.mixed(
            input=layer.context_projection(dense("x", 2, 1), length, given_start, trained),
            name="out",
        ),
        lambda v: [context(x, start, length, v.get("w0")) for x in v["x"]],
        lengths={"x": [5, 0, 1]},
    )


def nested_context(v):
    def one(sample):
        cuts = np.cumsum([len(part) for part in sample])[:-1]
        return np.split(context(np.concatenate(sample), -1, 3), cuts)

    return [one(sample) for sample in v["x"]]


def sum_of_projections():
    x, wide = dense("x", 3), dense("wide", 6)
    terms = [
        layer.full_matrix_projection(wide),
        layer.trans_full_matrix_projection(wide),
        layer.table_projection(integer("id", 4)),
        layer.identity_projection(x),
        layer.dotmul_operator(x, dense("y", 3), scale=-1.5),
        layer.dotmul_projection(x),
        layer.scaling_projection(x),
        layer.identity_projection(wide, offset=2),
        layer.identity_projection(dense("narrow", 1), offset=1),
        layer.slice_projection(wide, [(0, 1), (4, 6)]),
    ]
    return layer.mixed(input=terms, name="out", act="tanh", bias_attr=True)


def sum_of_projections_reference(v):
    x, wide = v["x"], v["wide"]
    y = wide @ v["w0"] + wide @ v["w1"].T + v["w2"][v["id"]] + x - 1.5 * x * v["y"]
    y += x * v["w6"] + x * v["w7"] + wide[:, 2:5] + wide[:, [0, 4, 5]]
    y[:, 1] += v["narrow"][:, 0]
    return np.tanh(y + v["wbias"])


def sparse_projections():
    x = layer.data("x", data_type.sparse_float_vector(5, 1))
    terms = [layer.full_matrix_projection(x), layer.trans_full_matrix_projection(x)]
    return layer.mixed(2, terms, "out")


def side_by_side():
    x = dense("x", 3, 1)
    terms = [
        layer.table_projection(integer("id", 4, 1), 2),
        layer.context_projection(x, 2),
        layer.identity_projection(x, offset=1),
    ]
    return layer.concat(terms, "tanh", "out", bias_attr=True)


def side_by_side_reference(v):
    def one(ids, x):
        return np.tanh(np.hstack([v["w0"][ids], context(x, -1, 2), x[:, 1:]]) + v["wbias"])

    return each_sequence(one, v["id"], v["x"])


def convolutions(name, conv):
    options = {"stride": conv.stride[::-1], "padding": conv.padding[::-1], "trans": conv.transposed}
    channels = (conv.shape[0], conv.filters) if conv.transposed else (conv.filters, conv.shape[0])
    bank = (*channels, *conv.window)

    def build():
        x, filters = image("x", *conv.shape), dense("filters", int(np.prod(bank)))
        terms = [
            layer.conv_projection(x, conv.window[::-1], conv.filters, **options),
            layer.conv_operator(x, filters, conv.window[::-1], conv.filters, **options),
        ]
        return layer.mixed(input=terms, name="out", bias_attr=True, shared_biases=True)

    def reference(v):
        own = [conv.apply(x, w.reshape(bank))[0] for x, w in zip(v["x"], v["filters"], strict=True)]
        return conv.apply(v["x"], v["w0"]) + own + v["wbias"].reshape(-1, 1, 1)

    return Case(f"{name} projection and operator", build, reference)


GROUPED, POINTWISE = Conv((2, 3, 3), 4, (2, 2), groups=2), Conv((2, 3, 3), 1, (1, 1), (2, 2))


def joined_channels():
    x = image("x", 2, 3, 3)
    terms = [layer.conv_projection(x, 2, 4, groups=2), layer.conv_projection(x, 1, 1, stride=2)]
    return layer.concat(terms, name="out")


def two_shared_biases(config):
    conf_of(config).shared_biases = True
    (bias,) = config.parameters
    conf_of(config).bias_size = bias.size = bias.dims[1] = 2


def pooled_convolution(v):
    w, b = v["_out_conv_fc.w0"], v["_out_conv_fc.wbias"]
    return np.array([np.tanh(context(x, -1, 3) @ w + b).max(axis=0) for x in v["x"]])


CASES = [
    Case("mixed of row-wise terms", sum_of_projections, sum_of_projections_reference),
    Case(
        "mixed of a sparse sequence",
        sparse_projections,
        lambda v: [x @ v["w0"] + x @ v["w1"].T for x in v["x"]],
    ),
    Case(
        "mixed with biases shared by blocks",
        lambda: layer.mixed(6, layer.identity_projection(dense("x", 6)), "out", bias_attr=True),
        lambda v: v["x"] + v["wbias"][0, [0, 0, 0, 1, 1, 1]],
        edit=two_shared_biases,
    ),
    context_case("with trained padding", 4, None, -2, True),
    context_case("wholly ahead", 2, 1, 1, True),
    context_case("wholly behind", 2, -3, -3, True),
    Case(
        "context over a nested sample",
        lambda: layer.mixed(input=layer.context_projection(dense("x", 2, 2), 3), name="out"),
        nested_context,
    ),
    Case("concat of projections", side_by_side, side_by_side_reference),
    Case(
        "concat of convolutions",
        joined_channels,
        lambda v: np.concatenate(
            [GROUPED.apply(v["x"], v["w0"]), POINTWISE.apply(v["x"], v["w1"])], axis=1
        ),
    ),
    convolutions("conv", Conv((2, 3, 4), 3, (2, 3), (1, 2), (0, 1))),
    convolutions("convt", Conv((2, 2, 3), 3, (3, 2), (2, 1), (1, 0), transposed=True)),
    Case(
        "sequence_conv",
        lambda: layer.sequence_conv(dense("x", 2, 1), 4, 3, name="out"),
        lambda v: [context(x, -2, 4) @ v["w0"] + v["wbias"] for x in v["x"]],
        lengths={"x": [16, 16, 16]},
    ),
    Case(
        "sequence_conv_pool",
        lambda: layer.sequence_conv_pool(dense("x", 2, 1), 3, 2, "out", fc_act="tanh"),
        pooled_convolution,
    ),
]
