"""The stand-in for a NumPy array that an equation is called with."""

import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from oarlock.trainer.rules.equations.host import IN_PLACE_UFUNCS
from oarlock.trainer.rules.equations.operations import (
    ASTYPE,
    CLIP,
    COPY,
    FLATTEN,
    IMAG,
    OPERATIONS,
    REAL,
    Operation,
    jax_operation,
)
from oarlock.trainer.rules.equations.tape import Info, Ref

if TYPE_CHECKING:
    from oarlock.trainer.rules.equations.recording import Recording

_MASKED_SIZE = "asks for the size of a masked selection"
_REAL_ARRAY = "needs a real array, as np.asarray and other libraries do"
_IGNORE_VALUES = (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)


class Proxy:
    """Records what can be compiled. Anything else moves its recording to the host, and from there
    on the proxy passes everything to the real array.
    """

    # np.random reads an `out` argument as an ndarray's C struct, unchecked. The slots that stay
    # empty make it find no flags set and refuse, rather than follow stray pointers.
    __slots__ = ("__weakref__", "info", "recording", "ref", *(f"zero_{n}" for n in range(5)))

    def __init__(self, recording: "Recording", ref: Ref, info: Info) -> None:
        self.recording = recording
        self.ref = ref
        self.info = info

    def on_host(self, reason: str) -> Any:
        """The real array. `reason` completes "the equation ..." if this is the first need of it."""
        return self.recording.go_to_host(reason)[self.ref.slot]

    # With this, isinstance(value, np.ndarray) holds, as it does on the host.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if _asked_by_jax_operator():
            return Proxy
        return np.ndarray if self.info.type is jax.Array else self.info.type

    @property
    def shape(self) -> tuple[int, ...]:
        if self.info.mask is None and self.recording.real is None:
            return self.info.shape
        return tuple(self.on_host(_MASKED_SIZE).shape)

    @shape.setter
    def shape(self, shape: tuple[int, ...]) -> None:
        self.on_host("assigns to an array's shape").shape = shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def mT(self) -> Any:
        return self._method("swapaxes", OPERATIONS[np.swapaxes], -1, -2)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def real(self) -> Any:
        return self._part("real", REAL) if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return self._part("imag", IMAG)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def _part(self, name: str, operation: Operation) -> Any:
        if self.dtype.kind == "c" and self.info.type is not jax.Array:
            result = self.recording.record(operation, (self,))
            if result is not NotImplemented:
                return result
        return getattr(self.on_host(f"uses .{name}, which has no compiled form"), name)

    def conjugate(self) -> Any:
        if self.dtype.kind != "c":
            return self
        return self._method("conjugate", OPERATIONS[np.conjugate])

    conj = conjugate

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.on_host("takes the length of a number"))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        result = self.recording.record_index(self, index)
        return _run(operator.getitem, self, index) if result is NotImplemented else result

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.recording.record_index(self, index, value) is NotImplemented:
            _note_write(self)
            _run(operator.setitem, self, index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            self.on_host(f"calls np.{ufunc.__name__}.{method}")
            if method == "at":
                _note_write(args[0])
            return _run(getattr(ufunc, method), *args, **kwargs)
        if len(kwargs.get("out", ())) == 1:
            (kwargs["out"],) = kwargs["out"]
        return self._call(ufunc, args, kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if function in _IGNORE_VALUES:
            return call_without_values(function, args, kwargs)
        if function in (np.real, np.imag):
            return getattr(self, function.__name__)
        return self._call(function, args, kwargs)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        operation = OPERATIONS.get(function)
        if operation is None:
            self.on_host(f"calls np.{function.__name__}, which has no compiled form")
        elif (result := self.recording.record(operation, args, kwargs)) is not NotImplemented:
            return result
        if function in (np.copyto, np.putmask, np.put, np.place, np.fill_diagonal) and args:
            _note_write(args[0])
        _note_write(out := kwargs.get("out"))
        result = _run(function, *args, **kwargs)
        return out if type(out) is Proxy else result

    def _method(self, name: str, operation: Operation, *args: Any, **kwargs: Any) -> Any:
        if self.info.type is jax.Array:
            operation = operation.on_jax_arrays
        result = self.recording.record(operation, (self, *args), kwargs)
        if result is not NotImplemented:
            return result
        _note_write(kwargs.get("out"))
        return _run(getattr(_real(self), name), *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        packed = shape[0] if len(shape) == 1 else shape
        return self._method("reshape", OPERATIONS[np.reshape], packed, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        packed = (axes,) if len(axes) > 1 else axes
        return self._method("transpose", OPERATIONS[np.transpose], *packed)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            _run(self.on_host("fills an array with another").fill, value)
        else:
            self[...] = value

    def astype(self, dtype: Any, *args: Any, copy: bool = True, **kwargs: Any) -> Any:
        wanted = np.dtype(dtype)
        if args or kwargs:
            self.on_host("calls astype with options")
        elif self.info.type is jax.Array:
            return self._method("astype", jax_operation(jax.numpy.astype), wanted)
        elif wanted == self.dtype and not copy:
            return self
        elif self._is_too_wide(wanted):
            self.on_host(f"asks for {wanted}, and the parameter is {self.recording.node.dtype}")
        if self.recording.real is not None:
            return _real(self).astype(dtype, *args, copy=copy, **kwargs)
        return self._method("astype", ASTYPE, wanted)

    def _is_too_wide(self, wanted: np.dtype[Any]) -> bool:
        inexact = wanted.kind in "fc" and self.dtype.kind in "fc"
        return inexact and np.finfo(wanted).bits > np.finfo(self.recording.precision).bits

    def __copy__(self) -> Any:
        # The copy module keeps an array's memory order, as np.copy does and the method does not.
        return np.copy(self) if self.info.type is np.ndarray else self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.on_host(_REAL_ARRAY), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name == "__jax_array__" and not _asked_by_jax_operator():
            return lambda: jax.numpy.array(_real_for_jax(self))
        known = hasattr(self.info.type, name) or (name == "at" and self.info.type is jax.Array)
        if name.startswith("_") or not known:
            raise AttributeError(f"{self.info.type.__name__!r} object has no attribute {name!r}")
        return getattr(self.on_host(f"uses .{name}, which has no compiled form"), name)

    def __repr__(self) -> str:
        if self.recording.real is None and self.recording.fetch is None:
            return f"<array of shape {self.info.shape} from an update that failed>"
        return repr(self.on_host("prints an array"))


def call_without_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that looks only at the shapes and dtypes of arrays."""

    def blank(arg: Any) -> Any:
        return np.broadcast_to(np.zeros((), arg.dtype), arg.shape) if type(arg) is Proxy else arg

    return function(*map(blank, args), **{name: blank(arg) for name, arg in kwargs.items()})


def _asked_by_jax_operator() -> bool:
    """Whether the look-up that calls this comes from `jax_array * proxy` or the like.

    Such an operator wants the values of anything that passes for an array. For any other object it
    gives way to the reflected operator, which records.
    """
    asker = sys._getframe(1).f_back
    return (
        asker is not None
        and asker.f_globals.get("__name__", "").startswith("jax.")
        and asker.f_code.co_varnames[:2] == ("self", "other")
    )


def _real(value: Any) -> Any:
    kind = type(value)
    if kind is Proxy:
        return value.on_host("uses an array in a way that has no compiled form")
    if issubclass(kind, list | tuple | deque):
        return (tuple if issubclass(kind, tuple) else list)(map(_real, value))
    return value


def _real_for_jax(proxy: Proxy) -> Any:
    return proxy.on_host("passes an array to JAX code that it does not name itself").copy()


def _run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*_real(args), **{name: _real(arg) for name, arg in kwargs.items()})


def _note_write(target: Any) -> None:
    if type(target) is Proxy:
        target.recording.written_on_host.add(target.info.root)


def _is_jax(value: Any) -> bool:
    kind = type(value)
    if kind is Proxy:
        return value.info.type is jax.Array
    return kind is not float and isinstance(value, jax.Array)


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    operation, plain = OPERATIONS[ufunc], getattr(operator, f"__{name}__")

    def method(self: Proxy, *other: Any) -> Any:
        args = (*other, self) if reflected else (self, *other)
        gives_jax = _is_jax(args[0]) or _is_jax(args[-1])
        result = self.recording.record(operation.on_jax_arrays if gives_jax else operation, args)
        return _run(plain, *args) if result is NotImplemented else result

    return method


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Proxy, other: Any) -> Any:
        if self.info.type is not np.ndarray:
            return getattr(self, f"__{name}__")(other)
        return self._call(ufunc, (self, other), {"out": self})

    return method


def _recorded_method(name: str, operation: Operation) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._method(name, operation, *args, **kwargs)


def _host_method(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    return lambda self, *args: _run(function, self.on_host(reason), *args)


def _add_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {"flatten": _recorded_method("flatten", FLATTEN)}
    for name, ufunc in {**IN_PLACE_UFUNCS, "matmul": np.matmul}.items():
        methods[f"__{name}__"] = _operator(name, ufunc)
        methods[f"__r{name}__"] = _operator(name, ufunc, reflected=True)
        methods[f"__i{name}__"] = _in_place(name, ufunc)
    ufuncs: dict[str, np.ufunc] = {
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "eq": np.equal,
        "ne": np.not_equal,
        "neg": np.negative,
        "pos": np.positive,
        "abs": np.absolute,
        "invert": np.invert,
    }
    methods.update({f"__{name}__": _operator(name, ufunc) for name, ufunc in ufuncs.items()})
    recorded = "all any cumsum dot max mean min prod ravel round squeeze std sum swapaxes var"
    for name in recorded.split():
        methods[name] = _recorded_method(name, OPERATIONS[getattr(np, name)])
    methods["clip"] = _recorded_method("clip", CLIP)
    methods["copy"] = _recorded_method("copy", COPY)

    methods["__bool__"] = _host_method(bool, "branches on array values")
    conversions: list[Callable[..., Any]] = [
        float,
        int,
        complex,
        operator.index,
        round,
        hash,
        math.trunc,
    ]
    for convert in conversions:
        methods[f"__{convert.__name__}__"] = _host_method(convert, "makes an array a Python number")
    methods["__str__"] = _host_method(str, "prints an array")
    methods["__format__"] = _host_method(format, "prints an array")
    methods["__contains__"] = _host_method(operator.contains, "searches an array")
    methods["__reduce_ex__"] = _host_method(
        lambda real, n: real.__reduce_ex__(n), "pickles an array"
    )
    others: list[Callable[..., Any]] = [divmod, operator.lshift, operator.rshift]
    for other in others:
        name = other.__name__
        methods[f"__{name}__"] = _host_method(other, f"uses {name}")
        methods[f"__r{name}__"] = _host_method(lambda a, b, f=other: f(b, a), f"uses {name}")
    methods["__buffer__"] = _host_method(lambda real, _: memoryview(real), _REAL_ARRAY)
    for name, method in methods.items():
        setattr(Proxy, name, method)


_add_methods()

# A jitted function flattens its arguments, and has no other hook for a foreign array.
jax.tree_util.register_pytree_node(
    Proxy, lambda proxy: ([_real_for_jax(proxy)], None), lambda _, leaves: next(iter(leaves))
)
