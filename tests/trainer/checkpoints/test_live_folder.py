"""Reading a folder while its run saves and prunes."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from oarlock import cli, parameters
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import Checkpoints, SGDTrainer, optimizer

pytestmark = pytest.mark.filterwarnings("error")

X = layer.data("x", data_type.dense_vector(1))
OUT = layer.fc(X, 1, name="f", bias_attr=False, param_attr=attr.Param(initializer=0.0))
MODEL = parse_network(layer.sum_cost(OUT))


def fit(folder, passes):
    """The one weight falls by 1 a pass."""
    saves = Checkpoints(folder, keep=1)
    trainer = SGDTrainer(optimizer.Momentum(1.0))
    trainer.train([1.0], MODEL, parameters.create(MODEL), passes, checkpoint=saves)


def weight(folder):
    return parameters.load(folder)["_f.w0"].item()


def advance_before(monkeypatch, owner, name, call, folder):
    """The run saves and prunes just before that call of `owner.name`."""
    real, calls = getattr(owner, name), []

    def late(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            monkeypatch.setattr(owner, name, real)
            fit(folder, 2)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, late)


@pytest.mark.parametrize("call", range(1, 7))
def test_a_checkpoint_that_is_pruned_as_it_is_opened_gives_way(tmp_path, monkeypatch, call):
    fit(tmp_path, 1)
    advance_before(monkeypatch, Path, "open", call, tmp_path)
    assert weight(tmp_path) == -2


def test_a_slow_reader_finishes_the_checkpoint_that_it_has_opened(tmp_path, monkeypatch):
    fit(tmp_path, 1)
    advance_before(monkeypatch, hashlib, "file_digest", 1, tmp_path)
    assert weight(tmp_path) == -1
    assert os.listdir(tmp_path) == ["checkpoint-000002-step-2"]


def test_one_checkpoint_that_is_pruned_is_missing_and_not_damaged(tmp_path, monkeypatch):
    fit(tmp_path, 1)
    advance_before(monkeypatch, Path, "open", 1, tmp_path)
    with pytest.raises(FileNotFoundError):
        weight(tmp_path / "checkpoint-000001-step-1")


def test_python_and_the_commands_read_a_run_that_is_going_on(tmp_path):
    run, seen = tmp_path / "run", []
    fit(run, 1)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(fit, run, 100)
        while not training.done():
            seen.append(weight(run))
            assert cli.main(["inspect", str(run)]) == 0
            assert cli.main(["convert", str(run), str(tmp_path / "w.npz")]) == 0
        training.result()
    assert seen == sorted(seen, reverse=True)
    assert weight(run) == -100
