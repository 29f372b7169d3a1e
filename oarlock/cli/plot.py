"""`oarlock plot`: the curves of training logs, as an image."""

import argparse
from pathlib import Path

from oarlock.base.errors import MissingFileError
from oarlock.base.files import as_path

_LOG_NAMES = ("log.csv", "log.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a log file, or a folder with a log.csv or log.jsonl; several are compared",
    )
    parser.add_argument(
        "--out", metavar="IMAGE", help="a .png, .svg or .pdf (default: the first log's name, .png)"
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="a column to draw; give it again for more"
    )
    parser.add_argument("--log-scale", action="store_true", help="use logarithmic value axes")


def run(options: argparse.Namespace) -> None:
    """Write the image, and say where."""
    from oarlock.trainer.handlers import History
    from oarlock.trainer.handlers.plots import plot_curves

    files = {given: _log_at(as_path(given)) for given in options.logs}
    out = options.out or files[options.logs[0]].with_suffix(".png")
    runs = {given: History.load(file) for given, file in files.items()}
    plot_curves(runs, out, options.only, options.log_scale)
    print(f"Wrote {out}")


def _log_at(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _LOG_NAMES:
        if (path / name).is_file():
            return path / name
    raise MissingFileError(f"The folder {path} has no {' or '.join(_LOG_NAMES)}. Name the log.")
