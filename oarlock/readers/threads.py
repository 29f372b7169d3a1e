"""The background threads of one pass, and how they are ended."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, Self

# Python cannot interrupt a thread. One that is stalled in the user's code for longer than this is
# left to end by itself when that code returns.
_PATIENCE_S = 1.0

_running: set["Crew"] = set()


class Crew:
    """Daemon threads that see the caller's context, and are stopped when the `with` block is left.

    A thread waits only on a queue from `queue()`, and looks at `stopped` whenever it wakes.
    """

    def __init__(self) -> None:
        self.stopped = False
        self._threads: list[threading.Thread] = []
        self._queues: list[SimpleQueue[Any]] = []

    def __enter__(self) -> Self:
        _running.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self.join(time.monotonic() + _PATIENCE_S)

    def queue(self) -> SimpleQueue[Any]:
        """A queue that wakes its waiting threads with None when the crew stops."""
        # The garbage collector can close an abandoned pass on any thread at any moment. Unlike a
        # lock or a Queue, a SimpleQueue cannot deadlock when that happens.
        queue = SimpleQueue[Any]()
        self._queues.append(queue)
        return queue

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a new thread."""
        thread = threading.Thread(
            target=copy_context().run, args=(work,), name="oarlock-reader", daemon=True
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


@atexit.register
def _stop_all() -> None:
    # A daemon thread that shutdown catches inside C++ code, or inside `print`, aborts the process.
    crews = list(_running)
    for crew in crews:
        crew.stop()
    deadline = time.monotonic() + _PATIENCE_S
    for crew in crews:
        crew.join(deadline)
