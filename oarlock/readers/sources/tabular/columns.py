"""The options that `csv` and `jsonl` share: which columns go where, and as what."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError, FileFormatError, UnknownNameError, choices
from oarlock.readers.sources.tabular.cells import BadCell

Names: TypeAlias = str | Iterable[str]
Gather: TypeAlias = Mapping[str, Names | EllipsisType]
Types: TypeAlias = Mapping[str, type | Sequence[str]]
Missing: TypeAlias = float | Mapping[str, float]
Sample: TypeAlias = dict[str, Any]

# Types are decided from the start of a file, which is held in memory meanwhile.
SURVEY_ROWS = 2000
SURVEY_CHARACTERS = 1 << 20

# From here on, a number rounds to infinity in float32.
FLOAT32_LIMIT = 2.0**128 - 2.0**103


@dataclass(frozen=True)
class Plan:
    """The columns that are fields of their own, and those of each vector."""

    fields: list[str]
    vectors: dict[str, list[str]]

    @property
    def gathered(self) -> list[str]:
        return [name for names in self.vectors.values() for name in names]


class Columns:
    """The checked options of one reader."""

    def __init__(
        self,
        gather: Gather | None,
        keep: Names | None,
        drop: Names,
        types: Types | None,
        missing: Missing | None,
        dtype: str,
    ) -> None:
        self.dtype = np.dtype(one_of("dtype", dtype, ("float32", "float64")))
        self.gather = {
            field: None if names is ... else name_list(f"gather[{field!r}]", names, least=1)
            for field, names in _mapping("gather", gather, "{'x': ['age', 'height']}").items()
        }
        if list(self.gather.values()).count(None) > 1:
            raise ArgumentError("Only one vector of gather can take the other columns with `...`.")
        self.keep = None if keep is None else name_list("keep", keep)
        self.drop = name_list("drop", drop)
        self._listed = [name for names in self.gather.values() for name in names or ()]
        if both := set(self.drop) & {*self._listed, *(self.keep or ())}:
            raise ArgumentError(f"{min(both)!r} is in drop, and also in keep or gather.")
        self.types: dict[str, type] = {}
        self.classes: dict[str, dict[str, int]] = {}
        for name, kind in _mapping("types", types, "{'zip': str}").items():
            if any(kind is each for each in (int, float, str)):
                self.types[name] = kind
            elif isinstance(kind, list | tuple):
                labels = name_list(f"types[{name!r}]", kind, least=1)
                self.classes[name] = {label: n for n, label in enumerate(labels)}
            else:
                raise ArgumentError(
                    f"types[{name!r}] must be int, float, str or a list of class names, got "
                    f"{describe(kind)}."
                )
        by_name = isinstance(missing, Mapping)
        given = missing.items() if isinstance(missing, Mapping) else ()
        self.fills = {name: _fill(value) for name, value in given}
        self._fill = None if missing is None or by_name else _fill(missing)

    @property
    def takes_the_rest(self) -> bool:
        """Whether columns that no option names are in the samples."""
        return self.keep is None or None in self.gather.values()

    def plan(self, names: Sequence[str], file: Path) -> Plan:
        """Share out the columns of `file`."""
        known = dict.fromkeys(names)
        options = {
            "gather": self._listed,
            "keep": self.keep or (),
            "drop": self.drop,
            "types": [*self.types, *self.classes],
            "missing": self.fills,
        }
        for option, wanted in options.items():
            for name in wanted:
                if name not in known:
                    raise UnknownNameError(
                        f"{option} names the column {name!r}, which {file} does not have. "
                        f"{choices(name, known)}"
                    )
        taken = {*self._listed, *self.drop, *(self.keep or ())}
        rest = [name for name in known if name not in taken and name]
        vectors = {field: listed or rest for field, listed in self.gather.items()}
        others = [] if None in self.gather.values() else rest
        plan = Plan(others if self.keep is None else self.keep, vectors)
        for field, columns in vectors.items():
            if not columns:
                raise ArgumentError(f"No column of {file} is left for gather[{field!r}].")
            if field in plan.fields:
                raise ArgumentError(
                    f"gather makes {field!r}, which is also a column of {file}. Give the vector "
                    "another name, or drop the column."
                )
            if text := [name for name in columns if self.types.get(name) is str]:
                raise ArgumentError(
                    f"Column {text[0]!r} has the type str, so it cannot be gathered into "
                    f"{field!r}. Name it in keep= or drop=."
                )
        return plan

    def fill(self, name: str) -> float | None:
        """What stands in for a missing number in this column, if anything does."""
        return self.fills.get(name, self._fill)

    def number_type(self, name: str, all_whole: bool) -> type:
        """The type of a column of numbers, which has to hold its fill as well."""
        fill = self.fill(name)
        return int if all_whole and (fill is None or fill.is_integer()) else float

    def filled(self, name: str, kind: type, found: str) -> Any:
        """The value for a number that is missing, where `found` stands instead."""
        fill = self.fill(name)
        if fill is None:
            raise BadCell(
                f"found {found} where a number is needed. Fill it in, or pass "
                f"missing={{{name!r}: 0}} with the number to use."
            )
        if kind is int and not fill.is_integer():
            raise BadCell(f"found {found}, and missing={fill} does not fit the type int.")
        return kind(fill)

    def vector(self, values: list[float]) -> NDArray[Any]:
        return np.array(values, self.dtype)

    def class_id(self, name: str, label: str) -> int:
        classes = self.classes[name]
        if label not in classes:
            raise BadCell(
                f"{describe(label)} is not one of the classes in types[{name!r}]. "
                f"{choices(label, classes)}"
            )
        return classes[label]


def in_float32(value: float) -> float:
    """Refuse a number that a vector would turn into infinity."""
    if abs(value) >= FLOAT32_LIMIT:
        raise BadCell(f"{describe(value)} is too large for float32. Rescale the column.")
    return value


def fraction_error(name: str, found: object) -> BadCell:
    return BadCell(
        f"found {describe(found)} in a column of whole numbers. Correct it, or pass "
        f"types={{{name!r}: float}}."
    )


def file_error(file: Path, line: int, column: str | None, reason: object) -> FileFormatError:
    return FileFormatError(f"{file}, line {line}{f', {column}' if column else ''}: {reason}")


def name_list(option: str, names: object, least: int = 0) -> list[str]:
    """One name, or several different ones in a fixed order."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, Iterable) and not isinstance(names, set | frozenset | Mapping):
        listed = list(names)
        if len(listed) >= least and all(isinstance(name, str) for name in listed):
            for name, times in Counter(listed).items():
                if times > 1:
                    raise ArgumentError(f"{option} has {name!r} more than once.")
            return [str(name) for name in listed]
    raise ArgumentError(f"{option} must be a list of names, got {describe(names)}.")


def _mapping(option: str, value: object, example: str) -> Mapping[str, Any]:
    if value is None:
        return {}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return value
    raise ArgumentError(f"{option} must be a dict such as {example}, got {describe(value)}.")


def _fill(value: object) -> float:
    if isinstance(value, Real) and not abs(float(value)) >= FLOAT32_LIMIT:
        return float(value)
    raise ArgumentError(
        "missing must be the number that stands in for a missing one, or a dict of them by "
        f"column, got {describe(value)}."
    )
