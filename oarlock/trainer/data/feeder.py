"""From what a reader yields to checked batches of arrays."""

import copy
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from oarlock.backend.native.samples import Gatherer
from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, DataError
from oarlock.parameters.store import Store
from oarlock.readers import Batch
from oarlock.readers.blocks import RowBatches, Rows, TableRow, samples_of
from oarlock.readers.protocol import ReadyBatches
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.batching import check_lengths, stack_fields
from oarlock.topology.inputs.columns import BLOCK_BATCHES, Column, column_for
from oarlock.topology.inputs.fields import BATCHES_HINT, DenseField, IntegerField, Unfit
from oarlock.topology.inputs.labels import checked_field
from oarlock.trainer.data.by_column import ByColumn
from oarlock.trainer.data.collation import Collation, length_of
from oarlock.trainer.data.spare_columns import SpareColumns, trained_columns
from oarlock.trainer.data.tokenized import Tokenized
from oarlock.trainer.data.tuple_order import TupleOrder

Feeding = Mapping[str, int | str] | Sequence[str]


class HostBatch(NamedTuple):
    """One batch: an array for each field, its samples, and the reader's items up to its end.

    Attributes:
        blocks: For each field, the array that has this batch as one of its rows, or None. All the
            batches of those arrays have the same list.
    """

    arrays: list[Any]
    size: int
    end: int
    blocks: list[Any] | None = None


class Feeder:
    """Feeds the data layers among `layers`, which may be fewer than the graph has."""

    _in_lists = False

    def __init__(
        self, graph: Graph, layers: Collection[str], batch_size: int | None, feeding: Feeding | None
    ) -> None:
        self._names = names = [name for name in graph.inputs if name in layers]
        self._rules = graph.length_rules(layers)
        self._all_names = list(graph.inputs)
        self._fields = [checked_field(graph, name, layers) for name in names]
        self._width = sum(graph.inputs[name].output.size for name in names)
        self._order, self._collation = TupleOrder(graph), Collation(self._fields)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        chosen = {} if feeding is None else _read_feeding(feeding, self._names)
        self._keys = [key if isinstance(key := chosen.get(name), str) else name for name in names]
        self._positions = None if feeding is None else [chosen[name] for name in names]
        self._by_column = ByColumn([graph.inputs[name] for name in names], self._keys)
        self._spare = SpareColumns(graph, names, self._keys)
        self._tokenized = Tokenized(self._keys, self._fields, {*self._keys, *self._all_names})

    def number_classes(self, trained: dict[str, dict[str, int]], *, is_training: bool) -> None:
        """Give a folder's classes the numbers in `trained`, by data layer, which training fills."""
        for field in self._fields:
            if isinstance(field, IntegerField):
                field.trained, field.is_training = trained.setdefault(field.name, {}), is_training

    def order_columns(self, store: Store, *, is_training: bool) -> None:
        """Take a table's spare columns in the order that these weights were trained on."""
        self._spare.trained, self._spare.may_choose = trained_columns(store), is_training

    def in_lists(self, batch_size: int | None) -> "Feeder":
        """A copy whose columns are arrays or lists of checked values, as other processes need."""
        other = copy.copy(self)
        other.batch_size, other._in_lists = batch_size, True
        return other

    def batches(self, items: Iterable[Any], source: str, skipped: int = 0) -> Iterator[HostBatch]:
        """Group `items`, which follow `skipped` others, into batches.

        `source` names them in errors: "In <source>, sample 3".
        """
        if skipped:
            source += f" from item {skipped} on"
        seen = previous = 0
        for columns, count, end, blocks in self._groups(items, source):
            try:
                arrays = stack_fields(self._fields, columns, short=count < previous)
                if self._rules:
                    check_lengths(self._rules, dict(zip(self._names, arrays, strict=True)))
            except Unfit as problem:
                field = self._names.index(problem.field)
                raise self._unfit(field, seen + problem.row, source, problem) from None
            seen, previous = seen + count, count
            yield HostBatch(arrays, count, skipped + end, blocks)
        if not (seen or skipped):
            raise DataError(
                f"There are no samples in {source}. If there should be, does the reader start "
                "afresh each time that it is called? A generator or a file is read only once."
            )

    def _groups(self, items: Iterable[Any], source: str) -> Iterator[HostBatch]:
        """The batches with their columns not yet stacked."""
        if isinstance(items, RowBatches) and items.rows.is_fresh:
            groups = self._block_groups(items.rows, items.size, source, items.drop_last)
            yield from (each._replace(end=read) for read, each in enumerate(groups, 1))
        elif isinstance(items, Rows) and items.is_fresh and self.batch_size is not None:
            yield from self._block_groups(items, self.batch_size, source, drop_last=False)
        elif self.batch_size is None or isinstance(items, ReadyBatches):
            first = 0
            for read, item in enumerate(items, 1):
                content, count = self._take_batch(item, first, source)
                if count:
                    yield HostBatch(content, count, read)
                    first += count
        else:
            yield from self._sample_groups(iter(items), self.batch_size, source)

    def _block_groups(
        self, rows: Rows, size: int, source: str, drop_last: bool
    ) -> Iterator[HostBatch]:
        """A table's batches, of which many are checked at once, a column at a time."""
        # Only a table's reader waits for Arrow's import.
        from oarlock.trainer.data import by_block

        first, blocks = 0, rows.blocks(by_block.wanted_types(self._fields))
        for block in by_block.whole_batches(blocks, size, self._width):
            if drop_last and len(block) < size:
                return
            try:
                cells = by_block.columns_of(block)
                join = by_block.as_vectors if rows.origin.sample_type is TableRow else None
                given = self._of_mapping(self._spare.completed(cells, join), is_batch=True)
                columns = list(map(by_block.taken, self._fields, given))
            except Unfit:
                columns = []
            if columns and not self._has_masks(cells):
                for start in range(0, len(block), size):
                    end = min(start + size, len(block))
                    yield HostBatch([each[start:end] for each in columns], end - start, first + end)
            else:
                # Going row by row finds the sample at fault.
                try:
                    samples = samples_of(block, rows.origin)
                    yield from self._sample_groups(samples, size, source, first)
                except DataError as error:
                    raise by_block.explained(error, block, rows.origin) from None
            first += len(block)

    def _sample_groups(
        self, items: Iterator[Any], size: int, source: str, first: int = 0
    ) -> Iterator[HostBatch]:
        columns = [
            Column(it)
            if self._in_lists and not isinstance(it, DenseField)
            else column_for(it, size)
            for it in self._fields
        ]
        keys = None if self._by_column.applies else self._keys
        gatherer = Gatherer(columns, keys, self._tokenized.masks, Unfit)
        blocks: list[Any] | None = None
        in_blocks, read = 0, first
        while True:
            some = islice(items, min(size, sys.maxsize))
            count, batch = self._fill(columns, gatherer, some, first, source)
            first, read = first + count, read + count
            self._order.check(source)
            if count:
                content = [column.emptied() for column in columns]
                if not in_blocks % BLOCK_BATCHES:
                    blocks = [column.block for column in columns]
                    blocks = blocks if any(each is not None for each in blocks) else None
                in_blocks += 1
                yield HostBatch(content, count, read, blocks)
            if batch is not None:
                content, count = self._take_batch(batch, first, source)
                first, read = first + count, read + 1
                if count:
                    yield HostBatch(content, count, read)
            elif count < size:
                return

    def _fill(
        self,
        columns: list[Column],
        gatherer: Gatherer,
        items: Iterator[Any],
        first: int,
        source: str,
    ) -> tuple[int, Batch[Any] | None]:
        """Add `items` up to any whole Batch. Returns their number, and that Batch."""
        in_order = self._positions is None and not self._order.in_doubt
        count, left = gatherer.gather(items, tuples=in_order)
        for column in columns:
            column.keep(count)
        # The general way converts any other sample, or says what is wrong with it.
        for item in chain(left, items):
            if type(item) is Batch:
                return count, item
            self._take(item, columns, count, first, source)
            count += 1
        return count, None

    def _take_batch(self, batch: Any, first: int, source: str) -> tuple[list[Any], int]:
        holds_samples = _holds_samples(batch, len(self._names))
        is_list = holds_samples and type(batch) is list
        if is_list and batch and type(batch[0]) is list and len(self._names) > 1:
            raise DataError(
                f"In {source}, the batch from sample {first} is a list of lists, which may be "
                "samples or fields. Yield a tuple of fields, or a list of tuples."
            )
        if holds_samples:
            columns: list[Any] = [[] for _ in self._fields]
            for row, sample in enumerate(batch):
                self._take(sample, columns, row, first, source)
            count = len(batch)
        else:
            columns, count = self._take_ready(batch, first, source)
        if count:
            self._order.check(source)
        return columns, count

    def _take(self, sample: Any, columns: Sequence[Any], row: int, first: int, source: str) -> None:
        try:
            values = self._split(sample)
            if self._has_masks(sample):
                values = self._tokenized.of_sample(sample, values)
        except Unfit as problem:
            raise DataError(f"In {source}, sample {first + row} {problem}") from None
        for at, column in enumerate(columns):
            try:
                column.append(self._fields[at].take(values[at]))
            except Unfit as problem:
                raise self._unfit(at, first + row, source, problem) from None

    def _take_ready(self, batch: Any, first: int, source: str) -> tuple[list[Any], int]:
        where = f"In {source}, the batch from sample {first}"
        try:
            given = self._split(batch, is_batch=True)
            columns = self._collation.by_sample(given)
        except Unfit as problem:
            raise DataError(f"{where} {problem}") from None
        lengths = dict(zip(self._names, map(length_of, columns), strict=True))
        count = lengths[self._names[0]]
        if count is None or set(lengths.values()) != {count}:
            raise DataError(
                f"{where} needs one row a sample in every field, but their lengths are {lengths}. "
                "With batch_size=None, the reader must yield whole batches."
            )
        if self._has_masks(batch):
            try:
                columns = self._tokenized.of_batch(batch, given, columns)
            except Unfit as problem:
                raise DataError(f"{where} {problem}") from None
        arrays = []
        try:
            for field, column in zip(self._fields, columns, strict=True):
                arrays.append(field.take_all(column))
        except Unfit as problem:
            raise self._unfit(len(arrays), first + problem.row, source, problem) from None
        return arrays, count

    def _has_masks(self, item: Any) -> bool:
        masks = self._tokenized.masks
        return bool(masks) and isinstance(item, Mapping) and not masks.isdisjoint(item)

    def _unfit(self, field: int, sample: int, source: str, problem: Unfit) -> DataError:
        where = f"In {source}, field {self._names[field]!r} of sample {sample}"
        return DataError(f"{where} {problem}{self._order.hint()}")

    def _split(self, sample: Any, *, is_batch: bool = False) -> Sequence[Any]:
        """The value for each field."""
        if type(sample) is dict or isinstance(sample, Mapping):
            join = list if type(sample) is TableRow else None
            return self._of_mapping(self._spare.completed(sample, join), is_batch=is_batch)
        if isinstance(sample, tuple | list):
            return self._split_sequence(sample, is_batch)
        if len(self._names) == 1:
            return [sample]
        raise Unfit(
            f"is {describe(sample)}, but must be a dict or a tuple of {self._names}. To train on "
            "whole arrays, pass readers.np_array(...)."
        )

    def _of_mapping(self, sample: Mapping[str, Any], *, is_batch: bool) -> Sequence[Any]:
        if self._by_column.applies:
            return self._by_column.values(sample, is_batch)
        try:
            return [sample[key] for key in self._keys]
        except KeyError:
            if (key := next((key for key in self._keys if key not in sample), None)) is None:
                raise
            raise Unfit(f"has no field {key!r}. It has {describe(list(sample))}.") from None

    def _is_bare(self, sample: list[Any]) -> bool:
        """Whether a list is the only field's value itself, and no list of fields."""
        field = self._fields[0]
        return not isinstance(field, DenseField | IntegerField) or all(map(_is_number, sample))

    def _split_sequence(self, sample: Sequence[Any], is_batch: bool) -> Sequence[Any]:
        names, count = self._names, len(sample)
        if self._positions is not None:
            for name, position in zip(names, self._positions, strict=True):
                if isinstance(position, str) or position >= count:
                    raise Unfit(
                        f"has {count} field(s), but feeding takes field {name!r} from {position!r}."
                    )
            return [sample[int(position)] for position in self._positions]
        if hasattr(sample, "_fields") and set(names) <= set(sample._fields):
            return [getattr(sample, name) for name in names]
        if len(names) == 1 and type(sample) is list and self._is_bare(sample):
            return [sample]
        if self._order.in_doubt and count in (len(names), len(self._all_names)):
            given = names if count == len(names) else self._all_names
            self._order.observe(sample, given, is_batch=is_batch)
        if count == len(names):
            return sample
        if count == len(self._all_names):
            return [sample[self._all_names.index(name)] for name in names]
        missing = f", so it lacks {names[count]!r}" if count < len(names) else ""
        hint = BATCHES_HINT if count and isinstance(sample[0], dict | tuple) else ""
        raise Unfit(
            f"has {count} field(s), but the data layers are {names}{missing}. To pick fields by "
            f"position, pass feeding=.{hint}"
        )


def _holds_samples(item: Any, fields: int) -> bool:
    """A list of arrays is a ready batch, as torch's DataLoader gives. Any other holds samples.

    No sample of several fields is an array, so then one array is enough to tell.
    """
    if type(item) is Batch:
        return True
    enough = any if fields > 1 else all
    return isinstance(item, list) and not (item and enough(hasattr(e, "shape") for e in item))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _read_feeding(feeding: Feeding, names: Sequence[str]) -> dict[str, int | str]:
    if isinstance(feeding, list | tuple):
        chosen: dict[str, int | str] = {name: at for at, name in enumerate(feeding)}
    elif isinstance(feeding, Mapping):
        chosen = {
            name: at if isinstance(at, str) else whole_number(f"feeding[{name!r}]", at, least=0)
            for name, at in feeding.items()
        }
    else:
        raise ArgumentError(
            "feeding must be a list of data layers' names in the order of a sample's fields, or a "
            f"dict from those names to positions, got {describe(feeding)}."
        )
    for name in names:
        if name not in chosen:
            raise ArgumentError(f"feeding lacks data layer {name!r}. It has {list(chosen)}.")
        if isinstance(feeding, list | tuple) and feeding.count(name) > 1:
            raise ArgumentError(f"feeding names data layer {name!r} twice.")
    return chosen
