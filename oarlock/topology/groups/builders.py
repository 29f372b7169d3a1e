"""The builder functions of recurrent groups, their memories and their generators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from oarlock.base.checks import describe, one_of, whole_number
from oarlock.base.errors import ArgumentError, ConfigError, choices
from oarlock.proto.model_config_pb2 import GeneratorConfig, MemoryConfig
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, one_layer, record, recording, spec_of, start
from oarlock.topology.builder.scales import gives_logits
from oarlock.topology.compiler.activations import ACTIVATIONS
from oarlock.topology.compiler.values import Spec, Steps
from oarlock.topology.groups.nodes import Body, GroupLayer, MemoryLayer, Outlet, Port
from oarlock.topology.groups.step import check_member, check_memory, gathered_spec, step_spec
from oarlock.topology.kinds.base import BIAS
from oarlock.topology.kinds.dense.ids import eos, max_id
from oarlock.topology.kinds.dense.layers import addto
from oarlock.topology.kinds.mixed.layers import embedding

__all__ = ["GeneratedInput", "StaticInput", "beam_search", "memory", "recurrent_group"]

_MOST = 2**31 - 1
# A generator shares it, so that an unnamed one finds the weights of an unnamed group.
_PREFIX = "recurrent_group"
_WORD = "__word__"


@dataclass(frozen=True)
class StaticInput:
    """An input of a group that every step sees whole, even if it is a sequence."""

    input: Layer

    def __post_init__(self) -> None:
        one_layer(self.input)


@dataclass(frozen=True)
class GeneratedInput:
    """The input of `beam_search` that is the embedding of the word chosen at the step before.

    Attributes:
        size: The number of words.
        embedding_name: The name of the [size, embedding_size] parameter.
    """

    size: int
    embedding_name: str
    embedding_size: int

    def __post_init__(self) -> None:
        whole_number("size", self.size, most=_MOST)
        whole_number("embedding_size", self.embedding_size, most=_MOST)
        if not (isinstance(self.embedding_name, str) and self.embedding_name):
            raise ArgumentError(
                f"embedding_name must be a parameter's name, got {describe(self.embedding_name)}."
            )


def memory(
    name: str,
    size: int,
    boot_layer: Layer | None = None,
    *,
    boot_bias: Param | bool | None = None,
    boot_bias_active_type: str | None = None,
    boot_with_const_id: int | None = None,
) -> Layer:
    """Inside a step function: what the step's layer called `name` gave at the step before.

    At the first step it is zeros, or the sample's value of `boot_layer`, or a learned `boot_bias`
    after its activation, or the id `boot_with_const_id`. For ids, `size` is the number of classes.
    """
    if not (isinstance(name, str) and name):
        raise ArgumentError(f"A memory needs the name of a layer, got {describe(name)}.")
    size = whole_number("size", size, most=_MOST)
    has_bias = boot_bias is not None and boot_bias is not False
    if (boot_layer is not None) + has_bias + (boot_with_const_id is not None) > 1:
        raise ArgumentError("Give only one of boot_layer, boot_bias and boot_with_const_id.")
    spec, boot, attrs = Spec((size,)), MemoryConfig(), {}
    if boot_layer is not None:
        spec = spec_of(one_layer(boot_layer, "boot_layer"))
        if (found := spec.classes or spec.size) != size:
            raise ConfigError(
                f"The memory of {name!r} has size {size}, but its boot_layer {found}."
            )
    if boot_with_const_id is not None:
        spec = Spec((), classes=size)
        boot.boot_with_const_id = whole_number(
            "boot_with_const_id", boot_with_const_id, 0, size - 1
        )
    if has_bias:
        if not (boot_bias is True or isinstance(boot_bias, Param)):
            raise ArgumentError(
                f"boot_bias must be True or an attr.Param, got {describe(boot_bias)}."
            )
        attrs[BIAS] = Param() if boot_bias is True else boot_bias
    if boot_bias_active_type is not None:
        if not has_bias:
            raise ArgumentError("boot_bias_active_type needs a boot_bias.")
        boot.boot_bias_active_type = one_of(
            "boot_bias_active_type", boot_bias_active_type, ACTIVATIONS
        )
    kind = Port("agent", "", spec)
    made = MemoryLayer(kind, (), "memory", attrs, _target=name, _boot=boot, _boot_layer=boot_layer)
    # Only a preference, so a second memory of the same layer is numbered instead.
    made._generated_name = f"{name}+delay1"
    return made


def recurrent_group(
    step: Callable[..., Layer | Sequence[Layer]],
    input: Layer | StaticInput | Sequence[Layer | StaticInput],
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Run the layers that `step` makes once for each step of the sequences in `input`.

    `step` is called once, with a layer for each input: one step of a sequence, one sub-sequence of
    a nested sequence, or the whole of anything else. Its result is gathered into a sequence; a list
    or tuple of results gives a list of sequences. `reverse` walks from the back, and leaves the
    outputs at their places.
    """
    links: dict[Layer, Layer] = {}
    with recording() as made:
        arguments = []
        for each in _as_list(input):
            argument = each.input if isinstance(each, StaticInput) else one_layer(each)
            if not isinstance(each, StaticInput) and spec_of(each).steps:
                argument = Layer(
                    Port("scatter_agent", "", step_spec(spec_of(each))), (), "step", {}
                )
                links[argument] = each
            arguments.append(argument)
        if not links:
            raise ConfigError(
                "recurrent_group needs a sequence among its inputs, not a static one."
            )
        result = _call(step, arguments)
    outputs = [one_layer(each, "What the step returns") for each in _as_list(result)]
    if not outputs:
        raise ArgumentError("The step returned no layers.")
    body = _body(step, made, arguments, links, outputs)

    specs = [spec_of(each) for each in links.values()]
    gathered = [gathered_spec(each._kind, specs) for each in outputs]
    if reverse and any(len(spec.steps) > 1 for spec in (*specs, *gathered)):
        raise ConfigError(
            "reverse=True needs plain sequences, but this group reads or gives a nested one."
        )
    group = _group(replace(body, reverse=bool(reverse)), gathered[0], name)
    further = [
        Outlet(
            Port("gather_agent", f"{name}_{at}" if name else "", gathered[at], outputs[at]._kind),
            (group,),
            "group_output",
            {},
            _group=group,
            _number=at,
        )
        for at in range(1, len(outputs))
    ]
    return [group, *further] if isinstance(result, list | tuple) else group


def beam_search(
    step: Callable[..., Layer],
    input: Sequence[StaticInput | GeneratedInput],
    bos_id: int,
    eos_id: int,
    beam_size: int,
    max_length: int = 500,
    num_results_per_sample: int | None = None,
    name: str | None = None,
) -> Layer:
    """Generate sequences, from `bos_id` until `eos_id` or `max_length` words. Beam 1 is greedy.

    `step` is as in `recurrent_group`, and returns the next word's probabilities or raw scores.
    With the same `name`, both use the same weights. `infer` gives each sample's hypotheses: the
    likeliest of the paths that finished, by default `beam_size` of them. Other layers see the ids
    of the best one.

    Example:
        inputs = [layer.StaticInput(encoded), layer.GeneratedInput(1000, "words", 64)]
        sentences = layer.beam_search(step, inputs, bos_id=0, eos_id=1, beam_size=4, name="decoder")
    """
    given = _as_list(input)
    generated = [each for each in given if isinstance(each, GeneratedInput)]
    if len(generated) != 1 or not all(isinstance(e, StaticInput | GeneratedInput) for e in given):
        raise ArgumentError(
            "The input of beam_search must be one GeneratedInput and any number of StaticInputs, "
            f"got {describe(input)}."
        )
    (words,) = generated
    beam_size = whole_number("beam_size", beam_size, most=_MOST)
    results = beam_size if num_results_per_sample is None else num_results_per_sample
    settings = GeneratorConfig(
        beam_size=beam_size,
        max_num_frames=whole_number("max_length", max_length, most=_MOST),
        num_results_per_sample=whole_number("num_results_per_sample", results, most=beam_size),
        keeps_best_finished=True,
    )
    bos_id = whole_number("bos_id", bos_id, 0, words.size - 1)
    # These layers have names, so that they shift none of the numbers of the step's own.
    with recording() as made:
        table = Param(name=words.embedding_name)
        last = memory(_WORD, words.size, boot_with_const_id=bos_id)
        embedded = embedding(last, words.embedding_size, "__word_embedding__", param_attr=table)
        arguments = [embedded if each is words else each.input for each in given]
        chances = _chances(one_layer(_call(step, arguments), "What the step returns"), words.size)
        word = max_id(chances, _WORD)
        end = eos(word, eos_id, "__end__")
    body = _body(step, made, arguments, {}, [word], also=[end])
    if not (body.statics or any(each._boot_layer for each in body.memories)):
        raise ConfigError(
            "beam_search needs a StaticInput or a memory with a boot_layer, to tell it the samples."
        )
    spec = replace(spec_of(word), steps=(Steps(),))
    return _group(replace(body, generator=(settings, end)), spec, name)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _call(step: Callable[..., Any], arguments: Sequence[Layer]) -> Any:
    if not callable(step):
        raise ArgumentError(f"step must be a function that makes layers, got {describe(step)}.")
    return step(*arguments)


def _chances(output: Layer, words: int) -> Layer:
    spec = spec_of(output)
    if spec.size != words or spec.steps or spec.classes:
        raise ConfigError(
            f"The step of beam_search must return one row with a value for each of {words} words, "
            f"but returned {output}."
        )
    # The rule of classification_cost, so that a step means the same in training and here.
    if gives_logits(output, "softmax"):
        return addto(output, "softmax", "__chances__")
    return output


def _body(
    step: Callable[..., object],
    made: Sequence[Layer],
    arguments: Sequence[Layer],
    links: Mapping[Layer, Layer],
    outputs: Sequence[Layer],
    also: Sequence[Layer] = (),
) -> Body:
    """Sort out what a step `made`. Whatever else it reads becomes a static input."""
    inside = set(made) - _made_for_the_outside(made)
    record(each for each in made if each not in inside)
    named = {each._kind.conf.name: each for each in made if each in inside}
    reached: set[Layer] = set()
    memories: dict[MemoryLayer, Layer] = {}
    pending = [*outputs, *also, *arguments]
    while pending:
        layer = pending.pop()
        if layer not in reached and layer in inside:
            pending.extend(layer._inputs)
            if isinstance(layer, MemoryLayer):
                memories[layer] = _remembered(layer._target, named)
                pending.append(memories[layer])
        reached.add(layer)
    layers = [each for each in made if each in reached and each in inside]
    statics = sorted(reached - inside, key=lambda each: each._order)
    for each in layers:
        check_member(each._kind)
    constants = [spec_of(each) for each in (*statics, *memories)]
    for each, source in memories.items():
        check_memory(spec_of(each), source._kind, constants)
    return Body(step, layers, links, statics, memories, outputs)


def _made_for_the_outside(made: Sequence[Layer]) -> set[Layer]:
    """Data layers and boot layers have one value for all steps, wherever they were made."""
    own = set(made)
    found = {each for each in made if each._kind.conf.type == "data"}
    pending = _boot_layers(each for each in made if isinstance(each, MemoryLayer))
    while pending:
        if (layer := pending.pop()) in own and layer not in found:
            if isinstance(layer._kind, Port) and not isinstance(layer, GroupLayer | Outlet):
                raise ConfigError(
                    "A memory's boot_layer depends on a step of its own group. Make it from layers "
                    "outside the group, with layer.first_seq for instance."
                )
            found.add(layer)
            pending.extend(layer._inputs)
    return found


def _boot_layers(memories: Iterable[MemoryLayer]) -> list[Layer]:
    return [each._boot_layer for each in memories if each._boot_layer]


def _remembered(name: str, named: Mapping[str, Layer]) -> Layer:
    if name not in named:
        raise ConfigError(
            f"The step has a memory of {name!r}, but makes no layer of that name. Pass "
            f"name={name!r} to the layer to remember. {choices(name, list(filter(None, named)))}"
        )
    return named[name]


def _group(body: Body, spec: Spec, name: str | None) -> GroupLayer:
    conf = start("gather_agent", name, [])
    inputs = (*body.links.values(), *body.statics, *_boot_layers(body.memories))
    kind = Port(conf.type, conf.name, spec, body.outputs[0]._kind)
    return GroupLayer(kind, inputs, _PREFIX, {}, _body=body)
