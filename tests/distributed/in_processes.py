"""Scenarios that every process of a launch plays. Each must return the same in all of them."""

import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils

from oarlock import (
    ArgumentError,
    DataError,
    DivergenceError,
    OutOfMemoryError,
    infer,
    parameters,
    readers,
)
from oarlock.distributed import ProcessError, dealing, initialize, is_root, rank, world_size
from oarlock.distributed.exchange import Exchange
from oarlock.parameters.checkpoints import list_checkpoints
from oarlock.trainer import (
    BeginIteration,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.handlers import History
from oarlock.trainer.runtime import preflight
from oarlock.trainer.runtime.lockstep import Lockstep
from tests.distributed import cases, quiet
from tests.distributed.cases import CASES, VECTORS, assert_same_run
from tests.distributed.starting import listening_addresses
from tests.trainer import models
from tests.trainer.models import B, W

initialize()
assert float(jnp.ones(3).sum()) == 3, "A script may use JAX before it makes its trainer."

# So these short runs leave exchanges out, as long ones do.
Lockstep.calm_steps_needed = 2
SCENARIOS = dict(quiet.SCENARIOS)
IS_LAST = rank() == world_size() - 1
SAMPLES = models.regression_samples(26)
RULE = optimizer.Momentum(0.05, momentum=0.5)
# One trainer for most scenarios, so that they share its compiled steps.
TRAINER = SGDTrainer(RULE, devices="all")


def scenario(function):
    SCENARIOS[function.__name__] = function


def by_numpy(samples, after_batch=None, batch_size=4):
    def equation(value, gradient, velocity):
        velocity[:] = 0.5 * velocity + gradient
        value -= 0.05 * velocity

    start = models.regression()[1]
    return models.numpy_training(equation, start, samples, batch_size, after_batch)[0]


def train(reader=SAMPLES, handler=None, pool=None, batch_size=4, **options):
    topology, fresh = models.regression()
    pool = fresh if pool is None else pool
    TRAINER.train(reader, topology, pool, event_handler=handler, batch_size=batch_size, **options)
    return {name: np.array(pool.get_parameter(name)) for name in fresh}


def at_step(step, action, kind=CompleteTrainOneBatch):
    return lambda event: isinstance(event, kind) and event.step == step and action(event)


def throw(error):
    raise error


def equals_one_device(case, checker):
    """The process that checks is alone in compiling the reference."""
    reader = readers.shard(case.samples) if checker % 2 else None
    found = cases.trained(case, reader, devices="all", shard_weights=True)
    if checker % world_size() == rank():
        assert_same_run(found, cases.trained(case, devices=1))
    return found


for number, (name, case) in enumerate(CASES.items()):
    SCENARIOS[name] = partial(equals_one_device, case, number)


@scenario
def a_step_sums_its_gradients_its_metrics_and_the_vote_in_one_all_reduce():
    texts, compiled = [], jax.stages.Lowered.compile

    def noting(lowered):
        texts.append((result := compiled(lowered)).as_text())
        return result

    # The batch is as long as the features are, and as the hidden layer is wide.
    even = cases.Case(partial(cases.dense, width=16), VECTORS[:16] * 2, 16, tested=False)
    with mock.patch.object(jax.stages.Lowered, "compile", noting):
        found = cases.trained(even, devices="all")
        assert_same_run(cases.trained(even, devices="all", shard_weights=True), found)
    # Sharded weights need one more, to say whether all their shards are finite.
    sums = [re.findall(r"= (.*?)(?:\{0\})? all-reduce\(", each) for each in texts]
    assert sums == [["f32[340]"], ["f32[340]", "f32[]"]]
    assert texts[0].count(" all-") == 1
    normalized = even._replace(topology=partial(cases.dense, normalized=True, width=8))
    other = cases.trained(normalized, devices="all")
    assert_same_run(
        *[(found, other)[IS_LAST], cases.trained((even, normalized)[IS_LAST], devices=1)]
    )


@scenario
def the_root_tests_alone_while_the_others_are_at_a_barrier():
    if is_root():
        assert TRAINER.test(SAMPLES, *models.regression()).num_samples == len(SAMPLES)
    multihost_utils.sync_global_devices("tested")


@scenario
def a_step_may_be_compiled_from_another_stack_of_calls_in_each_process():
    def run():
        return cases.trained(case, devices="all")

    case = cases.Case(partial(cases.dense, width=5), VECTORS[:4], 4, tested=False)
    return (lambda: run())() if is_root() else run()


@scenario
def only_loopback_listens():
    train()
    own = listening_addresses()
    assert len(own) == 2 + is_root(), "Gloo and the side channel, and in one the coordinator."
    assert all(each.is_loopback for each in own), own


@scenario
def the_roots_starting_weights_count():
    pool = models.regression()[1]
    pool[W] = pool[W] + rank()
    found = train(pool=pool)
    models.assert_close(found, by_numpy(SAMPLES))
    return found


@scenario
def the_roots_batches_count_where_readers_differ():
    own = SAMPLES[rank() :][:: -1 if rank() else 1] * (1 + rank())
    with pytest.warns(UserWarning, match="read different batches"):
        models.assert_close(train(own), by_numpy(SAMPLES))


@scenario
def each_sample_counts_once_with_uneven_and_empty_shards():
    # The first process has nothing, and the last has most.
    ends = [0, *range(0, 3 * world_size() - 3, 3), len(SAMPLES)]
    parts = [SAMPLES[start:end] for start, end in pairwise(ends)]
    order = [part[at] for at in range(len(SAMPLES)) for part in parts if at < len(part)]
    reader, events = readers.shard(parts[rank()], presplit=True), []
    found = train(readers.buffered(reader, 2), events.append, test_data_reader=reader)
    models.assert_close(found, by_numpy(order))
    tested, ended = events[-3:-1]
    assert tested.num_samples == ended.num_samples == len(SAMPLES)
    assert tested.cost == pytest.approx(models.cost_and_gradients(found, SAMPLES)[0], 1e-5)
    return [cases.figures(each) for each in events]


@scenario
def shards_give_the_batches_of_one_process():
    def ready():
        for start in range(0, len(SAMPLES), 4):
            yield {key: np.stack([s[key] for s in SAMPLES[start : start + 4]]) for key in "xy"}

    loaded = []
    loading = readers.map_readers(
        lambda n: loaded.append(n) or SAMPLES[n], readers.shard(range(26))
    )
    models.assert_close(train(readers.cache(loading), num_passes=2), train(num_passes=2))
    assert loaded == list(range(rank(), 26, world_size()))
    models.assert_close(
        train(readers.shard(readers.batch(SAMPLES, 4)), batch_size=9), by_numpy(SAMPLES)
    )
    models.assert_close(train(readers.shard(ready), batch_size=None), by_numpy(SAMPLES))
    models.assert_close(train(ready, batch_size=None), by_numpy(SAMPLES))
    models.assert_close(train(readers.shard(SAMPLES[:1])), by_numpy(SAMPLES[:1]))


@scenario
def even_shards_are_dealt_out_and_resume_in_one_process():
    size, received = 2 * jax.device_count(), []
    samples = models.regression_samples(2 * world_size() * size + 1)
    gather, alone = Exchange.gather, SGDTrainer(RULE, devices=1)
    for name, reader in {"samples": samples, "batches": readers.batch(samples, size)}.items():
        with mock.patch.object(
            Exchange, "gather", lambda *a: received.extend(r := gather(*a)) or r
        ):
            stop = at_step(3, lambda _: throw(StopTraining))
            train(readers.shard(reader), stop, batch_size=size, checkpoint=name)
        assert not any(each["x"].tobytes() in b"".join(received) for each in samples[:-1])
        if is_root():
            topology, pool = models.regression()
            alone.train(reader, topology, pool, batch_size=size, checkpoint=name)
            models.assert_close(pool, by_numpy(samples, batch_size=size))
    with mock.patch.object(dealing, "_MOST_PADDING", 0):
        many = models.regression_samples(8 * size)
        found = train(readers.shard(many), batch_size=size)
    models.assert_close(found, by_numpy(many, batch_size=size))
    samples[1]["x"] = np.full(4, np.nan, "f")
    with pytest.raises(DivergenceError, match="field 'x'"):
        train(readers.shard(samples), batch_size=size)


@scenario
def shards_that_would_miscount_are_refused():
    with pytest.raises(DataError, match="no samples"):
        train(readers.shard([]))
    with pytest.raises(DataError, match="differs between processes"):
        train(readers.shard(readers.shuffle(SAMPLES, 8, seed=rank())))
    with pytest.raises(DataError, match="differs between processes"):
        train(readers.shard([{**SAMPLES[0], "x": jax.device_put(SAMPLES[rank()]["x"])}] * 4))
    with pytest.raises(DataError, match="must cover the whole reader"):
        train(readers.chain(SAMPLES, readers.shard(SAMPLES)))
    with pytest.raises(DataError, match="count once for each process"):
        train(readers.shard(SAMPLES[:4], presplit=True))
    with pytest.raises(DataError, match="must cover the whole reader"):
        train(lambda: chain(readers.shard(SAMPLES[:7])(), SAMPLES[7:]))

    def on_a_thread():
        with ThreadPoolExecutor() as threads:
            return threads.submit(list, readers.shard(SAMPLES)()).result()

    with pytest.raises(DataError, match="where the trainer cannot see it"):
        train(on_a_thread)
    models.assert_close(train(readers.shard(on_a_thread, presplit=True)), by_numpy(SAMPLES))
    reader = readers.chain(readers.shard(SAMPLES[:6]), SAMPLES[6:])
    models.assert_close(train(reader), by_numpy(SAMPLES))


@scenario
def a_write_in_one_process_reaches_all():
    def write(event):
        # The root is only lent the array, which must not count as a write.
        lent = event.parameters.get_parameter(B)
        if IS_LAST:
            lent += 1

    def after_batch(step, weights):
        weights[B] += step == 2

    for pool in (None, models.OwnPool(models.regression()[1])):
        found = train(handler=at_step(2, write), pool=pool)
        models.assert_close(found, by_numpy(SAMPLES, after_batch))
    return found


@scenario
def what_would_drift_is_refused():
    with pytest.raises(ProcessError, match="drift apart"):
        train(handler=at_step(2, lambda _: IS_LAST and setattr(RULE, "learning_rate", 0.1)))
    RULE.learning_rate = 0.05
    with pytest.raises(ProcessError, match="num_passes is 1 in process 0, but 2 in process 1"):
        train(num_passes=1 + rank())
    topology, pool = models.regression()
    with pytest.raises(ProcessError, match="different programs"):
        SGDTrainer(RULE, clip_norm=1 + rank(), devices="all").train(SAMPLES, topology, pool)
    with pytest.raises(ArgumentError, match="cannot be shared among"):
        SGDTrainer(RULE, devices=5)
    with pytest.warns(UserWarning, match="each trains a copy"):
        SGDTrainer(RULE).train(SAMPLES, topology, pool, num_passes=0)


@scenario
def the_root_alone_reads_tests_and_infers_with_sharded_weights():
    topology, seen = cases.dense(), []
    pool = parameters.create(topology)
    trainer = SGDTrainer(optimizer.Adam(), devices="all", shard_weights=True, ema=0.5)

    def look(event):
        if isinstance(event, BeginTraining) and is_root():
            event.ask_for_gradient_norms()
        if isinstance(event, EndPass):
            together = event.test(readers.shard(VECTORS[:12]))
            if is_root():
                seen.append((dict(event.parameters), dict(event.averaged_parameters)))
                assert event.test(VECTORS[:12]).cost == pytest.approx(together.cost, 1e-5)
                assert infer(topology, pool, VECTORS[:2]).shape == (2, 2)
                with pytest.raises(ArgumentError, match="needs every process"):
                    event.test(readers.shard(VECTORS[:12] * world_size()))

    trainer.train(VECTORS[:24], topology, pool, event_handler=look, batch_size=12)
    if is_root():
        models.assert_identical(pool, seen[0][0])
        models.assert_identical(trainer.averaged(topology, pool), seen[0][1])
        assert trainer.test(VECTORS[:12], topology, pool).num_samples == 12
    gc.collect()
    # The weight, its average and Adam's two moments.
    moments = [
        each for each in jax.live_arrays() if not each.is_fully_addressable and each.size == 16 * 24
    ]
    assert [each.addressable_data(0).size for each in moments] == [
        16 * 24 // jax.device_count()
    ] * 4
    return trainer.test(VECTORS[:12], topology, pool).cost


def stopped_and_resumed(name, handler, reader=SAMPLES):
    """The step at which `handler` stops the run. Each process has a folder of its own."""
    folder, events = Path(f"{name}-{rank()}"), []
    train(reader, [events.append, handler], checkpoint=folder)
    assert isinstance(events[-1], EndTraining) and events[-1].stopped
    assert folder.exists() == is_root()
    if is_root():
        assert list_checkpoints(folder)[-1].name.endswith(f"step-{events[-1].step}")
    models.assert_identical(train(reader, checkpoint=folder), train(reader))
    return events[-1].step


@scenario
def a_stop_in_one_process_stops_all():
    def stop(event):
        if IS_LAST:
            raise StopTraining

    def drawn():
        np.random.seed(rank())
        return readers.shard(
            lambda: map(SAMPLES.__getitem__, np.random.permutation(9)), presplit=True
        )()

    assert stopped_and_resumed("after", at_step(3, stop), drawn) == 3
    assert stopped_and_resumed("before", at_step(3, stop, BeginIteration)) == 2


@scenario
def named_tests_resume_between_them_with_each_processs_own_generator():
    def noisy(samples):
        def drawn():
            return ({**it, "x": it["x"] + np.random.normal(0, 0.1, 4)} for it in samples)

        return readers.shard(drawn, presplit=True)

    def script(folder, stop=None):
        def note(event):
            np.random.rand(1 + rank())
            if isinstance(event, TestResult):
                results.append((event.name, event.step, event.cost))

        np.random.seed(rank())
        tests = {"dev": noisy(SAMPLES[:3]), "shifted": noisy(SAMPLES[3:8])}
        options = {"num_passes": 2, "test_data_reader": tests, "checkpoint": folder}
        return train(noisy(SAMPLES[:10]), [note, *filter(None, [stop])], **options)

    results = []
    weights, expected = script(None), list(results)
    assert [name for name, _, _ in expected] == ["dev", "shifted"] * 2
    results.clear()
    for step, kind in [(3, CompleteTrainOneBatch), (expected[0][1], TestResult)]:
        script("named", at_step(step, lambda _: IS_LAST and throw(StopTraining()), kind))
    assert results == expected[:1]
    models.assert_identical(script("named"), weights)
    assert results == expected
    with pytest.raises(ProcessError, match="the names of the test readers"):
        train(test_data_reader={f"dev {rank()}": SAMPLES})
    return expected


@scenario
def random_shards_resume_in_a_later_round_and_equal_one_process():
    def jitter(sample, rng):
        return {**sample, "x": sample["x"] + rng.normal(0, 0.1, np.shape(sample["x"]))}

    def twice(part):
        once = readers.xmap_readers(jitter, part(readers.shuffle(SAMPLES[:12], 12)), 2)
        return readers.chain(once, once)

    stop = at_step(4, lambda event: throw(StopTraining()))
    assert stopped_and_resumed("rounds", stop, twice(readers.shard)) == 4
    models.assert_close(train(twice(readers.shard)), train(twice(lambda whole: whole)))


@scenario
def a_signal_to_one_process_stops_all():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    send = at_step(3, lambda _: IS_LAST and os.kill(os.getpid(), signal.SIGTERM))
    # The others are quiet, and have begun the next batch by then.
    assert stopped_and_resumed("signal", send) == 4
    assert received == [signal.SIGTERM]

    def stalling():
        yield from SAMPLES[:8]
        if IS_LAST:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)
        yield from SAMPLES[8:]

    models.assert_close(train(stalling, read_ahead=1), by_numpy(SAMPLES[:8]))
    assert received == [signal.SIGTERM] * 2
    signal.signal(signal.SIGTERM, before)


@scenario
def a_checkpoint_moves_between_numbers_of_processes():
    topology = cases.dense()
    alone = SGDTrainer(cases.momentum(), devices=1)
    together = SGDTrainer(cases.momentum(), devices="all", shard_weights=True)

    def go(trainer, stop_at, folder, shuffles=False):
        reader = readers.shard(VECTORS[:24]) if trainer is together else VECTORS[:24]
        handler = at_step(stop_at, lambda _: throw(StopTraining))
        pool = parameters.create(topology)
        reader = readers.shuffle(reader, 4) if shuffles else reader
        trainer.train(reader, topology, pool, 2, None, handler, 6, checkpoint=folder)
        return pool

    if is_root():
        go(alone, 1, "moving")
        go(alone, 1, "shuffled", shuffles=True)
    go(together, 6, "moving")
    with pytest.warns(UserWarning, match="another number of processes"):
        go(together, 2, "shuffled", shuffles=True)
    if is_root():
        cases.assert_same_weights(go(alone, None, "moving"), go(alone, None, None))


@scenario
def an_error_in_one_process_raises_in_all():
    def failing():
        yield from SAMPLES[:9]
        if IS_LAST:
            raise KeyError("lost")
        yield from SAMPLES[9:]

    expected = (KeyError, "lost") if IS_LAST else (ProcessError, "failed with KeyError: 'lost'")
    with pytest.raises(expected[0], match=expected[1]):
        train(handler=at_step(2, lambda _: IS_LAST and throw(KeyError("lost"))))
    with pytest.raises(expected[0], match=expected[1]):
        train(failing, checkpoint="failing")
    models.assert_close(parameters.load("failing"), by_numpy(SAMPLES[:8]))


@scenario
def an_error_in_a_step_is_saved_whoever_meets_it():
    def failing(folder, fails_here):
        def equation(value, gradient, velocity, *, step):
            if step == 3 and fails_here:
                raise KeyError("lost")
            RULE(value, gradient, velocity)

        with pytest.raises((KeyError, ProcessError), match="lost"):
            trainer = SGDTrainer(equation, devices="all")
            trainer.train(SAMPLES, *models.regression(), batch_size=4, checkpoint=folder)

    failing("in-all", True)
    models.assert_close(parameters.load("in-all"), by_numpy(SAMPLES[:8]))
    failing("in-one", IS_LAST)
    models.assert_close(parameters.load("in-one"), by_numpy(SAMPLES[:8]))

    def fill_memory(event):
        lack = mock.patch.object(preflight, "_lack", return_value="needs more")
        return IS_LAST and patches.enter_context(lack)

    with ExitStack() as patches, pytest.raises(OutOfMemoryError, match="step 2.*needs more"):
        train(SAMPLES[:21], at_step(1, fill_memory), batch_size=11, checkpoint="full")
    models.assert_close(parameters.load("full"), by_numpy(SAMPLES[:11], batch_size=11))


@scenario
def a_handlers_error_in_one_process_is_saved_without_what_any_did_at_that_event():
    def script(folder, fails_here=False, *more):
        def meddle(event):
            if isinstance(event, CompleteTrainOneBatch):
                noise = np.random.rand()
                if IS_LAST:
                    event.parameters[B] += noise
                if event.step == 3 and fails_here:
                    raise KeyError("lost")

        np.random.seed(rank())
        return train(handler=[*more, meddle], checkpoint=folder)

    for folder, fails_here in ("in-root", is_root()), ("in-last", IS_LAST):
        with pytest.raises((KeyError, ProcessError), match="saved at step 3"):
            script(folder, fails_here)
        models.assert_identical(script(folder), script(None))
    with pytest.raises((KeyError, ProcessError), match="rescued-step-3"):
        script("rescued", IS_LAST, History())
    assert not list_checkpoints(Path("rescued"))
    assert np.isfinite(parameters.load("rescued/rescued-step-3.safetensors")[W]).all()


@scenario
def a_divergence_raises_in_all():
    samples = [*SAMPLES[:9], {**SAMPLES[9], "y": [np.inf] * 3}, *SAMPLES[10:]]
    for handler in (None, lambda event: is_root() and getattr(event, "cost", None)):
        pool = models.regression()[1]
        with pytest.raises(DivergenceError, match="step 3.*field 'y'"):
            train(samples, handler, pool)
        models.assert_close(pool, by_numpy(SAMPLES[:8]))


if __name__ == "__main__":
    cases.play(SCENARIOS)
