"""Scenarios for processes that have gone quiet, and so make no exchange between their steps."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from jax.experimental import multihost_utils

from oarlock import parameters, readers
from oarlock.distributed import ProcessError, is_root
from oarlock.distributed.exchange import Exchange
from oarlock.parameters.checkpoints import list_checkpoints
from oarlock.trainer import (
    BeginIteration,
    Checkpoints,
    EndIteration,
    SGDTrainer,
    StopTraining,
    handlers,
    optimizer,
)
from oarlock.trainer.checkpoints import checkpointer
from oarlock.trainer.runtime.executor import Executor
from tests.trainer import models
from tests.trainer.models import B

SCENARIOS = {}
SAMPLES = models.regression_samples(6 * 12)


def scenario(function):
    SCENARIOS[function.__name__] = function


def train(handler=None, rate=0.05, samples=SAMPLES, options=None, **arguments):
    """The weights, and the steps whose ends were announced."""
    topology, pool, steps = *models.regression(), []
    note = [lambda event: isinstance(event, EndIteration) and steps.append(event.step)]
    SGDTrainer(optimizer.Momentum(rate, 0.5), **{"devices": "all"} | (options or {})).train(
        samples, topology, pool, 1, None, [*note, *filter(None, [handler])], 6, **arguments
    )
    return dict(pool), steps


def at(kind, step, here, action):
    return lambda event: here and isinstance(event, kind) and event.step == step and action(event)


def stop(event):
    raise StopTraining


def voted_down():
    """Counts the steps that this process joins only to vote against them."""
    return mock.patch.object(
        Executor, "run_for_nothing", autospec=True, side_effect=Executor.run_for_nothing
    )


@scenario
def undisturbed_steps_make_no_exchange():
    history, counts = handlers.History(), {}

    def count(event):
        history(event)
        if isinstance(event, EndIteration):
            counts[event.step] = event.cost, send.call_count

    for samples, options in (SAMPLES, {}), (readers.shard(SAMPLES), {"accumulate": 2, "ema": 0.5}):
        saves = Checkpoints(f"calm-{len(options)}", minutes=60)
        with mock.patch.object(
            Exchange, "_send", autospec=True, side_effect=Exchange._send
        ) as send:
            found = train(
                count, lambda step: 0.05 / step, samples, options, checkpoint=saves, progress=True
            )
        assert counts[4][1] == counts[12][1] > 0
        wanted = train(None, lambda step: 0.05 / step, options=options | {"devices": 1})
        models.assert_close(found[0], wanted[0])


@scenario
def a_stop_in_one_quiet_process_is_exact():
    whole = train()[0]
    for kind, last in (EndIteration, 7), (BeginIteration, 6):
        for number, here in enumerate([is_root(), not is_root()]):
            folder = f"stop-{last}-{number}"
            with voted_down() as votes:
                weights, steps = train(at(kind, 7, here, stop), checkpoint=folder)
            assert votes.call_count == here and steps == list(range(1, last + 1))
            models.assert_identical(weights, train(samples=SAMPLES[: 6 * last])[0])
            weights, steps = train(checkpoint=folder)
            assert steps[0] == last + 1
            models.assert_identical(weights, whole)


@scenario
def a_write_in_one_quiet_process_is_seen_at_the_next_event_of_all():
    def run(here, **options):
        seen = []
        write = at(EndIteration, 7, here, lambda event: event.parameters.__setitem__(B, [7, 7, 7]))
        read = at(BeginIteration, 8, True, lambda event: seen.append(event.parameters[B]))
        weights = train(lambda event: write(event) or read(event), options=options)[0]
        assert seen[0].tolist() == [[7, 7, 7]]
        return weights

    models.assert_close(run(not is_root()), run(True, devices=1))


@scenario
def the_quiet_root_saves_weights_while_the_others_are_at_a_barrier():
    def save(event):
        if is_root():
            event.parameters.save("read.safetensors")
        multihost_utils.sync_global_devices("saved")

    with voted_down() as votes:
        weights = train(at(EndIteration, 7, True, save))[0]
    assert votes.call_count == 0
    models.assert_identical(weights, train()[0])
    models.assert_identical(parameters.load("read.safetensors"), train(samples=SAMPLES[:42])[0])


@scenario
def a_quiet_process_reads_and_then_writes():
    def write(event):
        event.parameters[B] = event.parameters[B] + 1

    def write_and_fail(event):
        write(event)
        raise ZeroDivisionError

    wanted = train(at(EndIteration, 7, True, write), options={"devices": 1})[0]
    models.assert_close(train(at(EndIteration, 7, not is_root(), write))[0], wanted)
    with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
        train(at(EndIteration, 7, is_root(), write_and_fail), checkpoint="written")
    models.assert_identical(parameters.load("written"), train(samples=SAMPLES[:42])[0])


@scenario
def a_quiet_process_that_reads_the_weights_hears_of_a_stop_first():
    def write(event):
        event.parameters[B] += 1

    handler = at(EndIteration, 7, True, stop) if is_root() else at(BeginIteration, 8, True, write)
    models.assert_identical(train(handler)[0], train(samples=SAMPLES[:42])[0])


@scenario
def an_error_or_a_signal_in_one_quiet_process_is_saved_exactly():
    whole = train()[0]
    for number, here in enumerate([is_root(), not is_root()]):
        with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
            train(at(EndIteration, 7, here, lambda _: 1 / 0), checkpoint=f"error-{number}")
        models.assert_identical(train(checkpoint=f"error-{number}")[0], whole)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    send = at(EndIteration, 7, not is_root(), lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert train(send, checkpoint="term")[1][-1] == 7
    signal.signal(signal.SIGTERM, before)
    models.assert_identical(parameters.load("term"), train(samples=SAMPLES[:42])[0])


@scenario
def another_rate_in_one_quiet_process_is_refused():
    with pytest.raises(ProcessError, match="drift apart"):
        train(rate=lambda step: 0.05 + (step == 7) * is_root())


@scenario
def the_clock_asks_quiet_processes_for_a_save():
    now = SimpleNamespace(time=0)
    saves = Checkpoints("timed", None, None, minutes=1)
    with mock.patch.object(checkpointer, "time", SimpleNamespace(monotonic=lambda: now.time)):
        train(at(EndIteration, 7, True, lambda _: setattr(now, "time", 61)), checkpoint=saves)
    steps = [each.name.rpartition("-")[2] for each in list_checkpoints(Path("timed"))]
    assert steps == ["8", "12"]
