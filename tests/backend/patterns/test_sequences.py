"""Products, layer normalization, GELU and attention, as libraries and users write them."""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from oarlock.backend.cpu.half_weights import half_product
from oarlock.backend.kernels.product import Product
from oarlock.backend.rewrite import with_products_in
from tests.backend.patterns.comparing import arrays, compare, names, needs_kernels, rewritten

pytestmark = needs_kernels

TOKENS = (4, 40, 32)
HEADS = (2, 37, 3, 12)


def module_function(module, *inputs, **options):
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, **options))
    leaves, structure = jax.tree.flatten(shapes)
    weights = [0.3 * each for each in arrays(*(it.shape for it in leaves), seed=2)]
    rngs = {"dropout": jax.random.key(1)}

    def function(variables, *inputs):
        return module.apply(variables, *inputs, rngs=rngs, **options)

    return function, jax.tree.unflatten(structure, weights), *inputs


@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [
        ("btd,de->bte", (4, 50, 130), (130, 170)),
        ("btd,ed->ebt", (4, 50, 130), (170, 130)),
        ("dbt,dhe->bthe", (130, 4, 50), (130, 10, 17)),
        ("bhtd,dhe->bte", (4, 10, 50, 13), (13, 10, 170)),
    ],
)
def test_a_product_takes_its_factors_in_any_order_of_axes(spec, a, b):
    assert names(compare(partial(jnp.einsum, spec), *arrays(a, b))) == ["Product"]


@pytest.mark.parametrize("shape", [(170,), (1, 1), (200, 1), (200, 170)])
def test_whatever_is_added_to_a_product_is_added(shape):
    given = arrays((200, 130), (170, 130), shape)
    assert compare(lambda a, b, c: c + a @ b.T, *given) == [Product(b_transposed=True)]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(20, 30, 40), (256, 64, 2), (9, 700, 5)])
def test_a_small_product_wakes_no_thread(rows, depth, columns):
    assert compare(jnp.matmul, *arrays((rows, depth), (depth, columns))) == [Product(is_small=True)]


def test_tiny_thin_batched_and_half_precision_products_stay_with_xla():
    assert not compare(jnp.matmul, *arrays((10, 30), (30, 40)))
    assert not compare(jnp.matmul, *arrays((2100, 2100), (2100, 1)))
    assert not compare(jnp.matmul, *arrays((2, 200, 130), (2, 130, 170)))
    assert not compare(jnp.matmul, *map(np.float16, arrays((200, 130), (130, 170))))


def test_a_product_in_bfloat16_rounds_its_factors_and_not_its_bias():
    def function(a, b, c):
        return with_products_in(jnp.bfloat16, lambda a, b: a @ b + 1000 * c, a, b)

    given = arrays((200, 130), (130, 170), (170,))
    assert compare(function, *given, tolerance=2**-7) == [Product(rounded=True)]


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_in_bfloat16_are_read_as_they_are(axis):
    x, w = arrays((4, 50, 170), (170, 170))
    (kernel,) = compare(lambda x: half_product(x, jnp.asarray(w, jnp.bfloat16), axis), x)
    assert kernel == Product(b_transposed=axis == 1)


def centred(x):
    return x - x.mean(-1, keepdims=True)


LAYER_NORMS = {
    "by var": lambda x, w, b: centred(x) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-3) * w + b,
    "scale first": lambda x, w, b: b + w * centred(x) / jnp.sqrt(1e-3 + x.var(-1, keepdims=True)),
    "rms": lambda x, w, b: x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3) * (1 + w),
    "rms of a product": lambda x, w, b: (
        (y := x * b) * (jnp.mean(y * y, -1, keepdims=True) + 1) ** -0.5
    ),
    "over a weight": lambda x, w, b: jax.nn.standardize(x) / (2 + jnp.abs(w)),
    "equinox": lambda x, w, b: jax.vmap(jax.vmap(eqx.nn.LayerNorm(32)))(x),
}


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_layer_normalization_is_found_however_it_is_written(name):
    assert names(compare(LAYER_NORMS[name], *arrays(TOKENS, (32,), (32,)))) == ["LayerNorm"]


@pytest.mark.parametrize(
    "module", [nn.LayerNorm(), nn.RMSNorm(), nn.LayerNorm(use_fast_variance=False)]
)
def test_flaxs_normalizations_are_found(module):
    assert names(compare(*module_function(module, *arrays(TOKENS)))) == ["LayerNorm"]


def spread(x, **options):
    return jnp.sqrt(x.var(-1, keepdims=True, **options) + 1e-3)


NEAR_MISSES = {
    "unbiased": lambda x, y: centred(x) / spread(x, ddof=1),
    "of another": lambda x, y: centred(x) / spread(y),
    "not centred": lambda x, y: x / spread(x),
    "mean of other axes": lambda x, y: (x - x.mean(1, keepdims=True)) / spread(x),
    "transposed statistics": lambda x, y: centred(x) / spread(x).swapaxes(0, 1),
    "times the deviation": lambda x, y: centred(x) * spread(x),
    "twice": lambda x, y: centred(x) / spread(x) / spread(x) * y,
    "stopped": lambda x, y: centred(x) / jax.lax.stop_gradient(spread(x)),
    "epsilon outside": lambda x, y: centred(x) / (x.std(-1, keepdims=True) + 1e-1),
    "scale by row": lambda x, y: centred(x) / spread(x) * y[..., :1] + y,
    "sum of all, by row": lambda x, y: (
        x / jnp.sqrt(jnp.broadcast_to((x * x).sum(), (16, 16, 1)) / 16 + 1)
    ),
    "mean of all, by row": lambda x, y: (
        x / jnp.sqrt(jnp.maximum((x * x).mean(), jnp.zeros((16, 16, 1))) + 1)
    ),
    "gelu of another": lambda x, y: 0.5 * y * (1 + jax.lax.erf(x / math.sqrt(2))),
    "gelu transposed": lambda x, y: 0.5 * x.T * (1 + jax.lax.erf(x / math.sqrt(2))),
    "twice gelu": lambda x, y: x * (1 + jax.lax.erf(x / math.sqrt(2))),
    "gelu with a slip": lambda x, y: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x**2))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_pattern_keeps_its_numbers(name):
    compare(NEAR_MISSES[name], *arrays((16, 16, 16), (16, 16, 16)))


def test_a_scale_may_be_a_product_that_changes_the_type():
    def function(x):
        a, b = jnp.asarray(np.array(arrays(*[(1, 1, 32)] * 2)), jnp.bfloat16)
        return centred(x) / spread(x) * jax.lax.mul(a, b, out_dtype=jnp.float32)

    assert names(compare(function, *arrays(TOKENS))) == ["LayerNorm"]


def test_a_very_long_row_is_normalized_to_float32s_precision():
    x = arrays((1, 1 << 22))[0] + 3
    found = jax.jit(rewritten(lambda x: centred(x) / spread(x)))(x)
    exact = np.float64(x)
    assert np.abs(found - centred(exact) / np.sqrt(exact.var() + 1e-3)).max() < 3e-6


def test_constants_are_compared_in_their_own_type():
    def function(x):
        return jnp.where(jax.lax.gt(np.int32(2**24 + 1), np.int32(2**24)), x, -x) @ x

    assert names(compare(function, *arrays((170, 170)))) == ["Product"]


def test_a_long_chain_of_choices_between_single_numbers_is_no_burden():
    """A search from each choice for the constants before it would double with each bisection."""

    def function(x):
        low, high, square = 0.0, 9.0, (x * x).mean()
        for _ in range(200):
            middle = (low + high) / 2
            is_over = middle * middle > square
            low, high = jnp.where(is_over, low, middle), jnp.where(is_over, middle, high)
        return jax.nn.gelu(x / low)

    assert "Gelu" in str(jax.make_jaxpr(rewritten(function))(*arrays(TOKENS)))


GELUS = [
    (jax.nn.gelu, True),
    (partial(jax.nn.gelu, approximate=False), False),
    (lambda x: x * 0.5 * (1 + jax.lax.erf(x / math.sqrt(2))), False),
    (lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
    (lambda x: x * (jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.0)) + 1) / 2, True),
]


@pytest.mark.parametrize(("function", "approximate"), GELUS)
def test_gelu_is_found_however_it_is_written(function, approximate):
    assert [each.approximate for each in compare(function, *arrays(TOKENS))] == [approximate]


def attend(q, k, v, before=lambda it: it, after=lambda it: it):
    weights = after(jax.nn.softmax(before(jnp.einsum("bqhd,bkhd->bhqk", q, k))))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def heads_first(q, k, v):
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(2, 3) * 0.3) @ v


CAUSAL = np.tri(37, dtype=bool)
# The second sample has no keys.
REAL = (np.arange(37) < np.array([[20], [0]]))[:, None, None]
KEPT = arrays((2, 3, 37, 37))[0] > -1
ATTENTIONS = {
    "bare": attend,
    "heads first": heads_first,
    "causal": partial(attend, before=lambda s: jnp.where(CAUSAL, s / 3, -jnp.inf)),
    "padded": partial(attend, before=lambda s: jnp.where(~REAL, -1e30, s)),
    "two masks": partial(attend, before=lambda s: jnp.where(REAL, jnp.where(CAUSAL, s, -9), -9)),
    "added mask": partial(attend, before=lambda s: s * 0.5 + np.float32(CAUSAL * 20)),
    "dropout": partial(attend, after=lambda p: jnp.where(KEPT, p / 0.8, 0)),
    "no keys, and then no weights": partial(
        attend, before=lambda s: jnp.where(REAL, s, -jnp.inf), after=lambda p: jnp.where(REAL, p, 0)
    ),
    "keys in bfloat16": lambda q, k, v: (
        jax.nn.softmax(half_product(q.reshape(-1, 12), jnp.asarray(KEPT[0, 0, :12], "bfloat16"), 0))
        @ v[0, :, 0]
    ),
    "learned bias": lambda q, k, v: attend(q, k, v, lambda s: s + q[0, :, 0, 0]),
    "jax": partial(jax.nn.dot_product_attention, is_causal=True),
    "grouped": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    "mapped": lambda q, k, v: jax.vmap(lambda *one: attend(*(it[:, :, None] for it in one)), 2)(
        q, k, v
    ),
    "other lengths": lambda q, k, v: attend(q, k[:, :29], v[:, :29, :, :7]),
    "one head": lambda q, k, v: (
        jax.nn.softmax((x := q.reshape(74, -1)) @ x.T / 9) @ v.reshape(74, -1)
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_found_however_it_is_written(name):
    assert names(compare(ATTENTIONS[name], *arrays(HEADS, HEADS, HEADS))) == ["Attention"]


OTHER_ATTENTIONS = {
    "scaled after the mask": partial(attend, before=lambda s: jnp.where(CAUSAL, s, -3) * 0.5),
    "bias after a finite mask": partial(
        attend, before=lambda s: jnp.where(CAUSAL, s, -3) + s[0, 0]
    ),
    "two fills": partial(attend, before=lambda s: jnp.where(REAL, jnp.where(CAUSAL, s, -1), -2)),
    "capped": partial(attend, before=jnp.tanh),
    "softmax of the queries": lambda q, k, v: jnp.einsum(
        "bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), 2), v
    ),
    "over the queries": partial(attend, after=lambda p: p.swapaxes(2, 3)),
    "turned scores": partial(attend, before=lambda s: s.swapaxes(2, 3)),
    "filled weights": partial(attend, after=lambda p: jnp.where(KEPT, p, 0.5)),
    "kept if not": partial(attend, after=lambda p: jnp.where(KEPT, 0, p)),
    "squared": partial(attend, after=lambda p: p * p),
    "heads of no size": lambda q, k, v: attend(q[..., :0], k[..., :0], v),
    "chosen and multiplied": lambda q, k, v: attend(
        q, k, v, after=lambda p: jnp.where(KEPT, p, 0) * jnp.maximum(q[0, :, 0, 0], 0)
    ),
    "mixed up": lambda q, k, v: attend(
        q[:, :, :2], k[:, :, :2], v[:, :, :2], lambda s: s.swapaxes(0, 1)
    ),
}


@pytest.mark.parametrize("name", OTHER_ATTENTIONS)
def test_what_only_resembles_attention_keeps_its_numbers(name):
    compare(OTHER_ATTENTIONS[name], *arrays(HEADS, HEADS, HEADS))


def test_keys_that_many_groups_of_queries_share_are_not_copied_for_each():
    def scratch(function):
        gradient = jax.jit(jax.grad(lambda *given: (function(*given) ** 2).sum(), (0, 1)))
        compiled = gradient.lower(*arrays((8, 4, 4, 64), (256, 64))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    def quantized(pixels, codebook):
        return jax.nn.softmax(pixels @ codebook.T) @ codebook

    assert scratch(rewritten(quantized)) < 2 * scratch(quantized)


@pytest.mark.parametrize("broadcast", [False, True])
def test_flaxs_attention_is_found_with_its_mask_and_dropout(broadcast):
    # The gradient of the keys' bias is zero, so it would be nothing but rounding.
    module = nn.MultiHeadAttention(4, dropout_rate=0.2, broadcast_dropout=broadcast, use_bias=False)
    (x,) = arrays(TOKENS)
    options = {"mask": nn.make_causal_mask(x[..., 0]), "deterministic": False}
    found = names(compare(*module_function(module, x, **options)))
    assert found == ["Product", "Product", "Product", "Attention", "Product"]


def test_the_bodies_of_loops_branches_and_checkpoints_get_kernels():
    def function(x):
        x = jax.lax.scan(lambda x, _: (jax.nn.gelu(x), None), x, length=2)[0]
        x = jax.lax.cond(x.sum() > 0, jax.nn.gelu, jnp.sin, x)
        x = jax.lax.scan(jax.checkpoint(lambda x, _: (jax.nn.gelu(x), None)), x, length=2)[0]
        return jax.checkpoint(jax.nn.gelu)(x)

    assert names(compare(function, *arrays(TOKENS))) == ["Gelu"] * 4


def in_heads(parts):
    return [each.reshape(HEADS) for each in parts]


def indexed(x):
    return x[:, :, 0], x[:, :, 1], x[:, :, 2]


CUTS = {
    "split": (lambda x: in_heads(jnp.split(x, 3, -1)), True),
    "sliced": (lambda x: in_heads(x[..., at : at + 36] for at in (0, 36, 72)), True),
    "indexed": (lambda x: indexed(x.reshape(2, 37, 3, 3, 12)), True),
    "keys first": (lambda x: in_heads(x[..., at : at + 36] for at in (36, 0, 72)), False),
    "overlapping": (lambda x: in_heads(x[..., at : at + 36] for at in (0, 36, 36)), False),
    "every third": (lambda x: in_heads(x[..., at::3] for at in range(3)), False),
    "within heads": (lambda x: jnp.split(x.reshape(2, 37, 3, 36), 3, -1), False),
    "along samples": (lambda x: jnp.split(x.reshape(6, 37, 3, 12), 3), False),
    "of two arrays": (lambda x: in_heads([*jnp.split(x, 3, -1)[:2], (2 * x)[..., 72:]]), False),
    "heads last": (
        lambda x: [it.reshape(2, 37, 12, 3).swapaxes(2, 3) for it in jnp.split(x, 3, -1)],
        False,
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_queries_keys_and_values_are_read_where_they_lie_side_by_side(name):
    cut, is_joined = CUTS[name]
    found = names(compare(lambda x: heads_first(*cut(x)), *arrays((2, 37, 108))))
    assert found == ["JoinedAttention" if is_joined else "Attention"]
