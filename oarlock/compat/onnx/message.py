"""A finished graph as the bytes of an ONNX file. The onnx package is imported on use."""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

from oarlock import __version__
from oarlock.base.errors import ConfigError, MissingExtraError
from oarlock.compat.onnx.builder import Builder
from oarlock.topology.compiler.values import Spec

# Old enough for the runtimes that people have, and the first with LayerNormalization.
OPSET, _IR_VERSION = 17, 8
# A protobuf message holds under 2 GiB. The rest is room for the nodes.
_MOST_BYTES = 2**31 - 2**24


def require_onnx() -> Any:
    """The onnx package."""
    try:
        return import_module("onnx")
    except ImportError as error:
        raise MissingExtraError.of("Exporting to ONNX", "onnx", "onnx") from error


def serialized(
    builder: Builder,
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    regrouped: Collection[str],
    doubles: Collection[str],
    metadata: Mapping[str, str],
) -> bytes:
    """The model, whose inputs and outputs start with the axis "batch", unless `regrouped`.

    Real numbers are float32, except in the inputs that `doubles` names.
    """
    onnx = require_onnx()
    helper = onnx.helper
    if (size := sum(each.nbytes for each in builder.constants.values())) > _MOST_BYTES:
        raise ConfigError(
            f"The weights take {size / 2**30:.2f} GiB, and one ONNX file holds less than 2. Export "
            "a part of the model, by naming an earlier layer as the output."
        )

    def declared(name: str, spec: Spec) -> Any:
        real = onnx.TensorProto.DOUBLE if name in doubles else onnx.TensorProto.FLOAT
        type = real if spec.classes is None else onnx.TensorProto.INT64
        rows = None if name in regrouped else "batch"
        return helper.make_tensor_value_info(name, type, [rows, *spec.shape])

    model = onnx.ModelProto(
        ir_version=_IR_VERSION,
        opset_import=[helper.make_opsetid("", OPSET)],
        producer_name="oarlock",
        producer_version=__version__,
    )
    helper.set_model_props(model, dict(metadata))
    graph = model.graph
    graph.name = "oarlock"
    graph.input.extend(declared(*each) for each in inputs.items())
    graph.output.extend(declared(*each) for each in outputs.items())
    graph.node.extend(
        helper.make_node(node.type, node.inputs, node.outputs, node.outputs[0], **node.attributes)
        for node in builder.nodes
    )
    for name, array in builder.constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    content: bytes = model.SerializeToString()
    return content
