"""The files of checkpoints: whole, checked, pruned with care, and readable for good."""

import errno
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from oarlock import (
    ArgumentError,
    CheckpointError,
    FileAccessError,
    FileFormatError,
    parameters,
    topology,
)
from oarlock.base.runs import FILES
from oarlock.parameters import checkpoints
from oarlock.trainer import BeginPass, Checkpoints, EndIteration, EndPass, SGDTrainer, optimizer
from oarlock.trainer.checkpoints import disk
from tests.trainer.checkpoints.runs import SAMPLES, names, run, stop_at
from tests.trainer.models import assert_identical, classifier

KEPT = Path(__file__).parent / "kept"


def test_a_checkpoint_opens_as_weights_with_or_without_oarlock(tmp_path):
    weights, _ = run(SAMPLES, tmp_path)
    newest = tmp_path / names(tmp_path)[-1]
    assert names(newest) == sorted(FILES)
    assert_identical(parameters.load(tmp_path), weights)
    assert_identical(parameters.load(newest), weights)
    plain = load_file(newest / "weights.safetensors")
    assert_identical({name: plain[name] for name in weights}, weights)
    assert topology.load(newest / "topology.pb") == classifier(dropout=0.3, normalize=True)[0]


def test_slow_saves_are_all_made_in_the_background_each_of_its_own_step(tmp_path, monkeypatch):
    write, unfinished, weights, overlaps = disk._write, set(), {}, []

    def slowly(path, content):
        unfinished.add(path.parent.name)
        time.sleep(0.01)
        return write(path, content)

    def handler(event):
        if isinstance(event, EndIteration):
            weights[event.step] = dict(event.parameters)
            overlaps.append(len(list(tmp_path.glob("checkpoint-*"))) < event.step - 1)

    monkeypatch.setattr(disk, "_write", slowly)
    run(SAMPLES, Checkpoints(tmp_path, every=1, keep=None), [handler], num_passes=1)
    assert (len(unfinished), len(names(tmp_path))) == (7, 6)
    assert all(name.startswith(".") for name in unfinished)
    assert any(overlaps)
    for name in names(tmp_path):
        assert_identical(parameters.load(tmp_path / name), weights[int(name.split("-")[-1])])


def test_a_full_disk_reaches_the_caller_and_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    weights, _ = run(SAMPLES, tmp_path, [stop_at(EndIteration, 2)])
    before, write = names(tmp_path), disk._write

    def full(path, content):
        write(path, [b"a start"])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_write", full)
    with pytest.raises(FileAccessError, match="Cannot write the checkpoint .*No space") as caught:
        run(SAMPLES, Checkpoints(tmp_path, keep=1), num_passes=1)
    assert (caught.value.errno, names(tmp_path)) == (errno.ENOSPC, before)
    assert_identical(parameters.load(tmp_path), weights)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-80] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(file, damage, tmp_path):
    options = Checkpoints(tmp_path, every=2, keep=2)
    run(SAMPLES, options, [stop_at(EndIteration, 4)])
    damage(tmp_path / names(tmp_path)[-1] / file)
    with pytest.warns(UserWarning, match=f"step-4 is damaged: its {file}.*back to .*step-2"):
        run(SAMPLES, options, [stop_at(EndIteration, 3)])
    # The damaged one does not count among the two to keep.
    assert [name[-1] for name in names(tmp_path)] == ["2", "4", "3"]
    assert_identical(run(SAMPLES, options, num_passes=1)[0], run(SAMPLES, num_passes=1)[0])


def test_with_no_whole_checkpoint_or_a_newer_format_it_does_not_start_over(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_WHOLE", 4)
        run(SAMPLES, tmp_path, num_passes=1)
    with pytest.raises(FileFormatError, match="has format 4.*Upgrade"):
        run(SAMPLES, tmp_path)
    flip_a_bit(tmp_path / names(tmp_path)[0] / "manifest.json")
    with pytest.raises(FileFormatError, match="no whole one"):
        run(SAMPLES, tmp_path)


def test_pruning_removes_only_our_own_files(tmp_path):
    run(SAMPLES, tmp_path, num_passes=1)
    (first,) = names(tmp_path)
    theirs = ["notes.txt", f"{first}/notes.txt", "checkpoint-best/weights.safetensors", ".hidden/a"]
    for name in [*theirs, ".checkpoint-000002-step-7.unfinished/manifest.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    run(SAMPLES, Checkpoints(tmp_path, every=3, keep=1))
    assert all((tmp_path / name).read_text() == "text" for name in theirs)
    assert names(tmp_path) == [
        ".hidden",
        first,
        "checkpoint-000007-step-18",
        "checkpoint-best",
        "notes.txt",
    ]


def test_two_runs_cannot_share_a_folder(tmp_path):
    def second_run(event):
        if isinstance(event, EndPass):
            run(SAMPLES, tmp_path)

    with pytest.raises(CheckpointError, match="Another run is using"):
        run(SAMPLES, tmp_path, [second_run])
    assert run(SAMPLES, tmp_path, num_passes=1)[1]


def test_an_unusable_folder_or_option_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileAccessError, match="Cannot keep checkpoints in"):
        run(pytest.fail, tmp_path / "file")
    for options in ({"every": 0}, {"keep": 0}, {"folder": True}):
        with pytest.raises(ArgumentError):
            Checkpoints(**{"folder": tmp_path, **options})


def test_one_checkpoint_is_no_folder_for_a_run(tmp_path):
    run(SAMPLES, tmp_path, num_passes=1)
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        run(SAMPLES, tmp_path / names(tmp_path)[0])


def test_a_state_that_cannot_be_stored_is_refused_before_training(tmp_path):
    costs = Costs()
    costs.costs.append(tmp_path)
    with pytest.raises(ArgumentError, match="state_dict of Costs"):
        run(pytest.fail, tmp_path, [costs])


def test_a_handlers_keyboard_interrupt_lets_the_save_under_way_end(tmp_path):
    def handler(event):
        if isinstance(event, BeginPass) and event.pass_id:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(SAMPLES, tmp_path, [handler])
    assert names(tmp_path) == ["checkpoint-000001-step-6"]


class Costs:
    def __init__(self):
        self.costs = []

    def __call__(self, event):
        if isinstance(event, EndIteration | EndPass):
            self.costs.append(event.cost)

    def state_dict(self):
        return {"costs": self.costs}

    def load_state_dict(self, state):
        self.costs = state["costs"]


def kept_run(config, folder, *handlers):
    samples = [([n % 3, n % 5 - 2, 1, 0], [n % 2, 1, n % 4]) for n in range(12)]
    pool, costs = parameters.create(config), Costs()
    trainer = SGDTrainer(optimizer.Adam(0.1))
    trainer.train(samples, config, pool, 2, None, [costs, *handlers], 4, checkpoint=folder)
    return costs.costs


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The files in kept/ stand for users' own, and must never be made again."""
    shutil.copytree(KEPT / "format-1", tmp_path / "run")
    config = topology.load(next((tmp_path / "run").iterdir()) / "topology.pb")
    expected = json.loads((KEPT / "format-1-costs.json").read_text())
    costs = kept_run(config, tmp_path / "run")
    assert costs[:5] == expected[:5]
    np.testing.assert_allclose(costs, expected, rtol=1e-5)
