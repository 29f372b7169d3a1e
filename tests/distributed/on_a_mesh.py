"""Scenarios for one process whose four devices are a mesh of two by two."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from oarlock import ArgumentError, infer, parameters, topology
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer, optimizer
from oarlock.trainer.sgd import session_of
from tests.distributed import cases
from tests.distributed.cases import VECTORS, Case, assert_same_run

MESH = jax.make_mesh((2, 2), ("data", "model"))
COLUMNS, ROWS = P(None, "model"), P("model", None)
INPUTS = {"x": data_type.dense_vector(16)}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def squares(outputs):
    return (outputs**2).sum(axis=1)


def function():
    random = np.random.default_rng(0)
    block = {"up": random.normal(0, 0.3, (16, 8)), "down": random.normal(0, 0.3, (8, 2))}

    def loss(params, batch, key):
        hidden = jnp.tanh(batch["x"] @ params["block"]["up"])
        return squares(
            hidden * jax.random.bernoulli(key, 0.8, hidden.shape) @ params["block"]["down"]
        )

    return topology.from_function(loss, {"block": block}, INPUTS)


def of_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), jnp.tanh)
    return topology.from_nnx(lambda net, batch: squares(net(batch["x"])), net, INPUTS)


def of_linen():
    from flax import linen

    net = linen.Dense(8)
    variables = net.init(jax.random.key(0), jnp.ones((1, 16)))
    return topology.from_linen(lambda net, batch: squares(net(batch["x"])), net, variables, INPUTS)


def of_equinox():
    import equinox

    net = equinox.nn.MLP(16, 2, 8, 1, key=jax.random.key(0))
    return topology.from_equinox(lambda net, batch: squares(jax.vmap(net)(batch["x"])), net, INPUTS)


def of_torch():
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    return topology.from_torch(lambda net, batch: squares(net(batch["x"])), net, INPUTS)


def equals_one_device(case, patterns):
    found = cases.trained(case, devices=MESH, shard_weights=patterns)
    assert_same_run(found, cases.trained(case))


def small(make):
    return Case(make, VECTORS[:8], 4, lambda: optax.sgd(0.01, 0.5), tested=False)


for name, arguments in {
    "a function": (small(function), {"*.up": COLUMNS, "*.down": ROWS}),
    "layers": (
        cases.CASES["batch norm, dropout and AUC"],
        {"_out.w0": ROWS, "_hidden.w0": COLUMNS, "_norm.*": P("model")},
    ),
    "tables": (cases.CASES["sequences and sparse rows"], {"table": P(("data", "model"))}),
    "sequences that divide": (
        cases.CASES["sequences and sparse rows"]._replace(samples=cases.SENTENCES[:6]),
        {"table": COLUMNS, "*.wh": COLUMNS},
    ),
    "a rule on the host": (cases.CASES["on the host"], {"*.w0": COLUMNS}),
    "NNX": (small(of_nnx), {"*.kernel": COLUMNS, "*.mean": P("model")}),
    "Linen": (small(of_linen), {"*kernel": COLUMNS}),
    "Equinox": (small(of_equinox), {"*.0.weight": ROWS, "*.1.weight": COLUMNS}),
    "PyTorch": (small(of_torch), {"0.weight": ROWS, "2.weight": COLUMNS}),
}.items():
    SCENARIOS[name] = partial(equals_one_device, *arguments)


@scenario
def the_state_and_the_averages_follow_their_parameter():
    for model, rule, name, patterns, shape in [
        (function(), optax.adam(0.1), "block.up", {"*.up": COLUMNS, "*": P()}, (16, 4)),
        (cases.dense(), optax.adam(0.1), "_hidden.wbias", {"_hidden.wb*": P("model")}, (1, 12)),
        (cases.dense(), optimizer.Adam(), "_hidden.w0", {"_hidden.w0": P(*MESH.shape)}, (8, 12)),
    ]:
        pool = parameters.create(model)
        trainer = SGDTrainer(rule, devices=MESH, shard_weights=patterns, ema=0.5, accumulate=2)
        trainer.train(VECTORS[:4], model, pool)
        assert store_of(pool).peek(name).addressable_data(0).shape == shape
        leaves = jax.tree.leaves(session_of(trainer, model, pool).get_state())
        split = [it for it in leaves if isinstance(it, jax.Array) and not it.is_fully_replicated]
        # Two moments, the average and the window's sum.
        assert [each.addressable_data(0).size for each in split] == [np.prod(shape)] * 4
    assert infer(model, pool, VECTORS[:3]).shape == (3, 2)


@scenario
def batches_are_split_along_data_or_else_along_what_no_weight_is():
    for names, patterns, rows in [
        (("data", "model"), True, 4),
        (("batch", "model"), {"w": P("model")}, 4),
        (("a", "b"), {"w": P(("a", "b"))}, 8),
        (("a", "b"), False, 2),
    ]:
        seen = []

        def loss(weights, batch, seen=seen):
            jax.debug.inspect_array_sharding(batch["x"], callback=seen.append)
            return batch["x"].sum(axis=1) * weights["w"].sum()

        model = topology.from_function(loss, {"w": np.ones(16, "f")}, INPUTS)
        mesh = jax.make_mesh((2, 2), names)
        trainer = SGDTrainer(optimizer.Momentum(0.1), devices=mesh, shard_weights=patterns)
        trainer.train(VECTORS[:8], model, parameters.create(model))
        assert seen[-1].shard_shape((8, 16)) == (rows, 16), names


@scenario
def a_slice_of_the_batch_gives_the_right_gradient_of_a_table():
    random = np.random.default_rng(0)
    table, ids = random.normal(size=(6, 4)).astype("f"), random.integers(1, 6, 8)
    rows = random.normal(size=(8, 4)).astype("f")
    wanted, inputs = (
        table.copy(),
        {"id": data_type.integer_value(6), "x": data_type.dense_vector(4)},
    )
    np.subtract.at(wanted, ids[:7], (table[ids[:7]] - rows[:7]) / 4)

    @jax.jit
    def loss(weights, batch):
        return jnp.pad(squares(weights["table"][batch["id"][:-1]] - batch["x"][:-1]), (0, 1))

    model = topology.from_function(loss, {"table": table}, inputs)
    for devices, patterns in (MESH, {"table": COLUMNS}), (MESH, {"table": ROWS}), ("all", False):
        pool = parameters.create(model)
        trainer = SGDTrainer(optax.sgd(1.0), devices=devices, shard_weights=patterns)
        trainer.train(list(zip(ids, rows, strict=True)), model, pool, batch_size=8)
        np.testing.assert_allclose(pool["table"], wanted, atol=1e-5)


@scenario
def a_dynamic_slice_past_the_end_is_clamped_as_on_one_device():
    start, x = np.arange(16, dtype="f").reshape(2, 8) / 8, np.ones((2, 16), "f")

    def loss(weights, batch, step):
        past = step.astype(int) * 0 + 9
        window = jax.lax.dynamic_slice(weights["w"], (0, past), (2, 6))
        marked = jax.lax.dynamic_update_slice(weights["w"], jnp.zeros((2, 1)), (0, past))
        total = (window * weights["scales"]).sum() + (marked * weights["w"]).sum() / 2
        return batch["x"][:, 0] * total

    scales = np.arange(12, dtype="f").reshape(2, 6)
    model = topology.from_function(loss, {"w": start, "scales": scales}, INPUTS)
    pool = parameters.create(model)
    SGDTrainer(optax.sgd(1.0), devices=MESH, shard_weights={"*": COLUMNS}).train(
        list(x), model, pool
    )
    wanted = np.where(np.arange(8) < 7, 0, start) - np.pad(scales, ((0, 0), (2, 0)))
    np.testing.assert_allclose(pool["w"], wanted, atol=1e-5)
    np.testing.assert_allclose(pool["scales"], scales - start[:, 2:], atol=1e-5)


@scenario
def the_mesh_may_also_be_the_current_one():
    case, patterns = small(function), {"*.up": COLUMNS}
    wanted = cases.trained(case)
    with jax.set_mesh(MESH):
        assert_same_run(cases.trained(case, devices=MESH, shard_weights=patterns), wanted)


@scenario
def patterns_that_cannot_work_are_refused():
    model = cases.dense(width=25)
    for patterns, complaint in [
        ({"*.up": COLUMNS}, r"pattern '\*.up', which matches no whole parameter name"),
        (
            {"*.w0": COLUMNS},
            r"'_hidden.w0' has shape \(16, 25\), whose axis 1 .* 2 parts of 'model'",
        ),
        ({"*.w0": P(None, None, "model")}, "'_hidden.w0' has shape .* too few axes"),
        (
            {"*.w0": P("tensor")},
            r"along 'tensor', but the mesh has only the axes \['data', 'model'",
        ),
        ({"*.w0": P("model", "model")}, "along 'model' twice"),
        ({"*.w0": "model"}, "dict from patterns of parameter names to PartitionSpecs"),
        (["*.w0"], "must be True or False, or a dict"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            trainer = SGDTrainer(optimizer.Adam(), devices=MESH, shard_weights=patterns)
            trainer.train(VECTORS, model, parameters.create(model))


if __name__ == "__main__":
    cases.play(SCENARIOS)
