"""What the step needs of any way to update weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from oarlock.proto import ParameterConfig

Arrays = list[jax.Array]


class Program(Protocol):
    """The update's part of the step. It is hashable, and equal programs share one compile."""

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, inputs: Any
    ) -> tuple[Arrays, Any]:
        """The new values and state, as a pure JAX function."""


class Compiled(NamedTuple):
    """Run `program` inside the step, with `inputs` as its run-time arguments."""

    program: Program
    inputs: Any


class Computed(NamedTuple):
    """The host has already worked out this batch's update."""

    values: Arrays
    state: Any


class Update(ABC):
    """The update of one model's trainable parameters, which come in the order of `configs`.

    Attributes:
        reads_config: It applies each parameter's decay and rate multiplier itself.
    """

    reads_config = False

    def __init__(self, configs: Sequence[ParameterConfig]) -> None:
        self.configs = configs

    @abstractmethod
    def initial_state(self, values: Arrays) -> Any:
        """A pytree of arrays that share memory with nothing else."""

    @abstractmethod
    def plan(
        self, step: int, state: Any, fetch: Callable[[], tuple[Arrays, Arrays]]
    ) -> Compiled | Computed:
        """Decide this batch's update, and leave `state` as it is.

        `fetch` computes the values and gradients outside the step, for work on the host.
        """
