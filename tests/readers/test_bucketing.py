import numpy as np
import pytest

from oarlock import ArgumentError, DataError, readers
from oarlock.base.passes import reading_pass

LENGTHS = np.random.default_rng(0).integers(1, 50, 203).tolist()
SAMPLES = [{"id": at, "words": [0] * n, "image": np.zeros(99)} for at, n in enumerate(LENGTHS)]


def ids(reader, number=0):
    with reading_pass(number):
        return [[sample["id"] for sample in batch] for batch in reader()]


@pytest.mark.parametrize("key", [None, "words", lambda sample: len(sample["words"])])
def test_every_sample_comes_once_among_others_of_its_length(key):
    batches = ids(readers.bucket(SAMPLES, 10, key))
    assert sorted(at for batch in batches for at in batch) == list(range(203))
    assert list(map(len, batches)) == [10] * 20 + [3]
    lengths = [sorted(LENGTHS[at] for at in batch) for batch in batches[:-1]]
    assert lengths != sorted(lengths)
    joined = [n for batch in sorted(lengths) for n in batch]
    assert joined == sorted(joined)


@pytest.mark.parametrize(
    "make", [lambda n: ([0] * n, 1), lambda n: [[0] * n, 1], lambda n: [0] * n]
)
def test_other_forms_of_sample_are_measured(make):
    batches = list(readers.bucket([make(n) for n in (3, 9, 9, 3)], 2)())
    assert all(type(batch) is readers.Batch and batch[0] == batch[1] for batch in batches)


def test_only_the_last_batch_is_short_whatever_the_buffer():
    assert list(map(len, ids(readers.bucket(SAMPLES, 10, buf_size=35)))) == [10] * 20 + [3]


def test_the_order_depends_on_seed_and_pass_alone():
    reader = readers.bucket(SAMPLES, 10)
    assert ids(reader) == ids(reader) != ids(reader, 1)
    assert ids(reader) != ids(readers.bucket(SAMPLES, 10, seed=1))


def test_a_reused_list_is_copied():
    def reader():
        words = []
        for _ in range(4):
            words.append(0)
            yield {"words": words}

    assert sorted(len(s["words"]) for b in readers.bucket(reader, 2)() for s in b) == [1, 2, 3, 4]


def test_mistakes_are_named():
    with pytest.raises(ArgumentError, match="buf_size must be .* at least 10"):
        readers.bucket(SAMPLES, 10, buf_size=5)
    with pytest.raises(DataError, match="field 'word'"):
        ids(readers.bucket(SAMPLES, 10, "word"))
