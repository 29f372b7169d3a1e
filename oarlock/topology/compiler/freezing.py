"""Leaving parameters out of training by their names."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, choices
from oarlock.topology.compiler.graph import Graph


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
    """The names of the parameters that match. A pattern that matches none is refused."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in graph.parameters if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise ArgumentError(
                f"{argument} has the pattern {pattern!r}, which matches no whole parameter name. "
                f"{choices(pattern, graph.parameters)}"
            )
        matched |= found
    return frozenset(matched)


def with_frozen(graph: Graph, freeze: Sequence[str], only: Sequence[str] | None = None) -> Graph:
    """The graph in which frozen parameters are neither trainable nor state.

    Args:
        freeze: Patterns for the parameters to freeze.
        only: Patterns for the parameters to train. All others are frozen.
    """
    frozen = matching(graph, "freeze", freeze)
    if only is not None:
        frozen |= set(graph.trainable) - matching(graph, "only", only)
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
