"""Fitting the feeds of a user's own topology: its vocabularies, fills and scales."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from oarlock.base.dates import is_year_first
from oarlock.base.errors import DataError
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.runs.feeds import (
    Feed,
    Feeds,
    is_class,
    is_dense,
    listed,
    match_columns,
    targets_of,
    with_columns,
)
from oarlock.runs.flags import Settings
from oarlock.runs.images import ImageSource
from oarlock.runs.samples import Source
from oarlock.runs.statistics import Moments
from oarlock.runs.tables import Rows, TableSource
from oarlock.runs.whole import readers_of, scalable_targets
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.vocabularies import EMPTY_SPELLINGS, EXACT_IN_FLOAT, meaning_of
from oarlock.topology.kinds.data import Data

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
# In standard deviations. Rounding to such steps costs about 0.0002 of R².
_COARSEST_STEP = 0.05


def matched(
    source: Source, graph: Graph, layers: Collection[str], settings: Settings, earlier: Feeds
) -> Feeds:
    """The columns for each of `layers`, as `earlier` has them or afresh, with nothing fitted."""
    if isinstance(source, ImageSource):
        return _matched_to_images(source, graph, layers)
    widths = {name: source.width_of(name) for name in source.names}
    feeds = {}
    for name, columns in match_columns(
        graph, layers, widths, settings, earlier, source.name
    ).items():
        data = graph.inputs[name]
        kind = "numbers" if is_dense(data) else "class" if is_class(data) else "list"
        conf = ColumnsConfig(kind=kind, columns=columns)
        if "fill_missing" in readers_of(graph, name):
            conf.takes_empty = True
        feeds[name] = Feed(conf)
    return feeds


def _matched_to_images(source: ImageSource, graph: Graph, layers: Collection[str]) -> Feeds:
    pixels = [name for name in layers if is_dense(graph.inputs[name])]
    labels = [name for name in layers if is_class(graph.inputs[name])]
    if len(pixels) != 1 or len(labels) > 1 or len(layers) > 1 + len(labels):
        raise DataError(
            f"{source.name} gives an image and a class, which cannot feed the data layers "
            f"{listed(list(layers))}. Use a table."
        )
    shape = source.shape_for(graph.inputs[pixels[0]])
    feeds = {pixels[0]: Feed(ColumnsConfig(kind="image", image_shape=shape))}
    return feeds | {name: Feed(ColumnsConfig(kind="class")) for name in labels}


def fitted(
    source: Source, graph: Graph, feeds: Feeds, rows: Rows, settings: Settings, earlier: Feeds
) -> Feeds:
    """`feeds` fitted on the training `rows`, or taken from `earlier` where those still do."""
    result, targets, fresh = dict(feeds), targets_of(graph), {}
    for name, feed in feeds.items():
        data, before = graph.inputs[name], earlier.get(name)
        if before and _folded(before.conf.columns) != _folded(feed.conf.columns):
            before = before if feed.conf.kind == "class" else None
        if feed.conf.kind == "class":
            result[name] = Feed(_classes(source, data, feed, rows, name in targets, before))
        elif (
            feed.conf.kind == "numbers" and before and (before.mean or not settings["standardize"])
        ):
            result[name] = before
        elif feed.conf.kind == "numbers":
            fresh[name] = feed
    if isinstance(source, TableSource):
        result |= _numbers(source, graph, fresh, rows, settings)
    return result


def _folded(columns: Iterable[str]) -> list[str]:
    return [each.casefold() for each in columns]


def _numbers(
    source: TableSource, graph: Graph, feeds: Feeds, rows: Rows, settings: Settings
) -> Feeds:
    targets, scalable = targets_of(graph), set(scalable_targets(graph).values())
    # A cost that reads a data layer first is given its target first.
    untouched = {graph.vertices[cost].sources[0][0] for cost in graph.costs}
    layers = {}
    for name, feed in feeds.items():
        data = graph.inputs[name]
        is_prepared = readers_of(graph, name) & {"fill_missing", "standardize"}
        if not (data.dtype or is_prepared or name in untouched):
            if name not in targets:
                feed.conf.takes_empty = True
            if name not in targets or (name in scalable and settings["standardize"]):
                layers[name] = with_columns(data, feed.conf)
    moments = {name: Moments(data.output.size) for name, data in layers.items()}
    for block in source.blocks(layers, rows, exact=True):
        for name, values in block.items():
            moments[name].add(values)
    return {
        name: number_feed(feeds[name].conf, each, settings, is_target=name in targets)
        for name, each in moments.items()
    }


def number_feed(
    conf: ColumnsConfig,
    moments: Moments,
    settings: Settings,
    *,
    is_target: bool = False,
    at: list[int] | slice = slice(None),
) -> Feed:
    """That of columns whose figures are those `at` some positions of `moments`."""
    mean, missing = moments.mean[at], settings["missing"]
    if is_target:
        _require_fine_steps(conf, moments)
    offsets = np.zeros_like(mean)
    if settings["standardize"] and not is_target and moments.blurred[at].any():
        conf.offsets[:] = offsets = mean
    fill = (mean if missing is None else missing) - offsets
    feed = Feed(conf, fill=() if is_target else fill.tolist())
    if not settings["standardize"]:
        return feed
    return replace(feed, mean=(mean - offsets).tolist(), scale=moments.scale[at].tolist())


def _require_fine_steps(conf: ColumnsConfig, moments: Moments) -> None:
    """A target and its prediction are float32 in their own units, so no offset can save them."""
    for at in np.flatnonzero(moments.float32_step > _COARSEST_STEP * moments.scale):
        column = conf.columns[at if len(conf.columns) == len(moments.mean) else 0]
        raise DataError(
            f"Column {column!r} has a standard deviation of {moments.scale[at]:.3g}, but "
            f"predictions are float32, which at its size has steps of "
            f"{moments.float32_step[at]:.3g}. Subtract {moments.least[at]:.15g} from the column, "
            "and add that to the predictions."
        )


def class_conf(values: Collection[str], columns: list[str], kind: pa.DataType) -> ColumnsConfig:
    """That of a column of this type with these different values, which it has in sorted order."""
    conf = ColumnsConfig(kind="class", columns=columns)
    if pa.types.is_boolean(kind):
        values = {meaning_of(each): each for each in sorted(values)}.values()
    is_number = (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and "" not in values
    is_whole = (is_number and pa.types.is_integer(kind)) or all(map(_WHOLE.fullmatch, values))
    conf.vocabulary[:] = sorted(values, key=int if is_whole else float if is_number else str)
    if is_number:
        conf.value_type = "int" if is_whole else "float"
    elif pa.types.is_floating(kind) or (
        pa.types.is_integer(kind) and all(abs(int(it)) <= EXACT_IN_FLOAT for it in values if it)
    ):
        # Numbers with a gap. As text, a file's 2,5 and 1,000 would not be found among them.
        conf.value_type = "float"
    elif pa.types.is_boolean(kind) and "" not in values:
        conf.value_type = "bool"
    elif pa.types.is_timestamp(kind) and all(map(is_year_first, filter(None, values))):
        conf.value_type = "date"
    return conf


def without_empty_spellings(values: Iterable[str]) -> set[str]:
    """A category's values, with "" for every way to write an empty cell."""
    return {"" if each in EMPTY_SPELLINGS else each for each in values}


def _classes(
    source: Source, data: Data, feed: Feed, rows: Rows, is_target: bool, before: Feed | None
) -> ColumnsConfig:
    """No vocabulary for whole numbers that are ids, and that of `before` if it will do."""
    columns, count = list(feed.conf.columns), data.output.classes or 0
    if isinstance(source, ImageSource):
        values, kind = set(source.classes()), pa.string()
        where = f"The list of sub-folders of {source.name}"
    else:
        counts, kind = source.categories(columns[0], rows)
        values = set(counts)
        where = f"Column {columns[0]!r} of {source.name}"
    values = values if is_target else without_empty_spellings(values)
    conf = class_conf(values, columns, kind)
    if before and set(conf.vocabulary) <= set(before.conf.vocabulary):
        conf.vocabulary[:], conf.value_type = before.conf.vocabulary, before.conf.value_type
    elif all(_WHOLE.fullmatch(each) and 0 <= int(each) < count for each in values):
        return feed.conf
    elif len(conf.vocabulary) > count:
        raise DataError(
            f"{where} has {len(conf.vocabulary):,} different values "
            f"({listed(conf.vocabulary, 12)}), but the data layer {data.conf.name!r} takes {count} "
            "classes. Correct the values, or the model."
        )
    conf.kind = "class" if is_target else "category"
    return conf
