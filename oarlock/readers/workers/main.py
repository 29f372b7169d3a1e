"""What runs inside a worker process."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress

from oarlock.base.checks import describe
from oarlock.base.errors import DataError
from oarlock.base.passes import reading_pass
from oarlock.readers.workers.channel import Channel
from oarlock.readers.workers.hashing import hash_of_text, refuse_hashing_text
from oarlock.readers.workers.seeding import Reseeder
from oarlock.readers.workers.wire import Codec

PARENTS_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    """Take a mapper, then answer each sample with (result, None) or (error, its traceback)."""
    _leave_signals_to_the_parent()
    _end_with_the_parent()
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as end, suppress(EOFError):
        end.setblocking(True)
        _serve(Channel(end), Codec())


def _serve(channel: Channel, codec: Codec) -> None:
    setup = channel.receive()
    try:
        apply, number, parents_hash, seeds, generators = codec.unpack(setup)
    except BaseException as error:
        channel.send(_failure(codec, error))
        return
    del setup
    if parents_hash not in (None, hash_of_text()):
        refuse_hashing_text()
    reseeder = seeds and Reseeder(seeds, generators)
    channel.send(codec.pack((None, None)))
    with nullcontext() if number is None else reading_pass(number):
        while True:
            task = channel.receive()
            try:
                if reseeder:
                    reseeder.find()
                position, sample = codec.unpack(task)
                if reseeder:
                    reseeder.seed(position)
                answer = _success(codec, apply(position, sample))
                del sample
            except BaseException as error:
                answer = _failure(codec, error)
            # Once it has answered, this process may be killed at any moment.
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            channel.send(answer)


def _success(codec: Codec, result: object) -> bytes:
    try:
        return codec.pack((result, None))
    except Exception as error:
        raise DataError(
            f"The mapper of xmap_readers returned {describe(result)}, which cannot be sent from a "
            f"worker process ({error}). Return arrays and plain values, or use threads."
        ) from error


def _failure(codec: Codec, error: BaseException) -> bytes:
    text = "".join(traceback.format_exception(error))
    return codec.pack((codec.portable(error), text))


def _leave_signals_to_the_parent() -> None:
    """A terminal or a scheduler signals every process, and the trainer must get to save first."""
    for number in PARENTS_SIGNALS:
        # Programs that the mapper starts would inherit SIG_IGN, and could not be terminated.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)


def _end_with_the_parent() -> None:
    """A parent that is gone already shows as a closed socket, before any sample is mapped."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        # Unlike the thread, this also ends a mapper that never lets go of the GIL.
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
