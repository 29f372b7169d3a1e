"""Choosing the layers to export, refusing those that cannot be, and translating them in order."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.files import PathLike, as_path, write_bytes
from oarlock.compat.onnx import dense, images, mixed  # noqa: F401
from oarlock.compat.onnx.activations import ACTIVATIONS, finished
from oarlock.compat.onnx.arrays import changes_rows
from oarlock.compat.onnx.builder import TRANSLATIONS, Builder, Node, Refusal, Site, Tensor
from oarlock.compat.onnx.message import require_onnx, serialized
from oarlock.parameters import IParameterPool
from oarlock.parameters.pool import store_of
from oarlock.topology import Layer
from oarlock.topology.compiler.compiled import check_parameters
from oarlock.topology.compiler.graph import DataTypes, Graph, TopologyLike
from oarlock.topology.compiler.vertex import Vertex
from oarlock.trainer.inference import Output

Standardization = Mapping[str, NDArray[Any]]
"""By input, a row of means and a row of scales. Their dtype is that of the input."""

_MOST_NAMED = 8


def export(
    topology: TopologyLike,
    parameters: IParameterPool,
    path: PathLike,
    output: Output | Sequence[Output] | None = None,
    *,
    data_types: DataTypes | None = None,
) -> None:
    """Write what `infer` computes as an ONNX file with a free batch size, atomically.

    Inputs and outputs have the names of their layers. Only the layers that the outputs depend on
    are written, and one that is neither dense nor convolutional raises ConfigError.

    Args:
        output: A layer, its name, or a list of those. By default they are the topology's outputs,
            or if those are costs, the predictions that the costs read.
        data_types: As in `infer`.
    """
    target = as_path(path)
    graph = Graph(topology, data_types)
    write_bytes(target, onnx_bytes(graph, parameters, outputs_of(graph, output), {}, {}))


def outputs_of(graph: Graph, output: Output | Sequence[Output] | None) -> list[str]:
    """The names of the layers that `output` stands for."""
    if output is None:
        return _predictions(graph)
    given = output if isinstance(output, list | tuple) else [output]
    names: list[Any] = [each.name if isinstance(each, Layer) else each for each in given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            "output must be a layer of the topology, its name, or a list of those, got "
            f"{describe(output)}."
        )
    return list(dict.fromkeys(names))


def _predictions(graph: Graph) -> list[str]:
    """As for `infer`, but a Caffe net also lists accuracies and unread labels as outputs."""
    outputs = [name for name in graph.outputs if name not in graph.inputs]
    if not outputs:
        raise ConfigError("The topology lists no output layer. Name the layer to export.")
    judges = {
        name: vertex
        for name in graph.needed_for(outputs)
        if (vertex := graph.vertices[name]).kind.conf.type == "accuracy" or name in graph.costs
    }
    plain = [name for name in outputs if not judges.keys() & graph.needed_for([name])]
    # What a cost with weights of its own reads is not yet a prediction, so it must be refused.
    read = [name if vertex.slots else vertex.sources[0][0] for name, vertex in judges.items()]
    return plain or list(dict.fromkeys(_before_splits(graph, name) for name in read))


def _before_splits(graph: Graph, name: str) -> str:
    """Caffe gives each reader of a blob a copy, under a name that it makes up."""
    vertex = graph.vertices[name]
    is_copy = vertex.kind.conf.type == "addto" and re.search(r"_[0-9]+_split_[0-9]+$", name)
    return _before_splits(graph, vertex.sources[0][0]) if is_copy else name


def onnx_bytes(
    graph: Graph,
    parameters: IParameterPool,
    outputs: Sequence[str],
    standardization: Standardization,
    metadata: Mapping[str, str],
) -> bytes:
    """The file's content. `standardization` has a mean and a scale for some inputs to go by."""
    require_onnx()
    vertices = {name: graph.vertices[name] for name in graph.needed_for(outputs)}
    if fed := [name for name in outputs if name in graph.inputs]:
        raise ArgumentError(f"The output {fed[0]!r} is a data layer. Name a layer that reads it.")
    _refuse([(vertex, _complaint(vertex)) for vertex in vertices.values()])
    store = store_of(parameters)
    used = dict.fromkeys(name for vertex in vertices.values() for name in vertex.slots.values())
    check_parameters(graph, used, store.shapes())
    with store.lock:
        builder = Builder({name: store.read(name) for name in used}, vertices)

    tensors: dict[str, Tensor] = {}
    regrouped: set[str] = set()
    for name, vertex in vertices.items():
        if changes_rows(vertex.kind) or any(source in regrouped for source, _ in vertex.sources):
            regrouped.add(name)
        site = Site(builder, vertex, [tensors[source] for source, _ in vertex.sources])
        if name in graph.inputs:
            tensors[name] = site.result(_standardized(builder, site, standardization.get(name)))
            continue
        before = len(builder.nodes)
        try:
            y = finished(site, site.shaped(TRANSLATIONS[site.conf.type](site), site.shape))
        except Refusal as refusal:
            _refuse([(vertex, str(refusal))])
        if len(builder.nodes) > before and builder.nodes[-1].outputs == [y]:
            builder.nodes[-1].outputs[0] = y = name
        elif name in outputs:
            builder.nodes.append(Node("Identity", [y], [name], {}))
        tensors[name] = site.result(y)
    return serialized(
        builder,
        {name: data.output for name, data in graph.inputs.items() if name in vertices},
        {name: vertices[name].kind.output for name in outputs},
        regrouped,
        [name for name, moments in standardization.items() if moments.dtype == np.float64],
        metadata,
    )


def _standardized(builder: Builder, site: Site, moments: NDArray[Any] | None) -> str:
    name: str = site.conf.name
    if moments is None:
        return name
    mean, scale = builder.fresh(f"{name}/mean"), builder.fresh(f"{name}/scale")
    builder.constants[mean], builder.constants[scale] = moments.reshape(2, *site.shape)
    scaled = site.op("Div", site.op("Sub", name, mean), scale)
    return scaled if moments.dtype == np.float32 else site.cast(scaled, "FLOAT")


def _complaint(vertex: Vertex) -> str | None:
    """Why a layer cannot be exported, or "" if its type says it all."""
    kind, spec = vertex.kind, vertex.kind.output
    if kind.conf.type == "data":
        return "is a sequence" if spec.steps else "is sparse" if spec.sparse else None
    if kind.conf.type not in TRANSLATIONS:
        return ""
    if kind.applies_activation and kind.conf.active_type not in ACTIVATIONS:
        return f"has the activation {kind.conf.active_type}"
    extras = [extra for _, extra in vertex.sources if extra]
    return f"reads the extra output {extras[0]!r}" if extras else None


def _refuse(complaints: Sequence[tuple[Vertex, str | None]]) -> None:
    faults = [
        f"{vertex.kind.conf.name!r} ({vertex.kind.conf.type}){complaint and ', which '}{complaint}"
        for vertex, complaint in complaints
        if complaint is not None
    ]
    if faults:
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        raise ConfigError(
            f"Cannot export layer{'s' * (len(faults) > 1)} {'; '.join(faults[:_MOST_NAMED])}"
            f"{more}. The ONNX export covers dense and convolutional layers. To export the part "
            "before, name an earlier layer as the output."
        )
