"""A source's samples: split, checked in full before a run, and then read once a pass."""

import hashlib
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from oarlock.base.errors import DataError
from oarlock.base.files import as_path
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.readers import Reader
from oarlock.readers.draws import Draws
from oarlock.readers.sources.image_files import is_image
from oarlock.runs.flags import Settings
from oarlock.runs.images import ImageSource
from oarlock.runs.tables import Block, Rows, TableSource
from oarlock.topology.inputs.column_fields import Encoded
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.kinds.data import Data

Source = TableSource | ImageSource
Batch = dict[str, Encoded]

# Fixed, since the order of a larger file's samples depends on it, and must on no machine differ.
HELD_BYTES = 2**29
_BYTES_OF_A_LIST = 1024
_MOST_HELD_OUT = 20_000


def source_at(data: Any, settings: Settings, *, will_hold: bool = False) -> Source:
    """The source for a table's file, a frame, a folder of images or one image."""
    if isinstance(data, str | PathLike):
        data = as_path(data, "--data")
        if data.is_dir() or is_image(data):
            return ImageSource(data, settings)
    return TableSource(data, settings, will_hold=will_hold)


def labelled_rows(source: Source, targets: Sequence[ColumnsConfig]) -> Rows:
    """The rows that have their targets, of which there must be some."""
    if not (rows := source.labelled(targets)).any():
        names = " and ".join(repr(name) for conf in targets for name in conf.columns)
        raise DataError(f"No row of {source.name} has a value in {names}.")
    return rows


def held_out(
    source: Source, targets: Sequence[ColumnsConfig], rows: Rows, share: float, seed: int
) -> Rows:
    """A random `share` of the `rows`, and of each class, which keeps a row to train on."""
    chosen, count = np.zeros(source.count, bool), int(rows.sum())
    if share:
        classes = [conf for conf in targets if conf.kind == "class"]
        groups = source.groups(classes[0], rows) if classes else np.zeros(count, np.int32)
        draws, sizes = np.random.default_rng(seed).random(count), np.bincount(groups)
        wanted = np.minimum(np.rint(sizes * min(share, _MOST_HELD_OUT / count)), sizes - 1)
        # Each class gives its lowest draws, which are all but sure to be under this bound.
        order = np.flatnonzero(draws < ((2 * wanted + 50) / sizes)[groups])
        order = order[np.lexsort((draws[order], groups[order]))]
        sizes = np.bincount(groups[order])
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        chosen[np.flatnonzero(rows)[order[ranks < wanted[groups[order]]]]] = True
    return chosen


def size_of(block: Block) -> int:
    """The number of its rows."""
    return len(next(iter(block.values())))


def regrouped(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """The same rows in blocks of `size`, but for the last."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        count += size_of(block)
        if count >= size:
            joined, whole = _joined(waiting), count - count % size
            yield from (_part(joined, slice(at, at + size)) for at in range(0, whole, size))
            waiting, count = [_part(joined, slice(whole, None))] * (whole < count), count - whole
    if count:
        yield _joined(waiting)


def batches_of(
    source: Source, layers: Mapping[str, Data], blocks: Iterable[Block]
) -> Iterator[Batch]:
    """Each block as a batch for the trainer or `infer`."""
    fields = {name: field_for(data) for name, data in layers.items()}
    for block in blocks:
        yield {name: Encoded(source.ready(fields[name], held)) for name, held in block.items()}


def _joined(blocks: Sequence[Block]) -> Block:
    def join(parts: list[Any]) -> Any:
        return (
            np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)
        )

    return blocks[0] if len(blocks) == 1 else {n: join([b[n] for b in blocks]) for n in blocks[0]}


def _collected(blocks: Iterable[Block], count: int) -> Block:
    """As `_joined` for `count` rows in all, without holding NumPy's arrays twice."""
    arrays, lists, end = dict[str, Any](), dict[str, list[pa.Array]](), 0
    for block in blocks:
        start, end = end, end + size_of(block)
        for name, values in block.items():
            if not isinstance(values, np.ndarray):
                arrays[name] = None
                lists.setdefault(name, []).append(values)
                continue
            if not start:
                # NumPy would ask for huge pages, which are slow to get in a virtual machine.
                room = pa.allocate_buffer(count * values[:1].nbytes, pa.system_memory_pool())
                arrays[name] = np.ndarray((count, *values.shape[1:]), values.dtype, room)
            arrays[name][start:end] = values
    assert end == count
    return arrays | {name: pa.concat_arrays(parts) for name, parts in lists.items()}


def _part(block: Block, rows: Any) -> Block:
    return {
        name: held[rows] if isinstance(rows, slice) or type(held) is np.ndarray else held.take(rows)
        for name, held in block.items()
    }


class Samples:
    """Some rows of a source. They stay in memory if they are few enough.

    Attributes:
        count: How many there are.
        digest: Changes with any value, and with the order, but not with how the file is written.
        window: How many samples a pass shuffles among.
    """

    def __init__(self, source: Source, layers: Mapping[str, Data], rows: Rows) -> None:
        self._source, self._layers, self._rows = source, layers, rows
        self.count = int(rows.sum())
        self.window = min(self.count, max(1, HELD_BYTES // sum(map(_row_bytes, layers.values()))))
        digests = {name: hashlib.sha256() for name in layers}
        if isinstance(source, ImageSource):
            source.decodes_late = False

        def digested() -> Iterator[Block]:
            for block in source.blocks(layers, rows):
                for name, values in block.items():
                    digests[name].update(_content(values))
                yield block

        self._held = None
        if self.window == self.count:
            self._held = _collected(digested(), self.count)
        else:
            deque(digested(), 0)
        self.digest = hashlib.sha256(b"".join(it.digest() for it in digests.values())).hexdigest()
        if isinstance(source, ImageSource) and not self._held:
            source.decodes_late, self.window = True, self.count
            self._held = _joined(list(source.blocks(layers, rows)))

    def in_order(self, batch_size: int) -> Reader[Batch]:
        """A reader of batches."""
        return lambda: self._batches(self._blocks(), batch_size)

    def shuffled(self, batch_size: int, seed: int, least: int = 0) -> Reader[Batch]:
        """A reader of batches, with an order of its own for each pass.

        With `least`, a pass goes round again until it has so many batches, all of them full.
        """
        draws = Draws(seed)
        batches = max(least, math.ceil(self.count / batch_size))

        def blocks(this: Any) -> Iterator[Block]:
            with this as draw:
                random, left = draw.generator(), batches * batch_size if least else self.count
                while left:
                    for window in regrouped(self._blocks(), self.window):
                        # Backwards, as `readers.shuffle` gives them.
                        order = random.permutation(size_of(window))[::-1][:left]
                        left -= len(order)
                        for at in range(0, len(order), 16 * batch_size):
                            yield _part(window, order[at : at + 16 * batch_size].copy())
                        if not left:
                            return

        return lambda: self._batches(blocks(draws.next_round()), batch_size)

    def _blocks(self) -> Iterable[Block]:
        return [self._held] if self._held else self._source.blocks(self._layers, self._rows)

    def _batches(self, blocks: Iterable[Block], size: int) -> Iterator[Batch]:
        return batches_of(self._source, self._layers, regrouped(blocks, size))


def _row_bytes(data: Data) -> int:
    is_list = data.conf.columns_conf.kind in ("list", "text")
    return _BYTES_OF_A_LIST if is_list else 4 * data.output.size


def _content(values: Any) -> bytes | memoryview:
    if isinstance(values, np.ndarray):
        # NaN has many forms.
        is_real = values.dtype.kind == "f"
        has_nan = is_real and np.isnan(values).any()
        plain = np.where(np.isnan(values), np.inf, values) if has_nan else values
        return np.ascontiguousarray(plain).data
    return "".join(f"{each};" for each in values.to_pylist()).encode()
