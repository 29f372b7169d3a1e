"""Proving from its bytecode that calling an equation again would record the same tape.

That holds if it can only compute on its arguments and on unchangeable values from outside, and
those values are the same as before. Any doubt means "not pure", which only costs a recording.
"""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from oarlock.trainer.rules.equations.jax_names import is_jax_function
from oarlock.trainer.rules.equations.operations import OPERATIONS

# Where a value comes from ("global", "cell" or "self"), its name there, and the attributes and
# keys that lead on from it.
_Path = tuple[str, str, tuple[tuple[bool, Any], ...]]

_HARMLESS = (
    *("BINARY_", "UNARY_", "BUILD_", "POP_", "JUMP", "CALL", "PRECALL", "KW_NAMES", "PUSH_NULL"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "STORE_FAST", "LOAD_ATTR", "LOAD_METHOD"),
    *(
        "STORE_SUBSCR",
        "STORE_SLICE",
        "COMPARE_OP",
        "IS_OP",
        "CONTAINS_OP",
        "TO_BOOL",
        "COPY",
        "SWAP",
    ),
    *("RESUME", "RETURN_VALUE", "RETURN_CONST", "NOP", "NOT_TAKEN", "EXTENDED_ARG"),
    *("UNPACK_SEQUENCE", "GET_ITER", "FOR_ITER", "END_FOR", "LOAD_GLOBAL", "LOAD_DEREF"),
)
_PLAIN = frozenset({float, int, bool, str, type(None), np.float32, np.float64, np.int32, np.int64})
_PURE_FUNCTION_IDS = frozenset(
    map(id, [*OPERATIONS, abs, bool, float, int, len, max, min, pow, range, round, np.float32])
)
_UNKNOWN = object()


def outside_values(function: Callable[..., Any]) -> list[Any] | None:
    """All that a call depends on besides its arguments, or None if that cannot be known."""
    values: list[Any] = []
    while type(function) is partial:
        values += [function.args, *function.keywords.items()]
        function = function.func
    function, receiver = unbound(function)
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    paths = _paths(code, receiver is not _UNKNOWN)
    if paths is None:
        return None
    values += [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
    values += [
        _follow(_start(function, receiver, place, name), steps) for place, name, steps in paths
    ]
    if not all(map(_is_unchangeable, values)):
        return None
    # 1 == 1.0 == True, but they may not behave alike.
    return [code, *values, *map(type, values)]


def discards_new_value(function: Callable[..., Any], name: str) -> bool:
    """Whether the last thing done with the argument `name` is a plain `name = ...`."""
    while type(function) is partial:
        function = function.func
    code = getattr(unbound(function)[0], "__code__", None)
    discards, previous = False, ""
    for instruction in dis.get_instructions(code) if code else ():
        names = _local_names(instruction)
        if name in names:
            stored = instruction.opname.startswith("STORE_FAST") and names.count(name) == 1
            discards = stored and names[0] == name and not previous.endswith("=")
        previous = instruction.argrepr
    return discards


def unbound(function: Any) -> tuple[Any, Any]:
    """The function that a call runs, and its `self` if it has one."""
    if type(function) is MethodType:
        return function.__func__, function.__self__
    if type(function) is FunctionType:
        return function, _UNKNOWN
    return _class_attribute(type(function), "__call__"), function


@cache
def _paths(code: CodeType, bound: bool) -> tuple[_Path, ...] | None:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    if bound and not code.co_argcount:
        return None
    receiver = code.co_varnames[0] if bound else None
    paths = []
    for at, instruction in enumerate(instructions):
        operation, names = instruction.opname, _local_names(instruction)
        if not operation.startswith(_HARMLESS):
            return None
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval.startswith("_" * 2):
            return None
        if receiver in names and (not operation.startswith("LOAD_FAST") or receiver in names[:-1]):
            return None
        place = {"LOAD_GLOBAL": "global", "LOAD_DEREF": "cell"}.get(operation)
        if place or receiver in names:
            steps = tuple(_steps(instructions[at + 1 :]))
            paths.append((place or "self", instruction.argval if place else "", steps))
    return tuple(dict.fromkeys(paths))


def _local_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if "_FAST" not in instruction.opname:
        return ()
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


def _steps(following: list[dis.Instruction]) -> Iterator[tuple[bool, Any]]:
    """The `.name` and `[constant]` steps at the start, each as (is an attribute, name or key)."""
    rest = iter(following)
    for instruction in rest:
        if instruction.is_jump_target:
            return
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield True, instruction.argval
            continue
        after = next(rest, instruction)
        subscript = after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
        constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if not (constant and subscript and type(instruction.argval) in (int, str)):
            return
        yield False, instruction.argval


def _start(function: FunctionType, receiver: Any, place: str, name: str) -> Any:
    if place == "self":
        return receiver
    if place == "global":
        return function.__globals__.get(name, vars(builtins).get(name, _UNKNOWN))
    try:
        return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:
        return _UNKNOWN


def _follow(value: Any, steps: tuple[tuple[bool, Any], ...]) -> Any:
    """Take the steps without running any of the user's code, such as a property."""
    for is_attribute, key in steps:
        kind = type(value)
        if kind in _PLAIN or kind is tuple:
            break
        if kind is (ModuleType if is_attribute else dict):
            value = (vars(value) if is_attribute else value).get(key, _UNKNOWN)
        elif is_attribute:
            value = _attribute(value, key)
        elif kind is list and type(key) is int and -len(value) <= key < len(value):
            value = value[key]
        else:
            return _UNKNOWN
    return value


def _attribute(value: Any, name: str) -> Any:
    kind: Any = type(value)
    plain_lookup = kind.__getattribute__ is object.__getattribute__ or kind is SimpleNamespace
    inherited = _class_attribute(kind, name)
    if not plain_lookup or not kind.__dictoffset__ or hasattr(type(inherited), "__get__"):
        return _UNKNOWN
    return vars(value).get(name, inherited)


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _UNKNOWN)


def _is_unchangeable(value: Any) -> bool:
    kind = type(value)
    if kind in _PLAIN or id(value) in _PURE_FUNCTION_IDS:
        return True
    if kind is tuple:
        return all(map(_is_unchangeable, value))
    return (kind is BuiltinFunctionType and value.__self__ is math) or is_jax_function(value)
