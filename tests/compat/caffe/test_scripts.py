"""The pycaffe scripts of `examples/`, under `oarlock run`, with OpenCV as the reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oarlock.compat import caffe
from oarlock.compat.caffe import layers as L
from oarlock.compat.caffe import params as P
from tests.compat.caffe.nets import assert_close, drawn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_a_folder")]

EXAMPLES = Path(__file__).parents[3] / "examples/pycaffe"
FILES = "deploy.prototxt", "net.caffemodel"
RANDOM = {"weight_filler": {"type": "msra"}, "bias_filler": {"type": "gaussian", "std": 0.1}}


def run(script, *arguments):
    """The words of each line that it prints."""
    command = [sys.executable, "-m", "oarlock", "run", EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def opencv(x, blob, files=FILES):
    import cv2

    net = cv2.dnn.readNetFromCaffe(*files)
    net.setInput(np.ascontiguousarray(x, np.float32))
    return net.forward(blob)


def photo(name, height, width, seed=0):
    """Writes one, and gives it as a batch in blue, green and red."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(name)
    return pixels[None, :, :, ::-1].transpose(0, 3, 1, 2).astype(np.float32)


def saved(spec):
    Path(FILES[0]).write_text(str(spec.to_proto()))
    caffe.Net(FILES[0], caffe.TEST, seed=0).save(FILES[1])


@pytest.fixture
def classifier():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 3, 10, 10]})
    n.scaled = L.Power(n.data, scale=0.01)
    n.conv = L.Convolution(n.scaled, num_output=6, kernel_size=3, **RANDOM)
    n.relu = L.ReLU(n.conv, in_place=True)
    n.pool = L.Pooling(n.relu, kernel_size=2, stride=2)
    n.hidden = L.InnerProduct(n.pool, num_output=8, **RANDOM)
    n.tanh = L.TanH(n.hidden, in_place=True)
    n.score = L.InnerProduct(n.tanh, num_output=5, **RANDOM)
    n.prob = L.Softmax(n.score)
    saved(n)


def test_classifying_images(classifier):
    names = [f"{at}.png" for at in range(3)]
    x = np.concatenate([photo(name, 10, 10, seed) for seed, name in enumerate(names)])
    mean = np.broadcast_to(np.reshape([104, 117, 123], (1, 3, 1, 1)), (1, 3, 16, 16))
    Path("mean.binaryproto").write_bytes(caffe.io.array_to_blobproto(mean).SerializeToString())
    x -= mean[..., :1, :1]
    expected = (opencv(x, "prob") + opencv(x[..., ::-1], "prob")) / 2
    lines = run("classify.py", *FILES, *names, "--mean", "mean.binaryproto", "--oversample")
    assert [int(line[1]) for line in lines] == expected.argmax(1).tolist()
    assert_close([float(line[2]) for line in lines], expected.max(1))


def test_net_surgery(classifier):
    dense = "dense.prototxt", "dense.caffemodel"
    run("net_surgery.py", *FILES, *dense)
    x = 100 * drawn(1, 3, 14, 16)
    scores = caffe.Net(*dense, caffe.TEST).forward(data=x)["prob"]
    assert scores.shape == (1, 5, 3, 4)
    assert_close(scores[:, :, 1, 3], opencv(x[:, :, 2:12, 6:16], "prob"))
    assert_close(scores, opencv(x, "prob", dense))


def test_deep_dream(classifier):
    before = photo("sky.png", 21, 28)
    lines = run("deep_dream.py", *FILES, "pool", "sky.png", "dream.png")
    objectives = np.reshape([float(line[-1]) for line in lines], (2, 10))
    assert (np.diff(objectives) > 0).all()
    # OpenCV would refuse the InnerProduct layers, which do not fit this size.
    text = Path(FILES[0]).read_text()
    Path(FILES[0]).write_text(text[: text.index('layer {\n  name: "hidden"')])
    after = np.asarray(Image.open("dream.png"))[None, :, :, ::-1].transpose(0, 3, 1, 2)
    first, last = (np.square(opencv(each, "pool")).sum() / 2 for each in (before, after))
    assert first < objectives[1, -1] < last < 1.1 * objectives[1, -1]


def test_ssd_detection():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 3, 24, 32]})
    n.wide = L.Convolution(n.data, num_output=8, kernel_size=3, stride=4, **RANDOM)
    n.fine = L.Normalize(n.wide, across_spatial=False, channel_shared=False)
    n.coarse = L.Convolution(n.fine, num_output=8, group=8, kernel_size=3, stride=2, **RANDOM)
    heads = {"loc": [], "conf": [], "priors": []}
    for size, features in [(6, n.fine), (14, n.coarse)]:
        for head, count in [("loc", 4), ("conf", 3)]:
            scores = L.Convolution(features, num_output=4 * count, kernel_size=1, **RANDOM)
            heads[head].append(L.Flatten(L.Permute(scores, order=[0, 2, 3, 1])))
        boxes = {"min_size": size, "max_size": 2 * size, "aspect_ratio": 2, "flip": True}
        variance = [0.1, 0.1, 0.2, 0.2]
        heads["priors"].append(L.PriorBox(features, n.data, clip=False, variance=variance, **boxes))
    by_class = L.Reshape(L.Concat(*heads["conf"]), shape={"dim": [0, -1, 3]})
    n.detection_out = L.DetectionOutput(
        L.Concat(*heads["loc"]),
        L.Flatten(L.Softmax(by_class, axis=2)),
        L.Concat(*heads["priors"], axis=2),
        num_classes=3,
        share_location=True,
        background_label_id=0,
        code_type=P.PriorBox.CENTER_SIZE,
        confidence_threshold=0.4,
        keep_top_k=15,
        nms_param={"nms_threshold": 0.45, "top_k": 100},
    )
    saved(n)
    names = ["nothing", "cat", "dog"]
    items = (f'item {{ label: {at} display_name: "{name}" }}' for at, name in enumerate(names))
    Path("labels.prototxt").write_text("\n".join(items))
    expected = opencv(photo("street.png", 24, 32) / 127.5 - 1, "detection_out")[0, 0, :, 1:]
    lines = run("ssd_detect.py", *FILES, "labels.prototxt", "street.png")
    found = [[names.index(name), *map(float, numbers)] for name, *numbers in lines]
    assert len(found) == 15
    in_pixels = (expected * [1, 1, 32, 24, 32, 24]).tolist()
    np.testing.assert_allclose(sorted(found), sorted(in_pixels), atol=1e-3)
