"""Calls of the operators that work on each value alone."""

import numpy as np

from tests.topology.functions.aten.calls import INF, NAN, call, floats, half, ints, normal, tied

X, Y, ROW = normal(3, 4), normal(3, 4, seed=1), normal(4)
KINKS = floats([-100, -3, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 3, 6, 100])
UNIT = floats([0.1, 0.5, 0.9])
WHOLE, DIVISORS = ints([-7, -6, -1, 0, 5, 7]), ints([2, -3, 4, -2, -2, 7])
SIGNED = floats([-7.5, -6, 0.3, 1, 5.5]), floats([2, -3, -0.2, 0.1, -2])
TRUTHS = np.array([True, True, False, False]), np.array([True, False, True, False])
ODD = floats([NAN, INF, -INF, -0.0, 1])
BYTES = np.array([0, 3, 200, 255], np.uint8)

ARITHMETIC = [
    *(
        call(name, UNIT)
        for name in """acos asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1
        lgamma log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh special_i0e special_i1
        special_i1e special_ndtri sqrt tan tanh""".split()  # noqa: SIM905
    ),
    call("acosh", UNIT + 1),
    call("i0", KINKS[1:-1]),
    call("digamma", floats([-9.5, -8.75, -0.3, 20])),
    call("digamma", floats([-2, 0]), gradient=False),
    call("exp", WHOLE),
    call("sqrt", TRUTHS[0]),
    *(call(name, KINKS) for name in ("abs", "ceil", "floor", "neg", "round", "sign", "trunc")),
    call("sigmoid", KINKS),
    call("sinc", KINKS[1:-1]),
    call("floor", WHOLE),
    call("abs", WHOLE),
    call("sign", ODD),
    call("round.decimals", X, decimals=1),
    call("atan2", tied(9), tied(9, seed=1)),
    call("hypot", X, ROW),
    call("logaddexp", X * 100, Y),
    call("copysign.Tensor", KINKS, KINKS[::-1]),
    call("xlogy.Tensor", floats([0, 0, 2]), floats([1, 3, 0.5])),
    call("xlogy.Tensor", floats([0, 0, 2]), floats([0, NAN, 0]), gradient=False),
    call("ldexp.Tensor", X, ints([-2, 0, 1, 5]), gradient=False),
    call("frexp.Tensor", KINKS, gradient=False),
    call("gcd", WHOLE, DIVISORS),
    call("lcm", WHOLE, DIVISORS),
    call("add.Tensor", X, ROW, alpha=-2.5),
    call("add.Tensor", *TRUTHS),
    call("add.Scalar", WHOLE, 2, 3),
    call("sub.Tensor", X, 2, alpha=3),
    call("mul.Tensor", X, ROW),
    call("mul.Tensor", *TRUTHS),
    call("div.Tensor", X, Y),
    call("div.Tensor", WHOLE, DIVISORS),
    *(
        call("div.Tensor_mode", *pair, rounding_mode=mode)
        for pair in (SIGNED, (WHOLE, DIVISORS))
        for mode in ("floor", "trunc")
    ),
    call("div.Scalar_mode", floats([1, -1, 0]), 0, rounding_mode="floor", gradient=False),
    *(
        call(f"{name}.Tensor", *pair)
        for name in ("fmod", "remainder")
        for pair in ((SIGNED[0], floats([2, -3, -0.2, 0.3, -2])), (WHOLE, DIVISORS))
    ),
    call("remainder.Scalar", WHOLE, -2.5),
    *(call("pow.Tensor_Scalar", KINKS, each) for each in (0, 1, 2, 3.0)),
    *(call("pow.Tensor_Scalar", UNIT, each) for each in (0.5, -0.5, -1, -2, 1.7)),
    call("pow.Tensor_Scalar", WHOLE, 2.0),
    call("pow.Tensor_Scalar", floats([-1.1, 0, 1.2]), 11),
    call("pow.Tensor_Tensor", floats([0, 0, 2, 3]), floats([0, 2, 0, -1.5])),
    call("pow.Tensor_Tensor", ints([2, -1, -1, 1, 3, 0]), ints([-1, -3, 65, -2, 4, 64])),
    call("pow.Scalar", 10000.0, X),
    call("pow.Scalar", 2, ints([0, 5, 30])),
]

PROMOTION = [
    call("add.Tensor", WHOLE, 0.5),
    call("add.Tensor", WHOLE, np.array(0.5, np.float16)),
    call("add.Tensor", BYTES, ints(100)),
    call("add.Tensor", BYTES, BYTES.astype(np.int8)),
    call("add.Tensor", TRUTHS[0], 2),
    call("add.Tensor", half(X), Y),
    call("add.Tensor", half(X), Y.astype(np.float16)),
    call("mul.Tensor", half(X), floats(0.3), gradient=False),
    call("mul.Tensor", half(floats(2)), floats(0.3)),
    call("mul.Tensor", half(X), ints([1, 2, 3, 4])),
    call("mul.Tensor", floats([1e-3]).astype(np.float16), 1e6),
    call("mul.Tensor", X, 1j),
    call("div.Tensor", BYTES, 255),
    call("div.Tensor_mode", half(floats([1, 3])), half(floats([0.1, 0.2])), rounding_mode="trunc"),
    call("lt.Scalar", WHOLE, 5.5),
    call("lt.Scalar", WHOLE, 2**40),
    call("eq.Scalar", half(floats([0.1, 0.2])), 0.1),
    call("eq.Scalar", floats([0.1, 0.2]), 0.1),
    call("clamp", WHOLE, -(2**63), 2**63 - 1),
    call("clamp", WHOLE, 0.5),
    call("where.self", TRUTHS[0], half(X), floats(-1e9), gradient=False),
]

COMPARISON = [
    *(
        call(f"{name}.Tensor", floats([1, 2, 3, NAN]), floats([[2], [NAN]]))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    ),
    *(call(f"logical_{name}", tied(8), ints([0, 2] * 4)) for name in ("and", "or", "xor")),
    call("logical_not", ODD),
    *(call(f"bitwise_{name}.Tensor", WHOLE, DIVISORS) for name in ("and", "or", "xor")),
    call("bitwise_and.Tensor", *TRUTHS),
    call("bitwise_or.Scalar", BYTES, 5),
    call("bitwise_not", TRUTHS[0]),
    call("bitwise_left_shift.Tensor_Scalar", WHOLE, 2),
    call("bitwise_right_shift.Tensor_Scalar", WHOLE, 1),
    call("__lshift__.Scalar", BYTES, 2),
    call("__rshift__.Scalar", BYTES, 2),
    *(call(name, ODD) for name in ("isinf", "isnan", "signbit")),
    *(call(name, tied(9), tied(9, seed=1)) for name in ("maximum", "minimum", "fmax", "fmin")),
    *(call(name, ODD, ODD[::-1], gradient=False) for name in ("maximum", "fmin")),
    call("where.self", TRUTHS[1], X, ROW),
    call("clamp", KINKS, -1, 1),
    call("clamp", KINKS, None, 0),
    call("clamp", KINKS, 2, 1),
    call("clamp", ODD, 0, 2, gradient=False),
    call("clamp.Tensor", KINKS, floats([0]), floats(3)),
]

ACTIVATIONS = [
    *(
        call(name, KINKS)
        for name in """relu silu mish log_sigmoid gelu elu leaky_relu hardtanh hardsigmoid hardswish
        softplus""".split()  # noqa: SIM905
    ),
    call("relu", ODD, gradient=False),
    call("gelu", KINKS, approximate="tanh"),
    call("gelu", half(X)),
    call("elu", KINKS, 1.6, 1.05, 0.5),
    call("hardtanh", KINKS, 0, 6),
    call("rrelu_with_noise_functional", half(KINKS), half(KINKS), results=1),
    call("softplus", KINKS, 2, 1),
    call("_softmax", X * 50, 0, False),
    call("_softmax", half(normal(2, 600)), -1, False),
    call("_softmax", floats([[0, -INF, 1], [-INF] * 3]), 1, False, gradient=False),
    call("_softmax", floats(2), 0, False),
    call("_log_softmax", X * 50, -1, False),
]

Z = (X + 1j * Y).astype(np.complex64)

SPECTRAL = [
    call("complex", X, ROW),
    call("polar", np.abs(X), Y),
    call("view_as_complex", normal(3, 2)),
    *(call(name, Z) for name in ("view_as_real", "_conj", "angle", "abs", "_neg_view")),
    *(call("_fft_r2c", normal(3, 5), [0, 1], norm, norm != 1) for norm in range(3)),
    *(call("_fft_c2c", Z, [1, 0], norm, norm == 1) for norm in range(3)),
    *(call("_fft_c2r", Z, [0, 1], norm, 6 + norm % 2) for norm in range(3)),
]
