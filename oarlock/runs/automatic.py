"""The models that oarlock builds by itself, for a table and for images, and how they are trained.

The numbers here were chosen on the tables that benchmarks/real_tables.py marks as used for that.
"""

import math
import re
from collections.abc import Iterable
from unicodedata import normalize

import pyarrow as pa

from oarlock.base.errors import DataError
from oarlock.proto import ModelConfig
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.runs.choosing import inputs_of, label_of, moments_of
from oarlock.runs.feeds import Feed, Feeds
from oarlock.runs.fitting import class_conf, number_feed
from oarlock.runs.flags import Settings
from oarlock.runs.images import ImageSource
from oarlock.runs.samples import Source
from oarlock.runs.tables import Rows, TableSource
from oarlock.runs.whole import prepared
from oarlock.topology import Layer, attr, data_type, layer, parse_network

LEAST_BATCHES = 64
"""A pass goes round a small source until it has so many, so that patience means the same on all."""

VALIDATION = 0.15
# As priors on the weights: each is divided by the number of samples.
_LINEAR_DECAY, _HIDDEN_DECAY = 1.0, 6.0
_LONGEST_SIDE = 64


def is_automatic(config: ModelConfig) -> bool:
    """Whether oarlock built this topology, whatever has been changed in it since."""
    return any(each.columns_conf.by_column for each in config.layers)


def training_defaults(source: Source, count: int, has_validation: bool) -> Settings:
    """The settings for `count` training samples, where the user gives none."""
    if isinstance(source, ImageSource):
        own = {"passes": 30, "patience": 5, "batch_size": 32, "learning_rate": 0.002}
    else:
        batch_size = 64 if count < 10_000 else 256 if count < 200_000 else 1024
        own = {"passes": 100, "patience": 8, "batch_size": batch_size, "learning_rate": 0.003}
    return own | {"ema": 0.98} | ({} if has_validation else {"passes": 10})


def target_of(source: Source, settings: Settings) -> ColumnsConfig:
    """What is to be predicted."""
    if isinstance(source, TableSource):
        return label_of(source, settings)
    conf = class_conf(set(source.classes()), [], pa.string())
    if len(conf.vocabulary) < 2:
        raise DataError(f"{source.name} needs a sub-folder for each of two or more classes.")
    conf.by_column = True
    return conf


def built(
    source: Source, target: ColumnsConfig, rows: Rows, settings: Settings
) -> tuple[ModelConfig, list[str]]:
    """A whole topology that is fitted on the training `rows`, and what to tell of the choices."""
    if isinstance(source, ImageSource):
        return _for_images(source, target)
    inputs, count = inputs_of(source, target, rows, settings), int(rows.sum())
    names = _Names(source.names)
    feeds = {}
    features = []
    for feed, size in inputs.feeds:
        is_one = feed.conf.kind != "numbers" or feed.conf.words_are_empty or feed.conf.unit
        name = names.of_column(feed.conf.columns[0]) if is_one else names.new("numbers")
        feeds[name] = feed
        features.append(_features(name, feed, size))
    x = features[0] if len(features) == 1 else layer.concat(features, name=names.new("features"))

    width = 64 if count < 2_000 else 128 if count < 50_000 or x.size > 1_000 else 256
    hidden, decayed = x, attr.Param(l2_rate=_rounded(_HIDDEN_DECAY / count))
    for name in ("hidden1", "hidden2"):
        hidden = layer.fc(hidden, width, "relu", names.new(name), param_attr=decayed)
    # It starts as a constant, and a weaker prior lets the linear part learn first.
    both = [
        attr.Param(initial_std=0, l2_rate=_rounded(decay / count))
        for decay in (_LINEAR_DECAY, _HIDDEN_DECAY)
    ]
    name = names.of_column(target.columns[0]) if len(target.columns) == 1 else names.new("label")
    output, cost = names.new("output"), names.new("cost")
    if target.kind == "class":
        feeds[name], size = Feed(target), len(target.vocabulary)
        scores = layer.fc([x, hidden], size, "softmax", output, param_attr=both)
        label = layer.data(name, data_type.integer_value(size))
        config = parse_network(layer.classification_cost(scores, label, name=cost))
    else:
        moments, size = moments_of(source, target, rows), len(target.columns)
        scaling = {**settings, "standardize": True}
        feeds[name] = feed = number_feed(target, moments, scaling, is_target=True)
        scores = layer.fc([x, hidden], size, None, f"{output}/standardized", param_attr=both)
        label = prepared(layer.data(name, data_type.dense_vector(size)), feed)
        prediction = layer.unstandardize(scores, feed.mean, feed.scale, output)
        config = parse_network(layer.square_error_cost(scores, label, name=cost), prediction)
    what = "classes" if target.kind == "class" else "numbers"
    notes = [f"  left out: {column!r}, which {why}" for column, why in inputs.left_out.items()]
    notes += inputs.notes + _on_look_alikes(target)
    notes.append(f"The model predicts {what}, by a linear part beside two layers of {width} units.")
    return _with_columns(config, feeds), notes


def _on_look_alikes(target: ColumnsConfig) -> list[str]:
    """A class may have any name, so one that seems mistyped is only pointed out."""
    first: dict[str, str] = {}
    for name in target.vocabulary:
        if (
            other := first.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        ) != name:
            return [f"{other!r} and {name!r} are two classes. If they are one, correct the data."]
    return []


def _features(name: str, feed: Feed, size: int) -> Layer:
    if feed.conf.kind == "category":
        return layer.one_hot(layer.data(name, data_type.integer_value(size)), f"{name}/one_hot")
    data = layer.data(name, data_type.dense_vector(size))
    if feed.conf.kind == "text":
        # A text weighs as much as nine numbers, however long it is.
        unit = layer.row_l2_norm(data, f"{name}/unit")
        return layer.slope_intercept(unit, name=f"{name}/scaled", slope=3)
    return prepared(data, feed)


def _for_images(source: ImageSource, target: ColumnsConfig) -> tuple[ModelConfig, list[str]]:
    channels, *extent = source.usual_shape()
    height, width = (math.ceil(it * min(1, _LONGEST_SIDE / max(extent))) for it in extent)
    x = layer.data("pixel", data_type.dense_vector(channels * height * width), height, width)
    blocks = 0
    while not blocks or min(x.shape[1:]) > 4:
        blocks += 1
        filters = min(16 << blocks - 1, 64)
        x = layer.img_conv(x, 3, filters, f"conv{blocks}", padding="same", bias_attr=False)
        x = layer.batch_norm(x, "relu", f"norm{blocks}")
        if min(x.shape[1:]) > 1:
            x = layer.img_pool(x, 2, name=f"pool{blocks}")
    hidden = layer.fc(x, 64, "relu", "hidden", layer_attr=attr.Extra(drop_rate=0.3))
    scores = layer.fc(hidden, len(target.vocabulary), "softmax", "output")
    label = layer.data("label", data_type.integer_value(len(target.vocabulary)))
    config = parse_network(layer.classification_cost(scores, label, name="cost"))
    image = ColumnsConfig(kind="image", image_shape=[channels, height, width])
    note = f"The model predicts classes, by {blocks} convolution(s) and a layer of 64 units."
    return _with_columns(config, {"pixel": Feed(image), "label": Feed(target)}), [note]


def _with_columns(config: ModelConfig, feeds: Feeds) -> ModelConfig:
    for conf in config.layers:
        if conf.name in feeds:
            conf.columns_conf.CopyFrom(feeds[conf.name].conf)
    return config


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


class _Names:
    """Names of layers. None is that of another column, which an ONNX file has as an input."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._taken = set(columns)

    def of_column(self, column: str) -> str:
        plain = re.sub(r"\W+", "_", column)
        return column if plain == column else self.new(plain)

    def new(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
