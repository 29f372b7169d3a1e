"""Whether two traced functions compute the same."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.backend.rewrite import opened

Outputs = tuple[Any, Sequence[bool]]
"""A traced function, and which of its outputs count."""


def agree_but_for(
    first: Outputs, second: Outputs, *, stored: Sequence[bool], varying: Sequence[bool]
) -> bool:
    """Whether two functions of the same inputs apply the same operations to the same values.

    Where `second` has a value that comes from a `stored` input and from no `varying` one, `first`
    may have any value. In case of doubt the answer is False.
    """
    ours, theirs = _Values(first[0]), _Values(second[0])
    free = theirs.depending_on(stored) - theirs.depending_on(varying)
    results = ours.outputs(first[1]), theirs.outputs(second[1])
    if len(results[0]) != len(results[1]):
        return False
    pairs, seen = list(zip(*results, strict=True)), set()
    while pairs:
        left, right = pairs.pop()
        if id(right) in free or (pair := (id(left), id(right))) in seen:
            continue
        seen.add(pair)
        if id(left) in ours.makers and id(right) in theirs.makers:
            (one, at), (other, other_at) = ours.makers[id(left)], theirs.makers[id(right)]
            if at != other_at or _operation(one) != _operation(other):
                return False
            pairs.extend(zip(one.invars, other.invars, strict=True))
        elif id(left) in ours.inputs:
            if ours.inputs[id(left)] != theirs.inputs.get(id(right)):
                return False
        elif not _are_equal(ours.constant(left), theirs.constant(right)):
            return False
    return True


class _Values:
    """Where each value of a traced function comes from, by the id of its variable."""

    def __init__(self, traced: Any) -> None:
        self._jaxpr = jaxpr = opened(traced)
        self.inputs = {id(each): at for at, each in enumerate(jaxpr.invars)}
        self.makers = {
            id(each): (equation, at)
            for equation in jaxpr.eqns
            for at, each in enumerate(equation.outvars)
        }
        self._constants = dict(zip(map(id, jaxpr.constvars), traced.consts, strict=True))

    def outputs(self, chosen: Sequence[bool]) -> list[Any]:
        return [each for each, it in zip(self._jaxpr.outvars, chosen, strict=True) if it]

    def constant(self, variable: Any) -> Any:
        """Its value, or None if it is no constant."""
        return self._constants.get(id(variable), getattr(variable, "val", None))

    def depending_on(self, chosen: Sequence[bool]) -> set[int]:
        found = {variable for variable, at in self.inputs.items() if chosen[at]}
        for equation in self._jaxpr.eqns:
            if any(id(each) in found for each in equation.invars):
                found.update(map(id, equation.outvars))
        return found


def _operation(equation: Any) -> tuple[Any, ...]:
    """Settings may hold inner functions, which are equal in their text alone."""
    settings = re.sub(r"0x[0-9a-f]+", "", str(equation.params))
    return equation.primitive, len(equation.invars), settings


def _are_equal(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return False
    try:
        return one is other or np.array_equal(np.asarray(one), np.asarray(other))
    except TypeError:  # A tracer or a random key.
        return False
