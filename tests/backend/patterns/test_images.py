"""Convolution, pooling and batch normalization, in any layout."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from oarlock.backend.kernels.normalization import BatchNorm
from oarlock.backend.rewrite import equations
from tests.backend.native.references import Draw
from tests.backend.patterns.comparing import arrays, compare, names, needs_kernels, rewritten

pytestmark = needs_kernels

IMAGES = (6, 8, 11, 9)


@pytest.mark.parametrize("seed", range(14))
def test_a_random_convolution_in_a_random_layout(seed):
    draw = Draw(seed)
    rank, groups = 1 + (seed % 4 > 0), draw.number(1, 3)
    images, filters, results = (draw.random.permutation(rank + 2).tolist() for _ in range(3))
    window, steps, dilation = (draw.pair(1, most)[:rank] for most in (3, 3, 2))
    x = draw.array(draw.number(1, 4), groups * draw.number(1, 5), *draw.pair(5, 9)[:rank])
    w = draw.array(groups * draw.number(1, 5), x.shape[1] // groups, *window)
    padding = [draw.pair(0, (k - 1) * d) for k, d in zip(window, dilation, strict=True)]
    stride, spread = ((1,) * rank, steps) if seed % 2 else (steps, None)
    layouts = lax.ConvDimensionNumbers(*map(tuple, (images, filters, results)))

    def function(x, w, bias):
        y = lax.conv_general_dilated(x, w, stride, padding, spread, dilation, layouts, groups)
        return y + lax.broadcast_in_dim(bias, y.shape, [results[1]])

    given = x.transpose(np.argsort(images)), w.transpose(np.argsort(filters)), draw.array(len(w))
    assert len(compare(function, *given)) == 1


def test_convolutions_that_crop_or_have_three_axes_stay_with_xla():
    given = arrays(IMAGES, (4, 8, 3, 3))
    assert not compare(lambda x, w: lax.conv_general_dilated(x, w, (1, 1), [(-1, 0)] * 2), *given)
    assert not compare(lambda x, w: lax.conv(x[..., None], w[..., None], (1,) * 3, "SAME"), *given)


def test_a_convolution_of_no_channels_gives_its_bias():
    given = arrays((2, 0, 5, 5), (4, 0, 3, 3), (1, 4, 1, 1))
    assert not compare(lambda x, w, bias: convolve(x, w) + bias, *given)


def test_the_highest_precision_rules_out_winograd():
    given = arrays((8, 16, 16, 16), (16, 16, 3, 3))
    for precision, algorithm in ((None, "winograd"), ("highest", "direct")):
        (kernel,) = compare(lambda x, w, p=precision: lax.conv(x, w, (1, 1), "SAME", p), *given)
        assert kernel.algorithm((8, 16, 16, 16), (3, 3, 16, 16)) == algorithm


USES_OF_COUNTS = {
    "a divisor": lambda n: 1 / (n + 1e-3),
    "equality": lambda n: jnp.where(lax.stop_gradient(n) == 0, 100, n),
    "a test alone": lambda n: (n > 0) * 1.0,
    "a sign": jnp.sign,
    "a root": lambda n: jnp.sqrt(n + 1e-8),
    "a power": lambda n: n**0.5,
    "a logarithm": jnp.log,
}


@pytest.mark.parametrize("name", USES_OF_COUNTS)
def test_the_sums_of_a_mask_are_exact_as_a_partial_convolution_needs(name):
    mask = np.float32(np.kron(arrays((4, 1, 4, 4))[0] > 0, np.ones((1, 8, 5, 5))))
    given = mask, np.ones((8, 8, 3, 3), "f")

    def function(mask, ones):
        return USES_OF_COUNTS[name](convolve(mask, ones))

    np.testing.assert_array_equal(jax.jit(rewritten(function))(*given), jax.jit(function)(*given))


def test_an_activation_that_tests_its_input_leaves_winograd_allowed():
    given = arrays(IMAGES, (8, 8, 3, 3))
    (kernel,) = compare(lambda x, w: jax.nn.silu(jax.nn.leaky_relu(convolve(x, w))), *given)
    assert not kernel.exact


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.max_pool(x, (3, 2), (2, 1), "SAME"),
        lambda x: nn.avg_pool(x, (2, 2), (2, 2)),
        lambda x: nn.max_pool(x[0], (3,), (2,)),
        lambda x: jax.vmap(eqx.nn.MaxPool2d(3, 2, 1))(x),
    ],
)
def test_pooling_is_found_and_gives_a_ties_gradient_to_the_first(function):
    assert names(compare(function, arrays(IMAGES)[0].round())) == ["Pooling"]


def batch_norm(x, axes=(0, 2, 3)):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / jnp.sqrt(variance + 1e-3)


def test_flaxs_batch_norm_takes_its_shortcut_and_relu_and_gives_its_statistics():
    x, scale, bias = arrays(IMAGES, (9,), (9,))
    old = {"mean": np.zeros(9, "f"), "var": np.ones(9, "f")}

    def function(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": old}
        y, new = nn.BatchNorm(False, momentum=0.5).apply(variables, x, mutable="batch_stats")
        return nn.relu(x * x + y), new

    assert compare(function, x, scale, bias) == [BatchNorm(float(np.float32(1e-5)), relu=True)]
    assert "reduce_sum" not in str(jax.make_jaxpr(rewritten(function))(x, scale, bias))


def test_a_shortcut_may_be_made_of_the_statistics():
    def function(x):
        mean = x.mean((0, 2, 3), keepdims=True)
        return (x - mean) * lax.rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-3) + x * mean

    assert names(compare(function, *arrays(IMAGES))) == ["BatchNorm"]


def test_an_activation_that_is_only_named_relu_keeps_its_own_gradient():
    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvp(lambda primals, tangents: (relu(*primals), 3 * tangents[0]))
    (kernel,) = compare(lambda x: relu(batch_norm(x)), *arrays(IMAGES))
    assert not kernel.relu


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.relu.fun])
def test_jaxs_relu_may_be_given_another_gradient(function):
    straight_through = jax.custom_jvp(function)
    straight_through.defjvps(lambda tangent, result, x: tangent)
    (kernel,) = compare(lambda x: straight_through(batch_norm(x)), *arrays(IMAGES))
    assert not kernel.relu


def convolve(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def test_a_net_with_the_channels_first_is_transposed_at_its_ends_alone():
    def function(x, w):
        y = jax.nn.relu6(convolve(x, w))
        y = jax.nn.silu(batch_norm(convolve(y, w)) + y) * y.mean((2, 3), keepdims=True)
        y = jnp.concatenate([y[:, :3], jnp.pad(y[:, 4:], [(0, 0), (1, 0), (0, 0), (0, 0)])], 1)
        return convolve(jax.nn.gelu(y), w)

    x, w = arrays(IMAGES, (8, 8, 3, 3))
    assert len(compare(function, x, w / 8)) == 5
    traced = jax.make_jaxpr(rewritten(function))(x, w)
    turns = [it for it in equations(traced) if it.primitive.name == "transpose"]
    assert sum(each.invars[0].aval.size == x.size for each in turns) == 2


STEPS = [
    lambda x, w: convolve(x, w),
    lambda x, w: x.swapaxes(2, 3),
    lambda x, w: x.swapaxes(0, 1),
    lambda x, w: x + x.swapaxes(1, 2),
    lambda x, w: x - x.max(2, keepdims=True),
    lambda x, w: x * x.mean((0, 3))[None, :, :, None],
    lambda x, w: jax.nn.relu(batch_norm(x) + x),
    lambda x, w: batch_norm(x, (1,)),
    lambda x, w: batch_norm(x, (0, 1, 2)) * w[:, 0, 0, 0],
    lambda x, w: jnp.where(x > 0.1, x, jnp.tanh(x[:1])),
    lambda x, w: jnp.concatenate([x[:, :, 1::2], x[:, :, ::2]], 2),
    lambda x, w: x.reshape(8, 64, 8).swapaxes(1, 2).reshape(x.shape),
    lambda x, w: x[:, None].transpose(1, 2, 0, 4, 3)[0],
    lambda x, w: jax.nn.gelu(x) + jax.nn.softplus(x),
    lambda x, w: lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 2), (1,) * 4, "SAME") / 6,
    lambda x, w: x + convolve(x[:1], w)[..., :1],
]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_chain_of_operations_on_a_cube_keeps_its_numbers(seed):
    """All axes are equally long, so an axis that is taken for another raises no error."""
    chosen = [0, *np.random.default_rng(seed).permutation(len(STEPS))[:8]]

    def function(x, w):
        for at in chosen:
            x = STEPS[at](x, w)
        return x

    x, w = arrays((8, 8, 8, 8), (8, 8, 3, 3), seed=seed)
    assert compare(function, x, w / 8)
