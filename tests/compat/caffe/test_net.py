"""A net as pycaffe programs use it, and as a topology with a pool."""

import numpy as np
import pytest
from google.protobuf import text_format

from oarlock import infer, topology
from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError
from oarlock.compat import caffe
from oarlock.trainer import SGDTrainer, optimizer
from tests.compat.caffe.nets import assert_close, dense, drawn, inputs, layer, net_of, weights_of

X = drawn(2, 3)
BODY = inputs(x=X.shape) + dense("x", "hidden", 4) + layer("ReLU", "hidden", "hidden", name="relu")
MLP = BODY + dense("hidden", "y", 2)


def computed(net, x):
    w = weights_of(net)
    hidden = np.maximum(x @ w["hidden/0"].T + w["hidden/1"], 0)
    return hidden, hidden @ w["y/0"].T + w["y/1"]


@pytest.fixture
def net():
    return net_of(MLP)


def test_pycaffes_call_forms(net, tmp_path):
    staged = layer("TanH", "y", "z", 'include { phase: TRAIN stage: "deep" min_level: 1 }')
    file, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    file.write_text(MLP + staged)
    net.save(weights)
    for other, outputs in [
        (caffe.Net(file, weights, caffe.TEST), ["y"]),
        (caffe.Net(str(file), str(weights), caffe.TRAIN), ["y"]),
        (caffe.Net(file, "TEST", weights, 1, ["deep"]), ["y"]),
        (caffe.Net(file, caffe.TRAIN, weights=weights, level=1, stages=["deep"]), ["z"]),
        (caffe.Net(file, caffe.TRAIN, 1, ["deep"], weights), ["z"]),
        (caffe.Net(file, caffe.TRAIN, 1, stages=["deep"], weights=weights), ["z"]),
        (caffe.Net(network_file=file, phase=caffe.TEST, weights=weights), ["y"]),
    ]:
        assert (other.inputs, other.outputs) == (["x"], outputs)
        np.testing.assert_equal(weights_of(other), weights_of(net))
    assert caffe.Net(file, caffe.TRAIN, 1, ["deep"]).outputs == ["z"]
    with pytest.raises(ArgumentError, match="phase must be TRAIN or TEST"):
        caffe.Net(file, "test")


def test_arrays_are_written_in_place_and_stay_live(net):
    x, hidden, bias = net.blobs["x"].data, net.blobs["hidden"].data, net.params["y"][1].data
    first = net.forward()["y"]
    x[...] = X
    bias += 5
    second = net.forward()["y"]
    assert_close(hidden, computed(net, X)[0])
    assert_close(second, computed(net, X)[1])
    assert_close(first + 5, computed(net, 0 * X)[1])
    net.params["y"][0].data *= 0
    assert_close(net.forward()["y"], np.tile(bias, (2, 1)))
    assert list(net.blobs) == ["x", "hidden", "y"] and list(net.params) == ["hidden", "y"]
    assert [each.type for each in net.layers] == ["Input", "InnerProduct", "ReLU", "InnerProduct"]


def test_reshaping_an_input(net):
    net.blobs["x"].reshape(5, 3)
    net.reshape()
    assert (net.blobs["y"].shape, net.blobs["hidden"].channels) == ((5, 2), 4)
    assert_close(net.forward(x=drawn(5, 3))["y"], computed(net, drawn(5, 3))[1])
    assert_close(net.forward_all(x=drawn(7, 3))["y"], computed(net, drawn(7, 3))[1])
    with pytest.raises(ConfigError, match=r"'hidden/0' would need shape \(4, 6\)"):
        net.forward(x=drawn(2, 6))
    assert_close(net.forward(x=X)["y"], computed(net, X)[1])


def test_a_part_of_the_net_forward_and_backward():
    net = net_of("force_backward: true ", MLP)
    hidden, w = computed(net, X)[0], weights_of(net)
    assert_close(net.forward(x=X, end="relu")["hidden"], hidden)
    assert not net.blobs["y"].data.any()
    net.blobs["hidden"].diff[...] = hidden
    assert_close(net.backward(start="relu")["x"], hidden @ w["hidden/0"])
    net.clear_param_diffs()
    for _ in range(2):
        found = net.backward(["hidden"], y=np.ones((2, 2)))
    assert_close(found["hidden"], w["y/0"].sum(0) * (hidden > 0))
    assert_close(net.params["y"][0].diff, 2 * np.tile(hidden.sum(0), (2, 1)))
    net.blobs["hidden"].data[...] = 0
    assert_close(net.forward(start="y")["y"], np.tile(w["y/1"], (2, 1)))


def test_weighted_tops_and_a_loss_without_one():
    net = net_of(
        inputs(x=X.shape),
        dense("x", "y", 3, "loss_weight: -2"),
        layer("EuclideanLoss", "y x", "", name="distance"),
    )
    y = net.forward(x=X)["y_y_0_split_0"]
    assert net.outputs == ["y_y_0_split_0"]
    assert not net.backward()["x"].any()
    assert_close(net.params["y"][1].diff, ((y - X) / 2 - 2).sum(0))


def test_mistakes_name_what_there_is(net):
    with pytest.raises(UnknownNameError, match="no blob 'hiden'. Did you mean 'hidden'"):
        net.blobs["hiden"]
    with pytest.raises(UnknownNameError, match="no input 'data'. Choose from 'x'"):
        net.forward(data=X)
    with pytest.raises(ArgumentError, match=r"'x' needs real numbers of shape \(2, 3\)"):
        net.forward(x=np.ones(4))
    with pytest.raises(ArgumentError, match="wrong order"):
        net.forward(start="y", end="relu")
    with pytest.raises(ConfigError, match="V0"):
        net_of('layers { layer { type: "conv" } }')


@pytest.mark.parametrize("name", ["net.caffemodel", "net.caffemodel.h5", "net.safetensors"])
def test_copy_from_reports_what_it_did_not_find(name, net, tmp_path, capsys):
    (net.parameters if name.endswith("safetensors") else net).save(tmp_path / name)
    other = net_of(BODY, dense("hidden", "new", 5), seed=1)
    before = weights_of(other)
    assert other.copy_from(tmp_path / name) == ["new"]
    assert capsys.readouterr().err.endswith("keep theirs: new\n")
    loaded = {key: each for key, each in weights_of(net).items() if key in before}
    np.testing.assert_equal(weights_of(other), {**before, **loaded})


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        (dense("hidden", "y", 3), r"Blob 0 of layer 'y' has shape \(3, 4\), but \(2, 4\)"),
        (layer("PReLU", "hidden", "y"), r"'y' has 1 blob\(s\), but 2"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(last, complaint, net, tmp_path):
    net.save(tmp_path / "net.caffemodel")
    other = net_of(BODY, last, seed=1)
    before = weights_of(other)
    with pytest.raises(ConfigError, match=complaint):
        other.copy_from(tmp_path / "net.caffemodel")
    np.testing.assert_equal(weights_of(other), before)


def test_a_saved_model_is_caffes_and_is_a_net_itself(tmp_path):
    tied = 'param { name: "w" }'
    net = net_of(inputs(x=X.shape), dense("x", "a", 2, tied), dense("x", "b", 2, tied))
    net.save(tmp_path / "net.caffemodel")
    saved = caffe.caffe_pb2.NetParameter.FromString((tmp_path / "net.caffemodel").read_bytes())
    assert [each.name for each in saved.layer] == ["x", "x_x_0_split", "a", "b"]
    assert list(saved.layer[3].blobs[0].data) == net.params["a"][0].data.ravel().tolist()
    again = caffe.Net(tmp_path / "net.caffemodel", caffe.TEST)
    np.testing.assert_equal(weights_of(again), weights_of(net))


def test_sharing_goes_by_layer_and_both_ways(net):
    other = net_of(BODY, dense("hidden", "new", 5), seed=1)
    other.share_with(net)
    net.params["hidden"][0].data[...] = 1
    other.params["hidden"][1].data[...] = 2
    for each in (net, other):
        assert_close(each.forward(["hidden"], x=abs(X))["hidden"][:, 0], abs(X).sum(1) + 2)
    assert_close(
        infer(other.topology, other.parameters, [{"x": x} for x in X]), other.forward(x=X)["new"]
    )


def test_the_topology_is_fine_tuned_at_any_batch_size(tmp_path):
    frozen = "param { lr_mult: 0 } param { lr_mult: 2 }"
    net = net_of(
        inputs(x=(8, 3), label=(8,)),
        dense("x", "hidden", 4, frozen),
        dense("hidden", "y", 2),
        layer("SoftmaxWithLoss", "y label", "loss"),
        layer("Accuracy", "y label", "accuracy"),
    )
    topology.save(net.topology, tmp_path / "net.pbtxt")
    saved = topology.load(tmp_path / "net.pbtxt")
    samples = [{"x": x, "label": int(x[0] > 0)} for x in drawn(60, 3)]
    own = net.forward(x=drawn(60, 3), label=drawn(60, 3)[:, 0] > 0)
    net.backward()
    rates = {"hidden": [0, 0.2], "y": [0.1, 0.1]}
    expected = {
        f"{name}/{at}": blob.data - rates[name][at] * blob.diff
        for name, blobs in net.params.items()
        for at, blob in enumerate(blobs)
    }
    trainer = SGDTrainer(optimizer.Momentum(0.1))
    result = trainer.test(samples, saved, net.parameters, batch_size=25)
    assert result.cost == pytest.approx(float(own["loss"]))
    assert result.metrics["accuracy"] == pytest.approx(float(own["accuracy"]))
    trainer.train(samples, saved, net.parameters, batch_size=60)
    for key, found in weights_of(net).items():
        assert_close(found, expected[key], key)


def test_a_seed_repeats_the_fillers():
    message = text_format.Parse(MLP, caffe.caffe_pb2.NetParameter())
    first, second = (caffe.Net(message, caffe.TEST).params["y"][0].data for _ in range(2))
    assert (first != second).all()
    np.testing.assert_equal(weights_of(net_of(MLP, seed=4)), weights_of(net_of(MLP, seed=4)))
