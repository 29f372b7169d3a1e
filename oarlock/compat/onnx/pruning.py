"""Dropping what no output of a graph depends on."""

from collections.abc import Iterable, Iterator

from oarlock.compat.onnx.builder import Body, Node, Tensor


def _bodies(node: Node) -> list[Body]:
    return [each for each in node.attributes.values() if isinstance(each, Body)]


def nodes_of(body: Body) -> Iterator[Node]:
    """Also those inside loops and branches."""
    for node in body.nodes:
        for inner in _bodies(node):
            yield from nodes_of(inner)
        yield node


def prune(body: Body, live: set[Tensor] | None = None) -> None:
    """Drop the nodes that no output depends on."""
    live = set() if live is None else live
    live.update(body.outputs)
    kept = []
    for node in reversed(body.nodes):
        if live.intersection(node.outputs):
            if node.type == "Loop":
                _drop_unread(node, live)
            kept.append(node)
            live.update(filter(None, node.inputs))
            for inner in _bodies(node):
                prune(inner, live)
    body.nodes = kept[::-1]


def _drop_unread(loop: Node, live: set[Tensor]) -> None:
    """A loop may carry values that only feed themselves, such as the key of an idle dropout."""
    body: Body = loop.attributes["body"]
    goes_on, *results = body.outputs
    kept: set[int] = set()
    more = {at for at, each in enumerate(loop.outputs) if each in live}
    while more:
        kept |= more
        read = _sources([goes_on, *(results[at] for at in kept)], goes_on.depth)
        more = {at for at, each in enumerate(body.inputs[2:]) if each in read} - kept
    carried = [0, 1, *(at + 2 for at in sorted(kept) if at + 2 < len(body.inputs))]
    loop.inputs, body.inputs = [loop.inputs[e] for e in carried], [body.inputs[e] for e in carried]
    loop.outputs = [loop.outputs[at] for at in sorted(kept)]
    body.outputs = [goes_on, *(results[at] for at in sorted(kept))]


def _sources(tensors: Iterable[Tensor], depth: int) -> set[Tensor]:
    """Those of this depth or more that `tensors` are computed from."""
    found, waiting = set(), list(tensors)
    while waiting:
        if (tensor := waiting.pop()).depth >= depth and tensor not in found:
            found.add(tensor)
            if node := tensor.node:
                waiting += filter(None, node.inputs)
                waiting += [each for inner in _bodies(node) for each in inner.outputs]
    return found
