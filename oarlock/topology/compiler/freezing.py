"""Leaving parameters out of training by their names."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import translate
from typing import NamedTuple

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, choices
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.functions.kinds import Custom, WholeModel
from oarlock.topology.functions.parts import enclosing
from oarlock.topology.groups.group import Group
from oarlock.topology.kinds.sequence.streams import StreamLSTM


class _Use(NamedTuple):
    """One layer's use of a parameter. A module is a layer's name, and a path inside that layer.

    Attributes:
        names: What patterns may call it.
        modules: For state, the modules that own it. For a weight, all those that contain it.
        is_stream: Whether it is a random stream.
    """

    parameter: str
    names: set[str]
    modules: set[tuple[str, str]]
    is_stream: bool = False


def patterns_of(argument: str, given: object) -> tuple[str, ...]:
    """Check an argument that takes one pattern of parameter names, or a list of them."""
    patterns = (given,) if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ArgumentError(
            f"{argument} must be a pattern of parameter names, such as '_conv*', or a list of "
            f"them, got {describe(given)}."
        )
    return tuple(patterns)


def matching(graph: Graph, argument: str, patterns: Sequence[str]) -> frozenset[str]:
    """The pool's names for the parameters that match. A pattern that matches none is refused.

    A tied weight matches under any of its names, and a statistic under its module's. A random
    stream matches only a pattern that matches nothing else, so that dropout goes on.
    """
    uses = list(_uses(graph.vertices)) if patterns else []
    matched: set[str] = set()
    for pattern in patterns:
        fits = re.compile(translate(pattern)).match
        found = [use for use in uses if pattern in use.names or any(map(fits, use.names))]
        if not found:
            raise ArgumentError(
                f"{argument} has the pattern {pattern!r}, which matches no whole parameter name. "
                f"{choices(pattern, graph.parameters)}"
            )
        matched.update(use.parameter for use in [u for u in found if not u.is_stream] or found)
    return frozenset(matched)


def with_frozen(graph: Graph, freeze: Sequence[str], only: Sequence[str] | None = None) -> Graph:
    """The graph in which frozen parameters are neither trainable nor state.

    Args:
        freeze: Patterns for the parameters to freeze.
        only: Patterns for the parameters to train. All others are frozen, and so is the state of
            each layer or module in which nothing is trained, unless it matches.
    """
    frozen = matching(graph, "freeze", freeze)
    if only is not None:
        chosen = matching(graph, "only", only)
        frozen |= set(graph.trainable) - chosen
        frozen |= _idle_state(graph, set(graph.trainable) - frozen) - chosen
    if not frozen:
        return graph
    narrowed = copy.copy(graph)
    narrowed.frozen = frozen
    narrowed.trainable = tuple(name for name in graph.trainable if name not in frozen)
    narrowed.state = tuple(name for name in graph.state if name not in frozen)
    if not narrowed.trainable:
        given = [f"freeze={list(freeze)}"] if freeze else []
        given += [] if only is None else [f"only={list(only)}"]
        raise ArgumentError(f"{' with '.join(given)} leaves no parameter to train.")
    return narrowed


def _idle_state(graph: Graph, trained: Collection[str]) -> set[str]:
    """The state that belongs to modules, none of which has a parameter that is trained.

    A module with no parameters, such as a norm with no scale, moves if all around it is trained.
    """
    uses, state = list(_uses(graph.vertices)), set(graph.state)
    everything = all(name in trained for name in graph.trainable)
    are_trained: dict[tuple[str, str], list[bool]] = {}
    for use in uses:
        for module in use.modules if use.parameter not in state else ():
            are_trained.setdefault(module, []).append(use.parameter in trained)

    def moves(layer: str, path: str) -> bool:
        if (layer, path) in are_trained:
            return any(are_trained[layer, path])
        around = (are_trained.get((layer, each)) for each in enclosing(path))
        return all(next(filter(None, around), [everything]))

    moving = {
        use.parameter
        for use in uses
        if not use.modules or any(moves(*module) for module in use.modules)
    }
    return state - moving


def _uses(vertices: Mapping[str, Vertex]) -> Iterator[_Use]:
    for layer, vertex in vertices.items():
        kind = vertex.kind
        if isinstance(kind, Group):
            yield from _uses(kind.step.vertices)
            yield from _uses({each.agent: each.bias for each in kind.step.memories if each.bias})
        elif isinstance(kind, Custom):
            yield from _function_uses(layer, kind, vertex.slots)
        else:
            for slot, parameter in vertex.slots.items():
                # What an LSTM carries to the next batch is part of the data, and no statistic.
                is_carried = isinstance(kind, StreamLSTM) and kind.weights[slot].is_state
                modules = set() if is_carried else {(layer, "")}
                yield _Use(parameter, {parameter, f"_{layer}.{slot}"}, modules)


def _function_uses(layer: str, kind: Custom, slots: Mapping[str, str]) -> Iterator[_Use]:
    function = kind.code.function
    parts = function.parts.completed(function.params.shapes, function.state.shapes)
    streams = parts.streams | function.state.keys
    prefix = "" if isinstance(kind, WholeModel) else f"_{layer}."
    for slot, parameter in slots.items():
        names = parts.names(slot)
        if slot in streams:
            paths = set()
        elif kind.weights[slot].is_state:
            paths = parts.modules[slot]
        else:
            paths = {path for name in names for path in enclosing(name)}
        known_as = {parameter, *(prefix + name for name in names)}
        yield _Use(parameter, known_as, {(layer, path) for path in paths}, slot in streams)
