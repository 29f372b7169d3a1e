"""The benchmark's contenders do the same work, and its checks and reports are right."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import peak, report
from benchmarks.contenders import CONTENDERS, Clock, Process
from benchmarks.data import data_for
from benchmarks.run import disagreement
from benchmarks.workloads import WORKLOADS, Data, gpt_shapes, resnet_shapes

SMALL_SHAPES = {
    "mlp": {"fc1": (784, 6), "fc2": (6, 5), "out": (5, 10)},
    "lenet": {"conv1": (2, 1, 5, 5), "conv2": (3, 2, 5, 5), "fc1": (48, 8), "out": (8, 10)},
    "lstm": {"table": (50, 4), "lstm": (4, 12), "state": (3, 12), "out": (3, 2)},
    "embedding": {"table": (50, 4), "out": (4, 2)},
    # With 2 and 4 channels, the backward pass of torch 2.13 corrupts its heap.
    "resnet20": resnet_shapes((8, 16), blocks=1),
    "resnet20-flax": resnet_shapes((8, 16), blocks=1),
    "gpt": gpt_shapes(layers=1, width=16, length=8, vocabulary=50),
    "encoder": {"table": (50, 16), "blocks": (1, 2, 16)},
}


def costs_of(name, contenders):
    """Of two passes over two batches, on a small copy of the workload."""
    workload = replace(WORKLOADS[name], shapes=SMALL_SHAPES[name], batch_size=8, fused=2)
    random = np.random.default_rng(0)
    if workload.image:
        inputs = random.random((16, np.prod(workload.image)), np.float32)
    else:
        real = np.arange(8) < random.integers(1, 9, (16, 1))
        inputs = np.where(real, random.integers(50, size=real.shape, dtype=np.int32), -1)
    data = Data(inputs, random.integers(2, size=16, dtype=np.int32))
    if workload.model == "gpt":
        data = Data(*random.integers(50, size=(2, 16, 8), dtype=np.int32))
    trains = {each: CONTENDERS[each].prepare(workload, data) for each in contenders}
    return {each: [train(2, Clock()) for _ in range(2)] for each, train in trains.items()}


def assert_same_work(costs):
    first, second = expected = costs.pop("oarlock")
    assert second < first
    for contender, found in costs.items():
        np.testing.assert_allclose(found, expected, rtol=2e-5, err_msg=contender)


@pytest.mark.parametrize("name", [pytest.param("lenet", marks=pytest.mark.slow), "embedding"])
def test_oarlock_does_the_work_of_the_jax_loop(name):
    assert_same_work(costs_of(name, ["oarlock", "equation", "jax"]))


@pytest.mark.slow
def test_oarlock_does_the_work_of_pytorch():
    """In a process of its own, since that contender changes how the CPU rounds."""
    code = (
        "from tests.test_benchmarks import *\n"
        "import jax; jax.config.update('jax_disable_most_optimizations', True)\n"
        "peers = {'gpt': ['onednn'], 'encoder': ['onednn', 'transformers']}\n"
        "print(json.dumps([costs_of(n, ['oarlock', 'torch', *peers.get(n, [])])"
        " for n in SMALL_SHAPES]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    for costs in json.loads(output):
        assert_same_work(costs)


@pytest.mark.slow
def test_a_contender_answers_from_its_own_process(tmp_path):
    np.savez(tmp_path / "data.npz", inputs=np.zeros((32, 784), "f"), labels=np.zeros(32, np.int32))
    with Process("jax", cache=tmp_path / "cache") as process:
        process.ask("prepare", "mlp", str(tmp_path / "data.npz"))
        assert process.ask("train", 1)[1] == pytest.approx(np.log(10))
        assert process.ask("peak_bytes") > 2**25
    assert any((tmp_path / "cache").iterdir())


def test_other_work_is_noticed_even_where_the_cost_hardly_moves():
    assert disagreement({"a": [0.7, 0.699], "b": [0.70001, 0.69901]}) is None
    assert "a has the costs" in disagreement({"a": [0.7, 0.7], "b": [0.7, 0.699]})
    assert "a has the costs" in disagreement({"a": [0.8, 0.799], "b": [0.7, 0.699]})
    assert disagreement({"a": [0.7, float("nan")], "b": [0.7, 0.699]})


def test_operations_are_the_usual_counts():
    """ResNet-20 has 41 million multiply-adds; a decoder's weight takes 6 operations."""
    resnet = peak.operations_per_sample(WORKLOADS["resnet20"], None)
    assert resnet == pytest.approx(6 * 41e6, rel=0.01)
    tokens = Data(*np.zeros((2, 1, 128), np.int32))
    weights = 4 * 12 * 256**2 + 256**2
    assert 1 < peak.operations_per_sample(WORKLOADS["gpt"], tokens) / (6 * weights * 128) < 1.05


def test_sentences_come_in_whole_unsorted_batches(shared):
    data = data_for(WORKLOADS["lstm"], None, shared("data/polarity"))
    assert len(data.labels) == 10_662 // 64 * 64
    assert 16 < data.labels[:64].sum() < 48
    assert len(np.unique(data.inputs)) > 21_000 and data.inputs.max() < 22_000


def test_the_page_gets_ratios_to_the_fastest_peer_and_a_chart(tmp_path):
    rates = {"oarlock": [9, 6, 1], "equation": [30], "jax": [2], "fused": [4]}
    speeds = {name: report.Speed(each, 0.5) for name, each in rates.items()}
    results = report.Results(3, 1, {"jax": "0.10.2"}, growth={10: 2**20, 100: 2**21})
    results.speeds = {"mlp": speeds, "resnet20": dict(list(speeds.items())[:3])}
    results.operations, results.peak = {"mlp": 10, "resnet20": 20}, 200
    results.starts = {"mlp": {"oarlock": report.Start([2.0, 1.0], 2**27)}}
    page, mark = tmp_path / "page.md", "<!-- speed-jax-0-10 -->\n"
    page.write_text(f"before\n{mark}outdated\n{mark}after\n", encoding="utf-8")
    report.update_page(results, page)
    text = page.read_text(encoding="utf-8")
    assert text.startswith(f"before\n{mark}") and text.endswith(f"{mark}after\n")
    assert "outdated" not in text
    assert "| `mlp` | Keras, fused steps | **1.50** | 2.25 | 1.3 | 45% |" in text
    assert "| `resnet20` | JAX loop | **3.00** | 4.50 | 2.0 | 90% |" in text
    assert "| `resnet20` | 6 | 30 | 2 |  |" in text
    assert "| `mlp` | 2.0 s | 1.0 s | 128 MiB |" in text
    assert "Keras, fused steps" in (tmp_path / "speed-jax-0-10.svg").read_text(encoding="utf-8")
