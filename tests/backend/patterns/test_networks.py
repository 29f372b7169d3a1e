"""A built network of each kind of image layer, with the kernels and without."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from oarlock import parameters, topology
from oarlock.backend.native import library
from oarlock.topology import data_type, layer, parse_network
from tests.backend.native.references import assert_close
from tests.backend.patterns.comparing import needs_kernels
from tests.topology.catalogue.case import image

pytestmark = needs_kernels

SAMPLES = 8
NAMES = ["first", "pool", "norm", "sum", "both", "response", "up", "mean", "out"]


def network():
    x = layer.img_conv(image("x", 2, 18, 18), 3, 8, "first", padding=1, act="relu")
    x = layer.img_pool(x, 3, 2, name="pool")
    branch = layer.batch_norm(layer.img_conv(x, 1, 8, bias_attr=False), "tanh", "norm")
    x = layer.addto([x, layer.dropout(branch, 0.25)], "relu", "sum")
    x = layer.img_cmrnorm(layer.concat([x, branch], name="both"), 3, 1.0, name="response")
    x = layer.img_conv(x, 2, 4, "up", stride=2, trans=True)
    output = layer.fc(layer.img_pool(x, 3, pool_type="avg", name="mean"), 3, "softmax", "out")
    label = layer.data("label", data_type.integer_value(3))
    return parse_network(layer.classification_cost(output, label))


CONFIG = network()


def inputs():
    draw = np.random.default_rng(0)
    x = draw.standard_normal((SAMPLES, 2, 18, 18), np.float32)
    # A flat background makes ties.
    x[:, :, :6] = 1
    batch = {"x": x.reshape(SAMPLES, -1), "label": draw.integers(3, size=SAMPLES, dtype=np.int32)}
    return dict(parameters.create(CONFIG, seed=0)), batch


def everything(params, batch):
    model, key = topology.compile(CONFIG), jax.random.key(0)
    trained = model.value_and_grad(params, batch, key, with_state=True)
    return jax.tree.leaves([trained, model.forward(params, batch, outputs=NAMES)])


def plainly(*given):
    with library.using(library.PLAIN):
        return jax.jit(lambda *given: everything(*given))(*given)


@pytest.mark.optimized
def test_a_network_equals_the_plain_one_and_a_nan_stays_in_its_sample():
    params, batch = inputs()
    compiled = jax.jit(everything).lower(params, batch).compile()
    assert "convolution(" not in compiled.as_text()
    assert_close(compiled(params, batch), plainly(params, batch), 2e-5)
    batch["x"][2, 0] = np.nan
    (outputs,) = (each for each in compiled(params, batch) if each.shape == (SAMPLES, 3))
    assert np.argwhere(np.isnan(outputs).any(axis=1)).tolist() == [[2]]


def compare_on_two_devices():
    jax.config.update("jax_disable_most_optimizations", True)
    params, batch = inputs()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("samples",))
    split = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("samples")))
    compiled = jax.jit(everything).lower(params, split).compile()
    assert_close(compiled(params, split), plainly(params, batch), 2e-5)
    assert "convolution(" not in compiled.as_text()
    collectives = re.findall(r" (all-[a-z-]+|collective-permute)\(", compiled.as_text())
    assert set(collectives) == {"all-reduce"}

    model = topology.compile(CONFIG)
    slope = jax.grad(lambda p, x: model.forward(p, {"x": x}, outputs="mean")["mean"].sum())
    specs = {"in_specs": (jax.P(), jax.P("samples")), "out_specs": jax.P()}
    by_hand = jax.shard_map(slope, mesh=mesh, **specs)
    found, expected = (jax.jit(each)(params, batch["x"]) for each in (by_hand, slope))
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected), 2e-5)


@pytest.mark.slow
def test_a_batch_that_is_split_over_devices_stays_split_and_gets_kernels():
    code = "from tests.backend.patterns.test_networks import *; compare_on_two_devices()"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[3], check=True
    )
