"""Leaving parameters out of training by their names."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, choices
from oarlock.topology.compiler.graph import Graph


def patterns_of(freeze: object) -> tuple[str, ...]:
    """Check the trainer's argument."""
    patterns = (freeze,) if isinstance(freeze, str) else freeze
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ArgumentError(
            "freeze must be a pattern of parameter names, such as '_conv*', or a list of them, "
            f"got {describe(freeze)}."
        )
    return tuple(patterns)


def without_frozen(graph: Graph, patterns: Sequence[str]) -> Graph:
    """The graph in which the matching parameters are neither trainable nor state."""
    if not patterns:
        return graph
    frozen: set[str] = set()
    for pattern in patterns:
        found = {name for name in graph.parameters if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise ArgumentError(
                f"freeze has the pattern {pattern!r}, which matches no whole parameter name. "
                f"{choices(pattern, graph.parameters)}"
            )
        frozen |= found
    narrowed = copy.copy(graph)
    narrowed.trainable = tuple(name for name in graph.trainable if name not in frozen)
    narrowed.state = tuple(name for name in graph.state if name not in frozen)
    if not narrowed.trainable:
        raise ArgumentError(f"freeze={list(patterns)} leaves no parameter to train.")
    return narrowed
