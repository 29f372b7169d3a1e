"""Which handler each stored state belongs to, when handlers have come, gone or changed places."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

from oarlock.parameters.checkpoints import Saved
from oarlock.trainer.checkpoints.codec import decode
from oarlock.trainer.checkpoints.stateful import ReadyMade

_POSITION = re.compile(r" #\d+$|\[\d+\]|'+$")


def with_states_paired(saved: Saved, owners: Mapping[str, object]) -> Saved:
    """The checkpoint with each state under its owner's name in this run, or dropped with a warning.

    A name tells the class and the position. A state goes to the handler of that class that it
    fits best, and else to the one in its position.
    """
    left, pairs = dict(saved.run["states"]), []
    for stored, encoded in left.items():
        kind = _POSITION.sub("", stored)
        rivals = [name for name in owners if _POSITION.sub("", name) == kind]
        state = decode(encoded, saved.arrays) if rivals else None
        for name in rivals:
            owner = owners[name]
            fit = owner._fit(state) if isinstance(owner, ReadyMade) else 0
            if fit or name == stored:
                # What a handler only refers to may be another run's, so there the name counts.
                pairs.append((-fit, " at " in name and name != stored, name, stored))
    states = {}
    for *_, name, stored in sorted(pairs, key=lambda pair: pair[:2]):
        if name not in states and stored in left:
            states[name] = left.pop(stored)
    for name in left:
        warnings.warn(
            f"{saved.path} holds the state of {name}, but this run has no such handler.",
            stacklevel=1,
        )
    return replace(saved, run={**saved.run, "states": states})
