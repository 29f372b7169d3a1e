"""Batches from the rows that each process has read, without any process receiving them all."""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from oarlock.distributed.arrays import narrowed
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.mesh import Layout


class Dealt(list[jax.Array]):
    """A batch's arrays, each device holding its rows.

    Attributes:
        checksum: The CRC of the whole arrays, one after another.
    """

    checksum: int


class Dealer:
    """Takes the same number of rows from every process.

    If `mixed`, they make one batch, a row from each process in turn. Otherwise each process's rows
    are a batch.
    """

    def __init__(self, layout: Layout, *, mixed: bool) -> None:
        self._layout = layout
        self._mixed = mixed
        mesh = layout.whole.mesh
        self._as_read = NamedSharding(mesh, spec_of(*mesh.axis_names))
        self._by_row = NamedSharding(mesh, spec_of(None, mesh.axis_names))
        self._deal = jax.jit(self._batches, out_shardings=layout.sample_sharding)

    def suits(self, counts: Sequence[int]) -> bool:
        """Whether these numbers of rows, one for each process, come out even on the devices."""
        size = sum(counts) if self._mixed else counts[0]
        return len(set(counts)) == 1 and size > 0 and size % self._layout.whole.num_devices == 0

    def deal(self, arrays: Sequence[NDArray[Any]], sums: Sequence[bytes]) -> list[Dealt]:
        """The batches of this process's `arrays` and the others'. `sums` has all `row_sums`."""
        shape = self._layout.processes, len(arrays[0])
        batches = [
            Dealt(each) for each in self._layout.run(self._deal, list(map(self._joined, arrays)))
        ]
        table = np.frombuffer(b"".join(sums), np.uint32).reshape(shape[0], len(arrays), shape[1])
        tables = [table.transpose(1, 2, 0).reshape(len(arrays), -1)] if self._mixed else table
        for batch, rows in zip(batches, tables, strict=True):
            batch.checksum = 0
            for array, crcs in zip(arrays, rows, strict=True):
                batch.checksum = _continued(
                    batch.checksum, crcs.tolist(), narrowed(array[:1]).nbytes
                )
        return batches

    def _joined(self, rows: NDArray[Any]) -> Any:
        shape = self._layout.processes, *rows.shape
        return jax.make_array_from_callback(shape, self._as_read, lambda at: rows[None][:, at[1]])  # type: ignore[index]

    def _batches(self, arrays: list[jax.Array]) -> list[list[jax.Array]]:
        if self._mixed:
            return [[each.swapaxes(0, 1).reshape(-1, *each.shape[2:]) for each in arrays]]
        moved = jax.lax.with_sharding_constraint(arrays, self._by_row)  # type: ignore[no-untyped-call]
        return [[each[at] for each in moved] for at in range(self._layout.processes)]


def row_sums(arrays: Sequence[NDArray[Any]]) -> bytes:
    """The CRC of each row of each array."""
    rows = (narrowed(each).reshape(len(each), -1).view(np.uint8) for each in arrays)
    return np.array([[zlib.crc32(row.data) for row in each] for each in rows], np.uint32).tobytes()


def _continued(total: int, crcs: Sequence[int], width: int) -> int:
    """`total` after further rows of `width` bytes, given the CRC of each alone."""
    a, b, c, d = _shifts(width)
    for crc in crcs:
        total = a[total & 255] ^ b[total >> 8 & 255] ^ c[total >> 16 & 255] ^ d[total >> 24] ^ crc
    return total


@cache
def _shifts(width: int) -> list[list[int]]:
    """A CRC is linear in its start. This is what each byte of that becomes, `width` bytes on."""
    zeros = bytes(width)
    tables = [[0] for _ in range(4)]
    for bit in range(32):
        moved = zlib.crc32(zeros, 1 << bit) ^ zlib.crc32(zeros)
        tables[bit // 8] += [each ^ moved for each in tables[bit // 8]]
    return tables
