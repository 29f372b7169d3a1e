"""The random generators that readers draw from, whose states a checkpoint keeps."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

States = dict[str, Any]


def random_state(own: Sequence[Any] = ()) -> States:
    """Those of Python, NumPy and, once imported, torch; and a loader's `own` torch generators."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return states | {name: each.get_state().numpy() for name, each in _of_torch(own).items()}


def set_random_state(states: States, own: Sequence[Any] = ()) -> None:
    """Set those generators that `states` has."""
    if "python" in states:
        random.setstate(states["python"])
    kind = np.random.get_state(legacy=False)["bit_generator"]
    if "numpy" in states and states["numpy"]["bit_generator"] == kind:
        np.random.set_state(states["numpy"])
    for name, generator in _of_torch(own).items():
        if name in states:
            generator.set_state(sys.modules["torch"].tensor(states[name]))


def drawn_since(states: States) -> list[str]:
    """The global generators that have moved on from `states`."""
    return [k for k, now in random_state().items() if k in states and not _same(now, states[k])]


def _of_torch(own: Sequence[Any]) -> dict[str, Any]:
    shared = getattr(sys.modules.get("torch"), "default_generator", None)
    numbered = {f"torch {at}": each for at, each in enumerate(own)}
    return numbered if shared is None else {"torch": shared, **numbered}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)
