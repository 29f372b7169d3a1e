"""Real processes, and real signals."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from oarlock import CheckpointError
from oarlock.trainer import EndIteration, EndTraining
from tests.trainer.checkpoints.runs import names, plain_generator, run
from tests.trainer.models import assert_identical


@contextmanager
def ready_child(folder, mode):
    command = [sys.executable, "-m", "tests.trainer.checkpoints.child", folder, mode]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n", child.stderr.read()
            yield child
        finally:
            child.kill()


def assert_resumes(folder):
    (weights, history), expected = run(plain_generator, folder), run(plain_generator)
    assert_identical(weights, expected[0])
    assert history == expected[1]


@pytest.mark.parametrize(
    ("number", "mode"),
    [
        (signal.SIGTERM, "busy"),
        pytest.param(signal.SIGINT, "busy", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "stalled", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "stalled thread", marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_and_then_ends_the_process_as_it_would(number, mode, tmp_path):
    with ready_child(tmp_path, mode) as child:
        child.send_signal(number)
        output, _ = child.communicate("\n", timeout=60)
    assert (child.returncode, output) == (-number, "")
    steps = [int(name.split("-")[-1]) for name in names(tmp_path)]
    # The reader stalls as it is read ahead, after the first step of its pass. A thread may do so
    # before that.
    assert steps[-1] in {"busy": [9], "stalled": [7], "stalled thread": [6, 7]}[mode]
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with ready_child(tmp_path, "stuck") as child:
        child.send_signal(signal.SIGINT)
        time.sleep(0.5)
        assert child.poll() is None
        child.send_signal(signal.SIGINT)
        assert child.wait(timeout=60) == -signal.SIGINT
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_a_killed_run_holds_its_folder_until_it_dies(tmp_path):
    with ready_child(tmp_path, "stuck"), pytest.raises(CheckpointError, match="Another run"):
        run(plain_generator, tmp_path)
    assert_resumes(tmp_path)


def test_an_earlier_handler_runs_after_the_save_and_is_restored(tmp_path):
    seen, events = [], []

    def own(number, frame):
        seen.append(names(tmp_path))

    def handler(event):
        if isinstance(event, EndIteration) and event.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, own)
    try:
        run(plain_generator, tmp_path, [handler, events.append])
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [["checkpoint-000001-step-3"]]
    assert (type(events[-1]), events[-1].stopped) == (EndTraining, True)


def test_a_signal_is_passed_on_even_if_the_run_then_fails(tmp_path, capsys):
    def handler(event):
        if isinstance(event, EndIteration):
            os.kill(os.getpid(), signal.SIGTERM)
            raise LookupError("mine")

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            run(plain_generator, tmp_path, [handler])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert "LookupError: mine" in capsys.readouterr().err
