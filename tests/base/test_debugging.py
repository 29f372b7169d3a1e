"""The post-mortem debugger."""

import io
import sys

import pytest

from oarlock import ArgumentError
from oarlock.base.debugging import debug
from oarlock.compat.caffe2 import utils


class Terminal(io.StringIO):
    def isatty(self):
        return True


def divide(a, b=1):
    """Divides."""
    return a / b


@pytest.fixture
def typed(monkeypatch):
    """Put the test on a terminal at which these commands are typed, and return its screen."""

    def start(commands):
        monkeypatch.setattr(sys, "stdin", Terminal(commands))
        monkeypatch.setattr(sys, "stdout", Terminal())
        monkeypatch.setattr("pdb.post_mortem", post_mortem)
        return sys.stdout

    def post_mortem(traceback):
        import pdb

        debugger = pdb.Pdb(stdin=sys.stdin, stdout=sys.stdout, nosigint=True, readrc=False)
        debugger.reset()
        debugger.interaction(None, traceback)

    return start


@pytest.mark.parametrize("decorator", [debug, debug(), utils.debug])
def test_a_decorated_function_is_as_it_was(decorator):
    watched = decorator(divide)
    assert (watched(6, b=3), watched(4)) == (2, 4)
    assert (watched.__name__, watched.__doc__) == ("divide", "Divides.")


@pytest.mark.parametrize("decorator", [debug, utils.debug])
@pytest.mark.parametrize("stdin", [io.StringIO(), None])
def test_with_no_terminal_the_exception_goes_straight_on(monkeypatch, capsys, decorator, stdin):
    monkeypatch.setattr(sys, "stdin", stdin)
    with pytest.raises(ZeroDivisionError):
        decorator(divide)(1, 0)
    assert capsys.readouterr() == ("", "")


def test_on_a_terminal_the_debugger_opens_once_where_it_was_raised(typed):
    screen = typed("p a * 1000\nq\np a * 2000\nq\n")
    with pytest.raises(ZeroDivisionError), debug():
        debug(divide)(7, 0)
    assert "7000" in screen.getvalue()
    assert "14000" not in screen.getvalue()


def test_caffe2s_debug_mode_then_exits(typed):
    screen = typed("p a * 1000\nq\n")
    with pytest.raises(SystemExit) as raised:
        utils.DebugMode.run(lambda: divide(7, 0))
    assert raised.value.code == 1
    assert "7000" in screen.getvalue()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_leaving_on_purpose_is_not_debugged(typed, kind):
    screen = typed("")
    with pytest.raises(kind), debug():
        raise kind
    assert screen.getvalue() == ""


def test_only_a_function_can_be_decorated():
    with pytest.raises(ArgumentError, match="takes a function"):
        debug(True)
