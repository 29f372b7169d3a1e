"""Running a traced function, with a kernel in place of each pattern that is found in it."""

from collections.abc import Callable, Sequence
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
_PATTERNS = (attention, normalization, gelu, convolution, pooling, product)


Bind = Callable[[Node, Sequence[Any]], Sequence[Any]]


def evaluate(traced: Any, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of a jaxpr for these arguments."""
    graph = Graph(traced, arguments)
    return run_graph(graph, _matches(graph), _bind_with_kernels)


def evaluate_on_mesh(traced: Any, patterns: Sequence[Pattern]) -> list[Any]:
    """The outputs of a jaxpr with no arguments, with these patterns alone."""
    graph = Graph(traced, [])
    return run_graph(graph, _matches(graph, patterns), bind)


def run_graph(graph: Graph, matches: dict[Node, Match], bind: Bind) -> list[Any]:
    """Its outputs. `bind` computes the nodes that have no match."""
    run = _Run(matches, bind)
    # Kernels come first, so that what they give on the side is not computed again.
    for node in graph.nodes:
        if node in run.matches or node.equation.effects:
            run.compute([node])
    run.compute([each.node for each in graph.outputs if each.node and each not in run.known])
    return [run.laid(each).plain() for each in graph.outputs]


def _matches(graph: Graph, patterns: Sequence[Pattern] = _PATTERNS) -> dict[Node, Match]:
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
        return self.known[value] if value.node else Laid.plainly(value.given, value.shape)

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
            results = self._bind(node, [each.plain() for each in inputs])
        for value, array in zip(node.outputs, results, strict=True):
            self.known[value] = Laid.plainly(array, value.shape)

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
    # A policy chooses by primitive, and would not know a kernel.
    if node.name == "scan" or (node.name == "remat2" and node.params["policy"] is None):
        return bind(node, arrays, jaxpr=_rewritten(node.params["jaxpr"]))
    return bind(node, arrays)


def _rewritten(body: Any) -> Any:
    avals = [each.aval for each in opened(body).invars]
    if body.effects or not _matches(Graph(body, [None] * len(avals))):
        return body
    traced = jax.make_jaxpr(lambda *arguments: evaluate(body, arguments))(*avals)
    if traced.consts or traced.out_avals != [each.aval for each in opened(body).outvars]:
        return body
    return opened(traced) if opened(body) is body else traced
