"""Updating only those rows of a table that a batch used."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, SequenceKey

from oarlock.backend.cpu.bags import added_to_rows
from oarlock.base.errors import ConfigError
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.lookups import Picked, pick, take_finite_rows
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.trainer.rules.base import Arrays, Program, RowRule

Rows = dict[int, Picked]
"""For some trainable parameters, by position: the rows that a batch reads."""

Used = dict[int, jax.Array]
"""For some trainable parameters, by position: whether each row that is updated was read."""

# From this size on, a whole gradient costs more than finding the used rows.
_LARGE_TABLE = 1 << 18


class Tables:
    """The trainable parameters whose rows the data layers pick."""

    def __init__(self, graph: Graph, update_reads_config: bool, *, on_one_device: bool) -> None:
        pickers = graph.tables()
        # Their kernels are loops, which suit only a CPU that holds the whole batch.
        self._bags = graph.bags() if on_one_device and jax.default_backend() == "cpu" else set()
        self._names = graph.trainable
        self._inputs = list(graph.inputs)
        self._pickers: dict[int, list[str]] = {}
        self._heights: dict[int, int] = {}
        self._asked: set[int] = set()
        self._unadjusted: set[int] = set()
        for at, name in enumerate(graph.trainable):
            config = graph.parameters[name]
            specs = [graph.inputs[each].output for each in pickers.get(name, ())]
            heights = {spec.classes or spec.size for spec in specs}
            is_table = len(config.dims) == 2 and heights == {config.dims[0]}
            if config.sparse_update and not is_table:
                raise ConfigError(
                    f"Parameter {name!r} has sparse_update, but is not only read at rows that data "
                    "layers pick, as by an embedding or an fc on a sparse input. Remove it."
                )
            decays = (config.decay_rate or config.decay_rate_l1) and not update_reads_config
            if is_table and (config.sparse_update or not decays):
                self._pickers[at], self._heights[at] = pickers[name], config.dims[0]
            if config.sparse_update:
                self._asked.add(at)
            if not (decays or config.gradient_clipping_threshold > 0):
                self._unadjusted.add(at)

    def arrays(self, values: Arrays, state: Any) -> list[Any]:
        """The tables among `values`, and whatever of the update's state has the shape of one."""
        tables = [values[at] for at in self._heights]
        shapes = {each.shape for each in tables}
        return [*tables, *(each for each in jax.tree.leaves(state) if jnp.shape(each) in shapes)]

    def rows_to_compute(
        self, program: Program, values: Arrays, batch: Sequence[Any], *, sums_needed: bool
    ) -> Rows:
        """The tables whose gradient can be worked out on the used rows alone.

        With `sums_needed`, something other than the update reads the gradients.
        """
        rows = {}
        for at, height in self._heights.items():
            rule, ids = program.row_rule(at), self._ids(at, batch)
            count = sum(map(len, ids))
            if rule is RowRule.NEEDS_WHOLE or values[at].shape[0] != height:
                continue
            # The result is the same either way, and a small table is quicker whole.
            if height <= (count if at in self._asked else 2 * count):
                continue
            if rule is RowRule.LINEAR and at in self._unadjusted and not sums_needed:
                rows[at] = self._by_use(at, ids[0], batch) if len(ids) == 1 else pick(ids, height)
            elif not self._moves_unused_rows(at, program) or (
                values[at].size >= _LARGE_TABLE and jax.default_backend() == "cpu"
            ):
                rows[at] = pick(ids, height)
        return rows

    def _by_use(self, at: int, ids: jax.Array, batch: Sequence[Any]) -> Picked:
        if self._names[at] not in self._bags:
            return Picked(ids, by_use=True)
        sequences = batch[self._inputs.index(self._pickers[at][0])]
        return Picked(sequences.data, by_use=True, lengths=sequences.levels[0].lengths)

    def with_moving_rest(self, program: Program, rows: Rows) -> list[int]:
        """The tables among `rows` whose unused rows need an update too, as under momentum."""
        return [at for at in rows if self._moves_unused_rows(at, program)]

    def _moves_unused_rows(self, at: int, program: Program) -> bool:
        return program.row_rule(at) is RowRule.BY_ELEMENT and at not in self._asked

    def used_rows(self, batch: Sequence[Any], rows: Rows) -> Used:
        """For the tables that have `sparse_update`, and those that are cut to their `rows`."""
        # A change that is made use by use is zero for padding as it is.
        used = {
            at: picked.numbers < self._heights[at]
            for at, picked in rows.items()
            if not picked.by_use
        }
        for at, none in self.no_rows_used().items():
            if at not in rows:
                used[at] = none.at[jnp.concatenate(self._ids(at, batch))].set(True, mode="drop")
        return used

    def no_rows_used(self) -> Used:
        """For the tables that have `sparse_update`."""
        return {at: jnp.zeros(self._heights[at], bool) for at in sorted(self._asked)}

    def restore_unused_rows(
        self, used_rows: Used, old: tuple[Arrays, Any], new: tuple[Arrays, Any]
    ) -> tuple[Arrays, Any]:
        """Undo the update in rows that no sample used.

        `old` and `new` are the values and the update's state. Of a table that is cut to some rows,
        it is the padding that is undone, so that it cannot look like a divergence.
        """
        values, state = list(new[0]), new[1]
        for at, flags in used_rows.items():
            used, shape = flags[:, None], values[at].shape

            def merged(after: Any, before: Any, used: jax.Array = used) -> jax.Array:
                if after is before:
                    return jnp.asarray(after)
                kept = jnp.where(used, after.reshape(len(used), -1), before.reshape(len(used), -1))
                return jnp.asarray(kept).reshape(after.shape)

            values[at] = merged(values[at], old[0][at])
            # An equation's state is a list by parameter, and Optax's holds dicts by name.
            by_position = isinstance(state, list)
            own: Any = SequenceKey(at) if by_position else DictKey(self._names[at])
            before = dict(jax.tree.leaves_with_path(old[1]))
            leaves, structure = jax.tree.flatten_with_path(state)
            state = jax.tree.unflatten(
                structure,
                (
                    merged(leaf, before[path])
                    if own in (path[:1] if by_position else path)
                    and path in before
                    and leaf.shape == shape
                    else leaf
                    for path, leaf in leaves
                ),
            )
        return values, state

    def _ids(self, at: int, batch: Sequence[Any]) -> list[jax.Array]:
        fields = dict(zip(self._inputs, batch, strict=True))
        return [_ids(fields[name], self._heights[at]) for name in self._pickers[at]]


def _ids(field: Any, height: int) -> jax.Array:
    data = field.data if isinstance(field, Packed) else field
    if isinstance(data, SparseRows):
        return jnp.asarray(data.columns)
    if isinstance(field, Packed):
        # Padding repeats the first id, so it picks a row of its own only if no id is real.
        return jnp.where(field.levels[-1].valid[0], data, height)
    return jnp.asarray(data)


def gathered(by_parameter: Sequence[Any], rows: Rows) -> Any:
    """Each parameter's array or arrays, cut to its `rows` if it has any."""
    if not rows:
        return by_parameter

    def cut(picked: Picked, array: jax.Array) -> jax.Array:
        if picked.by_use:
            changes = picked.numbers if picked.lengths is None else picked.lengths
            return jnp.zeros((len(changes), *array.shape[1:]), array.dtype)
        return take_finite_rows(array, picked.numbers)

    return [
        jax.tree.map(partial(cut, rows[at]), whole) if at in rows else whole
        for at, whole in enumerate(by_parameter)
    ]


def scattered(whole: Sequence[Any], old: Sequence[Any], new: Sequence[Any], rows: Rows) -> Any:
    """The inverse of `gathered`, which gave `old`: `new`, with its rows put into `whole`."""
    if not rows:
        return new

    def put(picked: Picked, array: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        if after is before:
            return array
        if picked.lengths is not None:
            return added_to_rows(array, picked.numbers, picked.lengths, after)
        place = array.at[picked.numbers]
        return place.add(after, mode="drop") if picked.by_use else place.set(after, mode="drop")

    return [
        jax.tree.map(partial(put, rows[at]), whole[at], old[at], part) if at in rows else part
        for at, part in enumerate(new)
    ]
