"""Resuming in a later round of a random reader."""

import random
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from oarlock import readers
from tests.trainer.checkpoints.rounds_run import SAMPLES, jitter, run, three_rounds

KEPT = Path(__file__).parent / "kept" / "second_round_6ac999e"


class Seeker:
    """Seeks past whole parts, and so past a round of the random reader that comes again later."""

    def __init__(self):
        noisy = readers.map_readers(jitter, SAMPLES)
        self.parts = [noisy, lambda: iter(SAMPLES), noisy]

    def __call__(self):
        return self.starting_at(0)

    def starting_at(self, n):
        for part in self.parts[n // 8 :]:
            yield from islice(part(), n % 8, None)
            n = 0


def check_resumes(make, folder, stops, **options):
    whole = run(make(), **options)
    assert len(set(whole)) >= 10
    pieces = [run(make(), folder, stop, **options) for stop in (*stops, None)]
    assert [cost for piece in pieces for cost in piece] == whole


@pytest.mark.parametrize("make", [lambda: readers.buffered(three_rounds(), 64), Seeker])
def test_a_run_resumes_in_any_round(make, tmp_path):
    check_resumes(make, tmp_path, (3, 4, 11))


def test_a_handler_that_reads_and_tests_changes_no_round(tmp_path):
    reader, tested = three_rounds(), set()

    def handler(event, test):
        next(reader())
        tested.add(test(reader))

    costs = run(reader, tmp_path, 3, handler) + run(reader, tmp_path, handler=handler)
    assert costs == run(three_rounds())
    assert len(tested) == 1


@pytest.mark.slow
def test_worker_processes_follow_the_script_s_seed_and_resume(tmp_path):
    def make(seed=0):
        np.random.seed(seed)
        own = random.Random(0)
        source = readers.np_array(x=np.zeros((24, 1)), y=np.zeros((24, 1)))
        mapper = lambda s: {**s, "x": s["x"] + np.random.normal() + own.random()}  # noqa: E731
        return readers.xmap_readers(mapper, source, 1, processes=True)

    check_resumes(make, tmp_path / "seeded", (3, 9))
    # A script without a seed gets the checkpoint's generators back.
    costs = run(make(2), tmp_path / "unseeded", 3) + run(make(3), tmp_path / "unseeded")
    assert costs == run(make(2))
    assert costs[0] != run(make(3), stop=1)[0]


def test_a_pass_that_was_stored_with_repeating_rounds_ends_so_and_the_next_draws_afresh(tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "run")
    today = run(three_rounds())
    resumed = run(three_rounds(), folder, 5) + run(three_rounds(), folder)
    assert resumed[:3] == [today[1], today[0], today[1]]
    assert resumed[3:] == today[6:]
