"""The readers of tables. Arrow is imported when one is made."""

from typing import Any

from oarlock.base.files import PathLike
from oarlock.readers.protocol import Reader
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.columns import Columns, Gather, Missing, Names, Sample, Types


def table(
    source: Any,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
    day_first: bool | None = None,
    **layout: Any,
) -> Reader[Sample]:
    """A dict for each row of a table. The trainer takes them a block of columns at a time.

    Values are ints, floats, bools, strs, datetimes or lists. An empty cell is NaN in a column of
    numbers, and None in any other. Columns are found in any letter case.

    Args:
        source: A pandas or Polars DataFrame, an Arrow table, or the path of a CSV, JSON Lines or
            Parquet file.
        gather: `{"x": ["a", "b"]}` makes a vector of those columns, and `{"x": ...}` of all that
            are not in `keep` or `drop`.
        keep, drop: The only columns that stay fields of their own, and those to leave out.
        types: Gives a column int, float, str, or a list of class names, which become their indices.
        missing: The number for an empty cell among numbers, or a dict of them by column.
        dtype: That of the vectors, "float32" or "float64".
        day_first: Whether 01/02/2024 is in February, where no other date of its column tells.
        layout: For a text file, `encoding` and the other options of `csv`.

    Example:
        >>> import pyarrow as pa
        >>> from oarlock import readers
        >>> pets = pa.table({"legs": [4, 2], "kg": [9.5, 0.5], "kind": ["dog", "hen"]})
        >>> next(readers.table(pets, gather={"x": ...}, keep="kind")())
        {'x': array([4. , 9.5], dtype=float32), 'kind': 'dog'}
    """
    from oarlock.readers.sources.tabular.opening import open_table
    from oarlock.readers.sources.tabular.samples import table_reader

    columns = Columns(gather, keep, drop, types, missing, dtype)
    return table_reader(open_table(source, day_first=day_first, **layout), columns, strict=False)


def parquet(
    path: PathLike,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
) -> Reader[Sample]:
    """A dict for each row of a Parquet file, with the options and values that `table` describes.

    Only the columns that are asked for are read, a few thousand rows at a time.
    """
    from oarlock.readers.sources.tabular.arrow_tables import ParquetTable
    from oarlock.readers.sources.tabular.samples import table_reader

    columns = Columns(gather, keep, drop, types, missing, dtype)
    return table_reader(ParquetTable(existing_file(path), None), columns, strict=False)


def csv(
    path: PathLike,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
    names: Names | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    skip_footer: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quote: str | None = '"',
    encoding: str | None = None,
) -> Reader[Sample]:
    r"""A reader with a dict for each row of a CSV file, gzipped or not.

    Each column is int, float or str. The options from `names` on settle what is otherwise found
    out from the file.

    Args:
        path: The file.
        gather: `{"x": ["a", "b"]}` makes a vector of those columns, and `{"x": ...}` of all that
            are not in `keep` or `drop`.
        keep: The only columns that stay fields of their own.
        drop: Columns to leave out.
        types: Gives a column int, float, str, or a list of class names, which become their indices.
        missing: The number for an empty cell, which is otherwise an error.
        dtype: That of the vectors, "float32" or "float64".
        names: The columns' names.
        header: Whether the first row has names.
        skip_lines: How many lines come before the table.
        skip_footer: How many come after it.
        delimiter: The character between cells.
        decimal: The decimal mark, "." or ",".
        quote: The character around a quoted cell, or None.
        encoding: The text's encoding.

    Example:
        >>> from pathlib import Path
        >>> from oarlock import readers
        >>> _ = Path("pets.csv").write_text("legs,kg,kind\n4,9.5,dog\n2,0.5,hen\n")
        >>> reader = readers.csv("pets.csv", gather={"x": ...}, keep="kind")
        >>> next(reader())
        {'x': array([4. , 9.5], dtype=float32), 'kind': 'dog'}
    """
    from oarlock.readers.sources.tabular.csv_header import Layout
    from oarlock.readers.sources.tabular.csv_table import CsvTable
    from oarlock.readers.sources.tabular.samples import table_reader

    text, columns = TextFile(path, encoding), Columns(gather, keep, drop, types, missing, dtype)
    layout = Layout.checked(names, header, skip_lines, skip_footer, delimiter, decimal, quote)
    return table_reader(CsvTable(text, layout), columns, strict=True)


def jsonl(
    path: PathLike,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
    encoding: str | None = None,
) -> Reader[Sample]:
    """A dict for each line of a JSON Lines file, gzipped or not. Each key has one type.

    The options are those of `csv`, with keys for columns. A list of numbers can be gathered too.
    """
    from oarlock.readers.sources.tabular.json_table import JsonTable
    from oarlock.readers.sources.tabular.samples import table_reader

    text, columns = TextFile(path, encoding), Columns(gather, keep, drop, types, missing, dtype)
    # A key that two options name is no slip of the pen, even if this file never has it.
    expected = [key for key in [*columns.types, *columns.fills] if key in (columns.keep or ())]
    return table_reader(JsonTable(text, expected=expected), columns, strict=True)
