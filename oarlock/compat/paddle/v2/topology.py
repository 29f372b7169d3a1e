"""The part of the process's model that some layers need."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers.builder import LayerOutput, current, several
from oarlock.compat.paddle.v2.pickles import write_inference_model
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.data_type import InputType

Layers = LayerOutput | Sequence[LayerOutput]


class Topology:
    """All that `layers` and `extra_layers` read, with the evaluators that need no more.

    `layers` are the outputs. The inputs are the data layers, in the order in which they were made.
    """

    def __init__(self, layers: Layers, extra_layers: Layers | None = None) -> None:
        builder, outputs = current(), several(layers)
        self.layers = outputs + (several(extra_layers) if extra_layers else [])
        names = _needed(builder.model, [each.full_name for each in self.layers])
        self._model = _part(builder.model, names, [each.full_name for each in outputs])
        self._made = builder.outputs

    def proto(self) -> ModelConfig:
        """The model's message."""
        return self._model

    def get_layer(self, name: str) -> LayerOutput | None:
        """The layer of this name, if there is one."""
        return self._made.get(name)

    def get_layer_proto(self, name: str) -> LayerConfig | None:
        """The message of the layer of this name, if the model has one."""
        return next((conf for conf in self._model.layers if conf.name == name), None)

    def data_layers(self) -> dict[str, LayerOutput]:
        """The inputs, by name."""
        return {name: self._made[name] for name in self._model.input_layer_names}

    def data_type(self) -> list[tuple[str, InputType]]:
        """Each input's name and type."""
        if not self._model.input_layer_names:
            raise ConfigError("These layers read no data layer, which must give the batch's size.")
        types = []
        for name, layer in self.data_layers().items():
            if layer.data_type is None:
                raise ConfigError(f"Data layer {name!r} has no type. Make it with layer.data.")
            types.append((name, layer.data_type))
        return types

    def use_sparse_updater(self) -> bool:
        """Whether a parameter has `sparse_update`."""
        return any(each.sparse_update for each in self._model.parameters)

    def serialize_for_inference(self, stream: IO[bytes]) -> None:
        """Write the model and its inputs' types, for `Inference(parameters, fileobj=stream)`."""
        write_inference_model(binary(stream, "write"), self._model, self.data_type())


def binary(file: Any, method: str) -> IO[bytes]:
    """The bytes under an open file. Scripts of Python 2 open theirs with "r" and "w"."""
    if not hasattr(file, method):
        raise ArgumentError(f"This needs an open file, got {describe(file)}.")
    found: IO[bytes] = getattr(file, "buffer", file)
    return found


def _needed(model: ModelConfig, outputs: Iterable[str]) -> set[str]:
    reads = defaultdict(list)
    for conf in model.layers:
        reads[conf.name] = [each.input_layer_name for each in conf.inputs]
    for group in model.sub_models[1:]:
        for link in group.in_links:
            reads[group.name] += [link.layer_name, link.link_name]
        for link in group.out_links:
            reads[link.link_name] += [link.layer_name, group.name]
        for memory in group.memories:
            reads[memory.link_name].append(memory.layer_name)
            reads[memory.layer_name].append(memory.boot_layer_name)
        reads[group.name].append(group.generator.eos_layer_name)
    needed, pending = {""}, list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += reads[name]
    prints = (conf.name for conf in model.layers if conf.type == "print")
    return needed | {name for name in prints if needed.issuperset(reads[name])}


def _part(whole: ModelConfig, names: set[str], outputs: Sequence[str]) -> ModelConfig:
    model = copy.deepcopy(whole)
    _keep(model.layers, lambda conf: conf.name in names)
    _keep(model.evaluators, lambda conf: names.issuperset(conf.input_layers))
    _keep(model.sub_models, lambda group: group.name in names or not group.is_recurrent_layer_group)
    model.type = "recurrent_nn" if len(model.sub_models) > 1 else "nn"
    evaluators = {each.name for each in model.evaluators}
    used = {name for conf in model.layers for name in bound_slots(conf).values()}
    for group in model.sub_models:
        _keep(group.layer_names, names.__contains__)
        _keep(group.evaluator_names, evaluators.__contains__)
        for links in (group.memories, group.out_links):
            _keep(links, lambda link: link.link_name in names)
        used.update(memory.boot_bias_parameter_name for memory in group.memories)
    _keep(model.parameters, lambda conf: conf.name in used)
    generated = {link.link_name for group in model.sub_models for link in group.out_links}
    inputs = [it.name for it in model.layers if it.type == "data" and it.name not in generated]
    for listed in (model, model.sub_models[0]):
        listed.input_layer_names[:], listed.output_layer_names[:] = inputs, outputs
    return model


def _keep(items: Any, is_kept: Callable[[Any], bool]) -> None:
    for at in reversed(range(len(items))):
        if not is_kept(items[at]):
            del items[at]
