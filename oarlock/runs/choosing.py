"""Telling what a table's columns hold, for an automatic model: the label's, and then the others."""

import re
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.base.cells import POINT_CURRENCY, is_blank, is_padded, readings
from oarlock.base.errors import ArgumentError, DataError
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.runs.feeds import Feed, columns_in, listed
from oarlock.runs.fitting import class_conf, number_feed, without_empty_spellings
from oarlock.runs.flags import Settings
from oarlock.runs.samples import labelled_rows
from oarlock.runs.statistics import Moments, value_counts
from oarlock.runs.tables import Rows, TableSource
from oarlock.topology.inputs.cell_values import days_of, numbers_in, split_amount, unit_patterns
from oarlock.topology.inputs.fields import Unfit
from oarlock.topology.inputs.vocabularies import EMPTY_SPELLINGS, words_of

# So many different values are always kept apart, as classes or as categories.
_FEW = 20
_MOST_CATEGORIES, _MOST_WORDS = 1_000, 10_000
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?id|index|idx|row[ _.]?(names?|number)?|no\.?|#|unnamed: 0)|.*[a-z](Id|ID)"
)
_DATE = re.compile(r"(\d\d?[./-]\d\d?[./-]\d{4}|\d{4}[./-]\d\d?[./-]\d\d?)($|[ T]\d\d?:)")
_SHORT_DATE = re.compile(r"\d\d?([./-])\w{1,3}\1\d\d($| \d\d?:)")
_GROUPED = re.compile("-?(0|[1-9][0-9]{0,2}([ \u00a0\u2009\u202f][0-9]{3})*)")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+(e[+-]?[0-9]+)?)?")
# 1.2K beside 950 is no unit, but a factor. 4.5% beside 0.045, and 1.2m, may be either.
_FACTORS, _PERHAPS_FACTORS = {"k", "K", "M", "B", "bn", "mn", "MM", "Mio", "Mrd"}, {"%", "m"}
_YEAR = 365.2425
_MOST_IN_FLOAT32 = float(np.finfo(np.float32).max)


def label_of(source: TableSource, settings: Settings) -> ColumnsConfig:
    """The column or columns to predict, as classes or as numbers."""
    if settings["label"] is None:
        raise ArgumentError(
            f"Name the column to predict with --label, one of {listed(source.names, 12)}."
        )
    columns, task = columns_in([settings["label"]], source.names, source.name), settings["task"]
    if len(columns) != 1 and task == "classes":
        raise ArgumentError("--task classes needs one column in --label.")
    numbers = ColumnsConfig(kind="numbers", columns=columns, by_column=True)
    if len(columns) != 1 or (task == "numbers" and source.type_of(columns[0]) != pa.string()):
        return numbers
    (column,), rows = columns, labelled_rows(source, [ColumnsConfig(kind="class", columns=columns)])
    if task == "classes":
        counts, kind = source.categories(column, rows)
    else:
        counts, kind = value_counts(source.texts(column, rows)), source.type_of(column)
    amounts = _amounts(source, counts)
    if task == "numbers" or (amounts and not task and len(counts) > _FEW):
        numbers.MergeFrom(amounts or ColumnsConfig())
        return numbers
    conf = class_conf(counts, columns, kind)
    conf.by_column, different, total = True, len(conf.vocabulary), int(rows.sum())
    if different == 1:
        raise DataError(
            f"Column {column!r} of {source.name} has the one value {conf.vocabulary[0]!r}, so "
            "there is nothing to learn."
        )
    if task == "classes" or different == 2 or source.has_codes(column):
        return conf
    if conf.value_type in ("int", "float"):
        are_codes = conf.value_type == "int" and different <= min(_FEW, total / 3)
        return conf if are_codes else numbers
    if different > _FEW and _are_measurements(counts):
        return numbers
    if different > _FEW and (stray := source.stray(column)):
        raise DataError(
            f"{stray} among numbers. Correct it, or to predict classes pass --task classes."
        )
    if different > max(_FEW, total / 2):
        raise DataError(
            f"Column {column!r} of {source.name} has {different:,} different values in {total:,} "
            "rows, too many for classes. Choose another --label, or insist with --task classes."
        )
    return conf


@dataclass
class Inputs:
    """The feeds of an automatic model, each with its number of values, and what was left out."""

    feeds: list[tuple[Feed, int]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def inputs_of(source: TableSource, label: ColumnsConfig, rows: Rows, settings: Settings) -> Inputs:
    """What to make of each other column, by the training `rows` alone."""
    named = {
        flag: columns_in(settings[flag], source.names, source.name)
        for flag in ("drop", "categories", "text")
    }
    named["categories"] += filter(source.has_codes, source.names)
    found, numbers, texts = Inputs(), list[str](), []
    # These get a layer each, so that a word or a unit in any other column stays an error.
    apart: dict[str, ColumnsConfig] = {}
    for column in source.names:
        kind = source.type_of(column)
        if column in label.columns or column in named["drop"]:
            continue
        if column in named["text"]:
            texts.append(column)
        elif column in named["categories"] or pa.types.is_string(kind):
            counts, kind = source.categories(column, rows)
            is_named = column in named["categories"]
            if not is_named and len(counts) > _FEW and (conf := _amounts(source, counts)):
                apart[column] = conf
                cells = value_counts(source.texts(column, None))
                if not all(is_blank(it) or split_amount(it) or readings(it) for it in cells):
                    conf.words_are_empty = True
                continue
            holds = "category" if is_named else _held_by(source, column, counts)
            stray = None if is_named else source.stray(column)
            if holds == "category":
                _add_category(found, column, counts, kind)
            elif holds == "numbers" and stray:
                apart[column] = ColumnsConfig(words_are_empty=True)
            elif holds == "numbers":
                numbers.append(column)
            elif holds == "text":
                texts.append(column)
            else:
                found.left_out[column] = holds
            if stray:
                outcome = "numbers" if holds == "numbers" else "strings"
                found.notes.append(f"{stray} among numbers. The column is read as {outcome}.")
        elif pa.types.is_timestamp(kind):
            _add_date(found, source, column, rows)
        elif pa.types.is_nested(kind) or pa.types.is_binary(kind):
            found.left_out[column] = "holds no single values"
        else:
            numbers.append(column)
    for column in texts:
        _add_text(found, source, column, rows, _MOST_WORDS // len(texts))
    for column, conf in reversed(apart.items()):
        conf.columns.append(column)
        _add_numbers(found, source, conf, rows, settings)
    _add_numbers(found, source, ColumnsConfig(columns=numbers), rows, settings)
    if not found.feeds:
        reasons = "".join(f" {name!r} {why}." for name, why in found.left_out.items())
        raise DataError(f"{source.name} has no column to predict from.{reasons}")
    return found


def _held_by(source: TableSource, column: str, counts: Counter[str]) -> str:
    """For a column of strings: "category", "numbers", "text", or why it is of no use."""
    values = [each for each in counts if each not in EMPTY_SPELLINGS]
    total = sum(map(counts.__getitem__, values))
    some = pa.array(values[:1000], pa.string())
    words = sum(map(bool, words_of(some).flatten().to_pylist())) / max(len(some), 1)
    is_mostly_single = sum(counts[each] == 1 for each in values) > total / 2
    if len(values) > _FEW / 2 and sum(map(bool, map(_DATE.match, values))) > 0.8 * len(values):
        # The table says which cell is no date, or that days and months cannot be told apart.
        deque(source.read([column], None, {column: datetime}), 0)
    if any(len(each.split()) > 1 for each in values[:1000]) and all(
        map(_GROUPED.fullmatch, values)
    ):
        return "numbers"
    if len(values) <= _FEW and not (is_mostly_single and words >= 3):
        return "category"
    if _are_measurements(counts):
        return "numbers"
    if all(map(_SHORT_DATE.match, values[:1000])) and is_mostly_single:
        return f"has dates like {values[0]!r}. To read them, write the year in four digits"
    if all(map(split_amount, values[:1000])) and is_mostly_single:
        return f"has amounts like {values[0]!r}. To read them, write plain numbers"
    are_numbers = np.array([bool(readings(each)) for each in values[:1000]])
    if are_numbers.mean() > 0.8 and (stray := source.stray(column)):
        # Only the table knows what a comma in a number means, and it refuses words.
        if any("," in (it := readings(each)) and ("," in each or len(it) == 1) for each in values):
            raise DataError(f"{stray} among numbers. Correct it, or leave it out with --drop.")
        return "numbers"
    # The parts of a code, such as 7f3a-c21b or 03/04/2024, are no words.
    has_words = sum(" " in it or not it.isascii() for it in values[:1000]) > len(some) / 4
    if has_words and words >= (1.5 if is_mostly_single else 5):
        return "text"
    return "has another value in most rows" if is_mostly_single else "category"


def _amounts(source: TableSource, values: Collection[str]) -> ColumnsConfig | None:
    """The unit and the decimal mark of a column like `$1,200`, if it leaves no doubt of them."""
    filled = [each for each in islice(values, 10_000) if not is_blank(each)]
    amounts = list(filter(None, map(split_amount, filled)))
    if len(amounts) <= 0.8 * len(filled) or len(units := {unit for _, unit in amounts}) > 1:
        return None
    numerals, conf = [digits for digits, _ in amounts], ColumnsConfig(unit=units.pop())
    has_bare = any(float(it) for each in filled for it in readings(each).values())
    is_factor = conf.unit in _FACTORS or (has_bare and conf.unit in _PERHAPS_FACTORS)
    if is_factor or any(map(is_padded, numerals)):
        return None
    found = list(map(readings, numerals))
    marks = [mark for mark in ".," if all(mark in each for each in found)]
    if len(marks) == 2:
        is_same = all(each["."] == each[","] for each in found)
        # $1.200 beside $950 is in pesos.
        are_alike = len({"." in each for each in numerals}) == 1
        is_point = is_same or (conf.unit in POINT_CURRENCY and are_alike)
        marks = [","] if source.has_decimal_comma else ["."] * is_point
    if marks == [","]:
        conf.decimal_comma = True
    return conf if marks else None


def _are_measurements(values: Collection[str]) -> bool:
    """Numbers that a frame holds as strings, as for a "?" among them. Whole ones may be codes."""
    are_numbers = all(_PLAIN_NUMBER.fullmatch(each) or is_blank(each) for each in values)
    return are_numbers and any("." in each or is_blank(each) for each in values if each)


def _add_category(found: Inputs, column: str, counts: Counter[str], kind: pa.DataType) -> None:
    if len(without_empty_spellings(counts)) < 2:
        found.left_out[column] = "has one value"
        return
    common = sorted(counts, key=lambda each: (-counts[each], each))[:_MOST_CATEGORIES]
    kept = without_empty_spellings(it for it in common if counts[it] > 1 or len(counts) <= _FEW)
    if not kept:
        found.left_out[column] = "has another value in every row"
        return
    conf = class_conf(kept, [column], kind)
    conf.kind, conf.by_column = "category", True
    found.feeds.append((Feed(conf), len(conf.vocabulary)))


def _add_text(found: Inputs, source: TableSource, column: str, rows: Rows, most: int) -> None:
    texts = (cells for _, (cells,) in source.read([column], rows, {column: str}))
    spellings = value_counts(words_of(each).flatten() for each in texts)
    counts: Counter[str] = Counter()
    usual: dict[str, str] = {}
    for word in sorted(spellings, key=lambda each: (-spellings[each], each)):
        counts[usual.setdefault(word.lower(), word)] += spellings[word]
    # A frame has NaN where a file has these, and both must give the same.
    empty = {"", *map(str.lower, words_of(pa.array(EMPTY_SPELLINGS)).flatten().to_pylist())}
    words = [it for it, count in counts.most_common() if count > 1 and it.lower() not in empty]
    if words:
        conf = ColumnsConfig(kind="text", columns=[column], vocabulary=words[:most], by_column=True)
        found.feeds.append((Feed(conf), len(conf.vocabulary)))
    else:
        found.left_out[column] = "has no word twice"


def _add_date(found: Inputs, source: TableSource, column: str, rows: Rows) -> None:
    moments = Moments(2)
    for _, (cells,) in source.read([column], rows):
        days = days_of(cells)
        moments.add(np.column_stack([days, (days % 1).round(6)]))
    if not moments.varies[0]:
        found.left_out[column] = "has one value"
        return
    span = moments.most[0] - moments.least[0]
    periods = [1, 1 / 2, 1 / 3] * bool(moments.varies[1] and span > 1)
    periods += [7, 7 / 2, 7 / 3] * bool(span > 13) + [_YEAR, _YEAR / 2] * bool(span > 300)
    conf = ColumnsConfig(kind="date", columns=[column], offsets=moments.mean[:1], periods=periods)
    conf.takes_empty = conf.by_column = True
    # The sines keep their size: on weekly dates, some vary by their rounding alone.
    zeros, scale = [0.0] * (1 + 2 * len(periods)), [moments.scale[0], *[1.0] * 2 * len(periods)]
    marks = [0] * bool(moments.count[0] < moments.rows)
    found.feeds.append((Feed(conf, zeros, marks, zeros, scale), len(zeros)))


def moments_of(source: TableSource, conf: ColumnsConfig, rows: Rows) -> Moments:
    """Those of a data layer's columns of numbers. The layer reports any words, once it reads."""
    columns, units = list(conf.columns), unit_patterns(conf)

    def of_part(part: tuple[NDArray[np.intp], list[pa.Array]]) -> Moments:
        numbers, arrays = part
        try:
            pairs = zip(arrays, units, strict=True)
            values = np.stack(
                [numbers_in(it, conf, unit, lambda _: None)[:, 0] for it, unit in pairs]
            ).T
        except Unfit as problem:
            raise source.error(problem, numbers[problem.row], columns) from None
        with np.errstate(over="ignore", invalid="ignore"):
            found = Moments.of(values)
        if (np.fmax(found.most, -found.least) > _MOST_IN_FLOAT32).any():
            row, at = np.argwhere(abs(values) > _MOST_IN_FLOAT32)[0]
            raise DataError(
                f"{source.where(numbers[row])} has {values[row, at]} in {columns[at]!r}, which is "
                "not finite in float32. Correct it, or leave the column out with --drop."
            )
        return found

    moments = Moments(len(columns))
    for each in in_parallel(of_part, source.read(columns, rows)):
        moments.merge(each)
    return moments


def _add_numbers(
    found: Inputs, source: TableSource, conf: ColumnsConfig, rows: Rows, settings: Settings
) -> None:
    moments, columns, kept = moments_of(source, conf, rows), list(conf.columns), []
    gaps = moments.count < moments.rows
    for at, column in enumerate(columns):
        could_count = moments.most[at] - moments.least[at] + 1 >= moments.rows
        if not (moments.varies[at] or (gaps[at] and moments.count[at])):
            found.left_out[column] = "has one value" if moments.count[at] else "is empty"
        elif could_count and source.type_of(column) == pa.int64() and _IDENTIFIER.fullmatch(column):
            found.left_out[column] = "numbers the rows"
        else:
            kept.append(at)
    if kept:
        conf.kind, conf.columns[:] = "numbers", [columns[at] for at in kept]
        conf.takes_empty = conf.by_column = True
        feed = number_feed(conf, moments, settings, at=kept)
        if settings["missing"] is None:
            feed = replace(feed, marks=np.flatnonzero(gaps[kept]).tolist())
        found.feeds.insert(0, (feed, len(kept)))
