"""Finding, before an equation is first called, the uses of an array that a stand-in cannot see.

`id`, `type` and NumPy's random generators look at the object itself and ask it nothing. So the
equation's bytecode is searched for them, with that of all the user's code which it can reach.
A false alarm only costs speed.
"""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_SHUFFLES = frozenset({"shuffle", "permuted"})
_FILLS = frozenset({"random", "standard_exponential", "standard_gamma", "standard_normal"})
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A larger container holds data, and its first items show whether it holds code as well.
_MOST_ITEMS = 64
_MOST_OBJECTS = 20_000


class Need(NamedTuple):
    """Why an equation needs real arrays from its first call on.

    Attributes:
        reason: Completes "the equation ...".
        identity: It tells parameters apart by their arrays' `id`.
        exact_type: It tells an ndarray from a subclass.
    """

    reason: str
    identity: bool
    exact_type: bool


def need_of_real_arrays(equation: Any) -> Need | None:
    """None if stand-ins will do."""
    codes, values = reachable(equation)
    identity = any(each is id for each in values) or any(_loads(code, "id") for code in codes)
    exact_type = any(_loads(code, "type") and "ndarray" in code.co_names for code in codes)
    shuffles = any(map(_is_shuffle, values)) or any(_SHUFFLES & {*c.co_names} for c in codes)
    reasons = {
        "takes an object's id": identity,
        "looks at an array's exact type": exact_type,
        "shuffles in place": shuffles,
        "has a random generator fill an array": any(map(_fills_a_local, codes)),
    }
    reason = next((text for text, holds in reasons.items() if holds), None)
    return None if reason is None else Need(reason, identity, exact_type)


def objects_used(equation: Any) -> list[Any]:
    """The objects that the equation's code can reach, in an order that the same script repeats."""
    return reachable(equation)[1]


def reachable(equation: Any) -> tuple[set[CodeType], list[Any]]:
    """The user's code that a call may run, and the objects met on the way to it.

    An attribute is followed only if some of that code names it. None of the user's code is run.
    """
    codes: set[CodeType] = set()
    names: set[str] = set()
    seen: dict[int, Any] = {}
    unnamed: dict[str, list[Any]] = {}
    pending, home = [equation], _home(equation)
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is FunctionType and _is_users(value.__globals__, home):
            for code in _nested(value.__code__):
                codes.add(code)
                names.update(code.co_names)
                pending += [value.__globals__.get(name) for name in code.co_names]
                pending += [each for name in code.co_names for each in unnamed.pop(name, ())]
        pending += parts_of(value)
        for name, member in _members(value, home):
            if name in names or (name.startswith("__") and name not in ("__init__", "__repr__")):
                pending.append(member)
            else:
                unnamed.setdefault(name, []).append(member)
    return codes, list(seen.values())


def _home(equation: Any) -> str:
    """The equation's own package, which counts as the user's even if it is installed."""
    while type(equation) is partial:
        equation = equation.func
    return str(getattr(equation, "__module__", "")).partition(".")[0]


def _is_users(scope: dict[str, Any], home: str) -> bool:
    package = str(scope.get("__name__")).partition(".")[0]
    if package == "oarlock" or package in sys.stdlib_module_names - {"__main__"}:
        return False
    return package == home or not str(scope.get("__file__")).startswith(_INSTALLED)


def parts_of(value: Any) -> list[Any]:
    """What a callable or a container holds."""
    kind = type(value)
    if kind is FunctionType:
        cells = [cell for cell in value.__closure__ or () if cell != type(cell)()]
        return [*(cell.cell_contents for cell in cells), value.__defaults__, value.__kwdefaults__]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget]
    for container in (list, tuple):
        if issubclass(kind, container):
            return list(islice(container.__iter__(value), _MOST_ITEMS))
    return list(islice(dict.values(value), _MOST_ITEMS)) if issubclass(kind, dict) else []


def _members(value: Any, home: str) -> Iterator[tuple[str, Any]]:
    """The attributes of a module, a class or an instance."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        if _is_users(vars(value), home):
            yield from (item for item in vars(value).items() if not item[0].startswith("__"))
        return
    for base in (value if issubclass(kind, type) else kind).__mro__:
        module = sys.modules.get(base.__module__)
        if module is None or _is_users(vars(module), home):
            yield from vars(base).items()
    if kind.__dictoffset__ and not issubclass(kind, type):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        yield from [item for item in attributes.items() if type(item[0]) is str]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _is_shuffle(value: Any) -> bool:
    """Whether it is a generator's method, under whatever name the equation has for it."""
    if not issubclass(type(value), MethodType | type(len) | type(np.random.shuffle)):
        return False
    return getattr(value, "__name__", None) in _SHUFFLES


@cache
def _loads(code: CodeType, name: str) -> bool:
    instructions = dis.get_instructions(code) if name in code.co_names else ()
    return any(each.opname == "LOAD_GLOBAL" and each.argval == name for each in instructions)


@cache
def _fills_a_local(code: CodeType) -> bool:
    """Whether it has a call like `random.standard_normal(out=noise)`, for a local `noise`."""
    if _FILLS.isdisjoint(code.co_names):
        return False
    instructions = [each for each in dis.get_instructions(code) if each.positions]
    for at, method in enumerate(instructions):
        if method.opname not in ("LOAD_ATTR", "LOAD_METHOD") or method.argval not in _FILLS:
            continue
        # The call starts where the method's expression does, and its arguments lie between.
        following = instructions[at + 1 :]
        ends = (n for n, each in enumerate(following) if _is_call_of(each, method))
        arguments = following[: next(ends, 0)]
        constants = [
            code.co_consts[each.arg or 0] for each in arguments if each.opcode in dis.hasconst
        ]
        names_out = any(type(each) is tuple and "out" in each for each in constants)
        if names_out and any(each.opname.startswith("LOAD_FAST") for each in arguments):
            return True
    return False


def _is_call_of(instruction: dis.Instruction, method: dis.Instruction) -> bool:
    starts = [each.positions and each.positions[::2] for each in (instruction, method)]
    return instruction.opname in ("CALL", "CALL_KW") and starts[0] == starts[1]
