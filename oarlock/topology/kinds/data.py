"""The layer that a field of each sample feeds."""

import json
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, DataError, choices
from oarlock.proto import LayerConfig
from oarlock.proto.shapes import Shape, same_layout
from oarlock.topology.builder.node import Layer, finish, start
from oarlock.topology.compiler.values import Spec, Steps, Value
from oarlock.topology.data_type import (
    ARRAY,
    DENSE,
    INTEGER,
    ITEM_NAMES,
    NESTING_NAMES,
    InputType,
    array,
    resolved,
)
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.topology.kinds.base import LayerKind, Run, layer_error, layer_kind

__all__ = ["data"]

AS_FED = "as_fed"
"""The extra output of an `array` field, which has the field's own dtype."""


def data(name: str, type: InputType, height: int | None = None, width: int | None = None) -> Layer:
    """An input of the model: the field `name` of each sample.

    Args:
        name: The layer's name, and the key of the field in a sample that is a dict.
        type: One of `data_type`'s, which gives the shape. Each sample is checked against it.
        height: With `width`, it makes a dense vector an image, in channel, height, width order.
        width: The image's width.

    Example:
        >>> from oarlock.topology import data_type, layer
        >>> image = layer.data("image", data_type.dense_vector(3 * 32 * 32), height=32, width=32)
        >>> label = layer.data("label", data_type.integer_value(10))
    """
    if name is None:
        raise ArgumentError("A data layer needs a name: the key of its field in a sample.")
    conf = start("data", name, [])
    set_input_type(conf, type)
    conf.size = type.dim
    if height is not None or width is not None:
        if type.type == ARRAY:
            raise layer_error(conf, f"is {type}, whose shape leaves no use for a height and width.")
        conf.height = whole_number("height", height, most=2**31 - 1)
        conf.width = whole_number("width", width, most=2**31 - 1)
    return finish(conf, [], "data")


def set_input_type(conf: LayerConfig, input_type: object) -> None:
    """Record in a data layer what it is fed."""
    if not isinstance(input_type, InputType):
        raise ArgumentError(
            f"The type of data layer {conf.name!r} must come from data_type, such as "
            f"data_type.dense_vector(784), got {describe(input_type)}."
        )
    input_type = resolved(input_type)
    if conf.HasField("input_type") and _input_type(conf) != input_type:
        raise layer_error(conf, f"is {_input_type(conf)}, but data_types gives {input_type}.")
    conf.input_type.type = input_type.type
    conf.input_type.dim = input_type.dim
    if input_type.seq_type:
        conf.input_type.seq_type = input_type.seq_type
    if input_type.type == ARRAY:
        conf.shape[:] = input_type.shape
        conf.options = json.dumps({"dtype": input_type.dtype})


def _input_type(conf: LayerConfig) -> InputType:
    stored = conf.input_type
    if stored.type == ARRAY:
        try:
            return array(
                (*[None] * stored.seq_type, *conf.shape), json.loads(conf.options)["dtype"]
            )
        except (ValueError, KeyError, TypeError):
            raise layer_error(conf, "is an array, but has no valid shape and dtype.") from None
    return InputType(dim=stored.dim, type=stored.type, seq_type=stored.seq_type)


@layer_kind("data")
class Data(LayerKind):
    """Real numbers as [rows, *shape], integers as [rows], or sparse rows.

    A layer whose type the config does not give is dense, unless it is fed one integer a sample.

    Attributes:
        dtype: That of an `array` field, and otherwise None.
    """

    applies_activation = False
    dtype: str | None = None

    def setup(self) -> Spec:
        spec = self._spec()
        if self.conf.HasField("columns_conf"):
            self._check_columns(spec)
        return spec

    def _check_columns(self, spec: Spec) -> None:
        conf = self.conf.columns_conf
        is_item, words = not (spec.steps or spec.sparse), len(conf.vocabulary)
        is_dense, is_id = is_item and not spec.classes, is_item and 0 < (spec.classes or 0) >= words
        fits = {
            "numbers": is_dense and len(conf.offsets) <= spec.size,
            "date": is_dense and spec.size == 1 + 2 * len(conf.periods) and all(conf.periods),
            "text": is_dense and words <= spec.size,
            "image": is_dense and math.prod(conf.image_shape) == spec.size,
            "class": is_id,
            "category": is_id,
            "list": not is_item,
        }
        if conf.kind not in fits:
            raise self.error(f"has columns of the kind {conf.kind!r}. {choices(conf.kind, fits)}")
        if not fits[conf.kind] or (len(conf.columns) > 1 and conf.kind != "numbers"):
            raise self.error(f"has a columns_conf of the kind {conf.kind!r} that does not fit it.")

    def _spec(self) -> Spec:
        self.expect_inputs(0)
        conf = self.conf
        if conf.size < 1:
            raise self.error("needs a size of at least 1.")
        if not conf.HasField("input_type"):
            return Spec(self._dense_shape(), declared=False)
        given = _input_type(conf)
        if given.type not in (*ITEM_NAMES, ARRAY) or given.seq_type not in NESTING_NAMES:
            raise self.error(f"has type {given}, which oarlock cannot feed.")
        # Paddle configs often give a label the size 1, whatever the number of classes.
        if given.dim != conf.size and not (given.type == INTEGER and conf.size == 1):
            raise self.error(f"has size {conf.size}, but its type is {given}.")
        steps = tuple(Steps(conf.name, level) for level in range(given.seq_type))
        if given.type == ARRAY:
            self.dtype, self.extras[AS_FED] = given.dtype, Spec(given.shape, steps=steps)
            return self.extras[AS_FED]
        if given.type == DENSE:
            return Spec(self._dense_shape(), steps=steps)
        if conf.height * conf.width > 1:
            raise self.error(f"is {given}, which cannot have a height and a width.")
        if given.type == INTEGER:
            return Spec((), classes=given.dim, steps=steps)
        return Spec((given.dim,), sparse=True, steps=steps)

    def _dense_shape(self) -> Shape:
        conf = self.conf
        if not (conf.height and conf.width):
            return (conf.size,)
        extent = (conf.depth,) * (conf.depth > 1) + (conf.height, conf.width)
        channels, rest = divmod(conf.size, max(conf.depth, 1) * conf.height * conf.width)
        if rest:
            raise self.error(
                f"has size {conf.size}, which is no whole number of "
                f"{' x '.join(map(str, extent))} channels."
            )
        return (channels, *extent)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        """Check and shape what was fed, which the compiler passes as the only input."""
        fed, spec = inputs[0].data, self.output
        data, levels = (fed.data, fed.levels) if isinstance(fed, Packed) else (fed, ())
        sparse = isinstance(data, SparseRows)
        if (len(levels), sparse) != (len(spec.steps), spec.sparse) or (
            sparse and data.width != spec.size
        ):
            raise DataError(
                f"Field {self.conf.name!r} of the batch does not fit its data layer's type. Make "
                "batches of sequences and sparse vectors with the compiled model's `pack`."
            )
        if self.dtype:
            exact = self._array(data, self.dtype)
            plain = exact if jnp.iscomplexobj(exact) else exact.astype(jnp.float32)
            return Value(plain, extras={AS_FED: exact}, levels=levels)
        return Value(data if sparse else self._dense(data), levels=levels)

    def _array(self, fed: jax.Array, dtype: str) -> jax.Array:
        shape = self.output.shape
        if not same_layout(fed.shape[1:], shape) or _breadth(fed.dtype) > _breadth(dtype):
            raise self._misfit(fed, f"{dtype} of shape {shape} for each sample")
        return fed.reshape(len(fed), *shape).astype(dtype)

    def _dense(self, fed: jax.Array) -> jax.Array:
        spec = self.output
        ids = jnp.issubdtype(fed.dtype, jnp.integer) and fed.shape[1:] in ((), (1,))
        if spec.classes is not None or (ids and not spec.declared and spec.size > 1):
            if not ids:
                raise self._misfit(fed, "integers of shape (samples,)")
            return fed.reshape(-1).astype(jnp.int32)
        if not same_layout(fed.shape[1:], spec.shape) or jnp.iscomplexobj(fed):
            raise self._misfit(fed, f"real numbers of shape {spec.shape} for each sample")
        return fed.reshape(len(fed), *spec.shape).astype(jnp.float32)

    def _misfit(self, fed: jax.Array, needed: str) -> DataError:
        return DataError(
            f"Field {self.conf.name!r} of the batch is {fed.dtype} of shape {fed.shape}, but its "
            f"data layer needs {needed}."
        )


def _breadth(dtype: DTypeLike) -> int:
    """0 for whole numbers and booleans, 1 for real numbers, and 2 for complex ones."""
    return jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)
