"""Each kind of layer and each step lowers for CUDA and TPU, with no CPU kernel and no callback."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import topology
from oarlock.backend.cpu.stages import one_kernel
from oarlock.topology.compiler.compiled import run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.metrics import metric_statistics
from oarlock.trainer.runtime.placement import Placement
from oarlock.trainer.runtime.preflight import CheckedJit
from tests.backend.accelerators import on_an_accelerator, strays_in
from tests.distributed import cases
from tests.topology.catalogue import CASES, METRIC_CASES
from tests.topology.catalogue.case import conf_of, packed
from tests.trainer import combinations, models


def first_of_each_kind():
    kinds = {}
    for case in CASES:
        conf = conf_of(case.config())
        kinds.setdefault((conf.type, *(it.proj_conf.type for it in conf.inputs[:1])), case)
    return list(kinds.values())


def four_times(field):
    return field * 4 if isinstance(field, list) else np.concatenate([field] * 4)


def test_the_check_finds_a_callback_and_a_stage_of_the_cpu():
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        strays_in(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), jnp.ones(3))
    result = jax.ShapeDtypeStruct((3,), jnp.float32)
    with pytest.raises(ValueError, match="oarlock_kernel"):
        strays_in(jax.jit(jax.ffi.ffi_call("oarlock_kernel", result)), jnp.ones(3))
    assert strays_in(jax.jit(one_kernel(jnp.sin)), jnp.ones(3)) == [
        "inlineable",
        "xla_cpu_small_call",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*first_of_each_kind(), *METRIC_CASES], ids=lambda it: it.name)
def test_a_layer_lowers_with_its_gradient(case):
    config = case.config()
    params, fields = case.draw(config)
    # Some kernels are for larger batches alone.
    batch = packed(config, {name: four_times(each) for name, each in fields.items()})
    graph = Graph(config)

    def total(params, batch, key):
        outcome = run_layers(graph, graph.vertices, params, batch, training=True, key=key)
        outputs = [
            each.data for each in outcome.values.values() if isinstance(each.data, jax.Array)
        ]
        statistics = metric_statistics(graph, graph.metrics, outcome)
        return sum((it.astype(float).sum() for it in outputs), 0.0), (statistics, outcome.state)

    with on_an_accelerator():
        function = jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True, allow_int=True))
        assert strays_in(function, params, batch, jax.random.key(0)) == []


class _Lowered(Exception):
    pass


def strays_of_programs(train, count, traced_for=on_an_accelerator):
    """Those of the first programs that a run asks for. All but the last of them are run too."""
    found, ready = {}, CheckedJit.ready

    def lowering(checked, *arguments, **options):
        # The step that ends a pass's last window has no batch.
        if (key := (checked, len(jax.tree.leaves(arguments)))) not in found:
            found[key] = strays_in(checked.jitted, *arguments)
        if len(found) == count:
            raise _Lowered
        return ready(checked, *arguments, **options)

    with traced_for(), mock.patch.object(CheckedJit, "ready", lowering), pytest.raises(_Lowered):
        train()
    return [each for strays in found.values() for each in strays]


def convolutional():
    layer, types = topology.layer, topology.data_type
    x = layer.data("x", types.dense_vector(16), 4, 4)
    x = layer.batch_norm(layer.img_conv(x, filter_size=3, num_filters=16, padding=1), act="relu")
    x = layer.layer_norm(layer.fc(layer.img_pool(x, pool_size=2, stride=2), 64))
    label = layer.data("label", types.integer_value(2))
    return topology.parse_network(layer.classification_cost(layer.fc(x, 2, act="softmax"), label))


TABLES = cases.CASES["sequences and sparse rows"]
IMAGES = cases.Case(convolutional, cases.VECTORS[:16], 16)


@pytest.mark.parametrize(
    ("case", "options", "count"),
    [
        (TABLES, {}, 1),
        (TABLES._replace(equation=lambda: optimizer.Momentum(0.1)), {}, 1),
        (IMAGES, {"precision": "bfloat16", "remat": "*"}, 1),
        pytest.param(IMAGES, {}, 2, marks=pytest.mark.slow),
        pytest.param(
            cases.CASES["optax, accumulate, ema and freeze"], {}, 4, marks=pytest.mark.slow
        ),
    ],
)
def test_the_steps_and_the_test_of_built_layers_lower(case, options, count):
    assert strays_of_programs(lambda: cases.trained(case, **options), count) == []


@pytest.mark.parametrize(
    "case",
    [
        replace(combinations.IN_TWO_PROCESSES, devices=None, half=True, ragged=True),
        combinations.Case(gradient="clipped by sample", rule="compiled", clip_norm=0.7),
    ],
)
def test_the_step_of_a_function_lowers(case):
    model = combinations.model_of(case)
    assert strays_of_programs(lambda: combinations.trained(case, model), 1) == []


def test_the_native_kernels_of_a_step_traced_on_the_cpu_stay_out():
    found = strays_of_programs(lambda: cases.trained(IMAGES), 1, nullcontext)
    assert [each for each in found if "custom_call" in each] == []


def test_a_batch_is_sent_to_an_accelerator_before_the_event_of_the_one_before():
    samples, order, send = models.regression_samples(12), [], Placement.sent
    model, pool = models.regression()
    wanted, _ = models.numpy_training(lambda v, g: v - 0.1 * g, pool, samples)

    def sent(placement, batch):
        order.append(arrays := send(placement, batch))
        return arrays

    def note(event):
        if isinstance(event, EndIteration):
            order.append(event.step)

    with on_an_accelerator(), mock.patch.object(Placement, "sent", sent):
        SGDTrainer(optimizer.Momentum(0.1)).train(samples, model, pool, 1, None, note, 4)
    assert order[1::2] == [1, 2] and order[4:] == [3]
    assert all(isinstance(each, jax.Array) for each in order[0] + order[2])
    models.assert_close(pool, wanted)
