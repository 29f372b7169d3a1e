"""What the step needs of any way to update weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import jax

from oarlock.proto import ParameterConfig

Arrays = list[jax.Array]

Fetch = Callable[[], tuple[Arrays, Arrays, Any]]
"""Computes a batch's values, gradients and state outside the step, for work on the host."""


class RowRule(Enum):
    """How a parameter's update relates to its rows."""

    NEEDS_WHOLE = auto()
    BY_ELEMENT = auto()
    """Any rows can be updated without the others."""
    SKIPS_ZEROS = auto()
    """Besides, an element whose gradient is zero stays as it is, and so does its state."""
    LINEAR = auto()
    """Besides, the change is the gradient times a number and the state stays, so it adds up."""


class Program(Protocol):
    """The update's part of the step. It is hashable, and equal programs share one compile."""

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, numbers: jax.Array, arrays: Any
    ) -> tuple[Arrays, Any]:
        """The new values and state, as a pure JAX function."""

    def row_rule(self, at: int) -> RowRule:
        """For the parameter at this position. All but NEEDS_WHOLE need a state that is a list."""


def reads_objective(program: Program) -> bool:
    """Whether it takes, as its `arrays`, the value that training minimises and that as a function
    of `values`. The function is None where several batches make an update.
    """
    return getattr(program, "reads_objective", False)


def ignores_state(program: Program) -> bool:
    """Whether it can be given an empty list for each parameter in place of the state."""
    return getattr(program, "ignores_state", False)


class Compiled(NamedTuple):
    """Run `program` inside the step, with these run-time arguments."""

    program: Program
    numbers: tuple[float, ...] = ()
    arrays: tuple[Any, ...] = ()


class Computed(NamedTuple):
    """The host has already worked out this batch's update."""

    values: Arrays
    state: Any


class Update(ABC):
    """The update of one model's trainable parameters, which come in the order of `configs`.

    Attributes:
        reads_config: It applies each parameter's decay and rate multiplier itself.
        keeps_state_types: Its state always has the same structure, shapes and dtypes.
    """

    reads_config = False
    keeps_state_types = True

    def __init__(self, configs: Sequence[ParameterConfig]) -> None:
        self.configs = configs

    @property
    def learning_rate(self) -> Any:
        """A built-in rule's rate or schedule, as it is set now. Other updates have None."""
        return None

    def note_batch(self, number: int, size: int, pass_number: int) -> None:  # noqa: B027
        """Learn of the next batch, before `plan`. Its number and its pass go on across calls."""

    @abstractmethod
    def initial_state(self, values: Arrays) -> Any:
        """A pytree of arrays that share memory with nothing else."""

    @abstractmethod
    def plan(self, step: int, fetch: Fetch) -> Compiled | Computed:
        """Decide this batch's update. It is called once a batch, and changes no weight or state."""

    def guess(self, step: int, latest: Compiled) -> Compiled:
        """The likely plan of a later step, without running any of the user's code."""
        return latest

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds each `train()` call."""
        yield

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the arrays of the state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""


def state_arrays(state: Any, parameters: Sequence[str]) -> dict[str, Any]:
    """The leaves of an update's state, in order, under names that checkpoints store."""
    if isinstance(state, list):
        slots = zip(parameters, state, strict=True)
        return {f"{name}[{at}]": each for name, arrays in slots for at, each in enumerate(arrays)}
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
