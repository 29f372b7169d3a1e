"""Scans of the libraries' cells get the recurrent kernel, and those that only look alike do not."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.nn import sigmoid

from tests.backend.native.references import Draw
from tests.backend.patterns.comparing import compare, names, needs_kernels

pytestmark = needs_kernels

# As many samples as units, so that no shape shows a transposition that was missed.
SIZE, STEPS, INPUTS = 5, 4, 3
X = Draw(0).array(SIZE, STEPS, INPUTS)


def linen(cell, **options):
    net = nn.RNN(cell(SIZE), return_carry=True, **options)
    return net.apply, jax.eval_shape(net.init, jax.random.key(0), X)


def in_nnx(cell):
    net = nnx.RNN(cell(INPUTS, SIZE, rngs=nnx.Rngs(0)))
    graph, weights, rest = nnx.split(net, nnx.Param, ...)
    return lambda weights, x: nnx.merge(graph, weights, rest, copy=True)(x), weights


def equinox(kind):
    def one(cell, x):
        def step(state, row):
            state = cell(row, state)
            return state, state

        start = jnp.ones(SIZE)
        return jax.lax.scan(step, (start, -start) if kind is eqx.nn.LSTMCell else start, x)

    return jax.vmap(one, (None, 0)), jax.eval_shape(
        lambda: kind(INPUTS, SIZE, key=jax.random.key(0))
    )


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, d: (d.clip(-0.05, 0.05),))


@jax.custom_batching.custom_vmap
def unmappable(x):
    return x


@unmappable.def_vmap
def refuse(*_):
    raise ValueError("It takes one step at a time.")


def noise(row):
    key = jax.random.key(row.argmax(), impl="rbg")
    return jax.random.uniform(key, row.shape)


INPUT_CHANGES = {"unmappable": lambda row: unmappable(row.argmax()) + row, "rbg noise": noise}


def by_hand(change=""):
    def run(weights, x):
        def step(state, row):
            h, c = state
            row = INPUT_CHANGES.get(change, lambda row: row)(row)
            w = clipping(weights["w"]) if change == "clipped gradient" else weights["w"]
            joined = jnp.concatenate([row, c if change == "mixes c" else h], axis=1)
            i, a, f, o = jnp.split(joined @ w + weights["b"][None], 4, axis=1)
            i = i.T if change == "transposed gate" else i
            f = f + c if change == "peephole" else f + 1
            new = sigmoid(f) * c + sigmoid(i) * (
                jax.nn.relu(a) if change == "relu" else jnp.tanh(a)
            )
            h = sigmoid(o) * jnp.tanh(c if change == "old memory" else new)
            return (h, new), (2 * h if change == "other output" else h, row.sum())

        return jax.lax.scan(step, tuple(weights["start"]), x.swapaxes(0, 1), reverse=True)

    shapes = {"w": (INPUTS + SIZE, 4 * SIZE), "b": (4 * SIZE,), "start": (2, SIZE, SIZE)}
    return run, {name: np.zeros(shape) for name, shape in shapes.items()}


CELLS = {
    "linen LSTM": partial(linen, nn.LSTMCell),
    "linen optimized LSTM": partial(linen, nn.OptimizedLSTMCell, reverse=True),
    "linen GRU": partial(linen, nn.GRUCell),
    "NNX LSTM": partial(in_nnx, nnx.OptimizedLSTMCell),
    "NNX GRU": partial(in_nnx, nnx.GRUCell),
    "Equinox LSTM": partial(equinox, eqx.nn.LSTMCell),
    "Equinox GRU": partial(equinox, eqx.nn.GRUCell),
    "by hand": by_hand,
}


def kernels_of(function, weights):
    draw = Draw(1)
    return names(compare(function, jax.tree.map(lambda it: draw.array(*it.shape) / 2, weights), X))


@pytest.mark.parametrize("name", CELLS)
def test_a_scan_of_a_cell_becomes_one_kernel(name):
    assert kernels_of(*CELLS[name]()) == ["Recurrence"]


@pytest.mark.parametrize(
    "change",
    [
        *("mixes c", "transposed gate", "peephole", "relu", "old memory", "other output"),
        *("clipped gradient", *INPUT_CHANGES),
    ],
)
def test_any_other_scan_stays(change):
    assert not kernels_of(*by_hand(change))


def test_a_scan_may_carry_a_token():
    def total(x):
        start = jax.lax.create_token(), x[0]
        return jax.lax.scan(lambda it, row: ((it[0], it[1] + row), None), start, x)[0][1]

    assert not compare(total, X)
