"""Finding the first step that was not finite, and what was at fault.

A step ends its report with a flag, so noticing costs no transfer of its own. The rest of this runs
only once that flag is up.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.compiler.values import Value
from oarlock.topology.inputs.ragged import SparseRows, along
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Reports
from oarlock.trainer.rules.base import Arrays, state_arrays
from oarlock.trainer.step.gradient import Step


class Dispatch(Protocol):
    """Steps that were sent to the device together.

    Attributes:
        first: The number of the first.
        used: How many of them count.
        patience: How many steps may be taken after the first before they are checked.
    """

    first: int
    used: int
    patience: int

    def first_bad(self) -> int | None:
        """How many steps come before one that is not finite. This waits for the device."""

    def evidence(self, offset: int) -> tuple[HostBatch | None, Any]:
        """A step's batch, if it had one, and its flags as `Step` returns them."""


class SingleStep:
    """A step that changes nothing if it is not finite, since it keeps no state to go back to."""

    used = 1
    # Enough to keep the device busy. Each unchecked step holds on to its batch.
    patience = 4

    def __init__(
        self, first: int, fed: HostBatch | None, reports: Reports, finite: jax.Array
    ) -> None:
        self.first = first
        self._evidence = fed, finite
        self._reports = reports

    def first_bad(self) -> int | None:
        return 0 if self._reports.fetch()[0][-1] else None

    def evidence(self, offset: int) -> tuple[HostBatch | None, Any]:
        return self._evidence


def blame(
    step: Step,
    weights: tuple[Arrays, Arrays],
    state: Any,
    number: int,
    fed: HostBatch | None,
    finite: Any,
) -> str:
    """Say what went wrong in a step, given the changed and frozen weights from before it."""
    arguments = *weights, fed and fed.arrays, np.uint32(number)
    cost_is_finite, *flags = np.asarray(finite).tolist()
    before = zip((*step.changed, *step.frozen), (*weights[0], *weights[1]), strict=True)
    if name := _first_bad((name, not np.isnan(value).any()) for name, value in before):
        return f"parameter {name!r} held NaN already"
    if not cost_is_finite:
        layers = step.placement.jit(partial(_finite_layers, step), batch=2)(*arguments)
        name = _first_bad((name, layers.get(name, True)) for name in step.graph.vertices)
        if name in step.graph.inputs:
            return f"the cost is not finite, because field {name!r} of the batch is not"
        return f"the cost is not finite, from layer {name or next(iter(step.graph.costs))!r} on"
    gradients = zip(step.trained, step.gradients(*arguments)[0], strict=True) if fed else ()
    # Gradients flow from the last layer to the first, so the last bad one is nearest the cause.
    if name := _first_bad([(name, np.isfinite(each).all()) for name, each in gradients][::-1]):
        return f"the gradient of parameter {name!r} is not finite"
    if name := _first_bad(zip(step.changed, flags, strict=False)):
        return f"the new value of parameter {name!r} is not finite"
    names = state_arrays(state, step.trained)
    name = _first_bad(zip(names, flags[len(step.changed) :], strict=False))
    return f"the optimizer's state {name!r} is not finite"


def _first_bad(flags: Iterable[tuple[str, Any]]) -> str | None:
    return next((name for name, finite in flags if not finite), None)


def _finite_layers(step: Step, *arguments: Any) -> dict[str, jax.Array]:
    return {name: _is_finite(value) for name, value in step.forward(*arguments).values.items()}


def _is_finite(value: Value) -> jax.Array:
    if isinstance(value.data, SparseRows):
        return jnp.isfinite(value.data.values).all()
    finite = jnp.isfinite(value.data)
    return (finite | ~along(value.valid, finite)).all() if value.levels else finite.all()
