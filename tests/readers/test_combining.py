import numpy as np
import pytest

from oarlock import DataError, readers


def test_chain_starts_each_reader_in_its_turn():
    started = []
    samples = readers.chain([1, 2], lambda: started.append(1) or [3])()
    assert [next(samples), next(samples)] == [1, 2] and not started
    assert list(samples) == [3]


def test_compose_splices_tuples_and_wraps_the_rest():
    reader = readers.compose([(1, 2)], [[3, 4]], [None], [{"a": 5}])
    assert list(reader()) == [(1, 2, [3, 4], None, {"a": 5})]


def test_compose_takes_arrays():
    ((row, label),) = readers.compose(np.ones((1, 3)), [7])()
    assert row.tolist() == [1, 1, 1] and label == 7


def test_compose_merges_dicts_into_a_new_one():
    left = {"a": 1}
    assert list(readers.compose([left], [{"b": 2}])()) == [{"a": 1, "b": 2}]
    assert left == {"a": 1}


def test_a_repeated_key_is_refused():
    with pytest.raises(DataError, match="Readers 1 and 3 .* field 'a' in sample 0"):
        list(readers.compose([{"a": 1}], [{"b": 2}], [{"a": 3}])())


@pytest.mark.parametrize(("lengths", "short"), [((2, 3), 1), ((3, 2), 2)])
def test_unequal_lengths(lengths, short):
    sources = [range(length) for length in lengths]
    with pytest.raises(readers.ComposeNotAligned, match=f"Reader {short} .* after 2 samples"):
        list(readers.compose(*sources)())
    assert list(readers.compose(*sources, check_alignment=False)()) == [(0, 0), (1, 1)]
    assert issubclass(readers.ComposeNotAligned, DataError)


def test_batches_are_composed_sample_by_sample():
    (group,) = readers.compose(readers.batch([1, 2], 2), readers.batch([3, 4], 2))()
    assert type(group) is readers.Batch and group == [(1, 3), (2, 4)]
    with pytest.raises(readers.ComposeNotAligned, match=r"sizes \[2, 1\]"):
        list(readers.compose(readers.batch([1, 2], 2), readers.batch([3, 4], 1))())
