"""Mappers whose numbers would silently not be the ones that were meant."""

import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from oarlock import ArgumentError, readers
from oarlock.base.passes import reading_pass


def crop(_, rng):
    return rng.random()


def flip(_, rng):
    return rng.random()


def in_a_pass(reader):
    with reading_pass(0):
        return list(reader())


@pytest.mark.parametrize(
    "join",
    [
        lambda first: readers.map_readers(flip, first),
        lambda first: readers.xmap_readers(flip, readers.buffered(first, 2), 2),
        lambda first: readers.compose(first, readers.map_readers(flip, range(3))),
    ],
)
def test_two_mappers_without_a_seed_are_refused_when_they_are_read_at_once(join):
    with pytest.raises(ArgumentError, match=r"(crop and flip|flip and crop) both take rng"):
        in_a_pass(join(readers.map_readers(crop, range(3))))


def test_seeds_say_whether_two_mappers_draw_alike():
    alone = in_a_pass(readers.map_readers(crop, range(3)))
    three = [readers.map_readers(crop, range(3), seed=seed) for seed in (0, 0, 1)]
    first, same, other = map(list, zip(*in_a_pass(readers.compose(*three)), strict=True))
    assert alone == first == same != other


def test_one_mapper_beside_itself_or_after_another_needs_no_seed():
    one, other = readers.map_readers(crop, range(3)), readers.map_readers(flip, range(3))
    assert [a == b for a, b in in_a_pass(readers.compose(one, one))] == [True] * 3
    assert len(in_a_pass(readers.chain(readers.firstn(one, 2), other))) == 5


def test_a_worker_refuses_to_hash_text_otherwise_than_its_parent(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "20240229")

    @dataclass(frozen=True)
    class Word:
        text: str

    def bigram(word):
        return len({Word("a"), Word("a"), "b"}) + hash(word) if word == 5 else hash((word, "b"))

    samples = readers.xmap_readers(bigram, [5, "a"], 1, processes=True)()
    assert next(samples) == 7
    with pytest.raises(ArgumentError, match=r"bigram calls hash\(\) on text.*crc32"):
        next(samples)


@pytest.mark.slow
def test_with_a_hash_seed_workers_hash_as_their_parent():
    script = (
        "from oarlock import readers\n"
        "found = readers.xmap_readers(lambda word: hash(word), ['a'], 1, processes=True)\n"
        "assert list(found()) == [hash('a')]"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": "7"}, check=True
    )
