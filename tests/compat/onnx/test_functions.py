"""Functions and the models of Flax and Equinox in ONNX Runtime, and what is refused of them."""

import builtins

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx

from oarlock import ConfigError, infer, parameters, topology
from oarlock.compat.onnx import export
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.compat.onnx.runtime import assert_as_infer, run_file

WORDS = {"x": data_type.integer_value_sequence(20)}
STEPS = {"x": data_type.array((None, 3))}
VECTOR = {"x": data_type.array(3)}
IMAGES = {"x": data_type.array((8, 8, 3), "uint8")}
IDS, MASK = np.zeros((2, 4), "int32"), np.ones((2, 4), bool)
slow = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def words(random, length):
    return {"x": random.integers(20, size=length)}


def steps(random, length):
    return {"x": random.standard_normal((length, 3), np.float32)}


def images(random, length):
    return {"x": random.integers(256, size=(8, 8, 3), dtype="uint8")}


def adapted(adapter, *model, inputs, predict, **options):
    def loss(net, batch):
        return jnp.zeros(len(jax.tree.leaves(batch)[0]))

    return adapter(loss, *model, inputs, predict=predict, **options)


def function(predict, inputs=STEPS, params=None):
    params = {"w": np.float32([[1, 2], [3, 4], [5, 6]]) / 6} if params is None else params
    model = adapted(topology.from_function, params, inputs=inputs, predict=predict)
    return model, parameters.create(model)


def shaken(model):
    """A pool with no bias of 0 and no scale of 1, which would hide faults."""
    pool, random = parameters.create(model), np.random.default_rng(0)
    for name in pool:
        if pool[name].dtype == np.float32:
            pool[name] = pool[name] + random.uniform(0, 0.2, pool[name].shape).astype("float32")
    return pool


class Encoder(nn.Module):
    """As RoBERTa does, it counts its positions from the mask."""

    @nn.compact
    def __call__(self, ids, mask):
        x = nn.Embed(20, 8)(ids) + nn.Embed(66, 8)(jnp.cumsum(mask, 1) * mask + 1)
        seen = nn.combine_masks(nn.make_attention_mask(mask, mask), nn.make_causal_mask(ids))
        x = nn.LayerNorm()(x + nn.MultiHeadAttention(2)(x, mask=seen))
        x = nn.RMSNorm()(x + nn.Dense(8)(nn.gelu(nn.Dense(12)(x))))
        return {"steps": x, "scores": nn.Dense(3)(x[:, 0]), "best": x[:, 0].argmax(-1)}


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(4)), nn.RNN(nn.GRUCell(4)))
        return both(nn.Embed(20, 5)(ids), seq_lengths=mask.sum(1))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3), 2)(x / 255))
        x = nn.GroupNorm(2)(nn.ConvTranspose(4, (3, 3), (2, 2))(nn.relu(x)))
        x = nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (3, 3), padding="SAME")
        return nn.softmax(nn.Dense(3)(x.reshape(len(x), -1)))


def linen(net, inputs=WORDS):
    if inputs is IMAGES:
        variables, call = net.init(jax.random.key(0), np.zeros((1, 8, 8, 3))), lambda f, x: f(x)
    else:
        variables, call = net.init(jax.random.key(0), IDS, MASK), lambda f, x: f(*x)
    return adapted(
        topology.from_linen, net, variables, inputs=inputs, predict=lambda f, b: call(f, b["x"])
    )


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 4, rngs=rngs)
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, dropout_rate=0.1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids, mask):
        x = self.dropout(self.rnn(self.embed(ids)))
        return self.norm(self.attention(x, mask=mask[:, None, None]))


class Reader(eqx.Module):
    parts: list

    def __init__(self, key):
        self.parts = [
            eqx.nn.Conv1d(3, 4, 3, padding=1, key=key),
            eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=key),
            eqx.nn.GRUCell(4, 4, key=key),
            eqx.nn.MLP(4, 2, 5, 1, key=key),
            eqx.nn.LayerNorm(4),
        ]

    def __call__(self, x, mask):
        conv, attention, cell, head, norm = self.parts
        x = jax.vmap(norm)(conv(x.T).T)
        x = attention(x, x, x, jnp.broadcast_to(mask[None], (len(x), len(x))))
        states = jax.lax.scan(lambda h, row: (cell(row, h),) * 2, jnp.zeros(4), x)[1]
        return head(states[mask.sum() - 1])


def with_nnx():
    net = Tagger(nnx.Rngs(0))
    return adapted(topology.from_nnx, net, inputs=WORDS, predict=lambda f, b: f(*b["x"]))


def with_equinox():
    net, predict = Reader(jax.random.key(0)), lambda f, b: jax.vmap(f)(*b["x"])
    return adapted(topology.from_equinox, net, inputs=STEPS, predict=predict)


def causal_attention():
    def predict(params, batch):
        x = (batch["x"].values @ params["w"])[:, :, None]
        return jax.nn.dot_product_attention(x, x, x, is_causal=True)[:, :, 0]

    return function(predict)[0]


def with_a_custom_layer():
    x = layer.fc(layer.data("x", data_type.dense_vector_sequence(3)), 2)
    return parse_network(layer.pooling(layer.custom(lambda x: jnp.sin(x), x), "max"))


@slow
@pytest.mark.parametrize(
    ("build", "sample"),
    [
        pytest.param(lambda: linen(Encoder()), words, id="linen encoder"),
        pytest.param(lambda: linen(Recurrent()), words, id="linen recurrent"),
        pytest.param(lambda: linen(Convolutional(), IMAGES), images, id="linen convolutional"),
        (with_nnx, words),
        (with_equinox, steps),
        (causal_attention, steps),
        (with_a_custom_layer, steps),
    ],
)
def test_a_model_gives_what_infer_gives_at_any_size(build, sample, path):
    pool = shaken(model := build())
    export(model, pool, path)
    assert_as_infer(path, model, pool, sample)


@slow
@pytest.mark.parametrize("check", [True, False])
def test_a_function_that_reads_its_padding_gets_that_of_infer(check, path):
    model, pool = function(lambda p, batch: jnp.cos(batch["x"].values @ p["w"]).mean(1))
    export(model, pool, path, check=check)
    assert_as_infer(path, model, pool, steps)


@slow
def test_a_table_of_positions_bounds_the_length(path):
    def predict(table, batch):
        return batch["x"].values + table[None, : batch["x"].mask.shape[1]]

    model, pool = function(predict, params=np.arange(300, dtype="float32").reshape(100, 3))
    export(model, pool, path)
    (found,) = run_file(path, {"x": [np.zeros((100, 3))]}, spare=9)["prediction"]
    assert np.array_equal(found.ravel(), np.arange(300))
    with pytest.raises(Exception, match="x must have at most 100 steps"):
        run_file(path, {"x": [np.zeros((101, 3))]})


@slow
def test_a_python_loop_over_the_steps_needs_a_max_length(path):
    def predict(params, batch):
        return sum(batch["x"].values[:, at] for at in range(batch["x"].mask.shape[1]))

    model, pool = function(predict)
    with pytest.raises(
        ConfigError, match=r"'prediction'.*test_functions.py:.*\(predict\).*max_len"
    ):
        export(model, pool, path)
    export(model, pool, path, max_length=40)
    assert_as_infer(path, model, pool, steps)


@slow
def test_two_sequences_have_lengths_of_their_own(path):
    def predict(params, batch):
        (x, _), (y, seen) = batch["x"], batch["y"]
        return jax.nn.softmax(x @ y.swapaxes(1, 2), where=seen[:, None]) @ y

    model, pool = function(predict, STEPS | {"y": STEPS["x"]})
    export(model, pool, path)
    assert_as_infer(path, model, pool, lambda r, n: steps(r, n) | {"y": steps(r, 35 - n)["x"]})


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves_are_stored_as_they_are_and_computed_in_float32(dtype, path):
    w = jnp.asarray(np.random.default_rng(0).standard_normal((3, 50)), dtype)
    model = adapted(
        topology.from_function,
        {"w": w},
        inputs=VECTOR,
        predict=lambda p, batch: batch["x"].astype(dtype) @ p["w"],
    )
    export(model, parameters.ParameterPool({"w": np.asarray(w)}), path)
    (stored,) = (each for each in onnx.load(path).graph.initializer if each.name == "w")
    assert len(stored.raw_data) == 2 * w.size
    x = np.float32([[1.001, 2, 3]])
    np.testing.assert_allclose(run_file(path, {"x": x})["prediction"], x @ np.float32(w), 1e-5)


@slow
def test_training_goes_on_after_an_export(path):
    def predict(w, batch):
        return batch["x"].reshape(len(batch["x"]), -1) @ w

    model = topology.from_function(predict, np.ones(3, "float32"), VECTOR, predict=predict)
    pool, plain, samples = parameters.create(model), builtins.len, [(np.ones(3),)] * 2
    for wanted in (1.5, 0):
        SGDTrainer(optimizer.Momentum(0.5, momentum=0)).train(samples, model, pool, batch_size=2)
        export(model, pool, path)
        assert run_file(path, {"x": np.ones(3)})["prediction"] == infer(model, pool, samples)[0]
        assert infer(model, pool, samples)[0] == wanted
    assert builtins.len is plain


def test_a_file_that_differs_from_infer_is_not_written(path):
    model, pool = function(lambda p, batch: batch["x"] * (2 if len(batch["x"]) == 1 else 1), VECTOR)
    with pytest.raises(ConfigError, match="not written: on a batch of 1, its output 'prediction'"):
        export(model, pool, path)
    assert not path.exists()


def noisy(params, batch, key):
    return batch["x"] + jax.random.normal(key, batch["x"].shape)


def spectral(params, batch):
    jax.debug.print("{}", jnp.linalg.eigh(batch["x"][:, None] * batch["x"][..., None])[0])
    with jax.named_scope("front"):
        return jax.lax.lgamma(batch["x"])


def by_numpy(params, batch):
    return batch["x"] + np.zeros(batch["x"].shape)


@pytest.mark.parametrize(
    ("predict", "words"),
    [
        (noisy, r"export the drawing of random numbers in layer 'prediction' \(function\), at "),
        (noisy, "Make the noise an input"),
        (spectral, r"export lgamma in layer 'prediction' \(function\), at front, at [^;]*$"),
        (by_numpy, r"layer 'prediction' \(function\), at .*needs the batch size as a plain number"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_place(predict, words, path):
    with pytest.raises(ConfigError, match=words) as error:
        export(*function(predict, VECTOR), path)
    assert f"{__file__}:" in str(error.value)
    assert f"({predict.__name__})" in str(error.value)


def test_a_loss_alone_is_refused(path):
    with pytest.raises(Exception, match="Make it with predict="):
        export(*function(None, VECTOR), path)
