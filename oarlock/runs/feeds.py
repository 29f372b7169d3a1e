"""Which of a file's columns feed which data layer. A run learns it from its training file."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from oarlock.base.errors import ArgumentError, DataError, choices
from oarlock.base.names import find_name
from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.runs.flags import Settings, names_in
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.data import Data
from oarlock.trainer.inference import predictions


@dataclass(frozen=True)
class Feed:
    """What is fitted for one data layer.

    Attributes:
        conf: Its columns and vocabulary.
        fill: For each value, what an empty cell becomes.
        marks: The values that get a flag for where they were empty.
        mean, scale: For each value, if the model gets `(value - mean) / scale`.
        scaled_for_costs: An input that is also a target is predicted in those units.
    """

    conf: ColumnsConfig
    fill: Sequence[float] = ()
    marks: Sequence[int] = ()
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    scaled_for_costs: bool = False


Feeds = dict[str, Feed]


def with_columns(data: Data, conf: ColumnsConfig) -> Data:
    """A copy of a data layer that reads those columns."""
    layer = LayerConfig()
    layer.CopyFrom(data.conf)
    layer.columns_conf.CopyFrom(conf)
    return Data(layer, [])


def columns_in(given: Sequence[str] | None, names: Collection[str], file: object) -> list[str]:
    """The file's own spelling of the columns that some flags' values name, in any letter case."""
    found = []
    for entry in given or ():
        for name in [entry] if find_name(entry, list(names)) is not None else names_in([entry]):
            if (own := find_name(name, list(names))) is None:
                raise DataError(f"{file} has no column {name!r}. {choices(name, names)}")
            found.append(own)
    return found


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
    chosen, targets = _given_columns(graph, settings, widths, file), targets_of(graph)
    dropped, kept = (columns_in(settings.get(name), widths, file) for name in ("drop", "keep"))

    def free() -> list[str]:
        taken = {*dropped, *(column for columns in chosen.values() for column in columns)}
        return [column for column in widths if column not in taken]

    def fits(layer: str, columns: Sequence[str]) -> bool:
        if not is_dense(data := graph.inputs[layer]):
            return len(columns) == 1
        return sum(widths[column] for column in columns) == data.output.size

    for name, feed in earlier.items():
        spelt = [find_name(column, free()) for column in feed.conf.columns]
        if name not in chosen and spelt and all(spelt):
            chosen[name] = list(filter(None, spelt))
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


def _given_columns(
    graph: Graph, settings: Settings, names: Collection[str], file: object
) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for entry in settings.get("columns") or ():
        name, text = layer_and_value(entry, graph.inputs, "--columns")
        given.setdefault(name, []).extend(columns_in([text], names, file))
    if (label := settings.get("label")) is not None:
        targets = [name for name in targets_of(graph) if name not in given]
        if len(targets) != 1:
            raise ArgumentError(
                f"--label needs one data layer to predict, and there are {len(targets)}. Use "
                f"--columns LAYER=COLUMN for each of {listed(list(graph.inputs))}."
            )
        given[targets[0]] = columns_in([label], names, file)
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
