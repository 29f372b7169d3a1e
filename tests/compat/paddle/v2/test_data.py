"""Readers, images and plots."""

import gzip
import os
import pickle
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image

from oarlock import FileFormatError, readers
from oarlock.compat.paddle import v2 as paddle

RECORDS = [(1, -2.5, "é"), [[], (), None, True, 2**70], {"a": [1, 2], "b": {3: (4, 5, 6, 7)}}]


def test_shuffle_mixes_blocks_by_the_global_generator():
    random.seed(3)
    blocks = [list(range(5)), [5, 6, 7]]
    for block in blocks:
        random.shuffle(block)
    random.seed(3)
    assert list(paddle.reader.shuffle(lambda: range(8), 5)()) == blocks[0] + blocks[1]
    assert list(paddle.reader.buffered(paddle.reader.shuffle(range(8), 0), 0)()) == list(range(8))


def chunk(records, compressor=0, protocol=0):
    pickles = [pickle.dumps(each, protocol) for each in records]
    data = b"".join(struct.pack("<I", len(each)) + each for each in pickles)
    if compressor == 1:
        block = pyarrow.compress(data, "snappy", asbytes=True)
        data = b"\xff\6\0\0sNaPpY\0" + (len(block) + 4).to_bytes(3, "little") + bytes(4) + block
    data = gzip.compress(data) if compressor == 2 else data
    return (
        struct.pack("<5I", 0x01020304, zlib.crc32(data), compressor, len(data), len(records)) + data
    )


@pytest.mark.parametrize("compressor", range(3))
def test_recordio_gives_plain_records(compressor):
    for protocol in range(5):
        Path(f"part-{protocol}").write_bytes(chunk(RECORDS * 2, compressor, protocol) * 2)
    assert list(paddle.reader.creator.recordio("part-0,part-[1-4]")()) == RECORDS * 20


def test_recordio_runs_nothing_and_notices_damage():
    class Folder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    for content, complaint in (
        (chunk([Folder()]), "holds an object"),
        (chunk([1])[:-1], "cut short"),
    ):
        Path("part").write_bytes(content)
        with pytest.raises(FileFormatError, match=complaint):
            list(paddle.reader.creator.recordio(["part"])())
    assert os.listdir() == ["part"]


def test_an_image_is_blue_first_and_keeps_its_shape():
    pixels = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    found = paddle.image.load_and_transform("a.png", 6, 4, False, mean=[1, 2, 3])
    assert found.tolist() == (pixels[1:5, 3:7, ::-1] - [1, 2, 3]).transpose(2, 0, 1).tolist()
    assert paddle.image.load_and_transform("a.png", 9, 8, True, is_color=False).shape == (8, 8)


@pytest.mark.parametrize(("size", "width"), [(4, 6), (15, 25)])
def test_resizing_is_opencvs(size, width):
    cv2 = pytest.importorskip("cv2")
    pixels = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    expected = cv2.resize(pixels, (width, size), interpolation=cv2.INTER_CUBIC)
    assert abs(paddle.image.resize_short(pixels, size).astype(int) - expected).max() <= 1


def test_mnist_has_paddles_range(monkeypatch):
    digits = [{"pixel": np.float32([0, 0.5, 1]), "label": 7}]
    monkeypatch.setattr(readers.datasets, "mnist", lambda split: digits)
    assert [(x.tolist(), y) for x, y in paddle.dataset.mnist.train()()] == [([-1, 0, 1], 7)]


def test_a_plot_is_saved():
    plot = paddle.plot.Ploter("train", "test")
    plot.append("train", 0, 2.0)
    plot.plot("cost.png")
    assert Path("cost.png").read_bytes().startswith(b"\x89PNG")
