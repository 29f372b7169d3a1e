"""The random generators that readers draw from, whose states a checkpoint keeps."""

import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

States = dict[str, Any]


def random_state(own: Sequence[Any] = ()) -> States:
    """Those of Python, NumPy and, once imported, torch; and a loader's `own` torch generators."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return states | _states_of_torch(own)


class Watch:
    """Gives `random_state` again and again, at little cost while nothing draws.

    Copying a state is slow, and comparing the memory of the object that holds it is not.
    """

    def __init__(self, own: Sequence[Any]) -> None:
        self._own = own
        self._python: Any = random.getstate.__self__  # type: ignore[attr-defined]
        # It holds the second of a pair of normal numbers.
        self._numpy: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
        self._seen: tuple[object, object] = None, None
        self._states: States = {}

    def __call__(self) -> States:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        numpy = (_memory(bits), _memory(self._numpy)) if type(bits) is np.random.MT19937 else None
        python = _memory(self._python), self._python.gauss_next
        if python != self._seen[0]:
            self._states["python"] = random.getstate()
        if numpy is None or numpy != self._seen[1]:
            self._states["numpy"] = np.random.get_state(legacy=False)
        self._seen = python, numpy
        return self._states | _states_of_torch(self._own)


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


def _memory(generator: object) -> bytes:
    """The fields of an object that is written in C, without its count of references."""
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)


def _states_of_torch(own: Sequence[Any]) -> States:
    return {name: each.get_state().numpy() for name, each in _of_torch(own).items()}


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
