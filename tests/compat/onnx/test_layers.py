"""Exported layers in ONNX Runtime, against the float64 references of the layers' catalogue."""

import math
import zlib
from dataclasses import replace

import jax
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from oarlock import ConfigError, parameters
from oarlock.compat.onnx import export
from oarlock.parameters import ParameterPool
from oarlock.topology import layer, parse_network
from oarlock.topology.compiler.graph import Graph
from tests.compat.onnx.runtime import run_file, session_of
from tests.topology.catalogue import CASES
from tests.topology.catalogue.case import Case, by_key, conf_of, dense, image
from tests.topology.catalogue.checks import RELATIVE, widened
from tests.topology.catalogue.convolution import Conv
from tests.topology.catalogue.pooling import Pool

# ONNX Runtime's sigmoid is 0 below about 1e-8, so these run in ONNX's reference implementation.
TINY_SIGMOIDS = {"sigmoid-unclipped", "paddle-sigmoid"}


def layer_norm(v):
    centred = v["x"] - v["x"].mean(axis=1, keepdims=True)
    y = centred / np.sqrt(v["x"].var(axis=1, keepdims=True) + 0.01) * v["w0"] + v["wbias"]
    return y.reshape(-1, 2, 2, 3)


# The catalogue has these on sequences alone.
ON_SAMPLES = [
    Case(
        "norm", lambda: layer.layer_norm(image("x", 2, 2, 3), name="out", epsilon=0.01), layer_norm
    ),
    Case(
        "scaling",
        lambda: layer.scaling(image("x", 2, 2, 3), dense("w", 1), "out"),
        lambda v: (v["x"] * v["w"]).reshape(-1, 2, 2, 3),
    ),
]


REFUSED = {
    "group that generates": r"layer 'g\+group' \(recurrent_layer_group\), which is a beam search",
    "conv projection and operator": r"filters whose shape depends on the batch in layer 'out'",
    "convt projection and operator": r"filters whose shape depends on the batch in layer 'out'",
}
OF_THE_BATCH = {
    "stream_lstm",
    "accuracy",
    "softmax_cost",
    "batch_sum_cost",
    "batch-norm-never-global",
}
QUICK = {"bidirectional_lstm", "crf_decoding", "group with attention"}


def assert_close(found, wanted, case):
    for own, each in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert own.shape == np.shape(each), case.name
        np.testing.assert_allclose(own, each, RELATIVE, case.absolute, False, case.name)


def check(case, path, **options):
    """The whole batch with spare padding, and then each sample alone with none."""
    config = case.config()
    params, fields = case.draw(config)
    export(config, ParameterPool(params), path, "out", **{"check": False, **options})
    wanted = case.reference(widened(by_key(params, fields)))
    if case.name in TINY_SIGMOIDS:
        assert_close(ReferenceEvaluator(str(path)).run(None, fields), wanted, case)
        return
    session = session_of(path)
    assert_close(run_file(session, fields, spare=2)["out"], wanted, case)
    if (
        not (case.mixes_samples or case.name in OF_THE_BATCH)
        and session.get_outputs()[0].shape[0] == "batch"
    ):
        for at in range(len(wanted)):
            alone = {name: each[at : at + 1] for name, each in fields.items()}
            assert_close(run_file(session, alone)["out"], wanted[at : at + 1], case)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name in QUICK else pytest.mark.slow)
        for case in [*CASES, *ON_SAMPLES]
        if not case.name.startswith("data-")
    ],
)
def test_each_case_matches_its_reference_or_is_refused_by_name(case, tmp_path):
    graph = Graph(case.config())
    sparse = [name for name in graph.needed_for(["out"]) if graph.vertices[name].kind.output.sparse]
    if sparse or case.name in REFUSED:
        words = REFUSED.get(case.name) or rf"layer '{sparse[0]}' \(data\), which is sparse"
        with pytest.raises(ConfigError, match=words):
            check(case, tmp_path / "model.onnx")
    else:
        # The export's own check compiles twice, which is too slow for every case.
        own_check = case.name not in QUICK and zlib.crc32(case.name.encode()) % 8 == 0
        check(case, tmp_path / "model.onnx", check=own_check)


@pytest.mark.parametrize(
    ("norm", "wanted"),
    [(layer.row_l2_norm, [0.6, 0.8]), (layer.sum_to_one_norm, [3 / 7, 4 / 7])],
)
def test_a_zero_row_stays_zero_and_a_nan_shows(norm, wanted, tmp_path):
    path, x = tmp_path / "norm.onnx", np.float32([[0, 0], [3, 4], [0, np.nan]])
    export(parse_network(norm(dense("x", 2), "out")), ParameterPool({}), path, check=False)
    found = run_file(path, {"x": x})["out"]
    np.testing.assert_allclose(found, [[0, 0], wanted, [np.nan] * 2], 1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_batch_norm_that_tests_on_the_batch_gives_a_single_row_its_averages(rows, tmp_path):
    path, x = tmp_path / "norm.onnx", np.float32([[3, 4], [5, 0]])[:rows]
    config = parse_network(layer.batch_norm(dense("x", 2), name="out", use_global_stats=False))
    pool = parameters.create(config)
    pool["_out.w1"], pool["_out.w2"] = [[1, 2]], [[4, 0.25]]
    export(config, pool, path, check=False)
    wanted = [[1, 4]] if rows == 1 else [[-1, 1], [1, -1]]
    np.testing.assert_allclose(run_file(path, {"x": x})["out"], wanted, 1e-4)


def pair(random, least, most):
    return tuple(random.integers(least, most + 1, 2).tolist())


@pytest.mark.slow
def test_pools_of_any_geometry(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(120):
        window = pair(random, 1, 4)
        pool = Pool(
            str(random.choice(["max", "avg"])),
            (2, *pair(random, 4, 8)),
            window,
            pair(random, 1, 4),
            tuple(random.integers(window).tolist()),
            *(random.random(2) < 0.6).tolist(),
        )
        # Below zero, a maximum that took the padding for zeros would show.
        check(pool.case(str(pool), values={"x": lambda x: x - 3}), tmp_path / "pool.onnx")


@pytest.mark.slow
def test_convolutions_of_any_geometry(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(80):
        groups = int(random.integers(1, 4))
        channels, filters = (groups * each for each in pair(random, 1, 2))
        conv = Conv(
            (channels, *pair(random, 5, 7)),
            filters,
            pair(random, 1, 3),
            pair(random, 1, 3),
            pair(random, 0, 2),
            pair(random, 1, 2),
            groups,
            *(random.random(2) < 0.5).tolist(),
        )
        check(Case(str(conv), conv.build, conv.reference), tmp_path / "conv.onnx")
        if not conv.transposed and conv.shared_biases:
            rounded_up = replace(conv, rounding=math.ceil)
            case = Case(str(rounded_up), conv.build, rounded_up.reference, edit=round_up)
            check(case, tmp_path / "conv.onnx")


def round_up(config):
    conf_of(config).inputs[0].conv_conf.caffe_mode = False
    conf_of(config).size = 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 4, 9, 10])
@pytest.mark.parametrize(("scale", "power"), [(0.7, 0.75), (0, 0.75), (0.7, -0.5)])
def test_response_norm_with_settings_that_an_lrn_node_would_refuse(size, scale, power, tmp_path):
    def reference(v):
        x = v["x"].reshape(-1, 4, 2, 3)
        near = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(4)]
        squares = np.stack([(each**2).sum(axis=1) for each in near], axis=1)
        return x / (1 + scale / size * squares) ** power

    def build():
        return layer.img_cmrnorm(image("x", 4, 2, 3), size, scale, power, "out")

    check(Case("norm", build, reference), tmp_path / "norm.onnx")
