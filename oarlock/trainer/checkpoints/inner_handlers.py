"""The ready-made handlers that the user's own handlers call, whose state a checkpoint holds too.

They are looked for before the run starts, since that is when a resume must put their state back.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.base.leniency import LENIENT
from oarlock.trainer.checkpoints.stateful import ReadyMade, Stateful

# A handler may refer to the whole data set, or to a library. What is missed so is refused.
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 20_000, 100, 8
_NOT_USERS = frozenset({"abc", "builtins", "jax", "jaxlib", "numpy", "oarlock", "torch"})


class InnerHandlers:
    """Those of one `train()` call.

    Args:
        owners: What `train()` was given.
        listed: Those of the owners that have a state.

    Attributes:
        found: All that the owners refer to, by names such as "History at report.history".
    """

    def __init__(self, owners: Sequence[object], listed: Collection[Stateful]) -> None:
        self._listed = listed
        self._known = {id(it): it for each in listed for it in with_wrapped(each)}
        self._used: set[int] = set()
        self.found: dict[str, Any] = {}
        for path, each in _reachable(owners):
            if each._has_own_state and id(each) not in self._known:
                name = f"{getattr(each, '_state_name', type(each).__name__)} at {path}"
                while name in self.found:
                    name += "'"
                self.found[name] = each
                self._known |= {id(it): it for it in with_wrapped(each)}

    def in_use(self) -> dict[str, Stateful]:
        """Those that this run has called. Another may belong to another run."""
        return {
            name: each
            for name, each in self.found.items()
            if not self._used.isdisjoint(map(id, with_wrapped(each)))
        }

    def note(self, handler: object) -> None:
        """Count a handler as part of this run, and refuse one that a resume could not find."""
        if id(handler) in self._used:
            return
        if id(handler) not in self._known and not (LENIENT.get() or self._is_kept(handler)):
            raise ArgumentError(
                f"{getattr(handler, '_state_name', type(handler).__name__)} was called by another "
                "handler, but was not to be found when train() began, so a resume would lose its "
                "state. Make it before the call, and put it in the event_handler list or hold it "
                "in a variable that your handler uses."
            )
        self._known[id(handler)] = handler
        self._used.add(id(handler))

    def _is_kept(self, handler: object) -> bool:
        """Whether an object with a `state_dict` of the user's holds it, and so answers for it."""
        owners = [with_wrapped(each)[-1] for each in self._listed]
        users = [each for each in owners if not isinstance(each, ReadyMade)]
        return any(each is handler for _, each in _reachable(users))


def with_wrapped(handler: Any) -> list[Any]:
    """It, and the handlers behind it whose state is part of its own."""
    inner = handler._owner if isinstance(handler, ReadyMade) else None
    return [handler, *([] if inner is None else with_wrapped(inner))]


def _reachable(roots: Sequence[object]) -> Iterator[tuple[str, Any]]:
    """Breadth first, each with the names that lead to it."""
    pending = deque((str(getattr(it, "__name__", type(it).__name__)), it, 0) for it in roots)
    seen = {id(each): each for each in roots}
    while pending:
        path, value, depth = pending.popleft()
        if issubclass(type(value), ReadyMade):
            yield path, value
        if depth < _DEEPEST and len(seen) < _MOST_OBJECTS:
            for step, each in _referents(value):
                if id(each) not in seen:
                    seen[id(each)] = each
                    pending.append((path + step, each, depth + 1))


def _referents(value: Any) -> Iterator[tuple[str, Any]]:
    """This goes by types and plain dicts, and so runs no code of the user's."""
    kind = type(value)
    if kind is FunctionType:
        yield from _variables(value)
    elif kind is MethodType:
        yield from (("", value.__self__), ("", value.__func__))
    elif kind is partial:
        yield from (("", value.func), (".args", value.args), ("", value.keywords))
    elif issubclass(kind, dict):
        for at, (key, each) in enumerate(list(islice(dict.items(value), _MOST_ITEMS))):
            yield f"[{key if type(key) is str else at}]", each
    elif issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        yield from ((f"[{at}]", each) for at, each in enumerate(islice(items, _MOST_ITEMS)))
    elif not issubclass(kind, ModuleType | type):
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    users = [it for it in kind.__mro__ if _is_the_users(it)]
    if not (users or issubclass(kind, ReadyMade)):
        return
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        own = {}
    for name, each in (item for owner in users for item in list(vars(owner).items())):
        # `on` as a method's decorator gives each instance a filter of its own.
        bind = issubclass(type(each), ReadyMade) and getattr(each, "__get__", None)
        yield f".{name}", bind(value) if bind else each
    yield from ((f".{name}", each) for name, each in own.items())


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".{name}", cell.cell_contents
        except ValueError:
            continue
    yield from ((".defaults", function.__defaults__), ("", function.__kwdefaults__))
    if not _is_the_users(function):
        return
    names = dict.fromkeys(_names(code))
    for name in names:
        yield f".{name}", (found := function.__globals__.get(name))
        if type(found) is ModuleType:
            yield from ((f".{name}.{it}", vars(found).get(it)) for it in names)


def _is_the_users(defined: type | FunctionType) -> bool:
    return str(getattr(defined, "__module__", "")).partition(".")[0] not in _NOT_USERS


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
