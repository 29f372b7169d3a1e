"""A trainer's arguments, and what they mean for one model."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError, choices
from oarlock.topology import Layer
from oarlock.topology.compiler.freezing import matching, with_frozen
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.functions.kinds import WholeModel
from oarlock.trainer.metrics import Reporter
from oarlock.trainer.rules.objective import Objective, RuleMaker
from oarlock.trainer.rules.trees import ParameterTree
from oarlock.trainer.runtime.placement import Placement
from oarlock.trainer.step.accumulate import cost_groups
from oarlock.trainer.step.loss import Loss
from oarlock.trainer.step.own_gradient import GradientFunction, OwnGradientLoss
from oarlock.trainer.step.remat import blocks_of
from oarlock.trainer.step.sparse import Tables


class Part(NamedTuple):
    """One objective, worked out for a model."""

    loss: Loss
    tables: Tables
    every: int


@dataclass(frozen=True)
class Options:
    """The checked arguments of `SGDTrainer`.

    Attributes:
        objectives: Empty for a trainer of one equation, which minimises the sum of all costs.
        rule_makers: One for each objective, or for that equation.
    """

    objectives: tuple[Objective, ...]
    rule_makers: tuple[RuleMaker, ...]
    reduction: str
    accumulate: int
    clip_norm: float | None
    skip_nonfinite: int
    precision: str
    seed: int
    ema: float | None
    freeze: tuple[str, ...]
    only: tuple[str, ...] | None
    gradient: GradientFunction | None
    remat: tuple[str, ...]
    placement: Placement

    def __post_init__(self) -> None:
        if self.accumulate > 1 and len(self.objectives) > 1:
            raise ArgumentError(
                "accumulate does not go with several objectives: each needs the weights that the "
                "one before it has updated, which a window's earlier batches have not seen. Use "
                "larger batches."
            )
        if self.accumulate > 1 and any(each.every > 1 for each in self.objectives):
            raise ArgumentError("accumulate does not go with an Objective's every. Leave one out.")
        if self.gradient and self.reduction == "sum":
            raise ArgumentError(
                "reduction='sum' does not go with gradient, whose function does the reducing. "
                "Leave reduction out, and sum the gradients there."
            )

    def described(self, graph: Graph) -> dict[str, Any]:
        """What must be the same on a resume, and in every process, as plain JSON."""
        triples = zip(self.costs(graph), self.rule_makers, self.objectives, strict=False)
        return {
            "objectives": [f"{cost}: {it.name}, every {o.every}" for cost, it, o in triples]
            or None,
            "rule": self.rule_makers[0].name,
            "reduction": self.reduction,
            "seed": self.seed,
            "accumulate": self.accumulate,
            "ema": self.ema,
            "gradient": "a function" if self.gradient else None,
        }

    def costs(self, graph: Graph) -> tuple[str, ...]:
        """The name of each objective's cost layer."""
        given = [each.cost for each in self.objectives]
        names = [each.name if isinstance(each, Layer) else each for each in given]
        for name in names:
            if name not in graph.costs:
                raise UnknownNameError(
                    f"An Objective has the cost {name!r}, but the topology has no loss or cost "
                    f"layer of that name. {choices(name or '', graph.costs)}"
                )
        return tuple(map(str, names))

    def frozen(self, whole: Graph) -> Graph:
        """The graph in which `freeze` applies, and all is frozen that no `only` lets be trained."""
        graph = with_frozen(whole, self.freeze, self.only)
        if all(each.only is None for each in self.objectives):
            return graph
        names = {name for each in self._trained(graph) for name in each}
        patterns = [pattern for each in self.objectives for pattern in each.only or ()]
        names |= matching(graph, "only", [*patterns, *(self.only or ())]).intersection(graph.state)
        return with_frozen(whole, self.freeze, [glob.escape(name) for name in sorted(names)])

    def parts(self, whole: Graph, reporter: Reporter) -> list[Part]:
        """The objectives, on the `frozen` graph."""
        graph, costs = self.frozen(whole), self.costs(whole)
        trained = self._trained(graph) or [graph.trainable]
        owners = {name: _reporting(graph, name, costs) for name in reporter.evaluators}
        parts = []
        for at, names in enumerate(trained):
            if not self.rule_makers[at].runs_hooks:
                _refuse_hooks(graph, names)
            loss = Loss(
                graph,
                at,
                costs[at : at + 1] or reporter.costs,
                tuple(name for name, owner in owners.items() if owner == at),
                () if at else _learning_aside(graph),
                tuple(names),
                graph.frozen,
                self.reduction == "mean",
                self.precision,
                blocks_of(graph, self.remat),
            )
            patches = len(trained) == 1 and not self.gradient
            tables = Tables(graph, names, patches=patches, bags=self.placement.is_one_device)
            every = self.objectives[at].every if self.objectives else 1
            parts.append(Part(self._with_gradient(loss), tables, every))
        return parts

    def _trained(self, graph: Graph) -> list[Sequence[str]]:
        pairs = zip(self.costs(graph), self.objectives, strict=True)
        return [_trained_by(graph, *each) for each in pairs]

    def _with_gradient(self, loss: Loss) -> Loss:
        if self.gradient is None:
            return loss
        graph = loss.graph
        if nested := [name for name, data in graph.inputs.items() if len(data.output.steps) > 1]:
            raise ArgumentError(
                f"gradient does not go with the nested sequence {nested[0]!r}, which has no form "
                "with one row a sample. Pad it yourself, and declare it with data_type.array."
            )
        if self.accumulate > 1 and len(cost_groups(loss)) > 1:
            raise ArgumentError(
                f"gradient does not go with accumulate for the costs {list(loss.costs)}: they have "
                "different normalisers, so their one gradient cannot be weighed. Leave one out."
            )
        tree = ParameterTree.of(graph, loss.trained)
        return OwnGradientLoss(**vars(loss), gradient=self.gradient, tree=tree)


def _trained_by(graph: Graph, cost: str, objective: Objective) -> Sequence[str]:
    vertices = [graph.vertices[name] for name in graph.needed_for([cost])]
    if objective.only is None:
        read = {vertex.slots[slot] for vertex in vertices for slot in _slots_read(vertex)}
    else:
        read = {name for vertex in vertices for name in vertex.slots.values()}
        read &= matching(graph, f"only of the Objective {cost!r}", objective.only)
    if not (names := [name for name in graph.trainable if name in read]):
        raise ArgumentError(
            f"The Objective {cost!r} has no parameter to train: of those that its only= matches, "
            "its cost reads none, or all are frozen."
        )
    return names


def _slots_read(vertex: Vertex) -> Iterable[str]:
    """Each loss of a dict is given all parameters, whichever it reads."""
    pin = vertex.kind.code.pin if isinstance(vertex.kind, WholeModel) else None
    return pin.weights_read() if pin else vertex.slots


def _learning_aside(graph: Graph) -> tuple[str, ...]:
    """The layers that keep state and feed no cost, such as a batch norm on an extra output."""
    needed, state = graph.needed_for(graph.costs), set(graph.state)
    return tuple(
        name
        for name, vertex in graph.vertices.items()
        if name not in needed and not isinstance(vertex.kind, WholeModel)
        if state.intersection(vertex.slots.values())
    )


def _reporting(graph: Graph, evaluator: str, costs: Sequence[str]) -> int:
    """The position of the objective that runs most of the layers which an evaluator reads."""
    needed = set(graph.needed_for(graph.metrics[evaluator].conf.input_layers))
    missing = [len(needed.difference(graph.needed_for([cost]))) for cost in costs]
    return missing.index(min(missing)) if costs else 0


def _refuse_hooks(graph: Graph, names: Sequence[str]) -> None:
    for name in names:
        if graph.parameters[name].update_hooks:
            raise ConfigError(
                f"Parameter {name!r} has update_hooks, which only Paddle's rules run. Remove them, "
                "or use a rule from oarlock.compat.paddle.optimizer."
            )
