"""A net's definition as a picture, through Graphviz. No layer is built, and no module imported."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError, MissingExtraError
from oarlock.base.files import PathLike, as_path, write_bytes
from oarlock.compat.caffe.definitions import definition_of
from oarlock.proto.caffe_pb2 import LayerParameter, NetParameter, PoolingParameter
from oarlock.topology.display.drawing import dot_label, rendered

__all__ = ["draw_net", "draw_net_to_file", "get_pydot_graph"]

_DIRECTIONS = ("LR", "RL", "TB", "BT")
_COLOURS = {
    "Convolution": "#dcebf7",
    "Deconvolution": "#dcebf7",
    "InnerProduct": "#e9def5",
    "Pooling": "#fdf0cf",
}


class _Part(NamedTuple):
    """A node by its name, or an edge by its two nodes, with attributes as DOT writes them."""

    ends: tuple[str, ...]
    attributes: dict[str, Any]


def draw_net(
    caffe_net: NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The picture of a net's layers and blobs. All formats but "raw" need Graphviz's `dot`.

    Args:
        rankdir: The direction from the inputs to the outputs: "LR", "RL", "TB" or "BT".
        ext: One of Graphviz's formats, or "raw" for the graph in its DOT language.
        phase: TRAIN or TEST leaves out the layers of the other.
        display_lrm: Show each layer's `lr_mult`.
    """
    lines = [f"rankdir={one_of('rankdir', rankdir, _DIRECTIONS)}"]
    for ends, attributes in _parts(caffe_net, True, phase, display_lrm):
        lines.append(f"{' -> '.join(ends)} [{', '.join(map('='.join, attributes.items()))}]")
    text = ("digraph net {\n" + "".join(f"  {line};\n" for line in lines) + "}\n").encode()
    return text if ext == "raw" else rendered(text, ext, f"the net as {ext}")


def draw_net_to_file(
    caffe_net: NetParameter,
    filename: PathLike,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write what `draw_net` gives, in the format that the file's suffix names."""
    path = as_path(filename, "filename")
    write_bytes(path, draw_net(caffe_net, rankdir, path.suffix[1:].lower(), phase, display_lrm))


def get_pydot_graph(
    caffe_net: NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """The graph of `draw_net` as a `pydot.Dot`. With `label_edges`, edges show `num_output`."""
    try:
        import pydot
    except ImportError as error:
        raise MissingExtraError.of("get_pydot_graph", "pydot", "caffe") from error
    graph = pydot.Dot("net", rankdir=one_of("rankdir", rankdir, _DIRECTIONS))
    for ends, attributes in _parts(caffe_net, label_edges, phase, display_lrm):
        if len(ends) == 1:
            graph.add_node(pydot.Node(ends[0], **attributes))
        else:
            graph.add_edge(pydot.Edge(ends[0], ends[1], **attributes))
    return graph


def _parts(net: NetParameter, label_edges: bool, phase: int | None, rates: bool) -> list[_Part]:
    """Nodes go by number, so that a name is never more than the text of a label."""
    if not isinstance(net, NetParameter):
        raise ArgumentError(f"A caffe_pb2.NetParameter is needed, got {describe(net)}.")
    parts: list[_Part] = []
    latest: dict[str, str] = {}

    def node(shape: str, colour: str, *words: str) -> str:
        looks = {"shape": shape, "style": "filled", "fillcolor": f'"{colour}"'}
        parts.append(_Part((f"n{len(parts)}",), {"label": dot_label(*words), **looks}))
        return parts[-1].ends[0]

    def blob(name: str) -> str:
        if name not in latest:
            latest[name] = node("ellipse", "#eeeeee", name)
        return latest[name]

    for layer in definition_of(net).message.layer:
        if phase is not None and not _is_in(layer, phase):
            continue
        own = node("box", _COLOURS.get(layer.type, "#e3f3e6"), *_words(layer, rates))
        for name in layer.bottom:
            parts.append(_Part((blob(name), own), {}))
        count = layer.convolution_param.num_output or layer.inner_product_param.num_output
        for name in layer.top:
            if name in layer.bottom:
                del latest[name]
            parts.append(
                _Part((own, blob(name)), {"label": str(count)} if label_edges and count else {})
            )
    return parts


def _is_in(layer: LayerParameter, phase: int) -> bool:
    if layer.include:
        return any(rule.phase == phase or not rule.HasField("phase") for rule in layer.include)
    return not any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude)


def _words(layer: LayerParameter, with_rates: bool) -> Iterator[str]:
    yield layer.name
    pools = layer.type == "Pooling"
    method = PoolingParameter.PoolMethod.Name(layer.pooling_param.pool)
    yield f"({method} Pooling)" if pools else f"({layer.type})"
    for field, value in (layer.pooling_param if pools else layer.convolution_param).ListFields():
        if field.name.startswith(("kernel", "stride", "pad", "dilation", "group", "global")):
            yield f"{field.name}: {value if isinstance(value, int) else ', '.join(map(str, value))}"
    if with_rates and layer.param:
        yield f"lr_mult: {', '.join(f'{each.lr_mult:g}' for each in layer.param)}"
