"""The work of `oarlock export`."""

import argparse
import json

from oarlock.base.errors import ArgumentError
from oarlock.base.files import as_path, write_bytes
from oarlock.cli.runs.folder import open_model, output_path
from oarlock.cli.runs.predictions import classes_of
from oarlock.compat.onnx.exporter import onnx_bytes, outputs_of
from oarlock.compat.onnx.message import require_onnx
from oarlock.topology.graph import Graph


def export(options: argparse.Namespace) -> None:
    """A run's standardization becomes part of the graph, and its columns and classes metadata."""
    target = output_path(options.target, options.model, options.weights)
    # This also catches `oarlock export net.prototxt net.caffemodel`, before it costs the weights.
    if target.suffix.lower() != ".onnx":
        raise ArgumentError(
            f"The file to write must end in .onnx, got {target}. Weights go after --weights."
        )
    require_onnx()
    trained = open_model(as_path(options.model), options.weights)
    graph, feeds = Graph(trained.config), trained.record.feeds if trained.record else {}
    outputs = outputs_of(graph, options.output)
    inputs = [name for name in graph.needed_for(outputs) if name in graph.inputs]
    fed = {name: feeds[name] for name in inputs if name in feeds}
    notes = {
        **{f"columns/{name}": feed.columns for name, feed in fed.items()},
        **{f"classes/{name}": feed.classes for name, feed in fed.items()},
        **{f"classes/{name}": classes_of(graph, feeds, name) for name in outputs if feeds},
    }
    metadata = {key: json.dumps(value) for key, value in notes.items() if value}
    scales = {name: (feed.mean, feed.scale) for name, feed in fed.items()}
    write_bytes(target, onnx_bytes(graph, trained.pool, outputs, scales, metadata))
    print(f"Wrote {target}.")
    for role, names in (("input", inputs), ("output", outputs)):
        for name in names:
            shape = " x ".join(map(str, ("batch", *graph.vertices[name].kind.output.shape)))
            print(f"  {role} {name}: {shape}")
