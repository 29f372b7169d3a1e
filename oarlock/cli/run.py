"""`oarlock run`: a script written for Caffe or Paddle, as `python` would run it."""

import argparse
import runpy
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from oarlock.base.errors import ArgumentError
from oarlock.base.files import as_path, file_errors
from oarlock.compat import aliases

_PYTHONS_WARNINGS = warnings.formatwarning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.usage = "%(prog)s [-m] SCRIPT [its arguments]"
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="the Python 3 script, and then its arguments"
    )


def run(options: argparse.Namespace) -> int:
    """Run the script as `__main__`. Its errors and warnings look as they do under `python`."""
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise ArgumentError("Name the script to run, as in: oarlock run classify.py")
    sys.argv[:] = words
    aliases.install()
    if options.module:
        sys.path.insert(0, str(Path.cwd()))
        if words[0].startswith(".") or find_spec(words[0].partition(".")[0]) is None:
            raise ArgumentError(f"There is no module {words[0]!r} to run.")
    else:
        with file_errors("run", words[0]), (script := as_path(words[0])).open("rb"):
            sys.path.insert(0, str(script.resolve().parent))
    warnings.formatwarning = _PYTHONS_WARNINGS
    try:
        if options.module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        if options.debug:
            raise
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
