"""The options that the readers of tables share: which columns go where, and as what."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError, FileFormatError, UnknownNameError, choices
from oarlock.base.names import find_name

Names: TypeAlias = str | Iterable[str]
Gather: TypeAlias = Mapping[str, Names | EllipsisType]
Types: TypeAlias = Mapping[str, type | Sequence[str]]
Missing: TypeAlias = float | Mapping[str, float]
Sample: TypeAlias = dict[str, Any]

# From here on, a number rounds to infinity in float32.
_FLOAT32_LIMIT = 2.0**128 - 2.0**103


@dataclass(frozen=True)
class Plan:
    """The options for one table, with its own spelling of each column's name.

    Attributes:
        fields: The column of each field that is one.
        vectors: The columns of each vector.
        classes: A column's class names, in the order of their ids.
        fills: The number for a missing one, in the columns that `missing` names.
    """

    fields: dict[str, str]
    vectors: dict[str, list[str]]
    types: dict[str, type]
    classes: dict[str, list[str]]
    fills: dict[str, float]

    @property
    def gathered(self) -> list[str]:
        return [name for names in self.vectors.values() for name in names]


class Columns:
    """The checked options of one reader.

    Attributes:
        fill: The number for a missing one in any column, if `missing` is one number.
    """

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
        listed = [name for names in self.gather.values() for name in names or ()]
        if both := set(self.drop) & {*listed, *(self.keep or ())}:
            raise ArgumentError(f"{min(both)!r} is in drop, and also in keep or gather.")
        self.types: dict[str, type] = {}
        self.classes: dict[str, list[str]] = {}
        for name, kind in _mapping("types", types, "{'zip': str}").items():
            if any(kind is each for each in (int, float, str)):
                self.types[name] = kind
            elif isinstance(kind, list | tuple):
                self.classes[name] = name_list(f"types[{name!r}]", kind, least=1)
            else:
                raise ArgumentError(
                    f"types[{name!r}] must be int, float, str or a list of class names, got "
                    f"{describe(kind)}."
                )
        by_name = isinstance(missing, Mapping)
        given = missing.items() if isinstance(missing, Mapping) else ()
        self.fills = {name: _fill(value) for name, value in given}
        self.fill = None if missing is None or by_name else _fill(missing)

    @property
    def takes_the_rest(self) -> bool:
        """Whether columns that no option names are in the samples."""
        return self.keep is None or None in self.gather.values()

    def plan(self, names: Sequence[str], table: str) -> Plan:
        """Share out the columns of `table`, which are found in any letter case."""
        known = dict.fromkeys(names)

        def own(option: str, name: str) -> str:
            if (found := find_name(name, known)) is None:
                raise UnknownNameError(
                    f"{option} names the column {name!r}, which {table} does not have. "
                    f"{choices(name, known)}"
                )
            return found

        listed = {
            field: [own("gather", name) for name in names or ()]
            for field, names in self.gather.items()
        }
        kept = {name: own("keep", name) for name in self.keep or ()}
        dropped = {own("drop", name) for name in self.drop if name}
        wanted = {*chain.from_iterable(listed.values()), *kept.values()}
        if both := dropped & wanted:
            raise ArgumentError(f"{min(both)!r} is in drop, and also in keep or gather.")
        rest = [name for name in known if name and name not in wanted and name not in dropped]
        others = {} if None in self.gather.values() else {name: name for name in rest}
        plan = Plan(
            others if self.keep is None else kept,
            {field: columns or rest for field, columns in listed.items()},
            {own("types", name): kind for name, kind in self.types.items()},
            {own("types", name): labels for name, labels in self.classes.items()},
            {own("missing", name): fill for name, fill in self.fills.items()},
        )
        for field, columns in plan.vectors.items():
            if not columns:
                raise ArgumentError(f"No column of {table} is left for gather[{field!r}].")
            if field in plan.fields:
                raise ArgumentError(
                    f"gather makes {field!r}, which is also a column of {table}. Give the vector "
                    "another name, or drop the column."
                )
            if text := [name for name in columns if plan.types.get(name) is str]:
                raise ArgumentError(
                    f"Column {text[0]!r} has the type str, so it cannot be gathered into "
                    f"{field!r}. Name it in keep= or drop=."
                )
        if not (plan.fields or plan.vectors):
            raise ArgumentError(f"No column of {table} is left to read.")
        return plan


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
    if isinstance(value, Real) and not abs(float(value)) >= _FLOAT32_LIMIT:
        return float(value)
    raise ArgumentError(
        "missing must be the number that stands in for a missing one, or a dict of them by "
        f"column, got {describe(value)}."
    )
