"""Seeded random calls of each kernel, and their comparison with the plain operation in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.kernels.attention import Attention, JoinedAttention
from oarlock.backend.kernels.convolution import Convolution, TransposedConvolution
from oarlock.backend.kernels.gelu import Gelu
from oarlock.backend.kernels.normalization import BatchNorm, LayerNorm
from oarlock.backend.kernels.pooling import Pooling
from oarlock.backend.kernels.product import ColumnSums, Product
from oarlock.backend.native import library


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def number(self, low, high):
        """Small ones are as likely as large ones, by their number of digits."""
        return round(np.exp(self.random.uniform(np.log(low), np.log(high))))

    def pair(self, low, high):
        return tuple(self.random.integers(low, high + 1, 2).tolist())

    def flag(self):
        return bool(self.random.integers(2))

    def array(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def maybe(self, *shape):
        return self.array(*shape) if self.random.random() < 0.7 else None


def product(draw, rounded=False):
    rows, depth, columns = draw.number(1, 700), draw.number(1, 2600), draw.number(1, 500)
    kernel = Product(draw.flag(), draw.flag(), rounded)
    a, b = draw.array(rows, depth), draw.array(depth, columns)
    a, b = a.T if kernel.a_transposed else a, b.T if kernel.b_transposed else b
    return kernel, [a, b, draw.maybe(columns)]


def deep_product(draw):
    rows, depth, columns = draw.number(1, 170), draw.number(2048, 12000), draw.number(1, 170)
    return Product(True), [draw.array(depth, rows), draw.array(depth, columns), None]


def small_product(draw):
    kernel, operands = product(draw)
    return replace(kernel, is_small=True), operands


def _convolution(draw, group_channels, group_filters, groups):
    window, dilation = draw.pair(1, 4), draw.pair(1, 2) if draw.flag() else (1, 1)
    padding = (draw.pair(0, 2), draw.pair(0, 2)) if draw.flag() else ((0, 0), (0, 0))
    extent = [(k - 1) * d + draw.number(1, 30) for k, d in zip(window, dilation, strict=True)]
    x = draw.array(draw.number(1, 12), *extent, groups * group_channels)
    w = draw.array(*window, group_channels, groups * group_filters)
    return Convolution(draw.pair(1, 3), padding, dilation, True), [x, w, draw.maybe(w.shape[3])]


def direct(draw):
    return _convolution(draw, draw.number(1, 40), draw.number(2, 90), draw.number(1, 3))


def depthwise(draw):
    return _convolution(draw, 1, 1, draw.number(1, 40))


def transposed(draw):
    convolution, (x, w, _) = direct(draw)
    shape = jax.eval_shape(convolution.plain, x, w)[0].shape
    return TransposedConvolution(convolution, x.shape), [draw.array(*shape), w]


def winograd(draw, taps=3, fewest_filters=8):
    kernel = Convolution((1, 1), (draw.pair(0, 3), draw.pair(0, 3)))
    while True:
        x = draw.array(draw.number(1, 9), *draw.pair(taps, 19), draw.number(8, 140))
        w = draw.array(taps, taps, x.shape[3], draw.number(fewest_filters, 140))
        if kernel.algorithm(x.shape, w.shape) == "winograd":
            return kernel, [x, w, draw.maybe(w.shape[3])]


def wide_winograd(draw):
    return winograd(draw, taps=5, fewest_filters=1)


def narrow_winograd(draw):
    """One kernel gives both its gradients."""
    while True:
        kernel, taps = Convolution((1, 1), (draw.pair(0, 3), draw.pair(0, 3))), 3 + 2 * draw.flag()
        x = draw.number(1, 40), *draw.pair(5, 45), draw.number(8, 48)
        w = taps, taps, x[3], draw.number(1, 48)
        if np.prod(x[:3]) < 20000 and kernel._shares_transforms(x, w):
            return kernel, [draw.array(*x), draw.array(*w), draw.maybe(w[3])]


def pooling(draw):
    """The pixels have few values, so that there are ties."""
    window = draw.pair(1, 4)
    kernel = Pooling(
        draw.flag(), window, draw.pair(1, 3), tuple(draw.pair(0, k - 1) for k in window)
    )
    return kernel, [draw.array(draw.number(1, 9), *draw.pair(4, 24), draw.number(1, 70)).round()]


def batch_norm(draw):
    shape = draw.number(3, 9), draw.number(2, 300), draw.number(1, 150)
    weights = [draw.maybe(shape[2]), draw.maybe(shape[2])]
    return BatchNorm(1e-3, draw.flag()), [draw.array(*shape) + 3, *weights, draw.maybe(*shape)]


def layer_norm(draw):
    shape = draw.number(1, 9), draw.number(1, 60), draw.number(4, 500)
    weights = [draw.maybe(shape[2]), draw.maybe(shape[2])]
    return LayerNorm(1e-3, draw.flag()), [draw.array(*shape) + 3, *weights]


def gelu(draw):
    return Gelu(draw.flag()), [3 * draw.array(draw.number(1, 300), draw.number(9, 300))]


def attention(draw):
    samples, heads, (queries, keys) = draw.number(1, 4), draw.number(1, 4), draw.pair(1, 150)
    q = draw.array(samples, queries, heads, draw.number(1, 90))
    k = draw.array(samples, keys, heads, q.shape[3])
    v = draw.array(samples, keys, heads, draw.number(1, 90))

    def shape():
        return (*(each if draw.flag() else 1 for each in (samples, heads, queries)), keys)

    # Some rows see no key.
    lengths = draw.random.integers(0, keys + 1, (*shape()[:3], 1)) // draw.number(1, 4)
    mask = (np.arange(keys) < lengths) & (draw.array(keys) < 1) if draw.number(1, 9) > 1 else None
    bias = draw.array(*shape()) if draw.flag() else None
    factors = 2 * np.float32(draw.array(*shape()) > 0) if draw.flag() else None
    kernel = Attention(q.shape[3] ** -0.5, -(2.0**127) if draw.flag() else -3.0, draw.flag())
    return kernel, [q, k, v, mask, bias, factors]


def joined_attention(draw):
    samples, length, heads = draw.number(1, 4), draw.number(1, 150), draw.number(1, 4)
    joined = draw.array(samples, length, 3 * heads, draw.number(1, 90))
    mask = np.tri(length, dtype=bool)[None, None] if draw.flag() else None
    return JoinedAttention(Attention(joined.shape[3] ** -0.5, -np.inf)), [joined, mask, None, None]


def column_sums(draw):
    return ColumnSums(), [draw.array(draw.number(1, 300), draw.number(1, 40000))]


FAMILIES = [
    *(product, direct, depthwise, transposed, winograd, pooling),
    *(batch_norm, layer_norm, gelu, attention, small_product, wide_winograd, deep_product),
    *(narrow_winograd, joined_attention, column_sums),
]


def with_gradients(function, operands, d_y):
    """The results, and the gradients of the operands, but for those of attention's scores."""
    is_attention = isinstance(getattr(function, "__self__", function), Attention | JoinedAttention)
    count = len(operands) - 3 if is_attention else len(operands)

    def first_apart(*varied):
        y, *others = function(*varied, *operands[count:])
        return y, others

    y, backward, others = jax.vjp(first_apart, *operands[:count], has_aux=True)
    return jax.tree.leaves([y, others, backward(d_y)])


def natively(kernel, operands, d_y, instruction_set):
    with library.using(instruction_set):
        return jax.jit(lambda *given: with_gradients(kernel, *given))(operands, d_y)


def in_float64(function, operands, d_y):
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x if x.dtype == bool else np.float64(x), (operands, d_y))
        found = jax.jit(lambda *given: with_gradients(function, *given))(*wide)
        return [np.asarray(each) for each in found]


def exact_product(kernel):
    """`Product.plain` would narrow float64."""

    def function(a, b, bias):
        y = jnp.matmul(a.T if kernel.a_transposed else a, b.T if kernel.b_transposed else b)
        return [y if bias is None else y + bias[None]]

    return function


def assert_close(found, expected, tolerance=1e-5):
    """Relative to the largest value of each array."""
    for one, other in zip(found, expected, strict=True):
        scale = np.abs(other).max(initial=1)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale)


def check(family, seed):
    draw = Draw([seed, FAMILIES.index(family)])
    kernel, operands = family(draw)
    d_y = draw.array(*jax.eval_shape(kernel.plain, *operands)[0].shape)
    reference = exact_product(kernel) if isinstance(kernel, Product) else kernel.plain
    expected = in_float64(reference, operands, d_y)
    for instruction_set in library.available():
        assert_close(natively(kernel, operands, d_y, instruction_set), expected)
