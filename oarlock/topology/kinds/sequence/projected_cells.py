"""The usual LSTM and GRU, which project their own input, in one direction or in both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish
from oarlock.topology.compiler.lookups import times
from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.base import BIAS, Weight, layer_kind
from oarlock.topology.kinds.dense.layers import concat
from oarlock.topology.kinds.sequence.cells import Cell, GruCell, LstmCell, start_cell
from oarlock.topology.kinds.sequence.pooling import first_seq, last_seq
from oarlock.topology.kinds.sequence.recurrence import State

__all__ = ["bidirectional_gru", "bidirectional_lstm", "gru", "lstm"]

_Attrs = tuple[Param | None, Param | None, Param | bool | None]


def lstm(
    input: Layer,
    size: int,
    name: str | None = None,
    *,
    reverse: bool = False,
    bidirectional: bool = False,
    param_attr: Param | None = None,
    inner_param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """An LSTM's output at each step. It has no peepholes, and its forget bias starts at 1.

    `param_attr` is for the input's matrix `w0`, and `inner_param_attr` for the recurrent `wh`.
    `bidirectional` puts the layers `<name>_fw` and `<name>_bw` side by side, for `2 * size` values.
    """
    attrs = param_attr, inner_param_attr, bias_attr
    return _cells("lstm", input, size, name, reverse, bidirectional, attrs, layer_attr)


def gru(
    input: Layer,
    size: int,
    name: str | None = None,
    *,
    reverse: bool = False,
    bidirectional: bool = False,
    param_attr: Param | None = None,
    inner_param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """A GRU's output at each step. The reset gate acts before the product. Options are `lstm`'s."""
    attrs = param_attr, inner_param_attr, bias_attr
    return _cells("gru", input, size, name, reverse, bidirectional, attrs, layer_attr)


def bidirectional_lstm(
    input: Layer, size: int, name: str | None = None, return_seq: bool = False
) -> Layer:
    """The final outputs of an `lstm` in each direction, or with `return_seq` those of all steps."""
    return _both_ways("lstm", input, size, name, return_seq)


def bidirectional_gru(
    input: Layer, size: int, name: str | None = None, return_seq: bool = False
) -> Layer:
    """The final outputs of a `gru` in each direction, or with `return_seq` those of all steps."""
    return _both_ways("gru", input, size, name, return_seq)


def _both_ways(type: str, input: Layer, size: int, name: str | None, return_seq: bool) -> Layer:
    forward, backward = _directions(type, input, size, name, (None, None, None))
    if not return_seq:
        forward, backward = last_seq(forward), first_seq(backward)
    return concat([forward, backward], name=name)


def _cells(
    type: str,
    input: Layer,
    size: int,
    name: str | None,
    reverse: bool,
    bidirectional: bool,
    attrs: _Attrs,
    layer_attr: Extra | None,
) -> Layer:
    if not bidirectional:
        return _cell(type, input, size, name, reverse, attrs, layer_attr)
    if reverse:
        raise ArgumentError(f"A bidirectional {type} runs both ways. Leave out reverse=True.")
    return concat(_directions(type, input, size, name, attrs), name=name, layer_attr=layer_attr)


def _directions(type: str, input: Layer, size: int, name: str | None, attrs: _Attrs) -> list[Layer]:
    def own(attr: Any, suffix: str) -> Any:
        """Under one name, the two directions would share a parameter."""
        named = isinstance(attr, Param) and attr.name
        return replace(attr, name=attr.name + suffix) if named else attr

    def direction(suffix: str) -> Layer:
        first, inner, bias = (own(attr, suffix) for attr in attrs)
        own_name = name and f"{name}{suffix}"
        return _cell(type, input, size, own_name, suffix == "_bw", (first, inner, bias), None)

    return [direction("_fw"), direction("_bw")]


def _cell(
    type: str,
    input: Layer,
    size: int,
    name: str | None,
    reverse: bool,
    attrs: _Attrs,
    layer_attr: Extra | None,
) -> Layer:
    conf = start_cell(type, input, name, whole_number("size", size), reverse, layer_attr, "tanh")
    first, inner, bias = attrs
    if type == "lstm":
        bias = _remembering(bias, conf.size)
    return finish(conf, [input], type, {"w0": first, "wh": inner}, bias)


def _remembering(bias: Param | bool | None, size: int) -> Param | bool:
    """`bias`, starting the forget gate at 1 unless it has a start of its own."""
    bias = Param() if bias is None or bias is True else bias
    if not isinstance(bias, Param):
        return bias
    starts = bias.initial_mean, bias.initial_std, bias.initial_min, bias.initializer
    if any(each is not None for each in starts):
        return bias
    return replace(bias, initializer=np.repeat([0.0, 0.0, 1.0, 0.0], size))


class _Projected(Cell):
    """A cell whose parts are x @ w0 + b, with the recurrent matrix wh of [size, parts * size]."""

    def declare(self) -> int:
        spec, size = self.real_input(0, sparse=True), self.conf.size
        if size < 1:
            raise self.error("needs a size of at least 1.")
        self.weights["w0"] = Weight((spec.size, self.parts * size), std=spec.size**-0.5)
        self.weights["wh"] = Weight((size, self.parts * size), std=(self.parts * size) ** -0.5)
        if spec.sparse:
            self.lookups["w0"] = 0
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, self.parts * size))
        return size

    def operands(self, weights: Mapping[str, jax.Array], x: Value) -> tuple[jax.Array, State, Any]:
        w = weights["w0"]
        rows = times(x.data, w) if self.inputs[0].sparse else x.rows @ w
        return rows + weights[BIAS] if BIAS in weights else rows, (weights["wh"],), ()

    def projection(self, weights: Mapping[str, jax.Array]) -> Sequence[jax.Array | None]:
        if self.inputs[0].sparse:
            return ()
        given = weights["w0"], weights[BIAS].ravel() if BIAS in weights else None
        return [None if each is None else each.astype(jnp.float32) for each in given]


@layer_kind("lstm")
class Lstm(_Projected, LstmCell):
    """An LSTM with no peepholes."""


@layer_kind("gru")
class Gru(_Projected, GruCell):
    """A GRU, whose recurrent matrix has its parts side by side."""

    def operands(self, weights: Mapping[str, jax.Array], x: Value) -> tuple[jax.Array, State, Any]:
        rows, (both,), _ = super().operands(weights, x)
        return rows, tuple(jnp.split(both, [2 * self.size], axis=1)), ()
