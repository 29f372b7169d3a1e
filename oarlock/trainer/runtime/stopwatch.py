"""How the time of a `train()` call divides."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

PARTS = ("reader", "compile", "step", "handlers", "test", "checkpoint")


class Stopwatch:
    """Gives every moment of the training thread to one part.

    The device works alongside, so "step" is the time spent starting steps and waiting for them.
    """

    def __init__(self, part: str) -> None:
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._part: str | None = part
        self._since = time.time()
        self._compiles: list[tuple[float, float]] = []
        self._thread = threading.get_ident()
        jax.monitoring.register_event_time_span_listener(self._on_span)

    @property
    def seconds(self) -> dict[str, float]:
        """The time of each part so far."""
        self.switch(self._part)
        return dict(self._seconds)

    def switch(self, part: str | None) -> str | None:
        """Give the time from now on to `part`, and return the part that had it."""
        now, before = time.time(), self._part
        if before is not None:
            compiling = sum(end - start for start, end in self._compiles)
            self._seconds["compile"] += compiling
            self._seconds[before] += max(now - self._since - compiling, 0)
            self._compiles.clear()
            self._part, self._since = part, now
        return before

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Give a block's time to `part`."""
        before = self.switch(part)
        try:
            yield
        finally:
            self.switch(before)

    def close(self) -> None:
        """Stop for good."""
        self.switch(None)
        jax.monitoring.unregister_event_time_span_listener(self._on_span)

    def _on_span(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            # Tracing a function includes tracing those that it calls, which have ended earlier.
            while self._compiles and self._compiles[-1][0] >= start_time:
                self._compiles.pop()
            self._compiles.append((start_time, end_time))
