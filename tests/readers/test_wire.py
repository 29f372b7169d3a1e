import errno
import threading

import pytest

from oarlock.readers.workers.wire import Codec


class Reworded(Exception):
    def __init__(self, name):
        super().__init__(f"no {name}")


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


class Refusing(Exception):
    def __reduce__(self):
        raise TypeError


@pytest.mark.parametrize(
    "error",
    [
        Reworded("cat"),
        Missing("a.png"),
        Refusing("text"),
        KeyError(threading.Lock()),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SystemExit(3),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_type_and_message(error):
    sender = Codec()
    copy = Codec().unpack(sender.pack(sender.portable(error)))
    assert (type(copy), str(copy)) == (type(error), str(error))


def test_an_error_whose_class_cannot_be_sent_becomes_its_base():
    class Unsendable(ValueError):
        lock = threading.Lock()

    sender = Codec()
    copy = Codec().unpack(sender.pack(sender.portable(Unsendable("mine"))))
    assert (type(copy), str(copy)) == (ValueError, "mine")
