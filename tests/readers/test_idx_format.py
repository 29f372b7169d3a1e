import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from oarlock import FileFormatError, readers


def header(code, *shape):
    return struct.pack(f">2xBB{len(shape)}I", code, len(shape), *shape)


@pytest.fixture(params=[bytes, gzip.compress], ids=["plain", "gzip"])
def reader_of(request, tmp_path):
    def make(content):
        (tmp_path / "data").write_bytes(request.param(content))
        return readers.idx(tmp_path / "data")

    return make


@pytest.mark.parametrize(
    ("code", "letter", "dtype", "value"),
    [
        (0x08, "B", np.uint8, 200),
        (0x09, "b", np.int8, -100),
        (0x0B, "h", np.int16, -300),
        (0x0C, "i", np.int32, -70_000),
        (0x0D, "f", np.float32, 1.5),
        (0x0E, "d", np.float64, 0.1),
    ],
)
def test_every_type(reader_of, code, letter, dtype, value):
    rows = list(reader_of(header(code, 2, 1, 2) + struct.pack(f">4{letter}", 1, 2, 3, value))())
    assert [row.tolist() for row in rows] == [[[1, 2]], [[3, value]]]
    assert rows[0].dtype == dtype


def test_one_axis_gives_scalars_and_no_rows_give_nothing(reader_of):
    assert list(reader_of(header(8, 3) + bytes([5, 0, 4]))()) == [5, 0, 4]
    assert list(reader_of(header(8, 0, 28, 28))()) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>", "not an IDX file"),
        (header(7, 1) + b"a", "not an IDX file"),
        (header(8), "not an IDX file"),
        (header(8, 2, 2)[:-1], "ends inside its header"),
        (header(8, 2, 2) + b"abc", r"holds 3 bytes .* shape \(2, 2\), which is 4 bytes"),
        (header(8, 2, 2) + b"abcde", "holds (5|more than 4) bytes"),
        (header(8, 2**32 - 1, 28, 28) + b"abc", "cut short or damaged"),
        (header(8, 2**32 - 1, 0), "rows are empty"),
        (header(8, 0, *[2**32 - 1] * 3), "impossibly large"),
    ],
)
def test_a_bad_file_is_refused_before_any_row_or_allocation(reader_of, content, message):
    reader = reader_of(content)
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=f"data .*{message}"):
            next(reader())
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_cut_gzip_file(tmp_path):
    (tmp_path / "data").write_bytes(gzip.compress(header(8, 3) + b"abc")[:-3])
    with pytest.raises(FileFormatError, match="cut short"):
        next(readers.idx(tmp_path / "data")())
