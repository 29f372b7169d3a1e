"""Layers that multiply or compare vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.checks import number, whole_number
from oarlock.proto import LayerConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.lookups import entry_products, sum_by_row
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import SparseRows, whole_samples
from oarlock.topology.kinds.base import LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.dense.arithmetic import unit
from oarlock.topology.kinds.dense.formulas import (
    Formula,
    biased,
    expect_one_size,
    plain_layer,
    with_bias,
)

__all__ = [
    "conv_shift",
    "cos_sim",
    "dot_prod",
    "factorization_machine",
    "l2_distance",
    "linear_comb",
    "out_prod",
    "tensor",
]

_LARGEST = 2**31 - 1


def dot_prod(input1: Layer, input2: Layer, name: str | None = None) -> Layer:
    """The dot product of two rows."""
    return plain_layer("dot_prod", name, {"input1": input1, "input2": input2})


@layer_kind("dot_prod")
class DotProduct(Formula):
    """sum(a * b)."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        expect_one_size(self, 0, 1)
        return (1,)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = rows
        return (a * b).sum(axis=1)


def l2_distance(x: Layer, y: Layer, name: str | None = None) -> Layer:
    """The Euclidean distance between two rows. Where they are equal, its gradient is zero."""
    return plain_layer("l2_distance", name, {"x": x, "y": y})


@layer_kind("l2_distance")
class Distance(DotProduct):
    """|a - b|."""

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = rows
        squared = jnp.square(a - b).sum(axis=1)
        return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def cos_sim(a: Layer, b: Layer, scale: float = 1, size: int = 1, name: str | None = None) -> Layer:
    """`scale` times the cosine between `a` and `b`. A zero vector gives 0, with no gradient.

    With a `size` above 1, a row of `b` is that many vectors, and each gives one cosine. If only `a`
    is a sequence, each of its steps is compared with that sample's `b`.
    """
    size, scale = whole_number("size", size, most=_LARGEST), number("scale", scale)
    type = "cos" if size == 1 else "cos_vm"
    return plain_layer(type, name, {"a": a, "b": b}, "cos_sim", size=size, cos_scale=scale)


@layer_kind("cos", "cos_vm")
class Cosine(Formula):
    """cos_scale times the cosine of a with each of the `size` vectors in b, with no epsilon."""

    arity = 2

    def __init__(self, conf: LayerConfig, inputs: Sequence[Spec]) -> None:
        if len(inputs) == 2 and inputs[0].steps and not inputs[1].steps:
            self.rowwise = False  # type: ignore[misc]
        super().__init__(conf, inputs)

    def setup(self) -> Spec:
        return Spec(super().setup().shape, steps=self.inputs[0].steps)

    def shape(self, *specs: Spec) -> Shape:
        if self.conf.type == "cos":
            expect_one_size(self, 0, 1)
            return (1,)
        return (_vectors_in_second(self),)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        a, b = inputs
        if not self.rowwise:
            b = Value(whole_samples(a.levels).spread(b.rows), levels=a.levels)
        return Value(super().forward(weights, [a, b], run), levels=a.levels)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = (unit(each.reshape(len(each), -1, self.inputs[0].size)) for each in rows)
        return self.conf.cos_scale * (a * b).sum(axis=2)


def _vectors_in_second(kind: LayerKind) -> int:
    """The layer's size, where the second input has that many values for each of the first."""
    first, second = (spec.size for spec in kind.inputs)
    size = kind.conf.size or max(second // first, 1)
    if first * size != second:
        raise kind.error(
            f"has size {size} and {first} values in its {kind.input_name(0)}, so it needs "
            f"{first * size} in its {kind.input_name(1)}, which has {second}."
        )
    return size


def linear_comb(
    weights: Layer, vectors: Layer, size: int | None = None, name: str | None = None
) -> Layer:
    """The weighted sum of the `weights.size` vectors that lie one after another in `vectors`."""
    fields = {} if size is None else {"size": whole_number("size", size, most=_LARGEST)}
    inputs = {"weights": weights, "vectors": vectors}
    return plain_layer("convex_comb", name, inputs, "linear_comb_layer", **fields)


@layer_kind("convex_comb")
class LinearCombination(Formula):
    """w @ M, with M of shape [len(w), size]."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        return (_vectors_in_second(self),)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        w, vectors = rows
        return (w[:, :, None] * vectors.reshape(*w.shape, -1)).sum(axis=1)


def out_prod(input1: Layer, input2: Layer, name: str | None = None) -> Layer:
    """The outer product of two rows, flattened: `input2` times each value of `input1` in turn."""
    return plain_layer("out_prod", name, {"input1": input1, "input2": input2})


@layer_kind("out_prod")
class OuterProduct(Formula):
    """a[i] * b[j], at i * len(b) + j."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        return (specs[0].size * specs[1].size,)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = rows
        return a[:, :, None] * b[:, None]


def conv_shift(a: Layer, b: Layer, name: str | None = None) -> Layer:
    """The circular correlation of `a` with the centred kernel `b`, whose size must be odd."""
    return plain_layer("conv_shift", name, {"a": a, "b": b})


@layer_kind("conv_shift")
class CircularShift(Formula):
    """y[i] = sum over j of a[(i + j - len(b) // 2) % len(a)] * b[j]."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        if specs[1].size % 2 == 0:
            raise self.error(
                f"needs a kernel of odd size, but its {self.input_name(1)} has {specs[1].size}."
            )
        return (specs[0].size,)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = rows
        size, taps = a.shape[1], b.shape[1]
        columns = (np.arange(size)[:, None] + np.arange(taps) - taps // 2) % size
        return (a[:, columns] * b[:, None]).sum(axis=2)


def tensor(
    a: Layer,
    b: Layer,
    size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """`size` bilinear forms `a @ w[k] @ b`, plus a bias. The weights are [size, a.size, b.size]."""
    inputs = [one_layer(a, "a"), one_layer(b, "b")]
    conf = start("tensor", name, inputs, act, layer_attr)
    conf.size = whole_number("size", size, most=_LARGEST)
    return finish(conf, inputs, "tensor_layer", {"w0": param_attr}, bias_attr)


@layer_kind("tensor")
class Bilinear(Formula):
    """y[k] = a @ w[k] @ b. Paddle stores w in this order too, whatever its `dims` say."""

    applies_activation = True
    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        size, (a, b) = self.conf.size, (spec.size for spec in specs)
        if size < 1:
            raise self.error("needs a size of at least 1.")
        self.weights["w0"] = Weight((size, a, b), std=(a * b) ** -0.5)
        return (size,)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        a, b = rows
        return jnp.einsum("ni,kij,nj->nk", a, weights["w0"], b)


def factorization_machine(
    input: Layer,
    factor_size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """The sum over pairs i < j of `x[i] * x[j] * (v[i] @ v[j])`. The input may be sparse."""
    inputs = [one_layer(input)]
    conf = start("factorization_machine", name, inputs, act, layer_attr)
    conf.factor_size = whole_number("factor_size", factor_size, most=_LARGEST)
    return finish(conf, inputs, "factorization_machine", {"w0": param_attr})


@layer_kind("factorization_machine")
class FactorizationMachine(LayerKind):
    """Half the sum of (x @ v) ** 2 - x ** 2 @ v ** 2, with v of shape [in, factor_size]."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec = self.real_input(0, sparse=True)
        if self.conf.factor_size < 1:
            raise self.error("needs a factor_size of at least 1.")
        self.weights["w0"] = Weight((spec.size, self.conf.factor_size), std=spec.size**-0.5)
        if spec.sparse:
            self.lookups["w0"] = 0
        return with_bias(self, Spec((1,)))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        (x,), v = inputs, weights["w0"]
        if isinstance(x.data, SparseRows):
            terms = entry_products(x.data, v)
            # The entries of a repeated index add up before they are squared.
            totals = entry_products(replace(x.data, values=x.data.totals()), v)
            sums, squares = sum_by_row(x.data, terms), sum_by_row(x.data, terms * totals)
        else:
            sums, squares = x.rows @ v, x.rows**2 @ v**2
        return biased(self, (sums**2 - squares).sum(axis=1) / 2, weights)
