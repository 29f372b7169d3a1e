"""What the step needs of any way to update weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.proto import ParameterConfig

Arrays = dict[str, jax.Array]
"""By parameter name. JAX sorts the keys, so whatever depends on an order brings its own names."""


class RowRule(IntEnum):
    """How a parameter's update relates to its rows. Each member promises more than the last."""

    NEEDS_WHOLE = 0
    BY_ELEMENT = 1
    """Any rows can be updated without the others."""
    SKIPS_ZEROS = 2
    """An element whose gradient is zero stays as it is, and so does its state."""
    LINEAR = 3
    """The change is the gradient times a number and the state stays, so changes add up."""


class Hyper(NamedTuple):
    """An update's run-time arguments, so that a new learning rate compiles nothing."""

    numbers: Any
    arrays: tuple[Any, ...] = ()


class Cost(NamedTuple):
    """What training minimises, for a rule that looks at more than its gradient.

    Attributes:
        value: Its value at the current parameters.
        function: It as a function of the parameters, or None if several batches make the update.
    """

    value: jax.Array
    function: Callable[[Arrays], jax.Array] | None


class UpdateFn(ABC):
    """A rule's part of the step, as a pure JAX function. Equal ones share one compile."""

    @property
    def is_shareable(self) -> bool:
        """Whether another trainer may reuse its compile, since tracing it runs no user's code."""
        return False

    @property
    def ignores_state(self) -> bool:
        """Whether it can be given an empty list for each parameter in place of its state."""
        return False

    @abstractmethod
    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        """The new parameters and the new state."""

    def row_rule(self, name: str) -> RowRule:
        """For this parameter. All but NEEDS_WHOLE need a state of lists by parameter name."""
        return RowRule.NEEDS_WHOLE

    def for_zero_gradients(self) -> "UpdateFn":
        """One that gives the same if all gradients are zero, and may be quicker."""
        return self


class Update(NamedTuple):
    """The plan of one update: run `function` in the step, with these run-time arguments."""

    function: UpdateFn
    numbers: tuple[float, ...] = ()
    arrays: tuple[Any, ...] = ()


Fetch = Callable[[Update], tuple[Any, Any]]
"""Runs the step up to and including this update, and keeps nothing. It gives the rule's state from
before and from after. A rule that works on the host gets its gradients so: see `rules.host`."""


class Rule(ABC):
    """The way in which some parameters are updated: an equation, a built-in rule or Optax.

    Attributes:
        configs, names: The parameters that it updates.
        reads_config: It applies each parameter's decay and rate multiplier itself.
        keeps_state_types: Its state always has the same structure, shapes and dtypes.
        evaluates_cost: It calls the cost function itself, as a line search does.
        skips_nonfinite: It copes with gradients that are not finite, as `apply_if_finite` does.
        optimizers: The built-in rules that it is or calls, whose settings handlers may change.
    """

    reads_config = False
    keeps_state_types = True
    evaluates_cost = False
    skips_nonfinite = False
    optimizers: Sequence[object] = ()

    def __init__(self, configs: Sequence[ParameterConfig]) -> None:
        self.configs = configs
        self.names = tuple(each.name for each in configs)

    @property
    def unwrapped(self) -> "Rule":
        """The rule inside any wrappers."""
        return self

    @property
    def ignores_state(self) -> bool:
        """Whether, as it is set now, its updates neither read nor change its state."""
        return False

    @property
    def plans_purely(self) -> bool:
        """Whether, as it is now, a plan that is never used leaves no trace in it."""
        return False

    @property
    def learning_rate(self) -> Any:
        """A built-in rule's rate or schedule, as it is set now. Other rules have None."""
        return None

    def note_batch(self, step: int, size: int, pass_number: int) -> None:  # noqa: B027
        """Learn of the next batch, before `plan`. Its step and its pass go on across calls.

        A batch that is skipped comes once more, with the size 0.
        """

    @abstractmethod
    def init(self, params: Arrays) -> Any:
        """The first state: a pytree of arrays that share memory with nothing else."""

    @abstractmethod
    def plan(self, number: int, fetch: Fetch) -> Update:
        """Decide the update of this number, from 1. It changes no weight and no state."""

    @abstractmethod
    def predict(self, number: int) -> Update:
        """The likely plan of an update after the latest one. It runs none of the user's code."""

    def masks(self, state: Any) -> Arrays:
        """Given its first state: what to multiply some parameters by before the first step."""
        return {}

    def named_state(self, state: Any) -> dict[str, Any]:
        """The leaves of a state in their order, under the names that checkpoints store."""
        return {
            f"{name}[{at}]": each for name in sorted(state) for at, each in enumerate(state[name])
        }

    def adapt(self, params: Arrays, fits: Callable[[Any], bool]) -> Any:
        """For a checkpoint that the usual state does not fit: another that `fits`, or None."""
        return None

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds each `train()` call."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the arrays of the state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""


@dataclass(frozen=True)
class ByParameter(UpdateFn):
    """An update that treats each parameter alone, with a list of arrays for its state."""

    names: tuple[str, ...]

    @abstractmethod
    def updater(self, hyper: Hyper) -> Callable[..., Sequence[jax.Array]]:
        """`f(position, value, gradient, *slots)`, which gives the new value and the new slots.

        It is called for each parameter, in the order of `names`.
        """

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        update, new_params, new_state = self.updater(hyper), {}, {}
        for at, name in enumerate(self.names):
            value, *slots = update(at, params[name], gradients[name], *state[name])
            new_params[name], new_state[name] = value, slots
        return new_params, new_state


def zero_slots(value: jax.Array, count: int) -> list[jax.Array]:
    """So many arrays of zeros like a parameter, and in its shards."""
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        return [jnp.zeros_like(value) for _ in range(count)]
    return [jax.device_put(np.zeros(value.shape, value.dtype)) for _ in range(count)]
