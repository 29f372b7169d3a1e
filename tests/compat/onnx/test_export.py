"""Whole models as ONNX files: their inputs and outputs, and what is refused."""

import sys

import numpy as np
import onnx
import pytest

from oarlock import ArgumentError, ConfigError, MissingExtraError, infer, parameters
from oarlock.compat.onnx import export
from oarlock.topology import attr, data_type, layer, parse_network
from tests.compat.onnx.runtime import run_file, session_of
from tests.topology.catalogue.case import dense, image, integer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(path, *outputs, **options):
    config = parse_network(*outputs)
    pool = parameters.create(config)
    export(config, pool, path, check=False, **options)
    return pool


def test_a_residual_network_gives_what_infer_gives_at_any_batch_size(path):
    stem = layer.batch_norm(layer.img_conv(image("pixel", 2, 7, 6), 3, 4, padding=1), "relu")
    block = layer.addto([stem, layer.img_conv(stem, 3, 4, padding="same", groups=2)], "gelu")
    joined = layer.concat([layer.img_pool(block, 3, 2), layer.embedding(integer("kind", 5), 3)])
    output = layer.fc(layer.dropout(joined, 0.5), 3, "softmax", "output")
    config = parse_network(layer.classification_cost(output, integer("label", 3)))
    pool, random = parameters.create(config), np.random.default_rng(0)
    for name in pool:
        pool[name] = pool[name] + random.uniform(0, 0.1, pool[name].shape)
    export(config, pool, path)

    session = session_of(path)
    assert [(each.name, each.shape, each.type) for each in session.get_inputs()] == [
        ("pixel", ["batch", 2, 7, 6], "tensor(float)"),
        ("kind", ["batch"], "tensor(int64)"),
    ]
    assert [(each.name, each.shape) for each in session.get_outputs()] == [("output", ["batch", 3])]
    fields = {"pixel": random.standard_normal((9, 84)), "kind": random.integers(5, size=9)}
    wanted = infer(config, pool, [fields], batch_size=None)
    for count in (1, 2, 9):
        found = run_file(path, {name: each[:count] for name, each in fields.items()})
        np.testing.assert_allclose(found["output"], wanted[:count], rtol=2e-5, atol=1e-6)


def test_outputs_keep_their_names_whatever_those_are(path):
    first = layer.fc(dense("a/Gemm", 2), 2, "tanh", "a", param_attr=attr.Param(name="größe"))
    same = layer.dropout(first, 0.5, "_a.wbias")
    last = layer.fc(same, 2, name="größe", param_attr=attr.Param(name="größe"), bias_attr=False)
    pool = exported(path, last, output=[last, "a", same, "a"])
    x, w = np.float32([[1, -2]]), pool["größe"]
    found = run_file(path, {"a/Gemm": x})
    assert list(found) == ["größe", "a", "_a.wbias"]
    hidden = np.tanh(x @ w)
    np.testing.assert_allclose(list(found.values()), [hidden @ w, hidden, hidden], atol=1e-6)
    assert [list(each.dims) for each in onnx.load(path).graph.initializer].count([2, 2]) == 1


def test_sequences_are_padded_and_inputs_that_infer_would_refuse_are_errors(path):
    words, tags = (integer(name, 4, nesting=1) for name in ("words", "tags"))
    both = layer.addto([layer.embedding(words, 2), layer.embedding(tags, 2)], name="both")
    exported(path, both, layer.last_seq(both, name="last"), max_length=5)
    session = session_of(path)
    assert [
        (e.name, e.shape, e.type) for e in session.get_inputs()[:2] + session.get_outputs()
    ] == [
        ("words", ["batch", "words_length"], "tensor(int64)"),
        ("words_mask", ["batch", "words_length"], "tensor(bool)"),
        ("both", ["batch", "words_length", 2], "tensor(float)"),
        ("both_mask", ["batch", "words_length"], "tensor(bool)"),
        ("last", ["batch", 2], "tensor(float)"),
    ]
    ids, mask = np.ones((2, 7), "int64"), np.arange(7)[None] < [[2], [5]]
    fine = {"words": ids, "words_mask": mask, "tags": ids[:, :6], "tags_mask": mask[:, :6]}
    assert np.array_equal(session.run(["both_mask"], fine)[0], mask)
    for changes, complaint in [
        *(({"words": ids * each}, "words must hold ids from 0 to 3") for each in (-1, 4, 2**32)),
        ({"words_mask": mask ^ [[1, 0, 1, 0, 0, 0, 0], [0] * 7] > 0}, "true up to the end of each"),
        ({"words_mask": mask[::-1]}, "must have the lengths of"),
        ({"words_mask": mask[:1]}, "words_mask must have the shape of words|must have the lengths"),
        ({"words_mask": mask | [[False], [True]]}, "words must have at most 5 steps"),
        ({"words_mask": mask & False, "tags_mask": mask[:, :6] & False}, "no empty sequence"),
    ]:
        with pytest.raises(Exception, match=complaint):
            session.run(["last"], fine | changes)


def test_a_layer_with_the_name_of_a_mask_is_refused(path):
    with pytest.raises(ConfigError, match="'x_mask', which is also the name of a layer"):
        exported(path, layer.pooling(dense("x", 2, nesting=1), name="x_mask"))


def test_a_refusal_names_the_layer_and_the_earlier_file_stays(path):
    bag = layer.fc(layer.data("bag", data_type.sparse_binary_vector(5)), 2)
    side = layer.fc(dense("x", 2), 2, name="side")
    path.write_text("earlier")
    with pytest.raises(ConfigError, match=r"layer 'bag' \(data\), which is sparse"):
        exported(path, layer.addto([bag, side]))
    assert path.read_text() == "earlier"
    exported(path, layer.addto([bag, side]), output="side")
    assert [each.name for each in session_of(path).get_inputs()] == ["x"]


def test_runtimes_get_the_operators_that_they_have_kernels_for(path):
    x = layer.batch_norm(layer.img_conv(image("x", 2, 6, 6), 3, 4), "relu")
    x = layer.img_pool(layer.img_pool(x, 2, 1), 2, pool_type="avg")
    for act in ("elu", "leaky_relu", "softrelu"):
        x = layer.fc(x, 3, act)
    pool = exported(path, layer.layer_norm(x, "softmax"))
    graph = onnx.load(path).graph
    fixed, computed = {"", *(each.name for each in graph.initializer)}, []
    for node in graph.node:
        fixed.update(node.output) if fixed >= {*node.input} else computed.append(node.op_type)
    assert " ".join(computed) == (
        "Conv BatchNormalization Relu MaxPool AveragePool Reshape Gemm Elu Gemm LeakyRelu Gemm "
        "Softplus LayerNormalization Softmax Identity"
    )
    assert {each.name for each in graph.initializer} >= set(pool)


def test_a_cost_that_holds_the_classifier_is_refused(path):
    cost = layer.hsigmoid(layer.fc(dense("x", 2), 3), integer("label", 4), name="tree")
    with pytest.raises(ConfigError, match=r"layer 'tree' \(hsigmoid\)"):
        exported(path, cost)


@pytest.mark.parametrize(
    ("output", "words"),
    [([], "list of those"), (3, "got 3"), ("oot", "no layer 'oot'"), ("x", "is a data layer")],
)
def test_a_wrong_output_is_refused(output, words, path):
    with pytest.raises(ArgumentError, match=words):
        exported(path, layer.fc(dense("x", 2), 2, name="out"), output=output)


def test_weights_of_another_shape_are_refused(path):
    config = parse_network(layer.fc(dense("x", 2), 3, name="out", bias_attr=False))
    with pytest.raises(ConfigError, match=r"'_out.w0' has shape \(3, 2\)"):
        export(config, parameters.ParameterPool({"_out.w0": np.ones((3, 2))}), path)


def test_weights_beyond_one_file_are_refused(path, monkeypatch):
    monkeypatch.setattr("oarlock.compat.onnx.message._MOST_BYTES", 35)
    with pytest.raises(ConfigError, match="one ONNX file holds less"):
        exported(path, layer.fc(dense("x", 2), 3))


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_the_missing_extra_is_named(package, path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    config = parse_network(layer.fc(dense("x", 2), 3))
    with pytest.raises(MissingExtraError, match="extra 'onnx'"):
        export(config, parameters.create(config), path)
