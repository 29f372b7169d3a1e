"""A finished graph as the bytes of an ONNX file. The onnx package is imported on use."""

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from oarlock import __version__
from oarlock.base.errors import ConfigError, MissingExtraError
from oarlock.compat.onnx.builder import Body, Node, Tensor, is_static
from oarlock.compat.onnx.pruning import nodes_of

# Old enough for the runtimes that people have, and the first with LayerNormalization.
OPSET, _IR_VERSION = 17, 8
# The operators that are not in the default domain, with its version.
_DOMAINS = {"LabelEncoder": ("ai.onnx.ml", 2), "Tokenizer": ("com.microsoft", 1)}
# A protobuf message holds under 2 GiB. The rest is room for the nodes.
_MOST_BYTES = 2**31 - 2**24


def require(package: str) -> Any:
    """onnx or onnxruntime."""
    try:
        return import_module(package)
    except ImportError as error:
        raise MissingExtraError.of("Exporting to ONNX", package, "onnx") from error


def _initializers(body: Body) -> dict[str, Any]:
    """One that is only ever reshaped is stored in that shape, where tools look for weights."""
    uses = Counter(each for node in nodes_of(body) for each in node.inputs if each)
    arrays = {each.name: each.value for each in uses if each.value is not None}
    kept = []
    for node in body.nodes:
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        if node.type == "Reshape" and x and x.value is not None and y.is_fixed and uses[x] == 1:
            arrays[x.name], y.name = x.value.reshape(y.shape), x.name
        else:
            kept.append(node)
    body.nodes = kept
    read = {each.name for node in nodes_of(body) for each in node.inputs if each}
    return {name: array for name, array in arrays.items() if name in read}


def serialized(body: Body, metadata: Mapping[str, str]) -> bytes:
    """The model of a pruned graph."""
    onnx, arrays = require("onnx"), _initializers(body)
    if (size := sum(each.nbytes for each in arrays.values())) > _MOST_BYTES:
        raise ConfigError(
            f"The weights take {size / 2**30:.2f} GiB, and one ONNX file holds less than 2. Export "
            "a part of the model, by naming an earlier layer as the output."
        )
    others = dict(_DOMAINS[node.type] for node in body.nodes if node.type in _DOMAINS)
    model = onnx.ModelProto(
        ir_version=_IR_VERSION,
        opset_import=[onnx.helper.make_opsetid(*each) for each in {"": OPSET, **others}.items()],
        producer_name="oarlock",
        producer_version=__version__,
        graph=_graph(onnx.helper, body, "oarlock"),
    )
    onnx.helper.set_model_props(model, dict(metadata))
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    content: bytes = model.SerializeToString()
    return content


def _graph(helper: Any, body: Body, name: str) -> Any:
    def declared(x: Tensor) -> Any:
        shape = x.shape and [
            n if isinstance(n, str) else int(n) if is_static(n) else None for n in x.shape
        ]
        return helper.make_tensor_value_info(
            x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape
        )

    def attribute(value: Any, name: str) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return _graph(helper, value, name) if isinstance(value, Body) else value

    def written(node: Node) -> Any:
        inputs, outputs = (
            [e.name if e else "" for e in all] for all in (node.inputs, node.outputs)
        )
        settings = {k: attribute(v, f"{outputs[0]}/{k}") for k, v in node.attributes.items()}
        domain, _ = _DOMAINS.get(node.type, (None, OPSET))
        return helper.make_node(node.type, inputs, outputs, outputs[0], domain=domain, **settings)

    ends = [list(map(declared, each)) for each in (body.inputs, body.outputs)]
    return helper.make_graph(list(map(written, body.nodes)), name, *ends)
