"""Layer kinds that a user registers."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oarlock import ArgumentError, ConfigError, parameters, topology
from oarlock.topology import (
    CostKind,
    LayerKind,
    Spec,
    Value,
    Weight,
    attr,
    layer,
    layer_kind,
    parse_network,
)
from oarlock.topology.kinds.base import KINDS
from tests.topology.catalogue.case import conf_of, dense

X = np.float32([[1, -2], [3, 4], [-5, 6]])


class Affine(LayerKind):
    """Has options, a named slot, state and an extra output."""

    def setup(self):
        size = self.real_input(0).size
        self.weights["gain"] = Weight((1, size), mean=self.options.get("start", 1))
        self.weights["seen"] = Weight((1,), is_state=True)
        self.extras["negated"] = Spec((size,))
        return Spec((size,))

    def forward(self, weights, inputs, run):
        run.update("seen", weights["seen"] + run.num_samples)
        y = inputs[0].rows * weights["gain"]
        return Value(y, extras={"negated": -y})


class Swap(LayerKind):
    needs_batch_first = False

    def setup(self):
        return Spec(self.inputs[0].shape, batch_axis=1 - self.inputs[0].batch_axis)

    def forward(self, weights, inputs, run):
        return inputs[0].data.T


class MeanOfPositives(CostKind):
    def setup(self):
        return Spec(self.inputs[0].shape)

    def forward(self, weights, inputs, run):
        return jax.nn.relu(inputs[0].data)

    def total(self, value, run):
        return value.data.sum(), jnp.count_nonzero(value.data)


@pytest.fixture(autouse=True)
def registered():
    with mock.patch.dict(KINDS):
        for name, kind in {"affine": Affine, "swap": Swap, "positives": MeanOfPositives}.items():
            layer_kind(name)(kind)
        yield


def affine(**options):
    return layer.of_kind("affine", dense("x", 2), name="a", **options)


def forward(config):
    return topology.compile(config).forward(parameters.create(config), {"x": X})


@pytest.mark.parametrize("suffix", ["pbtxt", "pb"])
def test_options_state_and_a_normaliser_work_from_a_saved_topology(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    topology.save(parse_network(layer.of_kind("positives", affine(start=2))), path)
    config = topology.load(path)
    model = topology.compile(config)
    step = jax.jit(lambda params: model.value_and_grad(params, {"x": X}, with_state=True))
    (cost, state), gradients = step(dict(parameters.create(config)))
    assert cost == 2 * (1 + 3 + 4 + 6) / 4
    assert_array_equal(state["_a.seen"], [3])
    assert_allclose(gradients["_a.gain"], [[4 / 4, 10 / 4]])


def test_a_named_slot_takes_attributes():
    config = parse_network(affine(param_attr={"gain": attr.Param("g", initializer=[2, 3])}))
    assert [each.name for each in config.parameters] == ["g", "_a.seen"]
    assert_array_equal(forward(config)["a"], X * [2, 3])


def test_an_input_can_read_an_extra_output():
    config = parse_network(layer.addto(affine(act="relu"), name="out"))
    conf_of(config).inputs[0].input_layer_argument = "negated"
    assert_array_equal(forward(config)["out"], -X)


def test_a_value_need_not_be_batch_first():
    swapped = layer.of_kind("swap", dense("x", 2), act="relu", name="swapped")
    found = forward(parse_network(swapped, layer.of_kind("swap", swapped, name="back")))
    assert_array_equal(found["swapped"], X.T.clip(0))
    assert_array_equal(found["back"], X.clip(0))
    with pytest.raises(ConfigError, match="first axis is the batch"):
        layer.fc(swapped, 2)
    with pytest.raises(ConfigError, match="needs a batch-first output"):
        layer.of_kind("swap", dense("x", 2), act="softmax")


BROKEN_PROMISES = {
    r"declared samples of shape \(2,\), but returned .* \(2, 3\)": lambda x, run: x.T,
    "declared the extra output 'negated', but did not return it": lambda x, run: x,
    "updates 'gain', which is not a Weight with is_state": lambda x, run: (
        run.update("gain", x) or Value(x, extras={"negated": x})
    ),
}


@pytest.mark.parametrize("message", BROKEN_PROMISES)
def test_a_kind_that_breaks_its_promises_is_named(message):
    @layer_kind("affine")
    class Replacement(Affine):
        def forward(self, weights, inputs, run):
            return BROKEN_PROMISES[message](inputs[0].data, run)

    with pytest.raises(ConfigError, match=rf"Layer 'a' \(affine\) {message}"):
        forward(parse_network(affine()))


MISUSES = {
    "'fc' is built in. Choose another": lambda: layer_kind("fc")(Affine),
    "'fc' is built in. Use its own builder": lambda: layer.of_kind("fc", dense("x", 2)),
    "takes the name of the type": lambda: layer_kind(Affine),
    "needs a subclass of LayerKind": lambda: layer_kind("thing")(dict),
    "Did you mean 'affine'": lambda: layer.of_kind("afine", dense("x", 2)),
    "must be JSON": lambda: affine(start=X),
    "must go by slot": lambda: affine(param_attr=attr.Param()),
    "has no parameter 'w0'": lambda: affine(param_attr={"w0": attr.Param()}),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused(message):
    with pytest.raises((ArgumentError, ConfigError), match=message):
        MISUSES[message]()


def test_a_topology_stores_no_code():
    config = parse_network(affine())
    del KINDS["affine"]
    with pytest.raises(ConfigError, match="'a' .* @layer_kind class to be imported first"):
        topology.compile(config)
