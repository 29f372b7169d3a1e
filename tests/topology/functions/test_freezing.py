"""What `freeze=` names is unchanged, and the same in training as in tests."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from oarlock import OarlockError, parameters, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.topology.compiler.freezing import with_frozen
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import SGDTrainer
from tests.topology.functions.loops import INPUTS, X, Y, normal, trained

KEY = jax.random.key(0)
BATCH = {"x": X[:4] + 3, "y": Y[:4]}
SAMPLES = [{"x": x, "y": y} for x, y in zip(*BATCH.values(), strict=True)]
W = normal(3)
slow = pytest.mark.slow


def frozen(model, freeze=(), only=None):
    return with_frozen(Graph(model), freeze, only).frozen


def one_step(model, freeze):
    """The names that a step changes, and its cost."""
    before = parameters.create(model)
    pool, [cost] = trained(model, optax.sgd(0.01), SAMPLES, 1, freeze=freeze)
    return {name for name in pool if not np.array_equal(before[name], pool[name])}, cost


def cost_of(x):
    return pytest.approx(np.mean((x @ W - BATCH["y"]) ** 2), rel=1e-4)


def standardized(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def squared(guess, batch):
    return (guess - batch["y"]) ** 2


# Each model is a frozen norm whose statistics are 0 and 1, then a live norm of the squares.
EXPECTED = standardized(BATCH["x"] ** 2)


class LinenNorm(nn.Module):
    by_argument: bool = False

    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm()(x, not train) if self.by_argument else nn.BatchNorm(not train)(x)


class LinenNet(nn.Module):
    norm: object

    @nn.compact
    def __call__(self, x, train):
        x = self.norm(name="neck")(self.norm(name="body")(x, train) ** 2, train)
        return x @ self.param("w", lambda key: W)


def linen_model(net):
    variables = jax.jit(net.init, static_argnums=2)(KEY, X, False)
    return topology.from_linen(
        lambda net, batch, training: squared(net(batch["x"], training), batch),
        net,
        variables,
        INPUTS,
    )


@pytest.mark.parametrize(
    "norm",
    [
        pytest.param(nn.jit(LinenNorm, static_argnums=2), id="jit"),
        pytest.param(lambda name: LinenNorm(True, name=name), id="argument", marks=slow),
        pytest.param(nn.remat(LinenNorm, static_argnums=2), id="remat", marks=slow),
    ],
)
def test_a_frozen_linen_norm_uses_its_statistics(norm):
    model = linen_model(LinenNet(norm))
    moved, cost = one_step(model, "body.*")
    assert moved == {name for name in parameters.create(model) if "body" not in name}
    assert cost == cost_of(EXPECTED)
    assert frozen(model, only=["neck.*.scale", "w"]) == frozen(model, ["body.*", "neck.*.bias"])


@slow
@pytest.mark.parametrize("always", [False, True])
def test_a_frozen_norm_trains_as_it_predicts_when_the_loss_ignores_the_mode(always):
    net = LinenNet(LinenNorm)
    model = topology.from_linen(
        lambda net, batch: squared(net(batch["x"], True), batch),
        net,
        jax.jit(net.init, static_argnums=2)(KEY, X, False),
        INPUTS,
        predict=lambda net, batch: net(batch["x"], always),
    )
    moved, cost = one_step(model, "body.*")
    assert not any("body" in name for name in moved)
    assert cost == cost_of(standardized(standardized(BATCH["x"]) ** 2) if always else EXPECTED)


@slow
def test_another_module_that_the_loss_applies_is_not_frozen():
    net = LinenNet(LinenNorm)
    variables = jax.jit(net.init, static_argnums=2)(KEY, X, False)

    def loss(bound, batch):
        teacher, _ = net.apply(variables, batch["x"], True, mutable="batch_stats")
        return squared(teacher, batch) + 0 * bound(batch["x"], True)

    _, cost = one_step(topology.from_linen(loss, net, variables, INPUTS), "body.*")
    assert cost == cost_of(standardized(standardized(BATCH["x"]) ** 2))


class OwnNorm(nn.Module):
    """Its switch has a name of its own, and it has dropout if it has a rate."""

    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        stats = self.variable("batch_stats", "both", lambda: jax.tree.map(jnp.asarray, STATS))
        x, later = normalized(x, stats.value, train)
        if train:
            stats.value = later
        return nn.Dropout(self.rate, deterministic=not train)(x)


@slow
def test_a_linen_norm_of_ones_own_is_held_or_refused():
    freeze = ["body.*", "neck.*"]
    assert one_step(linen_model(LinenNet(OwnNorm)), freeze) == ({"w"}, cost_of(BATCH["x"] ** 2))
    with pytest.raises(OarlockError, match="name the switch use_running_average"):
        one_step(linen_model(LinenNet(lambda name: OwnNorm(0.5, name=name))), freeze)


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs))
        self.neck, self.w = nnx.BatchNorm(3, rngs=rngs), nnx.Param(jnp.array(W))
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, call):
        self.calls[...] += 1
        return self.neck(call(self.body, x) ** 2) @ self.w


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda body, x: body.layers[0](x, use_running_average=False), id="argument"),
        pytest.param(nnx.remat(lambda body, x: body(x)), id="remat", marks=slow),
    ],
)
def test_a_frozen_nnx_norm_uses_its_statistics(call):
    model = topology.from_nnx(lambda net, b: squared(net(b["x"], call), b), NnxNet(), INPUTS)
    moved, cost = one_step(model, "body.*")
    assert moved == {name for name in parameters.create(model) if "body" not in name}
    assert cost == cost_of(EXPECTED)
    assert frozen(model, only=["neck.scale", "w"]) == frozen(model, ["body.*", "neck.bias"])
    assert type(model.trained(parameters.create(model)).body.layers[0]) is nnx.BatchNorm


class EquinoxNet(eqx.Module):
    body: list
    neck: eqx.nn.BatchNorm
    w: jax.Array

    def __init__(self):
        self.body = [eqx.nn.BatchNorm(3, "batch", mode="batch")]
        self.neck, self.w = eqx.nn.BatchNorm(3, "batch", mode="batch"), jnp.array(W)

    def __call__(self, x, state):
        x, state = self.body[0](x, state, inference=False)
        x, state = self.neck(x**2, state)
        return x @ self.w, state


def test_a_frozen_equinox_norm_uses_its_statistics():
    def loss(net, batch, state):
        guess, state = jax.vmap(net, (0, None), (0, None), axis_name="batch")(batch["x"], state)
        return squared(guess, batch), state

    net, state = eqx.nn.make_with_state(EquinoxNet)()
    model = topology.from_equinox(loss, net, INPUTS, state=state)
    moved, cost = one_step(model, "body.*")
    assert moved == {"neck.weight", "neck.bias", "w", "state.2", "state.3.0", "state.3.1"}
    assert cost == cost_of(EXPECTED)
    assert frozen(model, only=["neck.weight", "w"]) == frozen(model, ["body.*", "neck.bias"])


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(x))


@slow
def test_dropout_goes_on_in_a_frozen_linen_module():
    model = linen_model(LinenNet(Dropping))
    _, costs = trained(model, optax.sgd(0), SAMPLES, 4, freeze=["body.*", "neck.*"])
    assert len(set(costs)) == 4


def test_random_streams_are_frozen_only_on_purpose():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.PReLU())
    model = topology.from_nnx(lambda net, batch: net(batch["x"]).sum(1), net, INPUTS)
    first = {"layers.0.kernel", "layers.0.bias"}
    assert frozen(model, ["*.0*"]) == frozen(model, only=["layers.2.*"]) == first
    assert frozen(model, ["random.*"]) == {"random.0", "random.1"}


def normalized(x, stats, from_batch):
    mean, var = (x.mean(0), x.var(0)) if from_batch else (stats["mean"], stats["var"])
    later = {"mean": (stats["mean"] + mean) / 2, "var": (stats["var"] + var) / 2}
    return (x - mean) * jax.lax.rsqrt(var + 1e-5), later


STATS = {"mean": np.zeros(3), "var": np.ones(3)}
PARAMS = {"body": {"scale": np.ones(3)}, "w": W}


def function_model(penalty=0.0):
    def loss(params, batch, state, training):
        x, stats = normalized(batch["x"], state["body"], training)
        costs = squared(jax.nn.relu(x * params["body"]["scale"]) @ params["w"], batch)
        if penalty and training:
            costs += penalty * jnp.square(params["w"]).sum()
        return costs, {"body": stats, "calls": state["calls"] + 1}

    return topology.from_function(loss, PARAMS, INPUTS, state={"body": STATS, "calls": 0})


def test_a_function_whose_modes_differ_by_frozen_statistics_alone_uses_them():
    model = function_model()
    assert one_step(model, "body.*") == ({"w", "state.calls"}, cost_of(BATCH["x"]))
    assert frozen(model, only=["w"]) == {"body.scale", "state.body.mean", "state.body.var"}


def test_a_function_whose_modes_differ_in_more_is_refused():
    with pytest.raises(OarlockError, match="reads the frozen 'state.body.mean'.*named frozen"):
        one_step(function_model(penalty=0.1), "body.*")


@slow
def test_a_function_may_ask_what_is_frozen():
    def loss(params, batch, state, training, frozen):
        from_batch = training and "state.body.mean" not in frozen
        x, stats = normalized(batch["x"], state["body"], from_batch)
        return squared(x @ params["w"], batch) + training, {"body": stats}

    model = topology.from_function(loss, PARAMS, INPUTS, state={"body": STATS})
    moved, cost = one_step(model, "body.*")
    assert (moved, cost - 1) == ({"w"}, cost_of(BATCH["x"]))


def test_a_copy_of_the_parameters_is_no_statistic():
    def loss(params, batch, state):
        return squared(batch["x"] @ params["w"], batch), {"teacher": params}

    model = topology.from_function(loss, PARAMS, INPUTS, state={"teacher": PARAMS})
    assert frozen(model, ["body.*"]) == frozen(model, only=["w"]) == {"body.scale"}


def built_around(hidden):
    head = layer.fc(hidden, 1, name="head", param_attr=attr.Param(initializer=W[:, None]))
    return parse_network(layer.square_error_cost(head, layer.data("y", data_type.array(1))))


@slow
def test_a_frozen_custom_layer_uses_its_statistics():
    def norm(x, state, training):
        return normalized(x, state, training)

    x = layer.data("x", data_type.dense_vector(3))
    model = built_around(layer.custom(norm, x, state=STATS, name="norm"))
    assert one_step(model, "_norm.*") == ({"_head.w0", "_head.wbias"}, cost_of(BATCH["x"]))


def test_only_freezes_the_statistics_of_built_layers_that_do_not_train():
    def jitter(x, state):
        key, later = jax.random.split(state["key"])
        return x + jax.random.normal(key, x.shape) - state["mean"], {"key": later, "mean": x.mean()}

    x = layer.data("x", data_type.dense_vector(3))
    x = layer.custom(jitter, x, state={"key": KEY, "mean": 0.0}, name="jitter")
    model = built_around(layer.batch_norm(layer.batch_norm(x, name="a"), name="b"))
    found = frozen(model, only=["_head.*", "_b.wbias"])
    assert found == {"_jitter.state.mean", "_a.w0", "_a.w1", "_a.w2", "_a.wbias", "_b.w0"}
    assert "_a.w1" not in frozen(model, only=["_head.*", "_a.w1"])


@slow
def test_a_norm_with_no_weights_goes_with_the_part_around_it():
    def part():
        norm = nnx.BatchNorm(3, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))
        return nnx.Sequential(nnx.PReLU(), norm)

    net = nnx.Sequential(part(), part())
    model = topology.from_nnx(lambda net, batch: net(batch["x"]).sum(1), net, INPUTS)
    assert frozen(model, only=["layers.1.*.negative_slope"]) == frozen(model, ["layers.0.*"])


def test_a_shared_param_goes_by_each_layers_name():
    def step(word):
        return layer.fc(word, 3, name="inner", param_attr=attr.Param("tied"), bias_attr=False)

    x = layer.data("x", data_type.dense_vector_sequence(3))
    x = layer.fc(x, 3, name="outer", param_attr=attr.Param("tied"))
    model = built_around(layer.last_seq(layer.recurrent_group(step, x, name="g")))
    assert frozen(model, ["_outer.w0"]) == frozen(model, ["_inner@g.*"]) == {"tied"}
    assert frozen(model, only=["_outer.*"]) == {"_head.w0", "_head.wbias"}


def test_tied_nnx_weights_go_by_all_their_names():
    net, rngs = nnx.Module(), nnx.Rngs(0)
    net.a = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    net.b, net.c = net.a, nnx.Linear(3, 3, rngs=rngs)
    net.c.kernel = net.a.layers[0].kernel
    net.c.root = nnx.data(net)
    model = topology.from_nnx(lambda net, batch: net.c(net.b(batch["x"])).sum(1), net, INPUTS)
    names = set(parameters.create(model))
    assert frozen(model, ["b.*"]) == names - {"c.bias"}
    assert frozen(model, ["c.kernel"]) == {"a.layers.0.kernel"}
    assert frozen(model, only=["b.layers.1.scale"]) == {
        n for n in names if n.endswith(("bias", "kernel"))
    }


class Decoder(nn.Module):
    table: nn.Module

    def __call__(self, x, train):
        return self.table(x, train)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        table = LinenNorm(name="table")
        x = Decoder(table, name="decoder")(table(x, train), train)
        return nn.SpectralNorm(nn.Dense(1, name="head"))(x, update_stats=train)[:, 0]


@slow
def test_tied_linen_weights_go_by_all_their_names():
    model = linen_model(Tied())
    names = set(parameters.create(model))
    assert frozen(model, ["decoder.*"]) == {name for name in names if "table" in name}
    assert frozen(model, ["head.*"]) == {name for name in names if "head" in name}
    assert frozen(model, only=["head.kernel"]) == frozen(model, ["table.*", "head.bias"])


@slow
def test_tied_equinox_weights_go_by_all_their_names():
    pair = eqx.nn.Linear(3, 2, key=KEY), eqx.nn.Linear(2, 3, key=KEY)
    net = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight.T)
    model = topology.from_equinox(lambda net, b: jax.vmap(net()[0])(b["x"]).sum(1), net, INPUTS)
    assert frozen(model, ["pytree.1.*"]) == {"pytree.0.weight", "pytree.1.bias"}


@slow
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_frozen_spectral_norm_tests_as_it_trains(library):
    if library == "linen":
        model, freeze = linen_model(Tied()), ["head.*", "batch_stats.*"]
    elif library == "nnx":
        rngs = nnx.Rngs(0)
        net = nnx.Sequential(nnx.SpectralNorm(nnx.Linear(3, 3, rngs=rngs), rngs=rngs), nnx.PReLU())
        model = topology.from_nnx(lambda net, b: squared(net(b["x"]).sum(1), b), net, INPUTS)
        freeze = "layers.0.*"
    else:

        def loss(net, batch, state):
            guess, state = jax.vmap(net, (0, None), (0, None))(batch["x"], state)
            return squared(guess.sum(1), batch), state

        norm = eqx.nn.SpectralNorm(eqx.nn.Linear(3, 3, key=KEY), "weight", key=KEY)
        norm = eqx.tree_at(lambda norm: norm.layer.weight, norm, jnp.array(normal(3, 3)))
        net = eqx.nn.Sequential([norm, eqx.nn.Linear(3, 2, key=KEY)])
        model = topology.from_equinox(loss, net, INPUTS, state=eqx.nn.State(net))
        freeze = "layers.0.*"
    moved, cost = one_step(model, freeze)
    tested = SGDTrainer(optax.sgd(0)).test(SAMPLES, model, parameters.create(model)).cost
    assert cost == pytest.approx(tested, rel=1e-5)
    assert moved and all(name.startswith(("table.", "layers.1.")) for name in moved)


@slow
def test_a_plain_function_of_equinox_modules_freezes_their_statistics():
    def loss(params, batch, state, training):
        norm = eqx.nn.inference_mode(params["backbone"], not training)
        x, state = jax.vmap(norm, (0, None), (0, None), axis_name="b")(batch["x"], state)
        return (x @ params["head"] - batch["y"]) ** 2, state

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, axis_name="b", mode="batch")
    model = topology.from_function(
        loss, {"backbone": norm, "head": np.ones(3)}, INPUTS, state=state
    )
    pool = parameters.create(model)
    SGDTrainer(optax.sgd(0.01)).train(SAMPLES, model, pool)
    before, events = dict(pool), []
    trainer = SGDTrainer(optax.sgd(0.01), freeze="backbone.*")
    tested = trainer.test(SAMPLES, model, pool).cost
    trainer.train(SAMPLES, model, pool, event_handler=events.append)
    assert [name for name in pool if (pool[name] != before[name]).any()] == ["head"]
    assert events[-2].cost == pytest.approx(tested, 1e-5)
