"""Finding the module that runs a command, and handing it its words."""

import argparse
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from oarlock.cli import main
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
