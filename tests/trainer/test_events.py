"""Events are exact, whatever the trainer does for speed."""

import io
import os
import signal
import sys

import numpy as np
import pytest

from oarlock import StaleEventError, readers
from oarlock.parameters import IParameterPool, ParameterFlag
from oarlock.trainer import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndIteration,
    EndPass,
    EndTraining,
    LazyParameterPool,
    SGDTrainer,
    StopTraining,
    TestResult,
    handlers,
    optimizer,
)
from oarlock.trainer.runtime.dispatch import Dispatcher
from oarlock.trainer.runtime.speculation import Burst
from tests.trainer.models import (
    B,
    W,
    assert_close,
    assert_identical,
    classifier,
    classifier_samples,
    numpy_training,
    regression,
    regression_samples,
)

pytestmark = pytest.mark.usefixtures("either_step")

SAMPLES = regression_samples(4 * 70)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def momentum(value, gradient, velocity):
    velocity[:] = 0.5 * velocity - 0.05 * gradient
    value += velocity


def train(handler, reader=SAMPLES, model=None, trainer=None, **options):
    topology, pool = model or regression()
    trainer = trainer or SGDTrainer(momentum)
    trainer.train(reader, topology, pool, event_handler=handler, batch_size=4, **options)
    return pool


def after(batches, **options):
    return numpy_training(momentum, dict(regression()[1]), SAMPLES[: 4 * batches], **options)[0]


def test_order_and_numbering():
    events = []
    train(events.append, SAMPLES[:6], num_passes=2, test_data_reader=SAMPLES[:1])
    one_pass = [BeginPass, *[BeginIteration, CompleteTrainOneBatch] * 2, TestResult, EndPass]
    assert list(map(type, events)) == [BeginTraining, *one_pass, *one_pass, EndTraining]
    assert all(isinstance(event, BaseEvent) for event in events)
    for kind in (BeginIteration, EndIteration):
        numbers = [(e.pass_id, e.batch_id, e.step) for e in events if isinstance(e, kind)]
        assert numbers == [(0, 0, 1), (0, 1, 2), (1, 0, 3), (1, 1, 4)]
    assert [e.num_samples for e in events if isinstance(e, EndIteration)] == [4, 2, 4, 2]
    assert (events[-1].step, events[-1].stopped) == (4, False)


def test_a_handler_sees_the_weights_after_exactly_its_batch():
    seen = {}

    def handler(event):
        if isinstance(event, EndIteration) and event.step in (1, 23, 24, 61):
            assert isinstance(event.parameters, LazyParameterPool)
            assert isinstance(event.paramters, IParameterPool)
            seen[event.step] = dict(event.parameters)

    assert_identical(train(handler), train(None))
    for step in (1, 23, 24, 61):
        assert_close(seen[step], after(step))


@pytest.mark.parametrize("way", ["assign", "in place", "outer pool", "next event"])
def test_a_handlers_write_reaches_the_next_batch(way):
    topology, pool = regression()
    kind, shift = (BeginIteration, 1) if way == "next event" else (EndIteration, 0)

    def handler(event):
        if isinstance(event, kind) and event.step - shift in (21, 70 - shift):
            if way == "in place":
                event.parameters.get_parameter(W, ParameterFlag.READ_WRITE)[0] = 2
            else:
                target = pool if way == "outer pool" else event.parameters
                target[W] = np.vstack([np.full(3, 2), target[W][1:]])

    def edit(step, weights):
        if step in (21, 70 - shift):
            weights[W][0] = 2

    assert_close(train(handler, model=(topology, pool)), after(70, after_batch=edit))


def test_a_kept_event_gives_its_own_figures_and_never_newer_weights():
    events, costs, pools = [], [], []

    def handler(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            pools.append(event.parameters)

    train(handler)
    train(events.append)
    batches = [event for event in events if isinstance(event, EndIteration)]
    assert [event.cost for event in batches] == costs
    assert type(costs[0]) is float
    for use in (
        lambda: batches[0].parameters,
        lambda: pools[0][W],
        lambda: pools[0].get_parameter(B),
    ):
        with pytest.raises(StaleEventError, match=r"dict\(event.parameters\)"):
            use()


def test_stopping_ends_at_that_batch_and_a_later_call_goes_on_from_it():
    events, closed = [], []

    def reader():
        try:
            yield from SAMPLES
        finally:
            closed.append(True)

    def stop(event):
        if isinstance(event, EndIteration) and event.step == 27:
            raise StopTraining

    model, trainer = regression(), SGDTrainer(momentum)
    assert_close(train([stop, events.append], reader, model, trainer, num_passes=3), after(27))
    assert [type(event) for event in events[-2:]] == [EndIteration, EndTraining]
    assert (events[-1].step, events[-1].stopped, closed) == (27, True, [True])
    assert_close(train(None, SAMPLES[4 * 27 :], model, trainer), after(70))


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_a_handlers_error_passes_through_and_the_pool_keeps_that_batch(error):
    def handler(event):
        if isinstance(event, EndIteration) and event.step == 27:
            raise error("mine")

    model = regression()
    with pytest.raises(error, match="mine") as caught:
        train(handler, model=model)
    assert caught.traceback[-1].name == "handler"
    assert_close(model[1], after(27))


def test_a_readers_error_comes_after_every_batch_before_it():
    def reader():
        yield from SAMPLES[: 4 * 27 + 2]
        raise OSError("mine")

    model, events = regression(), []
    with pytest.raises(OSError, match="mine") as caught:
        train(events.append, reader, model)
    assert caught.traceback[-1].name == "reader"
    assert (type(events[-1]), events[-1].step) == (EndIteration, 27)
    assert_close(model[1], after(27))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_weights_change_hands_loses_nothing(monkeypatch, number):
    calls = []

    def interrupted(method):
        def call(*arguments):
            results = method(*arguments)
            calls.append(None)
            if len(calls) == 3:
                os.kill(os.getpid(), number)
            return results

        return call

    monkeypatch.setattr(Dispatcher, "step", interrupted(Dispatcher.step))
    monkeypatch.setattr(Burst, "_run", interrupted(Burst._run))
    model, trainer, events = regression(), SGDTrainer(momentum), []
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(None, model=model, trainer=trainer)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    train(events.append, model=model, trainer=trainer, num_passes=0)
    assert 3 <= events[0].step < 70
    assert_close(model[1], after(events[0].step))


@pytest.mark.parametrize("read_ahead", [0, 3])
def test_reading_ahead_can_be_limited_and_changes_no_result(read_ahead):
    read, ahead = [], set()

    def reader():
        for sample in SAMPLES:
            read.append(sample)
            yield sample

    def handler(event):
        if isinstance(event, EndIteration):
            ahead.add(len(read) // 4 - event.step)

    assert_identical(train(handler, reader, read_ahead=read_ahead), train(None))
    assert max(ahead) in {min(read_ahead, 1), read_ahead}


def test_readers_are_called_once_a_pass_and_know_which():
    seen = []

    def reader(name):
        seen.append((name, readers.current_pass()))
        return iter(SAMPLES[:4])

    model, trainer = regression(), SGDTrainer(momentum)
    for passes in (2, 1):
        options = {"num_passes": passes, "test_data_reader": lambda: reader("test")}
        train(None, lambda: reader("train"), model, trainer, **options)
    assert seen == [pair for n in range(3) for pair in (("train", n), ("test", 0))]
    assert readers.current_pass() is None


def test_looking_and_changing_rates_at_random_changes_no_bit():
    def run(looks):
        rule, random, costs = optimizer.Adam(0.01), np.random.default_rng(0), []
        topology, pool = classifier(dropout=0.2, normalize=True)

        def handler(event):
            if isinstance(event, EndIteration):
                costs.append(event.cost)
                draw = random.random()
                if draw < 0.03:
                    rule.learning_rate *= 0.9
                if looks(draw):
                    assert np.isfinite(pool[W]).all()

        train(handler, classifier_samples(402), (topology, pool), SGDTrainer(rule), num_passes=2)
        return {**pool, "costs": costs}

    always = run(lambda draw: True)
    assert_identical(run(lambda draw: False), always)
    assert_identical(run(lambda draw: draw > 0.9), always)


def test_the_bar_shows_each_pass_and_only_when_wanted(capsys):
    train(None)
    assert capsys.readouterr().err == ""
    train(None, num_passes=2, test_data_reader=SAMPLES, progress=True)
    lines = [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n")]
    assert [line[:8] for line in lines] == ["pass 1/2", "pass 2/2", ""]
    assert "| test cost" in lines[1]


def test_the_bar_appears_on_a_terminal_and_ends_its_line_on_an_error(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with pytest.raises(ZeroDivisionError):
        train(lambda event: isinstance(event, EndIteration) and 1 / 0)
    assert "pass 1/1" in terminal.getvalue()
    assert terminal.getvalue().endswith("\n")

    train(handlers.ProgressBar(file=(own := io.StringIO())))
    assert "pass 1/1" in own.getvalue()
    assert terminal.getvalue().count("\n") == 1


def test_a_handlers_print_clears_the_bar_first(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr("sys.stdout", terminal)
    train(lambda event: isinstance(event, EndIteration) and print("batch", event.step), SAMPLES[:8])
    shown = [line.split("\r")[-1] for line in terminal.getvalue().split("\n")]
    assert shown[:2] == ["batch 1", "batch 2"]
    assert sys.stdout is terminal
