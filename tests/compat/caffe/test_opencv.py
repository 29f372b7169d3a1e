"""The forks' layers against OpenCV's dnn module, which reads the files that we write."""

from pathlib import Path

import numpy as np
import pytest

from oarlock.compat import caffe
from tests.compat.caffe.nets import assert_close, drawn, layer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_a_folder")]

X = drawn(2, 6, 7, 9)
FILLERS = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'


def both(layers, **given):
    """Our blob "y", and OpenCV's."""
    import cv2

    shapes = (f'input: "{n}" input_shape {{ dim: {[*x.shape]} }}\n' for n, x in given.items())
    Path("net.prototxt").write_text("".join(shapes) + layers)
    net = caffe.Net("net.prototxt", caffe.TEST, seed=0)
    net.save("net.caffemodel")
    theirs = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    for name, values in given.items():
        theirs.setInput(values, name)
    return net.forward(**given)["y"], theirs.forward("y")


def normalize(settings):
    filler = 'scale_filler { type: "uniform" min: 1 max: 2 }'
    return layer("Normalize", "x", "y", f"norm_param {{ {settings} {filler} }}")


def prior_box(settings):
    pool = layer("Pooling", "x", "map", "pooling_param { kernel_size: 3 stride: 2 }")
    return pool + layer("PriorBox", "map x", "y", f"prior_box_param {{ {settings} }}")


LAYERS = {
    "Permute": layer("Permute", "x", "y", "permute_param { order: [0, 2, 3, 1] }"),
    "Permute the rows": layer("Permute", "x", "y", "permute_param { order: [3, 0, 2, 1] }"),
    "Normalize each pixel": normalize("across_spatial: false channel_shared: false"),
    "Normalize each image": normalize("across_spatial: true channel_shared: true eps: 5"),
    "Normalize with one scale": normalize("across_spatial: false channel_shared: true"),
    "PriorBox": prior_box(
        "min_size: 2.5 max_size: 4 aspect_ratio: [2, 3] flip: true clip: false "
        "variance: [0.1, 0.1, 0.2, 0.2]"
    ),
    "PriorBox with steps": prior_box(
        "min_size: [2, 3] max_size: [4, 5] aspect_ratio: 2 flip: false clip: true variance: 0.3 "
        "step_h: 2 step_w: 3 offset: 0.25"
    ),
    "ShuffleChannel": layer("ShuffleChannel", "x", "y", "shuffle_channel_param { group: 3 }"),
    "Interp by a factor": layer("Interp", "x", "y", "interp_param { zoom_factor: 3 }"),
    "Interp to a size": layer("Interp", "x", "y", "interp_param { height: 4 width: 13 }"),
    "ceil_mode": layer(
        "Pooling", "x", "y", "pooling_param { pool: AVE kernel_size: 2 stride: 2 ceil_mode: false }"
    ),
    "ConvolutionDepthwise": layer(
        "ConvolutionDepthwise",
        "x",
        "y",
        f"convolution_param {{ num_output: 6 group: 6 kernel_size: 3 pad: 1 stride: 2 {FILLERS} }}",
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    assert_close(*both(LAYERS[name], x=X))


def test_axpy():
    """OpenCV's takes one image at a time, and scales the third bottom in place of the second."""
    axpy, a = layer("Axpy", "a x b", "y"), drawn(1, 6, 1, 1)
    ours, theirs = both(axpy, a=a, x=X[:1], b=X[1:])[0], both(axpy, a=a, x=X[1:], b=X[:1])[1]
    assert_close(ours, theirs)
    assert_close(ours, a * X[:1] + X[1:])


def test_upsample_repeats_pixels_as_opencv_resizes():
    import cv2

    Path("net.prototxt").write_text(
        f'input: "x" input_shape {{ dim: {[*X.shape]} }}'
        + layer("Upsample", "x", "y", "upsample_param { scale: 3 }")
    )
    found = caffe.Net("net.prototxt", caffe.TEST).forward(x=X)["y"]
    assert_close(
        found[1, 2], cv2.resize(X[1, 2], None, fx=3, fy=3, interpolation=cv2.INTER_NEAREST)
    )


def test_roi_pooling():
    random = np.random.default_rng(0)
    corners = random.uniform(-20, 500, (200, 2))
    regions = np.column_stack(
        [random.integers(2, size=200), corners, corners + random.uniform(-5, 600, (200, 2))]
    )
    settings = "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 0.0625 }"
    pooling = layer("ROIPooling", "x rois", "y", settings)
    assert_close(*both(pooling, x=drawn(2, 3, 38, 50), rois=np.float32(regions)))


@pytest.mark.parametrize(
    "settings",
    [
        "code_type: CENTER_SIZE share_location: true keep_top_k: 30",
        "code_type: CORNER share_location: true keep_top_k: 500",
        "code_type: CENTER_SIZE share_location: false keep_top_k: 9",
    ],
)
def test_detection_output(settings):
    priors = prior_box("min_size: 3 aspect_ratio: 2 flip: true clip: false variance: 0.1")
    usual = "num_classes: 4 background_label_id: 0 confidence_threshold: 0.3"
    nms = "nms_param { nms_threshold: 0.45 top_k: 20 }"
    output = f"detection_output_param {{ {settings} {usual} {nms} }}"
    ours, theirs = both(
        priors.replace('"y"', '"priors"')
        + layer("DetectionOutput", "loc conf priors", "y", output),
        x=X,
        loc=drawn(2, 36 * 4 * (4 if "share_location: false" in settings else 1)) / 4,
        conf=np.random.default_rng(0).random((2, 36 * 4), np.float32),
    )
    # OpenCV pads with rows of zeros, and keeps each image's best in another order.
    found, expected = (sorted(rows[rows[:, 2] > 0].tolist()) for rows in (ours[0, 0], theirs[0, 0]))
    assert len(found) == ours.shape[2] > 10
    assert_close(found, expected)
