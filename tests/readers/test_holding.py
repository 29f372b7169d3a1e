from collections import Counter

import pytest

from oarlock import readers
from oarlock.base.passes import reading_pass


def test_batch_keeps_or_drops_the_short_last_one():
    assert list(readers.batch(range(5), 2)()) == [[0, 1], [2, 3], [4]]
    assert list(readers.batch(range(5), 2, drop_last=True)()) == [[0, 1], [2, 3]]
    assert list(readers.batch(range(4), 2)()) == [[0, 1], [2, 3]]


def order(number, seed=0, samples=range(3000)):
    with reading_pass(number):
        return list(readers.shuffle(samples, 100, seed)())


def test_the_order_depends_on_seed_and_pass_but_not_on_the_samples():
    assert order(2) == order(2) != sorted(order(2)) == list(range(3000))
    assert len({tuple(order(number, seed)) for number in range(3) for seed in range(3)}) == 9
    assert order(2, samples=[str(n) for n in range(3000)]) == [str(n) for n in order(2)]


def test_outside_a_trainer_the_calls_count_as_passes():
    reader = readers.shuffle(range(3000), 100)
    first, second = reader(), reader()
    assert list(second) == order(1)
    assert list(first) == order(0)
    with reading_pass(0):
        assert list(reader()) == order(0)


def test_a_buffer_that_holds_everything_shuffles_uniformly():
    reader = readers.shuffle(range(3), 10**12)
    tally = Counter(tuple(reader()) for _ in range(1200))
    assert len(tally) == 6 and all(160 < times < 240 for times in tally.values())


def test_the_buffer_slides_and_is_bounded():
    shuffled = order(0)
    assert all(n < position + 100 for position, n in enumerate(shuffled))
    assert max(position - n for position, n in enumerate(shuffled)) > 200


def test_cache_reads_its_source_once():
    calls = []
    reader = readers.cache(lambda: calls.append(1) or range(3))
    assert [list(reader()) for _ in range(3)] == [[0, 1, 2]] * 3
    assert calls == [1]


def test_a_failed_or_abandoned_pass_is_not_cached():
    failures = [OSError("once")]

    def flaky():
        yield from (0, 1)
        if failures:
            raise failures.pop()
        yield 2

    reader = readers.cache(flaky)
    assert list(readers.firstn(reader, 1)()) == [0]
    with pytest.raises(OSError, match="once"):
        list(reader())
    assert list(reader()) == list(reader()) == [0, 1, 2]


def test_editing_a_sample_leaves_the_cache_as_it_was():
    reader = readers.cache([{"words": [1]}])
    for _ in range(3):
        for sample in reader():
            assert sample == {"words": [1]}
            sample["words"].append(2)
