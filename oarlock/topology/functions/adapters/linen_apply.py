"""Calling a Linen module's `apply` with the `rngs` and `mutable` that its own loop would pass.

A module does not list its random streams, nor what it sows or assigns. So each call is watched,
and made again if the module asked for something that it had not been given.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import jax

from oarlock.topology.functions.adapters.common import held_arguments, held_attributes
from oarlock.topology.functions.function import Given
from oarlock.topology.functions.parts import Parts, dotted
from oarlock.topology.functions.pins import earlier_traces

Path = tuple[str, ...]


class _Unequal:
    """A flag that `nn.jit` never sees twice, so that it reuses no trace and skips no watching.

    It would otherwise take a frozen module for one that is equal in all but its path.
    """

    _numbers = itertools.count()

    def __iter__(self) -> Iterator[int]:
        yield next(self._numbers)


@dataclass
class Needs:
    """What one function has asked for in one mode.

    Attributes:
        streams: The random streams, in the order of their first use.
        sown: The paths of the variables that it sows, with the collection first.
        assigns: The collections that it assigns to in test mode, where none is mutable at first.
    """

    streams: list[str] = field(default_factory=list)
    sown: set[Path] = field(default_factory=set)
    assigns: set[str] = field(default_factory=set)


def applied(
    module: Any, method: Callable[[Any], Any], given: Given, needs: Needs, parts: Parts
) -> tuple[Any, Any]:
    """What `method(bound module)` returns, and the next state. It adds to `needs` and `parts`."""
    errors = import_module("flax.errors")
    while True:
        known = copy.deepcopy(needs)
        try:
            result = _Attempt(given, known, needs, parts).apply(module, method)
        except Exception as error:
            if needs == known and isinstance(error, errors.InvalidRngError):
                # Flax draws from this stream for any other that a lifted transform leaves out.
                _add_stream(needs, "params")
            elif needs == known and isinstance(error, errors.ModifyScopeVariableError):
                # Models tell the mode by whether batch_stats is mutable, so that comes last.
                others = given.state.keys() - {"batch_stats"} - needs.assigns
                needs.assigns.update(others or given.state)
            if needs == known:
                raise
        else:
            if needs == known:
                return result


class _Attempt:
    """One call, which is given what is `known`, and adds what else it asks for to `needs`."""

    def __init__(self, given: Given, known: Needs, needs: Needs, parts: Parts) -> None:
        self._linen = import_module("flax.linen")
        self._given, self._known, self._needs, self._parts = given, known, needs, parts
        self._held = parts.modules_of(given.frozen)
        self._mark = _Unequal()

    def apply(self, module: Any, method: Callable[[Any], Any]) -> tuple[Any, Any]:
        given, known = self._given, self._known
        rngs = {
            name: jax.random.fold_in(given.key, zlib.crc32(name.encode())) if at else given.key
            for at, name in enumerate(known.streams)
        }
        changing = given.state if given.training else known.assigns | {p[0] for p in known.sown}
        variables = {"params": given.params, **_without(given.state, known.sown)}

        def watched(bound: Any) -> Any:
            self._flag(bound)
            self._watch(bound)
            returned = method(bound)
            self._note_ties(bound)
            return returned

        with self._linen.intercept_methods(self._intercept):
            returned, changed = module.apply(
                variables, method=watched, rngs=rngs, mutable=sorted(changing)
            )
        return returned, _kept(given.state, changed, known.sown) if given.training else None

    def _intercept(self, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        # The function may also apply a module of its own, such as a teacher.
        if module.scope is None or module.scope.flags.get("oarlock") is not self._mark:
            return call(*args, **kwargs)
        self._watch(module)
        if dotted(module.path) in self._held:
            attributes = held_attributes(module)
            for name, value in attributes.items():
                object.__setattr__(module, name, value)
            args, kwargs = held_arguments(context.orig_method, args, kwargs, attributes)
        returned = call(*args, **kwargs)
        self._note_ties(module)
        return returned

    def _watch(self, module: Any) -> None:
        """Replace four methods of this bound module, which lasts for one call."""
        known, needs, own = self._known, self._needs, type(module)

        def make_rng(name: str = "params") -> Any:
            if name in known.streams:
                return own.make_rng(module, name)
            _add_stream(needs, name)
            return jax.random.key(0)

        def has_rng(name: str) -> Any:
            # A module that draws if it can is given the stream in training alone.
            if self._given.training and name != "params":
                _add_stream(needs, name)
            return own.has_rng(module, name)

        def sow(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
            path = (col, *module.path, name)
            if col in self._given.state and path not in known.sown:
                needs.sown.add(path)
                return True
            return own.sow(module, col, name, *args, **kwargs)

        def param(*args: Any, **kwargs: Any) -> Any:
            # Flax traces the initializer, only to check the shape.
            with earlier_traces():
                return own.param(module, *args, **kwargs)

        for method in (make_rng, has_rng, sow, param):
            object.__setattr__(module, method.__name__, method)

    def _flag(self, module: Any) -> None:
        """The modules in its fields are bound already, and later ones inherit their flags."""
        module.scope.flags = {**module.scope.flags, "oarlock": self._mark}
        for _, child in self._children(module):
            if "oarlock" not in child.scope.flags:
                self._flag(child)

    def _note_ties(self, module: Any) -> None:
        """A module that another one holds as an attribute also goes by that attribute's name."""
        parts = self._parts
        for attribute, child in self._children(module):
            own, other = dotted(child.path), dotted((*module.path, attribute))
            if own and own != other:
                parts.ties.add((own, other))
        if isinstance(module, self._linen.SpectralNorm):
            # It names the statistics of its layer's kernel "<layer>/kernel/u".
            start = dotted((module.collection_name, *module.path, module.layer_instance.name))
            for slot, aliases in parts.aliases.items():
                if slot.startswith(f"{start}/"):
                    within = slot.removeprefix(f"{start}/").split("/")
                    aliases.add(dotted((*module.layer_instance.path, *within)))

    def _children(self, module: Any) -> Iterator[tuple[str, Any]]:
        """The bound modules in its attributes, under the names that Linen gives to them."""
        for name, value in list(vars(module).items()):
            if name not in ("parent", "_parent_ref"):
                yield from self._modules_in(name, value)

    def _modules_in(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, self._linen.Module):
            if value.scope is not None:
                yield name, value
        elif isinstance(value, list | tuple | Mapping):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._modules_in(f"{name}_{key}", each)


def _add_stream(needs: Needs, name: str) -> None:
    if name not in needs.streams:
        needs.streams.append(name)


def _without(tree: Any, sown: set[Path], path: Path = ()) -> Any:
    """Each call sows afresh. What `init` sowed would otherwise be added to."""
    if not isinstance(tree, Mapping):
        return tree
    kept = (name for name in tree if (*path, name) not in sown)
    return {name: _without(tree[name], sown, (*path, name)) for name in kept}


def _kept(before: Any, after: Any, sown: set[Path], path: Path = ()) -> Any:
    """The next state, in the kinds of dict that `before` has, and without what was sown."""
    if path in sown:
        return before
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        return after
    new = {name: after[name] for name in after if name not in before}
    old = {name: _kept(before[name], after.get(name, {}), sown, (*path, name)) for name in before}
    entries = old | {
        name: each for name, each in new.items() if _has_more(each, sown, (*path, name))
    }
    return type(before)(entries)  # type: ignore[call-arg]


def _has_more(tree: Any, sown: set[Path], path: Path) -> bool:
    """Whether the variables at `path` include any that were not sown."""
    return path not in sown and bool(jax.tree.leaves(_without(tree, sown, path)))
