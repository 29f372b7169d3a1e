"""Scenarios in which one process writes or borrows weights, or fails."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from oarlock import OutOfMemoryError, parameters
from oarlock.distributed import ProcessError, is_root, rank, world_size
from oarlock.trainer import (
    Checkpoints,
    EndPass,
    EndTraining,
    SGDTrainer,
    optimizer,
)
from oarlock.trainer.handlers import History
from oarlock.trainer.runtime import preflight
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
    add_one,
    assert_sound,
    collective,
    fill,
    overwrite,
    scenario,
    train,
    wanted,
)
from tests.distributed.quiet import at, fail
from tests.trainer.models import OwnPool


@scenario
def a_loan_or_a_write_works_while_the_others_are_in_a_jitted_collective():
    total = collective(jax.devices())

    def meet(event):
        assert total() == jax.device_count()

    def borrow(event):
        np.testing.assert_allclose(event.parameters.get_parameter(W), wanted()[5][0][W], atol=1e-5)

    def edit(event):
        event.parameters.get_parameter(W)[3] += 1

    for shards in True, False:
        for first, second in (END, END), (END, BEGIN), (BEGIN, BEGIN):
            lone = at(*first, is_root(), borrow)
            assert_sound(train(lone, at(*second, True, meet), shard_weights=shards))
        for place, act in itertools.product((END, BEGIN), (edit, overwrite)):
            alone = train(at(*place, True, act), devices=1, shard_weights=False)
            found = train(at(*place, IS_LAST, act), at(*place, True, meet), shard_weights=shards)
            assert_same_weights(dict(found), dict(alone))


@scenario
def a_loan_from_the_event_before_gets_what_another_process_has_written():
    def borrow(event):
        RUN.loan = event.parameters.get_parameter(W)

    def edit(event):
        RUN.loan[0] += 1

    for shards in True, False:
        acts = (END, is_root(), borrow), (END, IS_LAST, overwrite), (BEGIN, is_root(), edit)
        alone = train(*(at(*it, True, act) for it, _, act in acts), devices=1, shard_weights=False)
        found = train(*(at(*it, here, act) for it, here, act in acts), shard_weights=shards)
        assert_same_weights(dict(found), dict(alone))


@scenario
def a_lent_array_is_served_on_another_layout_and_to_a_trainer_with_no_shards():
    pool = train(at(EndTraining, 8, IS_LAST, fill))
    mesh, spec = Mesh(np.array(jax.devices()), "data"), P() if world_size() == 3 else P("data")
    rows = SGDTrainer(optimizer.Momentum(0.1), devices=mesh, shard_weights={W: spec})
    for trainer in RUN.trainer, rows:
        trainer.test(SAMPLES[:6], TOPOLOGY, pool)
        assert (pool[W] == 0.25).all()
    pool = train()
    if IS_LAST:
        for name in pool:
            pool.get_parameter(name)
    SGDTrainer(optimizer.Momentum(0), devices="all").train(SAMPLES, TOPOLOGY, pool, batch_size=6)
    assert_sound(pool)


@scenario
def an_error_after_a_write_and_a_test_in_all_mixes_no_shards():
    def swap(event):
        fill(event) if IS_LAST else overwrite()
        event.test(SAMPLES[:6])
        raise ZeroDivisionError

    borrow = at(*END, IS_LAST, lambda event: event.parameters.get_parameter(W))
    for name, extra, options, path, step in [
        ("exact", [], {}, "", 5),
        ("frozen", [borrow], {"freeze": [W]}, "", 0),
        ("inexact", [History()], {}, "/rescued-step-5.safetensors", 5),
    ]:
        with pytest.raises(ZeroDivisionError):
            train(*extra, at(*BEGIN, True, swap), checkpoint=name, **options)
        assert (RUN.pool[W] == 0.25).all()
        np.testing.assert_allclose(parameters.load(name + path)[W], wanted()[step][0][W], atol=1e-5)


@scenario
def keep_best_ranks_no_sharded_weights_that_were_written_after_their_test():
    def spoil(event):
        fill(event)
        event.test(SAMPLES[:6])

    pool, saves = parameters.create(TOPOLOGY), Checkpoints("spoiled", keep_best=1)
    trainer = SGDTrainer(optimizer.Momentum(0.1), devices="all", shard_weights=True)
    with pytest.warns(UserWarning, match="cannot rank") if is_root() else nullcontext():
        spoils = at(EndPass, 2, True, spoil)
        trainer.train(SAMPLES[:6], TOPOLOGY, pool, 2, SAMPLES[:6], spoils, 6, checkpoint=saves)
    assert [each[-2:] for each in saves.best()] == ["-1"]


@scenario
def a_lone_borrower_serves_the_shards_that_another_trainer_has_cut():
    def test(event):
        other.test(SAMPLES[:6], TOPOLOGY, RUN.pool)

    def slowly(array, sharding):
        time.sleep(0.05 * is_root())
        return placed(array, sharding)

    placed, place = parameters.store.placed, PLACES[1]
    other = SGDTrainer(optimizer.Momentum(0.1), devices="all", shard_weights=True)
    acts = at(*place, True, test), at(*place, IS_LAST, lambda it: it.parameters.get_parameter(W))
    for order in acts, acts[::-1]:
        with mock.patch.object(parameters.store, "placed", slowly):
            assert_sound(train(*order, shard_weights=False))


@scenario
def no_handler_uses_the_pool_after_another_process_has_failed_in_the_event_before():
    def train_more(event):
        SGDTrainer(optimizer.Momentum(0.1), devices=1).train(SAMPLES[:6], TOPOLOGY, RUN.pool)

    saves = Checkpoints("doomed", keep_best=1)
    with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 5"):
        train(at(*END, IS_LAST, fail), at(*BEGIN, is_root(), train_more), checkpoint=saves)
    assert_same_weights(parameters.load("doomed"), wanted()[5][0])


@scenario
def a_lone_write_in_the_schedule_reaches_no_checkpoint():
    with pytest.raises(ProcessError, match="(?s)outside a handler.*No exact checkpoint"):
        train(rate=lambda step: (step == 6 and IS_LAST and overwrite()) or 0.1, checkpoint="stray")
    assert_same_weights(parameters.load("stray/rescued-step-5.safetensors"), wanted()[5][0])


@scenario
def a_test_in_all_refuses_weights_that_one_has_written():
    def test(event):
        return event.test(SAMPLES[:6])

    def refused(event):
        with pytest.raises(ProcessError, match=f"'{W}' differs between the processes"):
            test(event)

    pool = train(at(EndPass, 8, IS_LAST, overwrite), at(EndPass, 8, True, refused))
    assert (pool[W] == 0.25).all()
    pool = train(at(EndPass, 8, True, overwrite), at(EndPass, 8, True, test))
    assert (pool[W] == 0.25).all()
    lend = at(EndPass, 8, IS_LAST, lambda event: event.parameters.get_parameter(W))
    assert_sound(train(lend, at(EndPass, 8, True, test)))
    if is_root():
        overwrite()
    with pytest.raises(ProcessError, match="differs between the processes"):
        RUN.trainer.test(SAMPLES[:6], TOPOLOGY, RUN.pool)


@scenario
def a_write_outside_a_handler_is_refused_unless_all_make_it():
    def in_schedule(here, when):
        return {"rate": lambda step: (step == when and here and overwrite()) or 0.1}

    def in_reader(here):
        def samples():
            yield from SAMPLES[:-6]
            if here:
                overwrite()
            yield from SAMPLES[-6:]

        return {"samples": samples, "read_ahead": 2}

    for shards in True, False:
        for lone in in_schedule(IS_LAST, 2), in_schedule(IS_LAST, 6), in_reader(is_root()):
            with pytest.raises(ProcessError, match=f"written parameter '{W}' outside a handler"):
                train(**lone, shard_weights=shards)
    with pytest.raises(ProcessError, match="differs between the processes"):
        train(**in_schedule(IS_LAST, 1))
    for way in in_schedule(True, 6), in_reader(True):
        assert_same_weights(dict(train(**way)), dict(train(**way, devices=1, shard_weights=False)))


@scenario
def an_edit_in_place_outside_a_handler_is_a_write_and_a_mere_loan_is_none():
    def edited(here, change):
        def rate(step):
            if step == 6 and here:
                time.sleep(0.3 * is_root())
                RUN.pool.get_parameter(W)[...] += change
            return 0.1

        return rate

    for shards in True, False:
        with pytest.raises(ProcessError, match=f"written parameter '{W}' outside a handler"):
            train(rate=edited(IS_LAST, 1), shard_weights=shards)
        assert_sound(train(rate=edited(IS_LAST, 0), shard_weights=shards))
        alone = train(rate=edited(True, 0.1), devices=1, shard_weights=False)
        assert_same_weights(dict(train(rate=edited(True, 0.1), shard_weights=shards)), dict(alone))


@scenario
def a_handler_frees_a_sharded_weight_and_writes_it_anew():
    def renew(event):
        RUN.pool.free([W])
        RUN.pool[W] = np.full((16, 48), 0.1)

    for place in PLACES[1], END:
        alone = dict(train(at(*place, True, renew), devices=1, shard_weights=False))
        for here in True, IS_LAST:
            assert_same_weights(dict(train(at(*place, here, renew))), alone)


@scenario
def a_write_counts_once_on_a_resume_after_an_error():
    last = world_size() - 1
    for number, (written, writer, failed, failer) in enumerate(
        [
            (END, last, BEGIN, 0),
            (END, last, END, last),
            (BEGIN, last, BEGIN, last),
            (END, last, END, 0),
            (END, 0, BEGIN, last),
            (BEGIN, last, END, 0),
            (BEGIN, 0, END, last),
        ]
    ):
        write, folder = at(*written, rank() == writer, add_one), f"once-{number}"
        with pytest.raises((ZeroDivisionError, ProcessError), match="saved at step 5"):
            train(write, at(*failed, rank() == failer, fail), checkpoint=folder)
        alone = train(at(*written, True, add_one), devices=1, shard_weights=False)
        assert_same_weights(dict(train(write, checkpoint=folder)), dict(alone))


@scenario
def a_quiet_process_that_lacks_memory_still_joins_the_step():
    def fill_memory(event):
        patches.enter_context(mock.patch.object(preflight, "_TOO_SMALL_TO_CHECK", 0))
        patches.enter_context(mock.patch.object(preflight, "_lack", return_value="needs more"))

    errors = pytest.raises((OutOfMemoryError, ProcessError), match="(?s)needs more.*at step 5")
    with ExitStack() as patches, errors:
        train(at(*END, IS_LAST, fill_memory), checkpoint="full")
    assert_sound(train(checkpoint="full"))


@scenario
def a_collective_may_come_between_freeing_a_weight_and_writing_it():
    def replace(event):
        if IS_LAST:
            event.parameters.free([W])
        sync_global_devices("freed")
        if IS_LAST:
            overwrite()

    alone = train(at(*END, True, overwrite), devices=1, shard_weights=False)
    assert_same_weights(dict(train(at(*END, True, replace), shard_weights=False)), dict(alone))


@scenario
def a_quiet_handlers_write_on_another_thread_is_refused_unless_all_make_it():
    def write(event):
        with ThreadPoolExecutor() as threads:
            threads.submit(overwrite).result()

    alone = dict(train(at(*END, True, write), devices=1, shard_weights=False))
    for then in id, lambda event: event.parameters[W], lambda _: sync_global_devices("written"):
        with pytest.raises(ProcessError, match=f"written parameter '{W}'.*another thread"):
            train(at(*END, IS_LAST, write), at(*END, True, then))
        assert_same_weights(dict(train(at(*END, True, write), at(*END, True, then))), alone)


@scenario
def a_lone_edit_in_a_pool_of_the_users_reaches_all():
    def trained(here, **where):
        pool = OwnPool(parameters.create(TOPOLOGY))
        edit = at(*END, here, lambda _: pool.arrays[W].fill(0.25))
        SGDTrainer(optimizer.Momentum(0.1), **where).train(
            SAMPLES, TOPOLOGY, pool, 1, None, edit, 6
        )
        return pool.arrays

    found = trained(IS_LAST, devices="all", shard_weights=True)
    assert_same_weights(found, trained(True, devices=1))


if __name__ == "__main__":
    cases.play(SCENARIOS)
