import gzip
import json
import tracemalloc

import numpy as np
import pytest

from oarlock import ArgumentError, FileFormatError, readers
from oarlock.readers.sources import lines
from oarlock.readers.sources.tabular import json_table

CLEAN = (
    '{"id": "007", "n": 1, "h": 2, "v": [1, 2], "é": true}\n'
    '{"v": [3, 4.5], "é": false, "n": 0, "h": 1.5, "id": "1e5"}\n'
)
SAMPLES = [
    {"id": "007", "n": 1, "h": 2.0, "v": [1, 2], "é": True},
    {"id": "1e5", "n": 0, "h": 1.5, "v": [3, 4.5], "é": False},
]
LONG = '{"a": 1}\n' * 2000


@pytest.fixture
def read(tmp_path):
    def samples(content, **options):
        path = tmp_path / "data.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reader = readers.jsonl(path, **options)
        next(reader())
        return list(reader())

    return samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_way_of_saving_gives_the_same_samples(read, encoding):
    content = CLEAN.replace("\n", "\r\n \r\n").encode(encoding)
    assert repr(read(content)) == repr(read(gzip.compress(content))) == repr(SAMPLES)


def test_gathering_goes_by_key_and_unrolls_lists(read):
    samples = read(CLEAN, gather={"x": ...}, keep="n", drop="id")
    assert [list(each) for each in samples] == [["x", "n"]] * 2
    expected = np.float32([[2, 1, 2, 1], [1.5, 3, 4.5, 0]])
    np.testing.assert_array_equal([each["x"] for each in samples], expected, strict=True)


def test_types_convert(read):
    types = {"a": int, "b": str, "c": ["no", "yes"]}
    assert read('{"a": "12", "b": 3, "c": "yes"}', types=types) == [{"a": 12, "b": "3", "c": 1}]


@pytest.mark.parametrize(
    ("line", "message", "options", "last"),
    [
        ('{"a": null}', "'a': .*missing=", {"missing": 7}, {"a": 7}),
        ('{"a": NaN}', "'a': .*missing=", {"missing": 7}, {"a": 7}),
        ("{}", "'a': .*missing=", {"missing": 0.5}, {"a": 0.5}),
    ],
)
def test_a_late_change_has_a_place_and_an_option(read, line, message, options, last):
    with pytest.raises(FileFormatError, match=f"data.jsonl, line 2001, key {message}"):
        read(LONG + line)
    assert repr(read(LONG + line, **options)[-1]) == repr(last)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1,}', r"column \d: this is not JSON"),
        ("[1]", "one whole JSON object"),
        ('{"a": 1, "a": 2}', "'a' comes twice"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": [1, 2]}', "where a number is needed"),
        ('{"a": 1e39}', "too large for float32"),
        ('{"a": Infinity}', "infinite"),
        ('{"a": [[1]]}', "where a number is needed"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(FileFormatError, match=f"line 3.*{message}"):
        read('{"a": 1}\n\n' + line, gather={"x": ...})


def test_a_misspelt_key_cannot_leak_into_a_vector(read):
    with pytest.raises(ArgumentError, match="Did you mean 'label'"):
        read('{"a": 1, "label": 0}', gather={"x": ...}, drop="lable")


def test_it_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(json_table, "BLOCK_BYTES", 1 << 18)
    (tmp_path / "big").write_text(f'{{"a": 1, "b": "{"x" * 2000}"}}\n' * 10_000)
    tracemalloc.start()
    try:
        assert sum(each["a"] for each in readers.jsonl(tmp_path / "big")()) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("line", "options", "first", "last"),
    [
        ('{"a": 2.5}', {}, {"a": 1.0}, {"a": 2.5}),
        ('{"a": "dry"}', {}, {"a": "1"}, {"a": "dry"}),
        ('{"a": "2"}', {"types": {"a": int}}, {"a": 1}, {"a": 2}),
        ('{"a": true}', {"types": {"a": int}}, {"a": 1}, {"a": 1}),
        ('{"a": "n/a"}', {"missing": 0}, {"a": 1}, {"a": 0}),
        ('{"a": 2, "b": "x"}', {}, {"a": 1, "b": ""}, {"a": 2, "b": "x"}),
        ('{"a": 2}', {"keep": "b", "types": {"b": str}}, {"b": ""}, {"b": ""}),
    ],
)
def test_the_whole_file_decides_keys_and_types(read, monkeypatch, line, options, first, last):
    monkeypatch.setattr(json_table, "BLOCK_BYTES", 5000)
    samples = read(LONG + line, **options)
    assert repr([samples[0], samples[-1]]) == repr([first, last])


def test_lists_and_objects_are_passed_on_as_they_are(read):
    values = [[[0, 0.5], [3, 1]], {"k": ["a", 1]}, [], "NA", [2**70]]
    samples = read("".join(json.dumps({"v": each}) + "\n" for each in values))
    assert repr([each["v"] for each in samples]) == repr(values)


def test_a_vector_has_one_length(read):
    with pytest.raises(FileFormatError, match="line 2, key 'a': found 1 values, but the first"):
        read('{"a": [1, 2]}\n{"a": [1]}', gather={"x": ...})


def test_half_a_surrogate_pair_is_replaced(read):
    assert read('{"a": "cut \\ud83d"}') == [{"a": "cut \ufffd"}]


FLAT = {
    "n": "1",
    "x": "0.5",
    "s": '"\\ud83d\\ude42 é"',
    "day": '"2024-01-02"',
    "b": "true",
    "v": "[1, 2]",
}
ODD = [
    "null",
    "NaN",
    "2",
    "2.0",
    "-1e3",
    "9" * 19,
    '""',
    '" NA "',
    '"x"',
    "false",
    "[]",
    "[0.5, 1]",
]
ODD += ['"\\udc00"', "{}", '1, "n": 2', '1, "new": 2', "01"]


def flat_line(values):
    return "{" + ", ".join(f'"{key}": {value}' for key, value in values.items()) + "}\n"


def test_flat_lines_need_no_python_for_a_row(read, monkeypatch):
    monkeypatch.setattr(json_table.JsonTable, "_records", lambda *_: pytest.fail("row by row"))
    assert read((flat_line(FLAT) + "\r\n") * 9) == [json.loads(flat_line(FLAT))] * 9


@pytest.mark.parametrize("key", FLAT)
def test_arrow_gives_what_python_makes_of_each_line(tmp_path, monkeypatch, key):
    monkeypatch.setattr(json_table, "BLOCK_BYTES", 300)
    monkeypatch.setattr(lines, "_CHUNK", 101)
    path = tmp_path / "t.jsonl"

    def outcome():
        try:
            return repr(list(readers.table(path)()))
        except FileFormatError as error:
            return str(error)

    for odd in ODD:
        path.write_bytes(
            (flat_line(FLAT) * 6 + flat_line(FLAT | {key: odd}) + flat_line(FLAT)).encode()
        )
        quick = outcome()
        with monkeypatch.context() as patch:
            patch.setattr(json_table, "_flat", lambda *_: None)
            assert quick == outcome()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_late_line_has_its_number(read, monkeypatch, end):
    monkeypatch.setattr(json_table, "BLOCK_BYTES", 300)
    monkeypatch.setattr(lines, "_CHUNK", 101)
    with pytest.raises(FileFormatError, match="line 201, column 1"):
        read(f'{{"a": 1}}{end}' * 200 + f"no{end}" * 2)


@pytest.mark.parametrize("other", ["null", "{}"])
def test_a_long_whole_number_among_fractions_is_a_number(read, other):
    samples = read(f'{{"a": 0.5, "b": {other}}}\n{{"a": {10**17 + 1}}}\n', keep="a")
    assert samples == [{"a": 0.5}, {"a": 1e17}]


@pytest.mark.parametrize("block_bytes", [1, 1000])
@pytest.mark.parametrize("other", ["null", "{}"])
def test_so_is_one_in_a_list(read, monkeypatch, other, block_bytes):
    monkeypatch.setattr(json_table, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(lines, "_CHUNK", 7)
    text = "".join(f'{{"a": [{a}, {10**17 + 1}], "b": {other}}}\n' for a in (0.5, 2))
    samples = read(text, gather={"x": ["a"]}, drop="b", dtype="float64")
    assert [each["x"].tolist() for each in samples] == [[0.5, 1e17], [2, 1e17]]


@pytest.mark.parametrize("other", ["null", "{}"])
def test_the_sign_of_zero_does_not_depend_on_other_keys(read, other):
    samples = read(f'{{"a": -0.0, "b": {other}}}\n{{"a": -0}}\n', keep="a")
    assert [str(each["a"]) for each in samples] == ["-0.0", "0.0"]
