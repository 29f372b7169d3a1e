"""A user's function in the one form that layers call."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.rewrite import is_safe_in_loop, used_inputs
from oarlock.base.checks import describe
from oarlock.base.collector import collection_paused
from oarlock.base.errors import ArgumentError, ConfigError, OarlockError
from oarlock.proto.shapes import Shape
from oarlock.topology.functions.parts import Parts
from oarlock.topology.functions.trees import Tree
from oarlock.topology.functions.weighting import Weighted, as_real

PROBED_ROWS = 24
"""The size of the batch that a function is first traced on. It can be split in many ways."""

PROBED_STEPS = 16
"""The length of that batch's sequences."""

Filler = Callable[[Callable[[str], Any]], Any]
"""Makes a model, with a function that reads one leaf's NumPy array by its name."""


def shaped(shape: Shape, dtype: Any) -> Any:
    """A stand-in for an array, to trace a function on."""
    stand_in: Any = jax.ShapeDtypeStruct
    return stand_in(shape, dtype)


class Padded(NamedTuple):
    """A sequence field of a batch: [samples, steps, ...] with zeros after each sample's end, and
    [samples, steps] booleans that are true at the real steps.
    """

    values: Any
    mask: Any


class Given(NamedTuple):
    """What a function is called with. `params` and `state` are the user's own pytrees.

    `frozen` has the names of those of their leaves that the trainer has frozen. In a call that
    `is_probe`, an adapter may raise `TraceAgain`.
    """

    params: Any
    state: Any
    inputs: Any
    training: bool
    key: jax.Array
    frozen: frozenset[str] = frozenset()
    step: Any = 0
    is_probe: bool = False


class TraceAgain(BaseException):
    """An adapter has learned how to call its model, and this trace holds its failed attempts."""


class Written(NamedTuple):
    """In place of the next state, where a call has also assigned to the parameters `names`."""

    state: Any
    params: Any
    names: Collection[str]


class Result(NamedTuple):
    """What a function returned, checked. `state` and `written` are in the pool's form.

    A cost and each metric are one column, or if they are weighted the two of `Weighted.by_row`.
    """

    output: Any
    metrics: dict[str, Any]
    state: dict[str, Any]
    written: dict[str, Any]


class Probe(NamedTuple):
    """What tracing a function showed.

    Attributes:
        inputs: The shapes that it was given.
        traced: Its jaxpr.
        result: Its result, as shapes.
        reads: Its inputs, with a boolean for each array: whether the output depends on it.
    """

    inputs: Any
    traced: Any
    result: Result
    reads: Any
    draws: bool
    safe_in_loop: bool


class Callee:
    """A function whose arguments after the positional ones are filled in by name."""

    def __init__(
        self, function: Any, role: str, positional: Sequence[str], offered: Collection[str]
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"{role} must be a function, got {describe(function)}.")
        self._function = function
        self.subject = f"The function {getattr(function, '__name__', type(function).__name__)!r}"
        self.keywords: list[str] = []
        try:
            signature = inspect.signature(function)
        except ValueError:
            return  # Some built-in functions have no signature.
        fixed = function.keywords if isinstance(function, partial) else {}
        try:
            taken = {*signature.bind_partial(*positional).arguments, *fixed}
            self.keywords = [k for k in offered if k in signature.parameters and k not in taken]
            if "step" in self.keywords and not self._means_step(signature.parameters["step"]):
                self.keywords.remove("step")
            signature.bind(*positional, **dict.fromkeys(self.keywords))
        except TypeError:
            raise ArgumentError(
                f"{role} must take ({', '.join(positional)}), and may take {', '.join(offered)} by "
                f"name, but its arguments are {signature}."
            ) from None

    def _means_step(self, argument: inspect.Parameter) -> bool:
        """An argument such as `step=1e-3` is a setting, and not the number of the training step."""
        default = argument.default
        if type(default) is int and default:
            raise ConfigError(
                f"{self.subject} has the argument step={default}, which may be a setting or the "
                "training step. For a setting, rename it. For the step, leave out the default."
            )
        return default is None or default is argument.empty or _is_zero(default)

    def __call__(self, *positional: Any, **offered: Any) -> Any:
        return self._function(*positional, **{name: offered[name] for name in self.keywords})

    def require_state(self) -> None:
        """Refuse a function that would never see the state that it was given."""
        if "state" not in self.keywords:
            raise ArgumentError(
                f"{self.subject} was given a state, but has no argument named state. Add one, and "
                "return (result, next_state)."
            )

    def with_state(self, returned: Any) -> tuple[Any, Any]:
        """The two parts of what a function with state returns."""
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise ConfigError(
                f"{self.subject} has a state, so it must return (result, next_state), but returned "
                f"{describe(returned)}."
            )
        return returned


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and not value


@dataclass(frozen=True, eq=False)
class Function:
    """It is equal to itself alone, since no one can tell whether two closures compute the same.

    Attributes:
        subject: How an error message starts.
        call: Gives the user's result, and the next state or else None.
        is_cost: The result is a cost for each row, or those and a dict of metrics.
        give_back: Makes what the user gets after training, from the params and the state.
        has_padding: Its rows are the steps of sequences, and the last of them are padding.
        filled: In place of `give_back`, for a model that is too large to copy as a whole.
    """

    subject: str
    call: Callable[[Given], tuple[Any, Any]]
    params: Tree
    state: Tree
    is_cost: bool
    give_back: Callable[[Any, Any], Any]
    parts: Parts = field(default_factory=Parts)
    has_padding: bool = False
    filled: Filler | None = None

    def __call__(
        self,
        training: bool,
        weights: Mapping[str, Any],
        inputs: Any,
        key: jax.Array,
        step: jax.Array,
        *,
        frozen: frozenset[str] = frozenset(),
        is_probe: bool = False,
    ) -> Result:
        rows = len(jax.tree.leaves(inputs)[0])
        given = Given(self.params.build(weights), self.state.build(weights), inputs, training, key)
        output, state = self.call(given._replace(frozen=frozen, step=step, is_probe=is_probe))
        written = {}
        if isinstance(state, Written):
            state, written = state.state, self._written(state, weights)
        metrics = {}
        if self.is_cost:
            if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping):
                output, named = output
                metrics = {name: self._metric(name, named[name], rows) for name in named}
            output = self._columns("cost", output, rows)
        kept = self.state.stored(state, self.subject) if training and state is not None else {}
        return Result(output, metrics, kept, written)

    def _written(self, written: Written, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A half-precision value that is as it was keeps the further digits of its master."""
        before = self.params.stored(self.params.build(weights), self.subject)
        after = self.params.stored(written.params, self.subject)
        return {
            name: jnp.where(after[name] == before[name], weights[name], after[name])
            for name in written.names
        }

    def arguments(self, inputs: Any) -> tuple[Any, ...]:
        """The shapes of a call's arguments after `training`."""
        weights = {
            name: shaped(shape, tree.dtypes[name])
            for tree in (self.params, self.state)
            for name, shape in tree.shapes.items()
        }
        return weights, inputs, jax.eval_shape(jax.random.key, 0), shaped((), jnp.int32)

    def probe(self, inputs: Any, training: bool = True) -> Probe:
        """Trace it on the shapes `inputs`, which computes nothing."""
        arguments = self.arguments(inputs)
        try:
            with collection_paused():
                trace = jax.make_jaxpr(partial(self, training, is_probe=True), return_shape=True)
                traced, result = trace(*arguments)
        except TraceAgain:
            return self.probe(inputs, training)
        except Exception as error:
            if not isinstance(error, OarlockError):
                error.add_note(
                    f"{self.subject} was being traced on a batch of {PROBED_ROWS}, to learn its "
                    "shapes. It must work under jax.jit, and on a batch of any size."
                )
            raise
        used = used_inputs(traced, [True] * len(jax.tree.leaves(result)))
        _, reads, draws, _ = jax.tree.unflatten(jax.tree.structure(arguments), used)
        return Probe(inputs, traced, result, reads, draws, is_safe_in_loop(traced))

    def _metric(self, name: str, value: Any, rows: int) -> jax.Array:
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            value = jnp.broadcast_to(value, (rows,))
        return self._columns(f"metric {name!r}", value, rows)

    def _columns(self, what: str, value: Any, rows: int) -> jax.Array:
        if isinstance(value, Weighted):
            if self.has_padding and value.values.shape[:1] != (rows,):
                raise ConfigError(
                    f"{self.subject} gives its {what} in shape {value.values.shape}, but on "
                    f"sequences the first axis must be the rows, {rows} here, so that padding can "
                    "be left out."
                )
            return value.by_row(rows)
        shape = getattr(value, "shape", None)
        if shape in ((rows,), (rows, 1)) and not jnp.iscomplexobj(value):
            return as_real(value).reshape(rows, 1)
        found = "a single number" if shape == () else describe(value)
        if shape == ():
            way_out = (
                "Leave out the mean: oarlock takes it, and so weighs a short batch rightly. For a "
                "mean over tokens or pixels, return topology.weighted(values, weights)."
            )
        elif shape is None:
            way_out = 'To report metrics, return (costs, {"name": values}).'
        else:
            way_out = (
                "Look for unwanted broadcasting. Sum or average over the other axes, or return "
                "topology.weighted(values, weights)."
            )
        raise ConfigError(
            f"{self.subject} must give its {what} as one real number for each sample, shape "
            f"({rows},) here, but gave {found}. {way_out}"
        )
