"""The background threads of one pass, and how they are ended."""

import atexit
import math
import sys
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, Self

# Python cannot interrupt a thread. One that is stalled in the user's code for longer than this is
# left to end by itself when that code returns.
_PATIENCE_S = 1.0

# The longest that a wait goes without looking up.
POLL_S = 0.05

_running: set["Crew"] = set()
# `crew` is the one that this thread belongs to. `gave_up` is when it last left a stalled thread.
_this_thread = threading.local()


class Crew:
    """Daemon threads that see the caller's context, and are stopped when the `with` block is left.

    A thread waits only on a queue from `queue()`, and looks at `stopped` whenever it wakes.
    """

    def __init__(self) -> None:
        self.stopped = False
        self.given_up = False
        self._threads: list[threading.Thread] = []
        self._queues: list[SimpleQueue[Any]] = []

    def __enter__(self) -> Self:
        _running.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        # Several stalled passes that are closed in a row, as by compose, share their patience.
        now = time.monotonic()
        again = now < getattr(_this_thread, "gave_up", -math.inf) + POLL_S
        try:
            self.join(now + (2 * POLL_S if again else _PATIENCE_S))
        finally:
            if any(thread.is_alive() for thread in self._threads):
                self.given_up, _this_thread.gave_up = True, time.monotonic()

    def queue(self) -> SimpleQueue[Any]:
        """A queue that wakes its waiting threads with None when the crew stops."""
        # The garbage collector can close an abandoned pass on any thread at any moment. Unlike a
        # lock or a Queue, a SimpleQueue cannot deadlock when that happens.
        queue = SimpleQueue[Any]()
        self._queues.append(queue)
        return queue

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a new thread."""

        def run() -> None:
            _this_thread.crew = self
            work()

        thread = threading.Thread(
            target=copy_context().run, args=(run,), name="oarlock-reader", daemon=True
        )
        thread.start()
        self._threads.append(thread)

    def stop(self) -> None:
        """Ask every thread to end."""
        self.stopped = True
        _running.discard(self)
        for queue in self._queues:
            for _ in range(len(self._threads) + 1):
                queue.put(None)

    def join(self, deadline: float) -> None:
        """Wait for the threads, until `deadline` on the monotonic clock."""
        for thread in self._threads:
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(max(0.0, deadline - time.monotonic()))


def take(results: SimpleQueue[Any]) -> Any:
    """Wait for the next result of a crew.

    An endless wait would miss a signal that the system hands to another thread. It would also keep
    this crew, and its processes, after the crew that reads from it has given up.
    """
    while True:
        try:
            return results.get(timeout=POLL_S)
        except Empty:
            pass
        if (crew := getattr(_this_thread, "crew", None)) and crew.given_up:
            raise SystemExit


@atexit.register
def _stop_all() -> None:
    # A daemon thread that shutdown catches inside C++ code, or inside `print`, aborts the process.
    crews = list(_running)
    for crew in crews:
        crew.stop()
    deadline = time.monotonic() + _PATIENCE_S
    for crew in crews:
        crew.join(deadline)
