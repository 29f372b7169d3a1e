"""A topology as a table."""

from collections.abc import Mapping

from oarlock.base.errors import ConfigError
from oarlock.proto import LayerConfig, ModelConfig
from oarlock.topology.graph import Graph, model_config
from oarlock.topology.groups.group import Group
from oarlock.topology.values import Spec
from oarlock.topology.vertex import Vertex, bound_slots


def summary(config: ModelConfig) -> str:
    """A table of the layers with their outputs and parameter counts, and the totals.

    A topology that cannot run is listed too, with the reason below it.
    """
    sizes = {each.name: each.size for each in model_config(config).parameters}
    try:
        specs = _specs(Graph(config).vertices)
        notes = []
    except ConfigError as error:
        specs, notes = {}, [f"Cannot run: {error}"]

    rows = [("layer", "type", "output", "parameters", "inputs")]
    for conf in config.layers:
        count = sum(sizes.get(name, 0) for name in set(bound_slots(conf).values()))
        inputs = ", ".join(dict.fromkeys(each.input_layer_name for each in conf.inputs))
        output = _output(specs.get(conf.name, Spec((conf.size,))))
        rows.append((conf.name, _type(conf), output, f"{count:,}" if count else "", inputs))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{name:{widths[0]}}  {type:{widths[1]}}  {output:{widths[2]}}  {count:>{widths[3]}}  "
        f"{inputs}".rstrip()
        for name, type, output, count, inputs in rows
    ]
    total = sum(sizes.values())
    trainable = sum(each.size for each in config.parameters if not each.is_static)
    return "\n".join([*lines, f"{total:,} parameters, {trainable:,} trainable", *notes])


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
