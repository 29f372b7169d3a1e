"""What flows between layers: its description before the run, and its arrays during it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.proto.shapes import Shape
from oarlock.topology.inputs.ragged import Levels, Packed, SparseRows, poisoned, resized


@dataclass(frozen=True, eq=False)
class Steps:
    """The lengths of one level of sequences. Two values that share this object share the lengths.

    Attributes:
        field: The data layer that they come from, or "" where a layer computes them.
        level: Which of that data layer's levels they are.
    """

    field: str = ""
    level: int = 0


@dataclass(frozen=True)
class Spec:
    """What is known of a layer's output before it runs.

    Attributes:
        shape: The axes of one row, such as (size,) or (channels, height, width). A row is a sample,
            or one step of a sequence.
        classes: For integer values, how many there are. None for real values.
        batch_axis: Where the axis of rows stands among those of `shape`.
        declared: False for a data layer whose type the config does not give.
        steps: One entry for a sequence, and two for a nested one.
        sparse: Whether rows come as lists of entries.
    """

    shape: Shape
    _: KW_ONLY
    classes: int | None = None
    batch_axis: int = 0
    declared: bool = True
    steps: tuple[Steps, ...] = ()
    sparse: bool = False

    @property
    def size(self) -> int:
        """The number of values in one row."""
        return math.prod(self.shape)


class Residual(NamedTuple):
    """What saturation hid of a value. See `saturation`.

    Attributes:
        compute: Gives it in the value's shape, or None if there turns out to be none.
        depth: How many layers that goes back through.
    """

    compute: Callable[[], jax.Array | None]
    depth: int


@dataclass(frozen=True)
class Value:
    """A layer's output for one batch.

    Attributes:
        data: The main output: an array, or for a sparse input its SparseRows.
        extras: Further outputs, which an input picks by its `input_layer_argument`.
        logits: Where `data` is the softmax or the sigmoid of something, that name and that array.
        levels: How the rows form sequences.
        sums: Each sequence's sum of rows, where that alone has the gradient. See `Graph.bags`.
        residual_of: A `data` and its residual. See `residual`.
    """

    data: Any
    _: KW_ONLY
    extras: Mapping[str, jax.Array] = field(default_factory=dict)
    logits: tuple[str, jax.Array] | None = None
    levels: Levels = ()
    sums: jax.Array | None = field(default=None, repr=False)
    residual_of: tuple[jax.Array, Residual] | None = field(default=None, repr=False)

    @property
    def residual(self) -> Residual | None:
        """That of `data`, if it may have saturated. A copy with other `data` has None."""
        pair = self.residual_of
        return pair[1] if pair and pair[0] is self.data else None

    @property
    def rows(self) -> jax.Array:
        """`data` as a dense [rows, size] matrix."""
        return self.data.dense() if isinstance(self.data, SparseRows) else as_rows(self.data)

    @property
    def holds_ids(self) -> bool:
        """Whether `data` is an array of integers."""
        return not isinstance(self.data, SparseRows) and jnp.issubdtype(
            self.data.dtype, jnp.integer
        )

    @property
    def valid(self) -> jax.Array:
        """For each row, whether it is real. Only sequences have rows that are padding."""
        return self.levels[-1].valid if self.levels else jnp.ones(len(self.data), bool)

    def result(self) -> Any:
        """As callers get it: an array, or for sequences a Packed."""
        data = self.rows if isinstance(self.data, SparseRows) else self.data
        return Packed(data, self.levels) if self.levels else data

    def map_rows(self, function: Any) -> "Value":
        """With `function` applied to the data, the logits and the residual."""
        data, residual = function(self.data), self.residual
        logits = self.logits and (self.logits[0], function(self.logits[1]))
        moved = residual and (data, residual._replace(compute=partial(_mapped, function, residual)))
        return replace(self, data=data, logits=logits, residual_of=moved)

    def laid_out_as(self, levels: Levels) -> "Value":
        """With the rows of `levels`, whose lengths must be its own. If they are not, it is NaN."""
        if all(own is other for own, other in zip(self.levels, levels, strict=True)):
            return self
        pairs = zip(self.levels, levels, strict=True)
        equal = jnp.array([_same_lengths(own.lengths, other.lengths) for own, other in pairs]).all()
        capacity = levels[-1].capacity
        if isinstance(self.data, SparseRows):
            data = replace(self.data, count=capacity, values=poisoned(self.data.values, equal))
            return Value(data, levels=levels)
        return replace(
            self.map_rows(lambda x: poisoned(resized(x, capacity), equal)), levels=levels
        )


def as_rows(array: jax.Array) -> jax.Array:
    """Flatten each row."""
    return array.reshape(array.shape[0], math.prod(array.shape[1:]))


def _mapped(function: Callable[[jax.Array], jax.Array], residual: Residual) -> jax.Array | None:
    found = residual.compute()
    return None if found is None else function(found)


def _same_lengths(first: jax.Array, second: jax.Array) -> jax.Array:
    common = jax.core.min_dim(len(first), len(second))
    return (first[:common] == second[:common]).all() & (first.sum() == second.sum())
