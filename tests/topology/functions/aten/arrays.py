"""Calls of the operators that make, move, pick and reduce values."""

import numpy as np

from tests.topology.functions.aten.calls import INF, NAN, call, floats, half, ints, normal, tied

X, CUBE, TIES, EMPTY, ONE = normal(3, 4), normal(2, 3, 4), tied(4, 6), normal(0, 3), floats(1.5)
MASK = X > 0
NANS = floats([[1, NAN, 3, -NAN], [2, 2, -INF, INF]])
END = 2**63 - 1
FLOAT, LONG, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")

CREATION = [
    call("detach", X),
    call("clone", X),
    call("_to_copy", X * 3, dtype=LONG),
    call("_to_copy", TIES, dtype=BOOL),
    call("_to_copy", MASK, dtype=FLOAT),
    call("_to_copy", ints([-1, 300]), dtype=np.dtype("uint8")),
    call("copy", X, normal(4), gradient=False),
    call("copy", ints([1, 2]), floats(-2.7)),
    *(call("full", [2, 1], each) for each in (True, 3, 0.5)),
    call("full", [2], float(np.finfo(np.float32).min), dtype=FLOAT),
    call("full_like", ints([1, 2]), 2.7),
    call("fill.Scalar", X, -INF),
    call("scalar_tensor", 3),
    call("empty.memory_format", [0, 2]),
    call("arange.start_step", 0, 5),
    call("arange.start_step", 7, -2, -3),
    call("arange.start_step", 0, 1 - 1e-6, 0.1),
    call("arange.start_step", 0, 7, 2, dtype=FLOAT),
    call("arange.start_step", 0, 5.0, 2, dtype=LONG),
    call("arange.start_step", -0.9, 2.1, 2, dtype=LONG),
    call("arange.start_step", 3, 3),
    call("new_empty_strided", MASK, [0, 2], [2, 1]),
]

SHAPES = [
    call("view", CUBE, [-1, 6]),
    call("view.dtype", X, np.dtype("int32")),
    call("permute", CUBE, [-1, 0, 1]),
    call("expand", normal(3, 1), [2, -1, 4]),
    call("unsqueeze", X, -1),
    call("squeeze.dims", normal(1, 3, 1), [0, 1]),
    call("squeeze.dims", normal(1, 3), []),
    call("squeeze.dim", ONE, 0),
    call("flip", CUBE, [0, -1]),
    call("flip", X, []),
    call("repeat", X, [2, 1, 3]),
    call("cat", [X, normal(0), ints([[1], [2], [3]])], -1),
    call("split_with_sizes", X, [1, 0, 3], -1),
    *(
        call("slice.Tensor", X, 1, *each)
        for each in [(1, END), (-3, -1), (-END - 1, 9, 3), (3, 1), (None, -9), (9, None)]
    ),
    call("slice_scatter", X, normal(3, 2), 1, -2, END),
    call("slice_scatter", X, normal(3, 2), -1, 1, None, 2),
    call("select.int", CUBE, -2, -1),
    call("select_scatter", X, normal(3), -1, -2),
    call("diagonal", CUBE, -1, 2, 0),
    call("diagonal", X, 9),
    call("diagonal_scatter", X, normal(2), 2),
    call("unfold", normal(7, 2), 0, 3, 2),
    call("as_strided", X, [3, 3], [2, 1], 1),
    call("as_strided_scatter", X, normal(2, 2), [2, 2], [4, 1], 1, gradient=False),
    call("resize_", X, [2, 5], gradient=False),
    call("constant_pad_nd", CUBE, [1, -2, 0, 3], -1.5),
    call("reflection_pad1d", CUBE, [3, -1]),
    call("reflection_pad2d", CUBE, [1, 2, 2, 0]),
    call("replication_pad2d", CUBE, [5, 0, -1, 2]),
    call("replication_pad3d", CUBE[None], [1, 1, 0, 2, 1, 0]),
]

PLACES = ints([[0, 2, 0], [0, 1, 0]])
IDS, TABLE = ints([1, 4, 1, 0, 2, 2, 4]), normal(5, 3)
REDUCTIONS_AT = ("sum", "prod", "mean", "amax", "amin")

INDEXING = [
    call("index_select", X, -1, ints([3, 0, 3])),
    call("index_select", X, 0, ints(1)),
    call("index_select", ONE, 0, ints([0])),
    call("gather", X, 0, PLACES),
    call("gather", X, -1, PLACES),
    call("gather", ONE, 0, ints(0)),
    call("index.Tensor", CUBE, [ints([[0], [-1]]), None, ints([3, -4, 3])]),
    call("index.Tensor", CUBE, [None, PLACES]),
    call("index.Tensor", CUBE, [None, ints([])]),
    *(call("index_put", X, [ints([0, -1, 0])], normal(3, 4, seed=2), it) for it in (False, True)),
    call("index_put", CUBE, [ints([0, 1]), None, ints([3, 1])], normal(1, 3)),
    call("index_put", X, [MASK], ONE),
    call("index_put", X, [MASK], normal(int(MASK.sum())), True),
    call("index_put", CUBE, [None, np.array([True, False, True])], normal(2, 2, 4)),
    call("index_put", CUBE, [np.array([[True, False, True]] * 2)], normal(4)),
    call("masked_scatter", CUBE, MASK, normal(30)),
    call("scatter.src", X, 0, PLACES, normal(3, 5), gradient=False),
    call("scatter.src", X, 0, PLACES, normal(2, 3)),
    call("scatter.value", X, 1, PLACES, 2),
    call("scatter.value", MASK, 1, PLACES, True),
    call("scatter.reduce", X, 1, PLACES, normal(2, 3), reduce="multiply", gradient=False),
    call("scatter_add", X, -1, PLACES, normal(2, 3)),
    call("scatter_add", half(floats([0])), 0, ints([0] * 600), half(floats([1] * 600))),
    *(
        call("scatter_reduce.two", X, 0, PLACES, tied(2, 3), how, include_self=include)
        for how in REDUCTIONS_AT
        for include in (True, False)
    ),
    call("scatter_reduce.two", X, 0, PLACES, floats([[0, 0, 0], [0, 2, 3]]), "prod"),
    call("scatter_reduce.two", X, 0, PLACES, floats([[9, 9, 9]] * 2), "amax"),
    call("scatter_reduce.two", -PLACES, 1, PLACES, PLACES - 4, "mean"),
    call("index_reduce", X, 0, ints([2, 2]), normal(2, 4), "mean", include_self=False),
    call("index_fill.int_Tensor", X, 1, ints([1, 3, 1]), ONE),
    call("index_fill.int_Tensor", X, 0, ints([-1]), ONE, gradient=False),
    call("repeat_interleave.Tensor", ints([2, 0, 3]), output_size=5),
    call("embedding", TABLE, PLACES),
    call("embedding", TABLE, IDS, 1),
    call("embedding", TABLE, IDS, 0, True),
    *(
        call("_embedding_bag", tied(5, 3), IDS, offsets, False, mode, False, None, *rest, results=1)
        for mode in range(3)
        for offsets, *rest in [(ints([0, 3, 3]), False), (ints([0, 1, 4, 7]), True, 1)]
    ),
    call("_embedding_bag", TABLE, IDS, ints([0, 2]), False, 0, False, normal(7), results=1),
]

REDUCTIONS = [
    *(call("sum.dim_IntList", CUBE, dims, True) for dims in ([], None, [0, -1])),
    call("sum.dim_IntList", MASK, [0]),
    call("sum.dim_IntList", np.full(4, 200, np.uint8), [0]),
    call("sum.dim_IntList", half(np.ones(1000)), [0]),
    call("sum.dim_IntList", X * 3, [1], dtype=LONG, gradient=False),
    call("sum.dim_IntList", ONE, [-1]),
    call("sum.dim_IntList", EMPTY, [0]),
    call("mean", X),
    call("mean.dim", EMPTY, [0]),
    call("mean.dim", PLACES, [1], dtype=FLOAT),
    call("prod", X),
    call("prod.dim_int", TIES, 0),
    call("cumsum", X, -1),
    call("cumsum", MASK, 0),
    call("cumsum", ONE, 0),
    call("cumprod", TIES, 1),
    call("logcumsumexp", X * 10, -1),
    *(call(name, TIES, dims) for name in ("amax", "amin") for dims in ([], [1])),
    call("amax", NANS, [1], gradient=False),
    call("max", TIES),
    call("any", EMPTY),
    call("any.dim", TIES, 0, True),
    call("any.dims", TIES, []),
    call("any.dims", MASK.astype(np.uint8)),
    *(
        call(name, x, 1)
        for name in ("argmax", "argmin", "max.dim", "min.dim", "cummax", "cummin")
        for x in (TIES, NANS)
    ),
    call("argmax", TIES, None, True),
    call("max.dim", ONE, 0),
    call("var.correction", X + 1000, [1], gradient=False),
    call("var.correction", X, None, correction=0, keepdim=True),
    call("var.dim", X, [0], False),
    call("var_mean.correction", X, [0], correction=0.5),
    call("std.correction", floats([[1, 1, 1], [1, 2, 4]]), [1]),
    call("std_mean.correction", X, [0]),
    *(
        call("linalg_vector_norm", floats([[0, 0, 0], [0, -2, 2], [1, 3, -4]]), order, [1])
        for order in (2, 1, 0, 3, 0.5, INF, -INF)
    ),
    call("linalg_vector_norm", X, -1.5),
    call("linalg_vector_norm", np.full(4, 300, np.float16)),
    call("logsumexp", X * 100, [0], True),
    *(call("_cdist_forward", CUBE, CUBE[:1, :2], order, None) for order in (2.0, 1.0)),
    call("dist", X, X[0], 3),
    call("_pdist_forward", X),
]

SORTING = [
    *(
        call("sort.stable", x, stable=True, dim=1, descending=descending)
        for x in (TIES, NANS)
        for descending in (False, True)
    ),
    call("sort", ONE),
    call("topk", CUBE, 2, 1),
    call("topk", X, 3, -1, False),
    call("topk", ints([3, -(2**31), 0]), 2, 0, False),
    *(call("topk", floats([1, -NAN, 3, -INF]), 3, 0, largest) for largest in (True, False)),
    call("kthvalue", X, 2, 0),
    call("median.dim", X, -1),
    call("median.dim", NANS, 1, True, results=1, gradient=False),
    call("median", TIES),
    call("searchsorted.Tensor", np.sort(TIES), tied(4, 2), right=True),
    call("searchsorted.Tensor", ints([3, 1, 2]), X + 2, sorter=ints([1, 2, 0])),
    call("bucketize.Tensor", TIES, floats([-1, 0, 0, 1])),
    call("histc", TIES, 4, -1, 1, gradient=False),
    call("histc", X, 5, gradient=False),
]
