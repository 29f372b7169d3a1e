"""Layers that pool, expand and join sequences, and recurrent cells."""

from collections.abc import Sequence

from oarlock.base.checks import one_of
from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    BasePoolingType,
    Bias,
    Extras,
    Name,
    act_name,
    pooling,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_layer,
    add_weight,
    fill,
    named,
    readable,
    whole,
)

__all__ = [
    "expand_layer",
    "first_seq",
    "get_output_layer",
    "gru_step_layer",
    "grumemory",
    "last_seq",
    "lstm_step_layer",
    "lstmemory",
    "pooling_layer",
    "recurrent_layer",
    "seq_concat_layer",
    "seq_reshape_layer",
]

Layer = LayerOutput
_LEVELS = ("non-seq", "seq")


def _reduction(
    type: str, name: str, input: Layer, level: str, stride: int, extras: Extras
) -> Layer:
    layer = add_layer(type, name, [input], readable(input).size, extras)
    layer.conf.trans_type = one_of("agg_level", level, _LEVELS)
    layer.conf.seq_pool_stride = whole("stride", stride, -1)
    return layer


def pooling_layer(
    input: Layer,
    pooling_type: BasePoolingType | None = None,
    name: Name = None,
    bias_attr: Bias = None,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Extras = None,
) -> Layer:
    """One row for each sequence, by default its maximum."""
    how, name = pooling(pooling_type, "sequences"), named("seq_pooling", name)
    layer = _reduction(how.of_sequences, name, input, agg_level, stride, layer_attr)
    fill(layer.conf, **how.fields)
    add_bias(layer, layer.size, bias_attr, usual=False)
    return layer


def last_seq(
    input: Layer,
    name: Name = None,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Extras = None,
) -> Layer:
    """The last step."""
    return _reduction("seqlastins", named("last_seq", name), input, agg_level, stride, layer_attr)


def first_seq(
    input: Layer,
    name: Name = None,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Extras = None,
) -> Layer:
    """The first step."""
    layer = last_seq(input, named("first_seq", name), agg_level, stride, layer_attr)
    layer.conf.select_first = True
    return layer


def expand_layer(
    input: Layer,
    expand_as: Layer,
    name: Name = None,
    bias_attr: Bias = False,
    expand_level: str = "non-seq",
    layer_attr: Extras = None,
) -> Layer:
    """Each row, repeated for the steps of `expand_as`."""
    name, level = named("expand_layer", name), one_of("expand_level", expand_level, _LEVELS)
    layer = add_layer("expand", name, [input, expand_as], readable(input).size, layer_attr)
    layer.conf.trans_type = level
    add_bias(layer, layer.size, bias_attr, usual=False)
    return layer


def seq_concat_layer(
    a: Layer,
    b: Layer,
    act: Act = None,
    name: Name = None,
    layer_attr: Extras = None,
    bias_attr: Bias = None,
) -> Layer:
    """The steps of `a`, and then those of `b`."""
    name = named("seqconcat", name)
    layer = add_layer("seqconcat", name, [a, b], readable(a).size, layer_attr, act_name(act))
    add_bias(layer, layer.size, bias_attr, usual=False)
    return layer


def seq_reshape_layer(
    input: Layer,
    reshape_size: int,
    act: Act = None,
    name: Name = None,
    layer_attr: Extras = None,
    bias_attr: Bias = None,
) -> Layer:
    """Each sequence's values, in steps of `reshape_size`."""
    name, size = named("seqreshape", name), whole("reshape_size", reshape_size)
    layer = add_layer("seqreshape", name, [input], size, layer_attr, act_name(act))
    add_bias(layer, size, bias_attr, usual=False)
    return layer


def _cell(
    type: str,
    name: str,
    inputs: Sequence[Layer],
    size: int | None,
    extras: Extras,
    acts: Sequence[Act],
) -> Layer:
    """`acts` are those of the cell and its gates, and for an LSTM of its state."""
    parts, given = len(acts) + 1, readable(inputs[0]).size
    if given != parts * (size or given // parts):
        raise ConfigError(
            f"Layer {name!r} needs an input of {parts} times its size, but has {given} values. "
            "Put an fc_layer or a mixed_layer before it."
        )
    layer = add_layer(type, name, inputs, given // parts, extras, act_name(acts[0], "tanh"))
    layer.conf.active_gate_type = act_name(acts[1], "sigmoid")
    if len(acts) == 3:
        layer.conf.active_state_type = act_name(acts[2], "tanh")
    return layer


def lstmemory(
    input: Layer,
    name: Name = None,
    size: int | None = None,
    reverse: bool = False,
    act: Act = None,
    gate_act: Act = None,
    state_act: Act = None,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> Layer:
    """An LSTM with peepholes, of a quarter of its input's size."""
    acts = act, gate_act, state_act
    layer = _cell("lstmemory", named("lstmemory", name), [input], size, layer_attr, acts)
    layer.conf.reversed = bool(reverse)
    add_weight(layer, 0, [layer.size, layer.size, 4], param_attr)
    add_bias(layer, 7 * layer.size, bias_attr, usual=True)
    return layer


def _gru(layer: Layer, param_attr: Attr, bias_attr: Bias) -> Layer:
    add_weight(layer, 0, [layer.size, 3 * layer.size], param_attr)
    add_bias(layer, 3 * layer.size, bias_attr, usual=True)
    return layer


def grumemory(
    input: Layer,
    size: int | None = None,
    name: Name = None,
    reverse: bool = False,
    act: Act = None,
    gate_act: Act = None,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> Layer:
    """A GRU of a third of its input's size."""
    layer = _cell("gated_recurrent", named("gru", name), [input], size, layer_attr, (act, gate_act))
    layer.conf.reversed = bool(reverse)
    return _gru(layer, param_attr, bias_attr)


def recurrent_layer(
    input: Layer,
    act: Act = None,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    name: Name = None,
    reverse: bool = False,
    layer_attr: Extras = None,
) -> Layer:
    """`h = act(x + b + h W)`."""
    name, size = named("recurrent_layer", name), readable(input).size
    layer = add_layer("recurrent", name, [input], size, layer_attr, act_name(act, "tanh"))
    layer.conf.reversed = bool(reverse)
    add_weight(layer, 0, [size, size], param_attr)
    add_bias(layer, size, bias_attr, usual=True)
    return layer


def lstm_step_layer(
    input: Layer,
    state: Layer,
    size: int | None = None,
    act: Act = None,
    name: Name = None,
    gate_act: Act = None,
    state_act: Act = None,
    bias_attr: Bias = None,
    layer_attr: Extras = None,
) -> Layer:
    """One step of an LSTM. Its bias holds the peepholes, and its output "state" the cell."""
    acts = act, gate_act, state_act
    layer = _cell("lstm_step", named("lstm_step", name), [input, state], size, layer_attr, acts)
    add_bias(layer, 3 * layer.size, bias_attr, usual=True)
    return layer


def gru_step_layer(
    input: Layer,
    output_mem: Layer,
    size: int | None = None,
    act: Act = None,
    name: Name = None,
    gate_act: Act = None,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> Layer:
    """One step of a GRU."""
    name, inputs = named("gru_step", name), [input, output_mem]
    layer = _cell("gru_step", name, inputs, size, layer_attr, (act, gate_act))
    return _gru(layer, param_attr, bias_attr)


def get_output_layer(
    input: Layer, arg_name: str, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """A further output of a layer."""
    name = named("get_output_layer", name)
    layer = add_layer("get_output", name, [input], readable(input).size, layer_attr)
    layer.conf.inputs[0].input_layer_argument = arg_name
    return layer
