"""`oarlock convert`."""

import os
import shutil

import numpy as np
import pytest

from oarlock import cli, parameters, topology
from oarlock.parameters import ParameterPool
from oarlock.proto.caffe_pb2 import NetParameter
from oarlock.topology import data_type, layer, parse_network
from tests.parameters.formats.samples import HOLDS, assert_same

W = np.arange(6, dtype=np.float32).reshape(2, 3)
CONFIG = parse_network(layer.fc(layer.data("x", data_type.dense_vector(2)), 3, name="out"))
ARRAYS = {"_out.w0": W, "_out.wbias": W[:1]}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder. With `fails`, it must print one line that has it."""
    monkeypatch.chdir(tmp_path)

    def run(*words, fails=None):
        status = cli.main(["convert", *map(str, words)])
        out, err = capsys.readouterr()
        assert status == (fails is not None), err
        assert fails is None or (fails in err and err.count("\n") == 1), err
        return out

    return run


def test_weights_survive_a_chain_through_every_format(convert):
    ParameterPool(ARRAYS).save("start.npz")
    for source, target in zip(["start.npz", *HOLDS], HOLDS, strict=False):
        assert convert(source, target).startswith(f"Wrote 2 arrays to {target} (")
        assert_same(parameters.load(target), ARRAYS)
    convert("w.bin", "bundle.pb", "--format", "caffe2_tensors")
    assert "(caffe2_tensors to npz)" in convert("bundle.pb", "end.npz")


def test_what_the_target_cannot_hold_is_skipped_or_converted_on_request(convert):
    ParameterPool({"w": np.float64(W), "words[0]": [b"a"], "n": np.int32([7])}).save("w.npz")
    convert("w.npz", "w.safetensors", fails="'words[0]' is bytes")
    convert("w.npz", "w.safetensors", "--skip", "wrods*", fails="matches no parameter")
    convert("w.npz", "w.safetensors", "--skip", "words[0]", "--dtype", "float16")
    assert_same(parameters.load("w.safetensors"), {"w": np.float16(W), "n": np.int32([7])})
    ParameterPool({"w": W * 1e6}).save("w.npz")
    convert("w.npz", "w.safetensors", "--dtype", "float16", fails="too large for float16")


def test_a_topology_gives_shapes_and_stays_in_a_merged_model(convert):
    ParameterPool({name: array.ravel() for name, array in ARRAYS.items()}).save("flat.npz")
    topology.save(CONFIG, "model.pbtxt")
    convert("flat.npz", "a.paddle", "--topology", "model.pbtxt")
    convert("a.paddle", "b.paddle")
    convert("b.paddle", "again.pbtxt")
    assert topology.load("again.pbtxt") == CONFIG
    convert("flat.npz", "shaped.npz", "--topology", "b.paddle")
    assert_same(parameters.load("shaped.npz"), ARRAYS)
    convert("flat.npz", "x.npz", "--topology", "a.paddle", "--skip", "*bias", fails="1 missing")


@pytest.mark.parametrize(
    ("relative", "kind"),
    [
        ("corpus/paddle/protostr/test_fc.protostr", "ModelConfig"),
        ("corpus/paddle/protostr/test_split_datasource.protostr", "TrainerConfig"),
        ("corpus/caffe/examples/mnist/lenet.prototxt", "NetParameter"),
        ("reference/caffe/net/v1_layers/net.prototxt", "NetParameter"),
        ("corpus/caffe/examples/mnist/lenet_solver.prototxt", "SolverParameter"),
        ("reference/caffe2/convnet/predict_net.pbtxt", "NetDef"),
        ("reference/caffe2/netdef/net.pbtxt", "NetDef"),
    ],
)
def test_a_config_keeps_its_type_between_text_and_binary(convert, shared, tmp_path, relative, kind):
    source = shared(relative)
    assert convert(source, "a.pb") == f"Wrote a {kind} to a.pb as binary.\n"
    assert convert("a.pb", "b.pbtxt") == f"Wrote a {kind} to b.pbtxt as text.\n"
    convert("b.pbtxt", "c.pb")
    expected = source.with_suffix(".pb") if kind == "NetDef" else tmp_path / "a.pb"
    assert (tmp_path / "c.pb").read_bytes() == expected.read_bytes()


def test_weights_that_are_a_message_have_a_text_form(convert):
    ParameterPool(ARRAYS).save("init_net.pb")
    convert("init_net.pb", "init_net.pbtxt")
    convert("init_net.pbtxt", "again.pb")
    assert_same(parameters.load("again.pb"), ARRAYS)


def test_mistakes_are_one_line_and_write_nothing(convert, tmp_path):
    ParameterPool(ARRAYS).save("w.npz")
    topology.save(CONFIG, "model.pbtxt")
    (tmp_path / "typo.prototxt").write_text('name: "a"\nlayer {\n  nmae: "b" }')
    net = NetParameter(name="a", layer=[{"name": "b", "type": "ReLU"}]).SerializeToString()
    (tmp_path / "fork.pb").write_bytes(net + b"\x48\1")
    before = set(tmp_path.iterdir())
    convert("absent", "x.npz", fails="Cannot read absent")
    convert("w.npz", "./w.npz", fails="destroy the source")
    convert("w.npz", "x.pickle", fails="names no weight format")
    convert("w.npz", "x.pbtxt", fails="no text form")
    convert("w.npz", "x.tar", "--averaged", fails="Only a checkpoint")
    convert("model.pbtxt", "x.npz", fails="is a config, and not weights")
    convert("model.pbtxt", "x.pb", "--dtype", "float32", fails="--dtype is for weights")
    convert("typo.prototxt", "x.pb", fails="typo.prototxt, line 3")
    convert("fork.pb", "x.prototxt", fails="field 9 of NetParameter")
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_column_major_array_keeps_its_values_in_every_format(convert, dtype):
    np.savez("start.npz", w=W.astype(dtype).T)
    for target in HOLDS:
        convert("start.npz", target)
        assert parameters.load(target)["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_an_old_caffemodel_keeps_the_fields_by_which_caffe_fits_a_padded_bias(convert, tmp_path):
    old = {"num": 1, "channels": 1, "height": 1, "width": 3}
    net = NetParameter(layers=[{"name": "fc", "blobs": [{**old, "data": [1, 2, 3]}]}])
    (tmp_path / "old.caffemodel").write_bytes(net.SerializeToString())
    convert("old.caffemodel", "new.caffemodel")
    (blob,) = NetParameter.FromString((tmp_path / "new.caffemodel").read_bytes()).layer[0].blobs
    assert ({axis: getattr(blob, axis) for axis in old}, blob.data) == (old, [1, 2, 3])


def test_a_pipe_is_neither_waited_for_nor_replaced(convert, tmp_path):
    ParameterPool(ARRAYS).save("w.npz")
    os.mkfifo("pipe.npz")
    convert("w.npz", "pipe.npz", fails="pipe or a device")
    assert (tmp_path / "pipe.npz").is_fifo()
    convert("pipe.npz", "x.npz", fails="pipe or a device")
    convert("x" * 300 + ".py", "x.npz", fails="too long")
    convert("w.npz", "x\0.npz", fails="zero byte")


def test_a_parameter_that_is_added_to_our_pass_folder_is_not_left_out(convert, tmp_path):
    ParameterPool(ARRAYS).save("pass-00000")
    shutil.copy("pass-00000/_out.w0", "pass-00000/table")
    convert("pass-00000", "w.npz")
    assert_same(parameters.load("w.npz"), {**ARRAYS, "table": W.ravel()})


def test_an_hdf5_model_does_not_lead_to_another_file(convert):
    h5py = pytest.importorskip("h5py")
    with h5py.File("other.h5", "w") as other, h5py.File("link.h5", "w") as link:
        other["data/fc/0"] = W
        link["data"] = h5py.ExternalLink("other.h5", "data")
    convert("other.h5", "w.npz")
    convert("link.h5", "w.npz", fails="only a link")


@pytest.mark.parametrize(("stray", "shown"), [(b"\x1b[2J", r"\x1b[2J"), (b"\0", "line 2: found")])
def test_a_stray_byte_in_a_config_is_spelled_out_with_its_line(convert, tmp_path, stray, shown):
    (tmp_path / "solver.prototxt").write_bytes(b"base_lr: 0.1\n" + stray)
    convert("solver.prototxt", "x.pb", fails=shown)
