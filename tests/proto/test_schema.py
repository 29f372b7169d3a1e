"""The schema against PaddlePaddle's, and the generated modules against the .proto files."""

import re
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from oarlock import proto
from oarlock.proto import (
    data_config_pb2,
    model_config_pb2,
    parameter_config_pb2,
    trainer_config_pb2,
)

FILES = [
    FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    for module in (data_config_pb2, model_config_pb2, parameter_config_pb2, trainer_config_pb2)
]
FIELD = re.compile(r"^\s*(opt|req|rep)\w+ ([\w.]+) (\w+) = (\d+)(?: \[(.*)\])?;", re.MULTILINE)


def row(name, number, label, type, default):
    """A field in a form in which 1e-05 equals 0.00001, and a quoted default a bare one."""
    value = float(default) if default and type in ("double", "float") else default.strip('"')
    return name, int(number), label, type, bool(default), value


def generated():
    def describe(field):
        label = FieldDescriptorProto.Label.Name(field.label)[6:9].lower()
        scalar = FieldDescriptorProto.Type.Name(field.type)[5:].lower()
        default = (field.default_value or '""') if field.HasField("default_value") else ""
        type = field.type_name.rpartition(".")[2] or scalar
        return row(
            field.name, field.number, label + " packed" * field.options.packed, type, default
        )

    return {m.name: set(map(describe, m.field)) for file in FILES for m in file.message_type}


def test_generated_modules_are_up_to_date():
    declared = {}
    for path in Path(proto.__file__).parent.glob("*.proto"):
        for message, body in re.findall(r"^message (\w+) {(.*?)^}", path.read_text(), re.M | re.S):
            declared[message] = {
                row(
                    name,
                    number,
                    label + " packed" * option.startswith("packed"),
                    type,
                    option.partition("default = ")[2],
                )
                for label, type, name, number, option in FIELD.findall(body)
            }
    assert declared == generated(), "Run make proto."


def test_fields_below_1000_are_exactly_paddles(shared):
    text = shared("specs/paddle.md").read_text()
    sections = re.findall(r"^#### (\w+)\n\n((?:\|.*\n)+)", text, re.MULTILINE)
    assert len(sections) >= 34
    ours = generated()
    for message, table in sections:
        paddles = {row(*map(str.strip, line.split("|")[1:6])) for line in table.splitlines()[2:]}
        assert {field for field in ours[message] if field[1] < 1000} == paddles, message


def test_names_cannot_clash_with_another_library_in_the_process():
    for file in FILES:
        assert file.name.startswith("oarlock/")
        assert file.package.startswith("oarlock")
