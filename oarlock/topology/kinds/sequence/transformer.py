"""The parts of a Transformer: attention, layer normalization and positions."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.backend.device import is_exporting
from oarlock.base.checks import number, whole_number
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import Level, whole_samples
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind

__all__ = ["layer_norm", "multi_head_attention", "position_encoding"]

_MATRICES = ("wq", "wk", "wv", "wo")
_FLOOR = -1e38


def multi_head_attention(
    query: Layer,
    key: Layer | None = None,
    value: Layer | None = None,
    *,
    num_heads: int = 1,
    size: int | None = None,
    causal: bool = False,
    name: str | None = None,
    param_attr: Param | Mapping[str, Param] | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Scaled dot-product attention of each row of `query` to the steps of its own sample's `key`.

    `key` defaults to `query`, `value` to `key`, and `size` to the query's. With `causal`, step t
    sees steps 0 to t. `param_attr` is for all four matrices, or a dict by slot: "wq", "wk", "wv",
    "wo", and the biases "bq" and "bv". `bias_attr` is for the output's, and False leaves out all.
    """
    key = query if key is None else key
    value = key if value is None else value
    inputs = [one_layer(query, "query"), one_layer(key, "key"), one_layer(value, "value")]
    conf = start("multi_head_attention", name, inputs, layer_attr=layer_attr)
    conf.size = query.size if size is None else whole_number("size", size, most=2**31 - 1)
    conf.num_heads = whole_number("num_heads", num_heads, most=2**31 - 1)
    conf.causal = bool(causal)
    attrs = param_attr if isinstance(param_attr, Mapping) else dict.fromkeys(_MATRICES, param_attr)
    layer = finish(conf, inputs, "multi_head_attention", attrs, bias_attr)
    if isinstance(param_attr, Param) and param_attr.name:
        raise layer._kind.error(
            f"has four matrices, which cannot all be named {param_attr.name!r}. Name each, as in "
            'param_attr={"wq": attr.Param(name=...), ...}.'
        )
    return layer


@layer_kind("multi_head_attention")
class MultiHeadAttention(LayerKind):
    """softmax(q k' / sqrt(head size)) v for each head, side by side, then @ wo + b.

    Keys have no bias, since the softmax would cancel it. With no keys, the heads give zeros.
    """

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(3)
        conf, size, query = self.conf, self.conf.size, self.inputs[0]
        if size < 1 or conf.num_heads < 1 or size % conf.num_heads:
            raise self.error(
                f"has size {size}, which must be a multiple of its num_heads, {conf.num_heads}."
            )
        if query.steps or conf.causal:
            self.sequence_input(0, depth=1)
        for at in (1, 2):
            self.sequence_input(at, depth=1)
        self.pair_steps(1, 2)
        widths = [*(self.real_input(at).size for at in range(3)), size]
        for slot, width in zip(_MATRICES, widths, strict=True):
            self.weights[slot] = Weight((width, size), std=width**-0.5)
        if conf.bias_parameter_name:
            self.weights.update(dict.fromkeys(("bq", "bv", BIAS), Weight((1, size))))
        return Spec((size,), steps=query.steps)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        query, key, value = inputs
        count, heads = len(query.rows), self.conf.num_heads
        asking = query.levels[0] if query.levels else Level(jnp.ones(count, jnp.int32), count, 1)
        (asked,) = key.levels

        def project(rows: jax.Array, matrix: str, bias: str = "") -> jax.Array:
            product = run.product(jnp.matmul, rows, weights[matrix])
            return product + weights[bias] if bias in weights else product

        def by_head(level: Level, rows: jax.Array) -> jax.Array:
            return level.to_padded(rows.reshape(len(rows), heads, -1)).swapaxes(1, 2)

        q = by_head(asking, project(query.rows, "wq", "bq") * (self.conf.size // heads) ** -0.5)
        k = by_head(asked, project(key.rows, "wk"))
        v = by_head(asked, project(value.rows, "wv", "bv"))
        seen = asked.mask[:, None, None, :]
        if self.conf.causal:
            seen &= jnp.tri(asking.longest, asked.longest, dtype=bool)[None, None]
        # With a finite floor, a sample with no keys averages the padding's zeros and makes no NaN.
        shares = jax.nn.softmax(jnp.where(seen, q @ k.swapaxes(2, 3), _FLOOR))
        mixed = asking.from_padded((shares @ v).swapaxes(1, 2)).reshape(count, self.conf.size)
        return Value(project(mixed, "wo", BIAS), levels=query.levels)


def layer_norm(
    input: Layer,
    act: str | None = None,
    name: str | None = None,
    *,
    epsilon: float = 1e-5,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each row less its mean and over its standard deviation, times a gain, plus a bias."""
    inputs = [one_layer(input)]
    conf = start("layer_norm", name, inputs, act, layer_attr)
    conf.epsilon = number("epsilon", epsilon, above=0)
    return finish(conf, inputs, "layer_norm", {"w0": param_attr}, bias_attr)


@layer_kind("layer_norm")
class LayerNorm(LayerKind):
    """(x - mean) / sqrt(variance + epsilon) * w + b over all of a row, with the biased variance."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec = self.real_input(0)
        if not self.conf.epsilon > 0:
            raise self.error(f"has epsilon {self.conf.epsilon}, which must be above 0.")
        self.weights["w0"] = Weight((1, spec.size), mean=1.0)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, spec.size))
        return Spec(spec.shape)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        centred = inputs[0].rows - inputs[0].rows.mean(axis=1, keepdims=True)
        variance = jnp.square(centred).mean(axis=1, keepdims=True)
        y = centred * jax.lax.rsqrt(variance + self.conf.epsilon) * weights["w0"]
        return (y + weights[BIAS] if BIAS in weights else y).reshape(len(y), *self.output.shape)


def position_encoding(
    input: Layer, name: str | None = None, *, layer_attr: Extra | None = None
) -> Layer:
    """`input` plus sinusoids of each step's position, from -1 to 1. Any length works."""
    inputs = [one_layer(input)]
    conf = start("position_encoding", name, inputs, layer_attr=layer_attr)
    return finish(conf, inputs, "position_encoding")


@layer_kind("position_encoding")
class PositionEncoding(LayerKind):
    """At step t of a sample, columns 2i and 2i + 1 get sin and cos of t / 10000 ** (2i / size)."""

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        return Spec((self.real_input(0).size,), steps=self.sequence_input(0).steps)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        (x,) = inputs
        level, columns = whole_samples(x.levels), np.arange(self.output.size)
        periods = 1e4 ** (columns // 2 * 2 / len(columns))
        if is_exporting():
            return Value(x.rows + _sinusoids(level.positions, periods), levels=x.levels)
        # In float32, the angles of late steps would lose their last digits.
        angles = np.arange(level.longest)[:, None] / periods
        table = jnp.asarray(np.where(columns % 2, np.cos(angles), np.sin(angles)), x.rows.dtype)
        return Value(x.rows + table[level.positions], levels=x.levels)


def _sinusoids(positions: jax.Array, periods: NDArray[np.float64]) -> jax.Array:
    """The same with no table as long as the sequences: each digit of a position has an angle."""
    angles = jnp.asarray(np.arange(len(periods))[None] % 2 * np.pi / 2, jnp.float32)
    for worth in (1, 64, 64**2, 64**3):
        table = np.arange(64)[:, None] * worth / periods % (2 * np.pi)
        angles += jnp.asarray(table, jnp.float32)[positions // worth % 64]
    return jnp.sin(angles)
