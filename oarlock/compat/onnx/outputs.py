"""Choosing the layers to export."""

import re
from collections.abc import Sequence
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.onnx.refusals import layer_title
from oarlock.topology import Layer
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.inference import Output, predictions


def outputs_of(graph: Graph, output: Output | Sequence[Output] | None) -> list[str]:
    """The names of the layers that `output` stands for."""
    if output is None:
        return _predictions(graph)
    given = output if isinstance(output, list | tuple) else [output]
    names: list[Any] = [each.name if isinstance(each, Layer) else each for each in given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            "output must be a layer of the topology, its name, or a list of those, got "
            f"{describe(output)}."
        )
    return list(dict.fromkeys(names))


def _predictions(graph: Graph) -> list[str]:
    """As for `infer`, but a Caffe net also lists accuracies and unread labels as outputs."""
    outputs = [name for name in graph.outputs if name not in graph.inputs]
    if not outputs:
        raise ConfigError("The topology lists no output layer. Name the layer to export.")
    judges = {
        name: vertex
        for name in graph.needed_for(outputs)
        if (vertex := graph.vertices[name]).kind.conf.type == "accuracy" or name in graph.costs
    }
    plain = [name for name in outputs if not judges.keys() & graph.needed_for([name])]
    if plain:
        return plain
    predictions(graph)  # It refuses a model that is a loss alone.
    if holders := [name for name, vertex in judges.items() if vertex.slots]:
        raise ConfigError(
            f"Cannot export {layer_title(graph, holders[0])}, a cost with weights of its own, so "
            "that what it reads is not yet a prediction. Name the layer to export as the output."
        )
    read = [vertex.sources[0][0] for vertex in judges.values()]
    return list(dict.fromkeys(_before_splits(graph, name) for name in read))


def _before_splits(graph: Graph, name: str) -> str:
    """Caffe gives each reader of a blob a copy, under a name that it makes up."""
    vertex = graph.vertices[name]
    is_copy = vertex.kind.conf.type == "addto" and re.search(r"_[0-9]+_split_[0-9]+$", name)
    return _before_splits(graph, vertex.sources[0][0]) if is_copy else name
