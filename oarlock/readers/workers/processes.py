"""Worker processes, each started, fed and ended by one thread of a crew.

They are plain child interpreters. multiprocessing would run the user's script again in each, which
imports JAX and needs a `__main__` guard, and would leave a helper process behind.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, DataError
from oarlock.base.leniency import LENIENT
from oarlock.base.passes import current_pass
from oarlock.base.rounds import current_rounds
from oarlock.readers.workers.channel import Channel
from oarlock.readers.workers.hashing import hash_of_text
from oarlock.readers.workers.main import PARENTS_SIGNALS
from oarlock.readers.workers.prefetch import Hire, WorkerError
from oarlock.readers.workers.seeding import draw_from, seeds_for
from oarlock.readers.workers.threads import POLL_S, Crew
from oarlock.readers.workers.wire import Codec

_PROGRAM = (
    "import sys; descriptor, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from oarlock.readers.workers.main import main; main(int(descriptor))"
)
_DEFAULT_ENVIRONMENT = {
    # Otherwise hash("word") would depend on which worker got the sample.
    "PYTHONHASHSEED": "0",
    # A mapper that uses JAX must not claim most of the trainer's GPU.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_GRACE_S = 0.5


class WorkerTraceback(Exception):
    """The cause of an error from a worker process, which shows where it was raised there."""


def process_workers(apply: Callable[[int, Any], Any], seed: int) -> Hire:
    """Workers with a copy of `apply` as it is now. Their random numbers depend on `seed`."""
    codec, rounds = Codec(), current_rounds()
    seeds = seeds_for(seed, rounds) if rounds.fresh else None
    generators: list[Any] = []
    own_hash = None if LENIENT.get() else hash_of_text()
    try:
        # The list is filled while `apply` is packed, and so before its own turn comes.
        setup = codec.pack(
            (apply, current_pass(), own_hash, seeds, generators), generators if seeds else None
        )
    except Exception as error:
        raise ArgumentError(
            f"The mapper of xmap_readers cannot be copied to worker processes ({error}). Open "
            "files, locks and connections inside the mapper, or use threads."
        ) from error
    if rounds.generators is None:
        # Outside a trainer, nothing else tells the next start from this one.
        for generator in generators:
            draw_from(generator)

    @contextmanager
    def hire(crew: Crew) -> Iterator[_Process]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = _spawn(theirs.fileno())
            try:
                worker = _Process(child, ours, Codec(codec), crew)
                worker.ask(setup)
                yield worker
                if not worker.busy:
                    # An orderly exit flushes the files that the mapper wrote to.
                    ours.close()
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(_GRACE_S)
            finally:
                child.kill()
                child.wait()

    return hire


def _spawn(descriptor: int) -> subprocess.Popen[bytes]:
    # The child inherits this thread's mask, which shields it until it has its own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
    # The last entry finds this package even if the program has since left the folder it is in.
    paths = [*(each for each in sys.path if isinstance(each, str)), str(Path(__file__).parents[3])]
    options = ["-O"] * sys.flags.optimize + [f"-W{each}" for each in sys.warnoptions]
    return subprocess.Popen(
        [sys.executable, *options, "-c", _PROGRAM, str(descriptor), *paths],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env={**_DEFAULT_ENVIRONMENT, **os.environ},
    )


class _Process:
    """The parent's side of one worker."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        end: socket.socket,
        codec: Codec,
        crew: Crew,
    ) -> None:
        end.settimeout(POLL_S)
        self._child, self._end, self._codec = child, end, codec
        self._crew = crew
        self._doing = "starting"
        self.busy = False

    def map(self, position: int, sample: Any) -> Any:
        try:
            task = self._codec.pack((position, sample))
        except Exception as error:
            raise DataError(
                f"Sample {position} of xmap_readers is {describe(sample)}, which cannot be sent to "
                f"a worker process ({error}). Yield arrays, paths and plain values, or use threads."
            ) from error
        self._doing = f"mapping sample {position}"
        return self.ask(task)

    def ask(self, message: bytes) -> Any:
        channel = Channel(self._end, self.check)
        self.busy = True
        try:
            channel.send(message)
            answer = channel.receive()
        except EOFError:
            raise self._death() from None
        self.busy, self._doing = False, "waiting for a sample"
        value, trace = self._codec.unpack(answer)
        if trace is not None:
            raise value from WorkerTraceback(f"in process {self._child.pid}\n{trace.rstrip()}")
        return value

    def check(self) -> None:
        if self._crew.stopped:
            raise SystemExit
        # The socket stays open after a worker's death if the mapper has forked.
        if self._child.poll() is not None:
            raise self._death()

    def _death(self) -> WorkerError:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_S)
        code = self._child.returncode
        advice = "Run the mapper with map_readers to find the fault."
        if code is None:
            fate = "closed its connection"
        elif code >= 0:
            fate = f"exited with status {code}"
        else:
            names = {each.value: each.name for each in signal.Signals}
            fate = f"was killed by {names.get(-code, f'signal {-code}')}"
            if -code == signal.SIGKILL:
                advice = "If memory ran out, lower process_num or buffer_size."
        return WorkerError(
            f"Worker process {self._child.pid} of xmap_readers {fate} while {self._doing}. {advice}"
        )
