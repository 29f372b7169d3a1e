"""Paddle's recurrent layers, whose input another layer has already projected."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from oarlock.backend.kernels.recurrent import Equations, Recurrence, suits_recurrence
from oarlock.base.checks import one_of, whole_number
from oarlock.base.errors import choices
from oarlock.proto import LayerConfig
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, refuse_act_as_name, start
from oarlock.topology.compiler.activations import (
    ACTIVATIONS,
    Activation,
    activation_of,
    apply_extras,
    check_drop_rate,
)
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import whole_samples
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.sequence.recurrence import Mix, State, schedule, walk

__all__ = ["grumemory", "lstmemory", "recurrent"]

CELL_ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear")


def inner_activation(
    kind: LayerKind, field: str, allowed: Collection[str] = CELL_ACTIVATIONS
) -> Activation:
    """The function that a field of a cell's message names."""
    name = getattr(kind.conf, field)
    if name and name not in allowed:
        raise kind.error(
            f"cannot have the activation {name!r} as its {field}. {choices(name, allowed, most=30)}"
        )
    return activation_of(kind.conf, name)


def start_cell(
    type: str,
    input: Layer,
    name: str | None,
    size: int | None,
    reverse: bool,
    layer_attr: Extra | None,
    act: str | None,
    gate_act: str | None = None,
    state_act: str | None = None,
) -> LayerConfig:
    """A recurrent layer's message. An `act` of None is tanh, as in Paddle."""
    conf = start(type, name, [one_layer(input)], "tanh" if act is None else act, layer_attr)
    conf.reversed = bool(reverse)
    conf.unclipped_activation = True
    if size is not None:
        conf.size = whole_number("size", size, most=2**29 - 1)
    if type != "recurrent":
        conf.active_gate_type = _cell_activation("gate_act", gate_act, "sigmoid")
    if type in ("lstmemory", "lstm"):
        conf.active_state_type = _cell_activation("state_act", state_act, "tanh")
    return conf


def _cell_activation(argument: str, given: str | None, default: str) -> str:
    name = one_of(argument, default if given is None else given, CELL_ACTIVATIONS)
    return "" if name == "linear" else name


def lstmemory(
    input: Layer,
    name: str | None = None,
    size: int | None = None,
    *,
    reverse: bool = False,
    act: str | None = None,
    gate_act: str | None = "sigmoid",
    state_act: str | None = "tanh",
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Paddle's LSTM, with peepholes, for an input of four times its size. See also `lstm`.

    `act`, tanh by default, makes the candidate, and `state_act` the output from the cell's state.
    """
    refuse_act_as_name(name, act, "tanh")
    conf = start_cell("lstmemory", input, name, size, reverse, layer_attr, act, gate_act, state_act)
    return finish(conf, [input], "lstmemory", {"w0": param_attr}, bias_attr)


def grumemory(
    input: Layer,
    size: int | None = None,
    name: str | None = None,
    *,
    reverse: bool = False,
    act: str | None = None,
    gate_act: str | None = "sigmoid",
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Paddle's GRU, for an input of three times its size. See also `gru`.

    `act`, tanh by default, makes the candidate.
    """
    refuse_act_as_name(name, act, "tanh")
    conf = start_cell("gated_recurrent", input, name, size, reverse, layer_attr, act, gate_act)
    return finish(conf, [input], "gru", {"w0": param_attr}, bias_attr)


def recurrent(
    input: Layer,
    act: str | None = "tanh",
    name: str | None = None,
    *,
    reverse: bool = False,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """`h = act(x + b + h_before @ w)` at each step, of the input's size."""
    conf = start_cell("recurrent", input, name, None, reverse, layer_attr, act)
    return finish(conf, [input], "recurrent_layer", {"w0": param_attr}, bias_attr)


class Cell(LayerKind):
    """A state that starts at zero and is carried along each sample, across any sub-sequences.

    Attributes:
        parts: How many values a step takes for each unit.
        states: How many arrays the state has. The first is the output.
        allowed: The activations that it can have.
        equations: Those of the native kernel, which has the usual activations alone.
    """

    rowwise = False
    applies_activation = False
    parts: ClassVar[int]
    states: ClassVar[int] = 1
    allowed: ClassVar[Collection[str]] = CELL_ACTIVATIONS
    equations: ClassVar[Equations | None] = None

    def setup(self) -> Spec:
        self.expect_inputs(1)
        steps = self.sequence_input(0).steps
        self.size = self.declare()
        self.act = inner_activation(self, "active_type", self.allowed)
        self.gate = inner_activation(self, "active_gate_type")
        self.state_act = inner_activation(self, "active_state_type")
        if self.conf.active_type == "softmax" and self.size == 1:
            raise self.error('cannot take a softmax of one value. Use act="sigmoid".')
        check_drop_rate(self)
        return Spec((self.size,), steps=steps)

    def declare(self) -> int:
        """Fill `weights`, and return the number of units."""
        width = self.real_input(0).size
        size = self.conf.size or width // self.parts
        if width != self.parts * size:
            raise self.error(
                f"needs {self.parts} input value(s) for each unit"
                f"{f', {self.parts * size} in all' if self.conf.size else ''}, but its "
                f"{self.input_name(0)} has {width}. Put a layer.fc between them, or use layer.lstm "
                "or layer.gru, which have their own."
            )
        self.weights["w0"] = Weight((size, width), std=size**-0.5)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, width))
        return size

    def operands(self, weights: Mapping[str, jax.Array], x: Value) -> tuple[jax.Array, State, Any]:
        """The rows with their bias, the recurrent matrices, and any other weights of `step`."""
        return x.rows + weights[BIAS] if BIAS in weights else x.rows, (weights["w0"],), ()

    def projection(self, weights: Mapping[str, jax.Array]) -> Sequence[jax.Array | None]:
        """The matrix and bias that make the rows of `operands`, if the kernel can apply them."""
        return ()

    @abstractmethod
    def step(self, x: jax.Array, state: State, mix: Mix, small: Any) -> State:
        """The next state."""

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        (x,) = inputs
        level, reverse = whole_samples(x.levels), self.conf.reversed
        rows, matrices, small = self.operands(weights, x)
        if self.equations is not None and self._suits_kernel(rows, *matrices):
            lengths = jnp.asarray(level.lengths, jnp.int32)
            kernel = Recurrence(self.equations, len(lengths), reverse, longest=level.longest)
            peepholes = jnp.hstack(small).ravel() if small else None
            projection = self.projection(weights)
            given = x.rows.astype(rows.dtype) if projection else rows
            h, *_ = kernel(given, jnp.hstack(matrices), peepholes, None, None, lengths, *projection)
        else:
            plan, widths = schedule(level, reverse=reverse), [self.size] * self.states
            h, *_ = walk(self.step, widths, plan, rows, matrices, small)
        # The activation acts within the cell, but dropout and clipping act on what leaves it.
        return apply_extras(self.conf, Value(h, levels=x.levels), run)

    def _suits_kernel(self, *arrays: jax.Array) -> bool:
        conf = self.conf
        return (
            (conf.active_type, conf.active_gate_type) == ("tanh", "sigmoid")
            and (self.states == 1 or conf.active_state_type == "tanh")
            and conf.unclipped_activation
            and suits_recurrence(*arrays)
        )


@layer_kind("recurrent")
class Recurrent(Cell):
    """h = act(x + b + h @ w)."""

    parts = 1
    allowed = tuple(ACTIVATIONS)

    def step(self, x: jax.Array, state: State, mix: Mix, small: Any) -> State:
        return (self.act(mix(state[0])),)


class LstmCell(Cell):
    """The parts are the candidate and the input, forget and output gates, in that order."""

    parts = 4
    states = 2
    equations = Equations.LSTM

    def step(self, x: jax.Array, state: State, mix: Mix, small: Any) -> State:
        h, c = state
        a, i, f, o = jnp.split(mix(h), 4, axis=1)
        if small:
            i, f = i + small[0] * c, f + small[1] * c
        c = self.act(a) * self.gate(i) + c * self.gate(f)
        if small:
            o = o + small[2] * c
        return self.gate(o) * self.state_act(c), c


@layer_kind("lstmemory")
class LstmMemory(LstmCell):
    """The weight is [size, 4 * size]. The bias ends with the three gates' peepholes."""

    def declare(self) -> int:
        size = super().declare()
        if BIAS not in self.weights:
            raise self.error("needs its bias, which holds the peepholes. layer.lstm has none.")
        self.weights[BIAS] = Weight((1, 7 * size))
        return size

    def operands(self, weights: Mapping[str, jax.Array], x: Value) -> tuple[jax.Array, State, Any]:
        bias, *peepholes = jnp.split(weights[BIAS], [n * self.size for n in (4, 5, 6)], 1)
        return x.rows + bias, (weights["w0"],), tuple(peepholes)


class GruCell(Cell):
    """The parts are the update gate, the reset gate and the candidate, in that order."""

    parts = 3
    equations = Equations.GRU_RESET_BEFORE

    def step(self, x: jax.Array, state: State, mix: Mix, small: Any) -> State:
        (h,) = state
        update, reset = jnp.split(self.gate(mix(h)), 2, axis=1)
        return ((1 - update) * h + update * self.act(mix(reset * h)),)


@layer_kind("gated_recurrent")
class GruMemory(GruCell):
    """The weight's memory holds the gates' [size, 2 * size] matrix, and then the candidate's."""

    def operands(self, weights: Mapping[str, jax.Array], x: Value) -> tuple[jax.Array, State, Any]:
        rows, (both,), _ = super().operands(weights, x)
        matrices = jnp.split(both.reshape(-1), [2 * self.size**2])
        return rows, tuple(each.reshape(self.size, -1) for each in matrices), ()
