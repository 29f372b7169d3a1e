"""Layers, topologies, parameters' files and inference."""

import gzip
import io
import pickle
import struct
import sys
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest

from oarlock import OarlockError, topology
from oarlock.compat.paddle import v2 as paddle
from oarlock.compat.paddle.trainer_config_helpers.builder import current
from oarlock.proto import ParameterConfig
from tests.compat.paddle import book_configs
from tests.compat.paddle.test_corpus import text_of

Parameters = paddle.parameters.Parameters


def dense(name, size):
    return paddle.layer.data(name, paddle.data_type.dense_vector(size))


@pytest.mark.parametrize("name", [name for name in vars(book_configs) if name.startswith("book")])
def test_a_topology_is_what_paddle_picked_for_the_book(shared, name):
    theirs = topology.load(shared(f"corpus/paddle/parsed/{name}.protostr"))
    theirs.sub_models[0].ClearField("reversed")
    getattr(book_configs, name)()
    extras = [paddle.layer.get_layer(each.input_layers[0]) for each in theirs.evaluators]
    outputs = list(map(paddle.layer.get_layer, theirs.output_layer_names))
    unused = paddle.layer.recurrent_group(lambda x: paddle.layer.fc(x, 2), dense("unused", 2))
    paddle.evaluator.sum(unused)
    assert text_of(paddle.layer.parse_network(outputs, extras)) == text_of(theirs)
    assert len(current().model.layers) > len(theirs.layers)


def test_the_books_trained_tar_infers(shared):
    out = paddle.layer.fc(input=dense("x", 13), size=1, act=paddle.activation.Linear())
    with shared("corpus/paddle/fit_a_line/fit_a_line.tar").open("r") as file:
        parameters = Parameters.from_tar(file)
    found = paddle.infer(output_layer=out, parameters=parameters, input=[[x] for x in np.eye(13)])
    np.testing.assert_allclose(found[[0, 12], 0], [21.815633, 11.768384], rtol=1e-6)


def test_a_generator_infers_scores_and_ids(shared):
    layer, named = paddle.layer, paddle.attr.Param

    def step(offset, word):
        x = offset + layer.mixed(5, layer.full_matrix_projection(word, 5, named("transtable")))
        back = layer.trans_full_matrix_projection(x, 5, named("wordvec"))
        return layer.mixed(5, back, act=paddle.activation.Exp())

    inputs = [layer.StaticInput(dense("offset", 1)), layer.GeneratedInput(5, "wordvec", 5)]
    parameters = paddle.parameters.create(out := layer.beam_search(step, inputs, 0, 4, 2, 10))
    for name in parameters:
        with shared(f"corpus/paddle/rnn_gen/t1/{name}").open("rb") as file:
            parameters.deserialize(name, file)
    scores, ids = paddle.infer(out, parameters, [([0],)], field=["prob", "id"])
    assert ids.tolist() == [4, 1, 2, 3, 4, -1, 5, 0, 1, 2, 3, 4, -1]
    np.testing.assert_allclose(scores, [[0, -0.2]], atol=1e-6)
    with pytest.raises(OarlockError, match="no field 'value'"):
        paddle.infer(out, parameters, [([0],)])


def test_arithmetic_on_layers():
    def formula(x, z, functions):
        y = 2 - (x - 3) * z + 0.5 * functions.exp(-x)
        y += z
        return z * functions.sqrt(1 + functions.square(y - x)) - z

    out, random = formula(dense("x", 3), dense("z", 1), paddle.op), np.random.default_rng(0)
    x, z = random.normal(size=(4, 3)), random.normal(size=(4, 1))
    found = paddle.infer(out, Parameters(), list(zip(x, z, strict=True)))
    np.testing.assert_allclose(found, formula(x, z, np), rtol=1e-5)


def test_a_gated_unit():
    out = paddle.layer.gated_unit(dense("x", 3), 2, name="g")
    w, x = paddle.parameters.create(out), np.random.default_rng(0).normal(size=(4, 3))
    expected = x @ w["_g_input_proj.w0"] / (1 + np.exp(-x @ w["_g_gate.w0"]))
    np.testing.assert_allclose(paddle.infer(out, w, x[:, None]), expected, rtol=1e-5)


def test_a_layer_that_cannot_run_is_refused_only_where_it_is_needed():
    out = paddle.layer.fc(dense("x", 3), 2, paddle.activation.Softmax())
    drawn, parameters = paddle.layer.sampling_id(out), paddle.parameters.create(out)
    assert paddle.infer(out, parameters, [([1, 2, 3],)]).sum() == pytest.approx(1)
    with pytest.raises(OarlockError, match=r"\(sampling_id\) has a type that oarlock cannot run"):
        paddle.infer(drawn, parameters, [([1, 2, 3],)], field="id")


def test_the_seed_picks_the_weights_and_a_second_set_differs():
    out = paddle.layer.fc(dense("x", 3), 2, bias_attr=False, name="f")

    def draw(seed):
        paddle.init(seed=seed)
        return [paddle.parameters.create(out)["_f.w0"].tobytes() for _ in range(2)]

    assert draw(5) == draw(5)
    assert len({*draw(5), *draw(9)}) == 4


def test_a_tar_has_paddles_members_and_fills_the_parameters_that_both_have():
    conv = paddle.layer.img_conv(dense("x", 8), 2, 3, "c", num_channels=2)
    (first := paddle.parameters.create(conv)).to_tar(file := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
        assert tar.getnames() == ["_c.w0", "_c.w0.protobuf", "_c.wbias", "_c.wbias.protobuf"]
        values, config = (tar.extractfile(name).read() for name in tar.getnames()[:2])
    assert values == struct.pack("IIQ", 0, 4, 24) + first["_c.w0"].tobytes()
    assert ParameterConfig.FromString(config) == current().parameters["_c.w0"]

    second = paddle.parameters.create(paddle.layer.fc(conv, 1))
    second.init_from_tar(io.BytesIO(gzip.compress(file.getvalue())))
    assert second["_c.w0"].tolist() == first["_c.w0"].tolist()
    other = paddle.parameters.create(paddle.layer.fc(dense("y", 1), 1))
    with pytest.raises(OarlockError, match="none of"):
        other.init_from_tar(io.BytesIO(file.getvalue()))
    with pytest.raises(OarlockError, match="cut short|not a whole"):
        Parameters.from_tar(io.BytesIO(file.getvalue()[:1500]))


def test_a_serialized_topology_is_paddles_pickle_and_infers(monkeypatch):
    word = paddle.layer.data("word", paddle.data_type.integer_value_sequence(300))
    parameters = paddle.parameters.create(out := paddle.layer.embedding(word, 2, "e"))
    (model := paddle.topology.Topology(out)).serialize_for_inference(file := io.BytesIO())

    theirs = SimpleNamespace(InputType=type("InputType", (), {}))
    for name in ("paddle", "paddle.trainer", "paddle.trainer.PyDataProvider2"):
        monkeypatch.setitem(sys.modules, name, theirs)
    held = pickle.loads(file.getvalue(), encoding="latin-1")
    assert held["protobin"].encode("latin-1") == model.proto().SerializeToString()
    types = [(name, vars(each)) for name, each in held["data_type"]]
    assert types == [("word", {"dim": 300, "seq_type": 1, "type": 3})]

    inference = paddle.inference.Inference(parameters, fileobj=io.BytesIO(file.getvalue()))
    found = inference.infer([([7, 299],), ([0],)])
    assert found.tolist() == parameters["_e.w0"][[7, 299, 0]].tolist()
