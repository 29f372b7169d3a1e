"""The docstrings' examples run, each in an empty folder and with only its own imports."""

import ast
import contextlib
import doctest
from pathlib import Path

import pytest

from oarlock.compat.paddle import swig_paddle
from oarlock.compat.paddle.trainer_config_helpers.config_parser_utils import reset_parser

ROOT = Path(__file__).resolve().parents[1]
SLOW_IMPORTS = {"torch", "transformers"}


def doctests_of(path):
    """They are read from the source, so that collecting them imports nothing."""
    text = path.read_text(encoding="utf-8")
    if ">>>" not in text:
        return
    for node in ast.walk(ast.parse(text)):
        has_one = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_one and ">>>" in (docstring := ast.get_docstring(node, clean=False) or ""):
            name = f"{path.relative_to(ROOT / 'oarlock').as_posix()}:{getattr(node, 'name', '')}"
            line, names = node.body[0].lineno - 1, {"__name__": "__main__"}
            yield doctest.DocTestParser().get_doctest(docstring, names, name, str(path), line)


def case_of(test):
    words = {word for example in test.examples for word in example.source.split()}
    return pytest.param(test, id=test.name, marks=[pytest.mark.slow] * bool(words & SLOW_IMPORTS))


SOURCES = sorted((ROOT / "oarlock").rglob("*.py"))


@pytest.fixture(autouse=True)
def _forget_paddles_layers_and_flags():
    reset_parser()
    yield
    reset_parser()
    swig_paddle.initPaddle()


@pytest.mark.parametrize("test", [case_of(each) for path in SOURCES for each in doctests_of(path)])
def test_the_example_prints_what_it_shows(test, tmp_path):
    report = []
    with contextlib.chdir(tmp_path):
        result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)
