"""One call of an equation for one parameter."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from oarlock.base.errors import StaleEventError
from oarlock.trainer.rules.equations import operations
from oarlock.trainer.rules.equations.host import Replay, host_copy, result_slots
from oarlock.trainer.rules.equations.inference import CannotCompile, check_selections, infer
from oarlock.trainer.rules.equations.masks import mask_number
from oarlock.trainer.rules.equations.operations import Operation
from oarlock.trainer.rules.equations.proxy import Proxy
from oarlock.trainer.rules.equations.tape import (
    Call,
    Index,
    Node,
    Ref,
    outside_array,
    outside_number,
    real_dtype,
    ref,
)

NUMBERS = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
# A fixed exponent becomes a product or a root, which is many times faster than a power.
_FIXED_EXPONENTS = frozenset({-2, -1, -0.5, 0.5, 2, 3, 4})
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_WHOLE_FLOAT32 = 2**24
_NO_KEYWORDS: dict[str, Any] = {}


class Recording:
    """Notes operations on a tape, until one needs real values. From then on it runs them.

    Attributes:
        node: The tape so far.
        numbers, arrays: What the equation brought from outside, in the tape's order.
        real: On the host, the array of each slot. None until then.
        reason: What the equation did that needed the host.
        written_on_host: The slots whose memory was assigned to since.
        precision: The real dtype that the compiled step computes in.
    """

    def __init__(self, start: Node, fetch: Callable[[], Sequence[Any]] | None) -> None:
        """`fetch` gives the real arguments, which waits for the gradients."""
        self.node = start
        self.numbers: list[Any] = []
        self.arrays: list[Any] = []
        self.real: list[Any] | None = None
        self.reason: str | None = None
        self.written_on_host: set[int] = set()
        self.fetch = fetch
        self.precision = real_dtype(start.dtype)
        self._returned: dict[int, Any] = {}
        self._start = start
        self._proxies: list[weakref.ref[Proxy]] = []
        self._constants: set[int] = set()
        self._trial: Replay | None = None
        self._mask: int | None = None
        self._masks: dict[Hashable, int] = {}

    def arguments(self) -> list[Proxy]:
        """The stand-ins to call the equation with."""
        return [self._proxy(slot) for slot in range(len(self._start.infos))]

    def finish(self, results: list[Any]) -> None:
        """End the call, and take over what it returned, which leaves `results` empty.

        A stand-in that the equation kept must get real values now. A result does not change it,
        since on NumPy arrays a returned value is another array.
        """
        slots = result_slots(len(results))
        same = [self._is_argument(*pair) for pair in zip(results, slots, strict=True)]
        # One result may be a view of the target of another.
        copies: list[Any] = [np.copy(each) for each in results]
        results.clear()
        live = (each() for each in self._proxies)
        if any(each is not None and not any(each is copy for copy in copies) for each in live):
            self.go_to_host("keeps an array for after the call")
        for slot, copy, is_argument in zip(slots, copies, same, strict=True):
            if self.real is None or is_argument:
                self._proxy(slot)[...] = copy
            else:
                self._returned[slot] = host_copy(copy, self.node.dtype)
                self.written_on_host.add(slot)
        self._trial = None

    def outcome(self, reason: str | None) -> list[Any]:
        """The real value, gradient and state after the call."""
        arguments = self.go_to_host(reason)[: len(self._start.infos)]
        return [self._returned.get(slot, each) for slot, each in enumerate(arguments)]

    def _is_argument(self, array: Any, slot: int) -> bool:
        return type(array) is Proxy and array.recording is self and array.ref.slot == slot

    def go_to_host(self, reason: str | None) -> list[Any]:
        """The real array of each slot."""
        if self.real is None:
            if self.fetch is None:
                raise StaleEventError("This array is from an update that failed. It has no values.")
            self._trial = None
            replay = Replay(self.fetch(), self.numbers, self.arrays)
            replay.catch_up(self.node.calls(), self._live())
            self.real, self.reason = replay.slots, reason
        return self.real

    def record(
        self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any] = _NO_KEYWORDS
    ) -> Any:
        """The result's stand-in. NotImplemented means that the caller must use NumPy."""
        if self.real is not None:
            return NotImplemented
        try:
            return self._record(operation, args, kwargs)
        except CannotCompile as problem:
            self.go_to_host(str(problem))
            return NotImplemented

    def record_index(self, target: Proxy, index: Any, *value: Any) -> Any:
        """`target[index]`, or with a value `target[index] = value`. Returns as `record` does."""
        if self.real is not None:
            return NotImplemented
        try:
            if not _is_mask(index):
                operation = operations.ASSIGN if value else operations.INDEX
                if target.info.type is jax.Array and not value:
                    operation = operation.on_jax_arrays
                return self._record(operation, (target, *value, _hashable_index(index)))
            if target.info.type is not np.ndarray:
                raise CannotCompile("puts a mask on a JAX array or a number")
            mask = index if type(index) is Proxy else self._constant(index)
            number = mask_number(self.node, self._own(mask), self.numbers, self.arrays, self._masks)
            operation = operations.ASSIGN_WHERE if value else operations.SELECT
            return self._record(operation, (target, mask, *value), mask=number)
        except CannotCompile as problem:
            self.go_to_host(str(problem))
            return NotImplemented

    def _record(
        self,
        operation: Operation,
        args: Sequence[Any],
        kwargs: dict[str, Any] = _NO_KEYWORDS,
        mask: int | None = None,
    ) -> Any:
        if operation.joins:
            args, kwargs = _joined(args, kwargs)
        count = operation.operands
        if count is not None and len(args) > count + operation.options:
            raise CannotCompile(f"gives {operation.name} options by position")
        if operation is operations.POWER and type(args[1]) in (int, float):
            count = 1 if args[1] in _FIXED_EXPONENTS else 2
        self._mask = mask
        numbers: list[Any] = []
        encoded = tuple(
            [
                self._operand(arg, numbers)
                if (_is_value(arg) if count is None else at < count)
                else _option(arg, operation)
                for at, arg in enumerate(args)
            ]
        )
        out = kwargs.get("out")
        named = self._keywords(operation, kwargs, numbers) if kwargs else ()
        if operation.writes:
            self._own(args[0])
        for number in numbers:
            if not is_normal(number):
                _check_range(number, operation, self.precision)
            elif type(number) is not float and abs(number) > _WHOLE_FLOAT32:
                self._check_whole(number, args)
        key = (operation, encoded, named, None if out is None else self._own(out), self._mask)
        self.numbers += numbers
        self.node = self.node.children.get(key) or self._grow(Call(*key))
        if operation.writes:
            return None
        return self._proxy(len(self.node.infos) - 1) if out is None else out

    def _keywords(
        self, operation: Operation, kwargs: dict[str, Any], numbers: list[Any]
    ) -> tuple[tuple[str, Any], ...]:
        named = []
        for name, arg in kwargs.items():
            if name == "out":
                continue
            masked_write = operation.writes or (operation.elementwise and "out" in kwargs)
            if operation.operands is None:
                is_operand = name in operations.OPERAND_KEYWORDS and _is_value(arg)
                named.append(
                    (name, self._operand(arg, numbers) if is_operand else _option(arg, operation))
                )
            elif name in operations.OPERAND_KEYWORDS or (name == "where" and masked_write):
                named.append((name, self._operand(arg, numbers)))
            elif name in operations.OPTION_KEYWORDS or (name == "dtype" and self._has(arg)):
                named.append((name, _option(arg, operation)))
            else:
                shown = "..." if type(arg) is Proxy else f"{arg!r:.40}"
                raise CannotCompile(f"gives {operation.name} the option {name}={shown}")
        return tuple(named)

    def _operand(self, arg: Any, numbers: list[Any]) -> Any:
        kind: Any = type(arg)
        if kind is Proxy:
            if arg.recording is self:
                return self._own(arg)
            return self._operand(arg.on_host("uses an array from another call"), numbers)
        if kind in NUMBERS:
            numbers.append(arg)
            return outside_number(kind)
        if arg is None or kind in (bool, str):
            return arg
        if kind is np.bool:
            return bool(arg)
        if isinstance(arg, jax.Array) and arg.shape == () and arg.dtype == np.float32:
            return self._operand(np.float32(arg), numbers)
        return self._own(self._constant(arg))

    def _own(self, proxy: Any) -> Ref:
        if type(proxy) is not Proxy or proxy.recording is not self:
            raise CannotCompile("writes into an array that it was not given")
        if self._mask is None:
            self._mask = proxy.info.mask
        return proxy.ref

    def _constant(self, value: Any) -> Proxy:
        """Put an array from outside on the tape, copied as it is now."""
        if not isinstance(value, np.ndarray | np.generic | jax.Array | list | tuple):
            raise CannotCompile(f"computes with a {type(value).__name__}")
        if isinstance(value, np.ma.MaskedArray | np.matrix):
            raise CannotCompile(f"computes with a {type(value).__name__}")
        array = _copy_in_order(value)
        if self.real is not None or array.dtype.kind not in "bif" + self.node.dtype.kind:
            raise CannotCompile(f"computes with a {type(value).__name__} of {array.dtype}")
        _check_array(array, self.precision)
        self.arrays.append(array)
        place = outside_array(array.shape, array.dtype, array.strides)
        key = (operations.CONSTANT, (place,), (), None, None)
        self.node = self.node.children.get(key) or self._grow(Call(*key))
        slot = len(self.node.infos) - 1
        self._constants.add(slot)
        return Proxy(self, ref(slot), self.node.infos[slot])

    def _grow(self, call: Call) -> Node:
        node = self.node
        if call.mask is not None:
            check_selections(call, node.infos)
        if self.fetch is not None and not {"raise", "call"}.isdisjoint(np.geterr().values()):
            raise CannotCompile("has NumPy raise floating-point errors")
        if self._trial is None:
            # Zeros take no memory until they are written.
            made_up = [np.zeros(info.shape, info.dtype) for info in self._start.infos]
            self._trial = Replay(made_up, self.numbers, self.arrays)
        child = Node((*node.infos, infer(node, call, self._trial, self._live())), call, node)
        node.children[call] = child
        return child

    def _has(self, dtype: Any) -> bool:
        """Whether the compiled step computes in this dtype."""
        return dtype is None or np.dtype(dtype) in (self.node.dtype, np.bool)

    def _check_whole(self, number: Any, args: Sequence[Any]) -> None:
        """A large integer is rounded beside floats in NumPy too, but not beside integers."""
        floats = any(type(each) is Proxy and each.dtype.kind in "fc" for each in args)
        if isinstance(number, int | np.integer) and not floats:
            _check_array(np.array(number), self.precision)

    def _live(self) -> set[int]:
        """The slots that the equation can still reach."""
        proxies = (each() for each in self._proxies)
        return self._constants.union(proxy.ref.slot for proxy in proxies if proxy is not None)

    def _proxy(self, slot: int) -> Proxy:
        proxy = Proxy(self, ref(slot), self.node.infos[slot])
        self._proxies.append(weakref.ref(proxy))
        return proxy


def is_normal(number: Any) -> bool:
    """Whether `number` is zero, or within float32's normal range."""
    return _SMALLEST <= abs(float(number)) <= _LARGEST or not number


def _check_range(number: Any, operation: Operation, precision: np.dtype[Any]) -> None:
    """The compiled step makes tiny numbers zero, so that an epsilon would no longer guard."""
    limits = np.finfo(precision)
    with np.errstate(all="ignore"):
        size = abs(float(precision.type(number) if type(number) in (int, float) else number))
    # A factor that has decayed to nothing is harmless.
    factor = operation.name in ("np.multiply", "jax's multiply")
    if (0 < size < float(limits.tiny) and not factor) or float(limits.max) < size < np.inf:
        raise CannotCompile(
            f"uses the number {number:g}, which is outside {precision}'s normal range"
        )


def _check_array(array: Any, precision: np.dtype[Any]) -> None:
    """Rounding an array from outside must keep its integers, and leave no number 0 or infinite."""
    if array.dtype.kind == "b" or not array.size:
        return
    limits, sizes = np.finfo(precision), np.abs(array)
    if array.dtype.kind in "iuO":
        if np.max(sizes) > 2 ** (limits.nmant + 1):
            raise CannotCompile(f"uses integers that {precision} cannot hold")
    elif sizes.dtype.itemsize > precision.itemsize and not (
        limits.tiny <= sizes.min() and sizes.max() <= limits.max
    ):
        lost = ((sizes > 0) & (sizes < limits.tiny)) | ((sizes > limits.max) & (sizes < np.inf))
        if lost.any():
            raise CannotCompile(f"uses an array with numbers outside {precision}'s normal range")


def _copy_in_order(value: Any) -> Any:
    """A copy whose axes lie in memory in the same order. One that is broadcast stays so."""
    if not isinstance(value, np.ndarray) or all(value.strides):
        return np.array(value)
    distinct = value[tuple(slice(None if stride else 1) for stride in value.strides)]
    return np.broadcast_to(np.array(distinct), value.shape)


def _joined(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `np.stack(arrays, axis)`, with each array as one of them."""
    if len(args) not in (1, 2) or type(args[0]) not in (list, tuple):
        raise CannotCompile("joins arrays that are not in a list or a tuple")
    return args[0], kwargs if len(args) == 1 else {"axis": args[1], **kwargs}


def _is_value(arg: Any) -> bool:
    """For a JAX function: its whole numbers may be axes, so they are fixed."""
    return type(arg) is Proxy or isinstance(arg, float | np.floating | np.ndarray | jax.Array)


def _is_mask(index: Any) -> bool:
    if type(index) is Proxy:
        return index.info.dtype.kind == "b" and index.info.shape != ()
    return isinstance(index, np.ndarray) and index.dtype.kind == "b" and index.ndim > 0


def _option(arg: Any, operation: Operation) -> Any:
    kind = type(arg)
    if arg is None or kind in (int, float, bool, str, Index):
        return arg
    if kind in (tuple, list):
        return tuple(_option(each, operation) for each in arg)
    if kind is not Proxy and isinstance(arg, np.integer | np.dtype | type):
        return int(arg) if isinstance(arg, np.integer) else arg
    raise CannotCompile(f"gives {operation.name} an option that is not a plain number")


def _hashable_index(index: Any) -> Index:
    parts = [_index_part(part) for part in (index if type(index) is tuple else (index,))]
    if sum(type(part) is tuple and len(part) == 1 for part in parts) > 1:
        raise CannotCompile("indexes with several lists")
    return Index(tuple(parts))


def _index_part(part: Any) -> Any:
    if part is None or part is Ellipsis:
        return part
    if type(part) is slice:
        ends = (part.start, part.stop, part.step)
        return tuple([None if end is None else _position(end) for end in ends])
    if type(part) in (list, np.ndarray) and np.ndim(part) == 1:
        positions = tuple(map(_position, part))
        # With a repeat, NumPy keeps the last write and XLA any of them.
        if not positions or min(positions) < 0 or len(set(positions)) < len(positions):
            raise CannotCompile("indexes with a list that may repeat a position")
        return (positions,)
    return _position(part)


def _position(part: Any) -> int:
    if type(part) is int or issubclass(type(part), np.integer):
        return int(part)
    raise CannotCompile("indexes with an array")
