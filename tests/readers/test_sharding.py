import itertools

import numpy as np
import pytest

from oarlock import ArgumentError, DataError, readers
from oarlock.base.passes import reading_pass
from oarlock.readers.protocol import as_reader, reading
from oarlock.readers.splits import miscount, new_split


@pytest.fixture
def be(monkeypatch):
    return lambda rank, size: monkeypatch.setattr("oarlock.base.ranks._place", (rank, size))


@pytest.mark.parametrize("length", [0, 2, 7, 100])
def test_the_parts_are_every_third_sample_of_the_process_that_reads(be, length):
    reader = readers.shard(range(length))
    for rank in range(3):
        be(rank, 3)
        assert list(reader()) == list(range(rank, length, 3))
        assert list(readers.shard(range(length), presplit=True)()) == list(range(length))


def test_a_shard_shows_through_threads_and_a_cache():
    reader = readers.buffered(readers.cache(readers.shard(range(5))), 2)
    for _ in range(2):
        with new_split() as split:
            assert list(reader()) == list(range(5)) and split.seen


def test_processes_can_tell_whether_they_deal_out_the_same_samples(be):
    def head(rank, order):
        be(rank, 2)
        samples = [{"x": (np.full(2, n), "text"), "opaque": object()} for n in order]
        with new_split() as split:
            list(readers.shard(samples)())
        return split.heads

    assert head(0, [1, 2, 3]) == head(1, [1, 2, 3]) != head(1, [2, 1, 3])


def test_presplit_must_be_a_flag():
    with pytest.raises(ArgumentError, match="presplit must be True or False"):
        readers.shard([], presplit="yes")


def read_by_three(be, make, passes=1):
    """All samples of the last pass, and what the trainer would find wrong."""
    samples, reports = [], []
    for rank in range(3):
        be(rank, 3)
        reader = as_reader(make(rank))
        for _ in range(passes):
            with new_split() as split, reading_pass(0), reading(reader) as items:
                own = list(items)
        assert split.seen
        samples, reports = samples + own, [*reports, split.report()]
    return sorted(samples), miscount(reports)


A, B = range(7), range(7, 12)
shard, chain = readers.shard, readers.chain


def twice():
    for each in shard(range(6))():
        yield from (2 * each, 2 * each + 1)


RIGHT = {
    "a whole reader after a shard": lambda: chain(shard(A), B),
    "an empty reader before it": lambda: chain([], shard(A), shard(B)),
    "a shard too short for all": lambda: chain(shard(range(1)), range(1, 12)),
    "shuffled": lambda: readers.shuffle(chain(shard(A), readers.buffered(B, 2)), 5),
    "a cache after a shard": lambda: chain(shard(A), readers.cache(B)),
    "a cache of a shard": lambda: chain(readers.cache(shard(A)), readers.cache(shard(B))),
    "a shard of a shard": lambda: shard(readers.buffered(shard(range(12)), 2)),
    "side by side": lambda: readers.map_readers(max, shard(range(12)), shard([0] * 12)),
    "several samples of one": lambda: twice,
}


@pytest.mark.parametrize("name", RIGHT)
def test_every_sample_counts_once(be, name):
    assert read_by_three(be, lambda _: RIGHT[name](), passes=2) == (list(range(12)), None)


@pytest.mark.parametrize(
    "reader",
    [
        lambda: itertools.chain(shard(A)(), B),
        lambda: itertools.chain(shard(A)(), [7]),
        readers.shuffle(lambda: itertools.chain(range(7, 30), shard(A)()), 50),
        lambda: (it for pair in zip(shard(range(15))(), B, strict=True) for it in pair),
    ],
)
def test_samples_that_a_reader_of_the_users_adds_to_a_shard_are_noticed(be, reader):
    assert "must cover the whole reader" in read_by_three(be, lambda _: reader)[1]


@pytest.mark.parametrize(
    "reader",
    [
        readers.shuffle(chain(B, shard(A)), 20),
        readers.map_readers(max, shard(A), A),
        readers.compose(A, shard(A), check_alignment=False),
    ],
)
def test_a_shard_after_or_beside_a_whole_reader_is_refused(be, reader):
    with pytest.raises(DataError, match="only some .*come through readers.shard"):
        read_by_three(be, lambda _: reader)


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: shard(range(100 + rank)),
        lambda rank: shard(chain(range(40), readers.shuffle(range(40, 100), 60, seed=rank))),
    ],
)
def test_a_reader_that_differs_after_its_start_is_noticed(be, make):
    assert "differs between processes" in read_by_three(be, make)[1]


def test_a_forked_worker_needs_a_shard_around_it(be, monkeypatch):
    monkeypatch.setattr("oarlock.base.ranks._pid", -1)
    with pytest.raises(DataError, match="in a worker process"):
        read_by_three(be, lambda _: shard(A))
