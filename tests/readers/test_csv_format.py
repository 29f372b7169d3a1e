import csv
import gzip
import io
import tracemalloc

import numpy as np
import pytest

from oarlock import ArgumentError, FileFormatError, readers
from oarlock.readers.sources import lines
from oarlock.readers.sources.tabular import csv_file
from oarlock.readers.sources.tabular.opening import open_table

CLEAN = 'id,city,age,height\n007,Zürich,34,1.82\n1e5,"Bonn, ""DE""",1045,-2\nA4,Köln,5,1250.5\n'
GERMAN = 'id;city;age;height\n007;Zürich;34;1,82\n1e5;Bonn, "DE";1.045;-2\nA4;Köln;5;1.250,5\n'
SAMPLES = [
    {"id": "007", "city": "Zürich", "age": 34, "height": 1.82},
    {"id": "1e5", "city": 'Bonn, "DE"', "age": 1045, "height": -2.0},
    {"id": "A4", "city": "Köln", "age": 5, "height": 1250.5},
]
FORMS = {
    "clean": CLEAN,
    "semicolons": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars and spaces": GERMAN.replace(";", " | "),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n \n"),
    "title": "People\n" + CLEAN,
    "title with commas": "People, by city, 2024\n\n" + CLEAN,
    "title with commas over semicolons": "People, 2024\n" + GERMAN,
    "padded titles": "People;;;\nSaved;2024;;\n;;;\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "a delimiter ends each line": CLEAN.replace("\n", ",\n"),
    "a delimiter ends each row": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "an empty first column": "," + CLEAN.replace("\n", "\n,"),
    "thousands": CLEAN.replace("1045", '"1,045"').replace("1250.5", "1\u00a0250.5"),
    "a minus behind": CLEAN.replace("-2", "2-"),
    "a minus as brackets": CLEAN.replace("-2", "(2)"),
    "full-width digits": CLEAN.replace("1.82", "\uff11\uff0e\uff18\uff12"),
    "a code fence": f"```csv\n{CLEAN}```\n",
    "units": CLEAN.replace("\n", "\n,,years,[m]\n", 1),
    "dashes for units": CLEAN.replace("\n", "\n,,-,-\n", 1),
    "a total that adds up": GERMAN + "Summe;;1.084;1.250,3\n;;;\n",
    "joined files": CLEAN.replace("\nA4", "\n\ufeffid,city,age,height\nA4"),
    "pandas' index": ",{}\n7,{}\n0,{}\n3,{}\n".format(*CLEAN.splitlines()),
    "spaces before quotes": CLEAN.replace(',"', ',  "').replace('",', '" ,'),
    "a true minus": CLEAN.replace("-", "\u2212"),
}
LONG = "a,b\n" + "1,x\n" * 2010
LATE = 2012


@pytest.fixture
def read(tmp_path):
    def samples(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reader = readers.csv(path, **options)
        next(reader())
        return list(reader())

    return samples


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_gives_the_same_samples(read, form):
    assert repr(read(FORMS[form])) == repr(SAMPLES)
    gathered = read(FORMS[form], gather={"x": ["height", "age"]})
    expected = np.float32([[1.82, 34], [-2, 1045], [1250.5, 5]])
    np.testing.assert_array_equal([each["x"] for each in gathered], expected, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_every_encoding_gives_the_same_samples(read, encoding):
    assert read(GERMAN.encode(encoding)) == read(gzip.compress(CLEAN.encode(encoding))) == SAMPLES


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": ["c", "a"]}, {"c": 3, "a": 1}),
        ({"drop": "b"}, {"a": 1, "c": 3}),
        ({"gather": {"x": ["c", "a"]}}, {"x": [3.0, 1.0], "b": 2}),
        ({"gather": {"x": ...}, "keep": "b"}, {"x": [1.0, 3.0], "b": 2}),
        ({"gather": {"x": ..., "c": "c"}, "drop": "a"}, {"x": [2.0], "c": [3.0]}),
        ({"gather": {"x": "a"}, "keep": []}, {"x": [1.0]}),
        ({"types": {"a": str, "b": float, "c": ["4", "3"]}}, {"a": "1", "b": 2.0, "c": 1}),
        ({"gather": {"x": ...}, "types": {"c": ["4", "3"]}}, {"x": [1.0, 2.0, 1.0]}),
    ],
)
def test_columns_go_where_they_are_sent(read, options, expected):
    (sample,) = read("a,b,c\n1,2,3\n", **options)
    assert repr({k: np.asarray(v).tolist() for k, v in sample.items()}) == repr(expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2,5"], [1.0, 2.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234.0, 0.5]),
        (["0.123", "1.234"], [0.123, 1.234]),
        (["9007199254740993", "-1"], [9007199254740993, -1]),
        (["12", "1 234"], [12, 1234]),
        (["12345", "02134"], ["12345", "02134"]),
        (["1", "2", "3", "x"], ["1", "2", "3", "x"]),
        (["1", "12345678901234567890"], ["1", "12345678901234567890"]),
        (["0x10", "1"], ["0x10", "1"]),
        (["(1)", "(2)"], ["(1)", "(2)"]),
        (["true", "FALSE"], ["true", "FALSE"]),
        (["2024-01-02", "2024-01-03"], ["2024-01-02", "2024-01-03"]),
        (["1e5", "x", "y", "NA"], ["1e5", "x", "y", "NA"]),
        (["192.168.100.200", "555 123 456"], ["192.168.100.200", "555 123 456"]),
        (["1_000", "01.02.2024", '"a\n\nb"'], ["1_000", "01.02.2024", "a\n\nb"]),
    ],
)
def test_a_column_has_one_type(read, cells, expected):
    samples = read("a;b\n" + "".join(f"{cell};1\n" for cell in cells))
    assert repr([each["a"] for each in samples]) == repr(expected)


def test_a_comma_as_delimiter_vouches_for_the_point(read):
    assert read("a,b\n1.234,2\n") == [{"a": 1.234, "b": 2}]


def test_numbers_may_be_names_beside_a_plain_name(read):
    assert read("label,0,1\n7,8,9\n") == [{"label": 7, "0": 8, "1": 9}]


def test_a_fill_that_is_not_whole_makes_the_column_float(read):
    assert repr(read("a,b\n1,2\n,3\n", missing={"a": np.nan})) == repr(
        [{"a": 1.0, "b": 2}, {"a": np.nan, "b": 3}]
    )


@pytest.mark.parametrize(
    ("content", "message", "options", "last"),
    [
        ("a;b\n1,234;2\n", r"2, column 1 \('a'\): '1,234' could", {"decimal": ","}, [1.234, 2]),
        ("a\tb\n2\t1.234\n", "2, column 2 .*1.234 or 1234", {"decimal": ","}, [2, 1234]),
        ('a,b\n"1,234",2\n', "2, column 1 .*decimal=", {"decimal": "."}, [1234, 2]),
        ('a,b\n1.234,"1,2"\n', "2, column 1 .*decimal=", {"decimal": ","}, [1234, 1.2]),
        ("a\n1.234\n", "2, column 1 .*decimal=", {"decimal": "."}, [1.234]),
        ("a;b\n1.5;1,2\n", "2, column 2 .*decimal mark", {"decimal": "."}, [1.5, "1,2"]),
        ("1,x\n2,y\n", "1, column 1: .*names=", {"names": ["a", "b"]}, [2, "y"]),
        ("spam,hi\nspam,yo\n", "1, column 1: .*names=", {"names": ["a", "b"]}, ["spam", "yo"]),
        ("0,1\n2,3\n", "1, column 1: .*header=True", {"header": True}, [2, 3]),
        ("a,a\n1,2\n", "1, column 2 .*same name", {"names": ["a", "b"], "header": True}, [1, 2]),
        (",a\nx,5\n", "2, column 1: .*no name", {"drop": [""]}, [5]),
        ('a,b\nw,1\n"x\ny",\n', "4, column 2 .*empty cell", {"missing": 9}, ["x\ny", 9]),
        ("a,b\n1,2\nNA,3\n?,4\n", "3, column 1 .*missing=", {"missing": {"a": 0}}, [0, 4]),
        ("a,b\n1,2\n1,2\nSum,5\n", "4, column 1 .*sum up", {"skip_footer": 1}, [1, 2]),
        ("a,b\nx,y\n" + "1,2\n" * 4, "2, column 1: .*words", {"header": True}, ["1", "2"]),
        ("a,b\n1,2\n3\n", "3, column 2 .*has 1 cell,", {"skip_footer": 1}, [1, 2]),
        ("a,b\n1,2\n3,4,5\n", "3, column 3: .*has 3 cells", {"skip_footer": 1}, [1, 2]),
        ("a,b\nx,2\nTotal,2\n", "3, column 1 .*skip_footer=1", {"skip_footer": 1}, ["x", 2]),
        ("a,b\nx,2\nmean,2\n", "3, column 1 .*skip_footer=0", {"skip_footer": 0}, ["mean", 2]),
        ('a,b\n1,"x\n2,y\n', "2, column 2: a quote opens", {"quote": None}, [2, "y"]),
        ('a,b\n1,"x\n2,"y"\n', "2, column 2: a quote opens", {"quote": None}, [2, '"y"']),
        ("text\nso, so\nno, go\n", "1, column 1: .*title", {"delimiter": "\t"}, ["no, go"]),
        ("People\nname,city\nA,B\n", "1, column 1: .*=1", {"skip_lines": 1}, ["A", "B"]),
        (LONG + '1,"x\n', f"{LATE}, column 2: a quote", {"quote": None}, [1, '"x']),
        (LONG.replace("x", "") + "1,5\n", "2, column 2 ", {"missing": {"b": 0}}, [1, 5]),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_doubt_has_a_place_and_an_option(read, content, message, options, last):
    with pytest.raises(FileFormatError, match=f"data.csv, line {message}"):
        read(content)
    assert repr(list(read(content, **options)[-1].values())) == repr(last)


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e39", "1e999", "1_0", "1 2", "x", '"1,234"'])
def test_a_vector_takes_no_bad_cell(read, cell):
    with pytest.raises(FileFormatError, match=r"line 3, column 2 \('b'\)"):
        read(f"a,b\n1,2\n3,{cell}\n", gather={"x": ...})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no rows"),
        ("a,b\n", "no rows below"),
        ("a,b\nr,1,2\ns,3,4\n", "line 2, column 3: this row has 3 cells"),
        ("id,tags\n1,a;b\n2,c;d\n3;e\n", "line 4, column 2"),
        ('a,b\n1,2\n3,"' + "x\n" * 70_000, "line 3, column 2: a quote opens"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_refused(read, content, message):
    with pytest.raises(FileFormatError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "heigth"}, "Did you mean 'height'"),
        ({"gather": ["age"]}, "gather must be a dict"),
        ({"gather": {"x": {"age", "height"}}}, "must be a list of names"),
        ({"gather": {"x": ..., "y": ...}}, "Only one vector"),
        ({"gather": {"age": ["height"]}}, "also a column"),
        ({"keep": "age", "drop": "age"}, "also in keep"),
        ({"types": {"age": bool}}, "must be int, float, str"),
        ({"missing": "NA"}, "missing must be the number"),
        ({"header": 1}, "skip_lines="),
        ({"header": False}, "needs names="),
        ({"delimiter": ", "}, "one character"),
    ],
)
def test_bad_options_are_refused(read, options, message):
    with pytest.raises(ArgumentError, match=message):
        read(CLEAN, **options)


def test_it_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 1 << 18)
    (tmp_path / "big").write_text("a,b\n" + f"1,{'x' * 2000}\n" * 10_000)
    tracemalloc.start()
    try:
        assert sum(each["a"] for each in readers.csv(tmp_path / "big")()) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_repeated_first_row_of_text_is_named(read):
    with pytest.raises(FileFormatError, match="line 3.* repeats line 1"):
        read("a,b\nc,d\na,b\n")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 50)
    monkeypatch.setattr(csv_file, "_FIRST_CHARACTERS", 50)
    monkeypatch.setattr(lines, "_CHUNK", 37)


@pytest.mark.parametrize(
    ("late", "first", "last"),
    [("0.5", 1.0, 0.5), ("1e2", 1.0, 100.0), ("dry", "1", "dry"), ("007", "1", "007")],
)
def test_the_whole_column_decides_its_type(read, small_blocks, late, first, last):
    samples = read("a,b\n" + "1,x\n" * 300 + f"{late},x\n")
    assert repr([samples[0]["a"], samples[-1]["a"]]) == repr([first, last])


def test_a_late_number_shows_the_decimal_mark(read, small_blocks):
    assert read("a;b\n" + "1,234;2\n" * 300 + "1;0,5\n")[0] == {"a": 1.234, "b": 2.0}


def test_a_document_is_kept_as_written(read):
    text = ' Dear "you",\r\n\r\n\ufeff' + "x" * 200_000 + "\rP.S.\t\n"
    quoted = text.replace('"', '""')
    assert read(f'text,n\r\n"{quoted}", 1\r\n so ,2\r\n') == [
        {"text": text, "n": 1},
        {"text": "so", "n": 2},
    ]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,b\n,\n1,2\n,\n\n3,4\n,\n,\n", {"missing": 0}, [0, 1, 0, 3]),
        ("a,b\n1,2\n,\n3,4\n", {}, [1, 3]),
        ("a,b\n-,\n1,2\n-,4\n", {"missing": 0}, [0, 1, 0]),
        ("a,b\n1,2\n,\n3,4\n", {"missing": {"a": 9}}, [1, 3]),
        ("a,b\n1,2\n,\n3,4\n", {"missing": {"a": 9}, "keep": "a"}, [1, 9, 3]),
        ("a,b\n1,x\n,\n3,x\n", {"missing": 0, "types": {"b": ["x"]}}, [1, 3]),
        ('a\n1\n""\n\n3\n\n', {"missing": 0}, [1, 0, 0, 3]),
        ("a\r\r\n1\r\r\n3\r\r\n", {"missing": 0}, [1, 3]),
    ],
)
def test_an_empty_row_is_a_sample_where_its_cells_are_filled(read, content, options, expected):
    assert [each["a"] for each in read(content, **options)] == expected


def test_columns_are_found_in_any_letter_case(read):
    options = {"gather": {"x": ["AGE"]}, "keep": "City", "types": {"Age": int}}
    assert read(CLEAN, **options, missing={"aGe": 0})[0] == {"x": [34], "City": "Zürich"}
    assert read("a,A\n1,2\n", keep="A") == [{"A": 2}]


@pytest.mark.parametrize("seed", range(30))
def test_what_the_standard_library_writes_comes_back(tmp_path, small_blocks, seed):
    random = np.random.default_rng(seed)
    delimiter, end = ",;\t§"[seed % 4], ["\n", "\r\n", "\r"][seed % 3]
    letters = [*'ab ,;"\n\r\té', "\r\n"]
    pad = " " if (everything := seed % 2) else ""
    rows = [
        [n, f"{pad}<{''.join(random.choice(letters, random.integers(30)))}>", random.normal()]
        for n in range(random.integers(1, 300))
    ]
    quoting = csv.QUOTE_ALL if everything else csv.QUOTE_MINIMAL
    with open(tmp_path / "t", "w", newline="", encoding="utf-8") as stream:
        for row in [["n", "text", "x"], *rows]:
            # The writer quotes a line end only if its own has that character.
            csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
            stream.write(line.getvalue()[:-2] + end)
    reader = readers.csv(tmp_path / "t", delimiter=delimiter)
    assert [list(each.values()) for each in reader()] == rows
    first = len(rows) // 2
    assert [list(each.values()) for each in reader.starting_at(first)] == rows[first:]


def test_a_late_fault_has_its_line(read, small_blocks):
    start = "a,b\n" + '1,"x\ny"\n\n' * 250
    for end, message in [("2\n", "has 1 cell"), ('2,"x\n', "a quote"), (",x\n", "empty cell")]:
        with pytest.raises(FileFormatError, match=f"line 752, .*{message}"):
            read(start + end + "3,z\n" * 20)


def test_a_footer_may_span_blocks(read, small_blocks):
    samples = read("a,b\n" + "1,2\n" * 300 + "a long note\n,\n" * 20, skip_footer=20)
    assert samples == [{"a": 1, "b": 2}] * 300


def test_a_file_that_has_changed_is_read_afresh(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n")
    reader = readers.csv(path)
    before = reader.fingerprint()
    assert list(reader()) == [{"a": 1, "b": 2}]
    path.write_text("a,b\nx,2\ny,3\n")
    assert list(reader()) == [{"a": "x", "b": 2}, {"a": "y", "b": 3}]
    assert reader.fingerprint() != before


@pytest.mark.parametrize("seed", range(40))
def test_the_size_of_blocks_changes_nothing(read, monkeypatch, seed):
    """One odd row anywhere among regular ones, whose blocks the first reading does not parse."""
    random = np.random.default_rng(seed)
    odd = [
        "2.5,1.5,a,",
        "007,1.5,a,",
        "1,1.5,a,7",
        ",,,",
        "",
        "1,,a,",
        "1,x,a,",
        "1,1.5",
        "a,b,c,d",
    ]
    rows = ['3,0.25,"u, v",'] * 260
    rows[random.choice([random.integers(201, 260), 259])] = (odd * 5)[seed]
    options = [{}, {"missing": 0}, {"skip_footer": 2}][seed // len(odd) % 3]

    def outcome():
        try:
            return repr(read("\n".join(["a,b,c,d", *rows]), **options))
        except FileFormatError as error:
            return str(error)

    whole = outcome()
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 200)
    monkeypatch.setattr(lines, "_CHUNK", 101)
    assert outcome() == whole


ODD_CELLS = ["", "NA", "nan", "7", "007", "-0", "1e999", "1e-3", "1.5", "1,5", "1.234", "x", " 2 "]
ODD_CELLS += ['"3"', '" x"', '"a\nb"', '5"', "true", "9" * 19, "Feb 30, 2024", "Feb 3, 2024"]


@pytest.mark.parametrize("seed", range(63))
def test_regular_blocks_give_what_python_makes_of_each_row(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    delimiter, real = [(",", "0.25"), (";", "0,25"), (", ", '"0,25"')][seed // len(ODD_CELLS)]
    rows = [[str(n), real, '"u,\r\n""é"""', '"Jan 13, 2024"', "TRUE"] for n in range(90)]
    rows[20][1] = random.choice([real, "NA"])
    rows[random.integers(50, 80)][random.integers(5)] = ODD_CELLS[seed % len(ODD_CELLS)]
    text = "\r\n".join(map(delimiter.join, [list("abcde"), *rows]))
    (path := tmp_path / "t.csv").write_bytes(text.encode())
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 250)
    monkeypatch.setattr(lines, "_CHUNK", 101)

    def outcome(reader):
        try:
            return repr(list(reader(path).starting_at(seed % 2 * 33)))
        except FileFormatError as error:
            return str(error)

    quick = outcome(readers.table), outcome(readers.csv)
    monkeypatch.setattr(csv_file.CsvFile, "checks", lambda *_: [])
    monkeypatch.setattr(csv_file.CsvFile, "_parsed", lambda *_: None)
    assert quick == (outcome(readers.table), outcome(readers.csv))


MORE_CELLS = ["0x1f", "inf", "NAN", "+3", "\t4", "5 ", "x\u00a0", 'a"b', '"a"b', '"', "\n", '"07"']


@pytest.mark.parametrize(
    "cell",
    [
        "007",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ODD_CELLS + MORE_CELLS if it != "007"),
    ],
)
@pytest.mark.parametrize(("delimiter", "real"), [(",", "0.25"), (";", "0,25")])
def test_cells_that_the_first_reading_keeps_are_those_of_a_second(
    tmp_path, monkeypatch, cell, delimiter, real
):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 400)
    monkeypatch.setattr(lines, "_CHUNK", 101)

    def outcome(room):
        table = open_table(path, encoding="utf-8")
        try:
            table.keep(room)
            found = [table.read(types=it).to_pydict() for it in ({}, dict.fromkeys("abcde", str))]
        except FileFormatError as error:
            return str(error)
        assert bool(table._survey.kept) == (room > 1000)
        return found, table.schema, [table.has_gaps(at) for at in range(2)]

    for at in range(5 if delimiter == "," else 2):
        rows = [[str(n), real, '"u,""é"""', "2024-01-13 09:30", "TRUE"] for n in range(60)]
        rows[45][at] = cell
        text = "\r\n".join(map(delimiter.join, [list("abcde"), *rows]))
        (path := tmp_path / "t.csv").write_bytes(text.encode())
        assert outcome(10**6) == outcome(0)
    assert outcome(500) == outcome(0)


def test_hundreds_of_columns_of_dates(read):
    names = [f"c{at}" for at in range(900)]
    samples = read(f"n,{','.join(names)}\n" + ("1" + ",2024-01-13" * 900 + "\n") * 60)
    assert samples == [{"n": 1} | dict.fromkeys(names, "2024-01-13")] * 60


def test_a_quote_that_is_text_hides_no_spaces(read, small_blocks):
    assert (
        read("a, b, c\n" + '5", x y , 1\n' * 99, quote=None)
        == [{"a": '5"', "b": "x y", "c": 1}] * 99
    )


def test_a_file_that_is_cut_during_a_pass_is_no_shorter_file(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 1 << 16)
    (path := tmp_path / "t.csv").write_text("a,b\n" + f"1,{'x' * 5000}\n" * 1000)
    next(samples := readers.csv(path)())
    path.write_text("a,b\n")
    with pytest.raises(FileFormatError, match="has changed while it was being read|no rows"):
        list(samples)


@pytest.mark.parametrize("length", [1, 2, 20, 21, 80])
def test_a_row_may_be_longer_than_a_block(read, small_blocks, length):
    names = [f"c{at}" for at in range(60)]
    row = ",".join(['"' + "x" * length + '"', *"1" * 59])
    samples = read("\n".join([",".join(names), row, row]))
    assert samples == [dict.fromkeys(names, 1) | {"c0": "x" * length}] * 2


@pytest.mark.parametrize("size", [200, 1 << 22])
@pytest.mark.parametrize("places", [[0], [30], [59], [5, 30], [5, 30, 58]])
def test_inch_marks_are_text_as_they_are_to_python(read, monkeypatch, size, places):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", size)
    monkeypatch.setattr(lines, "_CHUNK", 101)
    items = ['24" monitor' if n in places else ["pen", '"ink,\nred"'][n % 2] for n in range(60)]
    text = "n,item\n" + "".join(f"{n},{item}\n" for n, item in enumerate(items))
    assert read(text, types={"n": str}) == list(csv.DictReader(io.StringIO(text)))
