import functools
import threading
import time
import traceback

import numpy as np
import pytest

from oarlock import readers
from oarlock.base.passes import reading_pass

either = pytest.mark.parametrize("mapping", [readers.map_readers, readers.xmap_readers])


def test_map_readers_zips_and_ends_with_the_shortest():
    assert list(readers.map_readers(lambda a, b: a * b, [1, 2, 3], [10, 20])()) == [10, 40]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_order_is_kept_for_any_number_of_threads(threads):
    def uneven(n):
        time.sleep(0.002 * (n % 3 == 0))
        return -n

    assert list(readers.xmap_readers(uneven, range(30), threads)()) == [-n for n in range(30)]


def test_all_threads_work_at_once_even_with_a_small_buffer():
    meeting = threading.Barrier(3, timeout=10)
    reader = readers.xmap_readers(lambda _: meeting.wait(), range(3), 3, buffer_size=1)
    assert sorted(reader()) == [0, 1, 2]


def test_without_order_a_slow_sample_holds_nothing_up():
    release = threading.Event()
    samples = readers.xmap_readers(lambda n: n or release.wait(10), range(4), 2, order=False)()
    assert [next(samples) for _ in range(3)] == [1, 2, 3]
    release.set()
    assert list(samples) == [True]


@either
def test_a_mapper_s_error_comes_in_its_place_with_its_traceback(mapping):
    def reciprocal(n):
        return 1 / n

    samples = mapping(reciprocal, [1, 2, 0, 4])()
    assert [next(samples), next(samples)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError) as caught:
        next(samples)
    assert traceback.extract_tb(caught.tb)[-1].name == "reciprocal"


@either
def test_stop_iteration_from_a_mapper_is_not_the_end_of_the_pass(mapping):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(mapping(lambda _: next(iter([])), range(3))())


@either
def test_the_mapper_sees_the_pass(mapping):
    with reading_pass(4):
        assert set(mapping(lambda _: readers.current_pass(), range(20))()) == {4}


@either
def test_a_list_of_samples_made_from_a_batch_is_a_batch(mapping):
    batches = readers.batch([1, 2], 2)
    assert type(next(mapping(lambda b: [{"n": n} for n in b], batches)())) is readers.Batch
    assert type(next(mapping(lambda b: [np.array(b), np.array(b)], batches)())) is list


def test_a_mapper_may_reuse_its_output():
    out = np.zeros(1)
    reader = readers.xmap_readers(lambda n: np.add(n, 0, out=out), range(20), 1)
    assert [row[0] for row in list(reader())] == list(range(20))


@either
def test_rng_depends_on_seed_pass_and_position_alone(mapping):
    def draws(source, number, seed=0):
        with reading_pass(number):
            return list(mapping(lambda _, rng: rng.random(), source, seed=seed)())

    assert draws([0] * 5, 1) == draws(range(9), 1)[:5]
    assert len({*draws([0] * 5, 1), *draws([0] * 5, 2), *draws([0] * 5, 1, seed=1)}) == 15


@either
def test_outside_a_trainer_each_call_is_another_pass(mapping):
    reader, twin = (mapping(lambda _, *, rng: rng.random(), [0]) for _ in range(2))
    passes = [*reader(), *reader()]
    assert passes[0] != passes[1] and passes == [*twin(), *twin()]


def test_which_arguments_get_a_generator():
    def got(function, *sources):
        return next(readers.map_readers(function, *(sources or [[0]]))())

    def plain(sample, rng):
        return rng

    wrapped = functools.wraps(plain)(lambda *args, **kwargs: plain(*args, **kwargs))
    for function in (plain, wrapped, lambda s, rng, /: rng, lambda s, k=1, rng=None: rng):
        assert isinstance(got(function), np.random.Generator)
    assert isinstance(got(lambda a, b, rng: rng, [0], [1]), np.random.Generator)
    assert got(plain, [0], ["a sample"]) == "a sample"
    assert got(functools.partial(plain, rng="mine")) == "mine"
