"""Batches from the rows that each process has read, without any process receiving them all."""

import zlib
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from oarlock.distributed.arrays import narrowed
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.mesh import Layout

# Sending this many bytes takes as long as one more exchange.
_MOST_PADDING = 1 << 20


class Dealt(list[jax.Array]):
    """A batch's arrays, each device holding its rows.

    Args:
        crcs, widths: For each array, the CRC of each row, and a row's bytes.
    """

    def __init__(self, arrays: Sequence[jax.Array], crcs: Any, widths: Sequence[int]) -> None:
        super().__init__(arrays)
        self._crcs, self._widths = crcs, widths

    @cached_property
    def checksum(self) -> int:
        """The CRC of the whole arrays, one after another."""
        total = 0
        for width, crcs in zip(self._widths, self._crcs, strict=True):
            total = _continued(total, crcs.ravel().tolist(), width)
        return total


class Dealer:
    """Takes the same number of rows from every process.

    If `mixed`, they make one batch, a row from each process in turn. Otherwise each process's rows
    are a batch.
    """

    def __init__(self, layout: Layout, *, mixed: bool) -> None:
        self._layout = layout
        self._mixed = mixed
        mesh = layout.mesh
        self._as_read = NamedSharding(mesh, spec_of(mesh.axis_names))
        self._by_row = NamedSharding(mesh, spec_of(None, mesh.axis_names))
        # The devices' places in the mesh, process by process.
        self._order = np.argsort([each.process_index for each in mesh.devices.flat], kind="stable")
        self._deal = jax.jit(self._batches, out_shardings=layout.sample_sharding)

    def suits(self, counts: Sequence[int]) -> bool:
        """Whether these numbers of rows, one for each process, come out even on the devices."""
        size = sum(counts) if self._mixed else counts[0]
        return len(set(counts)) == 1 and size > 0 and size % self._layout.mesh.size == 0

    def deal(
        self, rounds: Sequence[Sequence[NDArray[Any]]], sums: Sequence[Sequence[bytes]]
    ) -> list[Dealt]:
        """The batches of some rounds of equal size, in one exchange or a few.

        Args:
            rounds: For each, this process's array for each field.
            sums: For each, the `row_sums` of all processes.
        """
        # Each number of rounds is a compile, so they are powers of two.
        count = 1 << (len(rounds) - 1).bit_length()
        if (count - len(rounds)) * sum(each.nbytes for each in rounds[0]) > _MOST_PADDING:
            half = count // 2
            return self.deal(rounds[:half], sums[:half]) + self.deal(rounds[half:], sums[half:])
        padded = [*rounds, *[rounds[-1]] * (count - len(rounds))]
        fields = [self._joined(each) for each in zip(*padded, strict=True)]
        dealt, batches = iter(self._layout.run(self._deal, fields)), []
        widths = [narrowed(each[:1]).nbytes for each in rounds[0]]
        for each in sums:
            table = np.frombuffer(b"".join(each), np.uint32).reshape(len(each), len(widths), -1)
            for rows in [table.transpose(1, 2, 0)] if self._mixed else table:
                batches.append(Dealt(next(dealt), rows, widths))
        return batches

    def _joined(self, rounds: Sequence[NDArray[Any]]) -> Any:
        """[devices, rounds, rows of a device, ...]."""
        mesh = self._layout.mesh
        size = len(rounds[0]) // len(mesh.local_devices)
        places = [at for at in self._order if mesh.devices.flat[at] in mesh.local_devices]

        def part(index: Any) -> NDArray[Any]:
            start = places.index(index[0].start) * size
            return np.stack([each[start : start + size] for each in rounds])[None]

        shape = mesh.size, len(rounds), size, *rounds[0].shape[1:]
        return jax.make_array_from_callback(shape, self._as_read, part)

    def _batches(self, fields: list[jax.Array]) -> list[Any]:
        columns = []
        for each in fields:
            if (np.diff(self._order) < 0).any():
                each = each[self._order]
            rounds, row = each.shape[1], each.shape[3:]
            rows = each.swapaxes(0, 1).reshape(rounds, self._layout.processes, -1, *row)
            if self._mixed:
                rows = rows.swapaxes(1, 2).reshape(rounds, -1, *row)
            else:
                rows = rows.reshape(rounds * self._layout.processes, -1, *row)
            columns.append(list(jax.lax.with_sharding_constraint(rows, self._by_row)))  # type: ignore[no-untyped-call]
        return list(zip(*columns, strict=True))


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
