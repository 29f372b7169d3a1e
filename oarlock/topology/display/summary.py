"""A topology as a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock.base.errors import ConfigError
from oarlock.base.tables import html_table, text_table
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology.compiler.graph import Graph, TopologyLike, model_config
from oarlock.topology.compiler.values import Spec
from oarlock.topology.compiler.vertex import Vertex, bound_slots
from oarlock.topology.functions.topology import Topology
from oarlock.topology.groups.group import Group


class LayerRow(NamedTuple):
    """One layer, in words."""

    layer: str
    type: str
    output: str
    parameters: str
    inputs: str


class Summary(str):
    """A table as text, which a notebook shows as a real table."""

    _html = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summary(config: TopologyLike) -> Summary:
    """A table of the layers with their outputs and parameter counts, and the totals.

    A topology that cannot run is listed too, with the reason below it.

    Args:
        config: The topology.

    Example:
        >>> from oarlock import topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> print(topology.summary(model))
        layer  type  output  parameters  inputs
        x      data  3
        out    fc    2                8  x
        8 parameters, 8 trainable
    """
    layers, notes = describe_layers(config)
    rows = [LayerRow(*LayerRow._fields), *layers]
    right = [LayerRow._fields.index("parameters")]
    table = Summary("\n".join([text_table(rows, right), *notes]))
    table._html = html_table(rows, right, caption=". ".join(notes))
    return table


def _as_html(topology: TopologyLike) -> str:
    return summary(topology)._repr_html_()


def _as_text(topology: TopologyLike, printer: Any, cycle: bool) -> None:
    printer.text(str(summary(topology)))


# IPython shows a value through these methods. ModelConfig is generated, and cannot be subclassed.
for _class in (ModelConfig, Topology):
    for _name, _method in (("_repr_html_", _as_html), ("_repr_pretty_", _as_text)):
        setattr(_class, _name, _method)


def describe_layers(topology: TopologyLike) -> tuple[list[LayerRow], list[str]]:
    """A row for each layer of the config, and the lines that go below them."""
    config = model_config(topology)
    sizes = {each.name: each.size for each in config.parameters}
    trainable = sum(each.size for each in config.parameters if not each.is_static)
    notes = [f"{sum(sizes.values()):,} parameters, {trainable:,} trainable"]
    try:
        specs = _specs(Graph(topology).vertices)
    except ConfigError as error:
        specs = {}
        notes.append(f"Cannot run: {error}")

    rows = []
    for conf in config.layers:
        count = sum(sizes.get(name, 0) for name in set(bound_slots(conf).values()))
        inputs = ", ".join(dict.fromkeys(each.input_layer_name for each in conf.inputs))
        output = _output(specs.get(conf.name, Spec((conf.size,))))
        rows.append(LayerRow(conf.name, _type(conf), output, f"{count:,}" if count else "", inputs))
    return rows, notes


def _specs(vertices: Mapping[str, Vertex]) -> dict[str, Spec]:
    specs = {name: vertex.kind.output for name, vertex in vertices.items()}
    for vertex in vertices.values():
        if isinstance(vertex.kind, Group):
            specs.update(_specs(vertex.kind.step.vertices))
    return specs


def _type(conf: LayerConfig) -> str:
    dropout = f"dropout {conf.drop_rate:g}" if conf.drop_rate else ""
    return ", ".join(filter(None, [conf.type, conf.active_type, dropout]))


def _output(spec: Spec) -> str:
    row = f"{spec.classes} classes" if spec.classes else " x ".join(map(str, spec.shape or (1,)))
    if not spec.size:
        return ""
    return (
        ("", "sequence of ", "nested sequence of ")[len(spec.steps)] + "sparse " * spec.sparse + row
    )
