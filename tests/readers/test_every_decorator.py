"""The promises that hold for all decorators, from one catalogue."""

import inspect
import traceback
from itertools import count

import numpy as np
import pytest

from oarlock import ArgumentError, readers
from oarlock.base.passes import reading_pass


def unbatched(reader):
    return lambda: (sample for group in reader() for sample in group)


# Each passes on the samples that it is given.
DECORATORS = {
    "batch": lambda r: unbatched(readers.batch(r, 3)),
    "bucket": lambda r: unbatched(readers.bucket(r, 3, buf_size=3)),
    "buffered": lambda r: readers.buffered(r, 3),
    "cache": readers.cache,
    "chain": lambda r: readers.chain([], r),
    "compose": lambda r: readers.compose(r, lambda: ({} for _ in count()), check_alignment=False),
    "filter": lambda r: readers.filter(lambda sample: True, r),
    "firstn": lambda r: readers.firstn(r, 1000),
    "map_readers": lambda r: readers.map_readers(lambda sample: sample, r),
    "shard": readers.shard,
    "shuffle": lambda r: readers.shuffle(r, 3),
    "xmap_readers": lambda r: readers.xmap_readers(lambda sample: sample, r, 2, 3),
    "xmap_readers unordered": lambda r: readers.xmap_readers(lambda s: s, r, 2, 3, order=False),
}
HOLDERS = ["buffered", "cache", "shuffle", "xmap_readers"]


@pytest.fixture(params=DECORATORS)
def decorate(request):
    return DECORATORS[request.param]


def test_the_catalogue_is_complete():
    functions = {name for name in readers.__all__ if inspect.isfunction(getattr(readers, name))}
    sources = {
        "csv",
        "idx",
        "image_folder",
        "images",
        "parquet",
        "table",
        "jsonl",
        "np_array",
        "text_file",
    }
    assert functions - set(DECORATORS) == {"current_pass", *sources}


@pytest.mark.parametrize("length", [0, 1, 3, 20])
def test_every_pass_is_whole_even_beside_another(decorate, length):
    reader = decorate([{"n": n} for n in range(length)])
    other = reader()
    next(other, None)
    for _ in range(2):
        assert sorted(sample["n"] for sample in reader()) == list(range(length))
    other.close()


def test_nothing_is_read_before_the_first_sample_is_asked_for(decorate):
    calls = []
    samples = decorate(lambda: calls.append(1) or [{}])()
    assert not calls
    assert list(samples) == [{}] and calls == [1]


def test_a_generator_object_is_refused_at_once(decorate):
    with pytest.raises(ArgumentError, match="only once"):
        decorate({} for _ in range(3))


def test_abandoning_closes_the_source(decorate):
    # With a reference held here, only an explicit close can end the source.
    source = ({"n": n} for n in count())
    samples = decorate(lambda: source)()
    next(samples)
    del samples
    assert inspect.getgeneratorstate(source) == inspect.GEN_CLOSED


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_the_source_s_error_keeps_type_and_traceback(decorate, kind):
    def failing_source():
        yield from [{}] * 5
        raise kind("mine")

    with pytest.raises(kind, match="mine") as caught:
        list(decorate(failing_source)())
    assert traceback.extract_tb(caught.tb)[-1].name == "failing_source"


def test_the_source_sees_the_pass(decorate):
    reader = decorate(lambda: ({"pass": readers.current_pass()} for _ in range(5)))
    with reading_pass(7):
        assert list(reader()) == [{"pass": 7}] * 5


def test_batches_stay_batches(decorate):
    groups = list(decorate(readers.batch([{"n": n} for n in range(4)], 2))())
    if type(groups[0]) is tuple:
        groups = [group[0] for group in groups]
    assert [type(group) for group in groups] == [readers.Batch] * 2


def refilling():
    sample = {"pixel": np.zeros(2), "words": []}
    for n in range(20):
        sample["pixel"][:], sample["words"][:], sample["label"] = n, [n], n
        yield sample


@pytest.mark.parametrize("name", ["batch", *HOLDERS])
def test_a_reused_buffer_and_dict_do_no_harm(name):
    reader = DECORATORS[name](refilling)
    for _ in range(2):
        seen = sorted((s["label"], s["pixel"][0], s["words"]) for s in list(reader()))
        assert seen == [(n, n, [n]) for n in range(20)]


@pytest.mark.parametrize("mapping", [readers.map_readers, readers.xmap_readers])
def test_a_mapper_that_edits_in_place_spoils_no_later_pass(mapping):
    def double(sample):
        sample["pixel"] *= 2
        return sample

    reader = mapping(double, [{"pixel": np.ones(1)}])
    assert [next(reader())["pixel"][0] for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: readers.batch([], 0), "batch_size must be a whole number"),
        (lambda: readers.batch([], 2, "no"), "drop_last must be True or False"),
        (lambda: readers.shuffle([], 1.5), "buf_size must be a whole number"),
        (lambda: readers.shuffle([], 2, seed=-1), "seed must be a whole number"),
        (lambda: readers.buffered([], 0), "size must be a whole number"),
        (lambda: readers.firstn([], -1), "n must be a whole number"),
        (lambda: readers.xmap_readers(abs, [], 0), "process_num must be a whole number"),
        (lambda: readers.xmap_readers(abs, [], 1, 0), "buffer_size must be a whole number"),
        (lambda: readers.chain(), "chain needs at least one reader"),
        (lambda: readers.chain([refilling, refilling]), "Unpack it"),
        (lambda: readers.compose([], 3), "reader 2 of compose must be"),
        (lambda: readers.map_readers(abs), "needs at least one reader"),
        (lambda: readers.map_readers(lambda a: a, [], []), "must take 2 samples"),
        (lambda: readers.map_readers(refilling, abs), r"order is map_readers\(func"),
        (lambda: readers.xmap_readers(refilling, abs), r"order is xmap_readers\(mapper"),
        (lambda: readers.filter(refilling, abs), r"order is filter\(predicate, reader"),
        (lambda: readers.filter([1], abs), r"order is filter\(predicate, reader"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
