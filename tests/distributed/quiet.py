"""Scenarios for processes that have gone quiet, and so make no exchange between their steps."""

import os
import shutil
import signal
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import (
    broadcast_one_to_all,
    process_allgather,
    sync_global_devices,
)
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock import parameters, readers
from oarlock.compat.caffe import rules as caffe_rules
from oarlock.compat.paddle import optimizer as paddle_optimizer
from oarlock.distributed import ProcessError, is_root, rank, world_size
from oarlock.distributed.exchange import Exchange
from oarlock.parameters.checkpoints import list_checkpoints
from oarlock.proto.caffe_pb2 import SolverParameter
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
from oarlock.trainer.runtime.lockstep import Lockstep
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


def write(event):
    event.parameters[B] = [7, 7, 7]


def add(event):
    event.parameters[B] = event.parameters[B] + 1


def fail(event):
    return 1 / 0


def terminate(event):
    os.kill(os.getpid(), signal.SIGTERM)


def events_of(*acts, **arguments):
    """The weights, and every event that this process has had."""
    events = []

    def handle(event):
        events.append((type(event).__name__, event.step, getattr(event, "cost", 0)))
        for act in acts:
            act(event)

    return train(handle, **arguments)[0], events


def assert_same_events(found, wanted):
    models.assert_close(found[0], wanted[0])
    assert [each[:2] for each in found[1]] == [each[:2] for each in wanted[1]]
    assert [it[2] for it in found[1]] == pytest.approx([it[2] for it in wanted[1]], rel=1e-4)


ALONE = {"devices": 1}


@contextmanager
def voted_down():
    """Counts the steps that this process joins only to vote against them."""
    votes, voting = mock.Mock(), Lockstep._voting

    def counting(self, mine):
        if not mine:
            votes()
        return voting(self, mine)

    with mock.patch.object(Lockstep, "_voting", counting):
        yield votes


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
def all_have_the_events_of_one_process_whoever_stops_or_writes():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    for number, (kind, act, late_kind, late_step) in enumerate(
        [
            (EndIteration, stop, BeginIteration, 8),
            (BeginIteration, stop, BeginIteration, 7),
            (EndIteration, terminate, BeginIteration, 8),
            (BeginIteration, terminate, BeginIteration, 7),
            (EndIteration, write, EndIteration, 7),
            (BeginIteration, write, BeginIteration, 7),
        ]
    ):
        for name, here in {"all": True, "root": is_root(), "others": not is_root()}.items():
            # The clock has the root say after each batch whether to save.
            saves = [Checkpoints(f"same-{number}-{name}-{it}", minutes=60) for it in ("", rank())]
            found = events_of(at(kind, 7, here, act), checkpoint=saves[0])
            place = (kind, 7) if name == "all" else (late_kind, late_step)
            wanted = events_of(at(*place, True, act), options=ALONE, checkpoint=saves[1])
            assert_same_events(found, wanted)
    signal.signal(signal.SIGTERM, before)


@scenario
def a_signal_that_comes_with_a_save_by_the_clock_stops_all_at_one_step():
    # With no handler, the exchange on that save is the only one that is made late.
    clock, before = SimpleNamespace(time=0), signal.signal(signal.SIGTERM, lambda *_: None)

    def rate(step):
        clock.time = 61 * (step >= 7)
        return 0.05

    def now():
        if clock.time and is_root():
            terminate(None)
        return clock.time

    trainer = SGDTrainer(optimizer.Momentum(rate, 0.5), devices="all")
    saves, (topology, pool) = Checkpoints("both", None, None, minutes=1), models.regression()
    with mock.patch.object(checkpointer, "time", SimpleNamespace(monotonic=now)):
        trainer.train(SAMPLES, topology, pool, batch_size=6, checkpoint=saves, progress=False)
    signal.signal(signal.SIGTERM, before)
    models.assert_close(pool, train(samples=SAMPLES[:48])[0])


def own_program(event):
    mesh = Mesh(np.array(jax.devices()), ("all",))
    ones = np.ones(jax.local_device_count())
    ones = jax.make_array_from_process_local_data(NamedSharding(mesh, P("all")), ones)
    assert jax.jit(jax.numpy.sum, out_shardings=NamedSharding(mesh, P()))(ones) == mesh.size


def own_gather(event):
    assert process_allgather(np.int32(rank())).tolist() == list(range(world_size()))


def own_broadcast(event):
    assert broadcast_one_to_all(np.int32(rank() + 5)) == 5


@scenario
def a_collective_of_the_users_follows_what_one_quiet_process_has_done():
    def read(event):
        assert np.isfinite(event.parameters[B]).all()

    end, begin = (EndIteration, 7), (BeginIteration, 8)
    for act, first, second, alone in [
        (write, end, end, end),
        (write, end, begin, end),
        (write, begin, begin, begin),
        (read, begin, begin, begin),
        (stop, end, begin, begin),
    ]:
        wanted = events_of(at(*alone, True, act), options=ALONE)
        for collective in own_gather, own_broadcast, own_program:
            found = events_of(at(*first, is_root(), act), at(*second, True, collective))
            assert_same_events(found, wanted)
    test = at(*end, is_root(), lambda event: event.test(SAMPLES))
    models.assert_identical(events_of(test, at(*end, True, own_gather))[0], train()[0])


@scenario
def a_collective_of_the_users_that_one_process_misses_is_refused():
    for step in 1, 7:
        barrier = at(EndIteration, step, True, lambda _: sync_global_devices("missed"))
        with pytest.raises(ProcessError, match="collective of your own.* raise only after it"):
            events_of(at(EndIteration, step, is_root(), stop), barrier)
        with pytest.raises((ZeroDivisionError, ProcessError), match="by zero"):
            events_of(at(EndIteration, step, is_root(), fail), barrier)


@scenario
def a_collective_at_every_batch_wastes_no_step():
    with voted_down() as votes:
        train(lambda event: isinstance(event, BeginIteration) and own_gather(event))
    assert votes.call_count == 0


@scenario
def a_write_in_one_quiet_process_is_seen_at_the_next_event_of_all():
    def run(here, **options):
        seen = []
        read = at(BeginIteration, 8, True, lambda event: seen.append(event.parameters[B]))
        weights = events_of(at(EndIteration, 7, here, write), read, options=options)[0]
        assert seen[0].tolist() == [[7, 7, 7]]
        return weights

    models.assert_close(run(not is_root()), run(True, devices=1))


@scenario
def a_lone_test_has_the_write_before_it_and_keeps_the_write_after_it():
    def run(writes, tests, **options):
        def test(event):
            costs.append(event.test(SAMPLES[:6]).cost)
            add(event)

        acts = at(EndIteration, 7, writes, write), at(BeginIteration, 8, tests, test)
        return events_of(*acts, options=options)[0]

    costs = []
    models.assert_close(run(not is_root(), is_root()), run(True, True, devices=1))
    assert costs[0] == pytest.approx(costs[-1], rel=1e-4)


@scenario
def the_quiet_root_saves_weights_while_the_others_are_at_a_barrier():
    def save(event):
        if is_root():
            event.parameters.save("read.safetensors")
        sync_global_devices("saved")

    models.assert_identical(train(at(EndIteration, 7, True, save))[0], train()[0])
    models.assert_identical(parameters.load("read.safetensors"), train(samples=SAMPLES[:42])[0])


@scenario
def a_quiet_process_reads_and_then_writes():
    def write_and_fail(event):
        add(event)
        raise ZeroDivisionError

    wanted = train(at(EndIteration, 7, True, add), options={"devices": 1})[0]
    models.assert_close(train(at(EndIteration, 7, not is_root(), add))[0], wanted)
    with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
        train(at(EndIteration, 7, is_root(), write_and_fail), checkpoint="written")
    models.assert_identical(parameters.load("written"), train(samples=SAMPLES[:42])[0])


@scenario
def a_write_at_the_event_after_a_lone_stop_counts_once_on_a_resume():
    writes = at(BeginIteration, 8, not is_root(), write)
    events_of(at(EndIteration, 7, is_root(), stop), writes, checkpoint="owed")
    models.assert_identical(events_of(writes, checkpoint="owed")[0], events_of(writes)[0])


@scenario
def an_error_or_a_signal_in_one_quiet_process_is_saved_exactly():
    whole = train()[0]
    for number, here in enumerate([is_root(), not is_root()]):
        with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
            train(at(EndIteration, 7, here, fail), checkpoint=f"error-{number}")
        models.assert_identical(train(checkpoint=f"error-{number}")[0], whole)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    assert train(at(EndIteration, 7, not is_root(), terminate), checkpoint="term")[1][-1] == 8
    signal.signal(signal.SIGTERM, before)
    models.assert_identical(parameters.load("term"), train(samples=SAMPLES[:48])[0])


class Counter:
    """Draws at the end of step 7, and counts every event of a batch."""

    def __init__(self):
        self.seen = []

    def __call__(self, event):
        if isinstance(event, BeginIteration | EndIteration):
            draw = np.random.rand() if len(self.seen) == 13 else 0
            self.seen.append([type(event).__name__, event.step, draw])

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@scenario
def a_resume_sends_the_event_again_that_one_quiet_process_has_failed_in():
    def run(*acts, **arguments):
        np.random.seed(0)
        topology, pool, counter = *models.regression(), Counter()
        SGDTrainer(optimizer.Momentum(0.05, 0.5), devices="all").train(
            SAMPLES, topology, pool, 1, None, [counter, *acts], 6, **arguments
        )
        return dict(pool), counter.seen

    places = (EndIteration, 7), (BeginIteration, 8)
    for number, (failing, writing) in enumerate([(0, 1), (1, 1), (1, 0), (1, None)]):
        for first, second in product(places, places):
            saves = Checkpoints(f"again-{number}-{first[1]}-{second[1]}", minutes=60)
            writes = at(*second, rank() == writing, add)
            # The others then get as far as they can.
            fails = at(*first, rank() == failing, lambda _: time.sleep(0.05) or 1 / 0)
            with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
                run(fails, writes, checkpoint=saves)
            found, wanted = run(lambda _: None, writes, checkpoint=saves), run(writes)
            models.assert_identical(found[0], wanted[0])
            assert found[1] == wanted[1]


@scenario
def a_lone_stop_outlives_errors_at_the_event_that_follows_it():
    for number, here in enumerate([is_root(), not is_root()]):
        stops, fails = at(EndIteration, 7, here, stop), at(BeginIteration, 8, here, fail)
        for _ in range(2):
            with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 7"):
                events_of(stops, fails, checkpoint=f"owing-{number}")
        weights, events = events_of(stops, checkpoint=f"owing-{number}")
        assert [each[:2] for each in events[-2:]] == [("BeginIteration", 8), ("EndTraining", 7)]
        models.assert_identical(weights, train(samples=SAMPLES[:42])[0])
        models.assert_identical(train(checkpoint=f"owing-{number}")[0], train()[0])


@scenario
def no_checkpoint_skips_an_event_that_the_quiet_root_cannot_undo():
    fails = at(EndIteration, 7, not is_root(), fail)
    with pytest.raises((ZeroDivisionError, ProcessError), match="No exact checkpoint"):
        events_of(handlers.History(), fails, checkpoint="history")
    rescued = parameters.load("history/rescued-step-7.safetensors")
    models.assert_identical(rescued, train(samples=SAMPLES[:42])[0])


@scenario
def the_rules_of_caffe_and_paddle_go_quiet():
    solver = SolverParameter(type="Adam", momentum=0.5)
    for make in (
        lambda: caffe_rules.Optimizer(solver, 0.05, {}),
        lambda: paddle_optimizer.Adam(learning_rate=0.05),
    ):
        results = []
        for devices, here in ("all", not is_root()), (1, True):
            topology, pool = models.regression()
            trainer, stops = SGDTrainer(make(), devices=devices), at(BeginIteration, 7, here, stop)
            with voted_down() as votes:
                trainer.train(SAMPLES, topology, pool, 1, None, stops, 6)
            assert votes.call_count == (devices == "all" and here)
            trainer.train(SAMPLES, topology, pool, batch_size=6)
            results.append(pool)
        models.assert_close(*results)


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
    assert steps == ["7", "12"]


def resumed_from_first(folder, run):
    if is_root():
        for later in list_checkpoints(Path(folder))[1:]:
            shutil.rmtree(later)
    sync_global_devices("removed")
    return run()


@scenario
def a_late_save_holds_the_run_as_it_was_at_the_end_of_its_batch():
    def rate(step):
        now.time = 61 * (step >= 7)
        if step == 8:
            now.pool[B] += 1
        return 0.05 * np.random.rand()

    def slow_down(event):
        np.random.rand()
        now.rule.momentum /= 2

    def run(acts, **arguments):
        np.random.seed(0)
        (topology, now.pool), now.time = models.regression(), 0
        now.rule, counter = optimizer.Momentum(rate, 0.5), Counter()
        SGDTrainer(now.rule, devices="all").train(
            SAMPLES, topology, now.pool, 1, None, acts and [counter, *acts], 6, **arguments
        )
        return dict(now.pool), counter.seen

    now, begin = SimpleNamespace(), (BeginIteration, 8)
    for number, acts in enumerate(
        [None, [at(*begin, True, slow_down)], *([at(*begin, rank() == it, add)] for it in (0, 1))]
    ):
        saves, whole = Checkpoints(f"late-{number}", None, None, minutes=1), run(acts)
        with mock.patch.object(checkpointer, "time", SimpleNamespace(monotonic=lambda: now.time)):
            first = run(acts, checkpoint=saves, progress=False)
        assert list_checkpoints(Path(saves.folder))[0].name.endswith("-7")
        for found in first, resumed_from_first(saves.folder, partial(run, acts, checkpoint=saves)):
            models.assert_identical(found[0], whole[0])
            assert found[1] == whole[1]


@scenario
def a_schedule_writes_nothing_for_the_step_that_a_lone_stop_prevents():
    def rate(step):
        if step == 8:
            now.pool[B] += 1
        return 0.05

    def run(handler, **arguments):
        topology, now.pool = models.regression()
        SGDTrainer(optimizer.Momentum(rate, 0.5), devices="all").train(
            SAMPLES, topology, now.pool, 1, None, handler, 6, **arguments
        )
        return dict(now.pool)

    now = SimpleNamespace()
    stopped = run(at(EndIteration, 7, not is_root(), stop), checkpoint="unplanned")
    models.assert_identical(stopped, train(samples=SAMPLES[:42])[0])
    models.assert_identical(run(lambda _: None, checkpoint="unplanned"), run(None))


@scenario
def a_lone_write_reaches_all_though_the_next_event_fails_and_nothing_is_saved():
    topology, pool = models.regression()
    acts = [at(EndIteration, 7, not is_root(), write), at(BeginIteration, 8, is_root(), fail)]
    with pytest.raises((ZeroDivisionError, ProcessError), match="by zero"):
        SGDTrainer(optimizer.Momentum(0.05), devices="all").train(
            SAMPLES, topology, pool, 1, None, acts, 6
        )
    assert pool[B].tolist() == [[7, 7, 7]]


@scenario
def the_quiet_root_keeps_the_best_of_its_own_tests_whatever_the_next_event_does():
    def borrow(event):
        event.parameters.get_parameter(B)

    tested = train(samples=SAMPLES[:42])[0]
    for act, name in product((id, add, borrow, stop, fail), ("all", "root", "others")):
        here = name == "all" or is_root() == (name == "root")
        saves = Checkpoints(f"best-{act.__name__}-{name}", None, 1, keep_best=1)
        tests = [handlers.EvaluateEvery(7, SAMPLES[:6])] * is_root()
        with pytest.raises((ZeroDivisionError, ProcessError)) if act is fail else nullcontext():
            events_of(*tests, at(BeginIteration, 8, here, act), checkpoint=saves)
        models.assert_identical(parameters.load(saves.best()[0]), tested)
    for act in borrow, add:
        saves = Checkpoints(f"best-after-{act.__name__}", None, 1, keep_best=1)
        events_of(at(EndIteration, 7, is_root(), act), *tests, checkpoint=saves)
        assert saves.best()[0].endswith("-7")
