"""The benchmark of reading gives every contender all the rows."""

import sys

import pytest

from benchmarks import reading


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_both_read_the_whole_table(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(reading, "_ROWS_AT_ONCE", 3000)
    reading.write(path := tmp_path / f"table.{suffix}", 12_000)
    assert [reading.measure(name, path)["rows"] for name in ("pandas", "shuffled")] == [12_000] * 2
