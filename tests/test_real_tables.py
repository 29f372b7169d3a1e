"""The benchmark on real tables, in its short form."""

import pytest

from benchmarks import real_tables


@pytest.mark.slow
@pytest.mark.parametrize(("name", "margin"), [("cancer", 0.02), ("diabetes", 0.03)])
def test_the_automatic_model_keeps_up_with_the_linear_pipeline(name, margin):
    _, own, linear, _, _ = real_tables.measure(real_tables.TABLES[name], splits=3)
    assert own > linear - margin
