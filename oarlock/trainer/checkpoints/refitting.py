"""A stored Optax state, for a script with another rate or for another version of Optax."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.parameters.checkpoints import Saved
from oarlock.trainer.checkpoints.contents import raw, state_prefix
from oarlock.trainer.rules.optax import OptaxRule
from oarlock.trainer.session import Session


def injected_settings(session: Session) -> dict[str, Any]:
    """What the script gave `inject_hyperparams`, by the names of the arrays that hold it."""
    return {
        state_prefix(at) + name: value
        for at, rule in enumerate(session.rules)
        if isinstance(rule.unwrapped, OptaxRule)
        for name, value in rule.unwrapped.injected.items()
    }


def refitted(
    saved: Saved, session: Session, stage: Mapping[str, Any] | None, *, upgraded: bool
) -> Saved:
    """`stage` is the run's latest, if the checkpoint tells it."""
    arrays = dict(saved.arrays)
    for at, (rule, state) in enumerate(
        zip(session.rules, session.get_state().opt_states, strict=True)
    ):
        if not (stage and isinstance(rule.unwrapped, OptaxRule)):
            continue
        ours, prefix = rule.named_state(state), state_prefix(at)
        theirs = {name: arrays.pop(prefix + name) for name in stage["states"][at]}
        updates = saved.run["updates"] // session.parts[at].every
        theirs = _with_schedules_counts(ours, theirs, updates)
        if upgraded and ours.keys() != theirs.keys():
            theirs = _by_position(ours, theirs) or _by_name(ours, theirs, saved)
        arrays |= {prefix + name: each for name, each in theirs.items()}
    for name, value in injected_settings(session).items():
        if name in arrays and (not stage or stage["injected"].get(name) != value):
            arrays[name] = np.array(value, arrays[name].dtype)
    return replace(saved, arrays=arrays)


def _with_schedules_counts(
    ours: Mapping[str, Any], theirs: dict[str, Any], updates: int
) -> dict[str, Any]:
    """A schedule counts the updates, and a constant rate does not."""
    others = ours.keys() ^ theirs.keys()
    if not all(name.rpartition("/")[2] == "count" for name in others):
        return theirs
    # Inside MultiSteps, the number of updates is that of its own.
    own = [each for name, each in theirs.items() if name.endswith("gradient_step")]
    return {name: theirs.get(name, np.int32(own[0] if own else updates)) for name in ours}


def _by_position(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any] | None:
    is_alike = [raw(it).shape for it in ours.values()] == [it.shape for it in theirs.values()]
    return dict(zip(ours, theirs.values(), strict=True)) if is_alike else None


def _by_name(ours: Mapping[str, Any], theirs: Mapping[str, Any], saved: Saved) -> dict[str, Any]:
    if new := [name for name in ours if name not in theirs]:
        warnings.warn(
            f"{saved.path} is from other versions of JAX or Optax, and has no optimizer state "
            f"{new[0]!r}{f' nor {len(new) - 1} more' * (len(new) > 1)}. That starts afresh.",
            stacklevel=1,
        )
    return {
        name: theirs[name] if name in theirs else np.array(raw(it)) for name, it in ours.items()
    }
