"""Reading a net's definition, and bringing its old forms up to date."""

from typing import Any, NamedTuple

from oarlock.base.errors import ConfigError
from oarlock.base.files import PathLike, as_path
from oarlock.proto.caffe_pb2 import LayerParameter, NetParameter, V1LayerParameter
from oarlock.proto.io import read_message

_V1_NAMES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


class Definition(NamedTuple):
    """A net in today's form, and what errors call it."""

    message: NetParameter
    origin: str

    def error(self, complaint: str) -> ConfigError:
        return ConfigError(f"{self.origin} {complaint}")

    def layer_error(self, layer: LayerParameter, complaint: str) -> ConfigError:
        return ConfigError(f"In {self.origin}, layer {layer.name!r} ({layer.type}) {complaint}")


def definition_of(source: PathLike | NetParameter | Definition, origin: str = "") -> Definition:
    """A copy of a net, given as a file or a message, that is free to be changed."""
    if isinstance(source, Definition):
        source, origin = source
    if isinstance(source, NetParameter):
        net = Definition(NetParameter(), origin or "the net given")
        net.message.CopyFrom(source)
    else:
        path = as_path(source, "The net")
        net = Definition(read_message(path, [NetParameter]), str(path))
    if net.message.layers and net.message.layer:
        raise net.error("has both `layer` and the older `layers`. Use one of them throughout.")
    net.message.layer.extend([_from_v1(old, net) for old in net.message.layers])
    net.message.ClearField("layers")
    _add_input_layer(net)
    for layer in net.message.layer:
        if (pooling := layer.pooling_param).HasField("ceil_mode"):
            mode = pooling.CEIL if pooling.ceil_mode else pooling.FLOOR
            if pooling.HasField("round_mode") and pooling.round_mode != mode:
                raise net.layer_error(layer, "has a ceil_mode and a round_mode that disagree.")
            pooling.round_mode = mode
            pooling.ClearField("ceil_mode")
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0
    return net


def _from_v1(old: Any, net: Definition) -> LayerParameter:
    if old.HasField("layer"):
        raise net.error(
            "is in Caffe's first format, V0, which oarlock does not run. Convert it with Caffe's "
            "upgrade_net_proto_text."
        )
    fields = {field.name: value for field, value in old.ListFields()}
    enum = V1LayerParameter.LayerType.Name(old.type)
    fields["type"] = _V1_NAMES.get(enum, enum.title().replace("_", ""))
    by_blob = {new: fields.pop(name, ()) for name, new in _V1_PARAM_FIELDS.items()}
    layer: Any = LayerParameter(**fields)
    for at in range(max(map(len, by_blob.values()))):
        layer.param.add(**{name: each[at] for name, each in by_blob.items() if at < len(each)})
    for own in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            if own.HasField(name):
                setattr(layer.transform_param, name, getattr(own, name))
                own.ClearField(name)
    upgraded: LayerParameter = layer
    return upgraded


def _add_input_layer(net: Definition) -> None:
    message = net.message
    shapes, dims = [list(each.dim) for each in message.input_shape], list(message.input_dim)
    count = len(message.input)
    if (len(shapes), len(dims)) not in ((count, 0), (0, 4 * count), (0, 0)):
        raise net.error(
            f"has {count} input(s), {len(shapes)} input_shape and {len(dims)} input_dim. Give each "
            "input one input_shape, or each four input_dim."
        )
    if count:
        layer = LayerParameter(name="input", type="Input", top=message.input)
        for shape in shapes or [dims[at : at + 4] for at in range(0, len(dims), 4)]:
            layer.input_param.shape.add(dim=shape)
        message.layer.insert(0, layer)
    del message.input[:], message.input_shape[:], message.input_dim[:]
