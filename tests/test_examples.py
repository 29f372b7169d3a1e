"""The programs in examples/, and that the benchmark's contenders do the same work."""

import re
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

from oarlock import parameters

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run an example as a script, and return the lines that it prints."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def stripes(count, seed):
    """Noisy 28 x 28 images, each with a bright stripe whose height is its label."""
    images = np.random.default_rng(seed).integers(64, size=(count, 28, 28), dtype=np.uint8)
    labels = np.arange(count, dtype=np.uint8) % 4
    for image, label in zip(images, labels, strict=True):
        image[7 * label : 7 * label + 7] = 255
    return images, labels


def write_idx(path, array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(header + array.tobytes())


def test_quickstart_learns_the_digits(run):
    *log, last = run("quickstart.py")
    passes, batches, costs = np.loadtxt(log).T
    assert list(passes) == [0, 1, 2, 3, 4]
    assert not batches.any()
    assert costs[0] > 2 and costs[-1] < 0.4
    assert last == "predicted 0, labelled 0"


def test_linear_regression_finds_the_least_squares_line(run):
    *log, trained, exact = run("linear_regression.py")
    assert len(log) == 8
    assert float(log[-1].split()[-1]) == pytest.approx(0.1**2, rel=0.2)
    trained, exact = (np.array(line.split(":")[1].split(), float) for line in (trained, exact))
    np.testing.assert_allclose(exact, [2, -3, 0.5, 4], atol=0.02)
    np.testing.assert_allclose(trained, exact, atol=0.005)


@pytest.mark.parametrize("model", ["mlp", pytest.param("convnet", marks=pytest.mark.slow)])
def test_fashion_mnist_learns_from_a_folder(model, run, tmp_path):
    for seed, (prefix, count) in enumerate({"train": 64, "t10k": 20}.items()):
        images, labels = stripes(count, seed)
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte", images)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte", labels)
    flags = ("--data", tmp_path, "--passes", 12, "--save", "weights.safetensors")
    lines = run("fashion_mnist.py", model, *flags)
    assert any("exconv" in line for line in lines) == (model == "convnet")
    assert float(re.fullmatch(r"test accuracy: ([\d.]+)%", lines[-1])[1]) >= 95
    assert parameters.load(tmp_path / "weights.safetensors")["_output.wbias"].any()
