"""What a model's predictions stand for: the labels that they meet, and their classes."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.data import Data

_VALUE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: text.lower() == "true",
}


def labels_of(graph: Graph, layer: str) -> list[Data]:
    """The data layers that a cost compares `layer` with, perhaps with both of them scaled."""

    def before(name: str, *types: str) -> str:
        vertex = graph.vertices[name]
        return vertex.sources[0][0] if vertex.kind.conf.type in types else name

    own = before(layer, "unstandardize")
    pairs = [[name for name, _ in graph.vertices[cost].sources[:2]] for cost in graph.costs]
    labels = [each[1] for each in pairs if each[0] == own and len(each) == 2]
    labels = [before(each, "standardize") if own != layer else each for each in labels]
    labels = [before(each, "fill_missing") for each in labels]
    return [graph.inputs[name] for name in labels if name in graph.inputs]


def values_of(conf: ColumnsConfig) -> list[Any]:
    """A vocabulary's entries, in the type that they had in the table. With "", all are text."""
    kind = str if "" in conf.vocabulary else _VALUE_TYPES.get(conf.value_type, str)
    return list(map(kind, conf.vocabulary))


def classes_of(graph: Graph, layer: str) -> list[Any]:
    """The class of each of a layer's values, or nothing if it is no classifier."""
    kind = graph.vertices[layer].kind
    size = kind.output.size
    for label in labels_of(graph, layer):
        if label.output.classes == size > 1:
            named = values_of(label.conf.columns_conf) or list(range(size))
            return named + [f"(unused {at})" for at in range(len(named), size)]
    if kind.conf.active_type != "softmax":
        return []
    return list(target_columns(graph, layer) or range(size))


def target_columns(graph: Graph, layer: str) -> Sequence[str]:
    """The column that each of a layer's values predicts, if each has one."""
    size = graph.vertices[layer].kind.output.size
    found = (label.conf.columns_conf.columns for label in labels_of(graph, layer))
    return next((list(columns) for columns in found if len(columns) == size), ())
