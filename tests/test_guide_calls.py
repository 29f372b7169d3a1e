"""Each call to oarlock in the README, the tutorial or a guide has a docstring that stands alone."""

import ast
import inspect
import pkgutil
import re
import typing
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
BLOCK = re.compile(r"^```python[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# `oarlock run` gives a script these under the other system's name.
PACKAGES = {
    "oarlock": "oarlock",
    "caffe": "oarlock.compat.caffe",
    "paddle": "oarlock.compat.paddle",
}


def is_ours(value):
    module = getattr(value, "__module__", None) or ""
    return module.startswith("oarlock.") and not hasattr(value, "DESCRIPTOR")


def imported(path):
    first, dot, rest = path.partition(".")
    return [pkgutil.resolve_name(PACKAGES[first] + dot + rest)] if first in PACKAGES else []


def results_of(called):
    """The classes of what a call gives. A class stands for its instances here."""
    if inspect.isclass(called):
        return [called]
    annotation = inspect.signature(called).return_annotation
    if isinstance(annotation, str):
        annotation = eval(annotation, inspect.unwrap(called).__globals__)
    return [each for each in typing.get_args(annotation) or [annotation] if is_ours(each)]


def calls_in(program):
    """The functions, classes and methods of oarlock that it calls, found without running it."""
    names = defaultdict(list)

    def values_of(node):
        match node:
            case ast.Name(id=name):
                return names[name]
            case ast.Attribute(value=owner, attr=name):
                return [getattr(each, name) for each in values_of(owner) if hasattr(each, name)]
            case ast.Call(func=called):
                return [
                    it for each in values_of(called) if is_ours(each) for it in results_of(each)
                ]
        return []

    def bind(target, value):
        if isinstance(target, ast.Name):
            names[target.id] += values_of(value)
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=True):
                bind(*pair)

    nodes = [each for each in ast.walk(ast.parse(program)) if hasattr(each, "lineno")]
    for node in sorted(nodes, key=lambda node: node.lineno):
        if isinstance(node, ast.Import):
            for each in node.names:
                path = each.name if each.asname else each.name.partition(".")[0]
                names[each.asname or path] += imported(path)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                names[each.asname or each.name] += imported(f"{node.module}.{each.name}")
        elif isinstance(node, ast.Assign):
            bind(node.targets[0], node.value)
    called = (each for node in nodes if isinstance(node, ast.Call) for each in values_of(node.func))
    return set(filter(is_ours, called))


def lacks_of(called):
    """An inherited docstring does not count, since the reference does not show it."""
    docstring = called.__doc__ or ""
    arguments = [name for name in inspect.signature(called).parameters if name not in ("self", "_")]
    lacks = [name for name in arguments if not re.search(rf"\b{name}\b", docstring)]
    return lacks + ["an example"] * (">>> " not in docstring)


def test_calls_are_found_through_aliases_variables_and_results():
    program = """
import numpy as np
import oarlock.readers
from oarlock import parameters as p
from oarlock.trainer import SGDTrainer, handlers

def later():
    pool.save("a")

pool, other = p.load("b"), np.load("c")
other.update(oarlock.readers.firstn([], 1))
SGDTrainer(print).test(handlers.on)
"""
    found = {each.__qualname__ for each in calls_in(program)}
    assert found == {"load", "ParameterPool.save", "firstn", "SGDTrainer", "SGDTrainer.test"}


def test_a_missing_argument_and_a_missing_example_are_told():
    def call(size, act):
        """Takes a `size`, and is exact."""

    assert lacks_of(call) == ["act", "an example"]


def test_each_call_has_its_arguments_and_an_example():
    programs = ["".join(BLOCK.findall(page.read_text(encoding="utf-8"))) for page in PAGES]
    calls = set().union(*map(calls_in, programs))
    assert "SGDTrainer.train" in {each.__qualname__ for each in calls}
    lacking = [
        f"{each.__module__}.{each.__qualname__} lacks {', '.join(lacks)}"
        for each in calls
        if (lacks := lacks_of(each))
    ]
    assert not lacking, "\n".join(sorted(lacking))
