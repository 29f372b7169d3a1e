import gzip
import hashlib
import os
import socket
import struct
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from oarlock import ArgumentError, FileAccessError, FileFormatError
from oarlock.readers import datasets
from oarlock.readers.datasets import download, mnist_family

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
IMAGES = np.random.default_rng(0).integers(256, size=(70, 28, 28), dtype=np.uint8)
LABELS = np.arange(70, dtype=np.uint8) % 10


def as_idx(array):
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


PLAIN = {"t10k-images-idx3-ubyte": as_idx(IMAGES), "t10k-labels-idx1-ubyte": as_idx(LABELS)}
PACKED = {f"{name}.gz": gzip.compress(content) for name, content in PLAIN.items()}
DOTTED = {name.replace("-idx", ".idx"): content for name, content in PLAIN.items()}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_the_sample_set(reader):
    samples = list(reader())
    assert [sample["label"] for sample in samples] == LABELS.tolist()
    pixels = [sample["pixel"] for sample in samples]
    np.testing.assert_allclose(pixels, IMAGES.reshape(70, 784) / 255, rtol=1e-6)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """An empty cache, and no way to any host but this one."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Mirror(BaseHTTPRequestHandler):
    """Serves PACKED. The first part of the path says how well."""

    def do_GET(self):
        _, manner, name = self.path.split("/")
        self.server.asked.append(name)
        content = PACKED[name]
        if manner == "absent":
            self.send_error(404)
            return
        self.send_response(200)
        if manner != "long":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if manner == "stalled":
            self.server.finished.wait(30)
            return
        sent = {"cut": content[:10], "wrong": content[::-1], "long": content + b"!"}
        self.wfile.write(sent.get(manner, content))

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Point both data sets at mirrors on loopback, and get the list of files asked for."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.asked, server.finished = [], threading.Event()
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()

    def mirrors(*manners, installed=None):
        changes = {
            "mirrors": tuple(f"http://127.0.0.1:{server.server_port}/{m}/" for m in manners),
            "contents": {
                "test": [(len(each), hashlib.sha256(each).hexdigest()) for each in PACKED.values()]
            },
            "installed": installed,
        }
        for name in ("MNIST", "FASHION_MNIST"):
            monkeypatch.setattr(mnist_family, name, replace(getattr(mnist_family, name), **changes))
        return server.asked

    yield mirrors
    server.finished.set()
    server.shutdown()
    server.server_close()
    thread.join()


def test_digits_are_split_by_position_and_scaled():
    content = gzip.decompress((resources.files(datasets) / "digits.csv.gz").read_bytes())
    rows = [[int(cell) for cell in line.split(b",")] for line in content.splitlines()]
    train, test = (
        [[*(sample["pixel"] * 16).tolist(), sample["label"]] for sample in reader()]
        for reader in (datasets.digits(), datasets.digits("test"))
    )
    assert (len(train), len(test)) == (1438, 359)
    assert test == rows[4::5]
    del rows[4::5]
    assert train == rows


def test_samples_have_plain_types_and_are_the_user_s_to_edit():
    reader = datasets.digits()
    sample = next(reader())
    assert sample["pixel"].dtype == np.float32 and type(sample["label"]) is int
    sample["pixel"][:] = -1
    assert next(reader())["pixel"].min() == 0


@pytest.mark.parametrize("load", [datasets.digits, datasets.mnist, datasets.fashion_mnist])
def test_an_unknown_split_is_refused(load):
    with pytest.raises(ArgumentError, match="split cannot be 'dev'. Choose from 'train', 'test'"):
        load("dev")


@pytest.mark.parametrize("load", [datasets.mnist, datasets.fashion_mnist])
@pytest.mark.parametrize("files", [PLAIN, PACKED, DOTTED], ids=["plain", "gzip", "dotted"])
def test_a_given_folder(tmp_path, load, files):
    fill(tmp_path, files)
    assert_is_the_sample_set(load("test", tmp_path))


def test_a_folder_without_the_files_is_an_error_and_no_download(tmp_path, serve):
    asked = serve("good")
    with pytest.raises(FileNotFoundError, match="has neither t10k-images-idx3-ubyte nor"):
        datasets.fashion_mnist("test", tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        datasets.mnist("test", tmp_path / "absent")
    assert not asked


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [(LABELS, IMAGES, "but images are uint8"), (IMAGES, LABELS[1:], "each of its 70 images")],
)
def test_files_that_do_not_belong_together(tmp_path, images, labels, message):
    fill(tmp_path, dict(zip(PLAIN, map(as_idx, (images, labels)), strict=True)))
    with pytest.raises(FileFormatError, match=message):
        datasets.mnist("test", tmp_path)


def test_a_download_shows_progress_and_happens_once(serve, cache, capsys):
    asked = serve("good")
    for _ in range(2):
        assert_is_the_sample_set(datasets.mnist("test"))
    assert asked == list(PACKED)
    assert {path.name: path.read_bytes() for path in (cache / "mnist").iterdir()} == PACKED
    assert "t10k-images-idx3-ubyte.gz: 100%" in capsys.readouterr().err


def test_the_two_sets_do_not_share_cached_files(serve, cache):
    serve("good")
    datasets.mnist("test")
    datasets.fashion_mnist("test")
    assert sorted(path.name for path in cache.iterdir()) == ["fashion-mnist", "mnist"]


def test_a_damaged_cached_file_is_fetched_again(serve, cache):
    asked = serve("good")
    datasets.mnist("test")
    (cache / "mnist" / "t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_is_the_sample_set(datasets.mnist("test"))
    assert asked[2:] == ["t10k-labels-idx1-ubyte.gz"]


def test_bad_mirrors_are_passed_over(serve):
    serve("absent", "cut", "wrong", "good")
    assert_is_the_sample_set(datasets.mnist("test"))


@pytest.mark.parametrize(
    ("manner", "reason"),
    [
        ("absent", "404"),
        ("cut", "sent 10 of"),
        ("long", "sent more than"),
        ("wrong", "checksum"),
        ("stalled", "timed out"),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(serve, cache, monkeypatch, manner, reason):
    if manner == "stalled":
        monkeypatch.setattr(download, "TIMEOUT_S", 0.1)
    serve(manner)
    with pytest.raises(FileAccessError, match=f"/{manner}/t10k-images.*{reason}.*folder="):
        datasets.mnist("test")
    assert not list((cache / "mnist").iterdir())


def test_an_unusable_cache_is_reported_before_any_download(serve, cache):
    asked = serve("good")
    cache.write_text("a file")
    with pytest.raises(FileAccessError, match="OARLOCK_CACHE"):
        datasets.mnist("test")
    assert not asked


def test_an_installed_copy_is_used_if_it_is_complete(serve, tmp_path):
    asked = serve("good", installed=tmp_path)
    fill(tmp_path, PACKED)
    assert_is_the_sample_set(datasets.fashion_mnist("test"))
    assert not asked
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    assert_is_the_sample_set(datasets.fashion_mnist("test"))
    assert asked


def test_where_the_cache_is(monkeypatch, tmp_path, cache):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert download.cache_folder() == cache
    monkeypatch.delenv("OARLOCK_CACHE")
    assert download.cache_folder() == tmp_path / "xdg" / "oarlock"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert download.cache_folder() == tmp_path / ".cache" / "oarlock"


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
@pytest.mark.parametrize(("split", "each"), [("train", 6000), ("test", 1000)])
def test_debian_s_fashion_mnist(split, each):
    reader = datasets.fashion_mnist(split)
    assert Counter(sample["label"] for sample in reader()) == dict.fromkeys(range(10), each)
    pixel = next(reader())["pixel"]
    assert (pixel.shape, pixel.min(), pixel.max()) == ((784,), 0, 1)
