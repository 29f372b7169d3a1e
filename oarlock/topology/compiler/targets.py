"""Telling a model's inputs from its targets."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import jax

from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.programs import Program
from oarlock.topology.compiler.values import Spec
from oarlock.topology.functions.function import Function
from oarlock.topology.functions.kinds import Custom, WholeModelCost
from oarlock.topology.kinds.base import CostKind

_found: WeakKeyDictionary[Function, set[str]] = WeakKeyDictionary()


def model_inputs(graph: Graph) -> set[str]:
    """The layers that predictions come from, which a target or a sample's weight is not among."""
    learned: set[str] = set()
    roots: list[str] = []
    for name, vertex in graph.vertices.items():
        kind, sources = vertex.kind, [source for source, _ in vertex.sources]
        is_cost = isinstance(kind, CostKind)
        if kind.weights or not learned.isdisjoint(sources):
            learned.add(name)
        if kind.conf.type == "crf_decoding":
            roots += sources[:1]
        elif kind.conf.type == "hsigmoid":
            roots += sources[:-1]
        elif kind.weights and not is_cost:
            roots += sources
        elif isinstance(kind, WholeModelCost):
            has_predictions = any(each not in graph.costs for each in graph.outputs)
            if not has_predictions and _some_are_alike(kind.inputs):
                roots += _fields_that_meet_weights(kind)
        elif is_cost and len(sources) > 1 and not isinstance(kind, Custom):
            # A distance may be given its target first.
            roots += sources[:1] if sources[0] in learned or name not in learned else []
    return set(graph.needed_for(roots)) if graph.costs else set()


def _some_are_alike(fields: Sequence[Spec]) -> bool:
    """Only then can a mistake go unnoticed, and be worth another trace."""
    return len({(each.size, len(each.steps)) for each in fields}) < len(fields)


def _fields_that_meet_weights(kind: WholeModelCost) -> set[str]:
    """A loss combines an input with plain weights, and a target only with what came of that."""
    function, pin = kind.code.function, kind.code.pin
    if pin is None or function in _found:
        return _found.get(function, set())
    program = Program(function.probe(pin.inputs).traced)
    # Its arguments are the weights, and then the fields in the order of their names.
    count = len(jax.tree.leaves(function.arguments(pin.inputs)[0]))
    names = [name for name in sorted(pin.inputs) for _ in jax.tree.leaves(pin.inputs[name])]
    learned, fields = set(range(count)), {count + at: {name} for at, name in enumerate(names)}
    met: set[str] = set()
    for operation in program.operations:
        read = {name for each in operation.inputs for name in fields.get(each, ())}
        if any(each in learned and each not in fields for each in operation.inputs):
            met |= read
        if not learned.isdisjoint(operation.inputs):
            learned.update(operation.outputs)
        if read:
            fields.update(dict.fromkeys(operation.outputs, read))
    _found[function] = met
    return met
