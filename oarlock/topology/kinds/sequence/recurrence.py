"""Running a step function along packed sequences, with little work spent on padding.

The sequences are laid end to end in a few lanes, and the loop stops where the fullest lane does.
JAX cannot differentiate a loop of unknown length, so the backward pass is written out here. That
also lets each recurrent matrix get its gradient from one large product after the loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from oarlock.backend.cpu.products import summed_outer
from oarlock.backend.cpu.rows import rows_or_zeros
from oarlock.backend.cpu.stages import apart
from oarlock.backend.device import is_cpu, is_exporting
from oarlock.topology.inputs.ragged import Level, along

State = tuple[jax.Array, ...]

Mix = Callable[[jax.Array], jax.Array]
"""Its k-th call within a step gives the next columns of x, plus its argument @ matrix k."""

Step = Callable[[jax.Array, State, Mix, Any], State]
"""`step(x, state, mix, small)` is the next state, row by row. `small` holds any other weights.

It must close over no traced value, and read the columns that `mix` covers through `mix` alone.
"""


class Schedule(NamedTuple):
    """Which row each lane takes at each turn of the loop. The number of rows stands for none.

    Attributes:
        rows: [a bound on the turns, lanes].
        before: For each row, the one whose state it starts from.
        turns: The number of turns that have work.
        valid: For each row, whether it is real.
    """

    rows: jax.Array
    before: jax.Array
    turns: jax.Array
    valid: jax.Array


def schedule(level: Level, *, reverse: bool = False) -> Schedule:
    """Plan a walk along each sequence of `level`."""
    lengths = jnp.asarray(level.lengths, jnp.int32)
    lanes = min(len(lengths), -(-level.capacity // level.longest)) if is_cpu() else len(lengths)
    # On an accelerator a turn costs the same however wide it is, so fewer turns are better.
    if lanes == len(lengths):
        bound, turns = level.longest, lengths.max()
        lane, first = jnp.arange(lanes), jnp.zeros_like(lengths)
    else:
        bound = level.capacity // lanes + level.longest
        lane, first, turns = _share_lanes(lengths, lanes)

    row, steps = jnp.arange(level.capacity, dtype=jnp.int32), level.positions
    if reverse:
        steps = level.spread(lengths) - 1 - steps
    turn = jnp.where(level.valid, level.spread(first) + steps, bound)
    rows = jnp.full((bound, lanes), level.capacity, jnp.int32)
    rows = rows.at[turn, level.spread(lane)].set(row, mode="drop")
    before = jnp.where(level.valid & (steps > 0), row + (1 if reverse else -1), level.capacity)
    return Schedule(rows, before, turns, level.valid)


def _share_lanes(lengths: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each sequence's lane and first turn, and the turns in all. Long ones choose first."""

    def place(used: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        lane = used.argmin().astype(jnp.int32)
        return used + jnp.where(jnp.arange(lanes) == lane, length, 0), jnp.stack([lane, used.min()])

    order = jnp.argsort(-lengths)
    used, places = jax.lax.scan(place, jnp.zeros(lanes, jnp.int32), lengths[order])
    lane, first = places[jnp.argsort(order)].T
    return lane, first, used.max()


def walk(
    step: Step,
    widths: Sequence[int],
    plan: Schedule,
    x: jax.Array,
    matrices: Sequence[jax.Array] = (),
    small: Any = (),
) -> State:
    """The state after each row, as arrays of these `widths`. It is zero before each sequence."""
    states: State = (_scan if is_exporting() else _walk)(
        step, tuple(widths), plan, x, tuple(matrices), small
    )
    return states


class _Mixer:
    """The `mix` of one step. With `replay`, `x` holds the sums, and only their gradient is new."""

    def __init__(self, x: jax.Array, matrices: State, *, replay: bool = False) -> None:
        self.x, self.matrices, self.replay = x, matrices, replay
        self.factors: list[jax.Array] = []
        self.sums: list[jax.Array] = []

    def __call__(self, factor: jax.Array) -> jax.Array:
        at = len(self.sums)
        part, matrix = self.x[:, _columns(self.matrices, at)], self.matrices[at]
        self.factors.append(factor)
        if self.replay:
            self.sums.append(_with_gradient_of(part, part + factor @ matrix))
        else:
            # Merged with the gates, this sum would keep their loop from being vectorised.
            self.sums.append(apart(jnp.add)(part, factor @ matrix))
        return self.sums[-1]

    def mixed(self) -> jax.Array:
        """`x`, with the sums in place of the columns that went into them."""
        return jnp.hstack([*self.sums, self.x[:, sum(each.shape[1] for each in self.sums) :]])


def _columns(matrices: State, at: int) -> slice:
    first = sum(matrix.shape[1] for matrix in matrices[:at])
    return slice(first, first + matrices[at].shape[1])


@jax.custom_jvp
def _with_gradient_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _write(arrays: Any, rows: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda a, value: a.at[rows].set(value, mode="drop"), arrays, values)


def _turn(plan: Schedule, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each lane's row, and the row before it."""
    rows = plan.rows[turn]
    return rows, jnp.take(plan.before, rows, mode="fill", fill_value=len(plan.before))


def _kept(state: State, goes_on: jax.Array) -> State:
    # A product with 0 would let one sample's NaN into the next in its lane.
    return tuple(jnp.where(along(goes_on, each), each, 0) for each in state)


def _zeros(rows: int, widths: Sequence[int], like: jax.Array) -> State:
    return tuple(jnp.zeros((rows, width), like.dtype) for width in widths)


def _forward(
    step: Step, widths: Sequence[int], plan: Schedule, x: jax.Array, matrices: State, small: Any
) -> tuple[State, Any]:
    """One array holds each row's input, then its sums, and in the backward pass its gradient."""

    def turn(
        at: jax.Array, carry: tuple[State, State, jax.Array]
    ) -> tuple[State, State, jax.Array]:
        state, states, mixed = carry
        rows, before = _turn(plan, at)
        mix = _Mixer(rows_or_zeros(mixed, rows), matrices)
        state = step(mix.x, _kept(state, before < len(x)), mix, small)
        return state, _write(states, rows, state), _write(mixed, rows, mix.mixed())

    (real,) = _kept((x,), plan.valid)
    start = _zeros(plan.rows.shape[1], widths, x), _zeros(len(x), widths, x), real
    _, states, mixed = jax.lax.fori_loop(0, plan.turns, turn, start)
    return states, (plan, mixed, matrices, small, states)


def _scan(
    step: Step, widths: Sequence[int], plan: Schedule, x: jax.Array, matrices: State, small: Any
) -> State:
    """For one sequence a lane. Other runtimes would copy a whole array for each turn's write."""

    def turn(state: State, rows: jax.Array) -> tuple[State, State]:
        state = step(rows, state, _Mixer(rows, matrices), small)
        return state, state

    start = _zeros(plan.rows.shape[1], widths, x)
    stacked = jax.lax.scan(turn, start, jnp.take(x, plan.rows, axis=0, mode="clip"))[1]
    numbers = jnp.arange(plan.rows.size, dtype=jnp.int32)
    places = jnp.zeros(len(x), jnp.int32).at[plan.rows.ravel()].set(numbers, mode="drop")
    return tuple(jnp.take(e.reshape(-1, e.shape[2]), places, axis=0, mode="clip") for e in stacked)


def _backward(step: Step, widths: Sequence[int], saved: Any, d_states: State) -> tuple[Any, ...]:
    plan, mixed, matrices, small, states = saved
    # Otherwise XLA would transpose them at every turn.
    turned = [apart(jnp.transpose)(each) for each in matrices]

    def turn(done: jax.Array, carry: tuple[State, jax.Array, Any]) -> tuple[State, jax.Array, Any]:
        d_state, d_x, d_small = carry
        rows, before = _turn(plan, plan.turns - 1 - done)

        def again(x: jax.Array, state: State, small: Any) -> State:
            return step(x, state, _Mixer(x, tuple(each.T for each in turned), replay=True), small)

        _, pull_back = jax.vjp(
            again, rows_or_zeros(d_x, rows), rows_or_zeros(states, before), small
        )
        d_rows, d_state, more = pull_back(
            tuple(
                later if isinstance(own, SymbolicZero) else later + rows_or_zeros(own, rows)
                for later, own in zip(d_state, d_states, strict=True)
            )
        )
        d_small = jax.tree.map(jnp.add, d_small, more)
        return _kept(d_state, before < len(mixed)), _write(d_x, rows, d_rows), d_small

    zeros = _zeros(plan.rows.shape[1], widths, mixed)
    start = zeros, mixed, jax.tree.map(jnp.zeros_like, small)
    _, d_x, d_small = jax.lax.fori_loop(0, plan.turns, turn, start)

    mix = _Mixer(mixed, matrices, replay=True)
    step(mixed, rows_or_zeros(states, plan.before), mix, small)
    d_matrices = (
        summed_outer(each, d_x[:, _columns(matrices, at)]) for at, each in enumerate(mix.factors)
    )
    return None, d_x, tuple(d_matrices), d_small


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _walk(
    step: Step, widths: Sequence[int], plan: Schedule, x: jax.Array, matrices: State, small: Any
) -> State:
    return _forward(step, widths, plan, x, matrices, small)[0]


def _forward_of_marked(step: Step, widths: Sequence[int], *marked: Any) -> tuple[State, Any]:
    """JAX marks the arguments of a rule that asks which cotangents are zero."""
    return _forward(step, widths, *jax.tree.map(lambda each: each.value, marked))


_walk.defvjp(_forward_of_marked, _backward, symbolic_zeros=True)
