"""Seeded combinations of the trainer's features equal a plain loop, or are refused by name."""

import sys

import pytest

from tests.distributed.starting import LAUNCH, run
from tests.trainer import combinations

# Between them, these have each feature and each refusal.
QUICK = (23, 32, 55, 56, 59, 64, 75, 8, 11, 19, 67)
SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(7)]


@pytest.mark.parametrize("seed", [*QUICK, *SLOW])
def test_a_combination_equals_the_reference_or_is_refused(seed, tmp_path):
    combinations.check(combinations.drawn(seed), tmp_path)


@pytest.mark.slow
def test_so_does_one_on_several_devices(tmp_path):
    done = run(sys.executable, "-m", combinations.__name__, 12, 15, cwd=tmp_path, devices=4)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="as the other tests of several processes")
def test_two_processes_resume_objectives_and_averages(tmp_path):
    done = run(*LAUNCH, "-n", 2, "-m", combinations.__name__, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "run").glob("checkpoint-*"))
