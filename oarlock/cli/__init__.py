"""The `oarlock` command.

Each command is a module of this package with `add_arguments(parser)` and `run(options)`, which
may return an exit status. Only the chosen one is imported, so that `--help` is quick and
`launch` starts without JAX.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

from oarlock import OarlockError, __version__
from oarlock.base.debugging import debug
from oarlock.cli.dispatch import module_of

__all__ = ["main"]

COMMANDS = {
    "demo": "train a small network on the handwritten digits that ship with oarlock",
    "train": "build and train a model for a data file; or train a topology, a solver or a config",
    "infer": "write a trained model's predictions for a data file",
    "export": "write a trained model or a Caffe net as an ONNX file",
    "test": "score a trained model on labelled data, or a Caffe net with its weights",
    "time": "time a Caffe net's forward and backward passes",
    "convert": "convert weights to another format, or a config between text and binary",
    "inspect": "print a model, a weight file or a checkpoint as a table",
    "plot": "draw the curves of a training log",
    "launch": "run a script in several processes that train together",
    "run": "run a script that imports caffe, paddle or py_paddle",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A flag added later would change what an abbreviation in a user's script means.
        super().__init__(allow_abbrev=False, **settings)
        self.add_argument(
            "--debug",
            action="store_true",
            help="on an error, open the debugger on a terminal, or else print the traceback",
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. An error is one line on standard error."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = next((at + 1 for at, word in enumerate(words) if not word.startswith("-")), len(words))
    chosen = _chooser().parse_args(words[:end])
    try:
        status = _run(chosen, words[end:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("oarlock: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # As under `| head`. Python flushes once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print("oarlock: stopped, because its output was closed", file=sys.stderr)
        return 141
    return status or 0


def _chooser() -> _Parser:
    """The parser of the words up to the command's name."""
    parser = _Parser(
        prog="oarlock",
        description="An event-driven trainer for JAX.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"oarlock {__version__}")
    parser.add_argument(
        "command", choices=COMMANDS, metavar="command", help="one of those below, each with --help"
    )
    return parser


def _run(chosen: argparse.Namespace, words: list[str]) -> int | None:
    module = import_module(f"oarlock.cli.{module_of(chosen.command, words)}")
    parser = _Parser(prog=f"oarlock {chosen.command}", description=COMMANDS[chosen.command])
    module.add_arguments(parser)
    options = parser.parse_args(words, chosen)
    try:
        with debug() if options.debug else _short_warnings():
            status: int | None = module.run(options)
    except OarlockError as error:
        if options.debug:
            raise
        print(f"oarlock: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    return status


@contextmanager
def _short_warnings() -> Iterator[None]:
    """Python would add the file and the line of oarlock's source."""
    earlier = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"oarlock: warning: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = earlier
