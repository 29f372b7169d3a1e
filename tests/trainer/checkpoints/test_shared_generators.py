"""Resuming when the reader shares a global random generator with other code."""

import os
import random
import signal
from dataclasses import dataclass

import numpy as np
import pytest

from oarlock import CheckpointError, readers
from oarlock.trainer import (
    BeginIteration,
    BeginPass,
    BeginTraining,
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.data import draws
from oarlock.trainer.data.generators import Watch, differing, random_state
from oarlock.trainer.handlers import EvaluateEvery
from oarlock.trainer.runtime.executor import Executor
from tests.trainer.models import B, assert_identical, regression, regression_samples

SAMPLES, BATCHES = regression_samples(80), 40
USERS = (
    "test",
    "tests between",
    "equation",
    BeginTraining,
    BeginPass,
    BeginIteration,
    EndIteration,
)
USERS += (TestResult, EndPass, "reseeding")


class Killed(Exception):
    """An error in a handler saves nothing, so the folder is left as after a kill."""


def number(generator):
    if generator == "torch":
        import torch

        return torch.rand(()).item()
    return random.gauss(0, 1) if generator == "python" else np.random.randn()


@dataclass
class Case:
    """`every` is how many samples the reader gives for each number that it draws."""

    generators: tuple = ("numpy",)
    every: int = 1
    users: tuple = (EndIteration,)
    read_ahead: int = 32
    accumulate: int = 1
    wrap: object = None

    def seed(self, value):
        random.seed(value)
        np.random.seed(value)
        if "torch" in self.generators:
            import torch

            torch.manual_seed(value)

    def draw(self):
        return sum(map(number, self.generators)) / 10

    def run(self, checkpoint=None, stop=None, in_reader=None):
        def reader(samples=SAMPLES):
            for at, sample in enumerate(samples):
                noise = self.draw() if at % self.every == 0 else noise  # noqa: F821
                if in_reader and samples is SAMPLES:
                    in_reader(readers.current_pass() * len(SAMPLES) + at)
                yield {**sample, "x": sample["x"] + noise}

        def noisy(value, gradient):
            value -= 0.01 * (gradient + self.draw())

        def handler(event):
            if type(event) in self.users:
                numbers.append(self.draw())
                if not isinstance(event, EndIteration) or event.step % 23 == 0:
                    event.parameters[B] += numbers[-1]
            if (
                "reseeding" in self.users
                and isinstance(event, EndIteration)
                and event.step % 9 == 0
            ):
                self.seed(event.step)

        self.seed(0)
        numbers, (topology, pool) = [], regression()
        drawing = lambda: reader(SAMPLES[:2])  # noqa: E731
        test = drawing if "test" in self.users else SAMPLES[:2]
        handlers = [handler, *[EvaluateEvery(7, drawing)] * ("tests between" in self.users)]
        rule = noisy if "equation" in self.users else optimizer.Momentum(0.01)
        SGDTrainer(rule, accumulate=self.accumulate).train(
            self.wrap(reader) if self.wrap else reader,
            *(topology, pool, 2, test, [*handlers, *filter(None, [stop])], 2),
            checkpoint=checkpoint,
            read_ahead=self.read_ahead,
        )
        return {**pool, "next number": np.array(self.draw())}


def raising(error, kind, step):
    def handler(event):
        if isinstance(event, kind) and event.step == step:
            raise error

    return handler


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def check_drawn_case(seed, generators, folder, monkeypatch):
    chance = random.Random(seed)
    case = Case(
        tuple(chance.sample(generators, chance.randint(1, 2))),
        chance.choice([1, 1, 27, 1000]),
        tuple(chance.sample(USERS, chance.randint(1, 3))),
        chance.choice([0, 1, 5, 32, 32]),
        chance.choice([1, 1, 1, 3]),
    )
    monkeypatch.setattr(Executor, "speculates", chance.random() < 0.7)
    expected, saves = case.run(), Checkpoints(folder, every=chance.choice([None, 11, 17]))
    for step in sorted(chance.sample(range(1, 2 * BATCHES), 2)):
        kind = chance.choice([BeginIteration, EndIteration, EndIteration, TestResult, EndPass])
        step = step if kind in (BeginIteration, EndIteration) else BATCHES
        try:
            case.run(saves, raising(chance.choice([StopTraining, Killed]), kind, step))
        except Killed:
            continue
    assert_identical(case.run(saves), expected)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))]
)
def test_a_resume_is_exact_whoever_draws(seed, tmp_path, monkeypatch):
    check_drawn_case(seed, ["numpy", "python"], tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 110))
def test_so_it_is_with_torchs_generator(seed, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    check_drawn_case(seed, ["torch", "numpy"], tmp_path, monkeypatch)


def test_without_reading_ahead_the_numbers_are_those_of_a_plain_loop(tmp_path):
    case = Case(read_ahead=0)
    found = case.run(tmp_path)["next number"]
    case.seed(0)
    for _ in range(2 * (len(SAMPLES) + BATCHES)):
        case.draw()
    assert found == case.draw()


@pytest.mark.parametrize("users", [(), (EndIteration,)])
def test_a_signal_in_the_middle_of_a_reading(users, tmp_path):
    case = Case(users=users)
    with pytest.raises(KeyboardInterrupt):
        case.run(tmp_path, in_reader=lambda at: at == 71 and interrupt())
    assert_identical(case.run(tmp_path), case.run())


def fail_at_71(at):
    if at == 71:
        raise OSError("The disk is gone.")


def test_an_error_in_the_middle_of_a_reading(tmp_path):
    with pytest.raises(OSError, match="gone"):
        Case(users=()).run(tmp_path, in_reader=fail_at_71)
    assert_identical(Case(users=()).run(tmp_path), Case(users=()).run())


def test_numbers_drawn_while_a_reading_was_unfinished_are_refused(tmp_path):
    case, saves = Case(), Checkpoints(tmp_path, every=10)
    with pytest.raises(OSError, match="gone"):
        case.run(saves, in_reader=fail_at_71)
    with pytest.raises(CheckpointError, match="took turns at np.random .* cut a reading short"):
        case.run(saves)
    case.run(Checkpoints(tmp_path, check_data=False))


def test_too_many_turns_are_said_at_once_and_leave_the_passes_ends_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "MOST_JUMPS", 10)
    case = Case(read_ahead=0)
    with pytest.warns(UserWarning, match="only the checkpoint at the end of the pass"):
        case.run(tmp_path / "a", raising(StopTraining, EndIteration, 12))
    with pytest.raises(CheckpointError, match="more than 10 times in this pass"):
        case.run(tmp_path / "a")
    with pytest.warns(UserWarning, match="taken turns"):
        case.run(tmp_path / "b", raising(StopTraining, EndPass, BATCHES))
    with pytest.warns(UserWarning, match="taken turns"):
        assert_identical(case.run(tmp_path / "b"), case.run())


@pytest.mark.filterwarnings("ignore:A thread of the training reader")
@pytest.mark.parametrize(("every", "users"), [(1, ()), (1000, (EndIteration,))])
def test_a_reader_on_a_thread(every, users, tmp_path):
    """It has the generator to itself, or has done its drawing before the first batch."""
    case = Case(every=every, users=users, read_ahead=1, wrap=lambda it: readers.buffered(it, 9))
    case.run(tmp_path, raising(StopTraining, EndIteration, 13))
    assert_identical(case.run(tmp_path), case.run())


def test_a_watch_sees_every_single_draw():
    watch, chance = Watch(()), random.Random(0)
    for _ in range(700):
        chance.choice([np.random.randn, np.random.rand, int])()
        assert not differing(watch(), random_state())
