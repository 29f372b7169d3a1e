"""The recurrent kernel against one sequence at a time in float64, for every instruction set."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

from oarlock.backend.kernels.recurrent import Equations, Recurrence
from oarlock.backend.native import library
from tests.backend.native.references import Draw, assert_close

pytestmark = pytest.mark.skipif(not any(library.available()), reason="no kernels are built")

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", "4")))


def step(equations, w, small, h, c, x):
    n = len(w)
    if equations is Equations.LSTM:
        (a, i, f, o), peep = (x + h @ w).reshape(4, n), small.reshape(3, n)
        c = sigmoid(i + peep[0] * c) * jnp.tanh(a) + sigmoid(f + peep[1] * c) * c
        return sigmoid(o + peep[2] * c) * jnp.tanh(c), c
    u, r = sigmoid(x + h @ w).reshape(3, n)[:2]
    if equations is Equations.GRU_RESET_BEFORE:
        return h + u * (jnp.tanh(x + (r * h) @ w)[2 * n :] - h), c
    a = jnp.tanh(x[2 * n :] + r * ((h @ w)[2 * n :] + small))
    return a + u * (h - a), c


def reference(kernel, lengths, x, w, small, h, c, projection=None, bias=None):
    """One long scan through all the sequences, which starts afresh at each one's first row."""
    count, size = kernel.sequences, len(w)
    x = x if projection is None else x @ projection
    x = x if bias is None else x + bias[None]
    places = []
    for number, length in enumerate(lengths):
        steps = np.arange(length)[:: -1 if kernel.reverse else 1]
        rows = steps * count + number if kernel.by_time else steps + sum(lengths[:number])
        places += [(row, number, at == 0) for at, row in enumerate(rows)]
    rows, numbers, is_first = np.array(places).T
    h, c = (jnp.zeros((count, size)) if each is None else each for each in (h, c))
    small = jnp.zeros(size * (3 if kernel.differentiated == 2 else 1)) if small is None else small

    def turn(state, given):
        state = [jnp.where(given[0], *pair) for pair in zip(given[1:3], state, strict=True)]
        return (step(kernel.cell, w, small, *state, given[3]),) * 2

    found = jax.lax.scan(turn, (h[0], c[0]), (is_first, h[numbers], c[numbers], x[rows]))[1]
    return [jnp.zeros((len(x), size)).at[rows].set(it) for it in found[: kernel.differentiated]]


def drawn(equations, seed):
    draw = Draw([seed, equations])
    count, size, longest = draw.number(1, 150), draw.number(1, 150), draw.number(2, 12)
    kernel = Recurrence(equations, count, draw.flag(), bool(seed % 2), longest)
    lengths = draw.random.integers(0, longest + 1, count, np.int32)
    lengths[-1] = longest
    parts, is_lstm = 2 + kernel.differentiated, equations is Equations.LSTM
    small = (
        None if equations is Equations.GRU_RESET_BEFORE else draw.maybe(size * (1 + 2 * is_lstm))
    )
    x, w = draw.array(count * longest, parts * size), draw.array(size, parts * size) * size**-0.5
    operands = x, w, small, draw.maybe(count, size), draw.maybe(count, size) if is_lstm else None
    if seed % 4 > 1:
        x = draw.array(len(x), inputs := draw.number(1, 200))
        projection = draw.array(inputs, parts * size) * inputs**-0.5
        operands = x, *operands[1:], projection, draw.maybe(parts * size)
    return kernel, lengths, operands, list(draw.array(kernel.differentiated, len(x), size))


def with_gradients(function, operands, d):
    results, backward = jax.vjp(function, *operands)
    return jax.tree.leaves([results, backward(d)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("equations", Equations)
def test_states_and_gradients_equal_those_of_one_sequence_at_a_time(equations, seed):
    kernel, lengths, operands, d = drawn(equations, seed)
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, (operands, d))
        run = jax.jit(lambda *it: with_gradients(lambda *it: reference(kernel, lengths, *it), *it))
        expected = jax.device_get(run(*wide))

    def check(function):
        def states(*given):
            return function(*given[:5], lengths, *given[5:])[:-1]

        assert_close(jax.jit(lambda *it: with_gradients(states, *it))(operands, d), expected)

    check(kernel.plain)
    for instruction_set in library.available():
        with library.using(instruction_set):
            check(kernel)


def test_a_nan_stays_in_its_sequence_and_padding_is_never_read():
    x, w = np.ones((8, 20), "f"), np.full((5, 20), 0.1, "f")
    x[1, 3] = x[6:] = np.nan
    h, *_ = Recurrence(Equations.LSTM, 2, longest=4)(x, w, None, None, None, np.int32([3, 3]))
    assert np.isnan(h).any(axis=1).tolist() == [False, True, True, *[False] * 5]


def test_wrong_shapes_are_an_error_and_wrong_lengths_touch_no_other_memory():
    kernel, (x, w) = Recurrence(Equations.LSTM, 2, longest=4), np.ones((2, 5, 20), "f")
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrong shape"):
        jax.block_until_ready(kernel(x[:, :19], w, None, None, None, np.int32([1, 1])))
    found, expected = (kernel(x, w, *[None] * 3, np.int32(n)) for n in ([-9, 2**30], [0, 5]))
    np.testing.assert_array_equal(found[0], expected[0])


def test_vmap_and_a_second_derivative_take_the_plain_way():
    kernel, lengths = Recurrence(Equations.GRU_RESET_BEFORE, 2, longest=3), np.int32([3, 2])
    xs, w = Draw(0).array(2, 6, 12), Draw(1).array(4, 12) / 2

    def curvatures(states):
        def total(w, x):
            return jnp.sin(states(x, w, None, None, None)[0]).sum()

        def curvature(x):
            return jax.grad(lambda w: jnp.square(jax.grad(total)(w, x)).sum())(w)

        return jax.jit(jax.vmap(curvature))(xs)

    found = curvatures(lambda *given: kernel(*given, lengths))
    assert_close(found, curvatures(lambda *given: reference(kernel, lengths, *given)))
