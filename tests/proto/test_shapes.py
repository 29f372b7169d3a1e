import pytest

from oarlock import ConfigError
from oarlock.proto import ParameterConfig
from oarlock.proto.shapes import parameter_shape, same_layout


def test_a_parameter_has_its_dims_or_is_one_row():
    assert parameter_shape(ParameterConfig(size=6, dims=[2, 3])) == (2, 3)
    assert parameter_shape(ParameterConfig(size=6)) == (1, 6)
    with pytest.raises(ConfigError, match=r"'w' has size 5, but its dims \(2, 3\) hold 6"):
        parameter_shape(ParameterConfig(name="w", size=5, dims=[2, 3]))


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ((6, 1), (1, 6), True),
        ((1, 24), (2, 3, 4), True),
        ((2, 1, 3), (2, 3), True),
        ((), (1, 1), True),
        ((2, 3), (3, 2), False),
        ((6, 4), (2, 3, 4), False),
        ((5,), (2, 3), False),
        ((), (2,), False),
    ],
)
def test_layouts_match_only_where_the_order_is_beyond_doubt(first, second, same):
    assert same_layout(first, second) == same_layout(second, first) == same
