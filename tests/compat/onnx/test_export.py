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
    export(config, pool, path, **options)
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


@pytest.mark.parametrize("id", [-1, 4])
def test_an_id_out_of_range_is_an_error_in_the_runtime(id, path):
    exported(path, layer.embedding(integer("word", 4), 2))
    with pytest.raises(Exception, match="out of data bounds"):
        run_file(path, {"word": np.array([id])})


def test_other_layers_are_refused_by_name_and_the_earlier_file_stays(path):
    words = layer.embedding(layer.data("words", data_type.integer_value_sequence(5)), 2)
    last = layer.last_seq(layer.lstm(words, 2, name="memory"), name="last")
    side = layer.fc(dense("x", 2), 2, name="side")
    path.write_text("earlier")
    with pytest.raises(ConfigError, match=r"is a sequence; 'memory' \(lstm\); 'last' \(seqlastins"):
        exported(path, layer.addto([last, side]))
    assert path.read_text() == "earlier"
    exported(path, layer.addto([last, side]), output="side")
    assert [each.name for each in session_of(path).get_inputs()] == ["x"]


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


def test_the_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match="extra 'onnx'"):
        exported(path, layer.fc(dense("x", 2), 3))
