"""Recurrent groups, their memories, and generators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Bias,
    Name,
    ParamAttr,
    act_name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_layer,
    add_parameter,
    bias_attribute,
    current,
    fill,
    named,
    readable,
    several,
    whole,
    write_layer,
)
from oarlock.compat.paddle.trainer_config_helpers.mixed import embedding_layer
from oarlock.compat.paddle.trainer_config_helpers.small import eos_layer, maxid_layer
from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import MemoryConfig

__all__ = [
    "GeneratedInput",
    "StaticInput",
    "SubsequenceInput",
    "beam_search",
    "memory",
    "recurrent_group",
]

_PREDICTION = "__beam_search_predict__"


@dataclass(frozen=True)
class StaticInput:
    """A layer that every step sees whole."""

    input: LayerOutput
    is_seq: bool = False
    size: int | None = None


@dataclass(frozen=True)
class GeneratedInput:
    """The embedding of the token that a generator made last, out of `size` tokens."""

    size: int
    embedding_name: str
    embedding_size: int


def SubsequenceInput(input: LayerOutput) -> LayerOutput:
    """The layer itself: a group steps over the sub-sequences of any nested input."""
    return input


class Memory(LayerOutput):
    """The value of a layer at the previous step."""

    link: MemoryConfig

    def set_input(self, input: LayerOutput) -> None:
        """Name the layer to remember."""
        self.link.layer_name = readable(input).conf.name


def memory(
    name: Name,
    size: int,
    memory_name: Name = None,
    is_seq: bool = False,
    boot_layer: LayerOutput | None = None,
    boot_bias: Bias = None,
    boot_bias_active_type: Act = None,
    boot_with_const_id: int | None = None,
) -> Memory:
    """The previous value of the layer `name`. With no name, call the result's `set_input`."""
    builder, own_name = current(), named("memory", memory_name)
    if len(builder.scopes) == 1:
        raise ConfigError("A memory belongs inside the step of a recurrent_group.")
    bias = bias_attribute(boot_bias, usual=False)
    if sum(each is not None for each in (boot_layer, bias, boot_with_const_id)) > 1:
        raise ArgumentError("Give a memory one of boot_layer, boot_bias and boot_with_const_id.")
    layer = Memory(own_name if name is None else f"{name}+delay1", whole("size", size))
    write_layer(layer, LayerConfig(type="agent", size=layer.size, active_type=""), [], None)
    layer.link = link = layer.scope.memories.add(link_name=layer.conf.name)
    fill(link, layer_name=name and builder.scoped(name), boot_with_const_id=boot_with_const_id)
    if boot_layer is not None:
        if getattr(boot_layer, "scope", None) is not builder.scopes[-2]:
            raise ConfigError(f"boot_layer must be a layer just outside the group: {boot_layer}.")
        link.boot_layer_name, layer.parents = boot_layer.conf.name, [boot_layer]
    if bias is not None:
        link.boot_bias_parameter_name = add_parameter(
            f"_{link.link_name}.wbias", [1, layer.size], bias
        )
        link.boot_bias_active_type = act_name(boot_bias_active_type)
    return layer


def recurrent_group(
    step: Callable[..., Any],
    input: Any,
    reverse: bool = False,
    name: Name = None,
    targetInlink: object = None,
) -> Any:
    """Run `step` on each step of the inputs. It returns a layer or a list, as `step` does."""
    builder, given = current(), list(input) if isinstance(input, list | tuple) else [input]
    outer = [readable(each.input if isinstance(each, StaticInput) else each) for each in given]
    group = add_layer("recurrent_layer_group", named("recurrent_group", name), [], None)
    builder.model.type = "recurrent_nn"
    sub = builder.model.sub_models.add(name=group.conf.name, is_recurrent_layer_group=True)
    sub.reversed = bool(reverse)
    builder.scopes.append(sub)
    try:
        agents = {each: _scattered(each) for each in dict.fromkeys(outer) if each in given}
        arguments = [agents[each] if each in agents else _static(each.input) for each in given]
        results = several(step(*arguments))
    finally:
        builder.scopes.pop()
    for link in sub.memories:
        found, size = builder.layers.get(link.layer_name), builder.layers[link.link_name].size
        if found is None or found.size != size:
            raise ConfigError(
                f"The memory {link.link_name!r} needs a layer of size {size} to remember. Give one "
                "in the step the memory's name, or call the memory's set_input."
            )
    outputs = []
    for inner in results:
        # Nobody feeds a generator's output, although Paddle gives it the type "data".
        type = "data" if sub.HasField("generator") else "gather_agent"
        outputs.append(add_layer(type, inner.name, [], inner.size))
        outputs[-1].parents = [inner, *outer]
        sub.out_links.add(layer_name=inner.conf.name, link_name=outputs[-1].conf.name)
    return outputs[0] if len(outputs) == 1 else outputs


def _scattered(outer: LayerOutput) -> LayerOutput:
    agent = add_layer("scatter_agent", outer.name, [], outer.size)
    agent.scope.in_links.add(layer_name=outer.conf.name, link_name=agent.conf.name)
    agent.parents = [outer]
    return agent


def _static(outer: LayerOutput) -> LayerOutput:
    agent = memory(None, outer.size, boot_layer=outer)
    agent.set_input(agent)
    return agent


def beam_search(
    step: Callable[..., Any],
    input: Any,
    bos_id: int,
    eos_id: int,
    beam_size: int,
    max_length: int = 500,
    name: Name = None,
    num_results_per_sample: int | None = None,
) -> Any:
    """Generate with `step`, whose inputs are one GeneratedInput and any StaticInputs."""
    name, width = named("beam_search", name), whole("beam_size", beam_size)
    given = list(input) if isinstance(input, list | tuple) else [input]
    others = [(at, each) for at, each in enumerate(given) if not isinstance(each, StaticInput)]
    if len(others) != 1 or not isinstance(others[0][1], GeneratedInput):
        raise ArgumentError("beam_search needs one GeneratedInput, and besides only StaticInputs.")
    ((at, generated),) = others

    def search_step(*statics: LayerOutput) -> list[LayerOutput]:
        last = memory(_PREDICTION, generated.size, boot_with_const_id=whole("bos_id", bos_id, 0))
        table = ParamAttr(generated.embedding_name)
        word = embedding_layer(last, generated.embedding_size, param_attr=table)
        scores, *more = several(step(*statics[:at], word, *statics[at:]))
        best = maxid_layer(scores, _PREDICTION)
        best.conf.beam_size = width
        fill(
            best.scope.generator,
            max_num_frames=whole("max_length", max_length),
            eos_layer_name=eos_layer(best, eos_id, f"__{name}_eos_layer__").conf.name,
            num_results_per_sample=whole("num_results_per_sample", num_results_per_sample or width),
            beam_size=width,
        )
        return [best, *more]

    return recurrent_group(search_step, given[:at] + given[at + 1 :], name=name)
