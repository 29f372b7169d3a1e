"""Convolutions. Pairs here are (height, width), and are turned round for the builder."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, conf_of, dense, image, retype


@dataclass(frozen=True)
class Conv:
    shape: tuple = (2, 4, 5)
    filters: int = 2
    window: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)
    groups: int = 1
    transposed: bool = False
    shared_biases: bool = True
    rounding: object = math.floor

    def extent(self):
        extent = []
        for axis, length in enumerate(self.shape[1:]):
            reach = (self.window[axis] - 1) * self.dilation[axis] + 1
            stride, padding = self.stride[axis], self.padding[axis]
            if self.transposed:
                extent.append((length - 1) * stride + reach - 2 * padding)
            else:
                extent.append(self.rounding((length + 2 * padding - reach) / stride) + 1)
        return extent

    def links(self, positions, pixels):
        """Each window position and filter tap, with the real pixel that lies under that tap."""
        for i, j, a, b in product(*map(range, (*positions, *self.window))):
            row = i * self.stride[0] - self.padding[0] + a * self.dilation[0]
            column = j * self.stride[1] - self.padding[1] + b * self.dilation[1]
            if 0 <= row < pixels[0] and 0 <= column < pixels[1]:
                yield i, j, a, b, row, column

    def apply(self, x, w):
        x = x.reshape(-1, *self.shape)
        y = np.zeros((len(x), self.filters, *self.extent()))
        channels, filters = self.shape[0] // self.groups, self.filters // self.groups
        for group in range(self.groups):
            c = slice(group * channels, (group + 1) * channels)
            f = slice(group * filters, (group + 1) * filters)
            if self.transposed:
                for i, j, a, b, row, column in self.links(x.shape[2:], y.shape[2:]):
                    y[:, f, row, column] += x[:, c, i, j] @ w[c, :, a, b]
            else:
                for i, j, a, b, row, column in self.links(y.shape[2:], x.shape[2:]):
                    y[:, f, i, j] += x[:, c, row, column] @ w[f, :, a, b].T
        return y

    def reference(self, v):
        y = self.apply(v["x"], v["w0"])
        return y + v["wbias"].reshape((self.filters, 1, 1) if self.shared_biases else y.shape[1:])

    def build(self, field="x", name="out"):
        return layer.img_conv(
            image(field, *self.shape),
            self.window[::-1],
            self.filters,
            name,
            stride=self.stride[::-1],
            padding=self.padding[::-1],
            dilation=self.dilation[::-1],
            groups=self.groups,
            trans=self.transposed,
            shared_biases=self.shared_biases,
        )

    def case(self, name, **more):
        return Case(name, self.build, self.reference, **more)


CEILING = Conv((1, 6, 5), window=(3, 2), stride=(2, 2), padding=(1, 0), rounding=math.ceil)
SECOND = Conv((1, 3, 4), window=(2, 2))


def round_up(config):
    conf = conf_of(config)
    conv = conf.inputs[0].conv_conf
    conv.caffe_mode = False
    conv.output_y, conv.output_x = conf.height, conf.width = CEILING.extent()
    conf.size = CEILING.filters * conf.height * conf.width


def take_second_input(config):
    second = conf_of(config, "second")
    conf_of(config).inputs.append(second.inputs[0])
    config.layers.remove(second)
    config.output_layer_names.remove("second")
    config.parameters.remove(next(p for p in config.parameters if p.name == "_second.wbias"))


def drop_heights(config):
    conv = conf_of(config).inputs[0].conv_conf
    for name in ("img_size_y", "output_y", "dilation_y"):
        conv.ClearField(name)


CASES = [
    Conv().case("conv"),
    Conv(window=(2, 3), stride=(2, 1), padding=(1, 2)).case("conv-rectangular"),
    Conv((4, 3, 3), 6, (2, 2), groups=2).case("conv-groups"),
    Conv((3, 3, 3), 3, (2, 2), groups=3).case("conv-depthwise-cudnn", edit=retype("cudnn_conv")),
    Conv((1, 5, 7), window=(2, 2), dilation=(2, 3), stride=(1, 2)).case("conv-dilated"),
    Conv(shared_biases=False).case("conv-unshared-biases"),
    CEILING.case("conv-caffe-mode-false", edit=round_up),
    Conv((2, 3, 2), 3, (2, 3), (2, 3), (0, 1), transposed=True).case("convt-rectangular"),
    Conv((4, 2, 2), 6, (2, 2), dilation=(2, 1), groups=2, transposed=True).case(
        "convt-groups-dilated-cudnn", edit=retype("cudnn_convt")
    ),
    Conv((1, 4, 3), 2, (2, 1), (2, 2), (2, 1), transposed=True, shared_biases=False).case(
        "convt-padding-beyond-the-filter"
    ),
    Case(
        "conv-two-inputs",
        lambda: [Conv().build(), SECOND.build("z", "second")],
        lambda v: Conv().reference(v) + SECOND.apply(v["z"], v["_second.w0"]),
        edit=take_second_input,
    ),
    Case(
        "conv-same-padding-y-arguments-no-bias",
        lambda: layer.img_conv(
            image("x", 1, 4, 5),
            3,
            2,
            "out",
            act="tanh",
            filter_size_y=1,
            dilation=2,
            dilation_y=1,
            stride_y=2,
            padding="same",
            bias_attr=False,
        ),
        lambda v: np.tanh(
            Conv((1, 4, 5), 2, (1, 3), (2, 1), (0, 2), (1, 2)).apply(v["x"], v["w0"])
        ),
    ),
    Case(
        "conv-flat-input-with-no-heights-recorded",
        lambda: layer.img_conv(dense("x", 32), 2, 2, "out", num_channels=2, dilation=2),
        Conv((2, 4, 4), 2, (2, 2), dilation=(2, 2)).reference,
        edit=drop_heights,
    ),
]
