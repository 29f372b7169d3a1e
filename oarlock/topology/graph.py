"""A ModelConfig, checked and put in running order."""

import graphlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError, choices
from oarlock.proto import LayerConfig, ModelConfig, ParameterConfig
from oarlock.proto.shapes import parameter_shape
from oarlock.topology.consumer import LengthRule
from oarlock.topology.data_type import InputType
from oarlock.topology.epilogue import check_epilogue
from oarlock.topology.kind import BIAS, CostKind, LayerKind, kind_of, layer_error
from oarlock.topology.kinds.data import Data, set_input_type
from oarlock.topology.metrics import MetricKind, metric_kind_of
from oarlock.topology.values import Spec

DataTypes = Mapping[str, InputType] | Sequence[tuple[str, InputType]]


@dataclass(frozen=True)
class Vertex:
    """A layer, its inputs as (layer, extra output or ""), and its parameters' names by slot."""

    kind: LayerKind
    sources: tuple[tuple[str, str], ...]
    slots: Mapping[str, str]


class Graph:
    """Everything that can be known of a model without running it.

    Attributes:
        vertices: The layers by name, each after its inputs.
        inputs: The data layers by name, in the order of a tuple sample's fields.
        costs: The cost layers by name.
        metrics: The evaluators by the name that they are reported under.
        parameters: The parameters that some layer uses.
        state: The names of those that a layer sets itself.
        trainable: The names of those that are neither state nor static.
    """

    def __init__(self, config: ModelConfig, data_types: DataTypes | None = None) -> None:
        self.config = ModelConfig()
        self.config.CopyFrom(model_config(config))
        confs = _layers_by_name(self.config)
        _declare_types(confs, data_types)
        declared = _parameters_by_name(self.config)

        self.vertices: dict[str, Vertex] = {}
        for name in _running_order(confs):
            self.vertices[name] = self._vertex(confs[name], declared)
        kinds = {name: self.vertices[name].kind for name in confs}
        self.costs = {name: kind for name, kind in kinds.items() if isinstance(kind, CostKind)}
        self.inputs = _inputs(self.config, kinds)
        self.outputs = tuple(self.config.output_layer_names)
        for name in self.outputs:
            self._require(name, "output_layer_names")
        self.metrics = self._metrics()

        uses = [
            (parameter, vertex.kind.weights[slot].is_state)
            for vertex in self.vertices.values()
            for slot, parameter in vertex.slots.items()
        ]
        used, state = {name for name, _ in uses}, {name for name, is_state in uses if is_state}
        self.parameters = {name: conf for name, conf in declared.items() if name in used}
        self.state = tuple(name for name in self.parameters if name in state)
        self.trainable = tuple(
            name for name, conf in self.parameters.items() if not (conf.is_static or name in state)
        )

    def needed_for(self, outputs: Iterable[str]) -> list[str]:
        """The layers that `outputs` depend on, themselves included, in running order."""
        needed = set()
        for name in outputs:
            if name not in self.vertices:
                raise UnknownNameError(
                    f"The topology has no layer {name!r}. {choices(name, self.vertices)}"
                )
            needed.add(name)
        for name, vertex in reversed(self.vertices.items()):
            if name in needed:
                needed.update(source for source, _ in vertex.sources)
        return [name for name in self.vertices if name in needed]

    def computable_from(self, fields: Collection[str]) -> list[str]:
        """The layers that need no data layers but these, in running order."""
        able: dict[str, None] = {}
        for name, vertex in self.vertices.items():
            fed = name in fields or name not in self.inputs
            if fed and all(source in able for source, _ in vertex.sources):
                able[name] = None
        return list(able)

    def length_rules(self, layers: Collection[str]) -> list[LengthRule]:
        """What these layers, and the metrics that read them alone, need of sequences' lengths."""
        metrics = [each for each in self.metrics.values() if {*each.conf.input_layers} <= {*layers}]
        consumers = [*(self.vertices[name].kind for name in layers), *metrics]
        rules = [rule for each in consumers for rule in each.length_rules]
        # One rule is enough for each condition: that of the first layer to need it.
        return list({rule[1:]: rule for rule in reversed(rules)}.values())[::-1]

    def tables(self) -> dict[str, list[str]]:
        """The parameters that are only read at rows which data layers pick, with those layers."""
        pickers: dict[str, list[str]] = {name: [] for name in self.parameters}
        for vertex in self.vertices.values():
            for slot, parameter in vertex.slots.items():
                at = vertex.kind.lookups.get(slot)
                if at is None or vertex.sources[at][0] not in self.inputs:
                    pickers.pop(parameter, None)
                elif parameter in pickers:
                    pickers[parameter].append(vertex.sources[at][0])
        return {name: list(dict.fromkeys(sources)) for name, sources in pickers.items()}

    def _vertex(self, conf: LayerConfig, declared: Mapping[str, ParameterConfig]) -> Vertex:
        sources = tuple((each.input_layer_name, each.input_layer_argument) for each in conf.inputs)
        kind = kind_of(conf)(conf, [self._source_spec(conf, *source) for source in sources])
        check_epilogue(kind)
        if conf.size and conf.size != kind.output.size and not isinstance(kind, Data | CostKind):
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

    def _source_spec(self, conf: LayerConfig, source: str, extra: str) -> Spec:
        kind = self.vertices[source].kind
        if extra and extra not in kind.extras:
            raise layer_error(conf, f"reads output {extra!r} of {source!r}, which has no such.")
        return kind.extras[extra] if extra else kind.output

    def _metrics(self) -> dict[str, MetricKind]:
        metrics = {}
        confs = self.config.evaluators
        for name, conf in zip(unique_names([each.name for each in confs]), confs, strict=True):
            specs = [self._require(each, f"Evaluator {name!r}") for each in conf.input_layers]
            metrics[name] = metric_kind_of(conf)(conf, specs)
        return metrics

    def _require(self, name: str, where: str) -> Spec:
        if name not in self.vertices:
            raise ConfigError(
                f"{where} names layer {name!r}, which does not exist. "
                f"{choices(name, self.vertices)}"
            )
        return self.vertices[name].kind.output


def model_config(topology: object) -> ModelConfig:
    """Return `topology` if it is a ModelConfig, or refuse it."""
    if not isinstance(topology, ModelConfig):
        raise ArgumentError(
            f"topology must be a ModelConfig, got {describe(topology)}. Make one with "
            "parse_network(cost) or topology.load(path)."
        )
    return topology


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


def unique_names(names: Sequence[str]) -> list[str]:
    """`names`, with _1, _2, ... after each repeat."""
    unique: list[str] = []
    for name in names:
        candidates = (f"{name}_{count}" if count else name for count in range(len(names)))
        unique.append(next(each for each in candidates if each not in unique))
    return unique


def repeated_name(name: str) -> ConfigError:
    """The error for two layers of one name."""
    return ConfigError(
        f"Two layers are named {name!r}. Rename one; to share weights, give both the same "
        "attr.Param(name=...)."
    )


def _layers_by_name(config: ModelConfig) -> dict[str, LayerConfig]:
    confs: dict[str, LayerConfig] = {}
    for conf in config.layers:
        if not conf.name:
            raise ConfigError(f"Layer number {len(confs)} ({conf.type}) has no name.")
        if conf.name in confs:
            raise repeated_name(conf.name)
        kind_of(conf)
        confs[conf.name] = conf
    if not confs:
        raise ConfigError("The topology has no layers.")
    return confs


def _parameters_by_name(config: ModelConfig) -> dict[str, ParameterConfig]:
    confs: dict[str, ParameterConfig] = {}
    for conf in config.parameters:
        if conf.name in confs:
            raise ConfigError(f"Parameter {conf.name!r} is declared twice. Remove one.")
        confs[conf.name] = conf
    return confs


def types_by_name(data_types: DataTypes | None) -> dict[str, InputType]:
    """`data_types` as a dict."""
    try:
        return dict(data_types or {})
    except (TypeError, ValueError):
        raise ArgumentError(
            f"data_types must map the names of data layers to types, got {describe(data_types)}."
        ) from None


def _declare_types(confs: Mapping[str, LayerConfig], data_types: DataTypes | None) -> None:
    given = types_by_name(data_types)
    data = [name for name, conf in confs.items() if conf.type == "data"]
    for name, input_type in given.items():
        if name in data:
            set_input_type(confs[name], input_type)
    # Spare entries let one dict serve a model and its parts, but one may also be a misspelling.
    untyped = [name for name in data if not confs[name].HasField("input_type")]
    if untyped and (spare := [name for name in given if name not in data]):
        raise ArgumentError(
            f"data_types has {spare[0]!r}, which is no data layer, and lacks {untyped[0]!r}."
        )


def _running_order(confs: Mapping[str, LayerConfig]) -> list[str]:
    sources = {
        name: [each.input_layer_name for each in conf.inputs] for name, conf in confs.items()
    }
    for name, conf in confs.items():
        for source in sources[name]:
            if source not in confs:
                raise layer_error(
                    conf, f"reads layer {source!r}, which does not exist. {choices(source, confs)}"
                )
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise layer_error(
            confs[cycle[0]], f"is part of a cycle: {' -> '.join(map(repr, cycle))}."
        ) from None


def _inputs(config: ModelConfig, kinds: Mapping[str, LayerKind]) -> dict[str, Data]:
    data = {name: kind for name, kind in kinds.items() if isinstance(kind, Data)}
    for name in config.input_layer_names:
        if name not in data:
            raise ConfigError(f"input_layer_names has {name!r}, which is no data layer.")
    return {name: data[name] for name in (*config.input_layer_names, *data)}
