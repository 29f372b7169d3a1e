"""Making a topology whole: writing its feeds into it as layers, and reading them back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.proto import LayerConfig, ModelConfig
from oarlock.runs.feeds import Feed, Feeds, is_dense, listed, targets_of
from oarlock.topology import Layer, data_type, layer, parse_network
from oarlock.topology.compiler.classes import values_of
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.trainer.inference import predictions

STATISTICS = ("fill_missing", "standardize", "unstandardize")
"""The types of the layers whose weights are fitted, and not trained."""

REGRESSIONS = ("square_error", "huber_regression", "smooth_l1")


def prepared(data: Layer, feed: Feed) -> Layer:
    """A data layer, filled and standardized. A mark of an empty cell stays 0 or 1."""
    name, x, marks = data.name, data, len(feed.marks)
    if feed.fill:
        x = layer.fill_missing(x, feed.fill, f"{name}/filled", mark=feed.marks)
    if feed.mean:
        mean, scale = [*feed.mean, *[0] * marks], [*feed.scale, *[1] * marks]
        x = layer.standardize(x, mean, scale, f"{name}/standardized")
    return x


def readers_of(graph: Graph, name: str) -> set[str]:
    """The types of the layers that read one."""
    return {it.kind.conf.type for it in graph.vertices.values() if (name, "") in it.sources}


def scalable_targets(graph: Graph) -> dict[str, str]:
    """The linear layers that regressions compare with one dense data layer, and that layer."""
    labels: dict[str, set[str]] = {}
    for name, cost in graph.costs.items():
        first, *others = (source for source, _ in graph.vertices[name].sources)
        labels.setdefault(first, set()).add(others[0] if cost.conf.type in REGRESSIONS else "")
    return {
        name: label
        for name, (label, *others) in labels.items()
        if not others and label in graph.inputs and is_dense(graph.inputs[label])
        if (conf := graph.vertices[name].kind.conf).type in ("fc", "mixed")
        if conf.active_type in ("", "linear")
    }


def whole(graph: Graph, feeds: Feeds) -> ModelConfig:
    """The topology with `feeds` in it. A data layer that names its columns already is left alone.

    Every layer keeps its name and its units, so a prediction of a standardized target becomes two:
    `<name>/standardized` for the cost, and `<name>` for all else.
    """
    config = ModelConfig()
    config.CopyFrom(graph.config)
    feeds = {
        name: feed
        for name, feed in feeds.items()
        if name in graph.inputs and not graph.inputs[name].conf.HasField("columns_conf")
    }
    targets = targets_of(graph)
    scaled = {
        name: label
        for name, label in scalable_targets(graph).items()
        if label in feeds and feeds[label].mean and not feeds[label].conf.offsets
        if not feeds[label].scaled_for_costs
    }
    for name, feed in feeds.items():
        _layer(config, name).columns_conf.CopyFrom(feed.conf)
        if feed.fill or feed.mean:
            last = prepared(_stand_in(name, graph.inputs[name].output.shape), feed)
            if name not in targets:
                as_label = str(last.name) if feed.scaled_for_costs else f"{name}/filled"
                _rewire(config, graph, name, str(last.name), as_label)
            _insert(config, name, last)
    for name, label in scaled.items():
        if all(each in graph.costs for each in config.output_layer_names):
            config.output_layer_names.extend(predictions(graph))
        inner, feed = f"{name}/standardized", feeds[label]
        _layer(config, name).name = inner
        x = _stand_in(inner, graph.vertices[name].kind.output.shape)
        for sub in config.sub_models:
            sub.layer_names[:] = [inner if each == name else each for each in sub.layer_names]
        _insert(config, inner, layer.unstandardize(x, feed.mean, feed.scale, name))
        for cost in graph.costs:
            first, *others = _layer(config, cost).inputs
            if first.input_layer_name == name:
                first.input_layer_name = inner
                others[0].input_layer_name = f"{label}/standardized"
    return config


def _stand_in(name: str, shape: Sequence[int]) -> Layer:
    extent = shape[1:] if len(shape) == 3 else ()
    return layer.data(name, data_type.dense_vector(int(np.prod(shape))), *extent)


def _layer(config: ModelConfig, name: str) -> LayerConfig:
    return next(each for each in config.layers if each.name == name)


def _rewire(config: ModelConfig, graph: Graph, data: str, as_input: str, as_label: str) -> None:
    for conf in config.layers:
        for each in conf.inputs:
            if each.input_layer_name == data:
                each.input_layer_name = as_label if conf.name in graph.costs else as_input
    for sub in config.sub_models:
        for memory in sub.memories:
            if memory.boot_layer_name == data:
                memory.boot_layer_name = as_input


def _insert(config: ModelConfig, after: str, last: Layer) -> None:
    """Add the layers between a stand-in for `after` and `last`."""
    part = parse_network(last)
    at = [each.name for each in config.layers].index(after)
    for offset, conf in enumerate(part.layers[1:], 1):
        config.layers.insert(at + offset, conf)
        for sub in config.sub_models:
            if after in sub.layer_names:
                sub.layer_names.append(conf.name)
    config.parameters.extend(part.parameters)


def feeds_in(config: ModelConfig) -> Feeds:
    """What `whole` has written into a topology."""
    stored = statistics_in(config)

    def values(name: str) -> list[float]:
        found: list[float] = np.ravel(stored.get(f"_{name}", ())).tolist()
        return found

    return {
        conf.name: Feed(
            conf.columns_conf,
            fill=values(f"{conf.name}/filled.value"),
            mean=values(f"{conf.name}/standardized.mean")[: conf.size],
            scale=values(f"{conf.name}/standardized.scale")[: conf.size],
        )
        for conf in config.layers
        if conf.HasField("columns_conf")
    }


def statistics_in(config: ModelConfig) -> dict[str, NDArray[np.float32]]:
    """The parameters that are fitted, with the values that the topology has for them."""
    layers = [each for each in config.layers if each.type in STATISTICS]
    names = {name for each in layers for name in bound_slots(each).values()}
    return {
        each.name: np.frombuffer(each.initial_values, "<f4").reshape(1, -1).copy()
        for each in config.parameters
        if each.name in names and each.initial_values
    }


def describe_feed(name: str, feed: Feed) -> str:
    """One line, from which a user can see that the right columns were taken, and how."""
    conf, words = feed.conf, len(feed.conf.vocabulary)
    source = f"column{'s' * (len(conf.columns) > 1)} {listed(conf.columns)}"
    if not conf.columns:
        shape = " x ".join(map(str, conf.image_shape))
        source = f"images of {shape}" if shape else "sub-folders"
    source += f", in {conf.unit}" * bool(conf.unit)
    how = {
        "class": f", as the classes {listed(values_of(conf))}" * bool(words),
        "category": f", as the categories {listed(values_of(conf))}",
        "text": f", as text with {words:,} known words",
        "date": ", as a date",
    }
    return f"  {name}: {source}{how.get(conf.kind, ', standardized' * bool(feed.mean))}"
