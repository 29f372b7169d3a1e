"""The weight files of Caffe and Caffe2, against those that they wrote."""

import h5py
import numpy as np
import pytest

from oarlock import FileFormatError, parameters
from oarlock.compat import caffe
from oarlock.parameters import ParameterPool
from oarlock.proto.caffe2_pb2 import NetDef, TensorProtos
from oarlock.proto.caffe_pb2 import NetParameter
from tests.parameters.formats.samples import assert_same

W = np.arange(6, dtype=np.float32).reshape(2, 3)
BLOB = {"shape": {"dim": [2, 3]}, "data": range(6)}


def load(tmp_path, message):
    (tmp_path / "file").write_bytes(message.SerializeToString())
    return parameters.load(tmp_path / "file")


def test_every_model_that_caffe_wrote(shared):
    paths = list(shared("reference/caffe").rglob("*.caffemodel"))
    assert len(paths) > 50
    for path in paths:
        net, expected = NetParameter.FromString(path.read_bytes()), {}
        for layer in [*net.layers, *net.layer]:
            for at, blob in enumerate(layer.blobs):
                legacy = blob.num and (blob.num, blob.channels, blob.height, blob.width)
                values = np.float32(list(blob.data))
                expected[f"{layer.name}/{at}"] = values.reshape(legacy or blob.shape.dim)
        assert_same(parameters.load(path), expected)


def test_all_three_generations_of_layers(tmp_path):
    legacy = {"num": 1, "channels": 1, "height": 2, "width": 3, "double_data": range(6)}
    old = [{"name": "v1", "type": 14, "top": ["y"], "blobs": [legacy]}]
    old.append({"layer": {"name": "v0", "blobs": [BLOB]}})
    pool = load(tmp_path, NetParameter(layers=old))
    assert_same(pool, {"v1/0": np.float64(W).reshape(1, 1, 2, 3), "v0/0": W})
    assert ParameterPool({"v1/0": -W, "v0/0": -W}).update(pool).complete


def test_layers_of_one_name_must_agree(tmp_path):
    net = NetParameter(layer=[{"name": "a", "blobs": [BLOB]}] * 2)
    assert_same(load(tmp_path, net), {"a/0": W})
    net.layer[1].blobs[0].data[0] = 9
    with pytest.raises(FileFormatError, match="two arrays named 'a/0'"):
        load(tmp_path, net)


def test_a_pool_with_each_shared_blob_once_fits_but_is_no_caffemodel(shared, tmp_path):
    loaded = parameters.load(shared("reference/caffe/net/shared_weights/weights.caffemodel"))
    owned = {name: loaded[name] for name in ("encode/0", "encode/1", "decode/1", "reshaped/1")}
    pool = ParameterPool({name: 0 * array for name, array in owned.items()})
    pool.update(loaded)
    assert_same(pool, owned)
    with pytest.raises(ValueError, match="no 'decode/0'. For a net that shares"):
        pool.save(tmp_path / "w.caffemodel")
    assert not list(tmp_path.iterdir())


def test_a_gap_that_the_first_release_left_is_read(tmp_path):
    net = NetParameter(layer=[{"name": "a", "blobs": [{}, {"shape": {"dim": [1]}, "data": [3]}]}])
    assert_same(load(tmp_path, net), {"a/1": np.float32([3])})


def test_one_value_is_saved_to_fit_a_blob_of_no_axes_too(tmp_path):
    ParameterPool({"a/0": np.float32([3])}).save(tmp_path / "w.caffemodel")
    (blob,) = NetParameter.FromString((tmp_path / "w.caffemodel").read_bytes()).layer[0].blobs
    assert (blob.num, blob.channels, blob.height, blob.width) == (1, 1, 1, 1)
    assert parameters.load(tmp_path / "w.caffemodel")["a/0"].shape == (1,)


@pytest.mark.parametrize("case", ["shared_weights", "relu_prelu_elu", "v1_layers"])
def test_a_model_fits_its_nets_pool_and_a_saved_pool_fits_the_net(shared, tmp_path, case):
    folder = shared(f"reference/caffe/net/{case}")
    loaded = parameters.load(folder / "weights.caffemodel")
    first, second = (caffe.Net(folder / "net.prototxt", caffe.TRAIN) for _ in range(2))
    first.parameters.update(loaded)
    (first if case == "shared_weights" else first.parameters).save(tmp_path / "w.caffemodel")
    second.copy_from(tmp_path / "w.caffemodel")
    for name, array in loaded.items():
        layer, _, at = name.rpartition("/")
        assert np.array_equal(second.params[layer][int(at)].data.ravel(), array.ravel())


def test_our_file_may_be_edited_as_a_message(tmp_path):
    ParameterPool({"a/0": W, "b/0": W}).save(tmp_path / "w.caffemodel")
    net = NetParameter.FromString((tmp_path / "w.caffemodel").read_bytes())
    del net.layer[0]
    assert_same(load(tmp_path, net), {"b/0": W})


def test_a_model_in_hdf5(tmp_path):
    path = tmp_path / "w.caffemodel.h5"
    with h5py.File(path, "w") as file:
        file["data/block/conv/0"], file["diff/block/conv/0"] = W, -W
    assert_same(parameters.load(path), {"block/conv/0": W})
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(FileFormatError, match="not a whole Caffe model in HDF5"):
        parameters.load(path)


@pytest.mark.parametrize(
    ("relative", "count"),
    [("fills/init_net.pb", 13), ("convnet/init_net.pb", 6), ("tensor_protos/bundle.pb", 4)],
)
def test_the_blobs_are_those_that_caffe2_made(shared, relative, count):
    path = shared(f"reference/caffe2/{relative}")
    pool = parameters.load(path)
    assert len(pool) == count
    with np.load(path.with_name("expected.npz")) as expected:
        assert_same(pool, {name: expected[name] for name in pool})


def test_our_operators_are_those_that_caffe2_writes(shared, tmp_path):
    path = shared("reference/caffe2/fills/init_net.pb")
    pool, theirs = parameters.load(path), NetDef.FromString(path.read_bytes())
    names = ["float32", "int32", "int64", "uint8", "string", "int16", "bool", "scalar"]
    ParameterPool({name: pool[name] for name in names}).save(tmp_path / "init_net.pb")
    ours = NetDef.FromString((tmp_path / "init_net.pb").read_bytes())
    for op in ours.op:
        op.name = ""
    assert list(ours.op) == [op for op in theirs.op if op.output[0] in names]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ({"type": "XavierFill"}, "'XavierFill'.*holds no weights"),
        ({"type": "Relu", "input": ["x"]}, "not an init_net"),
        ({"type": "GivenTensorFill", "arg": [{"name": "values", "ints": [1]}]}, "has 0 values"),
        ({"type": "GivenTensorIntFill", "arg": [{"name": "values", "ints": [2**31]}]}, "not int32"),
        (
            {"type": "ConstantFill", "arg": [{"name": "shape", "ints": [2**25] * 2}]},
            "GiB of memory",
        ),
        ({"type": "ConstantFill", "arg": [{"name": "shape", "ints": [-1]}]}, "impossible shape"),
        ({"type": "ConstantFill", "arg": [{"name": "value", "s": b"1"}]}, "value that fills it"),
    ],
)
def test_an_operator_that_gives_no_sure_values_is_refused(tmp_path, op, message):
    with pytest.raises(FileFormatError, match=message):
        load(tmp_path, NetDef(op=[{"output": ["w"], **op}]))


def test_segments_are_joined_and_must_be_complete(tmp_path):
    pieces = [
        {"name": "w", "dims": [2, 3], "float_data": range(a, b), "segment": {"begin": a, "end": b}}
        for a, b in ((4, 6), (0, 4))
    ]
    unnamed = {"dims": [1], "float_data": [7]}
    pool = load(tmp_path, TensorProtos(protos=[*pieces, unnamed]))
    assert_same(pool, {"w": W, "2": np.float32([7])})
    for wrong in (pieces[:1], pieces[1:], pieces * 2, [{**unnamed, "name": "w"}] * 2):
        with pytest.raises(FileFormatError, match="Tensor 'w'"):
            load(tmp_path, TensorProtos(protos=wrong))
