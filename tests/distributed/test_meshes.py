"""Weights that are sharded over a mesh, in one process and across several."""

import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest

from oarlock import FileFormatError, parameters
from oarlock.base.shards import LazyArray
from oarlock.parameters.checkpoints import list_checkpoints, read_newest
from tests.distributed import cases, killed
from tests.distributed.starting import HERE, LAUNCH, ROOT, records, run
from tests.distributed.test_training import assert_all_agree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as the other tests of processes")
slow = pytest.mark.slow

KEPT = ROOT / "tests/trainer/checkpoints/kept/format-3"
QUICK = (
    "a function",
    "layers",
    "patterns_that_cannot_work_are_refused",
    "a_slice_of_the_batch_gives_the_right_gradient_of_a_table",
    "a_dynamic_slice_past_the_end_is_clamped_as_on_one_device",
)


@pytest.mark.parametrize("names", [QUICK, pytest.param(("--but", *QUICK), marks=slow)])
def test_a_mesh_of_two_by_two(names, tmp_path):
    done = run(sys.executable, HERE / "on_a_mesh.py", *names, cwd=tmp_path, devices=4)
    assert_all_agree(done, tmp_path, 1)


@slow
def test_weights_sharded_across_two_processes(tmp_path):
    done = run(*LAUNCH, "-n", 2, HERE / "spread.py", "--but", cwd=tmp_path, devices=2)
    assert_all_agree(done, tmp_path, 2)
    assert done.stdout == ""


@slow
@pytest.mark.parametrize(("processes", "devices"), [(2, 2), (3, 1)])
@pytest.mark.parametrize("script", ["lone_reads.py", "lone_writes.py"])
def test_one_process_acts_whatever_the_others_are_doing(script, processes, devices, tmp_path):
    done = run(*LAUNCH, "-n", processes, HERE / script, "--but", cwd=tmp_path, devices=devices)
    assert_all_agree(done, tmp_path, processes)


@slow
def test_quiet_processes_that_act_at_random_give_one_devices_result(tmp_path):
    done = run(*LAUNCH, "-n", 3, HERE / "at_random.py", 20, cwd=tmp_path)
    assert_all_agree(done, tmp_path, 3)


@slow
def test_kills_during_a_sharded_save_lose_nothing(tmp_path):
    for step, place in enumerate(["shards", "manifest", "pruning"], 1):
        done = run(*LAUNCH, "-n", 2, killed.__file__, place, cwd=tmp_path)
        assert done.returncode == 128 + signal.SIGKILL, done.stderr
        assert read_newest(tmp_path / "run").run["step"] == step
        cases.assert_same_weights(parameters.load(tmp_path / "run"), killed.train(None, step))
    cases.assert_same_weights(killed.train(tmp_path / "run"), killed.train(None))
    assert len(os.listdir(tmp_path / "run")) == 1


def test_a_stored_checkpoint_of_two_processes_opens_and_resumes(tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "run")
    (checkpoint,) = list_checkpoints(folder)
    assert json.loads((checkpoint / "manifest.json").read_text())["format"] == 3
    cases.assert_same_weights(parameters.load(folder), killed.train(None, 1))
    whole, lazy = (read_newest(folder, lazy=each).weights["_hidden.w0"] for each in (False, True))
    assert isinstance(lazy, LazyArray)
    np.testing.assert_array_equal(lazy.read(((3, 9), (30, 40))), whole[3:9, 30:40])
    cases.assert_same_weights(killed.train(folder), killed.train(None))


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 3000)])
def test_a_damaged_file_of_shards_is_named(damage, tmp_path):
    (checkpoint,) = list_checkpoints(shutil.copytree(KEPT, tmp_path / "run"))
    damage(checkpoint / "shards-00001.safetensors")
    with pytest.raises(FileFormatError, match="shards-00001.safetensors is missing or altered"):
        parameters.load(tmp_path / "run")


@slow
def test_the_example_is_killed_and_resumes_on_other_meshes(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over a lazy dog. " * 480)
    example = ROOT / "examples/sharded_language_model.py", "text", "--size", 16, "--blocks", 1

    def lines(*command, devices=4):
        done = run(*command, cwd=tmp_path, devices=devices)
        assert done.returncode == -signal.SIGKILL * ("--kill-at" in command), done.stderr
        return [line.split() for line in done.stdout.splitlines()]

    found = [
        lines(sys.executable, *example, "--mesh", 2, 2, "--kill-at", 19),
        lines(sys.executable, *example, "--mesh", 1, 4, "--kill-at", 29),
        lines(*LAUNCH, "-n", 2, *example, "--mesh", 1, 4, devices=2),
    ]
    assert [each[0][-1] for each in found] == ["0", "10", "20"]
    bits = [float(line[2]) for each in found for line in each[1:]]
    _, *unbroken = lines(sys.executable, *example, "--run", "alone", devices=1)
    assert bits == pytest.approx([float(line[2]) for line in unbroken], abs=0.002)
    assert len(bits) == 4 and bits[-1] < bits[0] - 1


@slow
def test_the_manuals_slurm_job_queues_itself_again_only_after_a_signal(tmp_path):
    manual = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    (tmp_path / "job").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", manual, re.DOTALL)[1])
    stand_ins = {
        "srun": f"exec {sys.executable} {HERE / 'mortal.py'} SIGTERM 3",
        "scontrol": 'echo "$@" >> queue',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    assert [run("bash", "job", cwd=tmp_path, **variables).returncode for _ in "12"] == [143, 0]
    assert (tmp_path / "queue").read_text() == "requeue 7\n"
    assert records(tmp_path, 1)[0]["steps"] == list(range(3, 16))
