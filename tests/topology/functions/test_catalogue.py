"""Each adapter against its library's own loop, over the library's layers and transforms.

Several blocks are the branches of one model, each with its own weights and its own term of the
cost, since compiling takes most of the time.
"""

import inspect
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from oarlock import infer, topology
from oarlock.topology import data_type
from tests.topology.functions import catalogue
from tests.topology.functions.loops import by_hand, normal, trained

X = normal(8, 4, 4)
INPUTS = {"x": data_type.array((4, 4))}
SAMPLES = [{"x": x} for x in X]
BATCHES = [{"x": X[:4]}, {"x": X[4:]}] * 2
KEY = jax.random.key(0)

pytestmark = pytest.mark.filterwarnings("ignore:SelfAttention will be deprecated")


def rule():
    return optax.chain(optax.add_decayed_weights(0.2), optax.sgd(0.05, 0.5))


def joined(outputs):
    return jnp.concatenate([y.reshape(len(y), -1) / np.sqrt(y[0].size) for y in outputs], 1)


def costs_of(y):
    return jnp.square(y - np.linspace(-0.3, 0.3, y.shape[1])).sum(1)


def on_host(tree):
    """With no weak types, for which a step would be compiled twice."""
    return jax.tree.map(np.asarray, tree)


def assert_same(ours, theirs):
    """It names the leaf that differs, and so the block."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    for (path, found), wanted in pairs:
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(found, wanted, 2e-5, 2e-6, err_msg=where, strict=False)


def groups(blocks, quick, size=9):
    rest = [name for name in blocks if name not in quick]
    slow = [rest[at : at + size] for at in range(0, len(rest), size)]
    cases = [pytest.param(each, marks=pytest.mark.slow, id=f"from {each[0]}") for each in slow]
    return pytest.mark.parametrize("names", [pytest.param(quick, id="short"), *cases])


@pytest.mark.parametrize(
    ("library", "base", "blocks", "excused"),
    [
        (nn, nn.Module, catalogue.LINEN, catalogue.LINEN_EXCUSED),
        (nnx, nnx.Module, catalogue.NNX, catalogue.NNX_EXCUSED),
        (eqx.nn, eqx.Module, catalogue.EQUINOX, catalogue.EQUINOX_EXCUSED),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_the_catalogue_has_every_public_layer(library, base, blocks, excused):
    public = {name: each for name, each in vars(library).items() if not name.startswith("_")}
    layers = {
        name for name, each in public.items() if inspect.isclass(each) and issubclass(each, base)
    }
    assert layers - blocks.keys() - excused.keys() == set()


class LinenBranch(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return catalogue.LINEN[self.name](x * self.param("w", nn.initializers.ones, (4,)), train)


class LinenBranches(nn.Module):
    names: tuple[str, ...]

    @nn.compact
    def __call__(self, x, train):
        return joined([LinenBranch(name=name)(x, train) for name in self.names])


def streams_of(key, names):
    """The first stream that is used has the step's key, and each other one a key of its own."""
    used = {"Dropout, named": ["a"], "make_rng": ["a", "b"]}
    first = next(filter(None, (used.get(name) or draws(name) for name in names)), [None])[0]
    keys = {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in ("dropout", *"ab")}
    return {name: key if name == first else each for name, each in keys.items()}


def draws(name):
    words = ("Dropout", "Attention", "Sequential", "scan", "vmap", "remat", "jit", "has_", "shared")
    return ["dropout"] if any(word in name for word in words) else []


@groups(catalogue.LINEN, ["vmap, of dropout alone", "make_rng", "has_rng", "sow", "variable"])
def test_linen(names):
    net = LinenBranches(tuple(names))
    rngs = {"params": KEY, **streams_of(KEY, names)}
    variables = on_host(jax.jit(net.init, static_argnums=2)(rngs, X, True))
    state = {name: each for name, each in variables.items() if name not in ("params", "losses")}

    def mean_loss(params, state, batch, key):
        rngs, mutable = streams_of(key, names), [*state, "losses"]
        y, state = net.apply(
            {"params": params, **state}, batch["x"], True, rngs=rngs, mutable=mutable
        )
        sown = sum(jax.tree.leaves(state.pop("losses", {})))
        return costs_of(y).mean() + sown, state

    def loss(net, batch, training):
        costs = costs_of(net(batch["x"], training))
        return costs + sum(jax.tree.leaves(net.variables.get("losses", {})))

    params, state, costs = by_hand(mean_loss, variables["params"], rule(), state, BATCHES)
    model = topology.from_linen(loss, net, variables, INPUTS, predict=lambda m, b: m(b["x"], False))
    pool, reported = trained(model, rule(), SAMPLES)
    theirs = {**variables, "params": params, **state}
    assert_same((model.trained(pool), reported), (theirs, costs))
    guesses, _ = jax.jit(lambda variables: net.apply(variables, X, False, mutable="cache"))(theirs)
    assert_same(infer(model, pool, SAMPLES), guesses)


class NnxBranches(nnx.Module):
    def __init__(self, names):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.Dict({name: catalogue.NNX[name](rngs) for name in names})
        self.scales = nnx.Dict({name: nnx.Param(jnp.ones(4)) for name in names})

    def __call__(self, x):
        return joined([self.blocks[name](x * self.scales[name]) for name in sorted(self.blocks)])


@groups(catalogue.NNX, ["WeightNorm", "SpectralNorm", "assigned"])
def test_nnx(names):
    def loss(net, batch):
        return costs_of(net(batch["x"]))

    @nnx.jit
    def step(net, optimizer, batch):
        cost, gradients = nnx.value_and_grad(lambda net: loss(net, batch).mean())(net)
        optimizer.update(net, gradients)
        return cost

    theirs = nnx.jit(lambda: NnxBranches(names))()
    nnx.update(theirs, jax.tree.map(jnp.asarray, on_host(nnx.state(theirs, nnx.Param))))
    model = topology.from_nnx(loss, theirs, INPUTS, predict=lambda net, batch: net(batch["x"]))
    optimizer = nnx.Optimizer(theirs, rule(), wrt=nnx.Param)
    costs = [step(theirs, optimizer, batch) for batch in BATCHES]
    pool, reported = trained(model, rule(), SAMPLES)
    numbers = nnx.Not(nnx.RngKey)
    ours = nnx.state(model.trained(pool), numbers)
    assert_same((ours, reported), (nnx.state(theirs, numbers), costs))
    theirs.eval()
    assert_same(infer(model, pool, SAMPLES), nnx.jit(lambda net: net(X))(theirs))


class EquinoxBranches(eqx.Module):
    blocks: dict
    scales: dict

    def __init__(self, names):
        self.blocks = {name: catalogue.EQUINOX[name][0](key=KEY) for name in names}
        self.scales = {name: jnp.ones(4) for name in names}

    def __call__(self, x, state, key):
        def one(x, state, key):
            outputs = []
            for name in sorted(self.blocks):
                layer, scaled = self.blocks[name], x * self.scales[name]
                if call := catalogue.EQUINOX[name][1]:
                    y = call(layer, scaled, key)
                else:
                    y, state = layer(scaled, state, key=key)
                outputs.append(y)
            return outputs, state

        batched = jax.vmap(one, (0, None, 0), (0, None), axis_name="batch")
        outputs, state = batched(x, state, jax.random.split(key, len(x)))
        return joined(outputs), state


@groups(catalogue.EQUINOX, ["Shared", "SpectralNorm"], size=15)
def test_equinox(names):
    net, state = eqx.filter_jit(lambda: eqx.nn.make_with_state(EquinoxBranches)(names))()
    arrays, rest = eqx.partition(net, eqx.is_inexact_array)

    def loss(net, batch, key, state):
        y, state = net(batch["x"], state, key)
        return costs_of(y), state

    def predict(net, batch, key, state):
        return net(batch["x"], state, key)[0]

    def mean_loss(arrays, state, batch, key):
        costs, state = loss(eqx.combine(arrays, rest), batch, key, state)
        return costs.mean(), state

    model = topology.from_equinox(loss, net, INPUTS, predict=predict, state=state)
    arrays, state, costs = by_hand(mean_loss, on_host(arrays), rule(), on_host(state), BATCHES)
    pool, reported = trained(model, rule(), SAMPLES)
    ours, kept = model.trained(pool)
    assert_same((eqx.filter(ours, eqx.is_inexact_array), kept, reported), (arrays, state, costs))
    theirs = eqx.nn.inference_mode(eqx.combine(arrays, rest))
    assert_same(infer(model, pool, SAMPLES), eqx.filter_jit(theirs)(X, state, KEY)[0])
