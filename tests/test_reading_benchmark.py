"""The benchmark of reading gives every contender all the rows."""

import sys

import pytest

from benchmarks import reading


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("name", "ours"),
    [("mixed.csv", "train"), ("mixed.jsonl", "shuffled"), ("numbers.parquet", "shuffled")],
)
def test_both_read_the_whole_table(tmp_path, monkeypatch, name, ours):
    monkeypatch.setattr(reading, "_ROWS_AT_ONCE", 3000)
    reading.write(path := tmp_path / name, 12_000)
    assert [reading.measure(each, path)["rows"] for each in ("pandas", ours)] == [12_000] * 2
