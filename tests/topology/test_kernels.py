"""The CPU's image kernels, against the float64 references and against the plain kernels."""

import os
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import parameters, topology
from oarlock.backend.cpu import convolution, stages
from oarlock.topology import data_type, layer, parse_network
from oarlock.topology.compiler.compiled import run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.values import Value
from tests.topology.catalogue import CASES
from tests.topology.catalogue.case import image
from tests.topology.catalogue.checks import check_case
from tests.topology.catalogue.convolution import Conv

SAMPLES = stages.FEWEST_SAMPLES
CHOSEN = {
    "conv-rectangular",
    "conv-depthwise-cudnn",
    "conv-caffe-mode-false",
    "conv-two-inputs",
    "convt-groups-dilated-cudnn",
    "convt-padding-beyond-the-filter",
    "max-pool-ceil",
    "max-pool-first-tie",
    "max-pool-paddle-every-tie",
    "avg-pool-no-mode-cudnn",
    "addto-with-bias",
    "addto-vector-and-image",
    "batch-norm-image",
    "batch-norm-frozen",
    "batch-norm-flat-image-no-bias",
    "response-norm-even",
}


def plain():
    return mock.patch.object(jax, "default_backend", return_value="gpu")


@pytest.fixture
def always_samples_last(monkeypatch):
    """As if each image came out of a tuned convolution, however few the samples."""
    computed = Value.samples_last.fget

    def samples_last(value):
        return jnp.moveaxis(value.data, 0, -1) if computed(value) is None else computed(value)

    monkeypatch.setattr(stages, "FEWEST_SAMPLES", 1)
    monkeypatch.setattr(Value, "samples_last", property(samples_last))


@pytest.mark.usefixtures("always_samples_last")
@pytest.mark.parametrize("name", sorted(CHOSEN))
def test_kernels_match_the_references(name):
    (case,) = (each for each in CASES if each.name == name)
    check_case(case)


@pytest.mark.parametrize("transposed", [False, True])
def test_groups_in_one_call_as_on_an_accelerator_match_the_reference(transposed):
    with plain():
        check_case(Conv((4, 3, 2), 6, (2, 2), groups=2, transposed=transposed).case("groups"))


@pytest.mark.parametrize("seed", range(4))
def test_both_ways_to_lay_out_a_random_convolution_match_the_reference(seed, monkeypatch):
    draw, split = random.Random(seed), seed % 4 < 2
    while True:
        groups = draw.randint(1, 2)
        height, width, *pairs = (draw.randint(1, 3) for _ in range(6))
        conv = Conv(
            shape=(groups * draw.randint(1, 2), height + 1, width),
            filters=groups * draw.randint(1, 2),
            window=(draw.randint(2, 3), pairs[0]),
            stride=(1 if split else pairs[1], pairs[2]),
            padding=(draw.randint(0, 2), pairs[3] - 1),
            dilation=(draw.randint(1, 2), draw.randint(1, 2)),
            groups=groups,
            transposed=seed % 2 == 1,
        )
        if min(conv.extent()) >= 1:
            break
    monkeypatch.setattr(stages, "FEWEST_SAMPLES", 1)
    monkeypatch.setattr(convolution.Plan, "cost", property(lambda p: p.target.backwards != split))
    monkeypatch.setattr(convolution, "_needs_spare_pixel", lambda *_: seed % 3 > 0)
    monkeypatch.setattr(convolution.Plan, "is_direct", False)
    monkeypatch.setattr(stages.Room, "take", lambda *_: seed in (0, 3))
    check_case(conv.case(repr(conv)))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_of_few_terms_matches_the_reference_with_no_product(groups, monkeypatch):
    conv = Conv((4, 5, 4), 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=groups)
    monkeypatch.setattr(stages, "FEWEST_SAMPLES", 1)
    monkeypatch.setattr(convolution, "_directly", spy := mock.Mock(wraps=convolution._directly))
    check_case(conv.case(repr(conv)))
    assert spy.called


def test_a_pass_keeps_copies_only_while_it_has_room():
    room = stages.Room()
    assert [room.take(count << 19) for count in (3, 2, 1, 1)] == [True, False, True, False]


def network():
    """Each kind that keeps the samples last, and one that does not in the middle."""
    x = layer.img_conv(image("x", 2, 6, 6), 3, 4, "first", padding=1, act="relu")
    x = layer.img_pool(x, 3, 2, name="pool")
    branch = layer.batch_norm(layer.img_conv(x, 1, 4, bias_attr=False), "tanh", "norm")
    x = layer.addto([x, layer.dropout(branch, 0.25)], "relu", "sum")
    x = layer.img_cmrnorm(layer.concat([x, branch], name="both"), 3, 1.0, name="response")
    output = layer.fc(layer.img_pool(x, 3, pool_type="avg", name="mean"), 3, "softmax", "out")
    return parse_network(
        layer.classification_cost(output, layer.data("label", data_type.integer_value(3)))
    )


CONFIG = network()
NAMES = ["first", "pool", "norm", "sum", "both", "response", "mean", "out"]


def inputs(seed=0):
    draw = np.random.default_rng(seed)
    x = draw.standard_normal((SAMPLES, 2, 6, 6), np.float32)
    # A flat background makes ties.
    x[:, :, :4] = 1
    batch = {"x": x.reshape(SAMPLES, -1), "label": draw.integers(3, size=SAMPLES, dtype=np.int32)}
    return dict(parameters.create(CONFIG, seed=0)), batch


def everything(params, batch):
    model, key = topology.compile(CONFIG), jax.random.key(0)
    return (
        model.value_and_grad(params, batch, key, with_state=True),
        model.forward(params, batch, outputs=NAMES),
    )


def assert_close(found, wanted, tolerance=2e-5):
    close = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance, strict=True)
    jax.tree.map(close, found, wanted)


@pytest.mark.optimized
def test_a_network_equals_the_plain_one_also_under_vmap_and_with_a_nan():
    params, batch = inputs()
    spoiled = inputs(1)[1]
    spoiled["x"][2, 0] = np.nan
    with plain():
        reference = jax.jit(lambda *given: everything(*given))
        wanted = [reference(params, each) for each in (batch, spoiled)]
    stack = partial(jax.tree.map, lambda *each: np.stack(each))
    found = jax.jit(jax.vmap(everything, (None, 0)))(params, stack(batch, spoiled))
    assert_close(found, stack(*wanted))
    outputs = found[1]["out"]
    assert np.argwhere(np.isnan(outputs).any(axis=2)).tolist() == [[1, 2]]


def compare_on_two_devices():
    jax.config.update("jax_disable_most_optimizations", True)
    params, batch = inputs()
    wanted = jax.jit(everything)(params, batch)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("samples",))
    split = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("samples")))
    compiled = jax.jit(everything).lower(params, split).compile()
    assert_close(compiled(params, split), wanted)
    assert "convolution(" not in compiled.as_text()
    collectives = re.findall(r" (all-[a-z-]+|collective-permute)\(", compiled.as_text())
    assert set(collectives) == {"all-reduce"}

    config = small_network()
    model, params = topology.compile(config), dict(parameters.create(config, seed=0))
    slope = jax.grad(lambda p, x: model.forward(p, {"x": x}, training=True)["out"].sum())
    by_hand = jax.shard_map(
        slope, mesh=mesh, in_specs=(jax.P(), jax.P("samples")), out_specs=jax.P()
    )
    x = np.vstack([batch["x"], inputs(1)[1]["x"]])
    assert_close(jax.jit(by_hand)(params, x), jax.jit(slope)(params, x))


@pytest.mark.slow
def test_a_batch_that_is_split_over_devices_stays_split():
    code = "from tests.topology.test_kernels import *; compare_on_two_devices()"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True
    )


def test_a_window_with_a_nan_or_nothing_finite_has_the_plain_gradient(always_samples_last):
    model = topology.compile(parse_network(layer.img_pool(image("x", 1, 3, 3), 2, 1, padding=1)))
    x = np.float32([[1, np.nan, 1, 0, 2, 2, -np.inf, 0, np.inf], [-np.inf] * 9])

    def pooled(x):
        run = lambda x: model.forward({}, {"x": x}, training=True)  # noqa: E731
        y, pull_back = jax.vjp(run, x)
        return y, pull_back(jax.tree.map(jnp.ones_like, y))

    found = jax.jit(pooled)(x)
    with mock.patch.object(Value, "samples_last", None):
        assert_close(found, jax.jit(lambda x: pooled(x))(x), 0)


def small_network():
    x = layer.img_conv(image("x", 2, 6, 6), 3, 2, "conv")
    return parse_network(layer.img_pool(x, 2, name="out"))


def test_bfloat16_sums_in_float32_and_keeps_the_samples_last():
    graph, x = Graph(small_network()), inputs()[1]["x"]
    params = dict(parameters.create(graph.config, seed=0))

    def output(dtype):
        def run(params):
            options = {"training": True, "key": None, "dtype": dtype}
            value = run_layers(graph, graph.vertices, params, {"x": x}, **options).values["out"]
            assert value.samples_last is not None
            return value.data.sum(), value.data

        return jax.jit(jax.grad(run, has_aux=True))(params)

    (gradients, y), exact = output(jnp.bfloat16), output(jnp.float32)[1]
    assert 0 < np.abs(y - exact).max() < np.abs(exact).max() / 64
    np.testing.assert_array_equal(gradients["_conv.wbias"], np.full((1, 2), 4.0 * SAMPLES, "f"))


def test_test_mode_runs_without_jit_and_in_forward_mode():
    config, x = small_network(), inputs()[1]["x"]
    model, params = topology.compile(config), dict(parameters.create(config, seed=0))

    def slope(x):
        return jax.jvp(lambda x: model.forward(params, {"x": x})["out"], (x,), (x * x,))

    with plain():
        wanted = jax.jit(slope)(x)
    assert_close(slope(x), wanted)


def uses_xla_convolution(samples, side, window=3):
    config = parse_network(layer.img_conv(image("x", 3, side, side), window, 16))
    params = {each.name: jax.ShapeDtypeStruct(tuple(each.dims), "f") for each in config.parameters}
    batch = {"x": jax.ShapeDtypeStruct((samples, 3 * side * side), "f")}
    return "conv_general" in str(jax.make_jaxpr(topology.compile(config).forward)(params, batch))


def test_xla_keeps_few_samples_large_images_large_windows_and_accelerators():
    assert not uses_xla_convolution(SAMPLES, 32)
    assert uses_xla_convolution(SAMPLES - 1, 32)
    assert uses_xla_convolution(SAMPLES, 448)
    assert uses_xla_convolution(4096, 32)
    assert uses_xla_convolution(SAMPLES, 32, window=9)
    with plain():
        assert uses_xla_convolution(SAMPLES, 32)


def test_a_value_with_other_data_forgets_its_twin():
    value = Value.from_samples_last(jnp.arange(6.0).reshape(3, 2))
    assert value.map_elements(jnp.negative).samples_last.tolist() == [[0, -1], [-2, -3], [-4, -5]]
    assert value.map_rows(jnp.negative).samples_last is None
