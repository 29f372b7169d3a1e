"""Small pieces of arithmetic, in the several ways that libraries write them."""

import math
from collections.abc import Callable, Iterator

from oarlock.backend.patterns.views import View

# No product of a pattern has more levels.
_DEEPEST = 4


def scaled(view: View) -> tuple[View, float] | None:
    """If it is something times or over a constant: that, and the factor."""
    for inner, other in view.either_way("mul"):
        if (factor := other.scalar()) is not None:
            return inner, factor
    if (found := view.operands("div")) and (divisor := found[1].scalar()):
        return found[0], 1 / divisor
    return None


def power(view: View) -> tuple[View, float] | None:
    """If it is a constant power of something: that, and the exponent."""
    for name, exponent in (("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5)):
        if found := view.operands(name):
            return found[0], exponent
    if (found := view.operands("integer_pow")) and view.value.node:
        return found[0], view.value.node.params["y"]
    if (found := view.operands("pow")) and (constant := found[1].scalar()) is not None:
        return found[0], constant
    if (found := view.operands("mul")) and found[0].equals(found[1]):
        return found[0], 2
    return None


def base_of(view: View | None, exponent: float) -> View | None:
    """What it is that power of."""
    found = view and power(view)
    return found[0] if found and found[1] == exponent else None


def averaged(view: View) -> View | None:
    """What it is the mean of, over the axes that it is broadcast along."""
    count = math.prod(view.shape[at] for at in view.repeated)
    found = scaled(view)
    if not found or found[0].repeated != view.repeated:
        return None
    is_mean = math.isclose(found[1] * count, 1, rel_tol=1e-7)
    return found[0].reduced("reduce_sum") if is_mean else None


def parts(view: View, depth: int = _DEEPEST) -> Iterator[View]:
    """Itself, and whatever it is a product or a quotient of."""
    yield view
    for each in view.operands("mul", "div") if depth else ():
        yield from parts(each, depth - 1)


def factors(
    view: View, is_whole: Callable[[View], bool], depth: int = _DEEPEST
) -> list[tuple[View, int]]:
    """As a product of factors, each with the exponent 1 or -1. Those `is_whole` are not split."""
    if not depth or is_whole(view) or not (found := view.operands("mul", "div")):
        return [(view, 1)]
    first, second = (factors(each, is_whole, depth - 1) for each in found)
    sign = 1 if view.value.maker == "mul" else -1
    return first + [(each, sign * exponent) for each, exponent in second]
