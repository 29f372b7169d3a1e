"""Usual stacks of sequence layers."""

from collections.abc import Callable
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    BasePoolingType,
    Bias,
    Extras,
    Name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    named,
    readable,
)
from oarlock.compat.paddle.trainer_config_helpers.dense import concat_layer, fc_layer
from oarlock.compat.paddle.trainer_config_helpers.groups import memory, recurrent_group
from oarlock.compat.paddle.trainer_config_helpers.mixed import (
    context_projection,
    full_matrix_projection,
    identity_projection,
    mixed_layer,
)
from oarlock.compat.paddle.trainer_config_helpers.sequences import (
    first_seq,
    get_output_layer,
    gru_step_layer,
    grumemory,
    last_seq,
    lstm_step_layer,
    lstmemory,
    pooling_layer,
)

__all__ = [
    "bidirectional_gru",
    "bidirectional_lstm",
    "gru_group",
    "gru_unit",
    "lstmemory_group",
    "lstmemory_unit",
    "sequence_conv_pool",
    "simple_gru",
    "simple_gru2",
    "simple_lstm",
    "text_conv_pool",
]

Layer = LayerOutput


def sequence_conv_pool(
    input: Layer,
    context_len: int,
    hidden_size: int,
    name: Name = None,
    context_start: int | None = None,
    pool_type: BasePoolingType | None = None,
    context_proj_layer_name: Name = None,
    context_proj_param_attr: Bias = False,
    fc_layer_name: Name = None,
    fc_param_attr: Attr = None,
    fc_bias_attr: Bias = None,
    fc_act: Act = None,
    pool_bias_attr: Bias = None,
    fc_attr: Extras = None,
    context_attr: Extras = None,
    pool_attr: Extras = None,
) -> Layer:
    """An fc over each window of steps, pooled over the sequence."""
    name = named("sequence_conv_pooling", name)
    term = context_projection(input, context_len, context_start, context_proj_param_attr)
    x: Layer = mixed_layer(
        0, term, context_proj_layer_name or f"{name}_conv_proj", layer_attr=context_attr
    )
    attrs = fc_param_attr, fc_bias_attr, fc_attr
    x = fc_layer(x, hidden_size, fc_act, fc_layer_name or f"{name}_conv_fc", *attrs)
    return pooling_layer(x, pool_type, name, pool_bias_attr, layer_attr=pool_attr)


text_conv_pool = sequence_conv_pool


def _transform(
    input: Layer, size: int, name: str, attr: Attr, bias: Bias = None, extras: Extras = None
) -> Layer:
    return mixed_layer(size, full_matrix_projection(input, 0, attr), name, None, bias, extras)


def simple_lstm(
    input: Layer,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mat_param_attr: Attr = None,
    bias_param_attr: Bias = None,
    inner_param_attr: Attr = None,
    act: Act = None,
    gate_act: Act = None,
    state_act: Act = None,
    mixed_layer_attr: Extras = None,
    lstm_cell_attr: Extras = None,
) -> Layer:
    """`lstmemory` with its input's matrix."""
    name = named("lstm", name)
    x = _transform(
        input, 4 * size, f"lstm_transform_{name}", mat_param_attr, None, mixed_layer_attr
    )
    attrs = bias_param_attr, inner_param_attr, lstm_cell_attr
    return lstmemory(x, name, None, reverse, act, gate_act, state_act, *attrs)


def simple_gru2(
    input: Layer,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mixed_param_attr: Attr = None,
    mixed_bias_attr: Bias = None,
    gru_param_attr: Attr = None,
    gru_bias_attr: Bias = None,
    act: Act = None,
    gate_act: Act = None,
    mixed_layer_attr: Extras = None,
    gru_cell_attr: Extras = None,
) -> Layer:
    """`grumemory` with its input's matrix."""
    name, attrs = named("simple_gru2", name), (mixed_param_attr, mixed_bias_attr, mixed_layer_attr)
    x = _transform(input, 3 * size, f"{name}_transform", *attrs)
    return grumemory(
        x, None, name, reverse, act, gate_act, gru_bias_attr, gru_param_attr, gru_cell_attr
    )


def _both_ways(cell: Callable[..., Layer], prefix: str) -> Callable[..., Layer]:
    def network(
        input: Layer,
        size: int,
        name: Name = None,
        return_seq: bool = False,
        *,
        last_seq_attr: Extras = None,
        first_seq_attr: Extras = None,
        concat_attr: Extras = None,
        concat_act: Act = None,
        **directions: Any,
    ) -> Layer:
        """A keyword that starts with fwd_ or bwd_ goes to the cell of that direction."""
        name = named(prefix, name)
        if strangers := [key for key in directions if not key.startswith(("fwd_", "bwd_"))]:
            raise ArgumentError(f"{prefix} has no argument {strangers[0]!r}.")
        ahead, back = (
            {key.removeprefix(way): value for key, value in directions.items() if key[:4] == way}
            for way in ("fwd_", "bwd_")
        )
        forward = cell(input, size, f"{name}_fw", False, **ahead)
        backward = cell(input, size, f"{name}_bw", True, **back)
        if not return_seq:
            forward = last_seq(forward, f"{name}_fw_last", layer_attr=last_seq_attr)
            backward = first_seq(backward, f"{name}_bw_last", layer_attr=first_seq_attr)
        return concat_layer([forward, backward], concat_act, name, concat_attr)

    return network


bidirectional_lstm = _both_ways(simple_lstm, "bidirectional_lstm")
bidirectional_gru = _both_ways(simple_gru2, "bidirectional_gru")


def lstmemory_unit(
    input: Layer,
    out_memory: Layer | None = None,
    name: Name = None,
    size: int | None = None,
    param_attr: Attr = None,
    act: Act = None,
    gate_act: Act = None,
    state_act: Act = None,
    input_proj_bias_attr: Bias = None,
    input_proj_layer_attr: Extras = None,
    lstm_bias_attr: Bias = None,
    lstm_layer_attr: Extras = None,
) -> Layer:
    """An LSTM's step with its memories, for the step of a group."""
    name, size = named("lstm_unit", name), size or readable(input).size // 4
    previous = out_memory or memory(name, size)
    cell = memory(f"{name}_state", size)
    terms = [identity_projection(input), full_matrix_projection(previous, 0, param_attr)]
    attrs = input_proj_bias_attr, input_proj_layer_attr
    x = mixed_layer(4 * size, terms, f"{name}_input_recurrent", None, *attrs)
    output = lstm_step_layer(
        x, cell, size, act, name, gate_act, state_act, lstm_bias_attr, lstm_layer_attr
    )
    get_output_layer(output, "state", f"{name}_state")
    return output


def lstmemory_group(
    input: Layer,
    size: int | None = None,
    name: Name = None,
    out_memory: Layer | None = None,
    reverse: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A group of `lstmemory_unit`, which gets the further arguments."""
    name = named("lstm_group", name)
    return recurrent_group(
        lambda x: lstmemory_unit(x, out_memory, name, size, *args, **kwargs),
        input,
        reverse,
        f"{name}_recurrent_group",
    )


def gru_unit(
    input: Layer,
    memory_boot: Layer | None = None,
    size: int | None = None,
    name: Name = None,
    gru_bias_attr: Bias = None,
    gru_param_attr: Attr = None,
    act: Act = None,
    gate_act: Act = None,
    gru_layer_attr: Extras = None,
    naive: bool = False,
) -> Layer:
    """A GRU's step with its memory, for the step of a group."""
    if naive:
        raise ArgumentError("oarlock cannot run Paddle's naive GRU. Leave out naive=True.")
    name, size = named("gru_unit", name), size or readable(input).size // 3
    previous = memory(name, size, boot_layer=memory_boot)
    attrs = gru_bias_attr, gru_param_attr, gru_layer_attr
    return gru_step_layer(input, previous, size, act, name, gate_act, *attrs)


def gru_group(
    input: Layer,
    memory_boot: Layer | None = None,
    size: int | None = None,
    name: Name = None,
    reverse: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A group of `gru_unit`, which gets the further arguments."""
    name = named("gru_group", name)
    return recurrent_group(
        lambda x: gru_unit(x, memory_boot, size, name, *args, **kwargs),
        input,
        reverse,
        f"{name}_recurrent_group",
    )


def simple_gru(
    input: Layer,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mixed_param_attr: Attr = None,
    mixed_bias_param_attr: Bias = None,
    mixed_layer_attr: Extras = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`gru_group` with its input's matrix."""
    name = named("simple_gru", name)
    attrs = mixed_param_attr, mixed_bias_param_attr, mixed_layer_attr
    x = _transform(input, 3 * size, f"{name}_transform", *attrs)
    return gru_group(x, None, size, name, reverse, *args, **kwargs)
