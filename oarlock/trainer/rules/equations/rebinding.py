"""Finds optimizer state that an equation can never change, as in `mean = 0.9 * mean + gradient`.

No run shows this, since a sound equation may leave its state alone for many steps. The source does.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any


def lost_state(callback: Callable[..., Any], value: str, states: Sequence[str]) -> list[str]:
    """The state arguments that are surely rebound, and neither written nor returned."""
    while isinstance(callback, partial):
        callback = callback.func
    if not states or hasattr(callback, "__wrapped__"):  # A decorator may do the writing.
        return []
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(callback))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(function, ast.FunctionDef) or function.name != callback.__name__:
        return []
    results = [each.value for each in ast.walk(function) if isinstance(each, ast.Return)]
    if not all(each is None or _is(each, value) or isinstance(each, ast.BinOp) for each in results):
        return []
    return [name for name in states if _only_rebinds(function, name)]


def _only_rebinds(function: ast.FunctionDef, name: str) -> bool:
    """Whether the argument is no more than an operand of arithmetic, until its name is assigned."""
    for statement in function.body:
        nodes = list(ast.walk(statement))
        sums = [each for each in nodes if isinstance(each, ast.BinOp)]
        operands = [side for each in sums for side in (each.left, each.right)]
        uses = [each for each in nodes if _is(each, name) and each not in operands]
        if uses:
            return isinstance(statement, ast.Assign) and uses == statement.targets
    return False


def _is(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
