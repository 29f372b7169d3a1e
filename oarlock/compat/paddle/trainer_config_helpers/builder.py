"""The TrainerConfig that a running config fills.

Our own builders need the data's types, which a Paddle config does not have, and write fields of
ours. So these write Paddle's messages directly, and the one compiler checks them against the data.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Attr,
    Bias,
    ExtraLayerAttribute,
    Extras,
    HookAttribute,
    Name,
    ParameterAttribute,
)
from oarlock.proto import LayerConfig, ParameterConfig, TrainerConfig
from oarlock.proto.model_config_pb2 import SubModelConfig
from oarlock.topology.compiler.graph import repeated_name
from oarlock.topology.data_type import InputType
from oarlock.topology.kinds.base import KINDS, layer_error

# They drop out what they emit, although they apply their activations themselves.
_CELLS = ("lstmemory", "gated_recurrent", "recurrent")


class Builder:
    """The state of one parse, or that of the layers which a script makes outside any.

    Attributes:
        args: The config's arguments.
        outputs: What the helpers returned for each layer, by its full name.
        scopes: The root sub-model, and the recurrent groups that are being built inside it.
        defaults: The fields that parameters get from now on, unless their attributes have them.
        hooks: Likewise, their update hooks.
        provider_args: The `args` for the data providers, by whether they are for the test data.
    """

    def __init__(self, args: Mapping[str, str]) -> None:
        self.args = args
        self.config = TrainerConfig(save_dir="./output/model", start_pass=0)
        self.model = self.config.model_config
        self.model.type = "nn"
        self.scopes = [self.model.sub_models.add(name="root", is_recurrent_layer_group=False)]
        self.layers: dict[str, LayerConfig] = {}
        self.outputs: dict[str, LayerOutput] = {}
        self.parameters: dict[str, ParameterConfig] = {}
        self.counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.defaults: dict[str, Any] = {}
        self.hooks: list[HookAttribute] = []
        self.provider_args: dict[bool, Any] = {}

    def scoped(self, name: str) -> str:
        """The full name of a layer of the innermost group."""
        return name if len(self.scopes) == 1 else f"{name}@{self.scopes[-1].name}"


_builder: ContextVar[Builder] = ContextVar("paddle_config")
_scripts = [Builder({})]


@contextmanager
def building(builder: Builder) -> Iterator[None]:
    """Have the helpers that this block calls write to `builder`."""
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


def current() -> Builder:
    """The builder of the config that is running, or else the script's."""
    return _builder.get(_scripts[0])


def reset_parser() -> None:
    """Forget the layers made outside configs, so that their names can be used again."""
    _scripts[0] = Builder({})


class LayerOutput:
    """A layer of the config. With numbers and other layers, it takes `+`, `-` and `*`.

    Attributes:
        name: Its name without that of its group.
        parents: The layers that `outputs` searches for data layers, in that order.
        num_filters: The number of channels, where it is known.
        data_type: What it is fed, if it is a data layer of `paddle.v2`.
    """

    conf: LayerConfig
    scope: SubModelConfig
    data_type: InputType | None = None

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.parents: list[LayerOutput] = []
        self.num_filters: int | None = None

    @property
    def full_name(self) -> str:
        """Its name in the model, with that of its group."""
        return self.conf.name

    @property
    def layer_type(self) -> str:
        """Its type, such as "fc"."""
        return self.conf.type

    @property
    def height(self) -> int:
        """That of its image, or 0."""
        return self.conf.height

    @property
    def width(self) -> int:
        """That of its image, or 0."""
        return self.conf.width

    def __repr__(self) -> str:
        return f"<layer {self.name}>"


def whole(name: str, value: object, least: int = 1) -> int:
    """A size. Configs of Python 2 get theirs with `/`, so a whole float will do."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value, least, 2**31 - 1)


def named(prefix: str, name: Name) -> str:
    """The name given, or the next one with this prefix."""
    if name is None:
        return f"__{prefix}_{next(current().counters[prefix])}__"
    if not (isinstance(name, str) and name):
        raise ArgumentError(f"A name must be text, got {describe(name)}.")
    return name


def readable(value: object, argument: str = "input") -> LayerOutput:
    """Return `value` if it is a layer that a new layer can read, or refuse it."""
    if not isinstance(value, LayerOutput):
        raise ArgumentError(f"{argument} must be a layer, got {describe(value)}.")
    if not hasattr(value, "conf"):
        raise ConfigError(f"{value.name!r} is unfinished. Use it after its `with` block.")
    if value.scope is not current().scopes[-1]:
        raise ConfigError(
            f"Layer {value.name!r} is read across the border of a recurrent group, or belongs to "
            "another config. Pass it to the group as a StaticInput, or return it from the step."
        )
    return value


def several(value: object) -> list[LayerOutput]:
    """One layer or a list of them, as a list."""
    given = value if isinstance(value, list | tuple) and value else [value]
    return [readable(each) for each in given]


def fill(message: Any, **fields: Any) -> None:
    """Set those of the fields that are not None."""
    for field, value in fields.items():
        if value is not None:
            setattr(message, field, value)


def add_layer(
    type: str,
    name: str,
    inputs: Sequence[object],
    size: int | None,
    extras: Extras = None,
    act: str = "",
    **fields: Any,
) -> LayerOutput:
    """Write a layer into the innermost group."""
    layer = LayerOutput(name, size or 1)
    write_layer(layer, LayerConfig(type=type, size=size, active_type=act), inputs, extras)
    fill(layer.conf, **fields)
    return layer


def write_layer(
    layer: LayerOutput, conf: LayerConfig, inputs: Sequence[object], extras: Extras
) -> None:
    """As `add_layer`, for a LayerOutput that exists already."""
    builder = current()
    layer.parents = [readable(each) for each in inputs]
    conf.name = builder.scoped(layer.name)
    if conf.name in builder.layers:
        if builder is not _scripts[0]:
            raise repeated_name(conf.name)
        raise ConfigError(
            f"Two layers are named {conf.name!r}. Rename one, or to build the model again, first "
            "call reset_parser() of paddle.trainer_config_helpers.config_parser_utils."
        )
    for each in layer.parents:
        conf.inputs.add(input_layer_name=each.conf.name)
    if extras is not None:
        if not isinstance(extras, ExtraLayerAttribute):
            raise ArgumentError(f"layer_attr must be an ExtraAttr, got {describe(extras)}.")
        fill(conf, **extras.attr)
    if not conf.HasField("device"):
        fill(conf, device=builder.defaults.get("device"))
    kind = KINDS.get(conf.type)
    has_epilogue = kind is None or kind.applies_activation or conf.type in _CELLS
    if (conf.drop_rate or conf.error_clipping_threshold) and not has_epilogue:
        raise layer_error(
            conf, "applies no dropout or error clipping. Put an addto_layer after it."
        )
    builder.model.layers.append(conf)
    layer.conf = builder.layers[conf.name] = builder.model.layers[-1]
    layer.scope, builder.outputs[conf.name] = builder.scopes[-1], layer
    layer.scope.layer_names.append(conf.name)


def each_attr(given: Attr | Sequence[Attr], count: int) -> Sequence[Attr]:
    """An attribute for each of so many inputs."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ArgumentError(f"param_attr needs one ParamAttr for each of {count} input(s).")
    return given


def add_weight(
    layer: LayerOutput, index: int, dims: Sequence[int] | int, attr: Attr, **start: Any
) -> None:
    """Give an input a parameter, with `dims` or with a bare size.

    `start` has initial_ fields that replace the rule for an attribute that gives none.
    """
    name = add_parameter(f"_{layer.conf.name}.w{index}", dims, attr, **start)
    layer.conf.inputs[index].input_parameter_name = name


def bias_attribute(given: Bias, *, usual: bool) -> Attr:
    """None for no bias. That is what None asks for, unless a bias is `usual`."""
    if given is False or (given is None and not usual):
        return None
    zero = ParameterAttribute(initial_mean=0, initial_std=0)
    return zero if given is None or given is True else given


def add_bias(layer: LayerOutput, dims: Sequence[int] | int, given: Bias, *, usual: bool) -> None:
    """Give a layer its bias, if it has one. A size stands for one row."""
    if (attr := bias_attribute(given, usual=usual)) is not None:
        dims = [1, dims] if isinstance(dims, int) else dims
        layer.conf.bias_parameter_name = add_parameter(f"_{layer.conf.name}.wbias", dims, attr)


def add_parameter(name: str, dims: Sequence[int] | int, attr: Attr, **start: Any) -> str:
    """Declare a parameter, and return its name. A shared one keeps its first attributes."""
    builder, attr = current(), ParameterAttribute() if attr is None else attr
    if not isinstance(attr, ParameterAttribute):
        raise ArgumentError(f"A parameter's attribute must be a ParamAttr, got {describe(attr)}.")
    size, dims = (dims, []) if isinstance(dims, int) else (math.prod(dims), list(dims))
    name = attr.name or name
    if (first := builder.parameters.get(name)) is not None:
        if (first.size, list(first.dims)) != (size, dims):
            raise ConfigError(
                f"Parameter {name!r} is shared with shapes {list(first.dims) or first.size} and "
                f"{dims or size}. Give one of them another name."
            )
        return name
    conf = builder.parameters[name] = builder.model.parameters.add(name=name, size=size, dims=dims)
    fill(conf, initial_mean=0, initial_std=0.01, initial_strategy=0, initial_smart=False)
    fill(conf, **builder.defaults | attr.attr)
    conf.update_hooks.extend(hook.conf for hook in attr.update_hooks or builder.hooks)
    if conf.initial_smart and start:
        fill(conf, initial_smart=False, **start)
    elif conf.initial_smart:
        fill(conf, initial_mean=0, initial_std=1 / math.sqrt(dims[0] if dims else size))
    if attr.initializer is not None:
        values = np.asarray(attr.initializer(name), "<f4")
        if values.size != size or not np.isfinite(values).all():
            raise ConfigError(f"The initializer of {name!r} must give {size} finite numbers.")
        conf.initial_values = values.tobytes()
    return name
