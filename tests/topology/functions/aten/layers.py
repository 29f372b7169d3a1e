"""Calls of the operators that networks' layers are made of."""

import numpy as np

from tests.topology.functions.aten.calls import INF, NAN, call, floats, half, normal, tied

X, IMAGES, TIES = normal(2, 3, 4), normal(2, 4, 7, 6), tied(2, 2, 7, 6)
VOLUMES = normal(1, 2, 4, 5, 3)
QKV = normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 6)
# The second query sees no key.
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
ATTENTION = "scaled_dot_product_attention"

PRODUCTS = [
    call("mm", normal(3, 4), normal(4, 2)),
    call("bmm", X, normal(2, 4, 2)),
    call("matmul", normal(5, 1, 2, 3), X),
    call("matmul", X, normal(4)),
    call("addmm", normal(2), normal(3, 4), normal(4, 2), beta=0.5, alpha=2),
    call("addmm", floats([NAN]), normal(3, 4), normal(4, 2), beta=0),
    call("addmv", normal(3), normal(3, 4), normal(4), beta=2),
    call("addbmm", normal(3, 2), X, normal(2, 4, 2), alpha=2),
    call("_trilinear", X[0], normal(5, 4, 2), normal(3, 2), [1, 3], [0], [1, 2], [2, 3]),
    call("_grouped_mm", normal(8, 4), normal(3, 4, 8), np.array([3, 3, 8], np.int32)),
    call("_grouped_mm", normal(2, 4, 4), normal(2, 4, 8)),
    call("linear", X, normal(5, 4), normal(5)),
    call("linear", normal(4), normal(5, 4)),
    call("linear", half(X), half(normal(5, 4)), half(normal(5))),
    call(ATTENTION, *QKV),
    call(ATTENTION, *QKV, None, 0.0, True, scale=0.7),
    call(ATTENTION, *QKV, SEEN),
    call(ATTENTION, *QKV, floats(np.where(SEEN, normal(2, 1, 3, 5), -INF))),
    call(ATTENTION, *QKV, floats(~SEEN * np.finfo(np.float32).min), gradient=False),
    call(ATTENTION, QKV[0], QKV[1][:, :2], QKV[2][:, :2], enable_gqa=True),
    call(ATTENTION, *map(half, QKV)),
    call("native_dropout", X, 0.5, False),
    call("native_dropout", X, 1.0, True),
]

SQUARES = normal(2, 3, 3) + floats(3 * np.eye(3))

LINEAR_ALGEBRA = [
    call("linalg_inv_ex", SQUARES),
    call("_linalg_det", SQUARES, results=1),
    call("_linalg_slogdet", -SQUARES, results=2),
    call("_linalg_solve_ex", SQUARES, X, results=1),
    call("_linalg_solve_ex", SQUARES, normal(2, 3), results=1),
    call("_linalg_solve_ex", SQUARES, normal(4, 3), left=False, results=1),
    call("linalg_cholesky_ex", SQUARES @ SQUARES.mT, upper=True),
    call("linalg_solve_triangular", SQUARES, X[0], upper=False, unitriangular=True),
    call("linalg_solve_triangular", SQUARES, X.mT, upper=True, left=False),
    call("linalg_matrix_exp", SQUARES / 4),
]

CHANCES, TARGETS = floats([0, 0.2, 1, 0.5, 0, 1]), floats([0, 1, 1, 0.3, 1, 0])

CLASS_WEIGHTS = np.float32([0.5, 2, 1, 3])

LOSSES = [
    *(call("binary_cross_entropy", CHANCES, TARGETS, None, how) for how in range(3)),
    call("binary_cross_entropy", CHANCES[1:4:2], TARGETS[:2]),
    *(
        call("cross_entropy_loss", normal(*shape), target, weight, how, -100, smoothing)
        for shape, target, weight, how, smoothing in [
            ((3, 4), np.array([3, -100, 0]), None, 1, 0.0),
            ((3, 4), np.array([3, -100, 0]), CLASS_WEIGHTS, 1, 0.2),
            ((2, 4, 3), np.array([[1, 2, -100], [0, 0, 3]]), CLASS_WEIGHTS, 0, 0.0),
            ((4,), np.array(2), None, 2, 0.1),
            ((2, 4, 3), normal(2, 4, 3, seed=1) ** 2, CLASS_WEIGHTS, 1, 0.2),
            ((3, 4), normal(3, 4, seed=1) ** 2, None, 0, 0.0),
        ]
    ),
]

AFFINE, STATISTICS = (normal(4), normal(4, seed=1)), (normal(4, seed=2), normal(4, seed=3) ** 2)

NORMALIZATION = [
    call("native_layer_norm", X, [4], *AFFINE, 1e-5),
    call("native_layer_norm", X, [3, 4], None, None, 0.1),
    call("native_layer_norm", half(X + 30), [4], *map(half, AFFINE), 1e-5, results=1),
    call("rms_norm", X, [4], AFFINE[0], 0.1),
    call("rms_norm", X * 1e-3, [3, 4], gradient=False),
    call("rms_norm", half(X * 0.01), [4]),
    call("native_group_norm", IMAGES, *AFFINE, 2, 4, 42, 2, 1e-5, results=1),
    call("_native_batch_norm_legit_functional", IMAGES, *AFFINE, *STATISTICS, True, 0.3, 1e-5),
    call("_native_batch_norm_legit_functional", X[0], *AFFINE, *STATISTICS, True, 0.3, 1e-5),
    call("_native_batch_norm_legit_no_training", IMAGES, *AFFINE, *STATISTICS, 0.1, 0.01),
    call("_native_batch_norm_legit.no_stats", IMAGES, None, None, True, 0.1, 1e-5),
]


def convolution(x, shape, stride=(1,), padding=(0,), dilation=(1,), extra=None, groups=1):
    filters = shape[0] if extra is None else shape[1] * groups
    settings = stride, padding, dilation, extra is not None, extra or (0,), groups
    return call("convolution", x, normal(*shape) / 4, normal(filters), *settings)


CONVOLUTION = [
    convolution(IMAGES, (3, 4, 3, 2), (2, 1), (1, 2), (1, 2)),
    convolution(IMAGES, (3, 4, 1, 1)),
    convolution(IMAGES, (3, 4, 1, 1), (2,)),
    convolution(IMAGES, (6, 2, 3, 3), padding=(1,), groups=2),
    convolution(normal(2, 20, 5, 5), (40, 1, 3, 3), (2,), (1,), groups=20),
    convolution(IMAGES, (4, 3, 3, 2), (2, 3), (1, 2), (2, 1), (1, 2), groups=2),
    convolution(X, (2, 3, 2), padding=(1,)),
    convolution(X, (3, 2, 1), (2,), extra=(1,)),
    convolution(VOLUMES, (3, 2, 2, 2, 2)),
    call("col2im", normal(2, 12, 10), [5, 4], [2, 3], [2, 1], [1, 1], [1, 2]),
]

POOLING = [
    call("max_pool2d", TIES, [3], [2], [1]),
    call("max_pool2d", TIES[0], [2, 3], [], [1], [1], True),
    call("max_pool2d", TIES, [2], [3], [1], [2], True),
    call("max_pool2d", TIES, [1], [3], [0], [1], True),
    call("max_pool1d", X, [3], [2], [0], [1], True),
    call("max_pool2d_with_indices", TIES, [3], [2], [1], [1], True),
    call("max_pool2d_with_indices", floats([[[NAN, 1, -INF, -INF], [NAN, 2, -INF, -INF]]]), [2]),
    call("max_pool3d_with_indices", VOLUMES, [2], [1, 2, 1]),
    *(
        call("avg_pool2d", IMAGES, [3, 2], [2, 3], [1], ceil, include)
        for ceil in (False, True)
        for include in (False, True)
    ),
    call("avg_pool2d", IMAGES, [4], [], [0], True, True),
    call("avg_pool2d", IMAGES, [2], [], [0], True, True, 3),
    call("avg_pool1d", X, [3], [2], [1]),
    call("avg_pool3d", VOLUMES, [2], [2], [1], True, False),
    *(call("_adaptive_avg_pool2d", IMAGES, size) for size in ([1, 3], [4, 4], [9, 5])),
    call("_adaptive_avg_pool3d", VOLUMES, [3, 2, 1]),
    call("adaptive_avg_pool1d", X, [3]),
    call("adaptive_max_pool2d", TIES, [3, 4]),
    call("adaptive_max_pool3d", VOLUMES, [1, 2, 2]),
]

RESAMPLING = [
    *(
        call(f"{name}.vec", TIES, size, corners, factors)
        for name in (
            "upsample_bilinear2d",
            "upsample_bicubic2d",
            "_upsample_bilinear2d_aa",
            "_upsample_bicubic2d_aa",
        )
        for size, corners, factors in [
            ([3, 11], False, None),
            ([10, 4], True, None),
            (None, False, [1.7, 0.6]),
        ]
    ),
    call("_upsample_bicubic2d_aa", TIES, [4, 3], False, 0.6, 0.6),
    call("_upsample_bilinear2d_aa", TIES, [2, 6], False),
    call("upsample_bilinear2d.vec", TIES, [1, 1], True, None),
    call("upsample_linear1d.vec", X, [9], False, None),
    call("upsample_trilinear3d.vec", VOLUMES, None, True, [2.0, 0.5, 1.0]),
    *(
        call(f"{name}2d.vec", TIES, *target)
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for target in [([3, 14], None), (None, [1.7, 0.6])]
    ),
    call("upsample_nearest1d.vec", X, None, [2.0]),
    *(
        call("grid_sampler_2d", TIES, normal(2, 3, 4, 2), mode, padding, (mode + padding) % 2 == 0)
        for mode in range(3)
        for padding in range(3)
    ),
    call("grid_sampler_3d", VOLUMES, normal(1, 2, 2, 3, 3) / 2, 0, 0, False),
]


def recurrent(name, gates, layers=1, directions=1, biases=True, first=True, projection=0):
    size, output, weights = 5, projection or 5, []
    for at in range(layers * directions):
        inputs = 4 if at < directions else output * directions
        shapes = [(gates * size, inputs), (gates * size, output), *[(gates * size,)] * 2 * biases]
        shapes += [(projection, size)] * bool(projection)
        weights += [normal(*each, seed=(at, n)) / 2 for n, each in enumerate(shapes)]
    states = [normal(layers * directions, 2 if first else 3, each) for each in (output, size)]
    settings = biases, layers, 0.0, True, directions == 2, first
    return call(f"{name}.input", X, states if name == "lstm" else states[0], weights, *settings)


RECURRENT = [
    recurrent("lstm", 4, layers=2, directions=2),
    recurrent("lstm", 4, biases=False, first=False, projection=3),
    recurrent("gru", 3, directions=2),
    recurrent("rnn_tanh", 1, layers=2, biases=False),
    recurrent("rnn_relu", 1, first=False),
]
