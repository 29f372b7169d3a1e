"""A topology as a table."""

import html
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.base.errors import ConfigError
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology.graph import Graph, model_config
from oarlock.topology.groups.group import Group
from oarlock.topology.values import Spec
from oarlock.topology.vertex import Vertex, bound_slots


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


def summary(config: ModelConfig) -> str:
    """A table of the layers with their outputs and parameter counts, and the totals.

    A topology that cannot run is listed too, with the reason below it.
    """
    layers, notes = describe_layers(config)
    rows = [LayerRow(*LayerRow._fields), *layers]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{name:{widths[0]}}  {type:{widths[1]}}  {output:{widths[2]}}  {count:>{widths[3]}}  "
        f"{inputs}".rstrip()
        for name, type, output, count, inputs in rows
    ]
    table = Summary("\n".join([*lines, *notes]))
    table._html = _html(rows, notes)
    return table


def describe_layers(topology: ModelConfig) -> tuple[list[LayerRow], list[str]]:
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


def _html(rows: list[LayerRow], notes: list[str]) -> str:
    def line(tag: str, row: LayerRow) -> str:
        cells = (
            f'<{tag} style="text-align: {"right" if column == "parameters" else "left"}">'
            f"{_escaped(text)}</{tag}>"
            for column, text in row._asdict().items()
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    below = "".join(f"<p>{_escaped(note)}</p>" for note in notes)
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>{below}"


def _escaped(text: str) -> str:
    # A notebook typesets whatever lies between two dollar signs, unless they are set apart.
    return html.escape(text).replace("$", "<span>$</span>")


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
    row = f"{spec.classes} classes" if spec.classes else " x ".join(map(str, spec.shape))
    if not spec.size:
        return ""
    return (
        ("", "sequence of ", "nested sequence of ")[len(spec.steps)] + "sparse " * spec.sparse + row
    )
