"""A random reader that is started again within a pass."""

import time

import numpy as np
import pytest

from oarlock import readers
from oarlock.base.passes import reading_pass

N = 30


def draw(_, rng):
    return rng.random()


class ByEpoch:
    """Shuffles as torch's samplers and Hugging Face's streams do."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(N).tolist())


RANDOM = {
    "shuffle": lambda: readers.shuffle(range(N), N),
    "bucket": lambda: readers.map_readers(tuple, readers.bucket(range(N), 1, key=abs)),
    "map_readers": lambda: readers.map_readers(draw, range(N)),
    "xmap_readers": lambda: readers.xmap_readers(draw, range(N), 2),
    "set_epoch": ByEpoch,
}
WRAPPERS = {
    "plain": lambda r: r,
    "buffered": lambda r: readers.buffered(r, 4 * N),
    "threads": lambda r: readers.xmap_readers(lambda x: x, readers.buffered(r, 2), 2),
    "beside another": lambda r: readers.map_readers(lambda x, _: x, r, range(10**9)),
}
each_random = pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def endless(reader):
    once = readers.chain(reader)

    def again_and_again():
        while True:
            yield from once()

    return again_and_again


def rounds(reader, number=0, length=N):
    with reading_pass(number):
        samples = list(reader())
    return [tuple(samples[at : at + length]) for at in range(0, len(samples), length)]


@each_random
@each_wrapper
def test_each_round_of_each_pass_differs_and_the_pass_repeats(make, wrap):
    reader = make()
    thrice = readers.chain(wrap(reader), wrap(reader), wrap(reader))
    first, second = rounds(thrice, 0), rounds(thrice, 1)
    assert len({*first, *second}) == 6
    assert rounds(thrice, 0) == first == rounds(readers.firstn(wrap(endless(reader)), 3 * N))
    assert first[:1] == rounds(readers.chain(make()))


@each_wrapper
def test_rounds_that_were_only_read_ahead_do_not_count(wrap):
    def slowly(reader, pause):
        def read():
            for sample in reader():
                time.sleep(pause)
                yield sample

        return read

    def parts(pause):
        forever = endless(RANDOM["shuffle"]())
        part = [readers.firstn(slowly(wrap(forever), pause), N + 1) for _ in range(3)]
        return rounds(readers.chain(*part), length=N + 1)

    whole = rounds(readers.firstn(endless(RANDOM["shuffle"]()), 6 * N))
    assert [each[:N] for each in parts(0)] == whole[::2]
    assert parts(0.0002) == parts(0)


@each_random
@each_wrapper
def test_streams_of_one_reader_stay_aligned_side_by_side(make, wrap):
    reader = readers.chain(make())

    def all_at_once():
        return iter(list(wrap(reader)()))

    pairs = readers.map_readers(lambda a, b: (a, b), all_at_once, wrap(reader))
    twice = rounds(readers.chain(pairs, pairs))
    assert all(a == b for each in twice for a, b in each)
    assert twice[0] != twice[1]


def test_compose_and_zip_keep_two_shuffles_with_one_seed_aligned():
    x, y = readers.shuffle(range(N), N, seed=4), readers.shuffle(range(N), N, seed=4)
    for pairs in (readers.compose(x, y), lambda: zip(x(), y(), strict=True)):
        several = rounds(readers.firstn(endless(pairs), 3 * N))
        assert all(a == b for each in several for a, b in each)
        assert len(set(several)) == 3


def test_a_reader_that_a_threaded_mapper_starts_differs_by_sample_and_not_by_timing():
    negatives = readers.shuffle(range(10**4), 10**3)
    one, many = (readers.xmap_readers(lambda _: next(negatives()), range(N), n) for n in (1, 4))
    assert rounds(one) == rounds(many)
    assert len(set(rounds(one)[0])) > N - 5


def test_shards_draw_what_one_process_would(monkeypatch):
    def read(mapping, rank, count, *, shard_first):
        monkeypatch.setattr("oarlock.base.ranks._place", (rank, count))
        if shard_first:
            return rounds(mapping(draw, readers.shard(range(N))))[0]
        return rounds(readers.shard(mapping(draw, range(N))))[0]

    for mapping in (readers.map_readers, readers.xmap_readers):
        whole = read(mapping, 0, 1, shard_first=True)
        for rank in range(3):
            assert read(mapping, rank, 3, shard_first=True) == whole[rank::3]
            assert read(mapping, rank, 3, shard_first=False) == whole[rank::3]
