"""Finding out what could fail in a compiled function, before its arguments are donated.

Donated arguments are gone as soon as a call is dispatched, even if its first allocation then fails,
and they are the only copy of the weights. So memory is checked first, and nothing is donated by a
function that calls Python, or whose arguments are so small that a second copy costs nothing.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from oarlock.backend import compile_cache
from oarlock.backend.device import is_cpu
from oarlock.backend.native.memory import release_scratch
from oarlock.backend.rewrite import calls_python, equations
from oarlock.base.collector import collection_paused
from oarlock.base.errors import OutOfMemoryError
from oarlock.base.memory import amount, release_free_memory, shortfall
from oarlock.distributed.group import SOLO, ProcessGroup

# A process that cannot find this much cannot run Python either.
_TOO_SMALL_TO_CHECK = 1 << 24
# On the CPU, a queued step allocates before the one ahead has freed, so both blocks would be held.
_TOO_LARGE_TO_QUEUE = 1 << 25
_WAIT_SECONDS, _MOST_WAITS = 0.25, 40
# A state is kept if a step computes this many times its bytes.
_WORK_BESIDE_A_KEPT_STATE = 512
# XLA's CPU kernels allocate scratch outside its plan: 130 MiB were seen beside a plan of 370.
_SCRATCH_SHARE, _MOST_SCRATCH = 0.5, 128 << 20


class _Compiled(NamedTuple):
    """The function for one shape of batch, and the bytes that it takes beyond its arguments."""

    function: Callable[..., Any]
    needs: int


class _Survey(NamedTuple):
    """What a traced function shows of itself.

    Attributes:
        work: The bytes of all that it computes.
        largest_sort: Those of the largest array that it sorts, which no fusion can do without.
    """

    calls_python: bool
    work: int
    largest_sort: int


class CheckedJit:
    """`jax.jit`, for a function whose shapes vary with one argument alone.

    Args:
        batch: The position of that argument.
        donates: Whether the first argument may be donated.
        group: The processes that all run it. They refuse a new shape together.
        devices: How many devices of this process run it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        batch: int,
        donates: bool,
        group: ProcessGroup = SOLO,
        devices: int = 1,
        **options: Any,
    ) -> None:
        self._keeping: Any = jax.jit(function, **options)
        self.jitted: Any = (
            jax.jit(function, donate_argnums=0, **options) if donates else self._keeping
        )
        self._batch, self._group, self._devices = batch, group, devices
        self._by_shape: dict[Hashable, _Compiled] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.ready(*arguments)(*arguments)

    def ready(self, *arguments: Any, checks: bool = True) -> Callable[..., Any]:
        """What to call with these arguments. It `checks` that there is memory for that."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._waiting
        leaves, structure = jax.tree.flatten(arguments[self._batch])
        shapes = structure, *[leaf.shape for leaf in leaves]
        if (compiled := self._by_shape.get(shapes)) is None:
            with collection_paused():
                compiled = self._compile(arguments)
            if compiled.needs >= _TOO_SMALL_TO_CHECK:
                # Compiling a large step leaves a hundred MiB or more, which the step cannot use.
                release_free_memory()
            lack = _lack(compiled.needs, arguments[0], is_first=True)
            _refuse(*self._group.all_gather("the memory for a step", lack))
            self._by_shape[shapes] = compiled
            if compiled.function is self._keeping is not self.jitted:
                # A new shape is the likeliest to fail, which then shows in its own step.
                return self._waiting
        elif checks and compiled.needs >= _TOO_SMALL_TO_CHECK:
            if compiled.needs >= _TOO_LARGE_TO_QUEUE and is_cpu():
                # A step's results are all ready together.
                _computed(jax.tree.leaves(arguments[0])[-1:])
            _refuse(_lack(compiled.needs, arguments[0], is_first=False))
        return compiled.function

    def _compile(self, arguments: tuple[Any, ...]) -> _Compiled:
        """JAX's caches give the call that follows this very compile."""
        function, traced = self.jitted, self.jitted.trace(*arguments)
        survey = _survey(traced.jaxpr)
        if function is not self._keeping:
            state = sum(map(_bytes, jax.tree.leaves(arguments[0])))
            if survey.calls_python or state * _WORK_BESIDE_A_KEPT_STATE <= survey.work:
                function = self._waiting if survey.calls_python else self._keeping
                traced = self._keeping.trace(*arguments)
        # With jax 0.12, compiling a sort of 2**32 values or more ends the process.
        if is_cpu() and (least := survey.largest_sort) >= 2**32 and shortfall(least):
            return _Compiled(function, least)
        # Processes must have the very same executable, and only some might find one in the cache.
        lowered = traced.lower()
        executable = lowered.compile() if self._group.size > 1 else compile_cache.compiled(lowered)
        if (memory := executable.memory_analysis()) is None:
            return _Compiled(function, 0)
        needs = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        if is_cpu():
            scratch = min(int(_SCRATCH_SHARE * memory.temp_size_in_bytes), _MOST_SCRATCH)
            needs = (needs + scratch) * self._devices
        return _Compiled(function, needs)

    def _waiting(self, *arguments: Any) -> Any:
        return _computed(self._keeping(*arguments))


def _survey(jaxpr: Any) -> _Survey:
    made = [
        (each.primitive.name, max((_bytes(it.aval) for it in each.outvars), default=0))
        for each in equations(jaxpr)
    ]
    return _Survey(
        calls_python(jaxpr),
        sum(size for _, size in made),
        max((size for name, size in made if name == "sort"), default=0),
    )


def _bytes(array: Any) -> int:
    return int(array.size * array.dtype.itemsize) if hasattr(array, "dtype") else 0


def _computed(arrays: Any) -> Any:
    return jax.block_until_ready(arrays)  # type: ignore[no-untyped-call]


def _refuse(*lacks: str | None) -> None:
    if lack := next(filter(None, lacks), None):
        raise OutOfMemoryError(f"Computing this batch {lack}.")


def _lack(needs: int, earlier_results: Any, *, is_first: bool) -> str | None:
    """Asking the system for its limits takes too long for every step."""
    if needs < _TOO_SMALL_TO_CHECK or (not is_first and _fits(needs)):
        return None
    # The steps that are still running hold memory which this one will get.
    _computed(earlier_results)
    # They free it only after their results are ready, which for many GiB takes a while.
    lack = _lack_now(needs)
    for _ in range(_MOST_WAITS if lack else 0):
        time.sleep(_WAIT_SECONDS)
        earlier, lack = lack, _lack_now(needs)
        if lack in (None, earlier):
            break
    return lack


def _lack_now(needs: int) -> str | None:
    release_scratch()
    if is_cpu() and (lack := shortfall(needs)):
        return lack
    return None if _fits(needs) else f"needs {amount(needs)} of memory, which is more than is free"


def _fits(needs: int) -> bool:
    if not is_cpu():
        stats = jax.local_devices()[0].memory_stats() or {}
        return bool(needs + stats.get("bytes_in_use", 0) <= stats.get("bytes_limit", np.inf))
    try:
        # Pages that are never touched cost nothing.
        np.empty(needs, np.uint8)
    except MemoryError:
        return False
    return True
