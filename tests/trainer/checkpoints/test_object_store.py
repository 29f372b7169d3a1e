"""Runs and weights at URLs: in memory, and on a real S3 server on loopback."""

import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

from benchmarks import s3
from oarlock import (
    ArgumentError,
    CheckpointError,
    FileAccessError,
    FileFormatError,
    cli,
    parameters,
    topology,
)
from oarlock.base.urls import Url, as_location
from oarlock.trainer import Checkpoints, EndIteration, EndPass, handlers, optimizer
from tests.trainer.checkpoints import test_live_folder as live
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.checkpoints.test_size import FIRST, MODEL, at_steps, fit
from tests.trainer.models import assert_identical

W = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def server():
    if reason := s3.missing():
        pytest.skip(reason)
    with s3.server() as started, pytest.MonkeyPatch.context() as patch:
        for name, value in started.environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", started.options)
        yield started


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = "memory://bucket" if request.param == "memory" else request.getfixturevalue("server").url
    yield f"{root}/{secrets.token_hex(4)}"
    assert not [name for name in os.listdir() if ":" in name]


def files(url):
    fs, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    found = fs.find(path, detail=True)
    return sorted(name[len(path) + 1 :] for name, it in found.items() if it["type"] == "file")


def tops(url):
    return sorted({name.split("/")[0] for name in files(url)})


def wait_for_a_checkpoint(url):
    deadline = time.monotonic() + 60
    while not any(name.endswith("manifest.json") for name in files(url)):
        assert time.monotonic() < deadline, "The save never ended."
        time.sleep(0.005)


def test_a_file_in_memory_is_written_while_another_thread_looks_at_it():
    url, views = as_location(f"memory://bucket/{secrets.token_hex(4)}"), []

    def chunks():
        yield b"one"
        # A listing holds such a view for a moment, to learn the file's size.
        views.extend(file.getbuffer() for name, file in url.fs.store.items() if name == url.path)
        yield b"two"

    url.write_chunks(chunks())
    assert url.read_bytes() == b"onetwo"


def test_a_run_resumes_exactly_and_is_pruned(url):
    saves = Checkpoints(url, every=3, keep=2)
    fit(saves, 3, [stop_at(EndIteration, 5)])
    weights = fit(saves, 3)
    assert_identical(weights, fit(None, 3))
    assert tops(url) == ["checkpoint-000006-step-9", "checkpoint-000008-step-12", FIRST]
    for each in (url, f"{url}/", f"{url}/{tops(url)[1]}"):
        assert_identical(parameters.load(each), weights)
        assert topology.load(each) == MODEL


@pytest.mark.slow
def test_a_run_that_is_cut_short_at_any_change_resumes_without_a_warning(url, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(method, left):
        def call(self, *arguments, **options):
            left[0] -= 1
            if left[0] >= 0:
                return method(self, *arguments, **options)
            if left[0] == -1 and method.__name__ == "write_chunks":
                method(self, [bytes(next(iter(arguments[0])))[:20]])
            raise Killed

        return call

    # Two saves, a base and one removal make 18 changes.
    expected, stride = fit(), 1 if url.startswith("memory") else 2
    for changes in range(2, 17, stride):
        saves, left = Checkpoints(f"{url}/{changes}", keep=1), [changes]
        with monkeypatch.context() as patch, pytest.raises(Killed):
            for name in ("write_chunks", "write_bytes", "unlink"):
                patch.setattr(Url, name, dying(getattr(Url, name), left))
            fit(saves)
        assert_identical(fit(saves), expected)
        fit(saves, 3)
        assert [name.split("-")[0] for name in tops(saves.folder)] == ["checkpoint", "frozen"]


def test_damage_falls_back_with_a_warning_that_names_the_url(url):
    first = fit(url, 1)
    fit(url, 2)
    (as_location(url) / tops(url)[1] / "weights.safetensors").write_bytes(b"rubbish")
    with pytest.warns(UserWarning, match=f"{url}/checkpoint-000002-step-8 is damaged"):
        assert_identical(parameters.load(url), first)


def test_of_two_runs_the_later_to_save_goes_on_and_the_other_stops(url):
    saves, second = Checkpoints(url, None, 1), []

    def start_another(event):
        if isinstance(event, EndPass) and event.pass_id == 1:
            wait_for_a_checkpoint(url)
            second.append((fit(saves, 3), files(url)))

    with pytest.raises(CheckpointError, match="Another run is using .* taken it over"):
        fit(saves, 5, [start_another], optimizer.Adam(0.01))
    assert files(url) == second[0][1]
    assert_identical(parameters.load(url), second[0][0])


def test_a_run_that_was_overtaken_before_its_first_save_changes_nothing(url):
    with pytest.raises(CheckpointError, match="has saved in it since this one started"):
        fit(url, 1, [at_steps([2], lambda _: fit(url, 2))])
    assert_identical(parameters.load(url), fit())
    assert len(tops(url)) == 3


def test_a_run_that_is_refused_does_not_stop_the_one_that_is_going_on(url):
    def intrude(event):
        wait_for_a_checkpoint(url)
        with pytest.raises(CheckpointError, match="Cannot resume"):
            fit(url, freeze="_a.*")

    assert_identical(fit(url, 2, [at_steps([6], intrude)]), fit())


def test_a_checkpoint_with_a_file_of_the_users_is_kept(url):
    fit(url, 1)
    (as_location(url) / tops(url)[0] / "notes.txt").write_bytes(b"mine")
    fit(Checkpoints(url, keep=1), 3)
    assert len(tops(url)) == 3 and len(files(url)) == 10


def test_a_live_run_can_be_read(url):
    live.fit(url, 1)
    seen = []
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(live.fit, url, 30)
        while not training.done():
            seen.append(live.weight(url))
        training.result()
    assert seen == sorted(seen, reverse=True)
    assert live.weight(url) == -30


@pytest.mark.parametrize("ending", ["safetensors", "npz", "tar.gz", "paddle", "pb", "bin"])
def test_weights_are_saved_replaced_and_loaded_in_any_format(url, ending):
    for array in (W, W + 1):
        parameters.ParameterPool({"w": array}).save(f"{url}/w.{ending}")
        np.testing.assert_array_equal(
            parameters.load(f"{url}/w.{ending}")["w"].reshape(2, 3), array
        )
    assert files(url) == [f"w.{ending}"] + ["w.desc"] * (ending == "bin")


def test_a_paddle_pass_is_read_but_no_other_folder_is_downloaded(url, monkeypatch):
    parameters.ParameterPool({"w": W}).save("pass-00000")
    for each in Path("pass-00000").iterdir():
        as_location(f"{url}/pass-00000/{each.name}").upload(each)
    np.testing.assert_array_equal(parameters.load(f"{url}/pass-00000")["w"].ravel(), W.ravel())
    monkeypatch.delattr(Url, "download")
    with pytest.raises(FileNotFoundError, match=f"{url}: a folder with no checkpoint"):
        parameters.load(url)


def test_errors_name_the_url(url):
    for load in (parameters.load, topology.load):
        with pytest.raises(FileNotFoundError, match=f"Cannot read {url}/none"):
            load(f"{url}/none")
    as_location(f"{url}/w.safetensors").write_bytes(b"rubbish")
    with pytest.raises(FileFormatError, match=f"^{url}/w.safetensors is not a whole"):
        parameters.load(f"{url}/w.safetensors")
    with pytest.raises(ArgumentError, match="Paddle folder cannot be written to the URL"):
        parameters.ParameterPool({"w": W}).save(f"{url}/pass-00000")


def test_save_best_knows_its_own_file_and_moves_another_aside(url):
    path = f"{url}/best.safetensors"
    fit(f"{url}/run", 1, [handlers.SaveBest(path)])
    fit(f"{url}/run", 2, [handlers.SaveBest(path)])
    best = parameters.load(path)
    with pytest.warns(UserWarning, match=f"moved it to {url}/best.1.safetensors"):
        other = fit(None, 1, [handlers.SaveBest(path)], optimizer.Adam(1e-6))
    assert_identical(parameters.load(f"{url}/best.1.safetensors"), dict(best))
    assert_identical(parameters.load(path), other)


@pytest.mark.slow
def test_the_commands_read_runs_and_weights_and_write_weights(url, capsys):
    weights = fit(f"{url}/run", 1)
    header = ",".join([*(f"x{at}" for at in range(130)), "y"])
    Path("rows.csv").write_text(f"{header}\n{','.join(['1'] * 131)}\n")
    expected = np.ones(130) @ weights["_a.w0"] @ weights["_b.w0"] @ weights["_head.w0"]
    for line in (
        f"inspect {url}/run",
        f"convert {url}/run {url}/w.npz",
        f"convert {url}/run {url}/model.pbtxt",
        f"infer {url}/run --data rows.csv --out a.csv",
        f"infer {url}/model.pbtxt --weights {url}/w.npz --data rows.csv --out b.csv",
        f"train {url}/model.pbtxt --weights {url}/run --data rows.csv --out local --passes 1",
    ):
        assert cli.main(line.split()) == 0, capsys.readouterr().err
    assert "Starting from 4 of the 4 parameters" in capsys.readouterr().out
    for name in ("a.csv", "b.csv"):
        found = np.loadtxt(name, delimiter=",", skiprows=1, usecols=0)
        np.testing.assert_allclose(found, expected + weights["_head.wbias"].item(), rtol=1e-4)


def test_a_cache_in_front_of_the_store_does_no_harm(tmp_path):
    saves = Checkpoints(f"simplecache::memory:/{tmp_path}", keep=1)
    fit(saves, 1)
    assert_identical(fit(saves, 3), fit(None, 3))
    assert_identical(parameters.load(saves.folder), fit(None, 3))
    assert tops(f"memory:/{tmp_path}") == ["checkpoint-000003-step-12", FIRST]


def test_a_file_url_is_the_local_folder_with_its_lock(tmp_path):
    def second_run(event):
        fit(tmp_path)

    with pytest.raises(CheckpointError, match="Another run is using"):
        fit(f"file://{tmp_path}", 1, [at_steps([1], second_run)])


def test_a_password_or_a_signature_is_not_shown():
    assert str(as_location("memory://me:secret@host/run?signature=secret")) == "memory://host/run"


@pytest.mark.slow
def test_a_wrong_key_is_an_error_before_training(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", server.options | {"secret": "wrong"})
    with pytest.raises(FileAccessError, match=f"Cannot keep checkpoints in {server.url}/run"):
        fit(f"{server.url}/run", 1, [lambda event: pytest.fail("It has begun.")])


CUT_SHORT = """
import os, sys
import s3fs
from tests.trainer.checkpoints.test_object_store import large_run

real, parts = s3fs.S3FileSystem._call_s3, []

async def call(self, method, *arguments, **options):
    result = await real(self, method, *arguments, **options)
    parts.extend([method] * (method == "upload_part"))
    if len(parts) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return result

s3fs.S3FileSystem._call_s3 = call
s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(call)
large_run(sys.argv[1])
"""


def large_run(checkpoint):
    """Its frozen weights and its trained ones are each two parts of an upload."""
    x = topology.layer.data("x", topology.data_type.dense_vector(130))
    y = topology.layer.data("y", topology.data_type.dense_vector(1))
    wide = [topology.layer.fc(x, 25_000, name=name, bias_attr=False) for name in "ac"]
    cost = topology.layer.square_error_cost(topology.layer.fc(wide, 1), y)
    return fit(checkpoint, 3, rule=optimizer.Momentum(1e-4), model=topology.parse_network(cost))


@pytest.mark.slow
def test_a_process_that_is_killed_between_the_parts_of_an_upload(server):
    url, root = f"{server.url}/parts", Path(__file__).parents[3]
    environment = os.environ | {"FSSPEC_S3": f'{{"default_block_size": {5 << 20}}}'}
    # In the base, in the first checkpoint, and in the second.
    for part, whole in [(1, 0), (3, 0), (5, 1)]:
        command = [sys.executable, "-c", CUT_SHORT, url, str(part)]
        ended = subprocess.run(command, cwd=root, env=environment, timeout=200)
        assert ended.returncode == -signal.SIGKILL
        assert sum(name.endswith("manifest.json") for name in files(url)) == whole
    assert_identical(large_run(url), large_run(None))
    assert len(files(url)) == 3 * 4 + 1
