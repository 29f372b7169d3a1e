"""Summing a step's small gradients and its metrics over the processes in one bucket.

On the CPU, XLA's all-reduce of several arrays is a round trip of Gloo for each. So the step's last
sums over its samples are found here, and each device computes its parts of them into one array.
A sum can be split at any of its axes, so a wrong guess of the samples' axis costs only time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.rewrite import as_call, with_jaxpr_changed
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.mesh import Layout

# Copying more values than this into the bucket and out of it takes as long as a round trip.
_LARGEST = 1 << 18


class _Sum(NamedTuple):
    """An equation that sums over these axes of its operands, and the transposition of its result.

    Before the all-reduce XLA folds that into the product. After it, it is a slow copy.
    """

    equation: Any
    axes: tuple[int, ...]
    transposition: Any = None

    @property
    def result(self) -> Any:
        return (self.transposition or self.equation).outvars[0]


def in_one_bucket(layout: Layout, function: Callable[[Any], Any], rows: Any) -> Any:
    """`function(rows)`, where all devices share the first axis of each array of that pytree."""

    def bucketed(jaxpr: Any) -> Any:
        # The order of callbacks must stay.
        if jaxpr.effects or not (sums := _last_sums(jaxpr, layout.parts)):
            return jaxpr
        return jaxpr.replace(eqns=_reordered(jaxpr.eqns, sums, layout))

    return with_jaxpr_changed(bucketed, function, rows)


def _last_sums(jaxpr: Any, parts: int) -> list[_Sum]:
    """Those over the samples that no other such sum depends on."""
    axes = {id(each): 0 for each in jaxpr.invars if each.aval.shape[0] % parts == 0}
    sums: dict[int, _Sum] = {}
    for equation in jaxpr.eqns:
        for at, operand in enumerate(equation.invars):
            if (axis := axes.get(id(operand))) is None:
                continue
            if summed := _summed_axes(equation, at, axis):
                sums[id(equation)] = _Sum(equation, summed)
                axes.pop(id(equation.outvars[0]), None)
                break
            for result in equation.outvars:
                moved = _moved_axis(equation, at, axis, getattr(result.aval, "shape", ()))
                if moved is not None and result.aval.shape[moved] % parts == 0:
                    axes.setdefault(id(result), moved)
    uses = Counter(map(id, [*jaxpr.outvars, *(it for each in jaxpr.eqns for it in each.invars)]))
    needed: set[int] = set()
    last, transpositions = [], {}
    for equation in reversed(jaxpr.eqns):
        is_needed = any(id(each) in needed for each in equation.outvars)
        if is_needed or id(equation) in sums:
            needed.update(map(id, equation.invars))
        if equation.primitive.name == "transpose" and uses[id(equation.invars[0])] == 1:
            transpositions[id(equation.invars[0])] = equation
        if id(equation) in sums and not is_needed:
            transposition = transpositions.get(id(equation.outvars[0]))
            last.append(sums[id(equation)]._replace(transposition=transposition))
    return last


def _summed_axes(equation: Any, at: int, axis: int) -> tuple[int, ...]:
    """If the equation sums over this axis of one operand, the matching axis of each."""
    if equation.primitive.name == "reduce_sum" and axis in equation.params["axes"]:
        return (axis,)
    if equation.primitive.name == "dot_general" and equation.outvars[0].aval.dtype != bool:
        pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return next((pair for pair in pairs if pair[at] == axis), ())
    return ()


def _moved_axis(equation: Any, at: int, axis: int, shape: tuple[int, ...]) -> int | None:
    """Where an axis of one operand probably is in a result of this shape."""
    name, settings, given = equation.primitive.name, equation.params, equation.invars[at].aval.shape
    if name == "broadcast_in_dim":
        return int(settings["broadcast_dimensions"][axis])
    if name == "transpose":
        return list(settings["permutation"]).index(axis)
    if name == "dot_general":
        summed, shared = (each[at] for each in settings["dimension_numbers"])
        if axis in summed:
            return None
        if axis in shared:
            return list(shared).index(axis)
        free = [each for each in range(len(given)) if each not in (*summed, *shared)]
        return free.index(axis) + (len(shape) - len(free) if at else len(shared))
    if name.startswith("reduce_") and "axes" in settings:
        gone = settings["axes"]
        return None if axis in gone else axis - sum(each < axis for each in gone)
    is_merged = name == "reshape" and axis == 0 and shape
    return axis if is_merged or shape[: axis + 1] == given[: axis + 1] else None


def _reordered(equations: Sequence[Any], sums: Sequence[_Sum], layout: Layout) -> list[Any]:
    """All that can do without the sums, one call for them all, and the rest."""
    replaced = {id(it) for each in sums for it in (each.equation, each.transposition)}
    late, before, after = {id(each.result) for each in sums}, [], []
    for equation in equations:
        if id(equation) in replaced:
            continue
        if any(id(each) in late for each in equation.invars):
            late.update(map(id, equation.outvars))
            after.append(equation)
        else:
            before.append(equation)
    names = layout.sample_sharding.spec[0]
    call = jax.shard_map(
        partial(_all_reduced, sums, names),
        mesh=layout.mesh,
        in_specs=tuple(spec_of(*[None] * axis, names) for each in sums for axis in each.axes),
        out_specs=spec_of(),
        check_vma=False,
    )
    place = sums[0].equation.replace(
        invars=[it for each in sums for it in each.equation.invars],
        outvars=[each.result for each in sums],
    )
    return [*before, as_call(call, place), *after]


def _all_reduced(sums: Sequence[_Sum], names: Any, *shards: jax.Array) -> list[Any]:
    operands, parts = iter(shards), []
    for equation, axes, transposition in sums:
        part = equation.primitive.bind(
            *(next(operands) for _ in axes), **{**equation.params, "out_sharding": None}
        )
        parts.append(part.transpose(transposition.params["permutation"]) if transposition else part)
    buckets = defaultdict(list)
    for at, part in enumerate(parts):
        buckets[part.dtype.name if part.size <= _LARGEST else at].append(at)
    for places in buckets.values():
        flat = jnp.concatenate([parts[at].ravel() for at in places])
        total = jax.lax.psum(flat, names)  # type: ignore[no-untyped-call]
        ends = np.cumsum([parts[at].size for at in places])
        for at, piece in zip(places, jnp.split(total, ends[:-1]), strict=True):
            parts[at] = piece.reshape(parts[at].shape)
    return parts
