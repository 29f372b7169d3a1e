"""The first release declared every parameter as float32, and narrowed 64-bit fields under x64."""

import json

from oarlock.proto import LayerConfig, ModelConfig
from oarlock.proto.dtypes import is_packed_shape
from oarlock.proto.shapes import parameter_dtype, parameter_shape
from oarlock.proto.starts import FROM_CODE
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.data_type import ARRAY, NARROWED


def add_leaf_dtypes(stored: ModelConfig, current: ModelConfig) -> None:
    """Give functions' leaves and array fields the dtypes that their namesakes in `current` have."""
    if any(each.HasField("dtype") for each in stored.parameters):
        return
    parameters = {each.name: each for each in current.parameters if each.HasField("dtype")}
    shapes = {}
    for old in stored.parameters:
        if (new := parameters.get(old.name)) and old.initial_strategy == FROM_CODE:
            old.dtype = new.dtype
            if is_packed_shape(parameter_shape(old), parameter_shape(new), parameter_dtype(new)):
                old.size, old.dims[:] = new.size, new.dims
                shapes[old.name] = list(new.dims)
    layers = {each.name: each for each in current.layers}
    for layer in stored.layers:
        if layer.input_type.type == ARRAY and layer.name in layers:
            _widen_field(layer, layers[layer.name])
        elif slots := {k: shapes[name] for k, name in bound_slots(layer).items() if name in shapes}:
            options = json.loads(layer.options)
            layer.options = json.dumps({**options, "state": {**options["state"], **slots}})


def _widen_field(old: LayerConfig, new: LayerConfig) -> None:
    if new.input_type.type == ARRAY:
        before, now = (json.loads(each.options)["dtype"] for each in (old, new))
        if NARROWED.get(now) == before:
            old.options = new.options
