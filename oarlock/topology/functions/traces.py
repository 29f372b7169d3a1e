"""A jaxpr as its structure and its constants, to compare two and to put other constants in."""

import enum
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Site = tuple[Hashable, int]
"""Where a constant stands: what kind of place that is, and how many such places come before."""

_LARGEST_COPY = 1 << 22
_PLAIN = (bool, int, float, complex, str, bytes, slice, type, enum.Enum, np.dtype, np.generic)
# These depend on where the function is traced, or are only there for messages.
_INCIDENTAL = ("name", "sharding", "layout", "mesh")
_JAX = os.path.dirname(jax.__file__) + os.sep


class Constant:
    """A literal or a closed-over array, as it was when it was traced."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._checksum: Hashable = None
        # JAX's arrays never change. NumPy's may be the user's own, and be written to later.
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_COPY:
            self.value = np.array(value)
        elif isinstance(value, np.ndarray):
            self._checksum = self._digest

    @property
    def is_intact(self) -> bool:
        """Whether `value` is still what was traced."""
        if self._checksum is None:
            return not _is_deleted(self.value)
        return self._checksum == _digest_of(self.value)

    def equals(self, other: "Constant") -> bool:
        """Bit for bit."""
        if self.value is other.value and not isinstance(self.value, np.ndarray):
            return True
        return self._digest == other._digest

    @cached_property
    def _digest(self) -> Hashable:
        return _digest_of(self.value)


class Trace:
    """What a closed jaxpr computes, apart from the identities of the objects in it.

    Attributes:
        structure: Its equations, with their settings and shapes.
        constants: Its literals and closed-over arrays, also those of the jaxprs inside it.
        has_own_gradients: It has a `custom_vjp` or `custom_jvp` that is not JAX's. Their rules are
            traced only when it is differentiated.
    """

    def __init__(self, traced: Any) -> None:
        self.constants: dict[Site, Constant] = {}

        def keep(site: Site, value: Any) -> Any:
            self.constants[site] = Constant(value)
            return value

        walk = _Walk(keep)
        walk.part(traced)
        self.structure, self.has_own_gradients = walk.structure, walk.has_own_gradients

    @cached_property
    def has_callbacks(self) -> bool:
        """Whether it computes a value by calling Python."""
        names = (each[0] for each in self.structure if isinstance(each, tuple) and each)
        return any(name in ("pure_callback", "io_callback") for name in names)

    @cached_property
    def digest(self) -> str:
        """It is the same in another process with the same versions of the libraries."""
        digests = (each._digest for each in self.constants.values())
        constants = [each for each in digests if isinstance(each, bytes)]
        return hashlib.sha256(repr((self.structure, constants)).encode()).hexdigest()[:16]

    def changes(self, later: "Trace") -> list[Site] | None:
        """Where the constants of `later` differ, or None if more than constants does."""
        if self.structure != later.structure:
            return None
        return [at for at, each in self.constants.items() if not each.equals(later.constants[at])]

    def count(self, kind: Hashable) -> int:
        """How many constants stand in this kind of place."""
        return sum(each == kind for each, _ in self.constants)


def with_constants(traced: Any, values: Mapping[Site, Any]) -> Callable[..., Any]:
    """The flat function of a closed jaxpr, with `values` in place of those constants."""
    function: Callable[..., Any] = _core().jaxpr_as_fun(_Walk(values.get).part(traced))
    return function


class _Walk:
    """Goes through nested jaxprs. Each method gives its argument, or a copy with new constants."""

    def __init__(self, visit: Callable[[Site, Any], Any]) -> None:
        self.structure: list[Hashable] = []
        self.has_own_gradients = False
        self._visit = visit
        self._counts: Counter[Hashable] = Counter()
        self._literal = _core().Literal

    def part(self, part: Any) -> Any:
        """A jaxpr, or any setting of an equation."""
        if isinstance(part, tuple | list):
            self.structure.append(len(part))
            items = [self.part(each) for each in part]
            return part if _same(items, part) else getattr(part, "_make", type(part))(items)
        if not hasattr(part, "eqns"):
            self.structure.append(_described(part))
            return part
        old = list(getattr(part, "consts", ()))
        consts = [self._constant("closure", each, jax.typeof(each)) for each in old]
        changes: dict[str, Any] = {} if _same(consts, old) else {"consts": consts}
        if isinstance(part, _core().Jaxpr):
            changes |= self._body(part)
        elif body := self._body(part.jaxpr):
            changes["jaxpr"] = part.jaxpr.replace(**body)
        return part.replace(**changes) if changes else part

    def _body(self, jaxpr: Any) -> dict[str, Any]:
        numbers = {id(each): at for at, each in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        self.structure.append((len(numbers), len(jaxpr.eqns)))
        eqns = [self._equation(each, numbers) for each in jaxpr.eqns]
        outvars = self._operands("result", jaxpr.outvars, numbers)
        unchanged = _same(eqns, jaxpr.eqns) and _same(outvars, jaxpr.outvars)
        return {} if unchanged else {"eqns": eqns, "outvars": outvars}

    def _equation(self, equation: Any, numbers: dict[int, int]) -> Any:
        name, settings = equation.primitive.name, dict(equation.params)
        self.structure.append((name, *[_type(each.aval) for each in equation.outvars]))
        invars = self._operands(name, equation.invars, numbers)
        for each in equation.outvars:
            numbers[id(each)] = len(numbers)
        for key in sorted(settings):
            if not any(word in key for word in _INCIDENTAL):
                settings[key] = self.part(settings[key])
        if name.startswith(("custom_jvp", "custom_vjp")):
            self.has_own_gradients |= _JAX not in _source(settings.get("call_jaxpr"))
        if _same(invars, equation.invars) and _same(settings.values(), equation.params.values()):
            return equation
        return equation.replace(invars=invars, params=settings)

    def _operands(self, user: str, operands: Any, numbers: Mapping[int, int]) -> list[Any]:
        found = []
        for at, each in enumerate(operands):
            if not isinstance(each, self._literal):
                self.structure.append(numbers[id(each)])
            elif (value := self._constant((user, at), each.val, each.aval)) is not each.val:
                each = self._literal(value, each.aval)
            found.append(each)
        return found

    def _constant(self, place: Hashable, value: Any, aval: Any) -> Any:
        kind = place, _type(aval)
        self.structure.append(kind)
        self._counts[kind] += 1
        return self._visit((kind, self._counts[kind] - 1), value)


def _described(setting: Any) -> Hashable:
    """Of a function or another such object only the type, since each trace may make a new one."""
    if isinstance(setting, np.ndarray):
        return setting.shape, _digest_of(setting)
    return repr(setting) if isinstance(setting, _PLAIN) else type(setting).__name__


def _digest_of(value: Any) -> Hashable:
    if _is_deleted(value):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    if isinstance(value, jax.Ref | jax.core.Tracer):
        return id(value)
    array = np.asarray(value, order="C")
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()


def _is_deleted(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and bool(value.is_deleted())


def _source(traced: Any) -> str:
    info = getattr(getattr(traced, "jaxpr", traced), "debug_info", None)
    return str(getattr(info, "func_src_info", ""))


def _type(aval: Any) -> Hashable:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)


def _same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _core() -> Any:
    """Imported on use, since it is slow to import."""
    return import_module("jax.extend.core")
