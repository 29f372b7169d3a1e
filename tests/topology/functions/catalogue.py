"""Every public layer of Linen, NNX and Equinox, and the libraries' transforms, as small blocks.

A block maps a batch of shape [samples, 4, 4] to an array. The key of a block starts with the name
of the library's class or function that it is about.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


def ids_of(x):
    return x.argmax(-1)


# Linen: block(x, train) is called inside a compact method.


class Noisy(nn.Module):
    """One step with parameters, statistics and dropout."""

    train: bool

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.train, momentum=0.5)(nn.Dense(4, use_bias=False)(x))
        return nn.Dropout(0.4, deterministic=not self.train)(jnp.tanh(x))


class NoisyStep(Noisy):
    def __call__(self, carry, x):
        return (y := super().__call__(x + carry)), y


class Streams(nn.Module):
    """Equal keys for two streams would cancel."""

    @nn.compact
    def __call__(self, x):
        first, second = (jax.random.normal(self.make_rng(name), x.shape) for name in ("a", "b"))
        return x * (1 + first - second)


class Asking(nn.Module):
    """It tells the mode from what `apply` was given."""

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.5)(x**2)
        return nn.Dropout(0.4, deterministic=not self.has_rng("dropout"))(x)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "x", x)
        self.sow("losses", "listed", (x**2).mean())
        self.sow("losses", "summed", jnp.abs(x).mean(), jnp.add, lambda: 0.0)
        return x


class Counting(nn.Module):
    """It assigns to a collection in both modes, as a decoder's cache does."""

    @nn.compact
    def __call__(self, x):
        count = self.variable("cache", "count", jnp.zeros, ())
        count.value += 1
        return x * count.value


_SPLIT = {"params": True, "dropout": True}
_STACKED = {"params": 0, "batch_stats": 0}


def _linen_rnn(cell):
    return lambda x, train: nn.RNN(cell(3))(x)


def _linen_attention(kind):
    return lambda x, train: kind(2, dropout_rate=0.3, deterministic=not train)(x)


def _scanned(split, x, train):
    rngs = {"params": True, "dropout": split}
    scan = nn.scan(NoisyStep, variable_axes=_STACKED, split_rngs=rngs, in_axes=1, out_axes=1)
    return scan(train)(x[:, 0], x)[1]


def _mapped(x, train):
    mapped = nn.vmap(Noisy, variable_axes=_STACKED, split_rngs=_SPLIT, in_axes=1, out_axes=1)
    return mapped(train)(x)


def _mapped_dropout(x, train):
    mapped = nn.vmap(nn.Dropout, split_rngs={"dropout": True}, in_axes=1, out_axes=1)
    return mapped(0.5, deterministic=not train)(x)


def _shared(x, train):
    layer = Noisy(train)
    return layer(layer(x))


JittedNoisy = nn.jit(Noisy)

LINEN = {
    "BatchNorm": lambda x, train: nn.BatchNorm(not train, momentum=0.5)(x),
    "Bidirectional": lambda x, train: nn.Bidirectional(
        nn.RNN(nn.GRUCell(3)), nn.RNN(nn.SimpleCell(2))
    )(x),
    "Conv": lambda x, train: nn.Conv(3, 2)(x),
    "ConvLocal": lambda x, train: nn.ConvLocal(3, 2)(x),
    "ConvLSTMCell": lambda x, train: nn.RNN(nn.ConvLSTMCell(2, (2,)))(x[..., None]),
    "ConvTranspose": lambda x, train: nn.ConvTranspose(3, 2)(x),
    "Dense": lambda x, train: nn.Dense(3)(x),
    "Dense, partitioned": lambda x, train: nn.Dense(
        3, kernel_init=nn.with_logical_partitioning(nn.initializers.normal(), ("in", "out"))
    )(x),
    "DenseGeneral": lambda x, train: nn.DenseGeneral((2, 3), (1, 2))(x),
    "Dropout": lambda x, train: nn.Dropout(0.4, deterministic=not train)(x),
    "Dropout, named": lambda x, train: nn.Dropout(0.4, rng_collection="a")(x, not train),
    "Einsum": lambda x, train: nn.Einsum((4, 3), "bti,io->bto")(x),
    "Embed": lambda x, train: (table := nn.Embed(4, 4)).attend(table(ids_of(x)) + x),
    "GroupNorm": lambda x, train: nn.GroupNorm(2)(x),
    "GRUCell": _linen_rnn(nn.GRUCell),
    "InstanceNorm": lambda x, train: nn.InstanceNorm()(x),
    "LayerNorm": lambda x, train: nn.LayerNorm()(x),
    "LSTMCell": _linen_rnn(nn.LSTMCell),
    "MGUCell": _linen_rnn(nn.MGUCell),
    "MultiHeadAttention": _linen_attention(nn.MultiHeadAttention),
    "MultiHeadDotProductAttention": _linen_attention(nn.MultiHeadDotProductAttention),
    "OptimizedLSTMCell": _linen_rnn(nn.OptimizedLSTMCell),
    "PReLU": lambda x, train: nn.PReLU()(x),
    "RMSNorm": lambda x, train: nn.RMSNorm()(x),
    "RNN": lambda x, train: nn.RNN(nn.SimpleCell(3), reverse=True)(x),
    "SelfAttention": _linen_attention(nn.SelfAttention),
    "Sequential": lambda x, train: nn.Sequential([nn.Dense(3), jnp.tanh, Noisy(train)])(x),
    "SimpleCell": _linen_rnn(nn.SimpleCell),
    "SpectralNorm": lambda x, train: nn.SpectralNorm(nn.Dense(3))(x, update_stats=train),
    "WeightNorm": lambda x, train: nn.WeightNorm(nn.Dense(3))(x),
    "scan": partial(_scanned, True),
    "scan, with one mask": partial(_scanned, False),
    "vmap": _mapped,
    "vmap, of dropout alone": _mapped_dropout,
    "remat": lambda x, train: nn.remat(Noisy)(train)(x),
    "remat_scan": lambda x, train: nn.remat_scan(Noisy, lengths=(2, 1))(train)(x),
    "jit": lambda x, train: JittedNoisy(train)(JittedNoisy(train)(x)),
    "make_rng": lambda x, train: Streams()(x) if train else x,
    "has_rng": lambda x, train: Asking()(x),
    "sow": lambda x, train: Sowing()(x),
    "variable": lambda x, train: Counting()(x),
    "shared": _shared,
}

_FP8 = "refused, since it sets its scales in the backward pass"
LINEN_EXCUSED = {
    "Module": "a base class",
    "RNNCellBase": "a base class",
    "Fp8DirectDotGeneralOp": _FP8,
    "Fp8DotGeneral": _FP8,
    "Fp8DotGeneralOp": _FP8,
    "Fp8Einsum": _FP8,
    "NANOOFp8DotGeneralOp": _FP8,
}


# NNX: block(rngs) makes a module, which is called on x.


class Calling(nnx.Module):
    """A module, and how to call it."""

    def __init__(self, inner, call):
        self.inner, self.call = inner, call

    def __call__(self, x):
        return self.call(self.inner, x)


def noisy(rngs):
    return nnx.Sequential(
        nnx.Linear(4, 4, use_bias=False, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
        jnp.tanh,
        nnx.Dropout(0.4, rngs=rngs),
    )


def _stack(rngs):
    return nnx.vmap(lambda key: noisy(nnx.Rngs(key)))(jax.random.split(rngs(), 2))


def _scan_layers(stack, x):
    return nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(stack, x)


def _nnx_rnn(cell):
    return lambda rngs: nnx.RNN(cell(4, 3, rngs=rngs))


def _tied(rngs):
    first, second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
    second.kernel = first.kernel
    return nnx.Sequential(first, (layer := noisy(rngs)), second, layer)


def _clipped(layer, x):
    layer.kernel[...] = jnp.clip(layer.kernel[...], -0.3, 0.3)
    return layer(x)


NNX = {
    "BatchNorm": lambda rngs: nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
    "Bidirectional": lambda rngs: nnx.Bidirectional(
        _nnx_rnn(nnx.GRUCell)(rngs), _nnx_rnn(nnx.SimpleCell)(rngs)
    ),
    "Conv": lambda rngs: nnx.Conv(4, 3, 2, rngs=rngs),
    "ConvTranspose": lambda rngs: nnx.ConvTranspose(4, 3, 2, rngs=rngs),
    "Dict": lambda rngs: Calling(nnx.Dict(a=noisy(rngs)), lambda layers, x: layers["a"](x)),
    "Dropout": lambda rngs: nnx.Dropout(0.4, rngs=rngs),
    "Dropout, named": lambda rngs: nnx.Dropout(0.4, rng_collection="a", rngs=nnx.Rngs(a=3)),
    "Einsum": lambda rngs: nnx.Einsum("bti,io->bto", (4, 3), (3,), rngs=rngs),
    "Embed": lambda rngs: Calling(
        nnx.Embed(4, 4, rngs=rngs), lambda table, x: table.attend(table(ids_of(x)) + x)
    ),
    "GroupNorm": lambda rngs: nnx.GroupNorm(4, 2, rngs=rngs),
    "GRUCell": _nnx_rnn(nnx.GRUCell),
    "InstanceNorm": lambda rngs: nnx.InstanceNorm(4, rngs=rngs),
    "LayerNorm": lambda rngs: nnx.LayerNorm(4, rngs=rngs),
    "Linear": lambda rngs: nnx.Linear(4, 3, rngs=rngs),
    "LinearGeneral": lambda rngs: nnx.LinearGeneral((4, 4), (2, 3), axis=(1, 2), rngs=rngs),
    "List": lambda rngs: Calling(nnx.List([noisy(rngs)]), lambda layers, x: layers[0](x)),
    "LoRA": lambda rngs: nnx.LoRA(4, 2, 3, base_module=nnx.Linear(4, 3, rngs=rngs), rngs=rngs),
    "LoRALinear": lambda rngs: nnx.LoRALinear(4, 3, lora_rank=2, rngs=rngs),
    "LSTMCell": _nnx_rnn(nnx.LSTMCell),
    "MultiHeadAttention": lambda rngs: nnx.MultiHeadAttention(
        2, 4, dropout_rate=0.3, decode=False, deterministic=False, rngs=rngs
    ),
    "OptimizedLSTMCell": _nnx_rnn(nnx.OptimizedLSTMCell),
    "PReLU": lambda rngs: nnx.PReLU(),
    "RMSNorm": lambda rngs: nnx.RMSNorm(4, rngs=rngs),
    "RNN": lambda rngs: nnx.RNN(nnx.SimpleCell(4, 3, rngs=rngs), reverse=True),
    "Sequential": noisy,
    "SimpleCell": _nnx_rnn(nnx.SimpleCell),
    "SpectralNorm": lambda rngs: nnx.SpectralNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs),
    "WeightNorm": lambda rngs: nnx.WeightNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs),
    "scan": lambda rngs: Calling(_stack(rngs), _scan_layers),
    "vmap": lambda rngs: Calling(
        _stack(rngs), nnx.vmap(lambda m, x: m(x), in_axes=(0, None), out_axes=1)
    ),
    "remat": lambda rngs: Calling(noisy(rngs), nnx.remat(lambda layer, x: layer(x))),
    "jit": lambda rngs: Calling(noisy(rngs), nnx.jit(lambda layer, x: layer(x))),
    "shared": _tied,
    "assigned": lambda rngs: Calling(nnx.Linear(4, 3, rngs=rngs), _clipped),
}

if hasattr(nnx, "RoPE"):  # Only in later releases of Flax.
    NNX["RoPE"] = lambda rngs: nnx.RoPE()

NNX_EXCUSED = {"Module": "a base class", "RNNCellBase": "a base class"}


# Equinox: block is (make(key), call(layer, x, key)), for one sample. A stateful layer has no call.


def _whole(layer, x, key):
    return layer(x)


def _by_row(layer, x, key):
    return jax.vmap(layer)(x)


def _with_axes(count):
    return lambda layer, x, key: layer(x.reshape({1: (4, 4), 2: (1, 4, 4), 3: (2, 2, 2, 2)}[count]))


def _recurrent(start):
    def call(cell, x, key):
        return jax.lax.scan(lambda held, row: (cell(row, held), None), start, x)[0]

    return call


def _tied_linears(key):
    pair = tuple(eqx.nn.Linear(4, 4, key=each) for each in jax.random.split(key))
    return eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight.T)


def _by_axes():
    channels = {1: 4, 2: 1, 3: 2}
    for count, size in channels.items():
        for name in ("Conv", "ConvTranspose"):
            kind = getattr(eqx.nn, f"{name}{count}d")
            yield kind.__name__, (partial(kind, size, 2, 2), _with_axes(count))
        for name in ("AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool"):
            kind = getattr(eqx.nn, f"{name}{count}d")
            yield kind.__name__, (lambda key, kind=kind: kind(2), _with_axes(count))


EQUINOX = {
    **dict(_by_axes()),
    "AdaptivePool": (lambda key: eqx.nn.AdaptivePool(2, 1, jnp.mean), _whole),
    "BatchNorm": (lambda key: eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch"), None),
    "BatchNorm, ema": (lambda key: eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="ema"), None),
    "Conv": (partial(eqx.nn.Conv, 1, 4, 2, 2), _whole),
    "ConvTranspose": (partial(eqx.nn.ConvTranspose, 1, 4, 2, 2), _whole),
    "Dropout": (lambda key: eqx.nn.Dropout(0.4), lambda layer, x, key: layer(x, key=key)),
    "Embedding": (partial(eqx.nn.Embedding, 4, 4), lambda m, x, key: jax.vmap(m)(ids_of(x)) * x),
    "GroupNorm": (lambda key: eqx.nn.GroupNorm(2, 4), _whole),
    "GRUCell": (partial(eqx.nn.GRUCell, 4, 3), _recurrent(jnp.zeros(3))),
    "Identity": (lambda key: eqx.nn.Identity(), _whole),
    "Lambda": (lambda key: eqx.nn.Lambda(jnp.tanh), _whole),
    "LayerNorm": (lambda key: eqx.nn.LayerNorm(4), _by_row),
    "Linear": (partial(eqx.nn.Linear, 4, 3), _by_row),
    "LSTMCell": (
        partial(eqx.nn.LSTMCell, 4, 3),
        lambda *given: _recurrent((jnp.zeros(3), jnp.zeros(3)))(*given)[0],
    ),
    "MLP": (partial(eqx.nn.MLP, 4, 3, 5, 1), _by_row),
    "MultiheadAttention": (
        partial(eqx.nn.MultiheadAttention, 2, 4, dropout_p=0.3),
        lambda layer, x, key: layer(x, x, x, key=key),
    ),
    "Pool": (lambda key: eqx.nn.Pool(0.0, jax.lax.add, 1, 2), _whole),
    "PReLU": (lambda key: eqx.nn.PReLU(), _whole),
    "RMSNorm": (lambda key: eqx.nn.RMSNorm(4), _by_row),
    "RotaryPositionalEmbedding": (lambda key: eqx.nn.RotaryPositionalEmbedding(4), _whole),
    "Sequential": (
        lambda key: eqx.nn.Sequential(
            [eqx.nn.Dropout(0.4), eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch")]
        ),
        None,
    ),
    "Shared": (_tied_linears, lambda m, x, key: m()[1](jnp.tanh(m()[0](x.sum(0))))),
    "SpectralNorm": (
        lambda key: eqx.nn.SpectralNorm(eqx.nn.Conv1d(4, 3, 2, key=key), "weight", key=key),
        None,
    ),
    "WeightNorm": (lambda key: eqx.nn.WeightNorm(eqx.nn.Linear(4, 3, key=key)), _by_row),
    "filter_checkpoint": (partial(eqx.nn.MLP, 4, 3, 5, 1), eqx.filter_checkpoint(_by_row)),
    "filter_vmap": (
        lambda key: eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 3, key=key))(
            jax.random.split(key, 4)
        ),
        lambda stack, x, key: eqx.filter_vmap(lambda layer, row: layer(row))(stack, x),
    ),
}

EQUINOX_EXCUSED = {"StatefulLayer": "a base class", "StateIndex": "part of each stateful layer"}
