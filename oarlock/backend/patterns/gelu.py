"""GELU, in whatever order its factors are multiplied."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from oarlock.backend.kernels.gelu import Gelu
from oarlock.backend.patterns.arithmetic import factors, parts, power, scaled
from oarlock.backend.patterns.match import FEWEST_VALUES, Match, in_order, is_float32
from oarlock.backend.patterns.views import View, long_axes

# The polynomial of x that each function is applied to.
_ARGUMENTS = {
    "tanh": math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715]),
    "erf": np.array([0, math.sqrt(0.5)]),
    "erfc": np.array([0, -math.sqrt(0.5)]),
}


def gelu(view: View) -> Match | None:
    if view.value.maker not in ("mul", "div") or not is_float32(view) or view.size < FEWEST_VALUES:
        return None
    candidates = [each for each in parts(view) if not each.repeated]
    for gate in candidates:
        if function := _function_in(gate):
            for x in candidates:
                if _is_gelu(view, x, gate, function):
                    order = long_axes(view.shape)
                    kernel = Gelu(function.value.maker == "tanh")
                    return Match(kernel, [in_order(x, order)], order, is_elementwise=True)
    return None


def _function_in(gate: View) -> View | None:
    """Of `1 + tanh`, `1 + erf` or `erfc`."""
    for function, one in gate.either_way("add"):
        if function.value.maker in ("tanh", "erf") and one.scalar() == 1:
            return function
    return gate if gate.value.maker == "erfc" else None


def _is_gelu(view: View, x: View, gate: View, function: View) -> bool:
    found = factors(view, lambda each: each.equals(x) or each.equals(gate))
    constants = [(each.scalar(), exponent) for each, exponent in found]
    others = [it for it, (constant, _) in zip(found, constants, strict=True) if not constant]
    if sorted((it.equals(x), it.equals(gate), n) for it, n in others) != [(0, 1, 1), (1, 0, 1)]:
        return False
    if math.prod(constant**exponent for constant, exponent in constants if constant) != 0.5:
        return False
    expected = _ARGUMENTS[function.value.maker]
    argument = _polynomial(function.operands(function.value.maker)[0], x)
    if argument is None or len(argument.coef) != len(expected):
        return False
    return np.allclose(argument.coef, expected, rtol=1e-6, atol=0)


def _polynomial(view: View, x: View, depth: int = 6) -> Polynomial | None:
    if view.equals(x):
        return Polynomial([0, 1])
    if (constant := view.scalar()) is not None:
        return Polynomial([constant])
    if not depth:
        return None
    if found := scaled(view) or next(((each, -1.0) for each in view.operands("neg")), None):
        inner = _polynomial(found[0], x, depth - 1)
        return inner and inner * found[1]
    if (found := power(view)) and found[1] in (2, 3):
        inner = _polynomial(found[0], x, depth - 1)
        return inner and inner ** int(found[1])
    terms = [_polynomial(each, x, depth - 1) for each in view.operands("add", "mul")]
    if not (terms and terms[0] and terms[1]):
        return None
    return terms[0] + terms[1] if view.value.maker == "add" else terms[0] * terms[1]
