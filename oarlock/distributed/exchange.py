"""Bytes between all processes, through JAX's collectives on one device of each."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from numpy.typing import NDArray

spec_of: Any = jax.sharding.PartitionSpec
"""Its constructor has no types."""

_HEADER = 8
# The bytes that all send in the first round together, and that each sends at least.
_FIRST_ROUND, _LEAST_WIDTH = 1 << 14, 512
_MOST_AT_ONCE = 1 << 24


class Exchange:
    """Every process makes one, and calls its methods in the same order."""

    def __init__(self) -> None:
        try:
            # On the CPU, an exchange does not queue behind the steps on an accelerator.
            devices = jax.devices("cpu")
        except RuntimeError:
            devices = jax.devices()
        first = {each.process_index: each for each in reversed(devices)}
        mesh = Mesh(np.array([first[index] for index in sorted(first)]), ("processes",))
        self._count = len(first)
        self._first_round = max(_FIRST_ROUND // self._count, _LEAST_WIDTH)
        self._by_process = NamedSharding(mesh, spec_of("processes"))
        everywhere = NamedSharding(mesh, spec_of())
        self._rows = jax.jit(lambda rows: rows, out_shardings=everywhere)
        self._sum = jax.jit(lambda rows: rows.sum(0, np.uint8), out_shardings=everywhere)
        # Gloo waits only 30 seconds for its first connections. This barrier has no such limit.
        with multihost_utils.live_devices(jax.devices()):
            pass
        with connecting():
            self._send(self._rows, b"", self._first_round)

    def gather(self, payload: bytes) -> list[bytes]:
        """Each process's payload, in order of rank. Short ones take a single round."""
        data = len(payload).to_bytes(_HEADER) + payload
        rounds = [self._send(self._rows, data, self._first_round)]
        ends = [_HEADER + int.from_bytes(row[:_HEADER].tobytes()) for row in rounds[0]]
        for start, width in _pieces(self._first_round, max(ends)):
            rounds.append(self._send(self._rows, data[start : start + width], width))
        rows = np.concatenate(rounds, axis=1)
        return [row[_HEADER:end].tobytes() for row, end in zip(rows, ends, strict=True)]

    def broadcast(self, payload: bytes, size: int) -> bytes:
        """The `size` bytes of the one process whose payload is not empty."""
        pieces = [
            self._send(self._sum, payload[start : start + width], width)[: size - start]
            for start, width in _pieces(0, size)
        ]
        return b"".join(each.data for each in pieces)

    def _send(self, collective: Any, data: bytes, width: int) -> NDArray[np.uint8]:
        row = np.frombuffer(data[:width].ljust(width, b"\0"), np.uint8)[None]
        rows = jax.make_array_from_callback((self._count, width), self._by_process, lambda _: row)
        return np.asarray(collective(rows).addressable_data(0))


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Starts and widths. Each new width is a compile, so they are powers of two."""
    while start < end:
        width = min(max(1 << (end - start - 1).bit_length(), 1 << 14), _MOST_AT_ONCE)
        yield start, width
        start += width


@contextmanager
def connecting() -> Iterator[None]:
    """Keep out of standard output the lines that Gloo prints for each new set of connections."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)
