"""An LSTM or a GRU along whole sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import is_on_one_cpu
from oarlock.backend.kernels.product import column_sums
from oarlock.backend.native.library import PLAIN, call, in_use
from oarlock.backend.native.primitive import Arrays, Kernel


class Equations(IntEnum):
    """What a step computes. `x` and `m = h @ w` have these parts side by side.

    Attributes:
        LSTM: The candidate, and the input, forget and output gates. `small` has those gates'
            peepholes, end to end.
        GRU_RESET_BEFORE: The update gate `u`, the reset gate `r` and the candidate, which is
            `a = tanh(x + (r * h) @ w)`. The output is `(1 - u) * h + u * a`.
        GRU_RESET_AFTER: The same parts, with `a = tanh(x + r * (m + small))` and the output
            `u * h + (1 - u) * a`, as in PyTorch and Flax.
    """

    LSTM = 0
    GRU_RESET_BEFORE = 1
    GRU_RESET_AFTER = 2


@dataclass(frozen=True)
class Recurrence(Kernel):
    """From `x` [rows, parts * size] and `w` [size, parts * size], the state after each row.

    The other operands may be None: `small`, the first `h` and `c` as [sequences, size], and the
    int32 `lengths`. A matrix and a bias or None may follow, which then project `x` to that width.
    The results are `h`, an LSTM's `c`, and the gates. Their padding rows are zero.

    Attributes:
        by_time: Whether the rows are [steps, sequences], and need no `lengths`. Otherwise the
            sequences lie end to end, and `longest` is a bound on their lengths.
    """

    cell: Equations
    sequences: int
    reverse: bool = False
    by_time: bool = False
    longest: int = 0

    @property
    def differentiated(self) -> int:  # type: ignore[override]
        return 2 if self.cell is Equations.LSTM else 1

    @property
    def keeps(self) -> tuple[int, ...]:
        return tuple(range(self.differentiated + 1))

    def plain(self, *operands: Any) -> Arrays:
        x, w, small, h, c, lengths, projection, bias = _all_of(operands)
        rows = self._rows_by_step(len(x), lengths)

        def step(state: Arrays, taken: Any) -> tuple[Arrays, Arrays]:
            given = jnp.take(x, taken, axis=0, mode="fill", fill_value=0)
            if projection is not None:
                given = given @ projection + (0 if bias is None else bias[None])
            results = _step(self.cell, given, w, small, *state)
            return results[:-1], results

        zeros = jnp.zeros((self.sequences, len(w)), x.dtype)
        start: Arrays = [zeros if each is None else each for each in (h, c)[: self.differentiated]]
        return [
            jnp.zeros((len(x), each.shape[2]), x.dtype).at[rows].set(each, mode="drop")
            for each in jax.lax.scan(step, start, rows)[1]
        ]

    def forward(self, *operands: Any) -> Arrays:
        rows, size = len(operands[0]), len(operands[1])
        shapes = [*[(rows, size)] * self.differentiated, (rows, 4 * size)]
        return call("recurrence", shapes, _all_of(operands), self._settings(operands))

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        x, w, _, h, c, _, projection, _ = _all_of(operands)
        (*states, gates), (size, width) = kept, w.shape
        projects, has_peepholes = projection is not None, self.cell is Equations.LSTM and wanted[2]
        factors = size + (x.shape[1] + 1 if projects else 0)
        shapes = [gates.shape, (len(x), factors), (factors, width)]
        optional = x if projects and wanted[0] else None, states[0] if has_peepholes else None, h, c
        shapes += [None if each is None else each.shape for each in optional]
        given = gates, x if projects else None, *_all_of(operands)[1:], *states, *d
        d_sums, _, d_weights, d_x, c_before, d_h, d_c = call(
            "recurrence_backward", shapes, given, self._settings(operands), in_place=True
        )
        d_small = None
        if has_peepholes:
            d_small = column_sums(d_sums[:, size:] * jnp.hstack([c_before, c_before, states[1]]))
        elif wanted[2]:
            d_small = column_sums(d_sums[:, width:])
        found = [d_x if projects else d_sums[:, :width], d_weights[:size], d_small, d_h, d_c, None]
        return [*found, d_weights[size:-1], d_weights[-1]][: len(operands)]

    def _settings(self, operands: Arrays) -> tuple[int, ...]:
        x, w, *_, projection, _ = _all_of(operands)
        inputs = 0 if projection is None else len(projection)
        return self.cell, self.reverse, self.by_time, self.sequences, len(w), inputs, len(x)

    def _rows_by_step(self, rows: int, lengths: Any) -> Any:
        """[steps, sequences]. The number of rows stands for none."""
        longest = rows // self.sequences if self.by_time else self.longest
        lengths = jnp.full((1, self.sequences), longest) if lengths is None else lengths[None]
        turns = jnp.arange(longest)[:, None]
        steps = lengths - 1 - turns if self.reverse else turns
        if self.by_time:
            taken = steps * self.sequences + jnp.arange(self.sequences)[None]
        else:
            taken = jnp.cumsum(lengths, axis=1) - lengths + steps
        return jnp.where(turns < lengths, taken, rows)


def _all_of(operands: Arrays) -> Arrays:
    return [*operands, None, None][:8]


def suits_recurrence(*arrays: Any) -> bool:
    """Whether the native kernel would run on these, so that it beats a loop of their own."""
    is_native = is_on_one_cpu(*arrays) and in_use() != PLAIN
    has_sizes = all(type(length) is int and length for each in arrays for length in each.shape)
    return is_native and has_sizes and all(each.dtype == jnp.float32 for each in arrays)


def _step(cell: Equations, x: Any, w: Any, small: Any, h: Any, c: Any = None) -> Arrays:
    size, sigmoid = len(w), jax.nn.sigmoid
    if cell is Equations.LSTM:
        a, i, f, o = jnp.split(x + h @ w, 4, axis=1)
        to_i, to_f, to_o = (0, 0, 0) if small is None else small.reshape(3, 1, size)
        a, i, f = jnp.tanh(a), sigmoid(i + to_i * c), sigmoid(f + to_f * c)
        c = a * i + c * f
        o = sigmoid(o + to_o * c)
        return [o * jnp.tanh(c), c, jnp.hstack([a, i, f, o])]
    update, reset = jnp.split(sigmoid(x[:, : 2 * size] + h @ w[:, : 2 * size]), 2, axis=1)
    if cell is Equations.GRU_RESET_BEFORE:
        inner = reset * h
        a = jnp.tanh(x[:, 2 * size :] + inner @ w[:, 2 * size :])
        h = (1 - update) * h + update * a
    else:
        inner = h @ w[:, 2 * size :] + (0 if small is None else small[None])
        a = jnp.tanh(x[:, 2 * size :] + reset * inner)
        h = update * h + (1 - update) * a
    return [h, jnp.hstack([update, reset, a, inner])]
