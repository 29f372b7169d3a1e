"""The helpers for which Paddle's files give no message, against our own builders."""

import re
from pathlib import Path

import numpy as np
import pytest

from oarlock import ConfigError, infer, parameters
from oarlock.compat.paddle import parse_config
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.topology import data_type, evaluator, layer, parse_network
from oarlock.topology.compiler.graph import Graph

TYPES = {
    "a": data_type.dense_vector(12),
    "b": data_type.dense_vector(12),
    "id": data_type.integer_value(12),
    "bit": data_type.integer_value(2),
    "steps": data_type.dense_vector_sequence(12),
    "tags": data_type.integer_value_sequence(3),
}
RELU, LINEAR = p.ReluActivation(), p.LinearActivation()

# The inputs, a config's call, and the builder's call that must describe the same layer.
PAIRS = [
    ("a", lambda a: p.repeat_layer(a, 3, False, RELU), lambda a: layer.repeat(a, 3, False, "relu")),
    ("a", p.scale_shift_layer, layer.scale_shift),
    ("a b", p.dot_prod_layer, layer.dot_prod),
    ("a b", p.out_prod_layer, layer.out_prod),
    ("a b", p.smooth_l1_cost, layer.smooth_l1_cost),
    ("a", p.maxid_layer, layer.max_id),
    ("id", lambda a: p.eos_layer(a, 3), lambda a: layer.eos(a, 3)),
    (
        "steps",
        lambda a: p.seq_concat_layer(a, a, bias_attr=True),
        lambda a: layer.seq_concat(a, a, bias_attr=True),
    ),
    ("steps", lambda a: p.seq_reshape_layer(a, 4), lambda a: layer.seq_reshape(a, 4)),
    ("steps", p.crf_decoding_layer, layer.crf_decoding),
    (
        "steps",
        lambda a: p.pooling_layer(a, p.SquareRootNPooling()),
        lambda a: layer.pooling(a, "sqrt"),
    ),
    (
        "a",
        lambda a: p.img_conv_layer(
            a, (3, 2), 6, None, 3, groups=3, stride=2, padding_y=1, dilation=2, trans=True
        ),
        lambda a: layer.img_conv(
            a,
            (3, 2),
            6,
            num_channels=3,
            act="relu",
            groups=3,
            stride=2,
            padding_y=1,
            dilation=2,
            trans=True,
        ),
    ),
    (
        "a",
        lambda a: p.img_conv_layer(a, 2, 4, None, 3, LINEAR, padding=(2, 1), shared_biases=False),
        lambda a: layer.img_conv(a, 2, 4, num_channels=3, padding=(2, 1), shared_biases=False),
    ),
    (
        "a",
        lambda a: p.mixed_layer(
            5, [p.identity_projection(a, 2), p.slice_projection(a, [(0, 2), (5, 8)])]
        ),
        lambda a: layer.mixed(
            5, [layer.identity_projection(a, 2), layer.slice_projection(a, [(0, 2), (5, 8)])]
        ),
    ),
    (
        "a",
        lambda a: p.mixed_layer(0, p.conv_projection(a, 1, 5, 3), bias_attr=True),
        lambda a: layer.mixed(
            0, layer.conv_projection(a, 1, 5, 3), bias_attr=True, shared_biases=True
        ),
    ),
    ("a", lambda a: p.sum_evaluator(a, "m") or a, lambda a: [a, evaluator.sum(a, "m")]),
    (
        "a",
        lambda a: p.column_sum_evaluator(a, "m") or a,
        lambda a: [a, evaluator.column_sum(a, "m")],
    ),
    (
        "a id",
        lambda a, y: p.precision_recall_evaluator(a, y, 1, name="m") or a,
        lambda a, y: [a, evaluator.precision_recall(a, y, 1, name="m")],
    ),
    (
        "a id",
        lambda a, y: p.classification_error_evaluator(a, y, "m", top_k=2) or a,
        lambda a, y: [a, evaluator.classification_error(a, y, "m", top_k=2)],
    ),
    (
        "a bit",
        lambda a, y: p.auc_evaluator(x := p.dot_prod_layer(a, a), y, "m") or x,
        lambda a, y: [x := layer.dot_prod(a, a), evaluator.auc(x, y, "m")],
    ),
    (
        "tags",
        lambda y: p.chunk_evaluator(y, y, "IOB", 1, "m", [0]) or y,
        lambda y: [y, evaluator.chunk(y, y, "IOB", 1, "m", [0])],
    ),
]


def graph_of(names, call):
    def config():
        p.inputs(given := [p.data_layer(name, TYPES[name].dim) for name in names.split()])
        p.outputs(call(*given))

    return Graph(parse_config(config).model_config, TYPES)


def meaning(graph):
    """Every field that the kinds read, with an absent one at its default."""

    def values(message):
        fields = (each for each in message.DESCRIPTOR.fields if each.number < 1000)
        skipped = (
            ("height", "width", "dilation", "dilation_y")
            if message.DESCRIPTOR.name == "LayerConfig"
            else ()
        )
        skipped += ("name",) if message.DESCRIPTOR.name == "ProjectionConfig" else ()
        return {
            each.name: plain(getattr(message, each.name))
            for each in fields
            if each.name not in skipped
        }

    def plain(value):
        if hasattr(value, "DESCRIPTOR"):
            return values(value)
        return value if isinstance(value, str | int | float) else list(map(plain, value))

    sizes = {name: each.size for name, each in graph.parameters.items()}
    return plain(graph.config.layers), plain(graph.config.evaluators), sizes


@pytest.mark.parametrize(("names", "helper", "builder"), PAIRS)
def test_a_helper_describes_what_the_builder_does(names, helper, builder):
    built = parse_network(builder(*(layer.data(name, TYPES[name]) for name in names.split())))
    assert meaning(graph_of(names, helper)) == meaning(Graph(built))


def boot_from_a_bias(step):
    return p.addto_layer(
        [step, p.memory("sum", 12, boot_bias=True, boot_bias_active_type=RELU)], name="sum"
    )


@pytest.mark.parametrize(
    ("names", "network", "shape", "weights"),
    [
        ("steps", lambda x: p.simple_lstm(x, 2), (2,), 12 * 8 + 2 * 8 + 14),
        (
            "steps",
            lambda x: p.bidirectional_lstm(x, 2, fwd_act=RELU),
            (4,),
            2 * (12 * 8 + 2 * 8 + 14),
        ),
        (
            "steps",
            lambda x: p.bidirectional_gru(x, 2, None, True, bwd_gru_bias_attr=False),
            (4,),
            2 * (12 * 6 + 2 * 6) + 6,
        ),
        ("steps", lambda x: p.recurrent_group(boot_from_a_bias, x), (12,), 12),
        ("a b", p.soft_binary_class_cross_entropy, (1,), 0),
        ("a", lambda x: p.img_conv_bn_pool(x, 1, 5, 2, num_channel=3), (5, 1, 1), 15 + 5 + 20),
    ],
)
def test_networks_compile_with_the_expected_sizes(names, network, shape, weights):
    graph = graph_of(names, network)
    assert graph.vertices[graph.outputs[0]].kind.output.shape == shape
    assert sum(each.size for each in graph.parameters.values()) == weights


def test_attention_networks_against_numpy():
    def config():
        query, keys = p.data_layer("a", 12), p.data_layer("steps", 12)
        heads = [
            p.multi_head_attention(query, keys, keys, 2, 3, 2, f"{kind} attention", name=kind)
            for kind in ("dot-product", "additive")
        ]
        plain = p.dot_product_attention(keys, keys, query, name="plain")
        p.outputs(p.concat_layer([*heads, plain]))

    model, random = parse_config(config).model_config, np.random.default_rng(0)
    pool = parameters.create(model)
    samples = [{"a": random.normal(size=12), "steps": random.normal(size=(n, 12))} for n in (3, 2)]

    def attend(fits, name, values):
        scores = np.exp(fits.reshape(len(values), -1) @ pool[f"_{name}.w0"])[:, 0]
        return scores / scores.sum() @ values

    def reference(a, steps):
        for kind in ("dot-product", "additive"):
            q, k, v = (
                np.split(x @ pool[f"_{kind}_{role}_proj.w0"], 2, axis=-1)
                for x, role in ((a, "query"), (steps, "key"), (steps, "value"))
            )
            for at in range(2):
                fits = np.tanh(k[at] + q[at]) if kind == "additive" else k[at] @ q[at] / 2**0.5
                yield from attend(fits, f"{kind}_softmax_{at}", v[at])
        yield from attend(steps @ a, "plain_softmax", steps)

    found = infer(model, pool, samples, data_types={name: TYPES[name] for name in samples[0]})
    np.testing.assert_allclose(found, [list(reference(**each)) for each in samples], atol=1e-5)


def test_only_the_naive_gru_is_refused():
    graph_of("steps", lambda x: p.simple_gru(x, 2, naive=False))
    with pytest.raises(ConfigError, match="naive GRU"):
        graph_of("steps", lambda x: p.simple_gru(x, 2, naive=True))


def test_the_vgg_networks():
    def config(network, side):
        return parse_config(lambda: p.outputs(network(p.data_layer("image", 3 * side**2), 3, 1000)))

    assert (
        sum(each.size for each in config(p.vgg_16_network, 224).model_config.parameters)
        == 138_357_544
    )
    graph = Graph(config(p.small_vgg, 32).model_config)
    assert [each.type for each in graph.config.layers].count("exconv") == 10


def test_every_builder_of_a_paddle_type_has_a_helper():
    page = (Path(__file__).parents[3] / "docs" / "paddle.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \w+ \| `(.+?)` \| yes.*\|(.*)\|$", page, re.MULTILINE)
    assert len(rows) > 90
    for type, cell in rows:
        names = re.findall(r"`(\w+)`", cell)
        assert names and set(names) <= p.HELPERS.keys(), type
