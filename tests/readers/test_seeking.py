import functools
import struct

import numpy as np
import pytest

from oarlock import ArgumentError, readers
from oarlock.base.passes import reading_pass
from oarlock.readers.datasets.images import labelled_images
from oarlock.readers.protocol import as_reader


def noisy(n, rng):
    return n + rng.random()


DECORATORS = {
    "batch": lambda r: readers.batch(r, 3),
    "whole batches": lambda r: readers.batch(r, 3, drop_last=True),
    "buffered": lambda r: readers.buffered(r, 2),
    "map_readers": lambda r: readers.map_readers(noisy, r),
    "two sources": lambda r: readers.map_readers(max, r, readers.np_array(range(9, 0, -1))),
    "xmap_readers": lambda r: readers.xmap_readers(noisy, r, 2),
    "stacked": lambda r: readers.buffered(readers.batch(readers.xmap_readers(noisy, r), 4), 2),
}
each_decorator = pytest.mark.parametrize("decorate", DECORATORS.values(), ids=DECORATORS)


def methods(reader):
    return {name for name in ("starting_at", "fingerprint") if hasattr(reader, name)}


def check_seeks(reader, places=None):
    with reading_pass(3):
        whole = list(reader())
    for n in places or range(len(whole) + 2):
        with reading_pass(3):
            np.testing.assert_equal(list(reader.starting_at(n)), whole[n:])


class Numbers:
    def __init__(self):
        self.read = []

    def __iter__(self):
        return self.starting_at(0)

    def starting_at(self, n):
        return (self.read.append(each) or each for each in range(n, 10))


@each_decorator
def test_seeking_gives_the_rest_of_the_pass(decorate):
    check_seeks(decorate(readers.np_array(range(10))))


@each_decorator
def test_what_is_skipped_is_not_read(decorate):
    source = Numbers()
    list(decorate(source).starting_at(2))
    assert min(source.read) >= 2


@each_decorator
def test_a_decorator_has_the_methods_of_its_source(decorate):
    assert methods(decorate(lambda: range(3))) == set()
    assert methods(decorate(Numbers())) == {"starting_at"}
    first, same, other = (decorate(readers.np_array([1, n])).fingerprint() for n in (2, 2, 3))
    assert first == same != other


def test_settings_that_change_the_items_change_the_fingerprint():
    source = readers.np_array(range(10))
    different = [
        source,
        readers.batch(source, 3),
        readers.batch(source, 4),
        readers.batch(source, 3, drop_last=True),
        readers.map_readers(noisy, source),
        readers.map_readers(noisy, source, seed=1),
    ]
    assert len({reader.fingerprint() for reader in different}) == len(different)
    same = readers.buffered(readers.xmap_readers(noisy, source, 7, processes=True, seed=1), 2)
    assert same.fingerprint() == different[-1].fingerprint()


def test_what_cannot_seek_exactly_does_not_offer_to():
    source = readers.np_array(range(3))
    assert methods(readers.xmap_readers(abs, source, order=False)) == set()
    assert methods(functools.wraps(source)(lambda: [1])) == set()
    assert methods(as_reader([1, 2])) == set()


def test_np_array():
    check_seeks(readers.np_array(x=np.eye(3), y=[7, 8, 9]))
    check_seeks(readers.np_array(np.eye(3), [7, 8, 9]))
    with pytest.raises(ArgumentError, match="n must be a whole number"):
        readers.np_array([1]).starting_at(-1)
    assert methods(readers.np_array(np.array([[1], None], object))) == {"starting_at"}


def test_an_array_s_fingerprint_follows_its_data_and_not_its_layout():
    def of(*arrays, **fields):
        return readers.np_array(*arrays, **fields).fingerprint()

    x = np.arange(2_000_000, dtype=np.int32).reshape(-1, 4)
    reader = readers.np_array(x)
    before = reader.fingerprint()
    assert before == of(np.asfortranarray(x))
    assert len({before, of(x.reshape(-1, 2)), of(x.view(np.float32)), of(a=x), of(b=x)}) == 5
    x[-1, -1] = 0
    assert reader.fingerprint() != before
    records = np.zeros(2, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    before = of(records)
    records.view(np.uint8)[1] = 9
    assert of(records) == before
    records["b"][1] = 1
    assert of(records) != before


def test_idx(tmp_path):
    header = struct.pack(">2xBBI", 8, 1, 3)
    (tmp_path / "data").write_bytes(header + b"abc")
    reader = readers.idx(tmp_path / "data")
    check_seeks(reader)
    before = reader.fingerprint()
    (tmp_path / "data").write_bytes(header + b"abd")
    assert reader.fingerprint() != before


def test_data_sets():
    check_seeks(readers.datasets.digits("test"), [300, 358, 359, 400])
    ones, twos = np.ones((1, 2), np.uint8), np.full((1, 2), 2, np.uint8)
    cases = [(ones, [0]), (twos, [0]), (ones, [1])]
    assert len({labelled_images(x, np.array(y), 255).fingerprint() for x, y in cases}) == 3
