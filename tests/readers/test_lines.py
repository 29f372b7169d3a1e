import gzip
import tracemalloc
import zipfile

import pytest

from oarlock import ArgumentError, FileAccessError, FileFormatError, readers

LINES = ["first", "", "  café “fine”…\t", "last"]


@pytest.fixture
def read(tmp_path):
    def lines(content, **options):
        (tmp_path / "data").write_bytes(content)
        return list(readers.text_file(tmp_path / "data", **options)())

    return lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_every_way_of_saving_gives_the_same_lines(read, encoding, end):
    assert read(end.join(LINES).encode(encoding)) == LINES
    assert read(gzip.compress((end.join(LINES) + end).encode(encoding))) == LINES


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_cross_the_chunks_of_a_large_file(read, end, encoding):
    lines = ["x" * 65_535, *(f"é{n}" for n in range(40_000)), "y" * 200_000, "z"]
    assert read(end.join(lines).encode(encoding)) == lines


def test_only_line_feeds_split_a_file_that_has_them(read):
    lines = ["a\rb", "c\x85d\u2028e\u2029f\x0bg\x0ch\x1ci"]
    assert read("\n".join(lines).encode()) == lines


def test_the_smallest_files(read):
    assert read(b"") == read(b"\xef\xbb\xbf") == []
    assert read(b"\n") == read(b"\r") == read(b"\r\n") == [""]
    assert read(b"a\r\r") == ["a", ""]
    assert read(b"a\r\r\n") == ["a"]
    assert read(b"a\rb\n") == ["a", "b"]


def test_joined_files_lose_all_their_marks(read):
    assert read("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")) == ["a", "b"]


def test_a_late_accent_decides_the_encoding(read):
    with pytest.warns(UserWarning, match="data is not Unicode.* cp1252.*'café'.* encoding="):
        assert read(b"plain\n" * 50_000 + b"caf\xe9\n")[-1] == "café"
    with pytest.raises(FileFormatError, match="data, line 50002: .* encoding="):
        read("é\n".encode() + b"plain\n" * 50_000 + b"caf\xe9\n")


def test_an_encoding_that_is_named_gets_no_warning(read):
    content = "привет\n".encode("cp1251")
    assert read(content, encoding="cp1251") == ["привет"]
    for wrong in ("utf-9", "hex", 8):
        with pytest.raises(ArgumentError, match="encoding must name a text encoding"):
            read(content, encoding=wrong)


@pytest.mark.parametrize("end", [b"\n", b"\r"])
def test_it_streams(tmp_path, end):
    (tmp_path / "big").write_bytes((b"x" * 999 + end) * 10_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in readers.text_file(tmp_path / "big")()) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_a_damaged_gzip_file_is_no_shorter_file(read):
    packed = gzip.compress(b"line\n" * 100)
    for damaged in (packed[:-5], packed[:-8] + bytes(8), packed[:10] + b"\xff" * 20):
        with pytest.raises(FileFormatError, match="data is a gzip file that is cut short"):
            read(damaged)


def test_a_zip_file_is_named_as_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    with pytest.raises(FileFormatError, match="zip archive"):
        list(readers.text_file(tmp_path / "data.zip")())


def test_the_path_is_checked_and_fixed_at_the_call(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="Cannot read .*absent"):
        readers.text_file(tmp_path / "absent")
    with pytest.raises(FileAccessError, match="directory"):
        readers.text_file(tmp_path)
    (tmp_path / "a").write_text("a")
    monkeypatch.chdir(tmp_path)
    reader = readers.text_file("a")
    monkeypatch.chdir(tmp_path.parent)
    assert list(reader()) == ["a"]


@pytest.mark.parametrize("name", ["rt-polarity.neg", "rt-polarity.pos"])
def test_the_polarity_files(shared, name):
    path = shared(f"data/polarity/{name}")
    with pytest.warns(UserWarning, match="cp1252"):
        lines = list(readers.text_file(path)())
    assert len(lines) == 5331
    assert lines == path.read_bytes().decode("cp1252").split("\n")[:-1]
