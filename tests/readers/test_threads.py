import gc
import subprocess
import sys
import threading
import time
from itertools import count

import pytest

from oarlock import readers
from oarlock.readers.workers import threads

THREADED = {
    "buffered": lambda r: readers.buffered(r, 4),
    "xmap_readers": lambda r: readers.xmap_readers(abs, r, 2, 4),
    "unordered": lambda r: readers.xmap_readers(abs, r, 2, 4, order=False),
}


@pytest.fixture(params=THREADED)
def threaded(request):
    return THREADED[request.param]


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def test_it_reads_ahead_and_no_further(threaded):
    pulled = []
    samples = threaded(lambda: (pulled.append(n) or n for n in count()))()
    next(samples)
    assert eventually(lambda: len(pulled) == 5)
    time.sleep(0.03)
    assert len(pulled) == 5


def test_the_source_stays_on_one_thread(threaded):
    (ident,) = set(threaded(lambda: (threading.get_ident() for _ in range(50)))())
    assert ident != threading.get_ident()


def test_abandoned_iterators_leave_no_threads(threaded, new_threads):
    reader = threaded(readers.shuffle(threaded(count), 3))
    for _ in range(200):
        next(reader())
    assert eventually(lambda: not new_threads())


def test_a_failed_pass_leaves_no_threads_while_its_error_is_held(threaded, new_threads):
    with pytest.raises(ZeroDivisionError) as caught:
        list(threaded(lambda: (1 / n for n in (1, 0)))())
    assert eventually(lambda: not new_threads()), caught


def test_the_collector_may_close_a_pass_from_that_pass_s_own_thread(threaded, new_threads):
    dropped = threading.Event()

    def collecting():
        yield 1
        dropped.wait(10)
        gc.collect()
        yield from count()

    cycle = [threaded(collecting)()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    dropped.set()
    assert eventually(lambda: not new_threads())


def test_a_stalled_source_does_not_hold_up_the_consumer(threaded, new_threads, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_S", 0.01)
    stalled, release = threading.Event(), threading.Event()

    def stalling():
        yield 1
        stalled.set()
        release.wait(30)
        yield from count()

    samples = threaded(stalling)()
    next(samples)
    assert stalled.wait(10)
    samples.close()
    assert new_threads()
    release.set()
    assert eventually(lambda: not new_threads())


def test_the_interpreter_exits_with_passes_open_or_stalled():
    program = """
import itertools, time
from oarlock import readers

def endless():
    try:
        yield from itertools.count()
    finally:
        print("closed")

def stalled():
    yield 1
    time.sleep(600)

passes = [
    readers.buffered(endless, 2)(),
    readers.buffered(stalled, 2)(),
    readers.xmap_readers(time.sleep, [0, 600, 600])(),
]
for samples in passes:
    next(samples)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"closed", b"")
