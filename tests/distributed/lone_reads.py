"""Scenarios in which one process reads weights, whatever the others are doing."""

import gc
import itertools
import socket
import time
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock import parameters
from oarlock.distributed import ProcessError, is_root, peers, rank, side_channel, world_size
from oarlock.distributed.exchange import Exchange
from oarlock.distributed.processes import WORLD
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import (
    BeginIteration,
    BeginTraining,
    EndIteration,
    EndTraining,
    SGDTrainer,
    optimizer,
)
from oarlock.trainer.events import session_at
from oarlock.trainer.runtime import mesh_program
from oarlock.trainer.runtime.dispatch import Dispatcher
from oarlock.trainer.step.state import NewRows
from tests.distributed import cases
from tests.distributed.cases import assert_same_weights
from tests.distributed.lone import (
    BEGIN,
    END,
    IS_LAST,
    PLACES,
    RUN,
    SAMPLES,
    SCENARIOS,
    TOPOLOGY,
    W,
    assert_sound,
    averaged,
    collective,
    fill,
    overwrite,
    read,
    scenario,
    train,
    wait_for,
    wait_until_begun,
    wanted,
)
from tests.distributed.quiet import at, fail, stop, voted_down


@scenario
def a_read_works_while_the_others_are_in_a_jitted_collective():
    total = collective(jax.devices())

    def meet(event=None):
        assert total() == jax.device_count()

    for shards in True, False:
        for place in PLACES:
            with voted_down() as votes:
                pool = train(
                    at(*place, is_root(), read), at(*place, True, meet), shard_weights=shards
                )
            assert votes.call_count == 0
            if IS_LAST:
                assert_sound(pool)
            meet()
    assert_sound(train(at(*END, IS_LAST, read), at(*BEGIN, True, meet)))
    train(at(EndTraining, 8, is_root(), read), at(EndTraining, 8, True, meet))


@scenario
def a_read_works_while_the_others_have_only_queued_a_collective():
    def read_late(event):
        # By then the others have queued the next step behind it.
        time.sleep(0.5)
        read(event)

    for devices in jax.devices(), jax.devices()[:: jax.local_device_count()]:
        total, sums = collective(devices, 100_000), []
        total().block_until_ready()
        start = at(*END, True, lambda _, total=total, sums=sums: sums.append(total()))
        assert_sound(train(at(*END, is_root(), read_late), start))
        assert (np.asarray(sums[0]) == len(devices)).all()


@scenario
def a_read_works_while_the_others_wait_in_plain_python():
    def read_and_tell(event):
        read(event)
        Path(f"read-{event.step}").touch()

    for place in END, BEGIN:
        waits = at(*place, not is_root(), lambda event: wait_for(f"read-{event.step}"))
        pool = train(at(*place, is_root(), read_and_tell), waits)
    if is_root():
        assert_sound(pool)
        Path("read-last").touch()
    wait_for("read-last")


@scenario
def a_read_works_while_one_is_in_the_step_and_another_waits_for_the_reader():
    def read_and_tell(event):
        wait_until_begun(1)
        read(event)
        Path(f"third-{event.step}").touch()

    for place in END, BEGIN:
        waits = at(*place, rank() == 2, lambda event: wait_for(f"third-{event.step}"))
        with voted_down() as votes:
            assert_sound(train(at(*place, is_root(), read_and_tell), waits))
        assert votes.call_count == 0


@scenario
def a_read_after_a_test_in_all_has_the_shards_of_an_array_that_is_still_lent():
    def look(event):
        assert (event.parameters[W] == 0.25).all()

    for step in 1, 5:
        test = at(BeginIteration, step + 1, True, lambda event: event.test(SAMPLES[:6]))
        train(at(EndIteration, step, IS_LAST, fill), test, at(BeginIteration, step + 1, True, look))


@scenario
def all_quiet_processes_read_the_sharded_state_of_the_optimizer():
    def run(**where):
        states = []
        look = at(
            *END, True, lambda _: states.append(RUN.trainer.optimizer_state(TOPOLOGY, RUN.pool))
        )
        train(look, **where)
        return {name: state[0] for name, state in states[0].items()}

    assert_same_weights(run(), run(devices=1, shard_weights=False))


@scenario
def all_read_at_every_event_and_in_the_reader_and_the_schedule():
    def samples():
        for sample in SAMPLES:
            assert not is_root() or np.isfinite(RUN.pool[W]).all()
            yield sample

    def rate(step):
        if IS_LAST and step == 6:
            assert_same_weights(dict(RUN.pool), wanted()[5][0])
        return 0.1

    assert_sound(train(samples=samples, rate=rate))
    assert_sound(train(lambda it: isinstance(it, BeginIteration | EndIteration) and read(it)))
    assert_sound(train(at(*END, True, read), at(*BEGIN, True, read)))


@scenario
def a_read_has_what_a_slower_process_writes_at_the_event_before():
    def write(event):
        time.sleep(0.3)
        event.parameters[W] = np.full((16, 48), 0.25)

    seen = []
    look = at(*BEGIN, is_root(), lambda event: seen.append(event.parameters[W]))
    for shards in True, False:
        train(at(*END, IS_LAST, write), look, shard_weights=shards)
    assert len(seen) == 2 * is_root() and all((each == 0.25).all() for each in seen)


@scenario
def a_read_waits_for_a_slower_process_to_resume():
    def slowly(array, sharding):
        time.sleep(0.05 * IS_LAST)
        return placed(array, sharding)

    train(at(*END, True, stop), checkpoint="slow")
    placed = parameters.store.placed
    with mock.patch.object(parameters.store, "placed", slowly):
        assert_sound(train(at(BeginTraining, 5, is_root(), read), checkpoint="slow"))


@scenario
def a_read_in_the_schedule_has_what_a_slower_process_writes_at_the_event_before():
    def write(event):
        time.sleep(0.3)
        overwrite()

    def rate(step):
        if step == 6 and is_root():
            seen.append(RUN.pool[W])
        return 0.1

    seen = []
    for place, shards in itertools.product((END, BEGIN), (True, False)):
        train(at(*place, IS_LAST, write), rate=rate, shard_weights=shards)
    assert len(seen) == 4 * is_root() and all((each == 0.25).all() for each in seen)


@scenario
def a_read_works_after_what_a_second_process_has_done_while_a_third_waits_for_the_reader():
    def test(event):
        event.test(SAMPLES[:6])

    def look(folder):
        seen.append(RUN.pool[W])
        Path(f"{folder}.read").touch()

    def rate(step):
        if step == 6 and is_root():
            look("schedule")
        return 0.1

    for act in overwrite, test, stop:
        seen, name = [], act.__name__
        train(
            at(*END, rank() == 1, act),
            at(*BEGIN, is_root(), lambda _, name=name: look(name)),
            at(*BEGIN, IS_LAST, lambda _, name=name: wait_for(f"{name}.read")),
        )
        if is_root():
            expected = 0.25 if act is overwrite else wanted()[5][0][W]
            np.testing.assert_allclose(seen[0], expected, atol=1e-5)
    seen = []

    def waiting_rate(step):
        if step == 6 and IS_LAST:
            wait_for("schedule.read")
        return rate(step)

    train(at(*BEGIN, rank() == 1, overwrite), rate=waiting_rate)
    assert len(seen) == is_root() and all((each == 0.25).all() for each in seen)


@scenario
def a_read_waits_twenty_minutes_for_the_handlers_of_the_event_before():
    minutes = itertools.count(step=2)

    def clock():
        if (now := next(minutes)) > 24:
            Path("waited").touch()
        return 60 * min(now, 24)

    def wait(event):
        with mock.patch.object(peers, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep)):
            read(event)

    slow = at(*END, IS_LAST, lambda _: wait_for("waited"))
    assert_sound(train(at(*BEGIN, is_root(), wait), slow))


@scenario
def the_root_reads_two_pools_and_averages_after_the_others_have_let_go():
    def main():
        first, second, trainer = train(), train(), RUN.trainer
        trainer.train(SAMPLES, TOPOLOGY, second, num_passes=0)
        del RUN.pool, RUN.trainer
        if is_root():
            wait_for("returned")
            assert_sound(first)
            assert_same_weights(dict(trainer.averaged(TOPOLOGY, second)), wanted()[8][1])

    main()
    gc.collect()
    Path("returned").touch()


@scenario
def a_read_has_nothing_of_what_another_process_has_trained_alone():
    pool = train()
    if IS_LAST:
        SGDTrainer(optimizer.Momentum(0.1), devices=1).train(SAMPLES[:6], TOPOLOGY, pool)
    sync_global_devices("trained")
    if not IS_LAST:
        assert_sound(pool)


@scenario
def a_pool_that_one_process_has_replaced_reads_nothing_of_later_steps():
    old = train()
    pool = parameters.create(TOPOLOGY) if is_root() else old
    trainer = SGDTrainer(optimizer.Momentum(0.1, 0.5), ema=0.5, devices="all", shard_weights=True)
    trainer.train(SAMPLES, TOPOLOGY, pool, batch_size=6)
    assert_sound(pool)
    if is_root():
        with pytest.raises(ProcessError, match="no longer has its pool"):
            old[W]


@scenario
def a_pool_keeps_nothing_of_the_trainer_after_an_error():
    def note(event):
        read(event)
        sessions.add(session_at(event))

    sessions = weakref.WeakSet()
    with pytest.raises(ZeroDivisionError):
        train(at(*END, True, note), at(*END, True, fail))
    assert len(sessions) == 1
    del RUN.trainer
    gc.collect()
    assert not sessions


@scenario
def a_read_works_while_another_process_cuts_its_loan_into_shards():
    def slowly(array, sharding):
        if isinstance(array, np.ndarray) and array.shape == (16, 48):
            Path("cutting").touch()
            wait_for("read-meanwhile")
        return placed(array, sharding)

    def borrow(event):
        event.parameters.get_parameter(W)
        patches.enter_context(mock.patch.object(parameters.store, "placed", slowly))

    def rate(step):
        if step == 2 and is_root():
            wait_for("cutting")
            try:
                assert_same_weights(dict(RUN.pool), wanted()[1][0])
            finally:
                Path("read-meanwhile").touch()
        return 0.1

    placed = parameters.store.placed
    with ExitStack() as patches:
        assert_sound(train(at(BeginIteration, 2, IS_LAST, borrow), rate=rate))


@scenario
def another_thread_reads_whole_averages_while_a_write_is_announced():
    def step(*arguments, offers=True):
        results = plain(*arguments, offers)
        if not offers:
            reads.append(threads.submit(averaged))
            futures.wait(reads, 0.2)
        return results

    plain, reads = Dispatcher.step, []
    with ThreadPoolExecutor() as threads, mock.patch.object(Dispatcher, "step", step):
        collect = at(*BEGIN, True, lambda _: futures.wait(reads))
        train(at(*END, True, overwrite), collect, shard_weights=False)
    assert_same_weights(reads[0].result(), wanted()[5][1])


@scenario
def other_threads_and_dropped_pools_are_refused():
    def on_a_thread(event):
        with ThreadPoolExecutor() as threads, pytest.raises(ProcessError, match="thread that"):
            threads.submit(event.parameters.__getitem__, W).result()
        read(event)

    pools = [train(at(*END, is_root(), on_a_thread)), train()]
    if not is_root():
        del pools[0]
        gc.collect()
    pools.append(train())
    if is_root():
        with pytest.raises(ProcessError, match="process . no longer has its pool"):
            pools[0][W]
    assert_sound(pools[-1])


@scenario
def all_read_though_the_first_has_freed_its_shards_since():
    pool = train()
    if not is_root():
        wait_for("freed")
    assert_sound(pool)
    pool.free(list(pool))
    Path("freed").touch()


@scenario
def undisturbed_steps_on_sharded_weights_ask_nothing():
    counts = []
    with (
        mock.patch.object(Exchange, "_send", autospec=True, side_effect=Exchange._send) as send,
        mock.patch.object(side_channel, "ask", side_effect=AssertionError),
    ):
        train(lambda event: isinstance(event, EndIteration) and counts.append(send.call_count))
    assert counts[2] == counts[-1] > 0


@scenario
def a_table_that_is_updated_by_rows_stays_in_place_and_goes_quiet():
    ids, name = layer.data("ids", data_type.integer_value(600)), "_table.w0"
    rows = layer.fc(layer.embedding(ids, 2 * world_size(), name="table"), 1, name="out")
    model = parse_network(layer.square_error_cost(rows, layer.data("y", data_type.dense_vector(1))))
    samples = [(7 * at % 12 * 50 + at // 30, [at % 3]) for at in range(72)]
    samples[14] = 599, [1e30]

    def run(rule, **where):
        pool, reads, addresses, sends = parameters.create(model), [], set(), []
        is_sharded = "shard_weights" in where

        def handle(event):
            if not isinstance(event, EndIteration):
                return
            sends.append(send.call_count)
            if is_sharded:
                table = store_of(pool).offered[0][name]
                addresses.add(table.addressable_data(0).unsafe_buffer_pointer())
            if IS_LAST and event.step in (6, 7):
                # By then the others have begun the next step.
                time.sleep(0.1)
                reads.append(pool[name])
            if (IS_LAST or not is_sharded) and event.step == 10:
                pool["_out.wbias"] = [[1]]

        with mock.patch.object(
            Exchange, "_send", autospec=True, side_effect=Exchange._send
        ) as send:
            SGDTrainer(rule, skip_nonfinite=1, **where).train(
                samples, model, pool, 1, None, handle, 6
            )
        assert sends[5] == sends[9] and len(addresses) <= 1
        return dict(enumerate(reads)) | dict(pool)

    devices = np.array(jax.devices())
    for rule in optimizer.Momentum(0.1, 0), optimizer.AdaGrad(0.1):
        alone = run(rule, devices=1)
        for axis, spec in ("model", P("model")), ("data", P("data")), ("data", P(None, "data")):
            found = run(rule, devices=Mesh(devices, axis), shard_weights={name: spec})
            assert_same_weights(found, alone)
            sharding = NamedSharding(Mesh(devices, axis), spec)
            table = jax.ShapeDtypeStruct(alone[name].shape, "f", sharding=sharding)
            new = NewRows(np.arange(6), alone[name][:6], isinstance(rule, optimizer.Momentum))
            text = mesh_program._putting_in(sharding).lower(new, table).compile().as_text()
            assert "scatter" in text and "channel_id" not in text


@scenario
def the_side_channel_answers_only_with_the_token():
    pool = train()
    host, port, token = WORLD.peers.addresses[rank()]
    with pytest.raises(ConnectionError):
        side_channel.ask((host, port, "0" * len(token)), ["written", [0, 0, 0]])
    with socket.create_connection((host, port), 30) as stray:
        stray.sendall(b"GET / HTTP/1.0\r\n")
        assert stray.recv(1) == b""
    assert_sound(pool)


if __name__ == "__main__":
    cases.play(SCENARIOS)
