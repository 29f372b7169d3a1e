"""A URL never becomes a local folder or file."""

import os
from pathlib import Path

import numpy as np
import pytest

from oarlock import ArgumentError, cli, parameters, readers, topology
from oarlock.compat import caffe, singa
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import Checkpoints, SGDTrainer, handlers, optimizer

MODEL = parse_network(layer.sum_cost(layer.fc(layer.data("x", data_type.dense_vector(1)), 1)))


def fit(folder, passes=1):
    pool = parameters.create(MODEL)
    SGDTrainer(optimizer.Adam()).train([1.0], MODEL, pool, passes, checkpoint=folder)


STORED = {
    "run": fit,
    "folder": Checkpoints,
    "saved.npz": lambda path: parameters.create(MODEL).save(path),
    "loaded.npz": parameters.load,
    "saved.pb": lambda path: topology.save(MODEL, path),
    "loaded.pb": topology.load,
    "best.safetensors": handlers.SaveBest,
}
LOCAL = {
    "graph.dot": lambda path: topology.draw(MODEL, path),
    "log.csv": handlers.CSVLog,
    "log.jsonl": handlers.JSONLinesLog,
    "rows.csv": readers.csv,
    "lines.txt": readers.text_file,
    "snapshot": lambda path: singa.Snapshot(path, True),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("root", ["memory://b", "simplecache::memory://b", Path("memory://b")])
def test_a_url_is_refused_by_name_where_none_can_work(root, name):
    with pytest.raises(ArgumentError, match=r"is a URL \(memory://\)"):
        LOCAL[name](root / name if isinstance(root, Path) else f"{root}/{name}")
    assert not os.listdir()


@pytest.mark.parametrize("name", STORED)
def test_an_unknown_scheme_or_a_url_in_a_path_is_refused(name):
    with pytest.raises(ArgumentError, match="nowhere://b.*fsspec refuses"):
        STORED[name](f"nowhere://b/{name}")
    with pytest.raises(ArgumentError, match="is a URL.*as a string"):
        STORED[name](Path("memory://b") / name)
    assert not os.listdir()


@pytest.mark.parametrize(
    "line",
    [
        "demo --out memory://b/demo",
        "train model.pb --data rows.csv --out memory://b/run",
        "infer model.pb --weights w.npz --data rows.csv --out memory://b/out.csv",
        "export model.pb memory://b/model.onnx --weights w.npz",
        "plot memory://b/log.csv",
    ],
)
def test_a_command_refuses_one_in_a_line(line, capsys):
    topology.save(MODEL, "model.pb")
    parameters.create(MODEL).save("w.npz")
    Path("rows.csv").write_text("x\n1\n")
    assert cli.main(line.split()) == 1
    assert "is a URL (memory://)" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["model.pb", "rows.csv", "w.npz"]


def test_a_caffe_solver_refuses_one_for_its_snapshots():
    Path("solver.prototxt").write_text(
        """base_lr: 0.1 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "memory://b/net"
        net_param {
          layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: [1, 1] } } }
          layer { name: "f" type: "InnerProduct" bottom: "x" top: "f" loss_weight: 1
                  inner_product_param { num_output: 1 } }
        }"""
    )
    with pytest.raises(ArgumentError, match=r"snapshot_prefix .* is a URL"):
        caffe.get_solver("solver.prototxt").solve()
    assert os.listdir() == ["solver.prototxt"]


@pytest.mark.parametrize("folder", ["./s3:/bucket/run", "12:30/run", "lr:0.1/run", "c:/run"])
def test_a_local_folder_with_a_colon_is_used_and_resumed(folder):
    fit(folder)
    fit(folder, 2)
    assert len(os.listdir(folder)) == 2
    assert list(parameters.load(folder)) == list(parameters.create(MODEL))


def test_a_file_may_lie_at_the_root_of_its_file_system():
    memory = pytest.importorskip("fsspec").filesystem("memory")
    parameters.ParameterPool({"w": np.ones(2, np.float32)}).save("memory://at-root.npz")
    try:
        assert memory.isfile("/at-root.npz")
        assert parameters.load("memory://at-root.npz")["w"].tolist() == [1, 1]
    finally:
        memory.rm("/at-root.npz", recursive=True)
