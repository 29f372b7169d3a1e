"""One layer of a model, tied to its inputs and its parameters."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from oarlock.proto import LayerConfig, ParameterConfig
from oarlock.proto.shapes import parameter_shape
from oarlock.topology.compiler.activations import check_epilogue
from oarlock.topology.kinds.base import BIAS, CostKind, LayerKind
from oarlock.topology.kinds.data import Data

Sources = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Vertex:
    """A layer, its inputs as (layer, extra output or ""), and its parameters' names by slot."""

    kind: LayerKind
    sources: Sources
    slots: Mapping[str, str]


def checked_vertex(
    kind: LayerKind, sources: Sources, declared: Mapping[str, ParameterConfig]
) -> Vertex:
    """The vertex of a layer whose size and parameters are those that its kind needs."""
    conf = kind.conf
    check_epilogue(kind)
    if not kind.accepts_size(conf.size) and not isinstance(kind, Data | CostKind):
        raise kind.error(
            f"has size {conf.size}, but its inputs and settings give {kind.output.size} "
            f"values, of shape {kind.output.shape}."
        )
    slots = bound_slots(conf)
    if unused := slots.keys() - kind.weights.keys():
        raise kind.error(f"names parameter {slots[min(unused)]!r}, and has no use for it.")
    for slot, weight in kind.weights.items():
        if slot not in slots:
            raise kind.error(f"names no parameter for its weight {slot!r}.")
        name = slots[slot]
        if name not in declared:
            raise kind.error(f"uses parameter {name!r}, which the config does not declare.")
        if math.prod(shape := parameter_shape(declared[name])) != math.prod(weight.shape):
            raise kind.error(
                f"needs shape {weight.shape} for parameter {name!r}, which is declared with "
                f"shape {shape}."
            )
    return Vertex(kind, sources, slots)


def upstream(vertices: Mapping[str, Vertex], names: Iterable[str]) -> dict[str, Vertex]:
    """The layers that `names` depend on, themselves included, in running order."""
    needed = set(names)
    for name, vertex in reversed(list(vertices.items())):
        if name in needed:
            needed.update(source for source, _ in vertex.sources)
    return {name: vertex for name, vertex in vertices.items() if name in needed}


def bound_slots(conf: LayerConfig) -> dict[str, str]:
    """The names of a layer's parameters, by slot."""
    slots = {f"w{at}": each.input_parameter_name for at, each in enumerate(conf.inputs)}
    slots.update((each.slot, each.parameter_name) for each in conf.named_parameters)
    slots[BIAS] = conf.bias_parameter_name
    return {slot: name for slot, name in slots.items() if name}


def bind_slot(conf: LayerConfig, slot: str, parameter: str) -> None:
    """Write a parameter's name where `bound_slots` finds it."""
    inputs = {f"w{at}": each for at, each in enumerate(conf.inputs)}
    if slot == BIAS:
        conf.bias_parameter_name = parameter
    elif slot in inputs:
        inputs[slot].input_parameter_name = parameter
    else:
        conf.named_parameters.add(slot=slot, parameter_name=parameter)
