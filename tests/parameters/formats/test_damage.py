"""Cut and mutated files raise our error and no other, and never give fewer arrays."""

import numpy as np
import pytest

from oarlock import FileFormatError, parameters
from oarlock.parameters import ParameterPool
from tests.parameters.formats.samples import FILES, assert_same

ARRAYS = {f"layer{at}/0": np.arange(1, 7, dtype=np.float32).reshape(2, 3) * at for at in (1, 2, 3)}
CHECKSUMMED = ["w.npz", "w.tar.gz", "w.caffemodel", "init_net.pb", "w.tensors.pb"]
REAL = [
    "corpus/paddle/fit_a_line/fit_a_line.tar",
    "reference/caffe/net/v1_layers/weights.caffemodel",
    "reference/caffe/net/shared_weights/weights.caffemodel",
    "reference/caffe2/fills/init_net.pb",
    "reference/caffe2/tensor_protos/bundle.pb",
    "reference/singa/v1.0.0/transposed.model",
    "reference/singa/v3.0.0/transposed.bin",
]


def mutations(content, seed, count):
    """Bytes overwritten, dropped and added, most often where the headers are."""
    rng = np.random.default_rng(seed)
    filled = np.flatnonzero(np.frombuffer(content, np.uint8))
    for _ in range(count):
        changed = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.choice(filled)) + int(rng.integers(2))
            new = rng.choice([rng.bytes(1).hex(), "ff" * 8, "00", "80" * 4 + "01", ""])
            kept_length = rng.random() < 0.8
            changed[at : at + (len(new) // 2 if kept_length else 1)] = bytes.fromhex(new)
        yield changed


def load_or_none(path, content):
    path.write_bytes(content)
    try:
        return parameters.load(path)
    except FileFormatError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("name", FILES)
def test_our_file_cut_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    ParameterPool(ARRAYS).save(path)
    content = path.read_bytes()
    for length in range(0, len(content), 64 if name == "w.tar" else 1):
        assert load_or_none(path, content[:length]) is None, length


@pytest.mark.parametrize("name", FILES)
def test_our_file_mutated_is_refused_or_has_all_its_arrays(tmp_path, name):
    path, refused = tmp_path / name, 0
    ParameterPool(ARRAYS).save(path)
    for content in mutations(path.read_bytes(), list(name.encode()), 150):
        if (pool := load_or_none(path, content)) is None:
            refused += 1
        elif name in CHECKSUMMED:
            assert_same(pool, ARRAYS)
        else:
            assert len(pool) == len(ARRAYS)
    assert refused > 50


@pytest.mark.parametrize("relative", REAL)
def test_another_systems_file_mutated_raises_only_our_error(shared, tmp_path, relative):
    source = shared(relative)
    loaded = [
        load_or_none(tmp_path / source.name, content)
        for content in mutations(source.read_bytes(), 0, 150)
    ]
    assert sum(pool is None for pool in loaded) > 30


@pytest.mark.parametrize(
    ("relative", "at", "byte"),
    [
        (REAL[1], 1, 0x29),
        (REAL[1], 338, 0x30),
        (REAL[2], 184, 0x46),
        (REAL[2], 243, 0x32),
        (REAL[2], 831, 0x7A),
        (REAL[3], 643, 0x1A),
        (REAL[3], 855, 0x52),
    ],
)
def test_a_changed_tag_or_length_that_would_hide_an_array(shared, tmp_path, relative, at, byte):
    content = bytearray(shared(relative).read_bytes())
    content[at] = byte
    assert load_or_none(tmp_path / "file", content) is None


def test_a_forks_own_fields_are_not_damage(shared, tmp_path):
    engine_and_type = b"\x4a\x06MKLDNN\x58\x01"
    assert len(load_or_none(tmp_path / "file", shared(REAL[2]).read_bytes() + engine_and_type)) == 6


@pytest.mark.parametrize("version", ["v1.0.0/net.model", "v1.1.0/mixed.bin", "v3.0.0/net.bin"])
def test_singas_file_cut_between_records_is_found_out_by_its_description(shared, tmp_path, version):
    source = shared(f"reference/singa/{version}")
    (tmp_path / "cut.desc").write_bytes(source.with_suffix(".desc").read_bytes())
    content = source.read_bytes()
    ends = [at for at in range(len(content)) if content.startswith(b"sg\1", at)]
    assert len(ends) > 3
    for length in [*ends, *(end + 1 for end in ends)]:
        assert load_or_none(tmp_path / f"cut{source.suffix}", content[:length]) is None
    assert load_or_none(tmp_path / f"cut{source.suffix}", content + b"s") is None


def test_paddles_tar_cut_inside_a_parameter_is_refused(shared, tmp_path):
    content = shared(REAL[0]).read_bytes()
    for length in set(range(0, len(content), 32)) - {len(content) // 2}:
        assert load_or_none(tmp_path / "cut.tar", content[:length]) is None, length


def test_a_pass_folder_with_a_cut_or_missing_file_is_refused(tmp_path):
    folder = tmp_path / "pass-00000"
    ParameterPool({"a": np.ones(2, "f4"), "b": np.ones(2, "f4")}).save(folder)
    content = (folder / "b").read_bytes()
    (folder / "b").unlink()
    with pytest.raises(FileFormatError, match="lost the file of parameter 'b'"):
        parameters.load(folder)
    for done in ((folder / "done").read_text(), "ok\n"):
        (folder / "done").write_text(done)
        for length in range(len(content)):
            (folder / "b").write_bytes(content[:length])
            with pytest.raises(FileFormatError, match="pass-00000.b "):
                parameters.load(folder)


@pytest.mark.parametrize(
    "content", [b"", b"hello\n", bytes(10240), b"\x80\x04\x95pickle", b"PK\3\4"]
)
def test_other_things_are_not_weights(tmp_path, content):
    assert load_or_none(tmp_path / "other.bin", content) is None
