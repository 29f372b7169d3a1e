"""Layers that rearrange, cut, join and reduce arrays along their axes."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.errors import DataError
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, array_layer
from oarlock.topology.kinds.base import Run, layer_kind

__all__ = [
    "concat_axis",
    "pad_axis",
    "reduce_axes",
    "reshape",
    "slice_axis",
    "softmax_axis",
    "top_k",
]

Weights = Mapping[str, jax.Array]


def _with_length(spec: Spec, axis: int, length: int) -> Spec:
    """The rows' shape once an axis of the batch has that length."""
    return Spec((*spec.shape[: axis - 1], length, *spec.shape[axis:]) if axis else spec.shape)


def reshape(
    input: Layer, shape: Sequence[int], name: str | None = None, *, regroup: bool = False
) -> Layer:
    """Each row in another shape.

    With `regroup` the size may differ: the batch's values are then cut into more or fewer rows.
    """
    layer = array_layer("reshape", name, one_layer(input), shape=shape)
    if layer.size != input.size and not regroup:
        raise layer._kind.error(
            f"cannot give rows of shape {input.shape} the shape {layer.shape}. To change the "
            "number of rows, pass regroup=True."
        )
    return layer


@layer_kind("reshape")
class Reshape(ArrayKind):
    """The same values in the same order."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        output = Spec(tuple(self.settings.shape))
        self.positive(length=min(output.shape, default=1))
        if output.size != self.real_input(0).size:
            self.refuse_sequences()
        return output

    def output_rows(self, given: Sequence[int]) -> int:
        return given[0] * self.inputs[0].size // self.output.size

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x: jax.Array = inputs[0].data
        if x.size % self.output.size:
            raise DataError(
                f"{self.subject} cuts a batch into rows of shape {self.output.shape}, which one of "
                f"shape {x.shape} does not fill. Use another batch size."
            )
        return x.reshape(x.size // self.output.size, *self.output.shape)


def slice_axis(
    input: Layer,
    start: int,
    stop: int,
    name: str | None = None,
    *,
    axis: int = 1,
    parts: int | None = None,
) -> Layer:
    """Positions `start` to `stop - 1` of an axis. On axis 0 they count `parts` equal parts."""
    source = one_layer(input)
    return array_layer("slice_axis", name, source, axis=axis, start=start, stop=stop, parts=parts)


@layer_kind("slice_axis")
class SliceAxis(ArrayKind):
    """A run of positions along one axis."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec, start, stop = self.real_input(0), self.settings.start, self.settings.stop
        self.axis = self.checked_axis(0)
        self.parts = spec.shape[self.axis - 1] if self.axis else self.settings.parts
        if not 0 <= start < stop <= self.parts:
            raise self.error(
                f"has start {start} and stop {stop}, which must rise from 0 to at most "
                f"{self.parts}, its {'axis length' if self.axis else 'parts'}."
            )
        return _with_length(spec, self.axis, stop - start)

    def output_rows(self, given: Sequence[int]) -> int:
        taken = self.settings.stop - self.settings.start
        return given[0] if self.axis else given[0] // self.parts * taken

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x = inputs[0].data
        unit, rest = divmod(x.shape[self.axis], self.parts)
        if rest:
            raise DataError(
                f"{self.subject} cuts a batch into {self.parts} equal parts, but has {len(x)} "
                "rows. Use another batch size."
            )
        start, stop = unit * self.settings.start, unit * self.settings.stop
        return jax.lax.slice_in_dim(x, start, stop, axis=self.axis)


def concat_axis(input: Sequence[Layer], name: str | None = None, *, axis: int = 1) -> Layer:
    """The inputs joined along an axis. Their other axes must be equal."""
    return array_layer("concat_axis", name, input, axis=axis)


@layer_kind("concat_axis")
class ConcatAxis(ArrayKind):
    """The inputs one after another."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        specs = [self.real_input(at) for at in range(len(self.inputs))]
        self.axis = axis = self.checked_axis(0)
        if len({(len(each.shape), _with_length(each, axis, 1)) for each in specs}) > 1:
            shapes = ", ".join(str(each.shape) for each in specs)
            raise self.error(f"needs inputs that differ on axis {axis} alone, but has {shapes}.")
        return _with_length(specs[0], axis, sum((0, *each.shape)[axis] for each in specs))

    def output_rows(self, given: Sequence[int]) -> int:
        return given[0] if self.axis else sum(given)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return jnp.concatenate([each.data for each in inputs], self.axis)


def pad_axis(
    input: Layer,
    before: int,
    after: int,
    name: str | None = None,
    *,
    axis: int = 1,
    value: float = 0.0,
) -> Layer:
    """An axis with so many copies of `value` at either end."""
    settings = {"axis": axis, "padding": [before, after], "arguments": [value]}
    return array_layer("pad_axis", name, one_layer(input), **settings)


@layer_kind("pad_axis")
class PadAxis(ArrayKind):
    """Constant padding."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec, padding = self.real_input(0), self.settings.padding
        self.axis = self.checked_axis()
        if len(padding) != 2 or min(padding) < 0 or len(self.settings.arguments) != 1:
            raise self.error("needs two paddings of at least 0, and one value.")
        return _with_length(spec, self.axis, spec.shape[self.axis - 1] + sum(padding))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x, (before, after) = inputs[0].data, self.settings.padding
        widths = [(before, after) if axis == self.axis else (0, 0) for axis in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=self.settings.arguments[0])


def reduce_axes(
    input: Layer, function: str = "sum", name: str | None = None, *, axis: int = 1
) -> Layer:
    """The "sum" or the "mean" over all axes from `axis` on. From axis 0, that is one row."""
    return array_layer("reduce_axes", name, one_layer(input), function=function, axis=axis)


@layer_kind("reduce_axes")
class ReduceAxes(ArrayKind):
    """Removes the trailing axes."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        functions: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "mean": jnp.mean}
        self.reduce, self.axis = self.chosen(functions), self.checked_axis(0)
        return Spec(self.real_input(0).shape[: max(self.axis - 1, 0)])

    def output_rows(self, given: Sequence[int]) -> int:
        return given[0] if self.axis else 1

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x = inputs[0].data
        return jnp.atleast_1d(self.reduce(x, tuple(range(self.axis, x.ndim))))


def softmax_axis(input: Layer, name: str | None = None, *, axis: int = 1) -> Layer:
    """The softmax along one axis, where `act="softmax"` takes it over the whole row."""
    return array_layer("softmax_axis", name, one_layer(input), axis=axis)


@layer_kind("softmax_axis")
class SoftmaxAxis(ArrayKind):
    """exp(x), divided by its sum along the axis."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.axis = self.checked_axis(0)
        return Spec(self.real_input(0).shape)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return jax.nn.softmax(inputs[0].data, self.axis)


def top_k(
    input: Layer, k: int = 1, function: str = "indices", name: str | None = None, *, axis: int = 1
) -> Layer:
    """The "indices", as real numbers, or the "values" of the `k` largest along an axis.

    They come in falling order, and of equal values the later comes first.
    """
    return array_layer("top_k", name, one_layer(input), k=k, function=function, axis=axis)


@layer_kind("top_k")
class TopK(ArrayKind):
    """Shortens an axis to its largest values, or to their places."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec, self.axis = self.real_input(0), self.checked_axis()
        self.gives_values = self.chosen({"indices": False, "values": True})
        length = spec.shape[self.axis - 1]
        if not 1 <= self.settings.k <= length:
            raise self.error(f"has k {self.settings.k}, which must be from 1 to {length}.")
        return _with_length(spec, self.axis, self.settings.k)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x = jnp.moveaxis(inputs[0].data, self.axis, -1)
        values, from_end = jax.lax.top_k(x[..., ::-1], self.settings.k)
        y = values if self.gives_values else (x.shape[-1] - 1 - from_end).astype(x.dtype)
        return jnp.moveaxis(y, -1, self.axis)
