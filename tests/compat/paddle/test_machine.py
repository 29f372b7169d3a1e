"""What a GradientMachine takes and gives: sequences, sparse rows, ids, metrics and state."""

import numpy as np
import pytest

from oarlock.base.errors import ArgumentError, ConfigError, DataError, UnknownNameError
from oarlock.compat.paddle import DataProviderConverter, parse_config, swig_paddle
from oarlock.compat.paddle import trainer_config_helpers as p
from oarlock.compat.paddle.swig_paddle import IVector, Matrix
from oarlock.topology import data_type, layer, parse_network
from tests.compat.paddle import book_configs
from tests.compat.paddle.common import (
    LINE_TYPES,
    arguments,
    buffers,
    line,
    line_samples,
    machine_of,
    outputs,
)

LINEAR = p.LinearActivation()


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_nested_sequences_and_sparse_rows_go_in_and_come_out_packed():
    def config():
        words = p.embedding_layer(p.data_layer("word", 5), 2, "words", p.ParamAttr("table"))
        sums = p.pooling_layer(words, p.SumPooling(), agg_level=p.AggregateLevel.TO_SEQUENCE)
        rows = [p.data_layer("marks", 5), p.data_layer("pairs", 5)]
        p.data_layer("unused", 1)
        p.outputs(words, sums, p.fc_layer(rows, 2, LINEAR, None, p.ParamAttr("table"), False))

    machine, out = machine_of(config), outputs()
    types = (
        data_type.integer_value_sub_sequence(5),
        data_type.sparse_binary_vector(5),
        data_type.sparse_float_vector(5),
    )
    args = DataProviderConverter(types)(
        [([[1, 2], [3]], [0, 4], [(1, 0.5)]), ([[4, 0, 0]], [], [])]
    )
    machine.forward(args, out, swig_paddle.PASS_TEST)
    table = buffers(machine)["table"]
    for each in (args, out):
        assert list(each.getSlotSequenceStartPositions(0)) == [0, 3, 6]
        assert list(each.getSlotSubSequenceStartPositions(0)) == [0, 2, 3, 6]
    close(out.getSlotValue(0).copyToNumpyMat(), table[[1, 2, 3, 4, 0, 0]])
    close(
        out.getSlotValue(1).copyToNumpyMat(),
        [table[1] + table[2], table[3], table[4] + 2 * table[0]],
    )
    assert list(out.getSlotSequenceStartPositions(1)) == [0, 2, 3]
    assert out.getSlotSubSequenceStartPositions(1) is out.getSlotIds(1) is None
    close(out.getSlotValue(2).copyToNumpyMat(), [table[0] + table[4] + 0.5 * table[1], [0, 0]])

    args.setSlotSubSequenceStartPositions(0, IVector.create([0, 2, 6]))
    with pytest.raises(DataError, match="Slot 0 .* 'word'.* whole, non-empty parts"):
        machine.forwardTest(args)
    args.setSlotSequenceStartPositions(0, IVector.create([0, 2, 5]))
    with pytest.raises(DataError, match="rise from 0 to its 6 rows"):
        machine.forwardTest(args)


def test_ids_metrics_and_inner_layers_with_a_label_of_size_one():
    def config():
        scores = p.addto_layer(p.data_layer("x", 3), p.SoftmaxActivation(), "scores")
        p.outputs(p.classification_cost(scores, p.data_layer("y", 1)), p.maxid_layer(scores))

    machine, types = (
        machine_of(config),
        {"x": data_type.dense_vector(3), "y": data_type.integer_value(4)},
    )
    evaluator, x = machine.makeEvaluator(), np.log([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]])
    evaluator.start()
    for labels in ([0, 2], [1, 2]):
        cost, best = machine.forwardTest(arguments(types, zip(x, labels, strict=True)))
        machine.eval(evaluator)
    evaluator.finish()
    close(cost["value"], -np.log([[0.3], [0.7]]))
    assert (best["id"].tolist(), best["value"]) == ([0, 2], None)
    close(best["prob"], [[0.5], [0.7]])
    close(machine.getLayerOutputs("scores")["scores"]["value"], np.exp(x))
    assert evaluator.getNames() == ["classification_error_evaluator"]
    assert evaluator.getValue("classification_error_evaluator") == 0.25
    evaluator.start()
    assert evaluator.getNames() == []
    with pytest.raises(UnknownNameError, match="Did you mean 'scores'"):
        machine.getLayerOutputs(["score"])
    with pytest.raises(DataError, match="field 'y' of sample 1 is 3, which is out of range"):
        machine.forwardTest(arguments(types, zip(x, [0, 3], strict=True)))


def test_a_labelled_decoder_gives_its_path_and_its_errors():
    def config():
        x, zero = p.data_layer("x", 2), p.ParamAttr(initial_std=0)
        p.outputs(p.crf_decoding_layer(x, 2, p.data_layer("y", 2), zero))

    types = {"x": data_type.dense_vector_sequence(2), "y": data_type.integer_value_sequence(2)}
    (found,) = machine_of(config).forwardTest(arguments(types, [(np.eye(2)[[1, 0, 1]], [1, 1, 1])]))
    assert (found["id"].tolist(), found["value"].tolist()) == ([1, 0, 1], [[0], [1], [0]])


@pytest.mark.parametrize(
    ("name", "ids", "starts"),
    [
        ("beam", [4, 1, 2, 3, 4, -1, 5, 0, 1, 2, 3, 4, -1] * 2, [0, 13, 26]),
        ("nest", [1, 2, 3, 4] * 2, [0, 8]),
    ],
)
def test_a_generator_gives_paddles_layout(shared, name, ids, starts):
    machine, out = machine_of(getattr(book_configs, f"rnn_gen_{name}")), outputs()
    machine.loadParameters(shared("corpus/paddle/rnn_gen/t1"))
    nested = name == "nest"
    types = [data_type.integer_value(9), data_type.dense_vector(2, 2 * nested)]
    samples = [(0, [[[0, 0]], [[0, 0]]])] if nested else [(0, [0, 0]), (1, [0, 0])]
    machine.forward(DataProviderConverter(types)(samples), out, swig_paddle.PASS_TEST)
    assert (list(out.getSlotIds(0)), list(out.getSlotSequenceStartPositions(0))) == (ids, starts)
    if nested:
        assert list(out.getSlotSubSequenceStartPositions(0)) == [0, 4, 8]
    else:
        close(out.getSlotIn(0).copyToNumpyMat(), [[0, -0.2]] * 2)


def noisy():
    p.settings(4, 0.5)
    x = p.batch_norm_layer(p.data_layer("x", 3), LINEAR, "norm")
    p.outputs(p.sum_cost(p.dropout_layer(x, 0.5, "kept")))


X = {"x": data_type.dense_vector(3)}
ROWS = np.random.default_rng(0).normal(size=(8, 1, 3))


def test_backward_has_the_dropout_of_its_forward_and_statistics_move_once():
    machine, args, masks = machine_of(noisy), arguments(X, ROWS.tolist()), []
    for _ in range(2):
        machine.forward(args, outputs(), swig_paddle.PASS_TRAIN)
        masks.append(machine.getLayerOutputs("kept")["kept"]["value"] != 0)
        machine.backward()
    assert (masks[0] != masks[1]).any()
    close(buffers(machine, swig_paddle.PARAMETER_GRADIENT)["_norm.wbias"][0], np.sum(masks, (0, 1)))
    machine.forwardTest(args)
    close(buffers(machine)["_norm.w1"], 0.19 * ROWS.mean(0))
    assert [each.getID() for each in machine.getNonStaticParameters()] == [0, 3]
    assert [each is not None for each in machine.getParameter(1).getBufs()] == [True] + [False] * 18


def test_the_trainers_outputs_have_the_dropout_of_its_step():
    trainer = swig_paddle.Trainer.create(parse_config(noisy), machine := machine_of(noisy))
    for count in (1, 2):
        before = buffers(machine)
        machine.getParameter(3).getBuf(0).toNumpyArrayInplace()[:] = 0.25
        trainer.trainOneDataBatch(8, arguments(X, ROWS.tolist()))
        kept = machine.getLayerOutputs("kept")["kept"]["value"]
        close(trainer.getForwardOutput()[0]["value"][:, 0], kept.sum(1))
        close(buffers(machine)["_norm.wbias"][0], 0.25 - 0.5 * (kept != 0).sum(0))
        close(buffers(machine)["_norm.w1"], (1 - 0.9**count) * ROWS.mean(0))
        assert (buffers(machine)["_norm.w0"] != before["_norm.w0"]).all()


def test_a_shared_parameter_is_complete_after_its_first_user():
    def config():
        x = p.fc_layer(p.data_layer("x", 3), 3, name="a", param_attr=p.ParamAttr("tied"))
        x = p.fc_layer([x, x], 3, name="b", param_attr=[p.ParamAttr("tied"), p.ParamAttr()])
        p.outputs(p.sum_cost(x))

    order = []
    machine_of(config).forwardBackward(arguments(X, ROWS.tolist()), outputs(), 0, order.append)
    assert [each.getName() for each in order] == ["_b.wbias", "_b.w1", "_a.wbias", "tied"]


def test_an_arrays_last_axes_are_the_frame_and_our_own_topologies_run():
    image = layer.data("image", data_type.dense_vector(8), height=2, width=4)
    machine = swig_paddle.GradientMachine.createFromConfigProto(
        parse_network(layer.img_pool(image, 2))
    )
    converter, pixels = DataProviderConverter([data_type.dense_vector(8)]), np.arange(8)
    assert machine.forwardTest(converter([(pixels,)]))[0]["value"].tolist() == [[5, 7]]
    args = converter([(pixels.reshape(2, 4),)])
    assert (args.getSlotFrameHeight(), args.getSlotFrameWidth()) == (2, 4)
    assert machine.forwardTest(args)[0]["value"].tolist() == [[5, 7]]
    with pytest.raises(DataError, match=r"Field 0 of sample 1 has shape \(4, 2\)"):
        converter([(pixels.reshape(2, 4),), (pixels.reshape(4, 2),)])


def test_misuse_is_refused_by_name(tmp_path):
    config, good = line(), arguments(LINE_TYPES, line_samples(4))
    machine = machine_of(config)
    with pytest.raises(swig_paddle.UnsupportError, match="needs a forward pass"):
        machine.backward()
    with pytest.raises(swig_paddle.UnsupportError, match="no gradient buffers"):
        machine_of(config, swig_paddle.CREATE_MODE_TESTING).forwardBackward(good, outputs(), 0)
    with pytest.raises(ArgumentError, match="needs a ModelConfig, got TrainerConfig"):
        swig_paddle.GradientMachine.createFromConfigProto(config)
    with pytest.raises(ArgumentError, match="passType"):
        machine.forward(good, outputs(), 7)
    with pytest.raises(ArgumentError, match="'w' has 6 values, but 2"):
        machine.getParameter(0).getBuf(0).copyFromNumpyArray([1, 2])
    with pytest.raises(swig_paddle.IOError, match="absent"):
        machine.getParameter(0).load(tmp_path / "absent")
    machine.getParameter(0).save(tmp_path / "other")
    with pytest.raises(ConfigError, match="needs parameter 'w' .* lacks it"):
        machine.loadParameters(tmp_path)
    for value, complaint in (
        (None, "Slot 1 .* 'y', is empty"),
        (Matrix.createZero(4, 3), "has 3 columns, but needs 2"),
        (Matrix.createZero(5, 2), "same number of samples"),
    ):
        good.setSlotValue(1, value)
        with pytest.raises(DataError, match=complaint):
            machine.forwardTest(good)
    good.resize(1)
    with pytest.raises(DataError, match=r"1 slot\(s\), but the model's inputs are \['x', 'y'\]"):
        machine.forwardTest(good)


def test_flags_pick_the_seed_and_the_folder(tmp_path):
    usual = buffers(machine_of(line()))["w"]
    try:
        swig_paddle.initPaddle("--use_gpu=0", "--seed=5", f"--save_dir={tmp_path}")
        assert (buffers(machine_of(line()))["w"] != usual).all()
        assert swig_paddle.Trainer.create(line())._config.save_dir == str(tmp_path)
    finally:
        swig_paddle.initPaddle()
    assert (buffers(machine_of(line()))["w"] == usual).all()
