"""Letting an equation call `jax.numpy` on stand-ins, and still be compiled.

NumPy hands a call on a foreign array back to that array, but JAX does not. So the equation runs
as a copy of itself, in which its names for JAX's modules and functions record such calls.
"""

import dis
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import jax

from oarlock.trainer.rules.equations.operations import jax_operation
from oarlock.trainer.rules.equations.proxy import Proxy, call_without_values

_LIBRARIES = (jax.numpy, jax.numpy.linalg, jax.nn, jax.lax)
_IGNORE_VALUES = (jax.numpy.shape, jax.numpy.ndim, jax.numpy.size, jax.numpy.result_type)


def is_jax_function(value: object) -> bool:
    """Whether `value` is one of JAX's array functions."""
    return id(value) in _function_ids()


@cache
def _function_ids() -> frozenset[int]:
    members = (item for module in _LIBRARIES for item in vars(module).items())
    return frozenset(
        id(member)
        for name, member in members
        if callable(member) and not isinstance(member, type) and not name.startswith("_")
    )


def with_recorded_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` itself if it names nothing of JAX's, or else such a copy."""
    if type(function) is partial:
        inner = with_recorded_jax(function.func)
        changed = inner is not function.func
        return partial(inner, *function.args, **function.keywords) if changed else function
    if isinstance(function, FunctionType):
        return _copy(function) if _names_jax(function, set()) else function
    method = function if isinstance(function, MethodType) else function.__call__  # type: ignore[operator]
    if isinstance(method, MethodType) and _names_jax(method.__func__, set()):
        return MethodType(_copy(method.__func__), method.__self__)
    return function


def _names_jax(function: Any, seen: set[Any]) -> bool:
    """Also through the functions of its own module that it calls."""
    if not isinstance(function, FunctionType) or function in seen:
        return False
    seen.add(function)
    names = _global_names(function.__code__)
    if names is None:
        return False
    scope = function.__globals__
    values = [*(scope.get(name) for name in names), *map(_content, function.__closure__ or ())]
    return any(
        _is_jax(value) or (_is_helper(value, scope) and _names_jax(value, seen)) for value in values
    )


@cache
def _global_names(code: CodeType) -> frozenset[str] | None:
    """None for code that assigns to a global, which a copy could not pass on."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return None
        if instruction.opname == "LOAD_GLOBAL":
            names.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (more := _global_names(inner)) is None:
                return None
            names |= more
    return None if "globals" in names else frozenset(names)


def _is_jax(value: Any) -> bool:
    return value is jax or any(value is each for each in _LIBRARIES) or is_jax_function(value)


def _is_helper(value: Any, scope: dict[str, Any]) -> bool:
    return type(value) is FunctionType and value.__globals__ is scope


def _content(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


def _copy(function: Any) -> FunctionType:
    scope = function.__globals__
    cells = []
    for cell in function.__closure__ or ():
        replacement = _replace(content := _content(cell), scope)
        cells.append(cell if replacement is content else CellType(replacement))
    copy = FunctionType(function.__code__, _Globals(scope), None, function.__defaults__, (*cells,))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _replace(value: Any, scope: dict[str, Any]) -> Any:
    if _is_jax(value):
        return _Library(value)
    if _is_helper(value, scope) and _names_jax(value, set()):
        return _Helper(value)
    return value


class _Globals(dict[str, Any]):
    """Reads the real globals at each use, so that later changes to them count."""

    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__(
            {name: scope[name] for name in ("__name__", "__builtins__") if name in scope}
        )
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return _replace(self._scope[name], self._scope)


class _Helper:
    """A function that is copied when it is called. Its attributes stay the original's."""

    __slots__ = ("__dict__", "_function")

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__dict__
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _copy(self._function)(*args, **kwargs)


class _Library:
    """One of JAX's modules or functions."""

    def __init__(self, original: Any) -> None:
        self.__original = original

    def __getattr__(self, name: str) -> Any:
        return _replace(getattr(self.__original, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__original in _IGNORE_VALUES:
            return call_without_values(self.__original, args, kwargs)
        listed = args[0] if args and type(args[0]) in (list, tuple) else ()
        proxy = next((a for a in (*args, *listed, *kwargs.values()) if type(a) is Proxy), None)
        if proxy is not None:
            result = proxy.recording.record(jax_operation(self.__original), args, kwargs)
            if result is not NotImplemented:
                return result
        # Flattening turns each stand-in into its real array.
        args, kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
        return self.__original(*args, **kwargs)
