"""Telling whether two masks are the same, as in `value[g > 0] -= g[g > 0]`."""

from collections.abc import Hashable, Sequence
from typing import Any

from oarlock.trainer.rules.equations.tape import Node, Outside, Ref


def mask_number(
    node: Node, mask: Ref, numbers: Sequence[Any], arrays: Sequence[Any], known: dict[Hashable, int]
) -> int:
    """A number that two arrays of one recording share only if their values are sure to be equal.

    They are if the same operations made them from the same values, and no write came between.
    `known` keeps the numbers from one call to the next.
    """
    calls = node.calls()
    origins: list[Hashable] = list(range(len(node.infos) - len(calls)))
    last_write: dict[int, int] = {}
    outside = {False: iter(numbers), True: iter(arrays)}

    def identify(arg: Any) -> Any:
        if isinstance(arg, Ref):
            state = origins[arg.slot], last_write.get(node.infos[arg.slot].root)
            return Ref, known.setdefault(state, len(known))
        if isinstance(arg, Outside):
            value = next(outside[arg.is_array])
            return arg, value.tobytes() if arg.is_array else repr(value)
        return arg

    for call in calls:
        args = tuple(map(identify, call.args))
        kwargs = tuple((name, identify(arg)) for name, arg in call.kwargs)
        if call.target is not None:
            last_write[node.infos[call.target.slot].root] = len(origins)
        origins.append((call.operation, args, kwargs))
    number: int = identify(mask)[1]
    return number
