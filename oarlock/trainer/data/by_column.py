"""Feeding data layers that name their columns from samples and batches that are dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.names import find_names
from oarlock.topology.inputs.column_fields import Cells, Encoded, Row
from oarlock.topology.inputs.fields import Unfit
from oarlock.topology.kinds.data import Data


class ByColumn:
    """Finds each layer's columns, in any letter case, or else the layer's own field.

    Attributes:
        applies: Whether any layer names columns.
    """

    def __init__(self, layers: Sequence[Data], keys: Sequence[str]) -> None:
        self._keys, self._confs = keys, [each.conf.columns_conf for each in layers]
        # A key from `feeding` comes first.
        self._columns = [
            list(conf.columns) if key == each.conf.name else []
            for each, conf, key in zip(layers, self._confs, keys, strict=True)
        ]
        self._every = [name for columns in self._columns for name in columns]
        self._last: tuple[list[Any], dict[str, str | None]] = [], dict.fromkeys(self._every)
        self.applies = any(conf.kind for conf in self._confs)

    def values(self, sample: Mapping[Any, Any], is_batch: bool) -> list[Any]:
        """The value for each layer."""
        values, spelt = [], dict[str, str | None]()
        for key, conf, columns in zip(self._keys, self._confs, self._columns, strict=True):
            is_plain = conf.kind in ("", "list", "image")
            if isinstance(own := sample.get(key), Encoded):
                values.append(own.array if is_plain else own)
                continue
            spelt = spelt or self._spellings(list(sample))
            found = [spelt[name] for name in columns]
            if found and None not in found:
                cells = [sample[each] for each in found]
                values.append(cells[0] if is_plain else (Cells if is_batch else Row)(cells))
            elif key in sample and (key not in columns or len(columns) == 1 or _is_wide(own)):
                values.append(own)
            else:
                lacking = f"column {columns[found.index(None)]!r}" if found else f"field {key!r}"
                raise Unfit(f"has no {lacking}. It has {describe(list(sample))}.")
        return values

    def _spellings(self, names: list[Any]) -> dict[str, str | None]:
        """Most samples have the keys of the one before."""
        if names != (last := self._last)[0]:
            self._last = last = names, find_names(self._every, dict.fromkeys(names))
        return last[1]


def _is_wide(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
