"""From built layers to a ModelConfig."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.proto import LayerConfig, ModelConfig, ParameterConfig
from oarlock.proto.dtypes import is_inexact
from oarlock.proto.model_config_pb2 import MemoryConfig, SubModelConfig
from oarlock.proto.parameter_config_pb2 import PARAMETER_INIT_UNIFORM
from oarlock.proto.starts import FROM_CODE
from oarlock.topology.attr import Param
from oarlock.topology.builder.decoders import tie_decoders
from oarlock.topology.builder.node import Evaluator, Layer
from oarlock.topology.builder.scales import default_threshold, uses_threshold
from oarlock.topology.compiler.graph import Graph, repeated_name, unique_names
from oarlock.topology.compiler.vertex import bind_slot, bound_slots
from oarlock.topology.functions.kinds import Custom
from oarlock.topology.functions.topology import Topology
from oarlock.topology.groups.nodes import GroupLayer, MemoryLayer, Outlet, Port
from oarlock.topology.kinds.base import BIAS, Weight

Output = Layer | Evaluator
_Use = tuple[Layer, Weight, Param]
_Uses = dict[str, list[_Use]]

_TRAINING_FIELDS = {
    "learning_rate": "learning_rate",
    "l1_rate": "decay_rate_l1",
    "l2_rate": "decay_rate",
    "gradient_clipping_threshold": "gradient_clipping_threshold",
    "sparse_update": "sparse_update",
}


# Any stands for Topology, so that typed code which uses no layer.custom needs no check.
def parse_network(*outputs: Output | Sequence[Output]) -> ModelConfig | Any:
    """The ModelConfig of `outputs` (costs, other layers, evaluators) and all that they need.

    Unnamed layers are numbered in the order in which they were made. They keep that name in later
    calls, so a part of a model finds its weights in the whole model's pool.

    With a `layer.custom` among them, the result is a Topology, which also holds the functions.

    Args:
        *outputs: The last layers and the evaluators, or lists of them. To train, give the cost.

    Example:
        >>> from oarlock import topology
        >>> from oarlock.topology import data_type, layer
        >>> pixel = layer.data("pixel", data_type.dense_vector(64))
        >>> label = layer.data("label", data_type.integer_value(10))
        >>> scores = layer.fc(pixel, 10, act="softmax", name="scores")
        >>> model = topology.parse_network(layer.classification_cost(scores, label, name="cost"))
        >>> [each.name for each in model.layers]
        ['pixel', 'label', 'scores', 'cost']
    """
    roots = [each for group in outputs for each in _as_list(group)]
    for root in roots:
        if not isinstance(root, Layer | Evaluator):
            raise ArgumentError(f"parse_network takes layers and evaluators, got {describe(root)}.")
    output_layers = list(dict.fromkeys(root for root in roots if isinstance(root, Layer)))
    if not output_layers:
        raise ArgumentError("parse_network needs at least one layer, usually the cost.")

    nodes = _ancestors(roots)
    layers = [node for node in nodes if isinstance(node, Layer)]
    names = _name_layers(layers)
    model = ModelConfig(type="nn")
    uses: _Uses = defaultdict(list)
    for layer in layers:
        if isinstance(layer._kind, Port) and not isinstance(layer, GroupLayer | Outlet):
            raise _escaped(layer)
    root = _add_layers(model, layers, names, uses)
    model.parameters.extend(_parameter_config(name, each) for name, each in uses.items())
    tie_decoders(model, layers)
    model.input_layer_names.extend(names[each] for each in layers if each._kind.conf.type == "data")
    model.output_layer_names.extend(names[layer] for layer in output_layers)
    _add_evaluators(model, [node for node in nodes if isinstance(node, Evaluator)], names)
    if model.sub_models:
        _add_root(model, root)
    topology = _with_code(model, layers)
    Graph(topology)
    return topology


def _with_code(model: ModelConfig, layers: Iterable[Layer]) -> ModelConfig | Topology:
    kinds = dict(_custom_kinds(layers))
    initial: dict[str, Any] = {}
    for conf in model.layers:
        for slot, name in bound_slots(conf).items() if conf.name in kinds else ():
            initial.setdefault(name, kinds[conf.name].initial[slot])
    for config in model.parameters:
        if config.name in initial:
            config.initial_strategy = FROM_CODE
            if (dtype := initial[config.name].dtype) != np.float32:
                config.dtype = dtype.name
            if not is_inexact(dtype):
                config.is_static = True
    code = {name: kind.code for name, kind in kinds.items()}
    return Topology(model, code, initial) if code else model


def _custom_kinds(layers: Iterable[Layer]) -> Iterator[tuple[str, Custom]]:
    for layer in layers:
        if isinstance(layer, GroupLayer):
            yield from _custom_kinds(layer._body.layers)
        elif isinstance(layer._kind, Custom):
            yield str(layer.name), layer._kind


def _as_list(group: Any) -> list[Any]:
    return list(group) if isinstance(group, list | tuple) else [group]


def _ancestors(roots: Iterable[Output]) -> list[Output]:
    """In order of creation, which puts every layer after its inputs."""
    found = set(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        attached = node._evaluators if isinstance(node, Layer) else ()
        fresh: set[Output] = {*node._inputs, *attached}
        fresh -= found
        found |= fresh
        pending.extend(fresh)
    return sorted(found, key=lambda node: node._order)


def _name_layers(layers: Sequence[Layer], scope: str = "") -> dict[Layer, str]:
    """Each group counts on its own, so that its step has the same names in any model."""
    owners: dict[str, Layer] = {}
    for layer in layers:
        layer._scope = scope
        if (given := layer._kind.conf.name) and owners.setdefault(given, layer) is not layer:
            raise repeated_name(given)
    for layer in layers:
        if layer._generated_name:
            owners.setdefault(layer._generated_name, layer)
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    for layer in layers:
        while owners.get(layer._kind.conf.name or layer._generated_name or "") is not layer:
            layer._generated_name = f"__{layer._prefix}_{next(counters[layer._prefix])}__"
            owners.setdefault(layer._generated_name, layer)
    return {layer: name + scope for name, layer in owners.items()}


def _add_layers(
    model: ModelConfig, layers: Sequence[Layer], names: Mapping[Layer, str], uses: _Uses
) -> list[str]:
    """Write the layers of one scope, and return the names of the messages that belong to it."""
    written = []
    for layer in layers:
        if isinstance(layer, GroupLayer):
            written.append(_add_group(model, layer, names, uses))
        if isinstance(layer._kind, Port):
            generates = isinstance(layer, GroupLayer) and layer._body.generator
            type = "data" if generates else layer._kind.conf.type
            conf = model.layers.add(name=names[layer], type=type, size=layer._kind.conf.size)
            if isinstance(layer, MemoryLayer) and layer._boot.boot_bias_active_type:
                conf.unclipped_activation = True
        else:
            model.layers.append(_layer_config(layer, names, uses))
        written.append(names[layer])
    return written


def _add_group(
    model: ModelConfig, group: GroupLayer, outer: Mapping[Layer, str], uses: _Uses
) -> str:
    """A group's own name belongs to its first output, so Paddle's layer for it takes another."""
    body, scope = group._body, f"@{outer[group]}"
    for layer in body.layers:
        if layer in outer:
            raise _escaped(layer)
    sub = model.sub_models.add(
        name=outer[group] + "+group", is_recurrent_layer_group=True, reversed=body.reverse
    )
    model.layers.add(name=sub.name, type="recurrent_layer_group")
    names = _name_layers(body.layers, scope)
    for static in body.statics:
        names[static] = agent = f"{outer[static]}+static{scope}"
        model.layers.add(name=agent, type="agent", size=static.size)
        sub.layer_names.append(agent)
        sub.memories.add(layer_name=agent, link_name=agent, boot_layer_name=outer[static])
    sub.layer_names.extend(_add_layers(model, body.layers, names, uses))
    for agent_layer, source in body.links.items():
        sub.in_links.add(layer_name=outer[source], link_name=names[agent_layer])
    for memory, source in body.memories.items():
        conf = sub.memories.add(layer_name=names[source], link_name=names[memory])
        _write_boot(conf, memory, outer, uses)
    for outlet, at in {group: 0, **_outlets(group, outer)}.items():
        sub.out_links.add(layer_name=names[body.outputs[at]], link_name=outer[outlet])
    if body.generator:
        settings, end = body.generator
        sub.generator.CopyFrom(settings)
        sub.generator.eos_layer_name = names[end]
    return sub.name


def _escaped(layer: Layer) -> ConfigError:
    return ConfigError(
        f"{layer} belongs inside a step function, but is used outside it. Return what you need "
        "from the step, and use what recurrent_group gives for it."
    )


def _outlets(group: GroupLayer, layers: Iterable[Layer]) -> dict[Layer, int]:
    outlets = [each for each in layers if isinstance(each, Outlet)]
    return {each: each._number for each in outlets if each._group is group}


def _write_boot(
    conf: MemoryConfig, memory: MemoryLayer, outer: Mapping[Layer, str], uses: _Uses
) -> None:
    conf.MergeFrom(memory._boot)
    if memory._boot_layer:
        conf.boot_layer_name = outer[memory._boot_layer]
    if attr := memory._attrs.get(BIAS):
        conf.boot_bias_parameter_name = name = attr.name or f"_{conf.link_name}.{BIAS}"
        uses[name].append((memory, Weight((1, memory.size)), attr))


def _add_root(model: ModelConfig, layers: Sequence[str]) -> None:
    """Paddle lists what is in no group in a first sub-model."""
    model.type = "recurrent_nn"
    root = SubModelConfig(
        name="root",
        layer_names=layers,
        input_layer_names=model.input_layer_names,
        output_layer_names=model.output_layer_names,
        evaluator_names=[each.name for each in model.evaluators],
    )
    model.sub_models.insert(0, root)


def _layer_config(layer: Layer, names: Mapping[Layer, str], uses: _Uses) -> LayerConfig:
    conf = LayerConfig()
    conf.CopyFrom(layer._kind.conf)
    conf.name = names[layer]
    conf.ClearField("bias_parameter_name")
    for entry, source in zip(conf.inputs, layer._inputs, strict=True):
        entry.input_layer_name = names[source]
    for slot, weight in layer._kind.weights.items():
        attr = layer._attrs.get(slot, Param())
        parameter = attr.name or f"_{conf.name}.{slot}"
        bind_slot(conf, slot, parameter)
        uses[parameter].append((layer, weight, attr))
    return conf


def _parameter_config(name: str, uses: Sequence[_Use]) -> ParameterConfig:
    first, weight, _ = uses[0]
    for layer, other, _ in uses[1:]:
        if other.shape != weight.shape:
            raise ConfigError(
                f"Layers {first.name!r} and {layer.name!r} share parameter {name!r}, but need "
                f"shapes {weight.shape} and {other.shape}. Give one of them another name."
            )
    attr = _merge(name, [attr for _, _, attr in uses])
    conf = ParameterConfig(name=name, size=int(np.prod(weight.shape)), dims=weight.shape)
    conf.initial_mean = weight.mean if attr.initial_mean is None else attr.initial_mean
    conf.initial_std = weight.std if attr.initial_std is None else attr.initial_std
    if attr.initial_min is not None and attr.initial_max is not None:
        conf.initial_strategy = PARAMETER_INIT_UNIFORM
        conf.initial_mean = (attr.initial_max + attr.initial_min) / 2
        conf.initial_std = (attr.initial_max - attr.initial_min) / 2
    if attr.initializer is not None:
        _store_initial_values(conf, attr.initializer)
    if attr.is_static or weight.is_state:
        conf.is_static = True
    for ours, paddles in _TRAINING_FIELDS.items():
        if getattr(attr, ours) is not None:
            setattr(conf, paddles, getattr(attr, ours))
    return conf


def _merge(name: str, attrs: Sequence[Param]) -> Param:
    """Any user of a shared parameter may give an attribute, but no two may disagree."""
    merged: dict[str, Any] = {}
    for attr, field in itertools.product(attrs, fields(Param)):
        value = getattr(attr, field.name)
        if value is None:
            continue
        earlier = merged.setdefault(field.name, value)
        if earlier is not value and not np.array_equal(earlier, value):
            raise ConfigError(
                f"Shared parameter {name!r} is given {field.name} twice: {describe(earlier)} and "
                f"{describe(value)}. Give it once."
            )
    try:
        return Param(**merged)
    except ArgumentError as error:
        raise ConfigError(
            f"The attributes of shared parameter {name!r} disagree. {error}"
        ) from None


def _store_initial_values(conf: ParameterConfig, initializer: Any) -> None:
    given = initializer(conf.name) if callable(initializer) else initializer
    shape = tuple(conf.dims)
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "biuf" or not (abs(values) <= np.finfo(np.float32).max).all():
        raise ConfigError(
            f"The initializer of parameter {conf.name!r} must give an array of numbers that are "
            f"finite in float32, got {describe(given)}."
        )
    if values.ndim == 0:
        conf.initial_mean, conf.initial_std = float(values), 0
    elif shape in (values.shape, (1, *values.shape)):
        conf.initial_values = values.astype("<f4").tobytes()
    else:
        raise ConfigError(
            f"Parameter {conf.name!r} has shape {shape}, but its initializer has shape "
            f"{values.shape}. Reshape or transpose it."
        )


def _add_evaluators(
    model: ModelConfig, evaluators: Sequence[Evaluator], names: dict[Layer, str]
) -> None:
    given = [each._conf.name for each in evaluators if each._conf.name]
    if repeated := [name for name in given if given.count(name) > 1]:
        raise ConfigError(f"Two evaluators are named {repeated[0]!r}. Rename one.")
    unnamed = [each._conf.type for each in evaluators if not each._conf.name]
    generated = iter(unique_names([*given, *unnamed])[len(given) :])
    for each in evaluators:
        conf = model.evaluators.add()
        conf.CopyFrom(each._conf)
        conf.name = each._conf.name or next(generated)
        conf.input_layers.extend(names[source] for source in each._inputs)
        if uses_threshold(each) and not conf.HasField("classification_threshold"):
            conf.classification_threshold = default_threshold(each, names)
