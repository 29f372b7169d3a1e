"""A short form of `make kills`, and that it would notice a run that ends differently."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import kills, s3


@pytest.mark.slow
@pytest.mark.parametrize("names", [[each for each in kills.SCENARIOS if each != "s3"], ["s3"]])
def test_killed_runs_end_as_unbroken_ones(names):
    if names == ["s3"] and (reason := s3.missing()):
        pytest.skip(reason)
    shares = {name: 1 if name == "processes" else 2 for name in names}
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", str(sum(shares.values()))]
    done = subprocess.run(
        [*command, "--scenarios", *names],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "XLA_FLAGS"},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines()[1:-2]]
    assert rows == [[name, str(share)] for name, share in shares.items()]


def test_what_a_kill_left_is_told_from_the_files(tmp_path):
    def unfinished(*names):
        for name in names:
            (tmp_path / name).mkdir()
        return kills.Folder(str(tmp_path)).unfinished()

    whole = "checkpoint-000003-step-9", "checkpoint-000004-step-12", ".lock"
    assert unfinished(*whole) == {"save": set(), "pruning": set()}
    assert unfinished(".checkpoint-000005-step-15.unfinished") == {"save": {5}, "pruning": set()}
    old = ".checkpoint-000001-step-3.pruned", "checkpoint-000002-step-6"
    assert unfinished(*old) == {"save": {5}, "pruning": {1, 2}}


def test_a_run_that_ends_differently_is_reported(tmp_path, monkeypatch):
    class Start:
        steps = start_up = 1

        def __init__(self, name, folder, log, **options):
            self.finish = lambda: [{"weights": "same", "optimizer state": folder.path}]
            self.kill = lambda chance: True

        __enter__, __exit__ = lambda self: self, lambda *_: None

    monkeypatch.setattr(kills, "Start", Start)
    monkeypatch.setattr(kills, "await_moment", lambda *_: True)
    with pytest.raises(SystemExit, match=r"Run 1 of 'layers' ended with other optimizer state\.$"):
        kills.survive("layers", 2, random.Random(0), lambda run: kills.Folder(run), tmp_path)
