"""The command, and its demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock
from oarlock import infer, parameters, readers, topology
from oarlock.cli import main
from tests.compat.onnx.runtime import run_file

MODULE = [sys.executable, "-m", "oarlock"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(oarlock.__file__).parents[1])}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def failure(capsys):
    """Run the command, which must print one line of error and nothing else."""

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        out, error = capsys.readouterr()
        assert out == ""
        assert re.fullmatch(r"oarlock[^\n]*: [^\n]+\n", error)
        return status, error

    return run


@pytest.mark.slow
def test_the_demo_saves_a_model_with_the_accuracy_that_it_prints(tmp_path):
    done = subprocess.run(
        [*MODULE, "demo"], env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"^pass (\d+)/15", done.stdout, re.M) == [str(n) for n in range(1, 16)]
    saved = [Path(each) for each in re.findall(r"^Saved the \w+ to (.+)$", done.stdout, re.M)]
    assert saved == sorted((tmp_path / "oarlock-demo").iterdir())

    samples = list(readers.datasets.digits("test")())
    predicted = infer(topology.load(saved[0]), parameters.load(saved[1]), samples).argmax(axis=1)
    accuracy = np.mean(predicted == [sample["label"] for sample in samples])
    assert accuracy >= 0.96
    assert f"Test accuracy: {accuracy:.1%} on {len(samples)} digits" in done.stdout

    pixels = np.array([sample["pixel"] for sample in samples])
    header = ",".join(f"p{at}" for at in range(64))
    np.savetxt("digits.csv", pixels, "%g", ",", header=header, comments="")
    assert main(["infer", "oarlock-demo", "--data", "digits.csv", "--out", "guesses.csv"]) == 0
    assert np.array_equal(np.loadtxt("guesses.csv", delimiter=",", skiprows=1)[:, 0], predicted)
    assert main(["export", "oarlock-demo", "digits.onnx"]) == 0
    assert np.array_equal(run_file("digits.onnx", {"pixel": pixels})["output"].argmax(1), predicted)


def test_on_a_terminal_a_bar_takes_the_place_of_the_log(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["demo", "--passes", "2", "--out", "new/my model"]) == 0
    out, error = capsys.readouterr()
    assert "pass 2/2" in error and "pass 2/2" not in out
    assert (tmp_path / "new" / "my model" / "weights.safetensors").is_file()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "required: command"),
        (["fit"], 2, "invalid choice: 'fit'"),
        (["demo", "--epochs", "3"], 2, "unrecognized arguments: --epochs"),
        (["demo", "--passes", "many"], 2, "--passes: invalid int value"),
        (["demo", "--passes", "0"], 1, "--passes must be"),
    ],
)
def test_a_wrong_argument_is_one_line(arguments, status, words, failure, tmp_path):
    found, error = failure(*arguments)
    assert found == status and words in error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("notes", "notes is a file"),
        ("notes/model", "Cannot save the model in"),
        ("taken", "weights.safetensors: it is a folder"),
        ("n" * 300, "Cannot save the model in"),
    ],
    ids=["a file", "below a file", "name taken", "too long"],
)
def test_an_unusable_folder_fails_before_training(out, words, failure):
    Path("notes").write_text("mine")
    Path("taken/weights.safetensors").mkdir(parents=True)
    status, error = failure("demo", "--out", out)
    assert status == 1 and words in error
    assert Path("notes").read_text() == "mine"


def test_a_folder_without_permission_fails_before_training(failure, monkeypatch):
    # Root may write anywhere, so the refusal is staged.
    def refuse(dir):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    status, error = failure("demo")
    assert status == 1 and error.endswith("oarlock-demo: Permission denied.\n")


def test_ctrl_c_is_one_line(failure, monkeypatch):
    def interrupted(options):
        raise KeyboardInterrupt

    monkeypatch.setattr("oarlock.cli.demo.run", interrupted)
    assert failure("demo") == (130, "oarlock: interrupted\n")


def test_a_closed_output_is_one_line():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run(
            [*MODULE, "demo"], env=ENVIRONMENT, stdout=pipe, stderr=subprocess.PIPE, timeout=300
        )
    assert done.returncode == 141
    assert done.stderr == b"oarlock: stopped, because its output was closed\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--version"], f"oarlock {oarlock.__version__}"),
        (["--help"], "demo"),
        (["demo", "--help"], "--out"),
    ],
)
def test_help_and_version(arguments, words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["model.pbtxt", "weights.safetensors", "run.json", "checkpoint-000001-step-5/state"]
)
def test_the_demo_leaves_a_folder_with_other_work_alone(name, failure):
    (file := Path("mine", name)).parent.mkdir(parents=True)
    file.write_text("mine")
    status, error = failure("demo", "--out", "mine")
    assert status == 1 and "Choose another --out" in error
    assert file.read_text() == "mine" and len(list(Path("mine").iterdir())) == 1


@pytest.mark.slow
def test_the_demo_replaces_its_own_model_and_no_other(capsys, failure):
    weights = Path("oarlock-demo/weights.safetensors")
    assert main(["demo", "--passes", "1"]) == 0
    first = weights.read_bytes()
    assert main(["demo", "--passes", "2"]) == 0 and weights.read_bytes() != first
    capsys.readouterr()
    parameters.ParameterPool({"mine": np.ones(2, np.float32)}).save(weights)
    assert "not the demo's" in failure("demo")[1] and list(parameters.load(weights)) == ["mine"]
