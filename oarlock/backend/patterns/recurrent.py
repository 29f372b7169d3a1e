"""Finding an LSTM or a GRU in a scan, by what its body computes.

The body is run on symbols. What does not depend on the carry is computed for all steps at once.
What does becomes an expression, which is then compared with the cells' equations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from oarlock.backend.kernels.recurrent import Equations, Recurrence
from oarlock.backend.rewrite import equations, opened


class _NoCellError(Exception):
    pass


class _Known(NamedTuple):
    """A value that does not depend on the carry. If it varies, its first axis is the steps."""

    array: Any
    varies: bool = False


@dataclass(frozen=True, eq=False)
class _Term:
    """A [sequences, units] value that depends on the carry.

    Attributes:
        operation: A primitive's name; or "carry", whose operand is its position; or "affine", for
            `carry @ matrix + offset`. Those are its operands, and the offset may be None.
    """

    operation: str
    operands: tuple[Any, ...]


class _Oriented(NamedTuple):
    """A term as the body holds it. Under `vmap` that is often transposed."""

    term: _Term
    is_transposed: bool = False


def _equations_of_cells() -> Iterator[tuple[Equations, Any]]:
    """A word in capitals stands for a carry, any other for an affine term."""
    f, i, o, u, r = (("logistic", each) for each in "fiour")
    memory = "add", ("mul", f, "C"), ("mul", i, ("tanh", "a"))
    yield Equations.LSTM, ("mul", o, ("tanh", ("as", "memory", memory)))
    new = "tanh", ("add", ("known", "x"), ("mul", r, "a"))
    yield Equations.GRU_RESET_AFTER, ("add", ("mul", ("sub", 1, u), new), ("mul", u, "H"))
    yield Equations.GRU_RESET_AFTER, ("add", new, ("mul", u, ("sub", "H", new)))


def native_scan(equation: Any) -> Any:
    """A jaxpr that gives this scan's results by the recurrent kernel, or None if it is no cell."""
    body = equation.params["jaxpr"]
    avals = [each.aval for each in equation.invars]
    if equation.effects or not all(hasattr(each, "ndim") for each in avals):
        return None
    carried = [each.aval for each in equation.outvars[: _carry_count(equation)]]
    if not equation.params["length"] or len(carried) not in (1, 2):
        return None
    if any(each.ndim != 2 or each.dtype != jnp.float32 or not each.size for each in carried):
        return None
    if any(map(_needs_single_steps, equations(body))):
        return None
    try:
        return jax.make_jaxpr(partial(_scanned, equation, body))(*avals)
    except _NoCellError:
        return None


def _needs_single_steps(equation: Any) -> bool:
    """Whether it might give other numbers if it ran once for all steps.

    A custom gradient that clips would clip their sum. A mapped `rbg` draw uses only its first key.
    """
    types = (str(getattr(each.aval, "dtype", "")) for each in equation.invars)
    is_rbg = equation.primitive.name == "rng_bit_generator" or any("rbg" in it for it in types)
    return is_rbg or equation.primitive.name == "custom_vjp_call"


def _carry_count(equation: Any) -> int:
    pairs = zip(equation.outvars, opened(equation.params["jaxpr"]).outvars, strict=True)
    return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)


def _scanned(equation: Any, body: Any, *operands: Any) -> list[Any]:
    steps, count = equation.params["length"], _carry_count(equation)
    pairs = zip(operands, opened(body).invars, strict=True)
    given: list[Any] = [_Known(each, each.ndim > inner.aval.ndim) for each, inner in pairs]
    first = sum(not each.varies for each in given) - count
    starts = operands[first : first + count]
    given[first : first + count] = [_Oriented(_Term("carry", (at,))) for at in range(count)]
    results = _run(body, given)
    if any(type(each) is not _Oriented or each.is_transposed for each in results[:count]):
        raise _NoCellError
    after = [each.term for each in results[:count]]
    cell, order, found = _recognised(after)

    (sequences, size), reverse = starts[0].shape, equation.params["reverse"]
    parts = [found[name].operands for name in ("aifo" if cell is Equations.LSTM else "ura")]
    matrices, offsets, small = [each[1] for each in parts], [each[2] for each in parts], None
    if any(each.shape != (size, size) for each in matrices):
        raise _NoCellError
    if cell is not Equations.LSTM:
        if (bias := offsets[2]) is not None and bias.shape[:2] != (1, 1):
            raise _NoCellError
        offsets[2], small = found["x"].array, None if bias is None else bias.ravel()
    whole = [
        jnp.broadcast_to(0.0 if it is None else it, (steps, sequences, size)) for it in offsets
    ]
    x = jnp.concatenate(whole, axis=2, dtype=jnp.float32).reshape(steps * sequences, -1)
    h, c, *_ = *(starts[at] for at in order), None
    kernel = Recurrence(cell, sequences, reverse, by_time=True)
    states = kernel(x, jnp.hstack(matrices), small, h, c, None)
    stacked = {after[at]: states[n].reshape(steps, sequences, size) for n, at in enumerate(order)}

    def of_all_steps(value: Any) -> Any:
        if type(value) is _Known:
            array = jnp.asarray(value.array)
            return array if value.varies else jnp.broadcast_to(array, (steps, *array.shape))
        if value.term not in stacked:
            raise _NoCellError
        return stacked[value.term].mT if value.is_transposed else stacked[value.term]

    lasts = [stacked[each][0 if reverse else steps - 1] for each in after]
    return [*lasts, *map(of_all_steps, results[count:])]


def _recognised(after: Sequence[_Term]) -> tuple[Equations, list[int], dict[str, Any]]:
    """The cell, where the carry has its h and c, and the terms that its equation names."""
    for cell, pattern in _equations_of_cells():
        for order in [[0, 1], [1, 0]] if cell is Equations.LSTM else [[0]]:
            if len(order) != len(after):
                continue
            known: dict[str, Any] = dict(zip("HC", order, strict=False))
            known["memory"] = after[order[-1]]
            for found in _matches(pattern, after[order[0]], known):
                return cell, order, found
    raise _NoCellError


def _matches(pattern: Any, value: Any, found: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each way in which `value` has the form of `pattern`, given the names `found` so far."""
    operation = value.operation if type(value) is _Term else "known"
    if pattern == 1:
        if operation == "known" and type(value.array) is np.ndarray and (value.array == 1).all():
            yield found
    elif pattern in ("H", "C"):
        if operation == "carry" and value.operands[0] == found[pattern]:
            yield found
    elif isinstance(pattern, str):
        is_affine = operation == "affine" and value.operands[0] == found["H"]
        if is_affine and found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif pattern[0] == "as":
        if found[pattern[1]] is value:
            yield from _matches(pattern[2], value, found)
    elif pattern[0] == operation == "known":
        if found.get(pattern[1], value) is value:
            yield found | {pattern[1]: value}
    elif pattern[0] == operation and len(pattern) == 2:
        yield from _matches(pattern[1], value.operands[0], found)
    elif pattern[0] == operation:
        for a, b in (value.operands, value.operands[::-1])[: 1 if operation == "sub" else 2]:
            for more in _matches(pattern[1], a, found):
                yield from _matches(pattern[2], b, more)


def _run(body: Any, given: Sequence[Any]) -> list[Any]:
    jaxpr = opened(body)
    values = dict(zip(jaxpr.invars, given, strict=True))
    values |= zip(jaxpr.constvars, map(_Known, getattr(body, "consts", ())), strict=True)

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, Literal)
        return _Known(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if all(type(each) is _Known for each in operands):
            results = _computed(equation, operands)
        elif equation.primitive.name == "jit":
            results = _run(equation.params["jaxpr"], operands)
        else:
            results = _expressed(equation, operands)
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _computed(equation: Any, operands: Sequence[_Known]) -> list[Any]:
    def function(*arrays: Any) -> Any:
        primitive = equation.primitive
        with equation.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return results if primitive.multiple_results else [results]

    arrays, axes = [it.array for it in operands], tuple(0 if it.varies else None for it in operands)
    varies = 0 in axes
    try:
        results = (jax.vmap(function, axes) if varies else function)(*arrays)
    # Not every primitive can be mapped over the steps, and each says so in its own way.
    except Exception as error:
        raise _NoCellError from error
    return [_Known(each, varies) for each in results]


def _expressed(equation: Any, operands: Sequence[Any]) -> list[Any]:
    name, settings = equation.primitive.name, equation.params
    terms = [
        (e.aval, it)
        for e, it in zip(equation.invars, operands, strict=True)
        if type(it) is _Oriented
    ]
    (aval, (term, is_transposed)), result = terms[0], equation.outvars[0].aval
    if result.dtype != jnp.float32 or any(it.is_transposed != is_transposed for _, it in terms):
        raise _NoCellError
    units = 0 if is_transposed else 1
    if name == "convert_element_type":
        return list(operands)
    if name == "transpose":
        return [_Oriented(term, is_transposed ^ (settings["permutation"] == (1, 0)))]
    if name == "dot_general" and len(terms) == 1:
        return [_product(settings["dimension_numbers"], operands, units)]
    if name == "split" and settings["axis"] == units:
        bounds = pairwise([0, *accumulate(settings["sizes"])])
        return [_Oriented(_columns(term, slice(*each)), is_transposed) for each in bounds]
    if name == "slice" and result.shape[1 - units] == aval.shape[1 - units]:
        step = (settings["strides"] or (1, 1))[units]
        taken = slice(settings["start_indices"][units], settings["limit_indices"][units], step)
        return [_Oriented(_columns(term, taken), is_transposed)]
    if name == "concatenate" and settings["dimension"] == units and len(terms) == 1:
        widths = [each.aval.shape[units] for each in equation.invars]
        parts = [
            it.term if type(it) is _Oriented else _turned(it, is_transposed) for it in operands
        ]
        return [_Oriented(_Term(name, tuple(zip(parts, widths, strict=True))), is_transposed)]
    if name not in ("add", "sub", "mul", "logistic", "tanh") or any(
        it.shape != result.shape for it, _ in terms
    ):
        raise _NoCellError
    parts = [it.term if type(it) is _Oriented else _turned(it, is_transposed) for it in operands]
    if name == "add" and len(terms) == 1 and term.operation == "affine":
        (addend,) = (each.array for each in parts if type(each) is _Known)
        return [_Oriented(_with_offset(term, addend), is_transposed)]
    return [_Oriented(_Term(name, tuple(parts)), is_transposed)]


def _turned(value: _Known, is_transposed: bool) -> _Known:
    """An operand beside a term, as [steps or 1, sequences or 1, units or 1]."""
    array = value.array if value.varies else value.array[None]
    array = array.reshape(-1, 1, 1) if array.ndim == 1 else array
    return _Known(array.swapaxes(1, 2) if is_transposed else array, True)


def _with_offset(term: _Term, addend: Any) -> _Term:
    carry, matrix, offset = term.operands
    addend = jnp.broadcast_to(addend, (*addend.shape[:2], matrix.shape[1]))
    return replace(term, operands=(carry, matrix, addend if offset is None else offset + addend))


def _product(axes: Any, operands: Sequence[Any], units: int) -> _Oriented:
    """Of a matrix and a carry, which may be joined to the step's input."""
    at = int(type(operands[1]) is _Oriented)
    term, (matrix, varies), (summed, batch) = operands[at].term, operands[1 - at], axes
    if varies or matrix.ndim != 2 or matrix.dtype != jnp.float32 or batch[0]:
        raise _NoCellError
    if tuple(summed[at]) != (units,):
        raise _NoCellError
    matrix = jnp.asarray(matrix).T if summed[1 - at][0] else jnp.asarray(matrix)
    parts = term.operands if term.operation == "concatenate" else [(term, len(matrix))]
    bounds = pairwise([0, *accumulate(width for _, width in parts)])
    factors = [(part, matrix[slice(*it)]) for (part, _), it in zip(parts, bounds, strict=True)]
    ((carry, own),) = (each for each in factors if type(each[0]) is _Term)
    if carry.operation != "carry":
        raise _NoCellError
    result = _Term("affine", (carry.operands[0], own, None))
    for part, rows in factors:
        result = result if part is carry else _with_offset(result, part.array @ rows)
    return _Oriented(result, is_transposed=bool(at))


def _columns(term: _Term, taken: slice) -> _Term:
    if term.operation in ("logistic", "tanh"):
        return replace(term, operands=(_columns(term.operands[0], taken),))
    if term.operation != "affine":
        raise _NoCellError
    carry, *arrays = term.operands
    cut = (None if each is None else each[..., taken] for each in arrays)
    return replace(term, operands=(carry, *cut))
