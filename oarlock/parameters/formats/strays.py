"""Signs of damage in a message that has no checksum.

A changed tag or length often leaves a message that parses, with a layer or a blob set aside as an
unknown field or swallowed by a string. Forks add fields too, so an unknown one alone is no sign.
"""

from collections.abc import Iterable
from pathlib import Path

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from oarlock.base.errors import FileFormatError
from oarlock.proto.caffe2_pb2 import OperatorDef
from oarlock.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter, V1LayerParameter
from oarlock.proto.io import looks_like_text, parsed, unknown_fields

# Forks gave later numbers to fields of other types than those that Caffe went on to add.
_LAST_SETTLED = 100


def check_no_strays(messages: Iterable[Message], path: Path) -> None:
    """Refuse a file in which one of these messages seems to have lost an array."""
    for message in messages:
        if _has_stray_field(message) or _has_stray_text(message):
            raise FileFormatError(
                f"{path} is damaged: a {message.DESCRIPTOR.name} has data in the wrong place."
            )


def caffe_messages(net: NetParameter) -> list[Message]:
    """The parts of a net in which a lost blob shows."""
    specs = [spec for layer in net.layer for spec in layer.param]
    return [net, *net.layers, *net.layer, *specs]


def _has_stray_field(message: Message) -> bool:
    for field in unknown_fields(message):
        known = message.DESCRIPTOR.fields_by_number.get(field.field_number)
        # A fork's own value of an enum is set aside too.
        if known and known.number <= _LAST_SETTLED and known.type != FieldDescriptor.TYPE_ENUM:
            return True
        is_spec = message.DESCRIPTOR.name == "ParamSpec"
        if isinstance(field.data, bytes) and (is_spec or _holds_array(field.data)):
            return True
    return False


def _holds_array(content: bytes) -> bool:
    layers = [parsed(LayerParameter, content), parsed(V1LayerParameter, content)]
    blobs = [parsed(BlobProto, content), *(at for layer in layers if layer for at in layer.blobs)]
    if any(blob and blob.data and (blob.shape.dim or blob.num) for blob in blobs):
        return True
    op = parsed(OperatorDef, content)
    return op is not None and isinstance(op.type, str) and op.type.endswith("Fill")


def _has_stray_text(message: Message) -> bool:
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_STRING:
            texts = [value] if isinstance(value, str | bytes) else value
            if not all(looks_like_text(at.encode() if isinstance(at, str) else at) for at in texts):
                return True
    return False
