"""`oarlock run`, which gives a script the names of Caffe and Paddle."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import oarlock
from oarlock.cli import main
from oarlock.compat import aliases


def run(folder, *words):
    env = {**os.environ, "PYTHONPATH": str(Path(oarlock.__file__).parents[1])}
    command = [sys.executable, "-m", "oarlock", "run", *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_a_script_gets_the_old_names_its_arguments_and_its_neighbours(tmp_path):
    (tmp_path / "old" / "caffe").mkdir(parents=True)
    (tmp_path / "old" / "caffe" / "__init__.py").write_text("raise ImportError('never built')")
    (tmp_path / "old" / "beside.py").write_text("from caffe.proto.caffe_pb2 import TEST")
    (tmp_path / "old" / "script.py").write_text("""
import sys
import beside, caffe, paddle, py_paddle.swig_paddle as api
import oarlock.compat.caffe
from caffe.proto import caffe_pb2
from py_paddle import DataProviderConverter

assert caffe is oarlock.compat.caffe and caffe_pb2 is caffe.caffe_pb2
print(__name__, sys.argv, beside.TEST, api.PASS_TEST)
sys.exit(7)
""")
    done = run(tmp_path, "old/script.py", "--help", "-m")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == "__main__ ['old/script.py', '--help', '-m'] 1 1\n"


@pytest.mark.parametrize("words", [["broken.py"], ["-m", "broken"]])
def test_an_error_has_the_scripts_traceback_alone(tmp_path, words):
    (tmp_path / "broken.py").write_text("import oarlock\nraise oarlock.DataError('no')")
    done = run(tmp_path, *words)
    assert (done.returncode, done.stderr.count("File ")) == (1, 1)
    assert 'broken.py", line 2' in done.stderr


@pytest.mark.parametrize("words", [[], ["absent.py"], ["."], ["-m", "absent_module"]])
def test_nothing_to_run_is_one_line(words, capsys, monkeypatch):
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    assert main(["run", *words]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_an_installed_package_is_put_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "py_paddle", real := ModuleType("py_paddle"))
    with aliases.importable(aliases.PADDLE):
        assert import_module("py_paddle.swig_paddle").PASS_TRAIN == 0
        with pytest.raises(ModuleNotFoundError, match=r"paddle\.fluid"):
            import_module("paddle.fluid")
    assert sys.modules["py_paddle"] is real
    assert "py_paddle.swig_paddle" not in sys.modules
