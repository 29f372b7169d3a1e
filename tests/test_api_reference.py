"""The API reference is what the code says today."""

import inspect
import re
import runpy
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "api_reference.py"))


def test_the_pages_are_fresh():
    fresh, stored = SCRIPT["fresh_pages"](), SCRIPT["stored_pages"]()
    stale = sorted(path.name for path in {*fresh, *stored} if fresh.get(path) != stored.get(path))
    assert stale == [], "Run make api-reference."


def test_every_public_name_has_a_docstring():
    assert SCRIPT["undocumented"]() == []


def test_a_dataclass_does_not_pass_on_the_docstring_that_python_makes_up(tmp_path, monkeypatch):
    source = """
from dataclasses import dataclass

__all__ = ["Bare", "bare"]


@dataclass
class Bare:
    size: int = 3


def bare(): ...
"""
    (tmp_path / "nameless.py").write_text(source, encoding="utf-8")
    spec = spec_from_file_location("oarlock.nameless", tmp_path / "nameless.py")
    nameless = module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, nameless)
    spec.loader.exec_module(nameless)

    found = [(each.signature, each.doc) for each in SCRIPT["entries_of"](nameless)]
    assert found == [("class Bare(size: int = 3)", None), ("bare()", None)]


def test_every_argument_of_every_function_is_shown():
    shown = 0
    for module in SCRIPT["public_modules"]():
        for entry in SCRIPT["entries_of"](module):
            function = getattr(module, entry.name, None)
            if inspect.isfunction(function) and entry.signature:
                names = re.findall(r"(\w+):", entry.signature)
                assert names == list(inspect.signature(function).parameters), entry.name
                shown += 1
    assert shown > 150


def test_the_members_that_are_left_out_exist():
    classes = {each.__name__: each for each in SCRIPT["public_classes"]()}
    for name, members in SCRIPT["INTERNAL"].items():
        assert set(members.split()) <= set(dir(classes[name]))


@pytest.mark.parametrize(
    ("doc", "text"),
    [
        ('Such as "_a*" or <b>, not `_a*`.', r'Such as "\_a\*" or \<b>, not `_a*`.'),
        ("x * y and a_b, [n](m)", r"x * y and a_b, [n]\(m)"),
        ("Args:\n    a: One:\n        b: more.", "Arguments:\n\n- `a`: One:\n    b: more."),
    ],
)
def test_a_docstring_is_not_read_as_markup(doc, text):
    assert SCRIPT["markdown"](doc) == text
