"""Sums of a table's rows by sequence, and their update, with no array of one row for each id.

The sequences' int32 ids lie end to end, and are in range. Any after the last sequence are ignored.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, ForwardOnly


@dataclass(frozen=True)
class SummedRows(ForwardOnly):
    """For each sequence, the sum of its ids' rows."""

    def plain(self, table: Any, ids: Any, lengths: Any) -> Arrays:
        rows = jnp.take(table, ids, axis=0, mode="clip")
        return [jax.ops.segment_sum(rows, _sequences(ids, lengths), len(lengths))]

    def forward(self, table: Any, ids: Any, lengths: Any) -> Arrays:
        return call("summed_rows", [(len(lengths), table.shape[1])], [table, ids, lengths])


@dataclass(frozen=True)
class AddedToRows(ForwardOnly):
    """The table, with each sequence's row of `changes` added to the row of each of its ids."""

    def plain(self, table: Any, ids: Any, lengths: Any, changes: Any) -> Arrays:
        rows = jnp.take(changes, _sequences(ids, lengths), axis=0, mode="fill", fill_value=0)
        return [jnp.asarray(table).at[ids].add(rows, mode="clip")]

    def forward(self, table: Any, ids: Any, lengths: Any, changes: Any) -> Arrays:
        return call("added_to_rows", [table.shape], [table, ids, lengths, changes], in_place=1)


def _sequences(ids: Any, lengths: Any) -> Any:
    """Each id's sequence. After the last it is their number."""
    return jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(len(ids)), side="right")
