"""One step of an LSTM or a GRU, for use inside a recurrent group."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import one_of, whole_number
from oarlock.proto import LayerConfig
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.sequence.cells import CELL_ACTIVATIONS, inner_activation

__all__ = ["get_output", "gru_step", "lstm_step"]


def _start_cell(
    type: str, inputs: Sequence[Layer], size: int | None, act: str, gate_act: str, name: str | None
) -> LayerConfig:
    conf = start(type, name, inputs, one_of("act", act, CELL_ACTIVATIONS))
    conf.size = inputs[1].size if size is None else whole_number("size", size, most=2**31 - 1)
    conf.active_gate_type = one_of("gate_act", gate_act, CELL_ACTIVATIONS)
    conf.unclipped_activation = True
    return conf


class _Cell(LayerKind):
    """Its inputs are the projected step, and the state before it."""

    applies_activation = False

    def state_size(self, parts: int) -> int:
        """The size of the state, which the first input must have `parts` times."""
        self.expect_inputs(2)
        found = self.real_input(0).size, self.real_input(1).size
        size = self.conf.size or found[1]
        if found != (parts * size, size):
            raise self.error(
                f"has size {size}, so it needs inputs of sizes {parts * size} and {size}, but "
                f"they have {found[0]} and {found[1]}."
            )
        return size


def lstm_step(
    input: Layer,
    state: Layer,
    size: int | None = None,
    act: str = "tanh",
    name: str | None = None,
    *,
    gate_act: str = "sigmoid",
    state_act: str = "tanh",
    bias_attr: Param | bool | None = None,
) -> Layer:
    """An LSTM's output from its cell `state`. `get_output(..., "state")` is the new cell state.

    `input` holds the candidate and the input, forget and output gates, before their activations.
    The bias is the three peepholes, which `bias_attr=False` leaves out.
    """
    inputs = [one_layer(input), one_layer(state, "state")]
    conf = _start_cell("lstm_step", inputs, size, act, gate_act, name)
    conf.active_state_type = one_of("state_act", state_act, CELL_ACTIVATIONS)
    return finish(conf, inputs, "lstm_step", bias_attr=bias_attr)


@layer_kind("lstm_step")
class LstmStep(_Cell):
    """c = act(z_a) gate(z_i + p_i c') + c' gate(z_f + p_f c'); h = gate(z_o + p_o c) state(c)."""

    def setup(self) -> Spec:
        size = self.state_size(4)
        fields = ("active_type", "active_gate_type", "active_state_type")
        self.functions = [inner_activation(self, field) for field in fields]
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, 3 * size))
        self.extras["state"] = Spec((size,))
        return Spec((size,))

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        act, gate, squash = self.functions
        candidate, *gates = jnp.split(inputs[0].rows, 4, axis=1)
        before = inputs[1].rows

        def opened(at: int, cell: jax.Array) -> jax.Array:
            if BIAS not in weights:
                return gate(gates[at])
            return gate(gates[at] + jnp.split(weights[BIAS], 3, axis=1)[at] * cell)

        cell = act(candidate) * opened(0, before) + before * opened(1, before)
        return Value(opened(2, cell) * squash(cell), extras={"state": cell})


def gru_step(
    input: Layer,
    output_mem: Layer,
    size: int | None = None,
    act: str = "tanh",
    name: str | None = None,
    *,
    gate_act: str = "sigmoid",
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
) -> Layer:
    """A GRU's next state. `input` holds the update gate's, reset gate's and candidate's shares."""
    inputs = [one_layer(input), one_layer(output_mem, "output_mem")]
    conf = _start_cell("gru_step", inputs, size, act, gate_act, name)
    return finish(conf, inputs, "gru_step", {"w0": param_attr}, bias_attr)


@layer_kind("gru_step")
class GruStep(_Cell):
    """[u, r] = gate([x_u, x_r] + h' W_g); h = (1 - u) h' + u act(x_c + (r h') W_c).

    The weight's values are those of W_g [size, 2 size], followed by those of W_c [size, size].
    """

    def setup(self) -> Spec:
        size = self.state_size(3)
        self.functions = [
            inner_activation(self, field) for field in ("active_type", "active_gate_type")
        ]
        self.weights["w0"] = Weight((size, 3 * size), std=size**-0.5)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, 3 * size))
        return Spec((size,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        (act, gate), size = self.functions, self.output.size
        x, before = inputs[0].rows, inputs[1].rows
        if BIAS in weights:
            x += weights[BIAS]
        of_gates, of_candidate = jnp.split(weights["w0"].reshape(-1), [2 * size * size])
        gates = gate(x[:, : 2 * size] + before @ of_gates.reshape(size, -1))
        update, reset = jnp.split(gates, 2, axis=1)
        candidate = act(x[:, 2 * size :] + (reset * before) @ of_candidate.reshape(size, size))
        return (1 - update) * before + update * candidate


def get_output(input: Layer, arg_name: str, name: str | None = None) -> Layer:
    """A further output of a layer, such as the "state" of `lstm_step`."""
    extras = one_layer(input)._kind.extras
    conf = start("get_output", name, [input])
    conf.inputs[0].input_layer_argument = one_of("arg_name", arg_name, extras)
    return finish(conf, [input], "get_output_layer")


@layer_kind("get_output")
class GetOutput(LayerKind):
    """The output that its input's `input_layer_argument` names."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        if not self.conf.inputs[0].input_layer_argument:
            raise self.error("needs an input_layer_argument, to say which output it reads.")
        return self.inputs[0]

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        return inputs[0]
