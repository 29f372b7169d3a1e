"""Finding what was at fault in a step that was not finite.

A step ends its report with a flag, so noticing costs no transfer of its own. Only once that flag is
up is the step run again, from the state before it, to look at each array.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.compiler.values import Value
from oarlock.topology.inputs.ragged import SparseRows, along
from oarlock.trainer.rules.base import Arrays, Hyper, Rule
from oarlock.trainer.session import Session
from oarlock.trainer.step.guard import Checked, checked
from oarlock.trainer.step.loss import Loss
from oarlock.trainer.step.program import Program
from oarlock.trainer.step.state import Batch, TrainState


class _Flags(NamedTuple):
    """Whether each array of one objective's stage is finite."""

    layers: dict[str, Any]
    gradients: Arrays
    results: Checked


def blame(session: Session, weights: Arrays, run: Callable[[Any], Any]) -> str:
    """Say what went wrong.

    Args:
        weights: All of them, from before the step.
        run: Calls a function of the step's program, state, frozen weights, batch and hyper.
    """
    readable = session.options.placement.readable

    def holding(test: Callable[[Any], Any], names: Iterable[str]) -> str | None:
        inexact = (name for name in names if jnp.issubdtype(weights[name].dtype, jnp.inexact))
        return next((n for n in inexact if test(np.asarray(readable(weights[n]))).any()), None)

    if name := holding(np.isnan, session.trained):
        return f"parameter {name!r} held NaN already"
    if name := holding(lambda each: ~np.isfinite(each), session.buffers):
        return f"parameter {name!r} held NaN or an infinity already"
    stages = jax.device_get(run(_flags))
    for part, rule, flags in zip(session.parts, session.rules, stages, strict=True):
        if cause := _cause(part.loss, rule, flags):
            if name := holding(np.isnan, session.frozen):
                cause += f", and the frozen parameter {name!r} holds NaN"
            is_one = len(session.parts) == 1
            return cause if is_one else f"in the objective {part.loss.costs[0]!r}, {cause}"
    return "a result is not finite"


def _cause(loss: Loss, rule: Rule, flags: _Flags) -> str | None:
    graph, results = loss.graph, flags.results
    if not all(jax.tree.leaves(results.costs)):
        name = _first_bad((name, flags.layers.get(name, True)) for name in graph.vertices)
        if name in graph.inputs:
            return f"the cost is not finite, because field {name!r} of the batch is not"
        return f"the cost is not finite, from layer {name or loss.costs[0]!r} on"
    # Gradients flow from the last layer to the first, so the last bad one is nearest the cause.
    if name := _first_bad((name, flags.gradients.get(name, True)) for name in loss.trained[::-1]):
        return f"the gradient of parameter {name!r} is not finite"
    finite = {name: it and results.rests.get(name, True) for name, it in results.weights.items()}
    if name := _first_bad((name, finite[name]) for name in (*loss.trained, *graph.state)):
        return f"the new value of parameter {name!r} is not finite"
    if name := _first_bad(rule.named_state(results.opt_states[loss.index]).items()):
        return f"the optimizer's state {name!r} is not finite"
    return None


def _first_bad(flags: Iterable[tuple[str, Any]]) -> str | None:
    return next((name for name, finite in flags if not finite), None)


def _flags(
    program: Program, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper
) -> list[_Flags]:
    found = []
    proposals = program.proposals(state, frozen, batch, hyper)
    for stage, (before, proposal) in zip(program.stages, proposals, strict=True):
        loss = stage.loss
        values = loss.forward({}, before, frozen, loss.fields(batch)).values if batch else {}
        arrays = jax.tree.map(_is_finite, (proposal.gradients, checked(before, proposal)))
        found.append(_Flags({name: _holds_finite(it) for name, it in values.items()}, *arrays))
    return found


def _is_finite(array: Any) -> Any:
    array = jnp.asarray(array)
    return jnp.isfinite(array).all() if jnp.issubdtype(array.dtype, jnp.inexact) else True


def _holds_finite(value: Value) -> jax.Array:
    if isinstance(value.data, SparseRows):
        return jnp.isfinite(value.data.values).all()
    finite = jnp.isfinite(value.data)
    return (finite | ~along(value.valid, finite)).all() if value.levels else finite.all()
