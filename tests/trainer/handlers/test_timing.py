"""Time is a counter here that the reader and the handlers move, so no test depends on speed."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from oarlock import ArgumentError
from oarlock.trainer import EndIteration, EndPass, EndTraining
from oarlock.trainer.handlers import Profiler, TimeLimit, on, time_limit
from tests.trainer.handlers.runs import SAMPLES, run, trainer_of
from tests.trainer.models import classifier


class Clock:
    """As a handler, it takes a second for each batch."""

    now, step = 0.0, 0

    def __call__(self, event):
        if isinstance(event, EndIteration):
            self.now += 1
        elif isinstance(event, EndTraining):
            self.step = event.step


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(time_limit, "time", time)
    monkeypatch.setattr("oarlock.trainer.runtime.stopwatch.time", time)
    return clock


@pytest.mark.parametrize("wrap", [lambda handler: handler, on(EndPass)])
def test_the_limit_covers_the_whole_run(wrap, clock, tmp_path):
    for seconds, step in [(timedelta(seconds=6.5), 7), (6.5, 7), (9, 9), (99, 15)]:
        run([clock, wrap(limit := TimeLimit(seconds))], checkpoint=tmp_path)
        assert (clock.step, limit.elapsed) == (step, step)


def test_each_start_can_have_the_whole_time(clock, tmp_path):
    for step in (6, 12, 15):
        run([clock, TimeLimit(6, across_resumes=False)], checkpoint=tmp_path)
        assert clock.step == step


def test_time_between_calls_does_not_count(clock):
    (topology, pool), trainer, limit = classifier(), trainer_of(), TimeLimit(7)
    for step in (5, 7, 7):
        trainer.train(SAMPLES, topology, pool, 1, None, [clock, limit], 4)
        clock.now += 100
        assert clock.step == step


def test_the_roots_clock_alone_decides(clock, monkeypatch):
    monkeypatch.setattr(time_limit, "is_root", lambda: False)
    run([clock, TimeLimit(2)], 1)
    assert clock.step == 5


def test_a_bad_limit_is_refused():
    with pytest.raises(ArgumentError, match="seconds must be a finite number"):
        TimeLimit("1h")


def test_the_profiler_divides_the_time_across_resumes(clock, tmp_path):
    def reader():
        clock.now += 2
        yield from SAMPLES

    assert "no training" in str(Profiler())
    run([clock, Profiler()], 1, samples=reader, checkpoint=tmp_path)
    run([clock, profiler := Profiler()], 2, samples=SAMPLES, checkpoint=tmp_path)
    assert (profiler.seconds["reader"], profiler.seconds["handlers"]) == (2, 10)
    assert list(profiler.seconds)[:4] == ["reader", "compile", "step", "handlers"]
    assert str(profiler).splitlines()[1].split()[:2] == ["reader", "2.000"]


def test_the_profiler_warns_once_of_a_slow_reader(clock):
    def reader():
        for sample in SAMPLES:
            clock.now += 1
            yield sample

    with pytest.warns(
        UserWarning, match="The reader is the bottleneck: it has taken 80%"
    ) as caught:
        run([clock, Profiler()], samples=reader)
    assert len(caught) == 1
