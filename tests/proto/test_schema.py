"""The schemas against Paddle's and Caffe's, and the generated modules against their sources."""

import re
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from oarlock import proto
from oarlock.proto import (
    caffe2_pb2,
    caffe_pb2,
    data_config_pb2,
    model_config_pb2,
    parameter_config_pb2,
    singa_pb2,
    trainer_config_pb2,
)

PADDLES = (data_config_pb2, model_config_pb2, parameter_config_pb2, trainer_config_pb2)
MODULES = (*PADDLES, caffe_pb2, caffe2_pb2, singa_pb2)
FIELD = re.compile(r"^  (opt|req|rep)\w+ ([\w.]+) (\w+) = (\d+)(?: \[(.*)\])?;", re.MULTILINE)


def row(name, number, label, type, default):
    """A field in a form in which 1e-05 equals 0.00001, and a quoted default a bare one."""
    value = float(default) if default and type in ("double", "float") else default.strip('"')
    return name, int(number), label, type, bool(default), value


def generated(*modules):
    def describe(field):
        label = FieldDescriptorProto.Label.Name(field.label)[6:9].lower()
        scalar = FieldDescriptorProto.Type.Name(field.type)[5:].lower()
        default = (field.default_value or '""') if field.HasField("default_value") else ""
        type = field.type_name.rpartition(".")[2] or scalar
        return row(
            field.name, field.number, label + " packed" * field.options.packed, type, default
        )

    files = [FileDescriptorProto.FromString(each.DESCRIPTOR.serialized_pb) for each in modules]
    return {m.name: set(map(describe, m.field)) for file in files for m in file.message_type}


def test_generated_modules_are_up_to_date():
    paths = sorted(Path(proto.__file__).parent.glob("*.proto"))
    assert len(paths) == len(MODULES)
    for path in paths:
        declared = {}
        for message, body in re.findall(r"^message (\w+) {(.*?)^}", path.read_text(), re.M | re.S):
            declared[message] = {
                row(
                    name,
                    number,
                    label + " packed" * option.startswith("packed"),
                    type.rpartition(".")[2],
                    option.partition("default = ")[2],
                )
                for label, type, name, number, option in FIELD.findall(body)
            }
        assert declared == generated(getattr(proto, f"{path.stem}_pb2")), "Run make proto."


def test_fields_below_1000_are_exactly_paddles(shared):
    text = shared("specs/paddle.md").read_text()
    sections = re.findall(r"^#### (\w+)\n\n((?:\|.*\n)+)", text, re.MULTILINE)
    assert len(sections) >= 34
    ours = generated(*PADDLES)
    for message, table in sections:
        paddles = {row(*map(str.strip, line.split("|")[1:6])) for line in table.splitlines()[2:]}
        assert {field for field in ours[message] if field[1] < 1000} == paddles, message


# What the forks have added to Caffe's own messages.
OF_FORKS = {
    "upsample_param": 149,
    "shuffle_channel_param": 164,
    "interp_param": 166,
    "permute_param": 202,
    "prior_box_param": 203,
    "detection_output_param": 204,
    "norm_param": 206,
    "roi_pooling_param": 8266711,
    "scale_train": 2,
    "ceil_mode": 113,
}


def test_caffes_fields_are_exactly_those_of_caffe_dragon_and_the_forks(shared):
    theirs = {}
    for line in shared("specs/caffe.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 6 and cells[2].isdigit():
            message, name, number, label, type, default = cells
            label = label[:3] + " packed" * label.endswith("packed")
            field = row(name.split()[0], number, label, type.rpartition(".")[2], default)
            theirs.setdefault(message, set()).add(field)
    ours = generated(caffe_pb2)
    assert {name: fields & ours[name] for name, fields in theirs.items()} == theirs
    assert dict(field[:2] for name in theirs for field in ours[name] - theirs[name]) == OF_FORKS


def test_names_cannot_clash_with_another_library_in_the_process():
    for module in MODULES:
        assert module.DESCRIPTOR.name.startswith("oarlock/")
        assert module.DESCRIPTOR.package.startswith("oarlock")
