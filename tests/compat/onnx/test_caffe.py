"""Caffe nets in ONNX Runtime, against what Caffe itself computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from oarlock.cli import main
from oarlock.compat.caffe import TEST, Net
from oarlock.compat.onnx import export
from oarlock.topology.compiler.graph import Graph
from tests.cli.boxes import oarlock, refusal
from tests.compat.onnx.runtime import run_file, session_of

CASES = """
batchnorm_scale_test batchnorm_scale_train concat_slice_split contrastive_siamese conv_dilation
conv_group conv_pad_stride conv_rectangular crop deconv_group_dilation deconv_stride_pad eltwise
embed euclidean_loss flatten_reshape gradient_ties hinge_loss in_place_dropout inner_product
loss_weight lrn_across lrn_within mini_inception mini_residual pool_ave_divisor pool_global
pool_max_ceil power_exp_log relu_prelu_elu scale_bias_broadcast shared_weights
sigmoid_cross_entropy_loss sigmoid_tanh_absval_bnll softmax softmax_loss_edges
softmax_loss_normalization state_rules v1_layers lstm
""".split()  # noqa: SIM905
QUICK = {"contrastive_siamese", "mini_residual"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_in_caffe(found, wanted, name):
    scale = max(1, abs(wanted).max())
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, 1e-4, 1e-5 * scale, False, name)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in CASES]
)
def test_every_blob_before_the_losses_is_caffes(name, shared):
    folder = shared(f"reference/caffe/net/{name}")
    case = json.loads((folder / "case.json").read_text())
    stored = {"input": {}, "output": {}, "blob": {}}
    with np.load(folder / "arrays.npz") as arrays:
        for key, array in arrays.items():
            kind, _, blob = key.partition("/")
            stored.get(kind, {})[blob] = array
    net = Net(folder / "net.prototxt", case["phase"], folder / "weights.caffemodel")
    config = net.topology
    # Caffe ran these cases in training, so on the batch's own statistics.
    for conf in config.layers:
        if case["phase"] == "TRAIN" and not conf.HasField("use_global_stats"):
            conf.use_global_stats = False
    graph = Graph(config)

    def is_figure(blob):
        layers = graph.needed_for([blob])
        return any(
            n in graph.costs or graph.vertices[n].kind.conf.type == "accuracy" for n in layers
        )

    wanted = {
        blob: array
        for blob, array in (stored["blob"] | stored["output"]).items()
        if not (blob in graph.inputs or is_figure(blob))
    }
    export(config, net.parameters, "net.onnx", list(wanted), check=name not in QUICK)
    for blob, found in run_file("net.onnx", stored["input"]).items():
        assert_as_in_caffe(found, wanted[blob], blob)


def with_random_weights(prototxt, **options):
    net, random = Net(prototxt, TEST, **options), np.random.default_rng(0)
    for blobs in net.params.values():
        for blob in blobs:
            spread = (2 / blob.data[0].size) ** 0.5 if blob.data.ndim > 1 else 0.1
            blob.data[...] = spread * random.standard_normal(blob.data.shape, np.float32)
    net.save("net.caffemodel")
    return net


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deploy", "scores"),
    [
        ("examples/mnist/lenet.prototxt", "ip2"),
        ("examples/cifar10/cifar10_full.prototxt", "ip1"),
        ("models/bvlc_alexnet/deploy.prototxt", "fc8"),
    ],
)
def test_caffes_own_nets_from_the_shell(deploy, scores, shared):
    prototxt = Path("deploy.prototxt")
    # AlexNet's own width would make 240 MB of weights.
    prototxt.write_text(shared(f"corpus/caffe/{deploy}").read_text().replace("4096", "64"))
    net = with_random_weights(prototxt)
    oarlock(f"export {prototxt} net.onnx --weights net.caffemodel --output prob --output {scores}")
    images = np.random.default_rng(0).random((2, *net.blobs["data"].shape[1:]), np.float32)
    wanted = net.forward([scores], data=images)
    for blob, found in run_file("net.onnx", {"data": images}).items():
        assert_as_in_caffe(found, wanted[blob], blob)


@pytest.mark.slow
def test_a_training_net_gives_the_scores_that_its_loss_reads(shared):
    folder = shared("corpus/caffe/examples/mnist")
    with_random_weights(folder / "lenet.prototxt")
    line = f"export {folder}/lenet_train_test.prototxt train.onnx --weights net.caffemodel"
    assert "--shape data=1,3,227,227" in refusal(line)
    assert "must be like" in refusal(f"{line} --shape 1,28,28")
    out = oarlock(f"{line} --shape data=64,1,28,28")
    assert "input data: batch x 1 x 28 x 28\n  output ip2: batch x 10\n" in out
    assert "transform_param is not in it" in out

    assert "output prob: batch x 10" in oarlock(
        f"export {folder}/lenet.prototxt deploy.onnx -weights net.caffemodel"
    )
    images = {"data": np.random.default_rng(0).random((3, 784))}
    scores = np.exp(run_file("train.onnx", images)["ip2"])
    wanted = run_file("deploy.onnx", images)["prob"]
    np.testing.assert_allclose(scores / scores.sum(axis=1, keepdims=True), wanted, 1e-5)


def test_a_net_with_stages_and_two_losses(shared):
    prototxt = shared("corpus/caffe/examples/mnist/mnist_autoencoder.prototxt")
    shapes = {"data": (1, 1, 4, 196)}
    Net(prototxt, TEST, stages=["test-on-test"], input_shapes=shapes).save("net.caffemodel")
    flags = "--weights net.caffemodel --stage test-on-test --shape data=1,1,4,196 --no-check"
    out = oarlock(f"export {prototxt} net.onnx {flags}")
    assert "output decode1: batch x 784\n  output decode1neuron: batch x 784\n" in out


def test_a_layer_that_the_weights_lack_is_refused_unless_it_is_left_out(shared, capsys):
    text = shared("corpus/caffe/examples/mnist/lenet.prototxt").read_text()
    Path("net.prototxt").write_text(text)
    with_random_weights("net.prototxt")
    Path("net.prototxt").write_text(text.replace('name: "ip2"', 'name: "head"'))
    words = ["export", "net.prototxt", "net.onnx", "--weights", "net.caffemodel"]
    assert main(words) == 1
    assert "no weights for layer 'head'" in capsys.readouterr().err
    assert not Path("net.onnx").exists()
    assert main([*words, "--output", "ip1", "--no-check"]) == 0
    assert [each.shape for each in session_of("net.onnx").get_outputs()] == [["batch", 500]]
