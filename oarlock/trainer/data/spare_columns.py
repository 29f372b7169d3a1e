"""Finding a data layer's field in a sample that has none of exactly that name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from oarlock.base.checks import describe
from oarlock.base.names import find_name
from oarlock.parameters.store import Store
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.fields import Unfit

_TRAINED: WeakKeyDictionary[Store, dict[str, list[str]]] = WeakKeyDictionary()


def trained_columns(store: Store) -> dict[str, list[str]]:
    """By dense input, the spare columns that these weights were trained on in this process."""
    return _TRAINED.setdefault(store, {})


class SpareColumns:
    """A name may differ in letter case. And one dense input may take a table's other columns.

    Attributes:
        trained: The order of those columns, which every later table is read in.
        may_choose: Whether the next table may set them, as the first of a training does.
    """

    def __init__(self, graph: Graph, names: Sequence[str], keys: Sequence[str]) -> None:
        columns = {name: data.conf.columns_conf.columns for name, data in graph.inputs.items()}
        self._keys = [key for name, key in zip(names, keys, strict=True) if not columns[name]]
        self._spoken_for = [*keys, *columns, *(it for each in columns.values() for it in each)]
        # A label or a weight is never guessed.
        later = {name for cost in graph.costs for name, _ in graph.vertices[cost].sources[1:]}
        self._sizes = {
            key: spec.size
            for name, key in zip(names, keys, strict=True)
            if name not in later and (spec := graph.inputs[name].output).classes is None
            if not (spec.steps or spec.sparse)
        }
        self._plans: dict[tuple[Any, ...], dict[str, list[str]]] = {}
        self.trained: dict[str, list[str]] = {}
        self.may_choose = True

    def completed(
        self, sample: Mapping[str, Any], join: Callable[[list[Any]], Any] | None
    ) -> Mapping[str, Any]:
        """With the fields that can be found. `join` makes a vector, if the sample allows one."""
        if all(key in sample for key in self._keys):
            return sample
        if (plan := self._plans.get(known := (join is None, *sample))) is None:
            plan = self._plans[known] = self._plan(list(sample), may_join=join is not None)
        if not plan:
            return sample
        found = dict(sample)
        for key, names in plan.items():
            values = [sample[name] for name in names]
            found[key] = join(values) if join and len(values) > 1 else values[0]
        return found

    def _plan(self, columns: list[str], *, may_join: bool) -> dict[str, list[str]]:
        absent = [key for key in self._keys if key not in columns]
        plan = {key: [name] for key in absent if (name := find_name(key, columns)) is not None}
        lacking = [key for key in absent if key not in plan]
        if not (may_join and lacking):
            return plan
        if others := [key for key in lacking if key not in self._sizes]:
            raise Unfit(
                f"has no column {others[0]!r}. It has {describe(columns)}. Rename one, or pass "
                f"feeding= with the column for {others[0]!r}."
            )
        taken = {find_name(name, columns) for name in self._spoken_for}
        spare, key = [name for name in columns if name not in taken], lacking[0]
        before = [find_name(name, spare) for name in self.trained.get(key, ())]
        if len(lacking) == 1 and before and None not in before:
            self.may_choose = False
            return plan | {key: [name for name in before if name is not None]}
        if len(lacking) > 1 or len(spare) not in (1, self._sizes[key]):
            raise Unfit(
                f"has no column {key!r}, which takes {self._sizes[key]} value(s). The "
                f"{len(spare)} column(s) that no data layer is named for are {describe(spare)}. "
                f"Choose its columns, as in readers.table(data, gather={{{key!r}: [...]}})."
            )
        if self.may_choose:
            self.trained[key], self.may_choose = spare, False
        elif before:
            raise Unfit(
                f"has no column {self.trained[key][before.index(None)]!r}, which {key!r} was "
                f"trained on. It has {describe(columns)}."
            )
        elif len(spare) > 1 and not _are_numbered(spare):
            raise Unfit(
                f"has no column {key!r}, and the weights do not say in which order they take "
                f"{describe(spare)}. List them as in training, with readers.table(data, "
                f"gather={{{key!r}: [...]}})."
            )
        return plan | {key: spare}


def _are_numbered(names: list[str]) -> bool:
    """Whether they count up, as 0, 1, 2 and pixel1, pixel2 do, and so show their own order."""
    stem = re.sub(r"[0-9]+$", "", names[0])
    counted = ([f"{stem}{first + at}" for at in range(len(names))] for first in (0, 1))
    return names in counted
