"""What a checkpoint can tell of an update rule, in a form that the same script repeats."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from oarlock.trainer.rules.equations.real_arrays import parts_of, reachable

# These only join other transformations, or apply the rate, which may become a schedule.
_PLUMBING = {"chain", "identity", "scale", "scale_by_schedule", "with_extra_args_support"}


class Fingerprint(NamedTuple):
    """Of one rule.

    Attributes:
        kind: The names of the library's parts that it is made of.
        own: Those of the user's.
        code: A digest of the user's code, without its numbers.
        settings: A digest of all numbers, such as the rate.
    """

    kind: list[str]
    own: list[str]
    code: str
    settings: str


def digest(value: object) -> str:
    """Of its repr."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def of_equation(equation: Any) -> Fingerprint:
    """Of a function or an object of the user's."""
    return Fingerprint([], [_name(equation)], _code([equation]), numbers_in(equation))


def of_transformation(update: Any, settings: str) -> Fingerprint:
    """Of the `update` of an Optax transformation."""
    functions = list(_updates(update, set()))
    own = [each for each in functions if not _is_optaxs(each)]
    names = [_name(each) for each in functions if _is_optaxs(each)]
    kind = ["Optax", *(name for name in names if name not in _PLUMBING)]
    return Fingerprint(kind, list(map(_name, own)), _code(own), settings)


def code_in(settings: Iterable[Any]) -> str:
    """A digest of the functions among a built-in rule's settings. Empty if there are none."""
    functions = list(filter(callable, settings))
    return _code(functions) if functions else ""


def numbers_in(value: Any) -> str:
    """A digest of the numbers that a function or an object can reach, and of those in its code."""
    if isinstance(value, bool | int | float | dict):
        return digest(value)
    codes, objects = reachable(value)
    literals = sorted(repr([it for it in code.co_consts if _is_number(it)]) for code in codes)
    return digest((literals, list(filter(_is_number, objects))))


def _is_number(value: Any) -> bool:
    return issubclass(type(value), int | float | np.number)


def _code(functions: Iterable[Any]) -> str:
    codes = (code for each in functions for code in reachable(each)[0])
    return digest(sorted((code.co_code, code.co_names) for code in codes))


def _name(function: Any) -> str:
    """Optax's updates all have one name, so they go by the function that made them."""
    while isinstance(function, partial):
        function = function.func
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    return name.partition(".")[0] if _is_optaxs(function) else name.rpartition(">.")[2]


def _is_optaxs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("optax.")


def _updates(value: Any, seen: set[int]) -> Iterator[Any]:
    """An update function, and those that it calls."""
    if id(value) not in seen:
        seen.add(id(value))
        yield value
        yield from _inner_updates(value, seen)


def _inner_updates(value: Any, seen: set[int]) -> Iterator[Any]:
    parts = parts_of(value)
    if isinstance(value, MethodType):
        parts = list(getattr(value.__self__, "__dict__", {}).values())
    elif isinstance(value, FunctionType) and "inner_factory" in value.__code__.co_freevars:
        # inject_hyperparams holds no transformation, but the function that makes one.
        yield inspect.getclosurevars(value).nonlocals["inner_factory"]
    for part in parts:
        if issubclass(type(part), tuple) and callable(update := getattr(part, "update", None)):
            yield from _updates(update, seen)
        elif type(part) is FunctionType and _is_optaxs(part) and "update" in part.__name__:
            yield from _updates(part, seen)
        elif type(part) in (tuple, list, dict) and id(part) not in seen:
            seen.add(id(part))
            yield from _inner_updates(part, seen)
