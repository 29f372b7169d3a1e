"""Keeping a function's meaning the same for every shape and mode that it is compiled for.

A trace freezes the values that a function closes over. A short batch or a test is traced later,
when those may have changed. So the function is traced once on reference shapes, and again on those
shapes whenever it is compiled: if the two traces agree, nothing that it reads has changed. The
shapes that it was compiled for are compared too, since `min(k, len(x))` may hide `k` on small ones.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.rewrite import used_inputs
from oarlock.base.errors import ConfigError
from oarlock.topology.functions.function import (
    PROBED_ROWS,
    PROBED_STEPS,
    Function,
    Probe,
    Result,
    shaped,
)
from oarlock.topology.functions.traces import Constant, Site, Trace, with_constants

# JAX keeps the traces of an inner `jit` or `scan`, and with them old values, unless this changes.
_generation: Any = jax.make_user_context()  # type: ignore[no-untyped-call]


def earlier_traces() -> AbstractContextManager[None]:
    """Inside, JAX's caches hold again. It is for tracing that leaves nothing in the function."""
    context: AbstractContextManager[None] = _generation(None)
    return context


class _Reference(NamedTuple):
    """One mode's trace, and that of its backward pass if the user's own code takes part in that."""

    forward: Trace
    backward: Trace | None

    def changes(self, later: "_Reference") -> list[Site] | None:
        changes = self.forward.changes(later.forward)
        if self.backward is None:
            return changes
        # A gradient rule is traced after the call has returned, when no constant can be put back.
        agrees = later.backward is not None and self.backward.changes(later.backward) == []
        return [] if agrees and changes == [] else None


class Pin:
    """A function's reference traces, which are made when it is first needed.

    Attributes:
        inputs: The reference shapes.
        modes: The values of `training` in which the function's result is used.
        unfed: The fields that a prediction did not read when it was made, and gets as zeros.
    """

    def __init__(
        self, function: Function, inputs: Any, modes: Sequence[bool], unfed: Sequence[str] = ()
    ) -> None:
        self._function = function
        self.inputs = inputs
        self.modes = modes
        self.unfed = unfed
        self._references: dict[bool, _Reference] = {}
        self._compiled: dict[Hashable, tuple[Callable[[], Trace], Trace]] = {}
        self._settings: tuple[bool, Any] = False, None

    @property
    def is_set(self) -> bool:
        """Whether the traces have been made."""
        return bool(self._references)

    @property
    def has_callbacks(self) -> bool:
        """Whether it calls Python while it runs. No trace shows what such a call closes over."""
        return any(each.forward.has_callbacks for each in self._references.values())

    @property
    def digest(self) -> str | None:
        """That of what the function computes in training, if it has been traced for that."""
        if (reference := self._references.get(True)) is None:
            return None
        return "".join(each.digest for each in reference if each)

    def set(self) -> Probe:
        """Make the traces now, and give what that of the first mode shows."""
        self._settings = _settings()
        with _generation(object()):
            probe, first = self._reference(self.modes[0])
            references = {self.modes[0]: first}
            for training in self.modes[1:]:
                # A function that fails in test mode may still train. A test will show its error.
                with suppress(Exception):
                    references[training] = self._reference(training)[1]
        if read := [name for name in self.unfed if any(jax.tree.leaves(probe.reads[name]))]:
            raise ConfigError(
                f"{self._function.subject} now reads the field {read[0]!r}, which it did not when "
                "the topology was made. Make the topology again."
            )
        self._references = references
        return probe

    def weights_read(self) -> list[str]:
        """The slots that the function's result in training depends on, apart from its metrics."""
        with self._pinned_settings():
            probe = self._function.probe(self.inputs)
        is_output = jax.tree.map(lambda _: False, probe.result)._replace(output=True)
        used = used_inputs(probe.traced, jax.tree.leaves(is_output))
        arguments = self._function.arguments(self.inputs)
        weights = jax.tree.unflatten(jax.tree.structure(arguments), used)[0]
        return [slot for slot, is_read in weights.items() if is_read]

    def has_changed(self) -> bool:
        """Whether the function now computes something else."""
        with _generation(object()):
            return any(
                pinned.changes(self._reference(training)[1]) != []
                for training, pinned in self._references.items()
            ) or any(first.changes(again()) != [] for again, first in self._compiled.values())

    def call(self, training: bool, call: Callable[..., Result], *arguments: Any) -> Result:
        """`call(*arguments)`, which runs the function, with the values that it had when pinned."""
        if training not in self.modes or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return call(*arguments)
        is_new = not self.is_set
        if is_new:
            self.set()
        with _generation(object()):
            if (pinned := self._references.get(training)) is None:
                return call(*arguments)
            now = pinned if is_new else self._reference(training)[1]
            if (changes := [] if is_new else pinned.changes(now)) == []:
                if self._is_as_compiled(training, call, arguments):
                    return call(*arguments)
                changes = None
            traced, shapes = jax.make_jaxpr(call, return_shape=True)(*arguments)
        actual = Trace(traced)
        if changes is None or not all(
            self._can_restore(site, pinned.forward, now.forward, actual) for site in changes
        ):
            raise ConfigError(
                f"{self._function.subject} reads a value from outside, such as a global, that has "
                "changed since the function was first used. It must now be compiled for "
                "another batch shape or mode, and only those batches would see the change. Pass "
                "the value as a field of the samples, keep it in state=, or compute it from an "
                "argument named step. To start anew with the new value, make a new trainer."
            )
        values = {site: pinned.forward.constants[site].value for site in changes}
        results = with_constants(traced, values)(*jax.tree.leaves(arguments))
        result: Result = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return result

    def _is_as_compiled(self, training: bool, call: Callable[..., Result], given: Any) -> bool:
        """Note the trace on these shapes, unless the one on the first shapes has changed."""
        shapes = jax.tree.map(lambda each: shaped(each.shape, each.dtype), given)
        key = training, *map(repr, jax.tree.flatten(shapes))
        if key not in self._compiled:
            if any(first.changes(again()) != [] for again, first in [*self._compiled.values()][:1]):
                return False
            x64, precision = _settings()

            def trace() -> Trace:
                with jax.enable_x64(x64), jax.default_matmul_precision(precision):
                    return Trace(jax.make_jaxpr(partial(call))(*shapes))

            self._compiled[key] = trace, trace()
        return True

    def _can_restore(self, site: Site, pinned: Trace, now: Trace, actual: Trace) -> bool:
        """Whether the constant has a clear counterpart in `actual`, and is free of the shapes."""
        if now.count(site[0]) != actual.count(site[0]):
            return False
        old, new = pinned.constants[site], now.constants[site]
        if not (old.is_intact and new.equals(actual.constants[site])):
            return False
        # These would hide a dependence on the shapes, as in `scale / len(x)` or `min(k, len(x))`.
        lengths = PROBED_ROWS, PROBED_STEPS
        return not (_is_among(new, [0, np.inf, -np.inf]) or _is_among(old, lengths))

    def _reference(self, training: bool) -> tuple[Probe, _Reference]:
        with self._pinned_settings():
            probe = self._function.probe(self.inputs, training)
            forward, backward = Trace(probe.traced), None
            if training and forward.has_own_gradients:
                # Not all that a function computes need have a gradient.
                with suppress(Exception):
                    gradient = jax.make_jaxpr(partial(_gradients, self._function))
                    backward = Trace(gradient(*self._function.arguments(self.inputs)))
        return probe, _Reference(forward, backward)

    @contextmanager
    def _pinned_settings(self) -> Iterator[None]:
        """These change a trace too, but for every batch alike."""
        with jax.enable_x64(self._settings[0]), jax.default_matmul_precision(self._settings[1]):
            yield


class FirstTrace:
    """Tells whether a function still computes what it did when it was first asked about."""

    def __init__(self) -> None:
        self._first: tuple[Any, Trace] | None = None

    def has_changed(self, function: Callable[..., Any], *arguments: Any) -> bool:
        """It traces `function` on the shapes of the `arguments` that it was first given."""
        given = self._first[0] if self._first else jax.eval_shape(lambda: arguments)
        with _generation(object()):
            trace = Trace(jax.make_jaxpr(partial(function))(*given))
        self._first = self._first or (given, trace)
        return self._first[1].changes(trace) != []


def _settings() -> tuple[bool, Any]:
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision


def _gradients(function: Function, weights: Any, inputs: Any, *rest: Any) -> Any:
    def total(weights: Any, inputs: Any) -> jax.Array:
        return jnp.real(function(True, weights, inputs, *rest).output).astype(float).sum()

    found = jax.tree.leaves(jax.grad(total, (0, 1), allow_int=True)(weights, inputs))
    return [each for each in found if each.dtype != jax.dtypes.float0]


def _is_among(constant: Constant, numbers: Sequence[float]) -> bool:
    value = constant.value
    is_key = jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return not is_key and bool(np.isin(np.asarray(value), numbers).all())
