"""A command runs a file only when it is asked to."""

from pathlib import Path

import numpy as np
import pytest

from oarlock import cli, parameters, topology

SCRIPT = """
from paddle.trainer_config_helpers import *
open("ran", "w").close()
settings(batch_size=4, learning_rate=0.1)
outputs(fc_layer(data_layer("x", 2), 1, name="out", bias_attr=False))
"""
WITH_RUN = [
    "inspect {}",
    "inspect {} --graph",
    "inspect {} --config-args n=1",
    "convert {} model.pbtxt",
    "convert w.npz model.paddle --topology {}",
]
NEVER = [
    "export {} model.onnx --weights w.npz",
    "infer {} --weights w.npz --data rows.csv",
    "test --model {} --weights w.npz",
    "time --model {}",
    "plot {}",
]


@pytest.fixture(params=["config.py", "config.conf"])
def script(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(request.param).write_text(SCRIPT)
    parameters.ParameterPool({"_out.w0": np.ones((2, 1), np.float32)}).save("w.npz")
    return request.param


@pytest.mark.parametrize("line", WITH_RUN)
def test_a_paddle_config_is_run_only_with_the_flag(script, line, capsys):
    words = line.format(script).split()
    assert cli.main(words) == 1
    assert "add --run" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert cli.main([*words, "--run"]) == 0
    assert Path("ran").exists()


@pytest.mark.parametrize("line", NEVER)
def test_the_other_commands_never_run_one(script, line):
    assert cli.main(line.format(script).split()) == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize("load", [parameters.load, topology.load])
def test_no_loader_runs_one(script, load):
    with pytest.raises(ValueError, match=script):
        load(script)
    assert not Path("ran").exists()


def test_a_conf_file_that_is_protobuf_text_needs_no_flag(script, capsys):
    assert cli.main(["convert", script, "model.pbtxt", "--run"]) == 0
    Path("model.pbtxt").rename("model.conf")
    assert cli.main(["inspect", "model.conf"]) == 0
    assert "2 parameters" in capsys.readouterr().out
