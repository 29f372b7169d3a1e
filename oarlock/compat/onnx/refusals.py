"""The errors for what cannot be exported. Each names the layer, and the user's line."""

import os
import traceback
from collections.abc import Sequence

import jax
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.compat.onnx.builder import Body
from oarlock.compat.onnx.lowering import PACKAGE, REFUSED
from oarlock.compat.onnx.pruning import nodes_of
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.running import run_vertices
from oarlock.topology.groups.group import Group

_MOST_NAMED = 4
_NOT_THE_USERS = PACKAGE, *(os.path.dirname(each.__file__ or "") + os.sep for each in (jax, np))
_EARLIER = "To export the part before, name an earlier layer as the output."


def layer_title(graph: Graph, name: str) -> str:
    """A layer's name and type."""
    return f"layer {name!r} ({graph.vertices[name].kind.conf.type})"


def check_layers(graph: Graph, outputs: Sequence[str]) -> None:
    """Refuse the layers whose values have no form in a file."""
    for name in graph.needed_for(outputs):
        kind = graph.vertices[name].kind
        if kind.output.sparse:
            raise ConfigError(
                f"Cannot export {layer_title(graph, name)}, which is sparse. Feed its indices to "
                "an embedding as an integer_value_sequence, or make it a dense_vector."
            )
        if isinstance(kind, Group) and kind.step.generator:
            raise ConfigError(
                f"Cannot export {layer_title(graph, name)}, which is a beam search. {_EARLIER}"
            )


def check_operations(graph: Graph, body: Body) -> None:
    """Refuse a pruned graph that still needs an operation with no translation."""
    refused = [node.attributes for node in nodes_of(body) if node.type == REFUSED]
    # Each draw comes with a dozen operations on keys and bits.
    if draws := [each for each in refused if each["what"].startswith("random_bits")]:
        refused = [{**each, "what": "the drawing of random numbers"} for each in draws]
    faults: dict[str, str] = {}
    for each in refused:
        scope = each["scope"]
        layer = max(
            (n for n in graph.vertices if f"{scope}/".startswith(f"{n}/")), key=len, default=""
        )
        places = [layer and layer_title(graph, layer), scope[len(layer) + 1 :], each["source"]]
        where = ", at ".join(filter(None, places))
        faults.setdefault(where, f"{each['what']}{where and ' in '}{where}")
    if named := list(faults.values()):
        more = f"; and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        way_out = "Make the noise an input." if draws else "Compute it in another way."
        raise ConfigError(
            f"Cannot export {'; '.join(named[:_MOST_NAMED])}{more}. There is no translation to "
            f"ONNX for that. {way_out} {_EARLIER}"
        )


def needs_numbers(graph: Graph, error: Exception, has_steps: bool) -> ConfigError:
    """For an error from tracing on symbolic sizes."""
    layers, source = [], ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code is run_vertices.__code__:
            layers.append(frame.f_locals["name"])
        elif not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            source = f", at {frame.f_code.co_filename}:{line} ({frame.f_code.co_name})"
    subject = layer_title(graph, layers[0]) if layers else "the model"
    inner = "".join(f", in its layer {each!r}" for each in layers[1:])
    sizes, cause = "the batch size" + " or a length" * has_steps, str(error).partition("\n")[0]
    return ConfigError(
        f"Cannot export {subject}{inner}{source}: it needs {sizes} as a plain number ({cause}). "
        "In a file those are free, so write jnp in place of NumPy, lax.scan in place of a Python "
        "loop, and jnp.where in place of an `if` on a size."
        + " Or give a max_length, the most steps that the file must take."
        * has_steps
    )
