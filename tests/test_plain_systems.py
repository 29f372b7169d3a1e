"""File systems without locks, modes or fsync, and systems without POSIX signals."""

import errno
import os
import signal
import sys

import numpy as np
import pytest

from oarlock import ArgumentError, FileAccessError, cli, parameters, readers, topology
from oarlock.parameters import ParameterPool
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, handlers, optimizer

X = layer.data("x", data_type.dense_vector(1))
OUT = layer.fc(X, 1, name="f", bias_attr=False, param_attr=attr.Param(initializer=0.0))
MODEL = parse_network(layer.sum_cost(OUT))


def fit(passes, **options):
    """The one weight falls by 1 a step."""
    pool = parameters.create(MODEL)
    SGDTrainer(optimizer.Momentum(1.0)).train([1.0], MODEL, pool, passes, **options)
    return pool["_f.w0"].item()


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=[errno.EPERM, errno.ENOTSUP])
def no_modes(request, monkeypatch):
    monkeypatch.setattr(os, "chmod", failing(request.param))
    monkeypatch.setattr(os, "utime", failing(request.param))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EPERM])
def test_a_run_without_locks_is_saved_and_resumed(tmp_path, monkeypatch, number):
    monkeypatch.setattr("fcntl.flock", failing(number))
    for passes in (1, 2):
        with pytest.warns(UserWarning, match="nothing keeps a second run out"):
            assert fit(passes, checkpoint=tmp_path) == -passes
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-000001-step-1", "checkpoint-000002-step-2"]


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "w.tar", "w.bin", "pass-00000"])
def test_weights_are_saved_and_replaced_without_modes(tmp_path, no_modes, name):
    for value in (1, 2):
        ParameterPool({"w": np.float32([value])}).save(tmp_path / name)
        assert parameters.load(tmp_path / name)["w"].item() == value
        if (tmp_path / name).is_dir():
            with (tmp_path / name / "notes.txt").open("a") as notes:
                notes.write("mine")
            assert (tmp_path / name / "notes.txt").read_text() == "mine" * value


def test_a_run_and_its_files_are_saved_without_modes(tmp_path, no_modes):
    for passes in (1, 2):
        fit(passes, checkpoint=tmp_path, event_handler=handlers.CSVLog(tmp_path / "log.csv"))
    topology.save(MODEL, tmp_path / "model.pb")
    assert topology.load(tmp_path / "model.pb") == MODEL
    assert parameters.load(tmp_path)["_f.w0"].item() == -2
    assert list(handlers.History.load(tmp_path / "log.csv").batches["step"]) == [1, 2]


def test_a_private_file_stays_private_without_chmod(tmp_path, no_modes):
    (path := tmp_path / "w.npz").touch(0o600)
    parameters.create(MODEL).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_flush_that_really_fails_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(FileAccessError):
        parameters.create(MODEL).save(tmp_path / "w.npz")


@pytest.fixture
def no_signals(monkeypatch):
    for name in ("SIGKILL", "SIGUSR1", "SIGUSR2", "SIGCHLD", "pthread_sigmask", "siginterrupt"):
        monkeypatch.delattr(signal, name)
    for name in ("oarlock.cli.launch", "oarlock.distributed.launcher"):
        monkeypatch.delitem(sys.modules, name, raising=False)


def test_without_signals_training_and_threads_work(tmp_path, no_signals):
    assert fit(2, checkpoint=tmp_path) == -2
    assert list(readers.xmap_readers(abs, [-1, -2], 2)()) == [1, 2]


def test_without_signals_processes_are_refused_by_name(no_signals, capsys):
    with pytest.raises(ArgumentError, match="processes=True needs POSIX signals"):
        readers.xmap_readers(abs, [1], 1, processes=True)
    assert cli.main(["launch", "train.py"]) == 1
    assert "launch needs POSIX signals" in capsys.readouterr().err
