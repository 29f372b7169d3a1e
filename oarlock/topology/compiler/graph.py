"""A ModelConfig, checked and put in running order."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError, choices
from oarlock.proto import LayerConfig, ModelConfig, ParameterConfig
from oarlock.topology.compiler.values import Spec
from oarlock.topology.compiler.vertex import Vertex as Vertex
from oarlock.topology.compiler.vertex import upstream
from oarlock.topology.compiler.wiring import Wiring
from oarlock.topology.data_type import InputType
from oarlock.topology.functions.kinds import Code, Custom
from oarlock.topology.functions.topology import Topology, code_of
from oarlock.topology.groups.group import Group
from oarlock.topology.kinds.base import CostKind, LayerKind, kind_of
from oarlock.topology.kinds.consumer import LengthRule
from oarlock.topology.kinds.data import Data, set_input_type
from oarlock.topology.kinds.mixed.layers import Mixed
from oarlock.topology.kinds.sequence.pooling import SequenceAverage
from oarlock.topology.metrics import MetricKind, metric_kind_of

DataTypes = Mapping[str, InputType] | Sequence[tuple[str, InputType]]
TopologyLike = ModelConfig | Topology


class Graph:
    """Everything that can be known of a model without running it.

    Attributes:
        code: The user's functions, by layer.
        vertices: The layers by name, each after its inputs. A recurrent group is one layer, which
            uses the parameters of all those inside it.
        inputs: The data layers by name, in the order of a tuple sample's fields.
        has_own_types: Whether the config gives the types of data layers, as none of Paddle does.
        costs: The cost layers by name.
        metrics: The evaluators by the name that they are reported under.
        parameters: The parameters that some layer uses.
        state: The names of those that a layer sets itself.
        trainable: The names of those that are neither state nor static.
        frozen: The names of those that a trainer has frozen. See `freezing.with_frozen`.
    """

    frozen: frozenset[str] = frozenset()

    def __init__(self, config: TopologyLike, data_types: DataTypes | None = None) -> None:
        self.config = ModelConfig()
        self.config.CopyFrom(model_config(config))
        confs = _layers_by_name(self.config)
        declared = _parameters_by_name(self.config)
        self._wiring = wiring = Wiring(confs, self.config.sub_models, declared)
        self.has_own_types = any(conf.HasField("input_type") for conf in confs.values())
        _declare_types({name: confs[name] for name in wiring.own_layers}, data_types)

        self.vertices: dict[str, Vertex] = wiring.vertices()
        self.code = code_of(config)
        _bind_code(self.vertices, self.code)
        kinds = {name: self.vertices[name].kind for name in confs if name in self.vertices}
        self.costs = {name: kind for name, kind in kinds.items() if isinstance(kind, CostKind)}
        self.inputs = _inputs(self.config, kinds)
        _check_complex_inputs(self.inputs, self.vertices)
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
        names = list(outputs)
        for name in names:
            if name not in self.vertices:
                raise UnknownNameError(f"The topology has no layer {name!r}. {self._hint(name)}")
        return list(upstream(self.vertices, names))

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

    def bags(self) -> set[str]:
        """The tables of which nothing is read but the sum of the rows that a sequence picks."""
        uses = Counter(name for each in self.vertices.values() for name in each.slots.values())
        read_whole = {name for each in self.metrics.values() for name in each.conf.input_layers}
        for vertex in self.vertices.values():
            kind = vertex.kind
            if not (isinstance(kind, SequenceAverage) and kind.conf.seq_pool_stride <= 0):
                read_whole.update(source for source, _ in vertex.sources)
        return {
            vertex.slots["w0"]
            for name, vertex in self.vertices.items()
            if isinstance(vertex.kind, Mixed) and vertex.kind.is_embedding
            if len(vertex.kind.output.steps) == 1 and name not in read_whole
            if uses[vertex.slots["w0"]] == 1
        } & self.tables().keys()

    def _metrics(self) -> dict[str, MetricKind]:
        metrics = {}
        confs = self.config.evaluators
        for name, conf in zip(unique_names([each.name for each in confs]), confs, strict=True):
            specs = [self._require(each, f"Evaluator {name!r}") for each in conf.input_layers]
            metrics[name] = metric_kind_of(conf)(conf, specs)
        return metrics

    def _require(self, name: str, where: str) -> Spec:
        if name not in self.vertices:
            state = "cannot be read" if name in self._wiring.owners else "does not exist"
            raise ConfigError(f"{where} names layer {name!r}, which {state}. {self._hint(name)}")
        return self.vertices[name].kind.output

    def _hint(self, name: str) -> str:
        if group := self._wiring.owners.get(name):
            return f"That name is inside recurrent group {group!r}: make it an output of the step."
        return choices(name, self.vertices)


def model_config(topology: object) -> ModelConfig:
    """The ModelConfig that `topology` is or has. Anything else is refused."""
    if isinstance(topology, Topology):
        return topology.config
    if not isinstance(topology, ModelConfig):
        raise ArgumentError(
            f"topology must be a ModelConfig or a Topology, got {describe(topology)}. Make one "
            "with parse_network(cost), topology.from_function or topology.load(path)."
        )
    return topology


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


def _inputs(config: ModelConfig, kinds: Mapping[str, LayerKind]) -> dict[str, Data]:
    data = {name: kind for name, kind in kinds.items() if isinstance(kind, Data)}
    for name in config.input_layer_names:
        # Some configs list a generator's output, whose type is "data" although nobody feeds it.
        if name not in kinds or kinds[name].conf.type != "data":
            raise ConfigError(f"input_layer_names has {name!r}, which is no data layer.")
    return {name: data[name] for name in (*config.input_layer_names, *data) if name in data}


def _check_complex_inputs(inputs: Mapping[str, Data], vertices: Mapping[str, Vertex]) -> None:
    fields = {(name, "") for name, data in inputs.items() if "complex" in (data.dtype or "")}
    for vertex in vertices.values():
        if read := fields.intersection(vertex.sources):
            raise vertex.kind.error(
                f"needs real numbers, but field {min(read)[0]!r} is complex. Put a layer.custom "
                "between them."
            )


def _bind_code(vertices: Mapping[str, Vertex], code: Mapping[str, Code]) -> None:
    for name, vertex in vertices.items():
        if isinstance(vertex.kind, Group):
            _bind_code(vertex.kind.step.vertices, code)
        elif isinstance(vertex.kind, Custom):
            if name not in code:
                raise vertex.kind.error(
                    "runs a Python function, and a ModelConfig or a file holds no code. Build the "
                    "topology again in Python; saved weights fit it as they are."
                )
            vertex.kind.code = code[name]
