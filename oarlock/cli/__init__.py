"""The `oarlock` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from oarlock import OarlockError, __version__
from oarlock.cli import demo

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. An error is one line on standard error."""
    parser = _Parser(prog="oarlock", description="An event-driven trainer for JAX.")
    parser.add_argument("--version", action="version", version=f"oarlock {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except OarlockError as error:
        print(f"oarlock: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("oarlock: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # As under `| head`. Python flushes once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print("oarlock: stopped, because its output was closed", file=sys.stderr)
        return 141
    return 0
