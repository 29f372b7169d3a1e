"""What cannot be compared with torch: bad indices, 32-bit integers, random draws and free sizes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten import registry
from tests.topology.functions.aten.calls import as_function, call, floats, half, ints, normal

pytestmark = pytest.mark.slow

X, END, MANY = normal(3, 4), 2**63 - 1, np.zeros(4000, np.float32)


def run(call, **named):
    function, arrays = as_function(call)
    return np.asarray(function(*map(jnp.asarray, arrays), **named)[0])


def test_the_operators_do_not_import_torch():
    code = "import sys, oarlock.topology.functions.aten; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("bad", [3, -1, -4])
def test_an_index_out_of_range_gives_no_plausible_number(bad):
    at, column = ints([0, bad]), ints([[0], [bad]])
    reads = [call("embedding", X, at), call("index_select", X, 0, at), call("gather", X, 0, column)]
    reads += [call("_embedding_bag", X, at, ints([0, 1]), False, mode) for mode in range(3)]
    writes = [call("scatter.value", X, 0, column, 1.0), call("scatter_add", X, 0, column, X)]
    # These alone count from the end.
    if bad != -1:
        reads.append(call("index.Tensor", X, [at]))
        writes.append(call("index_put", X, [at], floats(1)))
    for each in reads:
        good, spoiled = run(each)
        assert np.isfinite(good).all() and np.isnan(spoiled).all(), each
    for each in writes:
        assert np.isnan(run(each)).all(), each


def test_an_integer_read_out_of_range_is_out_of_range_itself():
    ids = run(call("index_select", ints([0, 1]), 0, ints([2])))
    assert np.isnan(run(call("index.Tensor", X, [ids]))).all()


def test_the_extremes_of_64_bits_become_those_of_32():
    assert run(call("full", [], END)) == 2**31 - 1
    assert run(call("full", [], -END - 1)) == -(2**31)
    lowest = run(call("full", [], float(np.finfo(np.float64).min), dtype=np.dtype("float64")))
    assert lowest == np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (call("mul.Tensor", ints([1]), 2**40), "1099511627776 needs 64 bits.*JAX_ENABLE_X64"),
        (call("view.dtype", X, np.dtype("int64")), "int64 needs 64 bits"),
        (call("index.Tensor", X, [X > 0]), "depends on the data.*torch.where"),
        (call("repeat_interleave.Tensor", ints([1, 2])), "output_size"),
    ],
)
def test_what_cannot_be_computed_is_refused(refused, words):
    with pytest.raises(ConfigError, match=words):
        run(refused)


def test_as_strided_reads_the_memory_that_torch_would_hold():
    torch = pytest.importorskip("torch")
    view = torch.tensor(normal(4, 5))[1:].T
    strides = view.stride(), view.storage_offset()
    found = run(call("as_strided", view.numpy(), [2, 3], [4, 1], strides=strides))
    np.testing.assert_array_equal(found, view.as_strided([2, 3], [4, 1]))


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (call("rand", [4000]), stats.uniform()),
        (call("rand_like", MANY), stats.uniform()),
        (call("uniform", MANY, -1, 3), stats.uniform(-1, 4)),
        (call("rrelu_with_noise_functional", MANY - 1, MANY, 0, 1, True), stats.uniform(-1)),
        (call("randn", [4000]), stats.norm()),
        (call("randn_like", MANY), stats.norm()),
        (call("normal_functional", MANY, 2, 3), stats.norm(2, 3)),
        (call("normal.Tensor_float", MANY + 1, 0.5), stats.norm(1, 0.5)),
        (call("exponential", MANY, 4), stats.expon(0, 0.25)),
    ],
)
def test_random_floats_have_their_distribution(draw, distribution):
    assert stats.kstest(run(draw), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (call("bernoulli.p", MANY, 0.2), [0.8, 0.2]),
        (call("bernoulli", MANY + 0.9), [0.1, 0.9]),
        (call("randint", 4, [4000]), [0.25] * 4),
        (call("randint_like.low_dtype", MANY, 1, 3), [0, 0.5, 0.5]),
        (call("multinomial", floats([1, 0, 3]), 4000, True), [0.25, 0, 0.75]),
        (call("multinomial", floats([[1, 0, 30]] * 2000), 2), [0.5, 0, 0.5]),
        (call("randperm", 8), [0.125] * 8),
    ],
)
def test_random_integers_have_their_chances(draw, chances):
    drawn = run(draw).ravel().astype(int)
    np.testing.assert_allclose(np.bincount(drawn) / drawn.size, chances, atol=0.025)


@pytest.mark.parametrize("x", [MANY + 3, half(MANY + 3)])
def test_dropout_follows_its_key_and_keeps_the_mean(x):
    dropout = call("native_dropout", x, 0.25, True)
    y = run(dropout).astype(np.float32)
    assert set(y) == {0, 4} and abs((y == 0).mean() - 0.25) < 0.025
    assert (run(dropout) == y).all()
    assert (run(dropout, key={"key": jax.random.key(1)}) != y).any()


def test_attention_drops_its_weights_after_the_softmax():
    blank = np.zeros((1, 64, 2), np.float32)
    weights = run(call("scaled_dot_product_attention", blank, blank, floats(np.eye(64)), None, 0.5))
    assert set(weights.ravel()) == {0, 2 / 64} and abs((weights == 0).mean() - 0.5) < 0.025


@pytest.mark.parametrize(("layers", "train"), [(1, True), (2, True), (2, False)])
def test_a_recurrent_layer_drops_between_its_layers_in_training(layers, train):
    x, weights = np.ones((8, 8, 4), np.float32), [floats(np.eye(4)), floats(np.zeros((4, 4)))]
    settings = False, layers, 0.5, train, False, False
    y = run(call("rnn_relu.input", x, x[:layers], weights * layers, *settings))
    assert set(y.ravel()) == ({0, 2} if layers == 2 and train else {1})


W, CHANNELS = normal(4, 4), normal(4)

# Each takes the operators, `x` of [b, n, 4], and those two sizes.
FREE = {
    "view": lambda do, x, b, n: do("view", x, [b * n, -1]),
    "expand": lambda do, x, b, n: do("expand", x[:1], [b, -1, 4]),
    "repeat": lambda do, x, b, n: do("repeat", x, [1, 2, b]),
    "cat": lambda do, x, b, n: do("cat", [jnp.zeros(0), x, x], 1),
    "split": lambda do, x, b, n: do("split_with_sizes", x, [1, n - 1], 1)[1],
    "slice to the end": lambda do, x, b, n: do("slice.Tensor", x, 1, 1, END),
    "slice from the end": lambda do, x, b, n: do("slice.Tensor", x, 1, -2, -1),
    "slice by a step": lambda do, x, b, n: do("slice.Tensor", x, 1, 0, END, 2),
    "positions": lambda do, x, b, n: do("slice.Tensor", jnp.arange(512), 0, 0, n),
    "last positions": lambda do, x, b, n: do("slice.Tensor", jnp.arange(512), 0, -n),
    "about the middle": lambda do, x, b, n: do("slice.Tensor", jnp.arange(99), 0, 50 - n, 49 + n),
    "all but one": lambda do, x, b, n: do("slice.Tensor", x, 1, 1 - n, n - 1),
    "slice_scatter": lambda do, x, b, n: do("slice_scatter", x, x[:, :1], 1, -1, END),
    "select": lambda do, x, b, n: do("select.int", x, 1, -1) + do("select.int", x, 1, n - 1),
    "select_scatter": lambda do, x, b, n: do("select_scatter", x, x[:, 0], 1, -1),
    "arange": lambda do, x, b, n: do("arange.start_step", 2, n + 2),
    "arange down": lambda do, x, b, n: do("arange.start_step", n, 0, -1, dtype=np.dtype("f")),
    "full": lambda do, x, b, n: do("full", [b, n], n),
    "sizes as numbers": lambda do, x, b, n: do("div.Tensor", do("clamp", x, None, n - 5), b),
    "pad": lambda do, x, b, n: do("constant_pad_nd", x, [0, 0, 1, n]),
    "reflect": lambda do, x, b, n: do("reflection_pad1d", x.mT, [1, 1]),
    "unfold": lambda do, x, b, n: do("unfold", x, 1, 2, 1),
    "embedding": lambda do, x, b, n: do("embedding", jnp.asarray(W), x.argmax(-1), 0),
    "gather": lambda do, x, b, n: do("gather", x, 1, x.argmax(1, keepdims=True)),
    "index": lambda do, x, b, n: do("index.Tensor", x, [jnp.arange(b), x[..., 0].argmax(1)]),
    "index_put": lambda do, x, b, n: do("index_put", x, [None, jnp.arange(1)], x[0, 0]),
    "mask": lambda do, x, b, n: do("index_put", x, [x[..., 0] > 0], x[0, 0]),
    "scatter": lambda do, x, b, n: do("scatter_add", x, 2, x.argmax(2, keepdims=True), x),
    "mean": lambda do, x, b, n: do("mean.dim", x, [1]) + do("var.correction", x, [1]),
    "norm": lambda do, x, b, n: do("linalg_vector_norm", x, np.inf, [1]),
    "cumsum": lambda do, x, b, n: do("cumsum", x, 1),
    "max": lambda do, x, b, n: do("max.dim", x, 1)[0],
    "sort": lambda do, x, b, n: do("sort", x, 1)[0] + do("topk", x, 1)[0],
    "linear": lambda do, x, b, n: do("_softmax", do("linear", x, W, CHANNELS), 1, False),
    "attention": lambda do, x, b, n: do("scaled_dot_product_attention", x, x, x, None, 0.0, True),
    "masked attention": lambda do, x, b, n: do(
        "scaled_dot_product_attention", x, x, x, x @ x.mT > 1
    ),
    "layer norm": lambda do, x, b, n: do("native_layer_norm", x, [4], CHANNELS, None, 1e-5)[0],
    "group norm": lambda do, x, b, n: do("native_group_norm", x.mT, None, None, b, 4, n, 2, 1e-5)[
        0
    ],
    "batch norm": lambda do, x, b, n: do(
        "_native_batch_norm_legit.no_stats", x.mT, None, None, True, 0.1, 1e-5
    )[0],
    "convolution": lambda do, x, b, n: do(
        "convolution", x.mT, normal(4, 2, 3), CHANNELS, [2], [1], [1], False, [0], 2
    ),
    "max pool": lambda do, x, b, n: do("max_pool1d", x.mT, [2], [2], [0], [1], True),
    "average pool": lambda do, x, b, n: do("avg_pool1d", x.mT, [3], [2], [1], True, False),
    "adaptive pool": lambda do, x, b, n: do("_adaptive_avg_pool2d", x, [3, 1]),
    "upsample": lambda do, x, b, n: do("upsample_linear1d.vec", x.mT, None, False, [1.5]),
    "gru": lambda do, x, b, n: do(
        "gru.input", x, x[None, :, 0], [normal(12, 4)] * 2, False, 1, 0.0, False, False, True
    )[0],
}


@pytest.mark.parametrize("name", FREE)
def test_an_operator_traces_with_a_free_batch_and_length(name):
    def do(name, *arguments, **named):
        return registry.OPERATORS[call(name).name](*arguments, **named)

    function = jax.jit(lambda x: FREE[name](do, x, *x.shape[:2]))
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 4", constraints=["n >= 2"]), "f")
    x = normal(3, 5, 4)
    np.testing.assert_allclose(jax.export.export(function)(free).call(x), function(x), atol=1e-5)
