"""Saying which batch a step failed on, and how large it was."""

import jax

from oarlock.base.errors import OutOfMemoryError
from oarlock.base.memory import amount
from oarlock.topology.inputs.ragged import Packed
from oarlock.trainer.data.feeder import HostBatch

_NO_MEMORY = "RESOURCE_EXHAUSTED: "
_KEPT = "The weights and the optimizer are as they were before that batch."
_LOST = "The step was updating the weights and the optimizer in place, so both are lost."


def located(
    error: Exception, place: str, batch: HostBatch | None, *, is_lost: bool = False
) -> Exception:
    """The error to raise for a step that did not count. The user's own keep their type."""
    outcome = _LOST if is_lost else _KEPT
    if batch is not None:
        place += f", which has {_size(batch)}"
    if isinstance(error, jax.errors.JaxRuntimeError) and str(error).startswith(_NO_MEMORY):
        cause, error = error, OutOfMemoryError(str(error).removeprefix(_NO_MEMORY))
        error.__cause__ = cause
    if isinstance(error, OutOfMemoryError):
        way_out = "Use shorter samples, or smaller batches with accumulate=."
        error.args = (f"Training ran out of memory in {place}. {error} {outcome} {way_out}",)
    else:
        error.add_note(f"This was raised in {place}. {outcome}")
    return error


def _size(batch: HostBatch) -> str:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(list(batch.arrays)))
    levels = [each.levels[-1] for each in batch.arrays if isinstance(each, Packed)]
    lengths = f", padded to {max(it.longest for it in levels):,} steps" if levels else ""
    return f"{batch.size:,} sample{'s' * (batch.size != 1)}{lengths} ({amount(size)})"
