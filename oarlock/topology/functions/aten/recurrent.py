"""Recurrent layers over whole sequences, as scans. Torch would decompose them step by step."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.backend.kernels.recurrent import Equations, Recurrence, suits_recurrence
from oarlock.topology.functions.aten.products import linear
from oarlock.topology.functions.aten.random import dropped
from oarlock.topology.functions.aten.registry import operator, refuse

State = tuple[Array, ...]
Cell = Callable[[Array, Array, State], State]
"""The next state, from the projections of the input and of the last output, and the last state."""

refuse(
    "a packed sequence's shape depends on the lengths in the batch, so pass the padded batch",
    "_pack_padded_sequence",
    *(f"{each}.data" for each in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
)


def _lstm(x: Array, h: Array, state: State) -> State:
    entry, forget, new, output = jnp.split(x + h, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(entry) * jnp.tanh(new)
    return jax.nn.sigmoid(output) * jnp.tanh(cell), cell


def _gru(x: Array, h: Array, state: State) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        jnp.split(x, 3, -1),
        jnp.split(h, 3, -1),
    )
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (new + jax.nn.sigmoid(x_update + h_update) * (state[0] - new),)


def _direction(
    cell: Cell,
    x: Array,
    start: State,
    weights: Sequence[Array],
    has_biases: bool,
    reverse: bool,
    mask: Array | None,
) -> tuple[State, Array]:
    w_input, w_hidden, *rest = weights
    b_input, b_hidden, *projection = rest if has_biases else (None, None, *rest)
    if cell in (_lstm, _gru) and not projection and suits_recurrence(x, *start, *weights):
        return _natively(x, start, w_input, w_hidden, b_input, b_hidden, reverse, mask)

    def step(state: State, given: tuple[Array, Array | None]) -> tuple[State, Array]:
        projected, is_real = given
        output, *others = cell(projected, linear(state[0], w_hidden, b_hidden), state)
        output = linear(output, *projection) if projection else output
        after = output, *others
        if is_real is not None:
            after = jax.tree.map(partial(jnp.where, is_real[:, None]), after, state)
        return after, output

    return lax.scan(step, start, (linear(x, w_input, b_input), mask), reverse=reverse)


def _natively(
    x: Array,
    start: State,
    w_input: Array,
    w_hidden: Array,
    b_input: Array | None,
    b_hidden: Array | None,
    reverse: bool,
    mask: Array | None,
) -> tuple[State, Array]:
    (steps, samples, _), size, is_lstm = x.shape, w_hidden.shape[1], len(start) == 2

    def in_order(weight: Array) -> Array:
        parts = jnp.split(weight, len(weight) // size)
        return jnp.concatenate([parts[at] for at in ((2, 0, 1, 3) if is_lstm else (1, 0, 2))])

    bias = small = None
    if b_input is not None and b_hidden is not None:
        if not is_lstm:
            b_hidden, small = b_hidden.at[2 * size :].set(0), b_hidden[2 * size :]
        bias = in_order(b_input + b_hidden)
    rows = linear(x.reshape(steps * samples, -1), in_order(w_input), bias)
    lengths = jnp.full(samples, steps, jnp.int32) if mask is None else mask.sum(0, jnp.int32)
    equations = Equations.LSTM if is_lstm else Equations.GRU_RESET_AFTER
    kernel = Recurrence(equations, samples, reverse, by_time=True)
    *found, _ = kernel(rows, in_order(w_hidden).T, small, *(*start, None)[:2], lengths)
    states, last = [it.reshape(steps, samples, size) for it in found], 0 if reverse else lengths - 1
    ends = (
        jnp.where(lengths[:, None] > 0, each[last, jnp.arange(samples)], first)
        for each, first in zip(states, start, strict=True)
    )
    return tuple(ends), states[0]


def _layers(
    cell: Cell,
    input: Array,
    hx: Array | Sequence[Array],
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    key: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, ...]:
    """`mask` is [steps, samples], and false after a sequence's end, where its state stays."""
    starts = hx if isinstance(hx, Sequence) else [hx]
    directions = 1 + bidirectional
    each = len(params) // (num_layers * directions)
    x, ends = input.swapaxes(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        if layer and train and key is not None:
            x = dropped(x, dropout, jax.random.fold_in(key, layer))
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            start, weights = tuple(part[at] for part in starts), params[at * each : (at + 1) * each]
            end, output = _direction(
                cell, x, start, weights, has_biases, bool(at % directions), mask
            )
            ends.append(end)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*ends, strict=True))


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: (jnp.tanh(x + h),),
    "rnn_relu": lambda x, h, _: (jax.nn.relu(x + h),),
}
for _name, _cell in _CELLS.items():
    operator(f"{_name}.input", whole=True, random=True)(partial(_layers, _cell))
