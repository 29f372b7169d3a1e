"""The types of the fields in a sample.

Each kind of item comes plain, as a sequence (a list of items), and as a sub-sequence (a list of
lists of items). An `array` has any shape and dtype, and its first axis may have any length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError

__all__ = [
    "InputType",
    "array",
    "dense_vector",
    "dense_vector_sequence",
    "dense_vector_sub_sequence",
    "integer_value",
    "integer_value_sequence",
    "integer_value_sub_sequence",
    "sparse_binary_vector",
    "sparse_binary_vector_sequence",
    "sparse_binary_vector_sub_sequence",
    "sparse_float_vector",
    "sparse_float_vector_sequence",
    "sparse_float_vector_sub_sequence",
]

# Paddle's numbers, which InputTypeConfig stores.
DENSE, SPARSE_BINARY, SPARSE_FLOAT, INTEGER = range(4)
ITEM_NAMES = {
    DENSE: "dense_vector",
    SPARSE_BINARY: "sparse_binary_vector",
    SPARSE_FLOAT: "sparse_float_vector",
    INTEGER: "integer_value",
}
NESTING_NAMES = {0: "", 1: "_sequence", 2: "_sub_sequence"}
ARRAY = 1000

NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}
_DTYPES = (
    *("bool", "int8", "int16", "uint8", "uint16", "float16", "bfloat16"),
    *NARROWED.values(),
    *NARROWED,
)


@dataclass(frozen=True, kw_only=True)
class InputType:
    """What one field of a sample holds. Make one with the functions of this module."""

    dim: int
    type: int
    seq_type: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = ""
    _asked: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        if self.type == ARRAY:
            return f"array({(None,) * self.seq_type + self.shape}, {self.dtype!r})"
        if self.type in ITEM_NAMES and self.seq_type in NESTING_NAMES:
            return f"{ITEM_NAMES[self.type]}{NESTING_NAMES[self.seq_type]}({self.dim})"
        return f"InputType(dim={self.dim}, type={self.type}, seq_type={self.seq_type})"


def _input_type(type: int, dim: int, seq_type: int) -> InputType:
    return InputType(
        dim=whole_number("value_range" if type == INTEGER else "dim", dim, most=2**31 - 1),
        type=type,
        seq_type=whole_number("seq_type", seq_type, least=0, most=2),
    )


def array(shape: int | Sequence[int | None], dtype: DTypeLike | None = None) -> InputType:
    """An array of this shape for each sample, where `()` is a single number.

    Functions of your own get the field in its dtype, and built-in layers get it as float32.

    Args:
        shape: The first length may be None, for any length. The field is then a sequence, which a
            loss gets as `(values, mask)`: padded with zeros, and true at the real steps.
        dtype: By default float32, or float64 for a function whose parameters are float64. A dtype
            of 64 bits stands for that of 32 unless JAX's x64 is on.

    Example:
        >>> from oarlock.topology import data_type
        >>> inputs = {
        ...     "image": data_type.array((28, 28), "uint8"),  # a batch is [batch, 28, 28]
        ...     "boxes": data_type.array((None, 4)),  # [batch, steps, 4], and a mask [batch, steps]
        ... }
    """
    lengths = list(shape) if isinstance(shape, Sequence) else [shape]
    is_sequence = isinstance(shape, Sequence) and bool(lengths) and lengths[0] is None
    if any(each is None for each in lengths[1:]):
        raise ArgumentError(
            f"Only the first length in shape {describe(shape)} may be None. Pad the other axes "
            "yourself."
        )
    what = f"Each length in shape {describe(shape)}"
    axes = tuple(whole_number(what, each) for each in lengths[is_sequence:])
    try:
        name = "float32" if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _DTYPES:
        raise ArgumentError(f"dtype must be one of {', '.join(_DTYPES)}, got {describe(dtype)}.")
    return InputType(
        dim=whole_number(f"The size of shape {axes}", math.prod(axes), most=2**31 - 1),
        type=ARRAY,
        seq_type=int(is_sequence),
        shape=axes,
        dtype=jax.dtypes.canonicalize_dtype(name).name,
        _asked="" if dtype is None else name,
    )


def resolved(input_type: InputType, default: str = "float32") -> InputType:
    """With an array's dtype as JAX takes it now, and with `default` if none was given."""
    if input_type._asked is None:
        return input_type
    dtype = jax.dtypes.canonicalize_dtype(input_type._asked or default)
    return replace(input_type, dtype=dtype.name, _asked=None)


def dense_vector(dim: int, seq_type: int = 0) -> InputType:
    """The type of a field of `dim` real numbers, given as a list or an array.

    A batch of them is float32, with shape [batch, dim].

    Args:
        dim: How many numbers a sample has.
        seq_type: 1 for a sequence of such vectors, and 2 for a sequence of sequences.

    Example:
        >>> from oarlock.topology import data_type, layer
        >>> layer.data("pixel", data_type.dense_vector(64)).size
        64
    """
    return _input_type(DENSE, dim, seq_type)


def dense_vector_sequence(dim: int) -> InputType:
    """A list of `dense_vector` items."""
    return dense_vector(dim, 1)


def dense_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `dense_vector` items."""
    return dense_vector(dim, 2)


def integer_value(value_range: int, seq_type: int = 0) -> InputType:
    """The type of a field with one whole number, such as a class label or a token.

    A batch of them is int32, with shape [batch].

    Args:
        value_range: How many values there are. Each is from 0 to `value_range - 1`.
        seq_type: 1 for a sequence of such numbers, and 2 for a sequence of sequences.

    Example:
        >>> from oarlock.topology import data_type, layer
        >>> label = layer.data("label", data_type.integer_value(10))  # a digit, from 0 to 9
    """
    return _input_type(INTEGER, value_range, seq_type)


def integer_value_sequence(value_range: int) -> InputType:
    """The type of a field with a list of whole numbers of any length, such as a text's tokens.

    A function of your own gets a batch as `(values, mask)`. Both have shape [batch, steps]: the
    values are padded with zeros, and the mask is true at the real steps.

    Args:
        value_range: How many values there are. Each is from 0 to `value_range - 1`.

    Example:
        >>> from oarlock import infer, parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> words = layer.data("words", data_type.integer_value_sequence(1000))
        >>> model = topology.parse_network(layer.embedding(words, 8))
        >>> vectors = infer(model, parameters.create(model), [{"words": [5, 2, 7]}, {"words": [9]}])
        >>> [each.shape for each in vectors]
        [(3, 8), (1, 8)]
    """
    return integer_value(value_range, 1)


def integer_value_sub_sequence(value_range: int) -> InputType:
    """A list of lists of `integer_value` items."""
    return integer_value(value_range, 2)


def sparse_binary_vector(dim: int, seq_type: int = 0) -> InputType:
    """A vector of `dim` zeros and ones, as the list of the indices of its ones."""
    return _input_type(SPARSE_BINARY, dim, seq_type)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_binary_vector` items."""
    return sparse_binary_vector(dim, 1)


def sparse_binary_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_binary_vector` items."""
    return sparse_binary_vector(dim, 2)


def sparse_float_vector(dim: int, seq_type: int = 0) -> InputType:
    """A vector of `dim` numbers, as (index, value) pairs or a dict of those that are not zero."""
    return _input_type(SPARSE_FLOAT, dim, seq_type)


def sparse_float_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_float_vector` items."""
    return sparse_float_vector(dim, 1)


def sparse_float_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_float_vector` items."""
    return sparse_float_vector(dim, 2)
