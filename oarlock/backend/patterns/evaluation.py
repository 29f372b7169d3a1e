"""Running a traced function, with a kernel in place of each pattern that is found in it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util

from oarlock.backend.patterns.attention import attention
from oarlock.backend.patterns.gelu import gelu
from oarlock.backend.patterns.graph import Graph, Node, Value
from oarlock.backend.patterns.images import convolution, pooling
from oarlock.backend.patterns.layouts import Laid, in_layout
from oarlock.backend.patterns.match import Match, Pattern, in_order
from oarlock.backend.patterns.normalization import normalization
from oarlock.backend.patterns.products import product
from oarlock.backend.patterns.recurrent import native_scan
from oarlock.backend.patterns.views import whole
from oarlock.backend.rewrite import opened

# The first that fits is taken.
PATTERNS = (attention, normalization, gelu, convolution, pooling, product)

Bind = Callable[[Node, Sequence[Any]], Sequence[Any]]


def evaluate(
    traced: Any, arguments: Sequence[Any] = (), patterns: Sequence[Pattern] = PATTERNS
) -> list[Any]:
    """The outputs of a jaxpr. With other `patterns` than all, the bodies in it stay as they are."""
    graph = Graph(traced)
    binding = _bind_with_kernels if patterns is PATTERNS else bind
    return run_graph(graph, _matches(graph, patterns), binding, *arguments)


def run_graph(graph: Graph, matches: dict[Node, Match], bind: Bind, *arguments: Any) -> list[Any]:
    """Its outputs. `bind` computes the nodes that have no match."""
    run = _Run(matches, bind)
    run.keep(graph.inputs, arguments)
    # Kernels come first, so that what they give on the side is not computed again.
    for node in graph.nodes:
        if node in run.matches or node.equation.effects:
            run.compute([node])
    run.compute([each.node for each in graph.outputs if each.node and each not in run.known])
    return [run.laid(each).plain() for each in graph.outputs]


def _matches(graph: Graph, patterns: Sequence[Pattern]) -> dict[Node, Match]:
    """From the end, so that the longest pattern is found. What it replaces is then not needed."""
    matches, needed = {}, set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.equation.effects or not needed.isdisjoint(node.outputs):
            if match := _match(node, patterns):
                matches[node] = match
            needed.update(_inputs(node, match))
    return matches


def _match(node: Node, patterns: Sequence[Pattern]) -> Match | None:
    if len(node.outputs) != 1 or any(0 in each.shape for each in (*node.inputs, *node.outputs)):
        return None
    view = whole(node.outputs[0])
    match = next(filter(None, (pattern(view) for pattern in patterns)), None)
    return match if match and all(each.view.size for each in match.operands if each) else None


def _inputs(node: Node, match: Match | None) -> list[Value]:
    return [each.view.value for each in match.operands if each] if match else node.inputs


class _Run:
    def __init__(self, matches: dict[Node, Match], bind: Bind) -> None:
        self.matches, self._bind = matches, bind
        self.known: dict[Value, Laid] = {}

    def laid(self, value: Value) -> Laid:
        return (
            Laid.plainly(value.given, value.shape) if value.given is not None else self.known[value]
        )

    def keep(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            self.known[value] = Laid.plainly(array, value.shape)

    def compute(self, nodes: list[Node]) -> None:
        """These and all that they still need, in the program's order."""
        # A set would order nodes of one place by chance, and the compile cache would then miss.
        needed = dict.fromkeys(nodes)
        while nodes:
            node = nodes.pop()
            for value in _inputs(node, self.matches.get(node)):
                if value.node and value not in self.known and value.node not in needed:
                    needed[value.node] = None
                    nodes.append(value.node)
        for node in sorted(needed, key=lambda each: each.place):
            self._compute(node)

    def _compute(self, node: Node) -> None:
        origin = node.equation.source_info
        scopes = source_info_util.current_name_stack()
        for each in (*node.callers, node.equation):
            scopes += each.source_info.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=scopes):
            if match := self.matches.get(node):
                self._by_kernel(node.outputs[0], match)
                return
            inputs = list(map(self.laid, node.inputs))
            if len(node.outputs) == 1 and (result := in_layout(node, inputs)):
                self.known[node.outputs[0]] = result
                return
            self.keep(node.outputs, self._bind(node, [each.plain() for each in inputs]))

    def _by_kernel(self, value: Value, match: Match) -> None:
        operands, order = match.operands, match.order
        if match.is_elementwise and operands[0]:
            view = operands[0].view
            order = view.places(self.laid(view.value).order)
            operands = [in_order(view, order)]
        arrays = [each and self.laid(each.view.value).as_operand(each) for each in operands]
        result, *others = match.compute(*arrays)
        self.known[value] = Laid(result.astype(value.dtype), value.shape, order)
        for array, values in zip(others, match.extras, strict=True):
            for each in values:
                self.known.setdefault(each, Laid.plainly(array, each.shape))


def bind(node: Node, arrays: Sequence[Any], **changed: Any) -> Sequence[Any]:
    """An equation by itself, with any settings `changed`."""
    primitive = node.equation.primitive
    with node.equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(node.params | changed))
    return results if primitive.multiple_results else [results]


def _bind_with_kernels(node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
    """The bodies of loops, branches and checkpoints get kernels too."""
    if node.name == "scan" and (cell := native_scan(node.equation)):
        return evaluate(cell, arrays)
    if node.name == "cond":
        return bind(node, arrays, branches=tuple(map(_rewritten, node.params["branches"])))
    if _has_bodies(node):
        return bind(node, arrays, jaxpr=_rewritten(node.params["jaxpr"]))
    return bind(node, arrays)


def _has_bodies(node: Node) -> bool:
    """Those that may get kernels. A policy chooses by primitive, and would not know a kernel."""
    return node.name in ("scan", "cond") or (node.name == "remat2" and not node.params["policy"])


def _rewritten(body: Any) -> Any:
    if body.effects:
        return body
    graph = Graph(body)
    if not (matches := _matches(graph, PATTERNS)) and not any(map(_has_bodies, graph.nodes)):
        return body
    function = partial(run_graph, graph, matches, _bind_with_kernels)
    traced = jax.make_jaxpr(function)(*(each.aval for each in graph.inputs))
    if traced.consts or traced.out_avals != [each.aval for each in opened(body).outvars]:
        return body
    return opened(traced) if opened(body) is body else traced
