"""The update by an Optax transformation. Optax itself is never imported."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from oarlock.proto import ParameterConfig
from oarlock.trainer.update import Arrays, Compiled, Fetch, RowRule, Update


@runtime_checkable
class Transformation(Protocol):
    """Optax's GradientTransformation."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class _OptaxProgram:
    update: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, numbers: jax.Array, arrays: Any
    ) -> tuple[Arrays, Any]:
        params = dict(zip(self.names, values, strict=True))
        changes, state = self.update(dict(zip(self.names, gradients, strict=True)), state, params)
        return [
            (value + changes[name]).astype(value.dtype) for name, value in params.items()
        ], state

    def row_rule(self, at: int) -> RowRule:
        return RowRule.NEEDS_WHOLE


class OptaxUpdate(Update):
    """The transformation sees a dict of the trainable parameters by name."""

    def __init__(self, configs: Sequence[ParameterConfig], transformation: Transformation) -> None:
        super().__init__(configs)
        self._init = transformation.init
        self._program = _OptaxProgram(transformation.update, tuple(each.name for each in configs))

    def initial_state(self, values: Arrays) -> Any:
        state = self._init(dict(zip(self._program.names, values, strict=True)))
        # The step donates every leaf, so none may be a weight, or appear twice.
        state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
        _, later = jax.eval_shape(self._program, values, values, state, None, None)
        self.keeps_state_types = _types(later) == _types(state)
        return state

    def plan(self, step: int, fetch: Fetch) -> Compiled:
        return Compiled(self._program)


def _types(state: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
