import pytest

from oarlock import readers


@pytest.mark.parametrize("n", [0, 1, 3])
def test_firstn_pulls_exactly_n(n):
    source = iter(range(10))
    assert list(readers.firstn(lambda: source, n)()) == list(range(n))
    assert next(source) == n


def test_filter_works_as_in_python():
    assert list(readers.filter(lambda n: n % 2, range(6))()) == [1, 3, 5]
    assert list(readers.filter(None, ["a", "", "b"])()) == ["a", "b"]
    assert list(readers.filter(str.strip, ["a", " "])()) == ["a"]
