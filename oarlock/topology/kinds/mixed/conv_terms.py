"""Convolutions as terms of a mixed layer."""

import math
from typing import Any, Literal

import jax

from oarlock.proto.model_config_pb2 import OperatorConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.image.convolution import Filters, TransposedFilters, img_conv
from oarlock.topology.kinds.image.geometry import Extent
from oarlock.topology.kinds.mixed.terms import (
    Operator,
    Projection,
    Term,
    projection_term,
    term_kind,
)

__all__ = ["conv_operator", "conv_projection"]

_FILTERS = {"conv": Filters, "convt": TransposedFilters}


def conv_projection(
    input: Layer,
    filter_size: Extent,
    num_filters: int,
    num_channels: int | None = None,
    *,
    stride: Extent = 1,
    padding: Extent | Literal["same"] = 0,
    groups: int = 1,
    trans: bool = False,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    param_attr: Param | None = None,
) -> Term:
    """What `img_conv` computes from these arguments, with no bias."""
    like = img_conv(
        input,
        filter_size,
        num_filters,
        num_channels=num_channels,
        stride=stride,
        padding=padding,
        groups=groups,
        trans=trans,
        filter_size_y=filter_size_y,
        stride_y=stride_y,
        padding_y=padding_y,
    )
    type, conv = "convt" if trans else "conv", like._kind.conf.inputs[0].conv_conf
    return projection_term(
        type, input, like.size, param_attr, conv_conf=conv, num_filters=num_filters
    )


@term_kind(*_FILTERS)
class ConvProjection(Projection):
    """The input under trained filters."""

    def setup(self) -> Shape:
        conf = self.conf
        self.filters = _FILTERS[conf.type](self.layer, self.index, conf.conv_conf, conf.num_filters)
        self.declare(self.filters.weight())
        return self.filters.shape

    def apply(self, x: Value, w: Any) -> jax.Array:
        return self.filters.apply(x.data, w)


def conv_operator(
    img: Layer,
    filter: Layer,
    filter_size: Extent,
    num_filters: int,
    num_channels: int | None = None,
    *,
    stride: Extent = 1,
    padding: Extent | Literal["same"] = 0,
    trans: bool = False,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
) -> Term:
    """Each row of `img` convolved with its own filters: that row of `filter`.

    They are laid out as the weights of `img_conv` are.
    """
    inputs = [one_layer(img, "img"), one_layer(filter, "filter")]
    like = conv_projection(
        img,
        filter_size,
        num_filters,
        num_channels,
        stride=stride,
        padding=padding,
        trans=trans,
        filter_size_y=filter_size_y,
        stride_y=stride_y,
        padding_y=padding_y,
    )._conf
    conf = OperatorConfig(
        type=like.type,
        output_size=like.output_size,
        conv_conf=like.conv_conf,
        num_filters=num_filters,
    )
    return Term(conf, inputs)


@term_kind(*_FILTERS)
class ConvOperator(Operator):
    """Inputs are the images, and a bank of filters for each."""

    def setup(self, first: int, second: int) -> Shape:
        conf = self.conf
        self.filters = _FILTERS[conf.type](self.layer, first, conf.conv_conf, conf.num_filters)
        self.bank = self.filters.weight().shape
        if (size := self.layer.real_input(second).size) != math.prod(self.bank):
            raise self.error(
                f"needs filters of {' x '.join(map(str, self.bank))} values, but its "
                f"{self.layer.input_name(second)} has {size}."
            )
        return self.filters.shape

    def apply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.vmap(self.filters.apply)(a[:, None], b.reshape(len(b), *self.bank))[:, 0]
