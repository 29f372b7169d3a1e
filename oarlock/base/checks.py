"""Checks of plain arguments, with one wording for their errors."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real

from oarlock.base.errors import ArgumentError, choices


def describe(value: object) -> str:
    """A short description of any value, for an error message."""
    is_array = hasattr(value, "dtype") or hasattr(value, "__array__")
    if is_array and (shape := getattr(value, "shape", None)):
        return f"an array of shape {tuple(shape)}"
    text = reprlib.repr(value)
    return f"a {type(value).__name__}" if "\n" in text else text


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, or refuse it by `name`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= least and (most is None or whole <= most):
            return whole
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ArgumentError(f"{name} must be a whole number {bounds}, got {describe(value)}.")


def number(
    name: str,
    value: object,
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    most: float = math.inf,
    below: float = math.inf,
) -> float:
    """Return `value` as a finite float within the bounds, or refuse it by `name`."""
    plain = value
    if type(value) is not float and getattr(value, "shape", None) == ():
        plain = value.item()  # type: ignore[attr-defined]
    if type(plain) is float or (isinstance(plain, Real) and not isinstance(plain, bool)):
        result = float(plain)
        if least <= result <= most and above < result < below:
            return result
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    wanted = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if math.isfinite(at))
    raise ArgumentError(
        f"{name} must be a finite number{', ' if wanted else ''}{wanted}, got {describe(value)}."
    )


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    """Return `value` if it is one of the `allowed` strings, or refuse it by `name`."""
    if isinstance(value, str) and value in allowed:
        return value
    raise ArgumentError(f"{name} cannot be {describe(value)}. {choices(value, allowed, most=30)}")


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool, or refuse it by `name`."""
    if getattr(value, "shape", ()) == () and value in (True, False):
        return bool(value)
    raise ArgumentError(f"{name} must be True or False, got {describe(value)}.")
