"""Paddle's weight files, against those that Paddle wrote and the layout that it reads."""

import gzip
import io
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from oarlock import ArgumentError, ConfigError, FileAccessError, FileFormatError, parameters
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats.paddle import read_parameter, write_parameter
from oarlock.proto import ModelConfig, ParameterConfig, TrainerConfig
from oarlock.topology import data_type, layer, parse_network
from tests.parameters.formats.samples import assert_same

W = np.arange(6, dtype=np.float32).reshape(2, 3)
TAR = "corpus/paddle/fit_a_line/fit_a_line.tar"


def parameter(array, layout=0):
    return struct.pack("<iIQ", layout, array.itemsize, array.size) + array.tobytes()


def members(path):
    with tarfile.open(path) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


def merged(config, *contents):
    return struct.pack("<q", config.ByteSize()) + config.SerializeToString() + b"".join(contents)


def test_the_books_trained_model_plain_and_gzipped(shared, tmp_path):
    pool = parameters.load(shared(TAR))
    weights, bias = pool.values()
    assert list(pool) == ["___fc_layer_0__.w0", "___fc_layer_0__.wbias"]
    assert (weights.shape, bias.shape) == ((13, 1), (1, 1))
    assert_allclose(
        [weights[0], weights[-1], bias[0]], [[-0.81704], [-10.864289], [22.632673]], 1e-6
    )
    (tmp_path / "zipped").write_bytes(gzip.compress(shared(TAR).read_bytes()))
    assert_same(parameters.load(tmp_path / "zipped"), pool)


def test_our_tar_has_paddles_members(shared, tmp_path):
    parameters.load(shared(TAR)).save(tmp_path / "w.tar")
    ours, theirs = members(tmp_path / "w.tar"), members(shared(TAR))
    assert list(ours) == list(theirs)
    for name in theirs:
        if name.endswith(".protobuf"):
            a, b = (ParameterConfig.FromString(each[name]) for each in (ours, theirs))
            assert (a.name, a.size, a.dims) == (b.name, b.size, b.dims)
        else:
            assert ours[name] == theirs[name]


def test_a_tar_is_not_unpacked_and_its_links_are_not_followed(tmp_path):
    config = ParameterConfig(name="../w", size=6, dims=[2, 3]).SerializeToString()
    path = tmp_path / "w.tar"
    with tarfile.open(path, "w") as tar:
        for name, content in {"../w": parameter(W), "../w.protobuf": config}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    assert_same(parameters.load(path), {"../w": W})
    assert list(tmp_path.iterdir()) == [path]
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, "../w"
        tar.addfile(link)
    with pytest.raises(FileFormatError, match="'link' twice, or not as a file"):
        parameters.load(path)


def test_paddles_folder_is_flat_and_update_gives_it_shapes(shared):
    folder = shared("corpus/paddle/rnn_gen/t1")
    pool = ParameterPool({name: np.zeros((5, 5), "f4") for name in ("wordvec", "transtable")})
    pool.update(parameters.load(folder))
    assert np.array_equal(pool["wordvec"], np.eye(5))
    assert_same(parameters.load(folder / "wordvec"), {"wordvec": np.eye(5, dtype="f4").ravel()})


def test_a_save_dir_gives_its_last_finished_pass(tmp_path):
    for at, name in enumerate(["pass-00009-001", "pass-00009", "pass-00010"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "w").write_bytes(parameter(W + at))
        (tmp_path / name / "config.py").write_text("from paddle.trainer_config_helpers import *")
        if at < 2:
            (tmp_path / name / "done").write_text("ok\n")
    assert_same(parameters.load(tmp_path), {"w": W.ravel() + 1})
    with pytest.raises(FileFormatError, match="did not finish writing"):
        parameters.load(tmp_path / "pass-00010")


def test_saving_replaces_a_pass_keeps_its_other_files_and_no_other_folder(tmp_path):
    folder = tmp_path / "pass-00000"
    ParameterPool({"old": W}).save(folder)
    (folder / "config.py").write_text("notes")
    ParameterPool({"new": W}).save(folder)
    assert {each.name for each in folder.iterdir()} == {"new", "done", "config.py"}
    assert (folder / "new").read_bytes() == parameter(W)
    with pytest.raises(ArgumentError, match="is not a pass folder"):
        ParameterPool({"w": W}).save(tmp_path, "paddle_folder")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_that_cannot_move_in_gives_the_earlier_one_its_place_back(tmp_path, monkeypatch):
    def rename(source, target, rename=Path.rename):
        if source.suffix == ".tmp":
            raise PermissionError(13, "Permission denied")
        return rename(source, target)

    ParameterPool({"w": W}).save(tmp_path / "pass-00000")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(FileAccessError):
        ParameterPool({"w": W + 1}).save(tmp_path / "pass-00000")
    assert_same(parameters.load(tmp_path / "pass-00000"), {"w": W})
    assert len(list(tmp_path.iterdir())) == 1


def test_one_parameter_with_and_without_its_config(tmp_path):
    write_parameter(W.T, tmp_path / "w")
    assert (tmp_path / "w").read_bytes() == parameter(W.T)
    assert read_parameter(tmp_path / "w", ParameterConfig(size=6)).shape == (1, 6)
    with pytest.raises(FileFormatError, match="has 6 values, but should have 8"):
        read_parameter(tmp_path / "w", ParameterConfig(size=8))
    (tmp_path / "w").write_bytes(parameter(W, layout=1))
    with pytest.raises(FileFormatError, match="transposed by MKL-DNN"):
        read_parameter(tmp_path / "w")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: trainer_config(model)])
def test_a_merged_model_from_either_writer(tmp_path, wrap):
    dims = {"plain": [2, 3], "mkldnn": [2, 3], "double": []}
    configs = [ParameterConfig(name=name, size=6, dims=dims[name]) for name in dims]
    contents = parameter(W), parameter(W.T, layout=1), parameter(np.float64(W))
    config = wrap(ModelConfig(type="nn", parameters=configs))
    (tmp_path / "model").write_bytes(merged(config, *contents))
    expected = {"plain": W, "mkldnn": W, "double": np.float64(W).reshape(1, 6)}
    assert_same(parameters.load(tmp_path / "model"), expected)


def trainer_config(model):
    settings = {"batch_size": 1, "algorithm": "sgd", "learning_rate": 1}
    return TrainerConfig(model_config=model, opt_config=settings)


def test_a_merged_model_is_the_topology_and_then_its_parameters_in_its_order(tmp_path):
    config = parse_network(layer.fc(layer.data("x", data_type.dense_vector(2)), 3, name="out"))
    path, arrays = tmp_path / "m.paddle", {"_out.wbias": W[1], "_out.w0": W}
    ParameterPool(arrays).save(path, topology=config)
    assert path.read_bytes() == merged(config, parameter(W), parameter(W[1]))
    for wrong in ({**arrays, "more": W}, {"_out.w0": W}, {**arrays, "_out.w0": W.T}):
        with pytest.raises(ConfigError, match="Cannot save"):
            ParameterPool(wrong).save(path, topology=config)
    with pytest.raises(ArgumentError, match="merged Paddle model"):
        ParameterPool(arrays).save(tmp_path / "m.npz", topology=config)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: layer.layer_norm(x), "the type 'layer_norm'"),
        (lambda x: layer.fc(x, 2, act="gelu"), "the activation 'gelu'"),
        (lambda x: layer.dropout(layer.fc(x, 2), 0.5), "by 1 - drop_rate"),
    ],
)
def test_a_merged_model_that_paddle_would_run_otherwise_is_refused(tmp_path, build, complaint):
    config = parse_network(build(layer.data("x", data_type.dense_vector(2))))
    with pytest.raises(ConfigError, match=complaint):
        parameters.create(config).save(tmp_path / "m.paddle", topology=config)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "arrays", "complaint"),
    [
        ("w.tar", {"é": W}, "ASCII"),
        ("w.paddle", {"a": W, "b": np.float64(W)}, "one type"),
        ("pass-00000", {"a": W, "b": np.float64(W)}, "one type"),
    ],
)
def test_weights_that_paddle_would_abort_on_are_refused(tmp_path, name, arrays, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        ParameterPool(arrays).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
