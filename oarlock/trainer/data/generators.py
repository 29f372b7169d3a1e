"""The random generators that readers draw from, whose states a checkpoint keeps."""

import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

States = dict[str, Any]

# The generator's 624 words, and its position among them.
_MT19937_BYTES = 625 * 4


def random_state(own: Sequence[Any] = ()) -> States:
    """Those of Python, NumPy and, once imported, torch; and a loader's `own` torch generators."""
    return _with_others(np.random.get_state(legacy=False), own)


class Watch:
    """Gives `random_state` again and again, without NumPy's slow copy while nothing draws."""

    def __init__(self, own: Sequence[Any]) -> None:
        self._own = own
        self._words: bytes | None = None
        self._numpy: Any = None

    def __call__(self) -> States:
        bits, words = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(bits) is np.random.MT19937:
            words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # Normal numbers are made in pairs, and taking the second leaves the words as they are.
        if words is None or words != self._words or self._numpy["has_gauss"]:
            self._words, self._numpy = words, np.random.get_state(legacy=False)
        return _with_others(self._numpy, self._own)


def set_random_state(states: States, own: Sequence[Any] = ()) -> None:
    """Set those generators that `states` has."""
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(map(int, words)), spare))
    kind = np.random.get_state(legacy=False)["bit_generator"]
    if "numpy" in states and states["numpy"]["bit_generator"] == kind:
        np.random.set_state(states["numpy"])
    for name, generator in _of_torch(own).items():
        if name in states:
            generator.set_state(sys.modules["torch"].tensor(states[name]))


def drawn_since(states: States) -> list[str]:
    """The global generators that have moved on from `states`."""
    return differing(states, random_state())


def differing(first: States, second: States) -> list[str]:
    """The generators that both have, in other states."""
    return [name for name, it in second.items() if name in first and not _same(it, first[name])]


def _with_others(of_numpy: Any, own: Sequence[Any]) -> States:
    states = {"python": random.getstate(), "numpy": of_numpy}
    return states | {name: each.get_state().numpy() for name, each in _of_torch(own).items()}


def _of_torch(own: Sequence[Any]) -> dict[str, Any]:
    shared = getattr(sys.modules.get("torch"), "default_generator", None)
    numbered = {f"torch {at}": each for at, each in enumerate(own)}
    return numbered if shared is None else {"torch": shared, **numbered}


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    return bool(first == second)
