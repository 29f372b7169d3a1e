"""Starting one machine's processes of a run, and seeing to it that they all end."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from oarlock.distributed.membership import Membership

# After one process has failed: when the others, if they have not ended, are told and made to.
_ESCALATION = ((5.0, signal.SIGTERM), (20.0, signal.SIGKILL))
_POLL_SECONDS = 0.05


class Failure(NamedTuple):
    """How a process ended. `follows` means that the cause lay in another."""

    status: int
    follows: bool
    text: str


class _Process:
    def __init__(self, member: Membership, command: Sequence[str]) -> None:
        self.rank = member.rank
        self.failure: Failure | None = None
        self._swept = False
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        settings = json.dumps([theirs.fileno(), *member])
        # Sets of strings, from which vocabularies are made, must have one order in all processes.
        variables = {"PYTHONHASHSEED": "0", **os.environ}
        if (home := Path(__file__).parents[2]) == Path.cwd():
            # oarlock is run from a checkout, which -P would hide.
            paths = filter(None, (variables.get("PYTHONPATH"), str(home)))
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "oarlock.distributed.child", settings, *command],
                env=variables,
                stdin=subprocess.DEVNULL if member.rank else None,
                pass_fds=[theirs.fileno()],
                # Otherwise Ctrl-C would reach it twice, and the second means "do not save".
                start_new_session=True,
            )

    def is_running(self) -> bool:
        """Also notes a failure, which a process tells of before it has ended."""
        status = self._process.poll()
        if status and not self._swept:
            # Workers that it forked would live on, and hold its ports against a restart.
            self._swept = True
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if self.failure is None:
            with suppress(OSError, ValueError):
                self.failure = Failure(*json.loads(self._channel.recv(1 << 16)))
        if self.failure is None and status:
            if status > 0:
                self.failure = Failure(status, False, f"exited with status {status}")
            else:
                name = next((each.name for each in signal.Signals if each == -status), -status)
                follows = status == -signal.SIGABRT
                hint = ", which is also how JAX ends one that has lost another" * follows
                self.failure = Failure(128 - status, follows, f"was ended by {name}{hint}")
        return status is None

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._channel.close()


def launch(members: Sequence[Membership], command: Sequence[str]) -> tuple[int, Failure] | None:
    """Run Python's arguments `command` once for each member.

    Returns the rank and the failure of the process that failed first, if any did.
    """
    processes: list[_Process] = []
    with _forwarding_signals(processes), ExitStack() as stack:
        for member in members:
            processes.append(_Process(member, command))
            stack.callback(processes[-1].close)
        failures: dict[int, Failure] = {}
        escalation, failed_at, running = list(_ESCALATION), None, True
        while running:
            time.sleep(_POLL_SECONDS)
            running = bool([each for each in processes if each.is_running()])
            # Of those that fail at once, one that a signal ended is likelier to be the cause.
            found = [(each.rank, each.failure) for each in processes if each.failure]
            for rank, failure in sorted(found, key=lambda pair: pair[1].status < 128):
                # A process that had to be ended is no cause.
                ended_here = len(escalation) < len(_ESCALATION) and failure.status > 128
                if not ended_here:
                    failures.setdefault(rank, failure)
            if failures and escalation:
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at >= escalation[0][0]:
                    _, number = escalation.pop(0)
                    for each in processes:
                        if each.failure is None or number == signal.SIGKILL:
                            each.send(number)
    return min(failures.items(), key=lambda pair: pair[1].follows, default=None)


@contextmanager
def _forwarding_signals(processes: Sequence[_Process]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        for each in processes:
            each.send(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                stack.callback(signal.signal, number, signal.signal(number, forward))
        yield
