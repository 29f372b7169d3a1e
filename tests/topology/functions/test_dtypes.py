"""Leaves and fields of other dtypes than float32."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type, from_function, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.topology.functions import first_release
from tests.topology.functions.loops import INPUTS, WHOLE, X, Y, normal, trained

KEPT = Path(__file__).parent / "kept"
FIGURES = json.loads((KEPT / "figures.json").read_text())
BASE = {
    "codes": np.int8([-128, 5, 127]),
    "used": np.array([True, False, True]),
    "floor": np.array([-np.inf, -np.inf, 0], jnp.bfloat16),
    "scale": np.float16(0.01),
}


def quantised(params, batch):
    assert {name: each.dtype for name, each in params.items()} == {
        name: each.dtype for name, each in BASE.items()
    }
    w = jnp.maximum(params["codes"] * params["used"], params["floor"]).astype(jnp.float32)
    return (batch["x"] @ w * params["scale"] - batch["y"]) ** 2


def test_the_pool_has_each_leaf_in_its_dtype():
    model = from_function(quantised, BASE, INPUTS)
    pool = parameters.create(model)
    for name, given in BASE.items():
        assert pool[name].dtype == given.dtype and pool[name].tobytes() == given.tobytes()
    pool.update({"scale": np.float32([BASE["scale"]])}, strict=False)
    assert pool["scale"].dtype == np.float16
    assert "10 parameters, 4 trainable" in topology.summary(model)

    cost, gradients = jax.jit(topology.compile(model).value_and_grad)(dict(pool), WHOLE)
    guess = X @ [-128, 0, 127]
    error = guess * float(BASE["scale"]) - Y
    assert cost == pytest.approx(np.mean(error**2), rel=1e-5)
    assert gradients["scale"].dtype == np.float32 and not gradients["codes"].any()
    assert gradients["scale"] == pytest.approx(2 * np.mean(error * guess), rel=1e-3)
    with pytest.raises(OarlockError, match="'codes' is float32 in the weights given, but int8"):
        model.trained({**pool, "codes": normal(3)})


def test_only_trained_leaves_change_their_dtype():
    model = from_function(quantised, BASE, INPUTS)
    pool, _ = trained(model, optax.sgd(1e-6), freeze="floor")
    assert pool["scale"].dtype == np.float32 and pool["scale"] != BASE["scale"]
    for name in ("codes", "used", "floor"):
        assert pool[name].dtype == BASE[name].dtype
        assert pool[name].tobytes() == BASE[name].tobytes()


@pytest.mark.slow
def test_a_complex_leaf_is_trained():
    def loss(z, batch):
        return abs(z * batch["y"] - (1 + 2j) * batch["y"]) ** 2

    pool, _ = trained(from_function(loss, np.complex64(0), INPUTS), optax.sgd(0.3), passes=10)
    assert pool["params"] == pytest.approx(1 + 2j, abs=1e-3)


def test_built_layers_compute_in_float32_from_any_pool():
    x = layer.data("x", INPUTS["x"])
    compiled = topology.compile(parse_network(layer.fc(x, 2, name="f", bias_attr=False)))
    w = normal(3, 2).astype(jnp.bfloat16)
    found = compiled.forward({"_f.w0": w}, WHOLE)["f"]
    assert found.dtype == np.float32 and found == pytest.approx(X @ np.float32(w), rel=1e-5)
    with pytest.raises(OarlockError, match="'_f.w0' is complex64"):
        compiled.forward({"_f.w0": np.complex64(w)}, WHOLE)


@pytest.mark.slow
def test_a_function_in_a_recurrent_group_gets_its_dtypes():
    def step(x):
        return layer.custom(lambda n, x: x + n % 2, x, np.int32(2**24 + 1))

    x = layer.data("x", data_type.dense_vector_sequence(3))
    model = parse_network(layer.recurrent_group(step, x))
    assert np.array_equal(infer(model, parameters.create(model), [{"x": X}])[0], X + 1)


def test_under_x64_all_is_float64():
    x, w = np.linspace(0.1, 1, 12).reshape(4, 3), np.array([0.1, 0.2, 0.3])
    samples = [{"x": row, "y": 1 / 3} for row in x]

    def guess(w, batch):
        return batch["x"] @ w

    def loss(w, batch):
        error = guess(w, batch) - batch["y"]
        return error**2, {"error": error, "weighted": topology.weighted(error, batch["x"][:, 0])}

    with jax.enable_x64(True):
        inputs = {"x": INPUTS["x"], "y": data_type.array((), "float64")}
        model = from_function(loss, w, inputs, predict=guess)
        pool, trainer, error = parameters.create(model), SGDTrainer(optax.sgd(0.1)), x @ w - 1 / 3
        assert infer(model, pool, samples) == pytest.approx(x @ w, rel=1e-14, abs=0)
        result = trainer.test(samples, model, pool)
        expected = [np.mean(error**2), error.mean(), np.average(error, weights=x[:, 0])]
        assert [result.cost, *result.metrics.values()] == pytest.approx(expected, rel=1e-13, abs=0)
        trainer.train(samples, model, pool)
        assert pool["params"] == pytest.approx(w - 0.2 * error @ x / 4, rel=1e-14, abs=0)
    with pytest.raises(OarlockError, match="x64, which is now off"):
        model.trained(pool)


@pytest.mark.slow
def test_weights_of_the_first_release_open_whole():
    model, stored = first_release.model(), parameters.load(KEPT / "weights.safetensors")
    assert stored["state.seen"].shape == (2,)
    updated = parameters.create(model)
    updated.update(stored)
    assert np.array_equal(updated["half"], stored["half"]) and updated["half"].dtype == np.float32
    samples = list(first_release.X)
    for pool in (stored, updated):
        params, state = model.trained(pool)
        assert (params["half"].dtype, state["mean"].dtype) == (jnp.bfloat16, np.float16)
        assert (state["seen"], state["small"]) == (3 - 2**24, -4)
        assert state["key"] == jax.random.split(jax.random.key(3))[0]
        assert state["odd"].tolist() == [True, False]
        assert infer(model, pool, samples) == pytest.approx(FIGURES["inferred"], rel=1e-6)
    cost = SGDTrainer(optimizer.Adam()).test(samples, model, stored).cost
    assert cost == pytest.approx(FIGURES["tested"], rel=1e-6)


def test_training_goes_on_from_the_first_release(tmp_path):
    model, stored = first_release.model(), parameters.load(KEPT / "weights.safetensors")
    (updated := parameters.create(model)).update(stored)
    for pool in (stored, updated):
        assert first_release.train(model, pool) == pytest.approx(FIGURES["trained_on"], rel=1e-5)
    folder = shutil.copytree(KEPT / "run", tmp_path / "run")
    costs = first_release.train(model, parameters.create(model), folder)
    assert costs == pytest.approx(FIGURES["unbroken"][1:], rel=1e-5)


@pytest.mark.slow
def test_a_run_of_the_first_release_under_x64_resumes(tmp_path):
    w, count = first_release.train_in_x64(2, shutil.copytree(KEPT / "x64", tmp_path / "run"))
    assert w.dtype == np.float64 and count == 2**40 + 5
    assert w == pytest.approx(first_release.train_in_x64(2)[0], rel=1e-6)
