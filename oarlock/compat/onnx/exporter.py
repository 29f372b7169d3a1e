"""Exporting a model: tracing it as freely as it allows, lowering that, and checking the file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.files import PathLike, as_path, write_bytes
from oarlock.compat.onnx.assembly import assembled
from oarlock.compat.onnx.builder import Body
from oarlock.compat.onnx.checking import disagreement
from oarlock.compat.onnx.message import require, serialized
from oarlock.compat.onnx.outputs import outputs_of
from oarlock.compat.onnx.pruning import prune
from oarlock.compat.onnx.refusals import check_layers, check_operations, needs_numbers
from oarlock.compat.onnx.sizes import bounded, plain, ways
from oarlock.compat.onnx.tables import metadata_of
from oarlock.compat.onnx.tracing import SHORTEST, length_rules, traced
from oarlock.parameters import IParameterPool
from oarlock.parameters.pool import store_of
from oarlock.proto.dtypes import unpacked
from oarlock.proto.shapes import parameter_dtype, parameter_shape
from oarlock.topology.compiler.compiled import check_parameters
from oarlock.topology.compiler.graph import DataTypes, Graph, TopologyLike
from oarlock.topology.functions.topology import unpinned
from oarlock.trainer.inference import Output, infer


def export(
    topology: TopologyLike,
    parameters: IParameterPool,
    path: PathLike,
    output: Output | Sequence[Output] | None = None,
    *,
    data_types: DataTypes | None = None,
    max_length: int | None = None,
    check: bool = True,
) -> None:
    """Write what `infer` computes as an ONNX file with a free batch size and lengths, atomically.

    Inputs and outputs have the names of their layers. A sequence is `<name>`, padded at its end,
    and a boolean `<name>_mask`. Only what the outputs depend on is written. An operation with no
    translation raises ConfigError, which says where it is.

    Args:
        topology: The model. It may be the one that was trained, with its cost.
        parameters: The pool with its weights.
        path: The file to write.
        output: A layer, its name, or a list of those. By default they are the topology's outputs,
            or if those are costs, the predictions that the costs read.
        data_types: As in `infer`.
        max_length: The most steps that the file takes in a sequence. A model that cannot be traced
            with a free length needs it, and then computes that many steps for every batch.
        check: First run the file in ONNX Runtime on made-up samples, and refuse it unless it gives
            what `infer` does.

    Example:
        >>> import numpy as np
        >>> import onnxruntime
        >>> from oarlock import parameters, topology
        >>> from oarlock.compat import onnx
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> onnx.export(model, parameters.create(model), "model.onnx")
        >>> session = onnxruntime.InferenceSession("model.onnx")
        >>> (scores,) = session.run(None, {"x": np.ones((5, 3), np.float32)})
        >>> scores.shape
        (5, 2)
    """
    target = as_path(path)
    job = Export(topology, parameters, output, data_types)
    write_bytes(target, job.file(max_length=max_length, check=check).content)


@dataclass(frozen=True)
class File:
    """The bytes to write, and the graph in them."""

    content: bytes = field(repr=False)
    body: Body = field(repr=False)


class Export:
    """A model's outputs and the weights that they need.

    Attributes:
        inputs: The data layers that the outputs depend on.
    """

    def __init__(
        self,
        topology: TopologyLike,
        parameters: IParameterPool,
        output: Output | Sequence[Output] | None = None,
        data_types: DataTypes | None = None,
    ) -> None:
        require("onnx")
        self._model, self._data_types = (topology, parameters), data_types
        # A pin would keep the symbolic shapes, to trace on them again when training goes on.
        self.graph = graph = Graph(unpinned(topology), data_types)
        self.outputs = outputs_of(graph, output)
        self._vertices = {name: graph.vertices[name] for name in graph.needed_for(self.outputs)}
        self.inputs = {name: data for name, data in graph.inputs.items() if name in self._vertices}
        if fed := [name for name in self.outputs if name in graph.inputs]:
            raise ArgumentError(
                f"The output {fed[0]!r} is a data layer. Name a layer that reads it."
            )
        check_layers(graph, self.outputs)
        self._has_steps = any(data.output.steps for data in self.inputs.values())
        used = dict.fromkeys(name for v in self._vertices.values() for name in v.slots.values())
        store = store_of(parameters)
        check_parameters(graph, used, store.shapes())
        with store.lock:
            self._weights = {name: self._weight(name, store.read(name)) for name in used}

    def _weight(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        config = self.graph.parameters[name]
        array = unpacked(array, parameter_shape(config), parameter_dtype(config))
        return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))

    def file(
        self,
        *,
        max_length: int | None = None,
        check: bool = True,
    ) -> File:
        """The first that passes the check."""
        most = None if max_length is None else whole_number("max_length", max_length)
        graph, fault = self.graph, None
        failures: list[Exception] = []
        trace = partial(traced, graph, self.outputs, self._weights)
        limits = [rule.most for rule in length_rules(graph, self._vertices) if rule.most]
        for sizes in ways(self._vertices, most, check):
            try:
                found = (
                    bounded(trace, sizes, max(limits, default=None))
                    if self._has_steps
                    else trace(sizes)
                )
            except Exception as error:
                # An error about the plain length says more than one about the rounded.
                failures.insert(len(failures) if sizes.rounded else 0, error)
                continue
            made = assembled(graph, self.outputs, self._weights, found)
            prune(made.body)
            check_operations(graph, made.body)
            content = serialized(made.body, metadata_of(graph, self.inputs, self.outputs))
            sizes = replace(
                sizes, most=min(filter(None, [found.sizes.most, *limits]), default=None)
            )
            fault = check and disagreement(content, made, self.inputs, sizes, self._infer)
            if not fault:
                return File(content, made.body)
        if fault:
            raise ConfigError(
                f"The ONNX file would not give what infer does, so it was not written: {fault}. "
                "Look for code that compares a size with ==, or for a value that a function "
                "closes over and that has changed. If such samples cannot occur, turn off `check`."
            )
        # What fails on plain sizes too is no fault of the export, and raises its own error here.
        trace(plain(sizes, most or SHORTEST))
        raise needs_numbers(graph, failures[0], self._has_steps and not most) from failures[0]

    def _infer(self, samples: list[dict[str, Any]]) -> Any:
        options: Any = {"batch_size": len(samples), "data_types": self._data_types}
        return infer(*self._model, samples, self.outputs, **options)
