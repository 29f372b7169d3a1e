"""The start of each process of `oarlock launch`: it joins the others, and runs the script."""

import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from oarlock.base.ranks import take_place
from oarlock.distributed import joining
from oarlock.distributed.errors import PeerError, summary
from oarlock.distributed.membership import Membership

# How long a process whose launcher has died may take to save and end.
_ORPHAN_SECONDS = 30


class _AfterImport:
    """An import hook that calls `action` once the module `name` is loaded."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)
                self._action()

            loader.exec_module = load_and_act
        return spec


def main(settings: str, *command: str) -> int:
    """`settings` has the descriptor of a socket to the launcher, and then a Membership."""
    descriptor, *place = json.loads(settings)
    launcher, member = socket.socket(fileno=descriptor), Membership(*place)
    launcher.set_inheritable(False)
    threading.Thread(target=_end_with, args=[launcher], name="oarlock-watch", daemon=True).start()
    take_place(member.rank, member.size)
    pid = os.getpid()
    try:
        if member.size > 1 and "jax" in sys.modules:
            joining.connect(member)
        elif member.size > 1:
            # Scripts set JAX's environment variables before they import it, so it is left to them.
            sys.meta_path.insert(0, _AfterImport("jax", lambda: joining.connect(member)))
        _run(command)
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        status = _show(error)
        with suppress(OSError):
            launcher.sendall(
                json.dumps([status, isinstance(error, PeerError), _line(error)]).encode()
            )
        joining.give_up(error, status)
        return status
    return 0


def _run(command: Sequence[str]) -> None:
    if command[0] == "-m":
        sys.argv[:] = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = command
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        # As under `python`, `__file__` is absolute, so that its parents are real folders.
        runpy.run_path(os.path.join(os.getcwd(), command[0]), run_name="__main__")


def _show(error: BaseException) -> int:
    """Print what Python would, and return its exit status. The launcher reports the quiet ones."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SystemExit):
        return error.code % 256 or 1 if isinstance(error.code, int) else 1
    if not isinstance(error, PeerError):
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
            frames = frames.tb_next
        # In one write, so that the tracebacks of several processes do not mix.
        sys.stderr.write("".join(traceback.format_exception(type(error), error, frames)))
        sys.stderr.flush()
    return 1


def _line(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"exited with status {error.code}"
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    return f"stopped: {error}" if isinstance(error, PeerError) else f"failed with {summary(error)}"


def _end_with(launcher: socket.socket) -> None:
    with suppress(OSError):
        launcher.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
