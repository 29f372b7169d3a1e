"""Telling Caffe's and Paddle's files from ours, and so which module runs `train` or `test`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from oarlock.base.errors import OarlockError
from oarlock.base.files import as_path
from oarlock.base.text import decode_text

_SNIFFED_BYTES = 1 << 22
_STRINGS_AND_COMMENTS = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#[^\r\n]*""")
# Neither a ModelConfig nor a TrainerConfig has a field of these names.
_SOLVER_FIELD = re.compile(r"\b(base_lr|lr_policy|max_iter|(train_)?net(_param)?)\s*[:{<]")
_NET_FIELD = re.compile(r"\b(bottom|top)\s*:")


def module_of(command: str, words: Sequence[str]) -> str:
    """The name of the module in `oarlock.cli` that takes the `words` after `command`."""
    flags = {word.partition("=")[0] for word in words if word.startswith("-")}
    if command == "test":
        is_ours = "--data" in flags or any(map(os.path.isdir, _files(words)[:1]))
        return "test" if is_ours or {*words} <= {"-h", "--help"} else "caffe_test"
    # A table's cells may hold anything, even what looks like a solver's fields.
    if command != "train" or "--label" in flags:
        return command
    if flags & {"-solver", "--solver"}:
        return "caffe_train"
    if flags & {"-config", "--config"}:
        return "paddle_train"
    for file in _files(words):
        if file.lower().endswith(".py"):
            return "paddle_train"
        if _is_solver(file):
            return "caffe_train"
    return "caffe_train" if flags & {"-weights", "-snapshot", "--snapshot"} else "train"


def _files(words: Sequence[str]) -> list[str]:
    """The words that may be FILE. After a flag comes its value, unless the flag takes none."""
    pairs = zip(["", *words], words, strict=False)
    plain = [(before, word) for before, word in pairs if not word.startswith("-")]
    certain = [word for before, word in plain if not before.startswith("-") or "=" in before]
    return certain[:1] or [word for _, word in plain]


def _is_solver(file: str) -> bool:
    found = _has_field(file, _SOLVER_FIELD)
    # The command will say why the file cannot be read: let it be the one that was meant.
    return "solver" in os.path.basename(file).lower() if found is None else found


def is_caffe_net(file: str) -> bool:
    """Whether a file is a Caffe net in text."""
    return bool(_has_field(file, _NET_FIELD))


def _has_field(file: str, field: re.Pattern[str]) -> bool | None:
    """None for a file that cannot be read as text."""
    with suppress(OarlockError, OSError):
        path = as_path(file)
        # Opening a pipe would eat what the command needs.
        if path.is_file():
            with path.open("rb") as stream:
                text = decode_text(stream.read(_SNIFFED_BYTES), path, warn=False)
            return bool(field.search(_STRINGS_AND_COMMENTS.sub("", text)))
    return None
