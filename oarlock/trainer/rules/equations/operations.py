"""The NumPy operations that can be compiled, each with its JAX counterpart."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Function = Callable[..., Any]

_BARRIER: Function = jax.lax.optimization_barrier


@dataclass(frozen=True, eq=False)
class Operation:
    """One thing that a tape can hold.

    Attributes:
        operands: How many leading arguments are values. Later ones, such as an axis, are fixed
            when the step is compiled. None for a JAX function, whose floats are its values.
        options: How many more arguments may be given by position.
        elementwise: Each result depends on the operands at its own place alone.
        rearranges: The result holds elements of the first operand, and may be a view of it.
        writes: It changes its first operand.
        joins: Users pass its operands in one list.
    """

    name: str
    numpy: Function
    jax: Function
    operands: int | None = 1
    options: int = 0
    elementwise: bool = False
    rearranges: bool = False
    writes: bool = False
    joins: bool = False

    @cached_property
    def on_jax_arrays(self) -> "Operation":
        """The same as an operator or method of a JAX array, whose result cannot be edited."""
        return replace(self, numpy=_on_copies(self.jax))


def _on_copies(function: Function) -> Function:
    """JAX may read a NumPy array's memory later, after the equation has changed it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(jnp.array(a) if isinstance(a, np.ndarray) else a for a in args), **kwargs)

    return call


@cache
def jax_operation(function: Function) -> Operation:
    """A call of one of JAX's own functions."""
    name = getattr(function, "__name__", "function")
    twin = next((each for each in OPERATIONS.values() if each.name == f"np.{name}"), None)
    # These are known to take no axis among their operands, so a whole number need not be fixed.
    known = twin is not POWER and function is getattr(jnp, name, None)
    if twin and known and (twin.elementwise or twin.joins):
        lowered = _joining(function) if twin.joins else function
        return replace(twin, name=f"jax's {name}", numpy=_on_copies(lowered), jax=lowered)
    return Operation(f"jax's {name}", _on_copies(function), function, operands=None)


def _joining(function: Function) -> Function:
    return lambda *arrays, **options: function(arrays, **options)


def _keeping_nan(reduce: Function) -> Function:
    """XLA's reductions with max and min can drop a NaN on the CPU."""

    def call(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        result = reduce(x, axis, keepdims=keepdims)
        return jnp.where(jnp.isnan(x).any(axis, keepdims=keepdims), jnp.nan, result)

    return call


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return _norm_keeping_nan(jnp.linalg.norm, x, ord=ord, axis=axis, keepdims=keepdims)


def _norm_keeping_nan(norm: Function, x: Any, **options: Any) -> Any:
    """Some norms are a maximum or a minimum."""
    result = norm(x, **options)
    if options.get("ord") not in (1, -1, np.inf, -np.inf):
        return result
    has_nan = jnp.isnan(x).any(options.get("axis"), keepdims=options.get("keepdims", False))
    return jnp.where(has_nan, jnp.nan, result)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    return jnp.clip(x, bounds.get("min", a_min), bounds.get("max", a_max))


def _power(x: Any, exponent: Any) -> Any:
    whole = isinstance(exponent, float) and exponent.is_integer()
    return jnp.power(x, int(exponent) if whole else exponent)


def _fit(value: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast as assignment does, which also drops leading axes of length 1."""
    value = jnp.asarray(value)
    return jnp.broadcast_to(value.reshape(value.shape[max(value.ndim - len(shape), 0) :]), shape)


def _assign(target: Any, index: Any, value: Any) -> Any:
    value = _fit(value, target[index].shape).astype(target.dtype)
    if all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in index):
        return value
    # Without the barrier, XLA's simplifier aborts the process on some reversals of the result.
    return _BARRIER(target.at[index].set(value))


def _put_mask(target: Any, mask: Any, values: Any) -> Any:
    return jnp.where(mask.reshape(target.shape), jnp.resize(values, target.shape), target)


def _assign_where(target: Any, mask: Any, value: Any) -> Any:
    return jnp.where(mask.reshape(mask.shape + (1,) * (target.ndim - mask.ndim)), value, target)


_UFUNC_NAMES = """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor cbrt ceil conjugate copysign cos cosh divide equal exp exp2 expm1 fabs floor
    floor_divide fmax fmin fmod greater greater_equal heaviside hypot invert isfinite isinf isnan
    less less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum multiply negative not_equal positive reciprocal remainder rint sign signbit sin
    sinh sqrt square subtract tan tanh trunc
"""

_ANY_NUMBER = 1000
# Names, how many operands they take, and how many options may follow by position.
_FUNCTIONS = [
    ("all any cumsum mean median prod round around sort std sum tril triu var", 1, 1),
    ("copy count_nonzero nan_to_num ones_like trace zeros_like", 1, 0),
    ("average nanmean nanstd nansum nanvar", 1, 1),
    ("dot full_like inner outer vdot", 2, 0),
    ("percentile quantile tensordot", 2, 1),
    ("einsum", _ANY_NUMBER, 0),
    ("roll", 1, 2),
]
_REARRANGING = [
    ("atleast_1d atleast_2d matrix_transpose ravel", 0),
    ("broadcast_to diag expand_dims flip reshape squeeze transpose", 1),
    ("moveaxis swapaxes", 2),
]


def _table() -> dict[Function, Operation]:
    table: dict[Function, Operation] = {}

    def add(function: Function, lowered: Function | None, *counts: int, **traits: bool) -> None:
        name = function.__name__
        operands, options = counts
        lowered = lowered or getattr(jnp, name)
        table[function] = Operation(f"np.{name}", function, lowered, operands, options, **traits)

    for name in _UFUNC_NAMES.split():
        add(getattr(np, name), None, getattr(np, name).nin, 0, elementwise=True)
    for names, operands, options in _FUNCTIONS:
        for name in names.split():
            add(getattr(np, name), None, operands, options)
    for names, options in _REARRANGING:
        for name in names.split():
            add(getattr(np, name), None, 1, options, rearranges=True)
    for extreme in (np.max, np.amax, np.min, np.amin):
        add(extreme, _keeping_nan(getattr(jnp, extreme.__name__)), 1, 1)
    for join in (np.stack, np.concatenate):
        lowered = _joining(getattr(jnp, join.__name__))
        add(join, lowered, _ANY_NUMBER, 0, joins=True)
        table[join] = replace(table[join], numpy=_joining(join))
    table[np.empty_like] = table[np.zeros_like]
    add(np.isclose, None, 2, 0, elementwise=True)
    add(np.power, _power, 2, 0, elementwise=True)
    add(np.clip, _clip, 3, 0, elementwise=True)
    add(np.where, None, 3, 0, elementwise=True)
    add(np.matmul, None, 2, 0)
    add(np.linalg.norm, _norm, 1, 3)
    add(np.linalg.vector_norm, partial(_norm_keeping_nan, jnp.linalg.vector_norm), 1, 0)
    add(np.putmask, _put_mask, 3, 0, writes=True)
    add(np.copyto, lambda target, value: _assign(target, (), value), 2, 0, writes=True)
    return table


OPERATIONS = _table()
"""By NumPy function or ufunc."""

POWER = OPERATIONS[np.power]
COPY = Operation("copy", lambda x: x.copy(), jnp.copy)
# Unlike the function, the method may be given a lower bound alone.
CLIP = replace(OPERATIONS[np.clip], numpy=lambda x, *args, **kwargs: x.clip(*args, **kwargs))
FLATTEN = Operation("flatten", lambda x: x.flatten(), jnp.ravel)
# The result's kind of number is applied to every result, so the cast itself has nothing to do.
ASTYPE = Operation("astype", lambda x, dtype: x.astype(dtype), lambda x, dtype: x, 1, 1)
INDEX = Operation("indexing", operator.getitem, operator.getitem, 1, 1, rearranges=True)
ASSIGN = Operation(
    "assignment",
    lambda target, value, index: operator.setitem(target, index, value),
    lambda target, value, index: _assign(target, index, value),
    2,
    1,
    writes=True,
)
# x[mask] has no fixed shape. It is compiled as all of x, and may only flow back under that mask.
SELECT = Operation("indexing with a mask", operator.getitem, lambda x, mask: x, 2)
ASSIGN_WHERE = Operation("assignment with a mask", operator.setitem, _assign_where, 3, writes=True)
REAL = Operation("the real part", np.real, jnp.real, rearranges=True)
IMAG = Operation("the imaginary part", np.imag, jnp.imag, rearranges=True)
CONSTANT = Operation("an array from outside", lambda x: x, lambda x: x)

OPERAND_KEYWORDS = frozenset(
    {"a_min", "a_max", "atol", "fill_value", "max", "min", "nan", "neginf", "posinf", "q", "rtol"}
)
OPTION_KEYWORDS = frozenset(
    {"axes", "axis", "ddof", "decimals", "k", "keepdims", "optimize", "ord", "shape", "shift"}
)
