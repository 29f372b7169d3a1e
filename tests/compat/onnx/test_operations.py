"""JAX's operations in ONNX Runtime, against JAX on other sizes than were traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from oarlock import parameters, topology
from oarlock.compat.onnx import export
from oarlock.topology import data_type
from tests.compat.onnx.runtime import run_file, session_of

pytestmark = pytest.mark.slow

# Each function takes x, [batch, 4, 6] real numbers, and i, [batch, 5] integers from -8 to 8.
INPUTS = {"x": data_type.array((4, 6)), "i": data_type.array(5, "int32")}
W = np.random.default_rng(0).standard_normal((6, 2, 3)).astype("float32")
EDGES = np.float32(
    [-np.inf, -1e10, -2.5, -0.5, -1e-9, -0.0, 0, 1e-9, 0.5, 1.5, 1e10, np.inf, np.nan]
)


def edges(x):
    return (x[:, 0, :1] * 0 + 1) * EDGES[None]


def rows(x):
    return jnp.arange(len(x))[:, None]


def images(x):
    return x.reshape(len(x), 2, 3, 4)


def conv(x, stride, padding, lhs, rhs=1):
    return lax.conv_general_dilated(x, W, (stride,), padding, (lhs,), (rhs,), feature_group_count=2)


def pool(x, start, combine, window, stride, padding, **more):
    return lax.reduce_window(x, start, combine, window, stride, padding, **more)


def halved_until_small(x):
    return lax.while_loop(lambda c: c[0].max() > 0.1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


def running(x, **options):
    def step(total, row):
        return jnp.tanh(total + row), total

    total, totals = lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), **options)
    return total, totals.swapaxes(0, 1)


@jax.custom_vjp
def own_gradient(x):
    return 2 * x


own_gradient.defvjp(lambda x: (2 * x, None), lambda _, d: (d,))
UNARY = "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor"
UNARY += " log log1p negative round sign sin sinh sqrt square tan tanh isfinite isnan"
ACTIVATIONS = "relu relu6 sigmoid softplus silu leaky_relu hard_tanh elu celu selu gelu mish"
ACTIVATIONS += " hard_swish log_sigmoid softmax log_softmax standardize glu"
BITWISE = lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left
BITWISE += lax.shift_right_logical, lax.shift_right_arithmetic
SCATTERS = "add", "subtract", "multiply", "max", "min"

OPERATIONS = {
    "unary": lambda x, i: [getattr(jnp, name)(x) for name in UNARY.split()],
    "activations": lambda x, i: [getattr(jax.nn, name)(3 * x) for name in ACTIVATIONS.split()],
    "special": lambda x, i: [lax.erf(x), lax.erfc(x), lax.rsqrt(x), jax.nn.gelu(x, False)],
    "edge values": lambda x, i: [
        *(f(edges(x)) for f in (jnp.log1p, jnp.expm1, jnp.round, lax.round, jnp.isfinite)),
        *(edges(x).astype(dtype) for dtype in ("int32", "uint8", "int16", "bool")),
        jnp.arctan2(edges(x)[:, 1:-2, None], edges(x)[:, None, 1:-2]),
    ],
    "binary": lambda x, i: [
        *(f(x, x[:, :1]) for f in (jnp.fmod, jnp.mod, jnp.arctan2, jnp.logaddexp, jnp.minimum)),
        *(abs(x) ** x, x**3, x**-2, x**0, 2**x, lax.clamp(-0.5, x, 0.5), jnp.clip(x, 0.1, -0.1)),
    ],
    "integers": lambda x, i: [
        *(f(i, j) for f in (jnp.floor_divide, jnp.mod, lax.div, lax.rem) for j in (3, i[:, ::-1])),
        *(i**3, abs(i), jnp.sign(i), i.max(1), i.prod(1), jnp.einsum("bi,bj->bij", i, i)),
    ],
    "narrow integers wrap": lambda x, i: [
        *(i.astype(dtype) * 100 + 77 for dtype in ("uint8", "int8", "uint16")),
        (i.astype("uint32") - 3) // 65536,
        i.astype("uint8").sum(1, dtype="uint8"),
    ],
    "booleans": lambda x, i: [
        *(f(i > 0, i % 2 == 0) for f in (jnp.logical_xor, jnp.maximum, jnp.less, jnp.not_equal)),
        *((i > 0).any(1), (i > -7).all(1), (i > 0).argmax(1), jnp.where(i <= 3, i >= 0, ~(i > 5))),
        *(jnp.pad(i > 0, [(0, 0), (1, 2)]), (i > 0).at[:, 1].set(True), jnp.sort(i > 0)),
    ],
    "bits": lambda x, i: [
        f(i.astype(dtype) * 9, i[:, ::-1].astype(dtype)) % 251
        for f in (*BITWISE, lambda a, _: ~a)
        for dtype in ("int32", "uint8", "uint32")
    ],
    "choices": lambda x, i: [lax.select_n(i % 3, i, -i, 2 * i), jnp.where(True, x, 0)],
    "shapes": lambda x, i: [
        *(x.transpose(0, 2, 1), x[:, ::-2, 1:5:3], x[::-1], jnp.tile(x, (1, 2, 1))),
        *(jnp.repeat(x, 2, 1), jnp.roll(x, 2, 2), jnp.stack([x, -x], 2), jnp.tril(x)),
        *jnp.split(x, [1, 3], 1),
        *jnp.unstack(x, axis=1),
        lax.reshape(x, (len(x), 24), (0, 2, 1)),
        x[:, :1].squeeze(1),
        jnp.broadcast_to(x[:, None, :1], (len(x), 2, 3, 6)),
        jnp.concatenate([x, x[:, :0]], 1),
    ],
    "sizes as values": lambda x, i: [
        x / len(x) + (len(x) ** 2 - 3) // 2 + (len(x) + 5) % 3 + jax.core.min_dim(len(x), 2),
        jnp.pad(x, [(1, 0), (0, 0), (0, 0)])[:-1],
    ],
    "pads": lambda x, i: [
        lax.pad(x, 7.0, [(0, 0, 0), (-1, 2, 1), (3, -4, 2)]),
        *(jnp.pad(x, [(0, 0), (2, 1), (0, 3)], mode) for mode in ("edge", "reflect", "wrap")),
    ],
    "reductions": lambda x, i: [
        *(f(x, 1) for f in (jnp.min, jnp.prod, jnp.std, jnp.argmin, jnp.argmax, jnp.median)),
        *(x - x.mean(0, keepdims=True), x.sum((1, 2)), x.sum(()), jax.nn.logsumexp(x, 2)),
    ],
    "cumulative": lambda x, i: [
        f(x, axis, reverse=reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for axis, reverse in ((0, False), (2, True))
    ],
    "orders": lambda x, i: [
        *(jnp.sort(x, 0), jnp.argsort(i), jnp.argsort(i, descending=True), *lax.top_k(i, 3)),
        jnp.lexsort((i // 3, i % 2)),
        jnp.searchsorted(np.float32([-1, 0, 1]), x),
    ],
    "products": lambda x, i: [
        *(x @ W[:, 0], x[:, 0] @ W[:, 0, 0], x @ x.swapaxes(1, 2), x[:, 0] @ x[:, 1].T @ x[:, 2]),
        *(jnp.einsum("bij,jkl->blik", x, W), jnp.einsum("bij,bij->bj", x, x)),
    ],
    "convolutions": lambda x, i: [
        *(conv(x, 2, "SAME", 1), conv(x, 1, [(-1, 3)], 1, 2), conv(x, 1, [(2, 1)], 3)),
        *(conv(x, 2, [(1, 1)], 2), conv(x, 1, [(5, -1)], 2)),
        lax.conv_transpose(images(x), W.reshape(1, 3, 4, 3), (2, 2), "SAME"),
        jax.vmap(lambda each: jnp.convolve(each, W[0, 0]))(x[:, 0]),
    ],
    "pools": lambda x, i: [
        pool(images(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 2, 1), "SAME"),
        pool(x, np.inf, lax.min, (1, 1, 2), (1, 1, 1), "VALID", window_dilation=(1, 1, 2)),
        pool(x, 0.0, lax.add, (1, 1, 2), (1, 1, 1), "SAME", window_dilation=(1, 1, 3)),
        pool(x, 0.0, lax.add, (1, 3, 2), (1, 1, 2), [(0, 0), (3, 0), (-1, 1)]),
        pool(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), [(0, 0)] * 3, base_dilation=(1, 2, 1)),
        pool(x, 0.0, lax.add, (1, 1, 3), (1, 1, 1), "SAME") / np.float32([[[2, 3, 3, 3, 3, 1]]]),
    ],
    "reads out of range": lambda x, i: [
        *(x[rows(x), i], x[rows(x), i, i[:, ::-1]], x[:, 1:3, i[0]], x[i]),
        *(jnp.take(x, i[0], 2, mode=mode) for mode in ("fill", "clip", "wrap")),
        jnp.take_along_axis(x[:, 0], i, 1),
        x[:, :1].at[rows(x), i].get(mode="fill", fill_value=3),
        lax.dynamic_slice(x, (0, i[0, 0], i[0, 1]), (len(x), 2, 3)),
        jax.vmap(lambda a, at: lax.dynamic_slice(a, at[:2], (2, 3)))(x, i),
        jax.vmap(lambda a, at: jnp.repeat(a[0, :5], abs(at) % 3, total_repeat_length=7))(x, i),
    ],
    "writes out of range": lambda x, i: [
        *(getattr(x.at[rows(x), i], how)(x[:, :1] * i[..., None]) for how in SCATTERS),
        *(x.at[rows(x), i].set(1.0, mode=mode) for mode in ("drop", "clip")),
        *(x.at[:, 1:3, ::2].set(-x[:, :2, :3]), x.at[:, 1:3, i[0]].add(1.0)),
        lax.dynamic_update_slice(x, -x[:, :2, :3], (0, i[0, 0], i[0, 1])),
        jax.vmap(lambda a, at: lax.dynamic_update_slice(a, -a[:2, :3], at[:2]))(x, i),
        jax.vmap(lambda a, at: jax.ops.segment_max(a[0, :5], at, 4))(x, i),
        jax.vmap(lambda at: jnp.bincount(abs(at), length=6))(i),
    ],
    "loops": lambda x, i: [
        *running(x),
        *running(x, reverse=True),
        *jax.vmap(halved_until_small)(x),
        *(halved_until_small(x)[0], lax.map(jnp.sum, x), running(x[:, :1])[0]),
        lax.fori_loop(
            0, 2, lambda _, c: (jax.random.split(c[0])[0], -c[1]), (jax.random.key(0), x)
        )[1],
        lax.fori_loop(0, i[0, 0], lambda at, y: y + at, x),
    ],
    "branches": lambda x, i: [
        lax.cond(i[0, 0] > 0, jnp.sin, lambda y: x + y, x),
        lax.switch(i[0, 1], [jnp.sin, jnp.cos, lambda y: halved_until_small(y)[0]], x),
        lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos),
    ],
    "calls": lambda x, i: [
        *(jax.checkpoint(jnp.sin)(x), own_gradient(x), lax.stop_gradient(x), jnp.array(x)),
        *(lax.optimization_barrier(x), jax.device_put(x), jax.grad(lambda y: (y**3).sum())(x)),
    ],
    "resizing": lambda x, i: [
        jax.image.resize(x, (len(x), 7, 4), method) for method in ("nearest", "linear", "cubic")
    ],
    "what is nearly a softmax or a norm": lambda x, i: [
        (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(2, keepdims=True),
        (c := x - x.mean(2, keepdims=True)) * lax.rsqrt((c * c).mean(1, keepdims=True) + 0.1),
        c * lax.rsqrt((c * c).mean(2, keepdims=True) + 0.1) * W[None, :4, :1, 0] + x,
        (x - W[None, :4, :1, 0]) * W[None, :4, :1, 1] + W[None, None, :, 0, 0],
        x.sum(2, keepdims=True) / 4,
    ],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_give_what_they_do_in_jax(name, tmp_path):
    def predict(params, batch):
        parts = OPERATIONS[name](batch["x"], batch["i"])
        by_row = [each.reshape(len(batch["x"]), -1).astype("float32") for each in parts]
        return jnp.concatenate(by_row, axis=1)

    model = topology.from_function(
        lambda w, batch: w * batch["x"].sum((1, 2)), np.ones(()), INPUTS, predict=predict
    )
    export(model, parameters.create(model), tmp_path / "model.onnx", check=False)
    session, random = session_of(tmp_path / "model.onnx"), np.random.default_rng(0)
    compiled = jax.jit(predict)
    for count in (1, 1, 1, 5, 5, 5):
        batch = {
            "x": random.standard_normal((count, 4, 6), np.float32),
            "i": random.integers(-8, 9, (count, 5), np.int32),
        }
        found = run_file(session, batch)["prediction"]
        np.testing.assert_allclose(found, compiled(None, batch), 2e-5, 2e-6)
