"""`oarlock train`: train a model on data files, in a folder from which it resumes."""

import argparse
from functools import partial

from oarlock.base.errors import ArgumentError
from oarlock.base.files import as_path
from oarlock.runs import flags

_TOPOLOGY_SUFFIXES = (".pbtxt", ".prototxt", ".txtpb", ".textproto", ".pb")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.usage = "%(prog)s DATA --label COLUMN [flags]\n       %(prog)s FILE --data DATA [flags]"
    parser.epilog = (
        "The defaults shown are those for your own topology; an automatic model chooses its own. "
        "A Caffe solver and a Paddle config have flags of their own: add --help after such a FILE."
    )
    parser.add_argument(
        "file",
        nargs="?",
        metavar="DATA or FILE",
        help="the data, to build a model for; or with --data a topology from topology.save",
    )
    parser.add_argument(
        "--data",
        metavar="DATA",
        help="a CSV, JSON Lines or Parquet file, or a folder of images in one sub-folder a class",
    )
    parser.add_argument("--test", metavar="PATH", help="the same, to test on after each pass")
    parser.add_argument(
        "--out",
        default="run",
        metavar="FOLDER",
        help="for the model, the log and the checkpoints; a run there goes on (default: run)",
    )
    parser.add_argument(
        "--devices",
        metavar="N",
        help="share each batch among N devices, or all (default: one; all under oarlock launch)",
    )
    flags.declare(parser, "training", flags.TRAINING)
    flags.declare(parser, "columns", {**flags.LEARNT, **flags.COLUMNS})
    flags.declare(parser, "an automatic model", flags.AUTOMATIC)
    flags.declare(parser, "layout, where a file leaves a doubt", flags.LAYOUT)


def run(options: argparse.Namespace) -> None:
    """Start the run, or go on with it."""
    given = flags.given_settings(options)
    file, data = (options.file, options.data) if options.data else (None, options.file)
    if data is None:
        raise ArgumentError("Name the data, as in: oarlock train penguins.csv --label species")
    if not options.data and data.lower().endswith(_TOPOLOGY_SUFFIXES):
        raise ArgumentError(f"{data} is a topology. Name the data to train it on with --data.")

    # JAX takes a second to import, which --help should not wait for.
    from oarlock import distributed, topology
    from oarlock.runs.training import train

    distributed.initialize()
    model, folder = None if file is None else topology.load(file), as_path(options.out, "--out")
    train(model, data, options.test, folder, given, options.devices, partial(print, flush=True))
