"""From what a reader yields to checked batches of arrays."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, DataError
from oarlock.readers import Batch
from oarlock.readers.protocol import ReadyBatches
from oarlock.topology.batching import check_lengths, stack_fields
from oarlock.topology.fields import (
    BATCHES_HINT,
    DenseField,
    Field,
    IdSequenceField,
    IntegerField,
    Unfit,
    field_for,
)
from oarlock.topology.graph import Graph
from oarlock.topology.id_columns import IdColumn

Feeding = Mapping[str, int | str] | Sequence[str]


class Fed(NamedTuple):
    """One batch: an array for each field, its samples, and the reader's items up to its end."""

    arrays: list[Any]
    size: int
    end: int


class Feeder:
    """Feeds the data layers among `layers`, which may be fewer than the graph has.

    Attributes:
        joins_ids: A column of id sequences is an IdColumn, which is quicker than a list.
    """

    joins_ids = True

    def __init__(
        self, graph: Graph, layers: Collection[str], batch_size: int | None, feeding: Feeding | None
    ) -> None:
        self._names = names = [name for name in graph.inputs if name in layers]
        self._rules = graph.length_rules(layers)
        self._all_names = list(graph.inputs)
        self._fields = [field_for(graph.inputs[name]) for name in names]
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        chosen = {} if feeding is None else _read_feeding(feeding, self._names)
        self._keys = [key if isinstance(key := chosen.get(name), str) else name for name in names]
        self._positions = None if feeding is None else [chosen[name] for name in names]

    def batches(self, items: Iterable[Any], source: str, skipped: int = 0) -> Iterator[Fed]:
        """Group `items`, which follow `skipped` others, into batches.

        `source` names them in errors: "In <source>, sample 3".
        """
        if skipped:
            source += f" from item {skipped} on"
        seen = previous = 0
        for columns, count, end in self._group(items, source):
            try:
                arrays = stack_fields(self._fields, columns, short=count < previous)
                if self._rules:
                    check_lengths(self._rules, dict(zip(self._names, arrays, strict=True)))
            except Unfit as problem:
                field = self._names.index(problem.field)
                raise self._unfit(field, seen + problem.row, source, problem) from None
            seen, previous = seen + count, count
            yield Fed(arrays, count, skipped + end)
        if not (seen or skipped):
            raise DataError(
                f"There are no samples in {source}. If there should be, does the reader start "
                "afresh each time that it is called? A generator or a file is read only once."
            )

    def _group(self, items: Iterable[Any], source: str) -> Iterator[tuple[list[Any], int, int]]:
        """Each batch's columns of checked values, its size, and the items read by then."""
        size, first, count = None if isinstance(items, ReadyBatches) else self._batch_size, 0, 0
        columns: list[Any] = [self._new_column(field) for field in self._fields]
        routes = [
            (key, *column.route(field.take))
            if isinstance(column, IdColumn)
            else (key, field.take, column.append)
            for key, field, column in zip(self._keys, self._fields, columns, strict=True)
        ]
        usual = None if size is None else dict
        if is_pair := len(routes) == 2:
            (key, take, append), (last_key, take_last, append_last) = routes
        for read, item in enumerate(items, 1):
            # This runs for every sample, so the usual dict skips the calls of the general way.
            if type(item) is usual:
                try:
                    if is_pair:
                        append(take(item[key]))
                        append_last(take_last(item[last_key]))
                    else:
                        for each_key, take_each, append_each in routes:
                            append_each(take_each(item[each_key]))
                    unfit = False
                except (KeyError, Unfit):
                    unfit = True
                if unfit:
                    self._take(item, columns, first + count, source)  # It says what is wrong.
            elif size is None or type(item) is Batch:
                if count:
                    yield _emptied(columns), count, read - 1
                    first, count = first + count, 0
                whole = self._take_batch(item, columns, first, source)
                if whole[1]:
                    yield *whole, read
                    first += whole[1]
                continue
            else:
                self._take(item, columns, first + count, source)
            count += 1
            if count == size:
                yield _emptied(columns), count, read
                first, count = first + count, 0
        if count:
            yield _emptied(columns), count, read

    def _new_column(self, field: Field) -> list[Any] | IdColumn:
        return IdColumn() if self.joins_ids and isinstance(field, IdSequenceField) else []

    def _take_batch(
        self, batch: Any, columns: list[Any], first: int, source: str
    ) -> tuple[list[Any], int]:
        if type(batch) is list and batch and type(batch[0]) is list and len(self._names) > 1:
            raise DataError(
                f"In {source}, the batch from sample {first} is a list of lists, which may be "
                "samples or fields. Yield a tuple of fields, or a list of tuples."
            )
        if not _holds_samples(batch):
            return self._take_ready(batch, first, source)
        for at, sample in enumerate(batch):
            self._take(sample, columns, first + at, source)
        return _emptied(columns), len(batch)

    def _take(self, sample: Any, columns: list[list[Any]], index: int, source: str) -> None:
        try:
            values = self._split(sample)
        except Unfit as problem:
            raise DataError(f"In {source}, sample {index} {problem}") from None
        for at, field in enumerate(self._fields):
            try:
                columns[at].append(field.take(values[at]))
            except Unfit as problem:
                raise self._unfit(at, index, source, problem) from None

    def _take_ready(self, batch: Any, first: int, source: str) -> tuple[list[Any], int]:
        where = f"In {source}, the batch from sample {first}"
        try:
            columns = self._split(batch)
        except Unfit as problem:
            raise DataError(f"{where} {problem}") from None
        lengths = dict(zip(self._names, map(_length, columns), strict=True))
        count = lengths[self._names[0]]
        if count is None or set(lengths.values()) != {count}:
            raise DataError(
                f"{where} needs one row a sample in every field, but their lengths are {lengths}. "
                "With batch_size=None, the reader must yield whole batches."
            )
        arrays = []
        try:
            for field, column in zip(self._fields, columns, strict=True):
                arrays.append(field.take_all(column))
        except Unfit as problem:
            raise self._unfit(len(arrays), first + problem.row, source, problem) from None
        return arrays, count

    def _unfit(self, field: int, sample: int, source: str, problem: Unfit) -> DataError:
        return DataError(f"In {source}, field {self._names[field]!r} of sample {sample} {problem}")

    def _split(self, sample: Any) -> Sequence[Any]:
        """The value for each field."""
        if type(sample) is dict or isinstance(sample, Mapping):
            try:
                return [sample[key] for key in self._keys]
            except KeyError:
                if (key := next((key for key in self._keys if key not in sample), None)) is None:
                    raise
                raise Unfit(f"has no field {key!r}. It has {describe(list(sample))}.") from None
        if isinstance(sample, tuple | list):
            return self._split_sequence(sample)
        if len(self._names) == 1:
            return [sample]
        raise Unfit(
            f"is {describe(sample)}, but must be a dict or a tuple of {self._names}. To train on "
            "whole arrays, pass readers.np_array(...)."
        )

    def _is_bare(self, sample: list[Any]) -> bool:
        """Whether a list is the only field's value itself, and no list of fields."""
        field = self._fields[0]
        return not isinstance(field, DenseField | IntegerField) or all(map(_is_number, sample))

    def _split_sequence(self, sample: Sequence[Any]) -> Sequence[Any]:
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


def _emptied(columns: list[list[Any]]) -> list[list[Any]]:
    """Move the columns' content to new lists."""
    copies = [column.copy() for column in columns]
    for column in columns:
        column.clear()
    return copies


def _holds_samples(item: Any) -> bool:
    """A list of arrays is a ready batch, as torch's DataLoader gives. Any other holds samples."""
    if type(item) is Batch:
        return True
    return isinstance(item, list) and not (item and all(hasattr(each, "shape") for each in item))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _length(column: Any) -> int | None:
    try:
        return None if isinstance(column, str | Mapping) else len(column)
    except TypeError:
        return None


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
