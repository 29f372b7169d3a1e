"""Keeping what autograd would do in a graph, which otherwise describes the forward pass alone.

Decomposition drops `detach` and `no_grad`, and export drops a `torch.autograd.Function`'s
`backward`. So both are written into the graph as operators of our own.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

aten = torch.ops.aten

_library = torch.library.Library("oarlock", "FRAGMENT")


def define_operator(schema: str, shapes: Any = lambda first, *_: first.clone()) -> Any:
    """An operator that only graphs hold. `shapes` gives tensors like its results."""
    name = _library.define(schema)
    _library.impl(name, shapes, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.oarlock, name).default


STOP_GRADIENT = define_operator("stop_gradient(Tensor value) -> Tensor")
PASS_GRADIENT = define_operator("pass_gradient(Tensor value, Tensor receiver) -> Tensor")
COTANGENT = define_operator("cotangent(Tensor result) -> Tensor")
WITH_GRADIENT = define_operator(
    "with_gradient(Tensor[] results, Tensor[] cotangents, Tensor[] inputs, Tensor[] gradients)"
    " -> Tensor[]",
    lambda results, *_: [each.clone() for each in results],
)

_APPLY = vars(torch.autograd.Function)["apply"]  # A class method, from torch 2.14 on in C.
_DETACHING = (aten.detach.default, aten.detach_.default, aten.data.default)


def mark_stopped_gradients(module: Any) -> None:
    """Stop the gradient wherever an exported graph reads a tensor that autograd does not follow."""
    for each in list(module.modules()):
        graph = each.graph
        ungraded = _inline_grad_modes(each)
        detached: set[Any] = set()
        for node in list(graph.nodes):
            if node.op != "call_function" and node.op != "output":
                continue
            written, viewed = _aliased(node, is_write=True), _aliased(node, is_write=False)
            if node.target in _DETACHING or (viewed and (node in ungraded or viewed in detached)):
                detached.add(node)
                if node.target in _DETACHING:
                    node.target = aten.alias.default
            elif not viewed:
                for source in node.all_input_nodes:
                    if source is not written and (node in ungraded or source in detached):
                        _stop(graph, node, source)
                if written and (node in ungraded or written in detached):
                    _mark_write(graph, node, written, node in ungraded, detached)
        each.delete_all_unused_submodules()
        each.recompile()


def _inline_grad_modes(module: Any) -> set[Any]:
    """Put the `no_grad` and `enable_grad` regions in line, and give the nodes of the former."""
    graph, ungraded = module.graph, set()
    for node in list(graph.nodes):
        if node.target is not torch.ops.higher_order.wrap_with_set_grad_enabled:
            continue
        is_enabled, attribute, *operands = node.args
        region = getattr(module, attribute.target)
        copies = dict(zip(region.graph.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results = graph.graph_copy(region.graph, copies)
        for inner, each in copies.items():
            if inner.op == "get_attr":
                each.target = f"{attribute.target}_{inner.target}"
                setattr(module, each.target, getattr(region, inner.target))
            elif inner.op != "placeholder" and not is_enabled:
                ungraded.add(each)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(attribute)
    return ungraded


def _aliased(node: Any, *, is_write: bool) -> Any:
    """The input that `node` writes to, or the one that its result may be a view of."""
    if node.target is operator.getitem and not is_write:
        return node.args[0] if _aliased(node.args[0], is_write=False) else None
    for at, each in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
        if each.alias_info and each.alias_info.is_write == is_write:
            found = node.args[at] if at < len(node.args) else node.kwargs.get(each.name)
            return found if isinstance(found, torch.fx.Node) else None
    return None


def _call(graph: Any, like: Any, target: Any, *arguments: Any) -> Any:
    node = graph.call_function(target, arguments)
    node.meta.update(like.meta)
    return node


def _stop(graph: Any, user: Any, source: Any) -> None:
    if _is_inexact(source.meta.get("val")):
        with graph.inserting_before(user):
            user.replace_input_with(source, _call(graph, source, STOP_GRADIENT, source))


def _mark_write(graph: Any, node: Any, written: Any, is_ungraded: bool, detached: set[Any]) -> None:
    """Autograd does not see such a write: the tensor has new values, and its old gradient."""
    base = written
    while inner := _aliased(base, is_write=False) or _aliased(base, is_write=True):
        base = inner
    if not _is_inexact(base.meta.get("val")):
        return
    if not is_ungraded and base.op != "placeholder":
        # As in `y = x.detach(); y += z`, where y starts a history of its own.
        with graph.inserting_before(node):
            stopped = _call(graph, written, STOP_GRADIENT, written)
            _call(graph, written, aten.copy_.default, written, stopped)
        detached.discard(written)
        return
    with graph.inserting_before(node):
        old = _call(graph, base, aten.clone.default, base)
    with graph.inserting_before(node.next):
        _call(graph, base, aten.copy_.default, base, _call(graph, base, PASS_GRADIENT, base, old))
    if written in detached:
        detached.add(node)


@contextmanager
def recording_backward() -> Iterator[None]:
    """Have each `torch.autograd.Function` run its `backward` too, so that export records it."""
    with mock.patch.object(torch.autograd.Function, "apply", classmethod(_apply)):
        yield


class _Context:
    """What a Function's `forward` leaves for its `backward`."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_is_inexact, arguments))
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *_: Any) -> None:
        """These only tell autograd what it may skip."""

    mark_dirty = mark_non_differentiable = save_for_forward = set_materialize_grads = _ignore


def _is_inexact(value: Any) -> bool:
    return bool(torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()))


def _apply(function: Any, *arguments: Any) -> Any:
    if function is CheckpointFunction:
        return arguments[0](*arguments[2:])
    if function.forward.__module__.startswith("torch."):
        # Torch's own, behind an operator that is recorded.
        return _APPLY.__get__(None, function)(*arguments)
    context = _Context(arguments)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            returned = function.forward(context, *arguments)
        else:
            returned = function.forward(*arguments)
            function.setup_context(context, arguments, returned)
    if not torch.is_grad_enabled() or function.backward is torch.autograd.Function.backward:
        return returned
    results = list(returned) if isinstance(returned, tuple) else [returned]
    inexact = [at for at, each in enumerate(results) if _is_inexact(each)]
    cotangents = [COTANGENT(each) if _is_inexact(each) else None for each in results]
    gradients = function.backward(context, *cotangents)
    pairs = zip(arguments, gradients if isinstance(gradients, tuple) else [gradients], strict=False)
    used = [
        (each, it.sum_to_size(each.shape))
        for each, it in pairs
        if _is_inexact(each) and _is_inexact(it)
    ]
    marked = WITH_GRADIENT(
        [results[at] for at in inexact],
        [cotangents[at] for at in inexact],
        [each for each, _ in used],
        [it for _, it in used],
    )
    for at, each in zip(inexact, marked, strict=True):
        results[at] = each
    return tuple(results) if isinstance(returned, tuple) else results[0]
