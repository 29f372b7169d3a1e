"""pycaffe's Python modules: io, Classifier, Detector, NetSpec, coord_map and draw."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

from oarlock.base.errors import ArgumentError, FileFormatError, OarlockError
from oarlock.compat import aliases, caffe
from oarlock.compat.caffe import caffe_pb2, io
from oarlock.compat.caffe import layers as L
from oarlock.compat.caffe import params as P
from oarlock.compat.caffe.coord_map import coord_map_from_to, crop
from tests.compat.caffe.nets import assert_close, drawn, inputs, layer, net_of

pytestmark = pytest.mark.usefixtures("in_a_folder")

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def test_the_usual_imports():
    found = {}
    with aliases.importable(aliases.CAFFE):
        exec(
            "import caffe, caffe.io, caffe.draw, caffe.proto.caffe_pb2\n"
            "from caffe import layers as L, params as P, to_proto\n"
            "from caffe.proto import caffe_pb2\n"
            "from caffe.proto.caffe_pb2 import NetParameter\n"
            "from caffe.coord_map import crop\n"
            "from caffe.classifier import Classifier\n"
            "from caffe.net_spec import Top\n",
            found,
        )
    assert (found["caffe"], found["L"], found["caffe_pb2"]) == (caffe, L, caffe_pb2)
    assert {"Python", "Data", "ROIPooling"} < set(caffe.layer_type_list())


def test_messages_there_and_back():
    x, planes = drawn(2, 3), PIXELS.transpose(2, 0, 1)
    blob = io.array_to_blobproto(x.astype(float), diff=2 * x)
    assert list(blob.data) == x.ravel().tolist() and list(blob.shape.dim) == [2, 3]
    assert io.blobproto_to_array(blob, return_diff=True).tolist() == (2 * x).tolist()
    arrays = io.blobprotovector_str_to_arraylist(io.arraylist_to_blobprotovector_str([x, x.T]))
    np.testing.assert_equal(arrays, [x, x.T])
    assert io.array_to_datum(planes, np.int64(3)).data == bytes(planes.ravel().tolist())
    for array in (planes, planes / 4):
        np.testing.assert_array_equal(
            io.datum_to_array(io.array_to_datum(array)), array, strict=True
        )
    with pytest.raises(FileFormatError):
        io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2]))


def test_images_of_any_mode_load_as_reals():
    Image.fromarray(PIXELS).convert("RGBA").save("colour.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert_close(io.load_image("colour.png"), PIXELS / 255)
    assert_close(io.load_image("deep.png"), PIXELS[..., [0, 0, 0]] / 255)
    assert io.load_image("colour.png", color=False).shape == (6, 8, 1)
    Path("cut.png").write_bytes(Path("colour.png").read_bytes()[:60])
    with pytest.raises(FileFormatError, match="cut.png is damaged"):
        io.load_image("cut.png")


@pytest.mark.slow
def test_images_are_loaded_and_resized_as_scikit_image_does():
    from skimage.color import rgb2gray
    from skimage.transform import resize

    Image.fromarray(PIXELS).save("colour.png")
    assert_close(io.load_image("colour.png", False)[..., 0], rgb2gray(PIXELS))
    image = drawn(20, 30, 3)
    least, extent = image.min(), np.ptp(image)
    for size, order in [((7, 11), 1), ((45, 31), 1), ((9, 50), 3)]:
        unit = resize((image - least) / extent, size, order=order, mode="constant")
        assert_close(io.resize_image(image, size, order), unit * extent + least)


def test_a_transformer_and_its_inverse():
    image, mean = np.float32(PIXELS / 255), drawn(3, 6, 8)
    transformer = io.Transformer({"data": (1, 3, 6, 8)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_raw_scale("data", 255)
    transformer.set_mean("data", mean)
    transformer.set_input_scale("data", 0.5)
    transformer.preprocess("data", image)
    transformer.set_channel_swap("data", (1, 2, 0))
    row = transformer.preprocess("data", image)
    assert_close(row, (PIXELS.transpose(2, 0, 1)[[1, 2, 0]] - mean) / 2)
    assert_close(transformer.deprocess("data", row[None]), PIXELS / 255)
    transformer.set_mean("data", np.full((3, 9, 9), 7))
    assert_close(transformer.mean["data"], np.full((3, 6, 8), 7))
    with pytest.raises(ArgumentError, match="needs a mean of 3 values"):
        transformer.set_mean("data", np.ones(4))
    with pytest.raises(ArgumentError, match="no input 'dta'. Did you mean"):
        transformer.preprocess("dta", image)


@pytest.fixture
def files():
    """Of a net whose output is its input."""
    Path("net.prototxt").write_text(inputs(data=(4, 3, 4, 4)) + layer("Flatten", "data", "y"))
    caffe.Net("net.prototxt", caffe.TEST).save("net.caffemodel")
    return "net.prototxt", "net.caffemodel"


def as_image(row):
    return row.reshape(3, 4, 4).transpose(1, 2, 0)


def test_a_classifier_averages_ten_crops(files):
    net = caffe.Classifier(*files, image_dims=(6, 8), raw_scale=255, channel_swap=(2, 1, 0))
    bgr = PIXELS[..., ::-1].astype(float)
    assert_close(as_image(net.predict([PIXELS / 255], oversample=False)), bgr[1:5, 2:6])
    five = sum(bgr[y : y + 4, x : x + 4] for y, x in [(0, 0), (0, 4), (2, 0), (2, 4), (1, 2)])
    assert_close(as_image(net.predict([PIXELS / 255] * 3)[2]), (five + five[:, ::-1]) / 10)


def test_a_detector_crops_windows_and_fills_their_context_with_the_mean(files):
    Image.fromarray(PIXELS).save("image.png")
    net = caffe.Detector(*files, raw_scale=255, mean=np.array([1, 2, 3]), channel_swap=(2, 1, 0))
    (found,) = net.detect_windows(iter([("image.png", [np.array([1, 3, 5, 7])])]))
    assert found["filename"] == "image.png" and found["window"].tolist() == [1, 3, 5, 7]
    assert_close(as_image(found["prediction"]), PIXELS[1:5, 3:7, ::-1] - np.array([1, 2, 3]))
    net.configure_crop(1)
    patch = net.crop(np.ones((6, 8, 3), np.float32), (0, 0, 1, 1))
    assert_close(patch[0], np.tile([3, 2, 1], (4, 1)) / 255)
    assert (patch[1:, 1:] == 1).all()


def test_a_net_spec_names_its_layers_and_places_their_settings():
    n = caffe.NetSpec()
    n.x, n["extra"] = L.DummyData(shape={"dim": (1, 1, 4, 4)}, ntop=2)
    inner = L.Convolution(n.x, kernel_size=np.int64(3), num_output=2, param=[{"lr_mult": 0}])
    n.active = L.ReLU(inner, in_place=True, include={"phase": caffe.TEST})
    n.y = L.Pooling(n.active, pool=P.Pooling.AVE, global_pooling=True, name="pool", loss_weight=2)
    n.quiet = L.Silence(n.extra, ntop=0)
    conv = "Convolution1"
    expected = [
        layer("DummyData", "", "x extra", "dummy_data_param { shape { dim: [1, 1, 4, 4] } }"),
        layer(
            "Convolution",
            "x",
            conv,
            "param { lr_mult: 0 } convolution_param { kernel_size: 3 num_output: 2 }",
        ),
        layer("ReLU", conv, conv, "include { phase: TEST }", "active"),
        layer(
            "Pooling",
            conv,
            "y",
            "loss_weight: 2 pooling_param { pool: AVE global_pooling: true }",
            "pool",
        ),
        layer("Silence", "extra", "", name="quiet"),
    ]
    assert n.to_proto() == text_format.Parse("".join(expected), caffe_pb2.NetParameter())
    with pytest.raises(OarlockError, match="no 'kernal_size'. Did you mean 'kernel_size'"):
        L.Convolution(n.x, kernal_size=3).to_proto()
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU("x")
    top = n.x
    for _ in range(1100):
        top = L.TanH(top)
    assert caffe.to_proto(top).layer[-1].name == "TanH1100"


def test_a_crop_aligns_an_upsampled_map_with_its_input():
    ones = {"num_output": 1, "weight_filler": {"value": 1}, "bias_term": False}
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [1, 1, 9, 9]})
    n.small = L.Convolution(n.x, kernel_size=3, pad=[5, 3], stride=2, **ones)
    n.large = L.Deconvolution(n.small, kernel_size=5, stride=2, **ones)
    n.y = crop(n.large, n.x)
    np.testing.assert_equal(coord_map_from_to(n.y, n.x), (1, [1], [0, 0]))
    x = np.zeros((1, 1, 9, 9), np.float32)
    x[0, 0, 4, 4] = 1
    y = net_of(str(n.to_proto())).forward(x=x)["y"][0, 0]
    assert np.argwhere(y).mean(axis=0).tolist() == [4, 4]
    with pytest.raises(AssertionError, match="scales differ"):
        crop(n.small, n.x)
    with pytest.raises(RuntimeError, match="no common"):
        crop(L.InnerProduct(n.x), n.x)


def test_a_drawing_keeps_names_as_text_and_follows_the_phase():
    odd = 'a:\\"b\\" <i>&amp;'
    text = inputs(x=(1,)) + layer("ReLU", "x", "x", name=odd)
    text += layer("Accuracy", "x x", "right", "include { phase: TEST }")
    net = text_format.Parse(text, caffe_pb2.NetParameter())
    assert b"Accuracy" not in caffe.draw.draw_net(net, "TB", "raw", phase=caffe.TRAIN)
    graph = caffe.draw.get_pydot_graph(net, "LR")
    assert len(graph.get_edges()) == 6
    if shutil.which("dot") is None:
        pytest.skip("Graphviz is not installed.")
    caffe.draw.draw_net_to_file(net, "net.svg")
    for picture in (Path("net.svg").read_text(), graph.create_svg().decode()):
        assert "a:&quot;b&quot; &lt;i&gt;&amp;amp;" in picture


def test_the_functions_of_the_process(capsys):
    timer = caffe.Timer()
    timer.start()
    caffe.init_log(2)
    caffe.log("hidden")
    caffe.init_log()
    caffe.log("shown")
    assert capsys.readouterr().out == "shown\n" and 0 < timer.ms == timer.ms
    assert (caffe.solver_count(), caffe.solver_rank(), caffe.has_nccl()) == (1, 0, False)
    with pytest.raises(ArgumentError, match="oarlock launch"):
        caffe.set_solver_count(2)
