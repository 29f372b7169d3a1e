"""xmap_readers on worker processes, from inside the test's own process."""

import os
import signal
import sys
import threading
import time
from itertools import count

import numpy as np
import pytest

from oarlock import ArgumentError, DataError, readers
from oarlock.base.passes import reading_pass


def in_processes(mapper, source, workers=1, **options):
    return readers.xmap_readers(mapper, source, workers, processes=True, **options)


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_threads_and_any_number_of_processes_agree():
    scale = 3

    def noisy(n, rng):
        return {"x": rng.normal(size=2) * scale + n, "pass": readers.current_pass()}

    with reading_pass(2):
        wanted = list(readers.map_readers(noisy, range(40), seed=5)())
        np.testing.assert_equal(list(readers.xmap_readers(noisy, range(40), seed=5)()), wanted)
        np.testing.assert_equal(list(in_processes(noisy, range(40), 3, seed=5)()), wanted)
        rest = in_processes(noisy, readers.np_array(range(40)), seed=5).starting_at(7)
        np.testing.assert_equal(list(rest), wanted[7:])
    assert wanted[0]["pass"] == 2


def test_workers_start_without_jax_and_agree_on_hashes():
    reader = in_processes(lambda _: (os.getpid(), "jax" in sys.modules, "word".__hash__()), [0])
    (first,), (second,) = reader(), reader()
    assert len({first[0], second[0], os.getpid()}) == 3
    assert first[1:] == second[1:] and not first[1]


def test_large_batches_stay_batches_and_writable():
    source = readers.batch([{"x": np.full(1_000_000, n)} for n in range(2)], 2)
    (group,) = in_processes(lambda group: [{"x": each["x"] + 1} for each in group], source)()
    assert type(group) is readers.Batch and group[1]["x"].flags.writeable
    assert [each["x"].sum() for each in group] == [1_000_000, 2_000_000]


def test_a_local_class_comes_back_as_itself_and_untouched():
    class Point:
        def length(self):
            return 1

    method = Point.length
    found = list(in_processes(lambda point: (point, Point()), [Point(), Point()])())
    assert {type(each) for pair in found for each in pair} == {Point}
    assert Point.length is method


def test_a_printing_mapper_is_heard_and_harms_nothing(capfd):
    def chatty(n):
        print("python", n)
        os.write(1, b"raw\n")
        return n

    assert list(in_processes(chatty, range(2))()) == [0, 1]
    assert sorted(capfd.readouterr().out.splitlines()) == ["python 0", "python 1", "raw", "raw"]


def test_an_error_comes_in_its_place_with_the_worker_s_traceback():
    def reciprocal(n):
        return 1 / n

    samples = in_processes(reciprocal, [1, 2, 0, 4], 2)()
    assert [next(samples), next(samples)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError) as caught:
        next(samples)
    assert "in reciprocal\n    return 1 / n" in str(caught.value.__cause__)


def test_an_error_that_cannot_be_pickled_keeps_its_type():
    class Locked(Exception):
        def __init__(self, path, line):
            super().__init__(f"{path}:{line}")
            self.line, self.lock = line, threading.Lock()

    def fail(_):
        raise Locked("a.txt", 3)

    with pytest.raises(Locked, match="^a.txt:3$") as caught:
        list(in_processes(fail, [0])())
    assert caught.value.line == 3


@pytest.mark.parametrize(
    ("mapper", "sample", "kind", "message"),
    [
        (lambda _, lock=threading.Lock(): 0, 0, ArgumentError, "mapper .* cannot be copied"),  # noqa: B008
        (abs, threading.Lock(), DataError, "Sample 0 .* cannot be sent"),
        (lambda _: threading.Lock(), 0, DataError, "returned .* cannot be sent"),
        (lambda _: next(iter([])), 0, RuntimeError, "StopIteration"),
        (lambda _: os._exit(0), 0, readers.WorkerError, "status 0 while mapping sample 0"),
    ],
)
def test_faults_are_named(mapper, sample, kind, message):
    with pytest.raises(kind, match=message):
        list(in_processes(mapper, [sample])())


def test_a_mapper_that_cannot_be_imported_there(monkeypatch):
    module = type(sys)("only_in_the_parent")
    exec("def mapper(n): return n", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(ModuleNotFoundError, match="only_in_the_parent"):
        list(in_processes(module.mapper, [0])())


def test_a_death_does_not_wait_for_a_slower_sample():
    reader = in_processes(lambda n: os.kill(os.getpid(), 9) if n else time.sleep(600), [0, 1], 2)
    with pytest.raises(readers.WorkerError, match="killed by SIGKILL .* sample 1. If memory"):
        next(reader())


def test_the_death_of_an_idle_worker_is_noticed_while_the_source_is_stalled():
    release = threading.Event()
    source = lambda: (n and release.wait(60) for n in range(2))  # noqa: E731
    samples = in_processes(lambda _: os.getpid(), source)()
    os.kill(next(samples), signal.SIGKILL)
    with pytest.raises(readers.WorkerError, match="waiting for a sample"):
        next(samples)
    release.set()


def test_abandoned_passes_leave_nothing_even_with_a_stalled_mapper():
    def held():
        return set(threading.enumerate()), len(os.listdir("/dev/fd"))

    threads, descriptors = held()
    reader = in_processes(lambda n: time.sleep(600) if n else os.getpid(), count)
    assert not any(exists(next(reader())) for _ in range(4))
    assert held()[0] <= threads and held()[1] <= descriptors


def test_workers_end_with_an_outer_pass_that_waits_for_them():
    inner = in_processes(lambda n: time.sleep(600) if n else os.getpid(), count)
    pid = next(readers.buffered(inner, 2)())
    deadline = time.monotonic() + 10
    while exists(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not exists(pid)
