"""Updating only those rows of a table that a batch used."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey

from oarlock.backend.cpu.in_place import in_turn_unless
from oarlock.backend.device import is_cpu
from oarlock.backend.kernels.bags import AddedToRows
from oarlock.backend.kernels.update import Range, unknown_ranges
from oarlock.backend.native.library import PLAIN, in_use
from oarlock.backend.patterns.sweep import Sweep
from oarlock.base.errors import ConfigError
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.lookups import Picked, pick, take_finite_rows
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.trainer.rules.base import Arrays, RowRule, UpdateFn
from oarlock.trainer.step.state import NewRows, RowPatch, Table, TrainState

Rows = dict[str, Picked]
"""For some tables: the rows that a batch reads."""

Fields = Mapping[str, Any]

# From this size on, a whole gradient costs more than finding the used rows.
_LARGE_TABLE = 1 << 18
_NOWHERE = 2**31 - 1


class Tables:
    """Those of an objective's parameters whose rows the data layers pick.

    Args:
        patches: Whether a gradient may be cut to some rows. If not, it is always whole.
        bags: Whether the kernels for sums of rows may be used. They suit only a CPU that holds
            the whole batch.
    """

    def __init__(self, graph: Graph, trained: Sequence[str], *, patches: bool, bags: bool) -> None:
        pickers = graph.tables()
        self._patches = patches
        self._is_native = bags and is_cpu()
        self._bags = graph.bags() if self._is_native else set()
        self._pickers: dict[str, list[str]] = {}
        self._heights: dict[str, int] = {}
        self._lazy: list[str] = []
        for name in trained:
            config = graph.parameters[name]
            specs = [graph.inputs[each].output for each in pickers.get(name, ())]
            heights = {spec.classes or spec.size for spec in specs}
            if len(config.dims) == 2 and heights == {config.dims[0]}:
                self._pickers[name], self._heights[name] = pickers[name], config.dims[0]
            elif config.sparse_update:
                raise ConfigError(
                    f"Parameter {name!r} has sparse_update, but is not only read at rows that data "
                    "layers pick, as by an embedding or an fc on a sparse input. Remove it."
                )
            if config.sparse_update:
                self._lazy.append(name)

    def arrays(self, state: TrainState) -> list[Any]:
        """The tables, and whatever of the rules' states has the shape of one."""
        tables = [state.params[name] for name in self._heights]
        shapes, leaves = {each.shape for each in tables}, jax.tree.leaves(state.opt_states)
        return [*tables, *(each for each in leaves if jnp.shape(each) in shapes)]

    def unknown_ranges(self, state: TrainState) -> Arrays:
        """For the first step, those of the tables whose unused rows may be swept."""
        if not (
            self._patches and self._is_native and isinstance(slots := state.opt_states[0], dict)
        ):
            return {}
        large = [name for name in self._heights if state.params[name].size >= _LARGE_TABLE]
        return {name: unknown_ranges(1 + len(jax.tree.leaves(slots.get(name)))) for name in large}

    def rows_to_compute(
        self, update: UpdateFn, params: Arrays, fields: Fields, *, sums_needed: bool
    ) -> Rows:
        """The tables whose gradient can be worked out on the used rows alone.

        With `sums_needed`, something other than the update reads the gradients.
        """
        rows = {}
        for name, height in self._heights.items() if self._patches else ():
            rule, ids = update.row_rule(name), self._ids(name, fields)
            count = sum(map(len, ids))
            if rule is RowRule.NEEDS_WHOLE or params[name].shape[0] != height:
                continue
            # The result is the same either way, and a small table is quicker whole.
            if height <= (count if name in self._lazy else 2 * count):
                continue
            if rule is RowRule.LINEAR and not sums_needed and len(ids) == 1:
                rows[name] = self._by_use(name, params[name], ids[0], fields)
            elif not self.moves_unused_rows(name, update) or (
                params[name].size >= _LARGE_TABLE and is_cpu()
            ):
                rows[name] = pick(ids, height)
        return rows

    def moves_unused_rows(self, name: str, update: UpdateFn) -> bool:
        """Whether a table's unused rows need an update too, as under momentum."""
        return update.row_rule(name) is RowRule.BY_ELEMENT and name not in self._lazy

    def used_rows(self, fields: Fields, rows: Rows) -> Arrays:
        """Whether each row was read, for tables with `sparse_update` or cut to their `rows`."""
        # A change that is made use by use is zero for padding as it is.
        used = {
            name: it.numbers < self._heights[name] for name, it in rows.items() if not it.by_use
        }
        for name, none in self.no_rows_used().items():
            if name not in rows:
                ids = jnp.concatenate(self._ids(name, fields))
                used[name] = none.at[ids].set(True, mode="drop")
        return used

    def no_rows_used(self) -> Arrays:
        """For the tables that have `sparse_update`."""
        return {name: jnp.zeros(self._heights[name], bool) for name in self._lazy}

    def _by_use(self, name: str, table: jax.Array, ids: jax.Array, fields: Fields) -> Picked:
        if name not in self._bags or table.dtype != jnp.float32 or in_use() == PLAIN:
            return Picked(ids, by_use=True)
        sequences = fields[self._pickers[name][0]]
        return Picked(sequences.data, by_use=True, lengths=sequences.levels[0].lengths)

    def _ids(self, name: str, fields: Fields) -> list[jax.Array]:
        return [_ids(fields[each], self._heights[name]) for each in self._pickers[name]]


def _ids(field: Any, height: int) -> jax.Array:
    data = field.data if isinstance(field, Packed) else field
    if isinstance(data, SparseRows):
        return jnp.asarray(data.columns)
    if isinstance(field, Packed):
        # Padding repeats the first id, so it picks a row of its own only if no id is real.
        return jnp.where(field.levels[-1].valid[0], data, height)
    return jnp.asarray(data)


def gathered(by_name: Any, rows: Rows) -> Any:
    """Each parameter's array or arrays, cut to its `rows` if it has any."""

    def cut(picked: Picked, array: jax.Array) -> jax.Array:
        if picked.by_use:
            changes = picked.numbers if picked.lengths is None else picked.lengths
            return jnp.zeros((len(changes), *array.shape[1:]), array.dtype)
        return take_finite_rows(array, picked.numbers)

    parts = {name: jax.tree.map(partial(cut, it), by_name[name]) for name, it in rows.items()}
    return by_name | parts if parts else by_name


def with_unused_rows_restored(
    used: Arrays, old: tuple[Arrays, Any], new: tuple[Arrays, Any]
) -> tuple[Arrays, Any]:
    """The `new` parameters and state, with the update undone in rows that no sample used.

    Of a table that is cut to some rows, it is the padding that is undone, so that it cannot look
    like a divergence.
    """
    before = dict(jax.tree.leaves_with_path(old)) if used else {}

    def restored(path: Any, after: Any) -> Any:
        for name, flags in used.items():
            is_own = DictKey(name) in path and after.shape == old[0][name].shape
            if is_own and before.get(path, after) is not after:
                rows = (each.reshape(len(flags), -1) for each in (after, before[path]))
                return jnp.asarray(jnp.where(flags[:, None], *rows)).reshape(after.shape)
        return after

    return jax.tree.map_with_path(restored, new) if used else new


def patched(state: TrainState, patches: Mapping[str, RowPatch]) -> TrainState:
    """`state` with the patches in its tables."""
    return _with_tables(state, {n: _applied(it, _table(state, n)) for n, it in patches.items()})


def patched_unless(
    halted: jax.Array, state: TrainState, patches: Mapping[str, RowPatch]
) -> TrainState:
    """As `patched`, or if training is `halted` just `state`. No table is copied."""
    if not (patches and is_cpu()):
        aimed = {n: it._replace(rows=_nowhere_if(halted, it.rows)) for n, it in patches.items()}
        return patched(state, aimed)

    tables = {name: _table(state, name) for name in patches}

    def all_moved(own: tuple[dict[str, Table], Arrays]) -> tuple[dict[str, Table], Arrays]:
        found, ranges = {}, dict(own[1])
        for name, table in own[0].items():
            patch = patches[name]
            if isinstance(patch.rest, Sweep) and name in ranges:
                table, swept = patch.rest.with_ranges(table)
                ranges[name] = ranges[name].at[: len(swept)].set(_widened(swept, patch.new))
                patch = patch._replace(rest=None)
            found[name] = _applied(patch, table)
        return found, ranges

    if all(each.rest is None or isinstance(each.rest, Sweep) for each in patches.values()):
        ((tables, ranges),) = in_turn_unless(halted, [(all_moved, (tables, state.ranges))])
        return _with_tables(state._replace(ranges=ranges), tables)

    def moved(part: int, own: dict[str, Any]) -> dict[str, Any]:
        given = {
            name: (value, own[name]) if part else (own[name], slots)
            for name, (value, slots) in tables.items()
        }
        return {name: _applied(patches[name], table)[part] for name, table in given.items()}

    # With the rows put in by a loop, XLA computes them once.
    parts = [(partial(moved, at), {name: it[at] for name, it in tables.items()}) for at in (0, 1)]
    values, slots = in_turn_unless(halted, parts)
    return _with_tables(state, {name: (values[name], slots[name]) for name in tables})


def deferred_unless(
    halted: jax.Array, state: TrainState, patches: Mapping[str, RowPatch]
) -> TrainState:
    """As `patched_unless` for the slots, and with `NewRows` in the place of each table."""
    rows: dict[str, Any] = {}
    of_slots = {}
    for name, patch in patches.items():
        picked = _nowhere_if(halted, patch.rows)
        rows[name] = NewRows(picked.numbers, patch.new[0], picked.by_use)
        of_slots[name] = patch._replace(old=(None, patch.old[1]), new=(None, patch.new[1]))
    absent: dict[str, Any] = dict.fromkeys(patches)
    state = patched_unless(halted, state._replace(params=state.params | absent), of_slots)
    return state._replace(params=state.params | rows)


def _nowhere_if(halted: jax.Array, rows: Picked) -> Picked:
    """Sending a table's new rows to no place saves a pass over them."""
    return rows._replace(numbers=jnp.where(halted, _NOWHERE, rows.numbers))


def _widened(ranges: jax.Array, rows: Table) -> jax.Array:
    own = jnp.stack([Range()(each)[0] for each in jax.tree.leaves(rows)])
    return jnp.stack([jnp.minimum(ranges, own)[:, 0], jnp.maximum(ranges, own)[:, 1]], 1)


def _table(state: TrainState, name: str) -> Table:
    """Only the step of a single objective makes patches."""
    return state.params[name], state.opt_states[0][name]


def _with_tables(state: TrainState, tables: Mapping[str, Table]) -> TrainState:
    if not tables:
        return state
    params = state.params | {name: value for name, (value, _) in tables.items()}
    slots = state.opt_states[0] | {name: slots for name, (_, slots) in tables.items()}
    return state._replace(params=params, opt_states=(slots,))


def _applied(patch: RowPatch, table: Table) -> Table:
    picked = patch.rows

    def put(array: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        if after is before:
            return array
        if picked.lengths is not None:
            return jnp.asarray(AddedToRows()(array, picked.numbers, picked.lengths, after)[0])
        return NewRows(picked.numbers, after, picked.by_use).put_in(array)

    moved = patch.rest(table) if patch.rest else table
    result: Table = jax.tree.map(put, moved, patch.old, patch.new)
    return result
