"""What every contender trains: the same data, in the same order, from the same weights.

It needs NumPy alone, so that a contender's process imports no other contender's library.
"""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

RATE, MOMENTUM, EPSILON = 0.01, 0.9, 1e-5
GPT_RATE = 3e-4


@dataclass(frozen=True)
class Workload:
    """A model's weights, and how it is trained.

    Attributes:
        model: Which of each contender's networks it is.
        shapes: By layer: [in, out], or [out, in, height, width]. An LSTM's gates are in PyTorch's
            order, and its recurrent matrix is "state". An encoder's "blocks" are their number,
            their heads and their inner width.
        heads: Of a decoder's attention.
        image: A sample's (channels, height, width), or None for sentences.
        checked: On how many batches the contenders' costs are compared.
        fused: How many steps Keras fuses. Every run is a multiple of it.
        peers: The contenders that run beside oarlock by default: the fastest library's variants.
        aim: The ratio to the fastest of them that oarlock should reach.
        flax: Whether oarlock trains a Flax module, and not built layers.
        stock: Whether a decoder is made of its library's own attention layers, with ReLU and the
            normalization after each shortcut.
        precision: Of oarlock's products. Its peers stay in float32.
    """

    model: str
    shapes: dict[str, tuple[int, ...]]
    image: tuple[int, int, int] | None
    batch_size: int
    checked: int
    fused: int
    peers: tuple[str, ...]
    aim: float
    momentum: float = MOMENTUM
    heads: int = 0
    flax: bool = False
    stock: bool = False
    precision: str = "float32"

    def initial_weights(self):
        """Biases start at 0, and batch norm's scales at 1."""
        random, weights = np.random.default_rng(0), {}
        for name, shape in self.shapes.items():
            inputs = shape[0] if len(shape) == 2 else math.prod(shape[1:])
            inputs = 1 if name in ("table", "positions") else inputs
            weights[name] = w = random.random(shape, np.float32)
            w -= 0.5
            w *= math.sqrt(12 / inputs)
        return weights


def resnet_blocks(shapes):
    """Each block's name and stride. One with stride 2 has a 1 x 1 convolution as its shortcut."""
    names = [name.removesuffix("_a") for name in shapes if name.endswith("_a")]
    return [(name, 2 if f"{name}_skip" in shapes else 1) for name in names]


def resnet_shapes(widths=(16, 32, 64), blocks=3):
    shapes, before = {"stem": (widths[0], 3, 3, 3)}, widths[0]
    for width in widths:
        for block in range(blocks):
            name = f"block{width}_{block}"
            shapes |= {f"{name}_a": (width, before, 3, 3), f"{name}_b": (width, width, 3, 3)}
            if before != width:
                shapes[f"{name}_skip"] = (width, before, 1, 1)
            before = width
    return shapes | {"out": (before, 10)}


def inception_shapes(widths=(24, 40, 72)):
    """Each stage joins a 1 x 1, a 3 x 3 and a 5 x 5 branch, mixes them by 3 x 3, and pools."""
    shapes, before = {"stem": (widths[0], 3, 3, 3)}, widths[0]
    for at, width in enumerate(widths):
        branches = {1: width // 2, 3: width, 5: width // 4}
        shapes |= {f"branch{at}_{size}": (n, before, size, size) for size, n in branches.items()}
        shapes[f"mix{at}"], before = (width, sum(branches.values()), 3, 3), width
    return shapes | {"out": (before, 10)}


def inception_stages(shapes):
    return range(sum(name.startswith("mix") for name in shapes))


def vgg_shapes(widths=(36, 56, 88)):
    """Each stage has two 3 x 3 convolutions, and pools by 2 x 2."""
    shapes, before = {}, 3
    for at, width in enumerate(widths):
        shapes |= {f"first{at}": (width, before, 3, 3), f"second{at}": (width, width, 3, 3)}
        before = width
    return shapes | {"out": (before, 10)}


def vgg_stages(shapes):
    return [(name, name.replace("first", "second")) for name in shapes if name.startswith("first")]


def gpt_shapes(layers=4, width=256, length=128, vocabulary=256):
    shapes = {"table": (vocabulary, width), "positions": (length, width)}
    for at in range(layers):
        shapes |= {f"qkv{at}": (width, 3 * width), f"mix{at}": (width, width)}
        shapes |= {f"up{at}": (width, 4 * width), f"down{at}": (4 * width, width)}
    return shapes | {"out": (width, vocabulary)}


def gpt_layers(shapes):
    return range(sum(name.startswith("qkv") for name in shapes))


_MLP = {"fc1": (784, 128), "fc2": (128, 64), "out": (64, 10)}
_LENET = {"conv1": (20, 1, 5, 5), "conv2": (50, 20, 5, 5), "fc1": (800, 500), "out": (500, 10)}
_LSTM = {"table": (22_000, 128), "lstm": (128, 512), "state": (128, 512), "out": (128, 2)}
_BAG = {"table": (1_000_000, 64), "out": (64, 2)}
_ENCODER = {"table": (30_522, 384), "blocks": (6, 12, 1536)}
_TORCH = ("torch", "onednn", "compiled")
_RESNET = Workload("resnet", resnet_shapes(), (3, 32, 32), 64, 2, 1, ("torch", "compiled"), 2.0)
_GPT = Workload("gpt", gpt_shapes(), None, 16, 2, 1, _TORCH, 1.3, heads=4, flax=True)
WORKLOADS = {
    "resnet20": _RESNET,
    "resnet20-flax": replace(_RESNET, flax=True),
    "gpt": _GPT,
    "gpt-bfloat16": replace(_GPT, precision="bfloat16", aim=2.0),
    "encoder": Workload("encoder", _ENCODER, None, 32, checked=4, fused=4, peers=_TORCH, aim=1.2),
    "lstm": Workload("lstm", _LSTM, None, 64, checked=8, fused=4, peers=("torch",), aim=1.8),
    "lenet": Workload("lenet", _LENET, (1, 28, 28), 64, checked=12, fused=4, peers=_TORCH, aim=1.5),
    "mlp": Workload("mlp", _MLP, (1, 28, 28), 32, checked=320, fused=32, peers=("fused",), aim=1.3),
    "embedding": Workload("bag", _BAG, None, 256, 4, 2, ("torch", "single"), 1.7, momentum=0.0),
    "inception": replace(
        _RESNET,
        model="inception",
        shapes=inception_shapes(),
        image=(3, 45, 37),
        batch_size=30,
        aim=1.7,
        flax=True,
    ),
    # No kernel was tuned on these two, which show what carries over.
    "vgg": replace(
        _RESNET,
        model="vgg",
        shapes=vgg_shapes(),
        image=(3, 35, 51),
        batch_size=28,
        aim=1.7,
        flax=True,
    ),
    "transformer": replace(
        _GPT,
        shapes=gpt_shapes(3, 216, 77),
        batch_size=20,
        peers=("torch",),
        aim=1.5,
        heads=6,
        stock=True,
    ),
}


@dataclass(frozen=True)
class Data:
    """A whole number of batches. `inputs` is [samples, pixels], or ids padded with -1.

    A decoder's `labels` are [samples, tokens]: the token after each.
    """

    inputs: np.ndarray
    labels: np.ndarray

    def first(self, count):
        return Data(self.inputs[:count], self.labels[:count])

    def batches(self, size):
        return [
            (self.inputs[at : at + size], self.labels[at : at + size])
            for at in range(0, len(self.labels), size)
        ]


def repeated(items, count):
    """The first `count` items, starting again at the end."""
    return islice(cycle(items), count)


def trimmed(ids, multiple=1):
    """Ids padded with word 0 to the longest, rounded up to a `multiple`; and their lengths."""
    lengths = (ids >= 0).sum(axis=1, dtype=np.int32)
    return ids[:, : -(-lengths.max() // multiple) * multiple].clip(0), lengths


def channels_last(images, shape):
    return np.ascontiguousarray(images.reshape(-1, *shape).transpose(0, 2, 3, 1))


def weights_for_channels_last(workload):
    """Filters as [height, width, in, out], and LeNet's first matrix in the order of its pixels."""
    weights = workload.initial_weights()
    if workload.model == "lenet":
        w = weights["fc1"]
        by_pixel = w.reshape(len(weights["conv2"]), -1, w.shape[1]).swapaxes(0, 1)
        weights["fc1"] = by_pixel.reshape(w.shape)
    return {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in weights.items()}
