"""The containers that a module takes and gives. Neither library's pytrees know all of them."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a structure had its array number `index`."""

    index: int


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists, tuples, dicts and dataclasses, with `function` of all else."""
    if (children := _children(value)) is None:
        return function(value)
    children = {key: mapped(function, each) for key, each in children.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(list(children.values()))
    # A constructor may check for tensors, so the copy gets its entries afterwards.
    rebuilt = copy.copy(value)
    for key, each in children.items():
        if isinstance(value, MutableMapping):
            rebuilt[key] = each
        else:
            object.__setattr__(rebuilt, key, each)
    return rebuilt


def split(value: Any, is_taken: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """The structure with a Slot for each leaf that is taken, and those leaves."""
    numbers: dict[int, int] = {}
    taken: list[Any] = []

    def slot(leaf: Any) -> Any:
        if not is_taken(leaf):
            return leaf
        # Attention layers ask whether `query is key`.
        if id(leaf) not in numbers:
            numbers[id(leaf)] = len(taken)
            taken.append(leaf)
        return Slot(numbers[id(leaf)])

    return mapped(slot, value), taken


def joined(structure: Any, leaves: Sequence[Any]) -> Any:
    """The reverse of `split`."""
    return mapped(lambda leaf: leaves[leaf.index] if isinstance(leaf, Slot) else leaf, structure)


def signature(value: Any) -> tuple[Any, ...]:
    """Equal for structures that a module cannot tell apart."""
    if (children := _children(value)) is None:
        return type(value), value if isinstance(value, Hashable) else repr(value)
    return type(value), *((key, signature(each)) for key, each in children.items())


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, Slot | type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None
