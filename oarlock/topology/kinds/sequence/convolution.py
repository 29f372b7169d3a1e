"""Convolution over the steps of a sequence: a context projection, and then an fc."""

from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer
from oarlock.topology.kinds.dense.layers import fc
from oarlock.topology.kinds.mixed.context import context_projection
from oarlock.topology.kinds.mixed.layers import mixed
from oarlock.topology.kinds.sequence.pooling import pooling

__all__ = ["sequence_conv", "sequence_conv_pool"]


def sequence_conv(
    input: Layer,
    context_len: int,
    size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    context_start: int | None = None,
    padding_attr: Param | bool | None = False,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """`size` filters over each step's context, which is as in `context_projection`.

    The result has the lengths of the input. The weights are [context_len * input.size, size].
    """
    projection = context_projection(input, context_len, context_start, padding_attr)
    context = mixed(input=projection, name=_part(name, "context"))
    return fc(
        context, size, act, name, param_attr=param_attr, bias_attr=bias_attr, layer_attr=layer_attr
    )


def sequence_conv_pool(
    input: Layer,
    context_len: int,
    hidden_size: int,
    name: str | None = None,
    *,
    context_start: int | None = None,
    pool_type: str = "max",
    context_proj_param_attr: Param | bool | None = False,
    fc_act: str | None = None,
    fc_param_attr: Param | None = None,
    fc_bias_attr: Param | bool | None = None,
    fc_attr: Extra | None = None,
    pool_bias_attr: Param | bool | None = None,
    pool_attr: Extra | None = None,
) -> Layer:
    """A `sequence_conv`, pooled over the steps: one row of `hidden_size` values a sample."""
    filtered = sequence_conv(
        input,
        context_len,
        hidden_size,
        fc_act,
        _part(name, "conv_fc"),
        context_start=context_start,
        padding_attr=context_proj_param_attr,
        param_attr=fc_param_attr,
        bias_attr=fc_bias_attr,
        layer_attr=fc_attr,
    )
    return pooling(filtered, pool_type, name, bias_attr=pool_bias_attr, layer_attr=pool_attr)


def _part(name: str | None, suffix: str) -> str | None:
    return None if name is None else f"{name}_{suffix}"
