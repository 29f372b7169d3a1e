"""Views, joins, cuts and pads: operators that move values by their positions alone."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import DTypeLike

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten.promotion import Scalar, cast, held_as, long, result_type
from oarlock.topology.functions.aten.registry import operator

# No size reaches this, so a bound beyond it means "to the end".
_NO_BOUND = 2**31 - 1


def is_size(size: Any, number: int) -> bool:
    """Whether a size, which may be symbolic, is always `number`."""
    return isinstance(size, int) and size == number


@operator("view", "_unsafe_view", "view_copy")
def view(self: Array, size: Sequence[int]) -> Array:
    return self.reshape(size)


@operator("view.dtype")
def view_as_dtype(self: Array, dtype: DTypeLike) -> Array:
    if held_as(dtype) != dtype:
        raise ConfigError(
            f"A view as {np.dtype(dtype)} needs 64 bits, but JAX holds numbers in 32. "
            "Set the environment variable JAX_ENABLE_X64=1."
        )
    return self.view(dtype)


@operator("permute", "permute_copy")
def permute(self: Array, dims: Sequence[int]) -> Array:
    return self.transpose(dims)


@operator("expand", "expand_copy")
def expand(self: Array, size: Sequence[int], *, implicit: bool = False) -> Array:
    old = (1,) * (len(size) - self.ndim) + self.shape
    return jnp.broadcast_to(
        self, [a if is_size(b, -1) else b for a, b in zip(old, size, strict=True)]
    )


@operator("unsqueeze")
def unsqueeze(self: Array, dim: int) -> Array:
    return jnp.expand_dims(self, dim)


@operator("squeeze.dim", "squeeze.dims")
def squeeze(self: Array, dim: int | Sequence[int]) -> Array:
    dims = [dim] if isinstance(dim, int) else dim
    return self.squeeze([each for each in dims if self.ndim and is_size(self.shape[each], 1)])


@operator("flip")
def flip(self: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(self, dims) if self.ndim else self


@operator("repeat")
def repeat(self: Array, repeats: Sequence[int]) -> Array:
    pairs = list(zip(repeats, (1,) * (len(repeats) - self.ndim) + self.shape, strict=True))
    spread = self.reshape([each for _, size in pairs for each in (1, size)])
    copies = jnp.broadcast_to(spread, [each for pair in pairs for each in pair])
    return copies.reshape([count * size for count, size in pairs])


@operator("cat")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    # A tensor of shape [0] joins any other, as an empty cache of keys does.
    parts = [each for each in tensors if each.shape != (0,)]
    dtype = result_type(*tensors)
    if not parts:
        return jnp.zeros(0, dtype)
    return jnp.concatenate([each.astype(dtype) for each in parts], dim)


@operator("split_with_sizes", "split_with_sizes_copy")
def split_with_sizes(self: Array, split_sizes: Sequence[int], dim: int = 0) -> list[Array]:
    if all(isinstance(each, int) for each in split_sizes):
        # Its gradient is one concatenation, where that of slices is a sum of pads.
        return list(lax.split(self, split_sizes, dim % self.ndim))
    ends = accumulate(split_sizes)
    return [slice_(self, dim, end - size, end) for size, end in zip(split_sizes, ends, strict=True)]


def _position(index: Any, size: Any, default: Any) -> Any:
    """A bound of a slice, from 0 to `size`."""
    if index is None:
        return default
    if isinstance(index, int) and abs(index) >= _NO_BOUND:
        return size if index > 0 else 0
    # This is 1 for a negative index. A symbolic one may have either sign, and cannot be compared.
    from_end = min_dim(max_dim(-index, 0), 1)
    return min_dim(max_dim(index + from_end * size, 0), size)


def _bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    start = _position(start, size, 0)
    return start, max_dim(_position(end, size, size), start)


@operator("slice.Tensor", "slice_copy.Tensor")
def slice_(
    self: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    starts, ends, steps = [0] * self.ndim, list(self.shape), [1] * self.ndim
    (starts[dim], ends[dim]), steps[dim] = _bounds(self.shape[dim], start, end), step
    if is_size(starts[dim], 0) and ends[dim] == self.shape[dim] and step == 1:
        return self
    return lax.slice(self, starts, ends, steps if step != 1 else None)


@operator("slice_scatter")
def slice_scatter(
    self: Array,
    src: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    first = _position(start, self.shape[dim], 0)
    src = src.astype(self.dtype)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(self, src, first, dim % self.ndim)
    places = first + step * jnp.arange(src.shape[dim])
    index = (slice(None),) * (dim % self.ndim) + (places,)
    return self.at[index].set(src, unique_indices=True)


@operator("select.int", "select_copy.int")
def select(self: Array, dim: int, index: Scalar) -> Array:
    # One that is no int is symbolic, or a tensor's item, which may be out of range.
    index = index if isinstance(index, int) else jnp.asarray(index)
    return self.at[(slice(None),) * (dim % self.ndim) + (index,)].get(mode="fill")


@operator("select_scatter", whole=True)
def select_scatter(self: Array, src: Array, dim: int, index: int) -> Array:
    return slice_scatter(self, jnp.expand_dims(src, dim), dim, index)


@operator("diagonal", "diagonal_copy", whole=True)
def diagonal(self: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    x = jnp.moveaxis(self, (dim1, dim2), (-2, -1))
    return x[..., *_diagonal_places(x, offset)]


@operator("diagonal_scatter", whole=True)
def diagonal_scatter(
    self: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    x = jnp.moveaxis(self, (dim1, dim2), (-2, -1))
    x = x.at[..., *_diagonal_places(x, offset)].set(src.astype(x.dtype), unique_indices=True)
    return jnp.moveaxis(x, (-2, -1), (dim1, dim2))


def _diagonal_places(x: Array, offset: int) -> tuple[Array, Array]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = jnp.arange(max_dim(min_dim(x.shape[-2] - row, x.shape[-1] - column), 0))
    return steps + row, steps + column


@operator("unfold", "unfold_copy", whole=True)
def unfold(self: Array, dimension: int, size: int, step: int) -> Array:
    if not self.ndim:
        return self[None][:size]
    axis = dimension % self.ndim
    starts = step * jnp.arange((self.shape[axis] - size) // step + 1)
    windows = jnp.take(self, starts[:, None] + jnp.arange(size)[None], axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1)


Strides = tuple[Sequence[int], int]
"""The strides and the storage offset that torch gave a tensor."""


def _addresses(size: Sequence[int], stride: Sequence[int], offset: int) -> Array:
    steps = (lax.broadcasted_iota(long(), size, at) * each for at, each in enumerate(stride))
    return sum(steps, jnp.full(size, offset, long()))


def _storage(x: Array, strides: Strides | None) -> Array:
    """The memory that torch would hold `x` in. What lies between its values is unknown, so NaN."""
    if strides is None or not x.size:
        return x.ravel()
    stride, offset = strides
    length = offset + 1 + sum((size - 1) * each for size, each in zip(x.shape, stride, strict=True))
    places = _addresses(x.shape, stride, offset).ravel()
    sources = jnp.full(length, x.size, long()).at[places].set(jnp.arange(x.size, dtype=long()))
    return jnp.take(x.ravel(), sources)


@operator("as_strided", "as_strided_copy")
def as_strided(
    self: Array,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
    *,
    strides: Strides | None = None,
) -> Array:
    """`strides` are those of `self`, and are needed unless it is contiguous from offset 0."""
    offset = (strides[1] if strides else 0) if storage_offset is None else storage_offset
    return jnp.take(_storage(self, strides), _addresses(size, stride, offset))


@operator("as_strided_scatter")
def as_strided_scatter(
    self: Array,
    src: Array,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
    *,
    strides: Strides | None = None,
) -> Array:
    offset = (strides[1] if strides else 0) if storage_offset is None else storage_offset
    storage = _storage(self, strides).at[_addresses(size, stride, offset)].set(src)
    return storage[_addresses(self.shape, *strides)] if strides else storage.reshape(self.shape)


@operator("resize_", "resize")
def resize(self: Array, size: Sequence[int], **_: Any) -> Array:
    return constant_pad_nd(self.ravel(), [0, math.prod(size) - self.size]).reshape(size)


def _widths(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Torch lists the last axis first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@operator("constant_pad_nd")
def constant_pad_nd(self: Array, pad: Sequence[int], value: Scalar = 0) -> Array:
    return lax.pad(self, cast(value, self.dtype), [(*each, 0) for each in _widths(self, pad)])


def _pad_with_own_values(reflect: bool, self: Array, padding: Sequence[int]) -> Array:
    for axis, (before, after) in enumerate(_widths(self, padding)):
        if not (is_size(before, 0) and is_size(after, 0)):
            last = self.shape[axis] - 1
            places = jnp.arange(last + 1 + before + after) - before
            places = last - jnp.abs(last - jnp.abs(places)) if reflect else places
            self = jnp.take(self, jnp.maximum(places, 0), axis, mode="clip")
    return self


for _rank in (1, 2, 3):
    operator(f"reflection_pad{_rank}d", whole=True)(partial(_pad_with_own_values, True))
    operator(f"replication_pad{_rank}d", whole=True)(partial(_pad_with_own_values, False))

operator("sym_size.int")(lambda self, dim: self.shape[dim])
operator("sym_numel")(lambda self: self.size)
