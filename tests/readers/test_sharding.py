import numpy as np
import pytest

from oarlock import ArgumentError, readers
from oarlock.readers.transforms.sharding import new_split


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
