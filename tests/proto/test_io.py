"""Messages as text and binary files."""

import codecs
import struct

import pytest

from oarlock import ArgumentError, ConfigError, FileAccessError, FileFormatError
from oarlock.proto import ModelConfig
from oarlock.proto.io import BINARY_SUFFIXES, TEXT_SUFFIXES, read_message, write_message

TEXT = """\
type: "nn"
layers { name: "größe" type: "data" size: 3 }
# A comment must end with its line.
layers { name: "out" type: "addto" drop_rate: 0.1 coeff: 1 }
"""
MODEL = ModelConfig(
    type="nn",
    layers=[
        {"name": "größe", "type": "data", "size": 3},
        {"name": "out", "type": "addto", "drop_rate": 0.1, "coeff": 1},
    ],
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "model").write_bytes(content)
        return read_message(path, [ModelConfig])

    return read


@pytest.mark.parametrize("suffix", [*TEXT_SUFFIXES, *BINARY_SUFFIXES, ".PB"])
def test_the_suffix_chooses_the_form_and_reading_goes_by_content(read, tmp_path, suffix):
    write_message(MODEL, path := tmp_path / f"saved{suffix}")
    assert path.read_bytes().startswith(b'type: "nn"') == (suffix in TEXT_SUFFIXES)
    found = read(path.read_bytes())
    assert found == MODEL
    assert found.layers[1].HasField("coeff")


def test_a_refused_save_writes_nothing(tmp_path):
    with pytest.raises(ArgumentError, match="names no format"):
        write_message(MODEL, tmp_path / "model.json")
    with pytest.raises(ConfigError, match=r"required field layers\[0\].type"):
        write_message(ModelConfig(type="nn", layers=[{"name": "x"}]), tmp_path / "model.pb")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(FileAccessError, match="Cannot read"):
        read_message(tmp_path / name, [ModelConfig])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_is_read_as_people_save_it(read, encoding, line_end):
    assert read(TEXT.replace("\n", line_end).encode(encoding)) == MODEL


def test_big_endian_text_is_read(read):
    assert read(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")) == MODEL


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("drop_rate", "droprate", 'line 4: .*no field named "droprate"'),
        ("size: 3", "size: three", "line 2: .*three"),
        ("size: 3", "size: 3 size: 4", "line 2: .*multiple"),
        ("0.1", "0,1", "line 4"),
        ("coeff: 1 }", "coeff: 1", 'line 4: .*Expected "}"'),
        ('type: "addto"', "", r"lacks the required field layers\[1\].type"),
    ],
)
def test_a_mistake_in_text_is_located(read, line_end, right, wrong, message):
    with pytest.raises(FileFormatError, match=message):
        read(TEXT.replace(right, wrong).rstrip().replace("\n", line_end).encode())


def test_an_error_on_a_very_long_line_is_short(read):
    with pytest.raises(FileFormatError, match="line 1") as caught:
        read(b'output_layer_names: "x" ' * 1000 + b'type: "nn')
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (MODEL.SerializeToString()[:-3], "may be cut short"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "another kind of file"),
        (MODEL.SerializeToString().replace(b"out", b"o\xfft"), "damaged|another kind"),
    ],
)
def test_other_content_is_refused(read, content, message):
    with pytest.raises(FileFormatError, match=message):
        read(content)


def varint(n):
    return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n // 128)


def block(number, *parts):
    content = b"".join(parts)
    return varint(number * 8 + 2) + varint(len(content)) + content


def whole(number, value):
    return varint(number * 8) + varint(value)


def single(number, value):
    return varint(number * 8 + 5) + struct.pack("<f", value)


def model_with(*layer_fields, rest=b""):
    return block(1, b"nn") + block(2, block(1, b"a"), block(2, b"norm"), *layer_fields) + rest


def test_floats_written_by_paddle_0_9_are_read_as_doubles(read):
    sizes = [whole(number, 3) for number in (2, 3, 6, 7)]
    norm = block(5, block(1, b"cmrnorm-projection"), *sizes, single(4, 0.125), single(5, 0.75))
    found = read(
        model_with(
            block(5, block(1, b"x"), norm),
            single(10, 0.5),
            block(17, struct.pack("<4f", 0.5, 0.25, 0.125, 0.125)),
            rest=block(3, block(1, b"w"), whole(2, 6), single(6, 0.25)),
        )
    )
    (conf,), (parameter,) = found.layers, found.parameters
    assert (conf.drop_rate, parameter.initial_std) == (0.5, 0.25)
    assert (conf.inputs[0].norm_conf.scale, conf.inputs[0].norm_conf.pow) == (0.125, 0.75)
    assert conf.neg_sampling_dist == [0.5, 0.25, 0.125, 0.125]
    assert read(found.SerializeToString()) == found


def test_a_field_of_a_newer_oarlock_is_refused_and_one_of_a_newer_paddle_is_not(read):
    with pytest.raises(FileFormatError, match="field 1999 of LayerConfig.*Upgrade"):
        read(model_with(whole(1999, 1)))
    assert read(model_with(whole(99, 1))).layers[0].name == "a"
