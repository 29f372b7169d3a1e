"""Caffe2's helpers, against the messages that Caffe2 made."""

import enum
import json

import jax.numpy as jnp
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from oarlock import ArgumentError, FileFormatError, OarlockError
from oarlock.compat.caffe2 import caffe2_pb2, utils
from oarlock.compat.caffe2.caffe2_pb2 import (
    Argument,
    NetDef,
    OperatorDef,
    TensorProto,
    TensorProtos,
)
from oarlock.parameters import ParameterPool
from oarlock.proto.caffe_pb2 import BlobProto
from tests.parameters.formats.samples import HOLDS, any_bits, bits

OP = OperatorDef(input=["x"], output=["y"], type="Relu")


def test_every_tensor_reads_to_its_values_and_is_written_as_caffe2_writes_it(shared):
    folder = shared("reference/caffe2/tensors")
    with np.load(folder / "expected.npz") as expected:
        assert len(expected) == len(list(folder.glob("*.pb")))
        for stem, array in expected.items():
            tensor = TensorProto.FromString((folder / f"{stem}.pb").read_bytes())
            assert bits(utils.Caffe2TensorToNumpyArray(tensor)) == bits(array), stem
            if not stem.startswith("assembled"):
                tensor.ClearField("segment")
                tensor.ClearField("device_detail")
                ours = utils.NumpyArrayToCaffe2Tensor(array, tensor.name)
                assert ours.SerializeToString() == tensor.SerializeToString(), stem


@pytest.mark.parametrize("dtype", HOLDS["w.tensors.pb"])
def test_every_type_comes_back_from_either_byte_order(dtype):
    array = any_bits(np.random.default_rng(0), dtype, (5, 4)).T
    for given in (
        array,
        array.byteswap().view(array.dtype.newbyteorder()) if dtype != "bytes" else array,
    ):
        result = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(given))
        assert bits(result) == bits(array)
        assert result.flags.writeable


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"data_type": "FLOAT16", "byte_data": b"\0\x3c"}, np.float16(1)),
        ({"data_type": "INT16", "raw_data": b"\xfe\xff"}, np.int16(-2)),
        ({"data_format": 1, "raw_data": b"\xc0\x3f"}, np.float32(1.5)),
        ({"data_type": "STRING", "string_data": [b"a\0"]}, np.array(b"a\0", object)),
    ],
)
def test_the_other_ways_to_store_values(fields, expected):
    assert bits(utils.Caffe2TensorToNumpyArray(TensorProto(**fields))) == bits(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [2], "float_data": [1]},
        {"dims": [-1], "float_data": [1]},
        {"data_type": "UINT8", "int32_data": [256]},
        {"data_type": "BOOL", "int32_data": [2]},
        {"dims": [2], "float_data": [1, 2], "segment": {"begin": 1, "end": 3}},
        {"data_type": "UNDEFINED"},
    ],
)
def test_a_tensor_with_no_sure_values_is_refused(fields):
    with pytest.raises(FileFormatError, match="Tensor 'w'"):
        utils.Caffe2TensorToNumpyArray(TensorProto(name="w", **fields))


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "complex64", jnp.bfloat16])
def test_a_type_that_caffe2_lacks_is_its_runtime_error_and_ours(dtype):
    with pytest.raises(RuntimeError, match="no type for") as raised:
        utils.NumpyArrayToCaffe2Tensor(np.zeros(2, dtype))
    assert isinstance(raised.value, OarlockError)


def test_caffe_blobs(shared):
    mean = BlobProto.FromString(shared("reference/caffe/data/mean.binaryproto").read_bytes())
    with np.load(shared("reference/caffe/data/arrays.npz")) as arrays:
        assert bits(utils.CaffeBlobToNumpyArray(mean)) == bits(arrays["mean"].reshape(1, 3, 9, 8))
    double = BlobProto(num=0, shape={"dim": [1, 2]}, double_data=[0.1, 2])
    assert bits(utils.CaffeBlobToNumpyArray(double)) == bits([[0.1, 2]])
    with pytest.raises(ArgumentError, match="must be a BlobProto"):
        utils.CaffeBlobToNumpyArray(TensorProto())


def rebuilt(given):
    kind, value = given["type"], given["value"]
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](map(rebuilt, value))
    if kind == "message":
        return getattr(caffe2_pb2, given["class"]).FromString(bytes.fromhex(value))
    if "dtype" in given:
        array = np.array(value, given["dtype"])
        return array if kind == "ndarray" else array[()]
    return bytes.fromhex(value) if kind == "bytes" else value


def test_every_argument_is_the_bytes_that_caffe2_made(shared):
    folder = shared("reference/caffe2/arguments")
    cases = json.loads((folder / "expected.json").read_bytes())
    assert len(cases) > 30
    for key, case in cases.items():
        if "error" in case:
            with pytest.raises(ArgumentError, match=key):
                utils.MakeArgument(key, rebuilt(case["input"]))
        elif "input" in case:
            made = utils.MakeArgument(key, rebuilt(case["input"]))
            assert made.SerializeToString() == (folder / f"{key}.pb").read_bytes(), key


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        ((at / 2 for at in range(3)), {"floats": [0, 0.5, 1]}),
        ([np.float32(1), 2.0], {"floats": [1, 2]}),
        ([np.int32(3), np.True_], {"ints": [3, 1]}),
        (enum.IntEnum("Mode", "A B").B, {"i": 2}),
        (bytearray(b"\1\2"), {"ints": [1, 2]}),
        (1e300, {"f": np.inf}),
        (np.array([["é"], ["b"]]), {"strings": ["é".encode(), b"b"]}),
        (np.ones(2, jnp.bfloat16), {"floats": [1, 1]}),
    ],
)
def test_values_that_caffe2_dropped_or_refused(value, fields):
    assert utils.MakeArgument("key", value) == Argument(name="key", **fields)


@pytest.mark.parametrize("value", [{"a": 1}, 1j, np.array([1j]), np.uint64([2**63]), [b"a", 1]])
def test_values_that_an_argument_cannot_hold(value):
    with pytest.raises(ArgumentError, match="'key'"):
        utils.MakeArgument("key", value)


def test_text_and_binary_read_alike_and_convert(shared, tmp_path):
    folder = shared("reference/caffe2/netdef")
    binary, text = (folder / "net.pb").read_bytes(), (folder / "net.pbtxt").read_bytes()
    for content in (binary, text, text.decode()):
        assert utils.TryReadProtoWithClass(NetDef, content).SerializeToString() == binary
    assert text_format.MessageToString(NetDef.FromString(binary), as_utf8=False) == text.decode()
    for name in ("net.pbtxt", "net.pb"):
        assert utils.ConvertProtoToBinary(NetDef, folder / name, tmp_path / "out") is None
        assert (tmp_path / "out").read_bytes() == binary
    with pytest.raises(DecodeError, match="net.json, line 1"):
        utils.ConvertProtoToBinary(NetDef, folder / "net.json", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == binary


def test_binary_that_looks_like_a_comment_and_text_that_is_one(shared):
    content = shared("reference/caffe2/netdef/comment_lookalike.pb").read_bytes()
    assert utils.TryReadProtoWithClass(NetDef, content).name == content[2:].decode()
    assert utils.TryReadProtoWithClass(NetDef, b"\n\3abc").name == "abc"
    assert utils.TryReadProtoWithClass(NetDef, b"\n\tnine long").name == "nine long"
    for blank in (b"", "", b"\n# nothing\n"):
        assert utils.TryReadProtoWithClass(NetDef, blank) == NetDef()


def test_the_old_name_of_a_devices_id():
    net = utils.TryReadProtoWithClass(
        NetDef, 'name: "cuda_gpu_id" device_option { cuda_gpu_id: 2 }'
    )
    assert (net.name, net.device_option.device_id) == ("cuda_gpu_id", 2)


@pytest.mark.parametrize(
    "content", ['name: "a"\nnmae: "b"', b'name: "a"\nnmae: "b"', b"\xff\xfe\1"]
)
def test_what_is_neither_is_a_decode_error_and_ours(content):
    with pytest.raises(DecodeError, match="line 2.*nmae" if len(content) > 3 else None) as raised:
        utils.TryReadProtoWithClass(NetDef, content)
    assert isinstance(raised.value, FileFormatError)


def test_the_class_that_fits_wins_whatever_the_order():
    tensor = TensorProto(dims=[1], data_type="FLOAT", float_data=[2], name="w")
    messages = [NetDef(name="net", op=[OP]), OP, tensor, TensorProtos(protos=[tensor])]
    messages.append(Argument(name="axes", ints=[1, 2]))
    for order in (messages, messages[::-1]):
        functions = {type(each): lambda message: message for each in order}
        for message in messages:
            for content in (message.SerializeToString(), str(message)):
                assert utils.GetContentFromProtoString(content, functions) == message
    with pytest.raises(DecodeError, match="not a NetDef"):
        utils.GetContentFromProtoString(tensor.SerializeToString(), {NetDef: str})


def test_a_functions_error_and_a_missing_function_are_not_swallowed():
    def fail(message):
        raise DecodeError("from inside")

    with pytest.raises(DecodeError, match="from inside"):
        utils.GetContentFromProtoString('name: "a"', {NetDef: fail, OperatorDef: str})
    assert utils.GetContentFromProto(OP, {NetDef: fail, OperatorDef: lambda op: op.type}) == "Relu"
    with pytest.raises(ArgumentError, match="no function for OperatorDef"):
        utils.GetContentFromProto(OP, {NetDef: fail})


def test_reset_blobs_shows_in_the_memory_figures():
    pool = ParameterPool({"a": np.ones(2**20, "f4"), "b": np.ones(2, "f4")})
    before = utils.GetGPUMemoryUsageStats()
    utils.ResetBlobs((name for name in ["a"]), pool)
    after = utils.GetGPUMemoryUsageStats()
    assert before["total"] - after["total"] >= 4 * 2**20
    assert after["max_total"] >= before["total"] == before["total_by_gpu"].sum()
    assert list(pool) == ["a", "b"]


def test_blobs_are_reset_in_the_one_pool_that_has_them():
    pools = [ParameterPool({name: np.ones(2), "in both": np.ones(2)}) for name in ("one", "other")]
    with pytest.raises(ValueError, match="2 pools have"):
        utils.ResetBlobs(["in both"])
    utils.ResetBlobs(["one", "in both"])
    with pytest.raises(ValueError, match="was freed"):
        pools[0]["in both"]
    assert pools[1]["in both"].tolist() == [1, 1]


def test_peaks_of_different_moments_are_not_added(monkeypatch):
    figures = {"gpu:0": (10, 70), "gpu:1": (20, 50), "cpu:0": (999, 999)}
    keys = ("bytes_in_use", "peak_bytes_in_use")
    stats = {name: dict(zip(keys, each, strict=True)) for name, each in figures.items()}
    monkeypatch.setattr("oarlock.parameters.memory.memory_stats", lambda: stats)
    found = {key: np.array(value).tolist() for key, value in utils.GetGPUMemoryUsageStats().items()}
    assert found == {"total_by_gpu": [10, 20], "max_by_gpu": [70, 50], "total": 30, "max_total": 70}


@pytest.mark.parametrize("absent", ["storage_type", "data_format"])
def test_a_tensor_of_a_real_caffe2_which_lacks_one_of_our_fields(absent):
    schema = descriptor_pb2.FileDescriptorProto()
    caffe2_pb2.TensorProto.DESCRIPTOR.file.CopyToProto(schema)
    fields = schema.message_type[0].field
    fields.remove(next(each for each in fields if each.name == absent))
    theirs = message_factory.GetMessages([schema])["oarlock.caffe2.TensorProto"]
    assert utils.Caffe2TensorToNumpyArray(theirs(dims=[2], float_data=[1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize("arguments", [([[1], [1, 2]],), ([1], 3)])
def test_a_ragged_list_or_a_number_for_a_name_is_our_error(arguments):
    with pytest.raises(ArgumentError):
        utils.NumpyArrayToCaffe2Tensor(*arguments)
