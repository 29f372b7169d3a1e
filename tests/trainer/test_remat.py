"""Rematerialisation changes no result, and lowers the memory of a step."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import ArgumentError, parameters
from oarlock.topology import data_type, from_function, from_nnx, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from oarlock.trainer.runtime.executor import Executor
from tests.distributed import cases

RANDOM = np.random.default_rng(0)
INPUTS = {"x": data_type.dense_vector(8)}
SAMPLES = [{"x": x} for x in RANDOM.standard_normal((256, 8), "f")]
UP, DOWN = RANDOM.normal(0, 0.1, (6, 8, 64)), RANDOM.normal(0, 0.1, (6, 64, 8))


def block(x, weights):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"], None


def function(wrap=lambda it: it):
    def loss(params, batch):
        x = batch["x"]
        for each in params["layers"]:
            x, _ = block(x, each)
        return (x**2).sum(axis=1)

    layers = [{"up": up, "down": down} for up, down in zip(UP, DOWN, strict=True)]
    return from_function(wrap(loss), {"layers": layers}, INPUTS)


def scanned():
    def loss(params, batch):
        return (jax.lax.scan(block, batch["x"], params["layers"])[0] ** 2).sum(axis=1)

    return from_function(loss, {"layers": {"up": UP, "down": DOWN}}, INPUTS)


def built():
    x = given = layer.data("x", INPUTS["x"])
    for at in range(6):
        wide = layer.dropout(layer.fc(x, 64, act="tanh", name=f"layer{at}_up"), 0.1)
        x = layer.addto([x, layer.fc(wide, 8, name=f"layer{at}_down")])
    return parse_network(layer.square_error_cost(x, given))


def module():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    pairs = [(nnx.Linear(8, 64, rngs=rngs), nnx.Linear(64, 8, rngs=rngs)) for _ in range(6)]
    net = nnx.Sequential(*(nnx.Sequential(up, jnp.tanh, down) for up, down in pairs))
    return from_nnx(lambda net, batch: (net(batch["x"]) ** 2).sum(axis=1), net, INPUTS)


def trained(model, **options):
    """The weights after a step, and the bytes that the step takes besides its arguments."""
    pool, sizes, analyse = parameters.create(model), [], jax.stages.Compiled.memory_analysis
    with (
        mock.patch.object(Executor, "speculates", False),
        mock.patch.object(
            jax.stages.Compiled, "memory_analysis", lambda it: sizes.append(analyse(it))
        ),
    ):
        SGDTrainer(optimizer.Momentum(0.01), **options).train(SAMPLES, model, pool, batch_size=256)
    return dict(pool), sizes[0].temp_size_in_bytes


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (function, {}),
        (lambda: function(jax.jit), {"accumulate": 2}),
        pytest.param(function, {"only": "layers.0.*"}, marks=pytest.mark.slow),
        (scanned, {}),
        (built, {}),
        pytest.param(module, {}, marks=pytest.mark.slow),
    ],
)
def test_blocks_take_less_memory_and_give_the_same_weights(make, options):
    model = make()
    plain, before = trained(model, **options)
    found, after = trained(model, remat="*layer*", **options)
    cases.assert_same_weights(found, plain)
    assert after < 0.6 * before


@pytest.mark.parametrize("name", ["batch norm, dropout and AUC", "sequences and sparse rows"])
def test_statistics_random_numbers_and_tables_stay_the_same(name):
    case = cases.CASES[name]._replace(tested=False)
    cases.assert_same_run(cases.trained(case, remat="*"), cases.trained(case))


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ArgumentError, match="remat has the pattern 'blocks.*'"):
        trained(scanned(), remat="blocks.*")
