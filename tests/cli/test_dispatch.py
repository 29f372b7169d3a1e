"""Finding the module that runs a command, and handing it its words."""

import argparse
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import oarlock
from oarlock import ArgumentError
from oarlock.cli import COMMANDS, main
from oarlock.cli.dispatch import module_of


@pytest.mark.parametrize(
    ("line", "module"),
    [
        ("-solver x", "caffe_train"),
        ("--solver=x -weights w", "caffe_train"),
        ("-gpu 0 -solver=x", "caffe_train"),
        ("s.txt", "caffe_train"),
        ("wide.txt", "caffe_train"),
        ("--weights w s.txt", "caffe_train"),
        ("--debug s.txt", "caffe_train"),
        ("missing_solver.prototxt --weights w", "caffe_train"),
        ("missing -weights w", "caffe_train"),
        ("conf.py --num_passes=2", "paddle_train"),
        ("--save_dir out conf.py", "paddle_train"),
        ("--config=conf", "paddle_train"),
        ("solver.pbtxt --data s.txt --weights w", "train"),
        ("--data s.txt --out a.py solver.pbtxt", "train"),
        ("--help", "train"),
    ],
)
def test_train_goes_by_the_file(line, module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.txt").write_text('# A solver\nnet : "a"')
    Path("wide.txt").write_text("base_lr: 0.1", encoding="utf-16")
    Path("solver.pbtxt").write_text('# base_lr: 1\nlayers { name: "net: a" }')
    assert module_of("train", line.split()) == module


def test_a_command_gets_its_words_untouched_and_gives_the_status(monkeypatch):
    seen = []
    module = SimpleNamespace(
        add_arguments=lambda parser: parser.add_argument("rest", nargs=argparse.REMAINDER),
        run=lambda options: seen.append((options.debug, options.rest)) or 3,
    )
    monkeypatch.setitem(sys.modules, "oarlock.cli.launch", module)
    words = ["a.py", "--", "--debug", "--help", "--version", "-n", "train"]
    assert main(["launch", *words]) == 3
    assert seen == [(False, words)]


@pytest.mark.parametrize("line", ["--debug demo --passes 0", "demo --passes 0 --debug"])
def test_debug_lets_the_error_through_and_opens_the_debugger_on_a_terminal(line, monkeypatch):
    opened = []
    monkeypatch.setattr("pdb.post_mortem", opened.append)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    with pytest.raises(ArgumentError, match="--passes"):
        main(line.split())
    assert len(opened) == 1


def test_help_imports_no_jax():
    program = """
import contextlib, sys
from oarlock.cli import COMMANDS, main

for words in [*([name] for name in COMMANDS), ["train", "-solver=x"], ["train", "x.py"]]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
    assert "jax" not in sys.modules, words
"""
    root = Path(oarlock.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: oarlock") == len(COMMANDS) + 2
