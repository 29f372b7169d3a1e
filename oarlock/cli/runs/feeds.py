"""How a file's columns become a model's fields. A run learns this once, from its training file."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from oarlock.base.errors import ArgumentError, DataError, choices
from oarlock.cli.runs.flags import Settings, names_in
from oarlock.readers.sources.tabular.cells import is_blank, is_padded, readings
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.data import Data
from oarlock.trainer.inference import predictions

_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0+)?")


@dataclass(frozen=True)
class Feed:
    """What one data layer is fed.

    Attributes:
        columns: The columns or keys, in order. A folder of images has none.
        image: The channels, height and width at which images are read.
        classes: What the ids 0, 1, ... stand for, unless the file holds the ids themselves.
        mean, scale: For each value, if the layer gets `(value - mean) / scale`.
        dtype: That in which its real values are read and standardized.
    """

    columns: Sequence[str] = ()
    image: Sequence[int] = ()
    classes: Sequence[str] | Sequence[int] = ()
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    dtype: str = "float32"


Feeds = dict[str, Feed]


def is_dense(data: Data) -> bool:
    """Whether a layer takes a fixed number of real values."""
    spec = data.output
    return spec.classes is None and not (spec.steps or spec.sparse)


def is_class(data: Data) -> bool:
    """Whether a layer takes one id a sample."""
    return data.output.classes is not None and not data.output.steps


def targets_of(graph: Graph) -> list[str]:
    """The data layers that a prediction does not need, such as a label."""
    costs = [graph.vertices[name].sources[0][0] for name in graph.costs]
    needed = graph.needed_for([*predictions(graph), *costs])
    return [name for name in graph.inputs if name not in needed]


def listed(names: Sequence[object], most: int = 6) -> str:
    """Some names, with dots in place of the middle of a long list."""
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= most else [*shown[: most - 2], "...", shown[-1]])


def match_columns(
    graph: Graph,
    layers: Collection[str],
    widths: Mapping[str, int],
    settings: Settings,
    earlier: Feeds,
    file: object,
) -> dict[str, list[str]]:
    """The columns for each of `layers`, from a file whose columns hold `widths` numbers each."""
    chosen, targets = _given_columns(graph, settings), targets_of(graph)
    dropped, kept = names_in(settings.get("drop")), settings.get("keep", ())
    for name in (*dropped, *(column for columns in chosen.values() for column in columns)):
        if name not in widths:
            raise DataError(f"{file} has no column {name!r}. {choices(name, widths)}")

    def free() -> list[str]:
        taken = {*dropped, *(column for columns in chosen.values() for column in columns)}
        return [column for column in widths if column not in taken]

    def fits(layer: str, columns: Sequence[str]) -> bool:
        if not is_dense(data := graph.inputs[layer]):
            return len(columns) == 1
        return sum(widths[column] for column in columns) == data.output.size

    for name, feed in earlier.items():
        if name not in chosen and feed.columns and set(feed.columns) <= set(free()):
            chosen[name] = list(feed.columns)
    for pattern in ("{}", "(?i){}", r"(?i){}[ _.:-]?\[?[0-9]+\]?"):
        for name in graph.inputs:
            found = [each for each in free() if re.fullmatch(pattern.format(re.escape(name)), each)]
            if name not in chosen and fits(name, found):
                chosen[name] = found

    # One input may take the rest. A label never does: a guess at it could be silently wrong.
    open_layers = [name for name in layers if name not in chosen]
    if unclear := [name for name in open_layers if name in targets] or open_layers[1:]:
        flag = "--label COLUMN" if targets == unclear[:1] else f"--columns {unclear[0]}=COLUMN,..."
        raise DataError(
            f"Cannot tell which of the columns of {file} feed the data layer {unclear[0]!r}. Say "
            f"so with {flag}. Those left are {listed(free(), 12) or 'none'}."
        )
    for name in open_layers:
        rest = free()
        chosen[name] = rest if fits(name, rest) else [each for each in rest if each not in kept]
    for name in layers:
        if not fits(name, columns := chosen[name]):
            size = graph.inputs[name].output.size if is_dense(graph.inputs[name]) else 1
            raise DataError(
                f"The data layer {name!r} takes {size} value(s), but {file} has "
                f"{sum(widths[each] for each in columns)} for it: {listed(columns, 12) or 'none'}. "
                f"Leave columns out with --drop, or name them with --columns {name}=COLUMN,..."
            )
    return {name: chosen[name] for name in layers}


def _given_columns(graph: Graph, settings: Settings) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for entry in settings.get("columns") or ():
        name, text = layer_and_value(entry, graph.inputs, "--columns")
        given.setdefault(name, []).extend(names_in([text]))
    if (label := settings.get("label")) is not None:
        targets = [name for name in targets_of(graph) if name not in given]
        if len(targets) != 1:
            raise ArgumentError(
                f"--label needs one data layer to predict, and there are {len(targets)}. Use "
                f"--columns LAYER=COLUMN for each of {listed(list(graph.inputs))}."
            )
        given[targets[0]] = names_in([label])
        for name, columns in given.items():
            if name != targets[0] and (both := set(columns) & set(given[targets[0]])):
                raise ArgumentError(
                    f"The column {min(both)!r} would feed both {name!r} and {targets[0]!r}, so the "
                    "model would see its answer. Take it out of --columns."
                )
    return given


def layer_and_value(entry: str, layers: Collection[str], flag: str) -> tuple[str, str]:
    """The two sides of a flag's LAYER=VALUE."""
    for name in sorted(layers, key=len, reverse=True):
        if entry.startswith(f"{name}="):
            return name, entry.removeprefix(f"{name}=")
    raise ArgumentError(
        f"{flag} must start with a data layer's name and =, got {entry!r}. "
        f"{choices(entry.partition('=')[0], layers)}"
    )


def learn_classes(
    values: Collection[str], data: Data, earlier: Feed, where: str
) -> Sequence[str] | Sequence[int]:
    """The classes for these different `values`: none for ids, and those of `earlier` if they do."""
    count, blank = data.output.classes or 0, sorted(filter(is_blank, values))
    written = [each for each in values if not is_blank(each)]
    if "" in blank or (blank and all(map(readings, written))):
        raise DataError(
            f"{where} has {repr(blank[0]) if blank[0] else 'an empty cell'} in place of a class. "
            "Fill it in, or remove those rows."
        )
    classes: list[str] | list[int] = sorted(values)
    whole = [found for each in values if (found := _WHOLE.fullmatch(each)) and not is_padded(each)]
    if numbers := len(whole) == len(values):
        classes = sorted({int(found[1]) for found in whole})
    if set(map(str, classes)) <= set(map(str, earlier.classes)):
        return earlier.classes
    if numbers and int(classes[0]) >= 0 and int(classes[-1]) < count:
        return []
    if len(classes) > count:
        raise DataError(
            f"{where} has {len(classes):,} different values ({listed(classes, 12)}), but the data "
            f"layer {data.conf.name!r} takes {count} classes. Correct the values, or the model."
        )
    return classes


def describe_feed(name: str, feed: Feed) -> str:
    """One line, from which a user can see that the right columns were taken."""
    source = f"column{'s' * (len(feed.columns) > 1)} {listed(feed.columns)}"
    if not feed.columns:
        source = f"images of {' x '.join(map(str, feed.image))}" if feed.image else "sub-folders"
    classes = f", as the classes {listed(feed.classes)}" if feed.classes else ""
    return f"  {name}: {source}{classes}{', standardized' * bool(feed.mean)}"
