import calendar
import json
import os
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock import ArgumentError, DataError, FileFormatError, readers
from oarlock.base.dates import read_dates, valid_dates
from oarlock.readers.sources.tabular import arrow_tables, csv_file
from oarlock.readers.sources.tabular.opening import is_table_file, open_table

COLUMNS = {
    "Age": [34, None, 5],
    "kg": [70.5, 80.0, None],
    "city": ["NA", None, "Köln"],
    "member": [True, False, None],
    "born": [datetime(1990, 3, 14), None, datetime(2019, 12, 25, 6, 30)],
    "n": [1, 2, 3],
}
TYPES = [pa.int64(), pa.float64(), pa.string(), pa.bool_(), pa.timestamp("us"), pa.int64()]
CSV = """Age,kg,city,member,born,n
34,70.5,NA,TRUE,14.03.1990,1
NA,80,,false,,2
5,,Köln,,25.12.2019 06:30,3
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content, name="data"):
    with open(name, "w", encoding="utf-8") as stream:
        stream.write(content)
    return name


def parquet(table, **options):
    pq.write_table(table, "data", **options)
    return "data"


SOURCES = {
    "csv": lambda: written(CSV),
    "jsonl": lambda: written(
        "".join(json.dumps(row, default=str) + "\n" for row in pa.table(COLUMNS).to_pylist())
    ),
    "parquet": lambda: parquet(pa.table(COLUMNS), row_group_size=2),
    "arrow": lambda: pa.table(COLUMNS),
    "record batch": lambda: pa.record_batch(COLUMNS),
    "polars": lambda: pl.DataFrame(COLUMNS).cast({"city": pl.Categorical, "n": pl.UInt8}),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[7, 3, 9]).astype(
        {"Age": "Int32", "city": "category"}
    ),
    "pandas' parquet": lambda: parquet(pa.Table.from_pandas(SOURCES["pandas"]())),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_table(kind):
    table = open_table(SOURCES[kind]())
    assert table.schema == pa.schema(zip(COLUMNS, TYPES, strict=True)) and table.num_rows == 3
    assert table.read().to_pydict() == COLUMNS
    assert table.read(["N", "age"], types={"n": str}).to_pydict() == {
        "N": ["1", "2", "3"],
        "age": [34, None, 5],
    }
    assert [n for each in table.batches(["n"], start=2) for n in each["n"].to_pylist()] == [3]


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_samples(kind):
    source = SOURCES[kind]()
    expected = [
        [34.0, 70.5, "NA", True, COLUMNS["born"][0], 1],
        [np.nan, 80.0, None, False, None, 2],
        [5.0, np.nan, "Köln", None, COLUMNS["born"][2], 3],
    ]
    assert repr([list(each.values()) for each in readers.table(source)()]) == repr(expected)
    reader = readers.table(source, gather={"x": ["age", "KG", "member"]}, keep="n", missing=-1)
    vectors = np.float32([[34, 70.5, 1], [-1, 80, 0], [5, -1, -1]])
    np.testing.assert_array_equal([each["x"] for each in reader()], vectors, strict=True)
    assert [each["n"] for each in reader.starting_at(1)] == [2, 3]


@pytest.mark.parametrize(
    ("kind", "error", "place"),
    [
        ("csv", FileFormatError, r"data, line 4, column 3 \('city'\)"),
        ("jsonl", FileFormatError, "data, line 3, key 'city'"),
        ("parquet", FileFormatError, "data, row 2, column 'city'"),
        ("pandas", DataError, "the DataFrame, row 2, column 'city'"),
    ],
)
def test_a_bad_cell_has_its_place(kind, error, place):
    with pytest.raises(error, match=f"{place}: found 'Köln' where a number"):
        list(readers.table(SOURCES[kind](), gather={"x": ["kg", "city"]})())


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["2024-02-03", "2024-12-31"], datetime(2024, 2, 3)),
        (["2024/2/3", "2024/12/31"], datetime(2024, 2, 3)),
        (["03/02/2024", "31/12/2024"], datetime(2024, 2, 3)),
        (["2/3/2024 12:05 AM", "12/31/2024 1:00 PM"], datetime(2024, 2, 3, 0, 5)),
        (["2/3/2024 1:05:06 pm", "12/31/2024"], datetime(2024, 2, 3, 13, 5, 6)),
        (["3.2.2024", "n/a"], datetime(2024, 2, 3)),
        (["3-Feb-2024", "31 December 2024"], datetime(2024, 2, 3)),
        (["Feb 3, 2024", "Sept. 1 2024"], datetime(2024, 2, 3)),
        (
            ["2024-02-03T00:10:00.25+01:30", "2024-02-03T00:00Z"],
            datetime(2024, 2, 2, 22, 40, 0, 250000),
        ),
        (["03/02/2024", "04/05/2024"], "03/02/2024"),
        (["2024-02-03", "2023-02-29"], "2024-02-03"),
        (["13/02/2024", "02/13/2024"], "13/02/2024"),
        (["2024-02-03", "soon"], "2024-02-03"),
        (["2024-02-03 24:30", "2024-02-03"], "2024-02-03 24:30"),
        (["1.2.3", "1.2.4"], "1.2.3"),
    ],
)
def test_a_column_is_of_dates_if_it_has_one_meaning(cells, first):
    file = written("d;n\n" + "".join(f"{cell};1\n" for cell in cells))
    for source in file, pa.table({"d": cells}):
        assert next(readers.table(source)())["d"] == first


def test_a_doubtful_date_is_settled_or_refused():
    file = written("d,n\n03/02/2024,1\n")
    assert next(readers.table(file, day_first=False)())["d"] == datetime(2024, 3, 2)
    with pytest.raises(FileFormatError, match="line 2.* day_first="):
        open_table(file).read(types={"d": datetime})
    with pytest.raises(FileFormatError, match="line 3.*'soon' where a date"):
        open_table(written("d,n\n2024-02-03,1\nsoon,2\n")).read(types={"d": datetime})


def test_a_frames_own_types_become_plain_ones():
    frame = pd.DataFrame(
        {
            0: [1, "one"],
            "zoned": pd.to_datetime([datetime(2024, 1, 1, 12, tzinfo=UTC)] * 2).tz_convert(
                "-05:00"
            ),
            "day": [date(2024, 1, 2), None],
            "wait": [timedelta(minutes=1.5), None],
            "price": [Decimal("1.25"), None],
            "half": np.float16([0.5, 1]),
            "ids": [[1, 2], [3]],
            "bin": pd.cut([1, 9], [0, 5, 10]),
            "nothing": [None, None],
        }
    )
    first = [*next(readers.table(frame)()).values()]
    moments = [datetime(2024, 1, 1, 12), datetime(2024, 1, 2)]
    assert repr(first) == repr(["1", *moments, 90.0, 1.25, 0.5, [1, 2], "(0, 5]", np.nan])


def test_sparse_columns_and_cells_of_several_axes_stay_numbers():
    frame = pd.DataFrame({"s": pd.arrays.SparseArray([1.5, 0]), "m": [np.eye(2)] * 2})
    assert next(readers.table(frame)()) == {"s": 1.5, "m": [[1, 0], [0, 1]]}


def test_lists_of_numbers_are_gathered():
    frame = pd.DataFrame({"v": list(np.float32([[1, 2], [3, np.nan]])), "w": [5, 6]})
    samples = readers.table(frame, gather={"x": ...}, missing=0)()
    assert [each["x"].tolist() for each in samples] == [[1, 2, 5], [3, 0, 6]]


def test_a_fingerprint_follows_the_values_and_not_the_chunks():
    whole = pa.table(COLUMNS | {"ids": [[1], [], [2, 3]]})
    known = readers.table(whole).fingerprint()
    assert readers.table(pa.concat_tables([whole[:1], whole[1:]])).fingerprint() == known
    for name, values in [
        ("city", ["N", None, "AKöln"]),
        ("n", [1, 3, 2]),
        ("ids", [[], [1], [2, 3]]),
    ]:
        other = whole.set_column(whole.schema.get_field_index(name), name, pa.array(values))
        assert readers.table(other).fingerprint() != known


def test_parquet_is_read_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(arrow_tables, "_MOST_ROWS", 7)
    reader = readers.parquet(parquet(pa.table({"a.b": range(50)}), row_group_size=20))
    assert max(map(len, reader().blocks({}))) == 7
    for first in (0, 7, 20, 33, 50):
        assert [each["a.b"] for each in reader.starting_at(first)] == list(range(first, 50))


def test_files_are_told_by_their_content(tmp_path):
    assert is_table_file(tmp_path / parquet(pa.table(COLUMNS)))
    os.truncate("data", 100)
    with pytest.raises(FileFormatError, match="data is no Parquet file, or is cut short"):
        list(readers.table("data")())
    assert list(readers.table(written("PAR1,b\n1,2\n"))()) == [{"PAR1": 1, "b": 2}]


def test_the_word_among_numbers_is_found():
    table = open_table(written("a,b\n1,x\n2,y\n12o,3\n4,z\n"))
    assert table.stray("a") == (2, "12o") and table.stray("b") is None


def test_what_is_no_table_is_refused():
    with pytest.raises(ArgumentError, match="collect"):
        readers.table(pl.LazyFrame(COLUMNS))
    with pytest.raises(DataError, match="both called 'a'"):
        list(readers.table(pd.DataFrame([[1, 2]], columns=["a", "a"]))())
    with pytest.raises(ArgumentError, match="has no option 'sep'"):
        readers.table(written(CSV), sep=";")
    os.mkfifo("pipe")
    with pytest.raises(ArgumentError, match="must be a plain file"):
        readers.csv("pipe")


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('" a\nb "', " a\nb "),
        ('"a\n""b"""', 'a\n"b"'),
        (" c ", "c"),
        (' "a"', "a"),
        ('  " a , b " ', " a , b "),
    ],
)
def test_line_breaks_and_spaces_in_cells_need_no_python_for_a_row(
    tmp_path, monkeypatch, cell, text
):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(csv_file.CsvFile, "_records", lambda *_: pytest.fail("row by row"))
    rows = "".join(f'{n},{cell},"x\ny"\n' for n in range(8000))
    (file := tmp_path / "t.csv").write_text(f"n,a,b\n{rows}")
    assert list(readers.table(file)()) == [{"n": n, "a": text, "b": "x\ny"} for n in range(8000)]


@pytest.mark.parametrize(
    ("form", "spelling"),
    [
        ("2024-12-31", "{y}-{m:02}-{d:02}T23:59:01.5Z"),
        ("31.12.2024", "{d:02}.{m:02}.{y}"),
        ("31/12/2024", "{d}/{m}/{y} 7:05"),
        ("12/31/2024", "{m:02}/{d:02}/{y}"),
        ("2024-12-31", "{y}/{m}/{d} 07:05+02:00"),
        ("31 Dec 2024", "{d} {name} {y}"),
        ("Dec 31, 2024", "{name} {d:02}, {y} 7:05 PM"),
    ],
)
def test_the_quick_check_of_dates_knows_the_calendar(form, spelling):
    pattern = re.compile(valid_dates(form))
    for y, m, d in product((1900, 1996, 2000, 2023, 2024), range(14), range(33)):
        exists = 1 <= m <= 12 and 1 <= d <= calendar.monthrange(y, m)[1]
        cell = spelling.format(y=y, m=m, d=d, name=calendar.month_abbr[m % 13])
        assert bool(pattern.fullmatch(cell)) == exists


@pytest.mark.parametrize(
    ("form", "spelling"),
    [
        ("2024-12-31", "%Y-%m-%dT%H:%M:%S-0330"),
        ("2024-12-31", "%Y/%m/%d %H:%M"),
        ("31.12.2024", "%d.%m.%Y %H:%M:%S.%f"),
        ("31/12/2024", "%d-%m-%Y %H:%M:%S"),
        ("31/12/2024", "%d/%m/%Y %H:%M-0330"),
        ("12/31/2024", "%m/%d/%Y %I:%M %p"),
        ("31 Dec 2024", "%d-%b-%Y"),
        ("Dec 31, 2024", "%b %d, %Y %I:%M:%S %p"),
    ],
)
def test_dates_are_read_as_the_standard_library_reads_them(form, spelling):
    seconds = np.random.default_rng(0).uniform(-(10**9), 10**9, 300)
    cells = [(datetime(1990, 1, 1) + timedelta(seconds=it)).strftime(spelling) for it in seconds]
    shift = timedelta(minutes=210 * spelling.endswith("-0330"))
    expected = [datetime.strptime(cell, spelling) + shift for cell in cells]
    assert read_dates(pa.array([*cells, None]), form).to_pylist() == [*expected, None]
    no_day = datetime(1996, 2, 29).strftime(spelling).replace("1996", "1997")
    assert read_dates(pa.array([*cells, no_day]), form).to_pylist() == [*expected, None]


@pytest.mark.parametrize("at", [0, 9, 40])
@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("9999-12-31", datetime(9999, 12, 31)),
        ("0001-01-01", datetime(1, 1, 1)),
        ("2024-01-13T10", datetime(2024, 1, 13, 10)),
        ("0224-01-13", "0224-01-13"),
        ("3024-01-13", "3024-01-13"),
    ],
)
def test_a_date_is_one_wherever_it_stands(cell, value, at):
    cells = [cell if n == at else "2024-01-13" for n in range(50)]
    for source in pa.table({"day": cells}), written("\n".join(["day", *cells])):
        assert open_table(source).read()["day"][at].as_py() == value


def test_a_sign_in_a_name_is_no_gap_between_words():
    table = open_table(pa.table({"lag_-1": [1], "age 18-25": [2]}))
    assert not table.has("lag_1")
    assert [table.find("Lag -1"), table.find("age_18_25")] == table.names
