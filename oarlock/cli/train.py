"""`oarlock train`: train a topology on data files, in a folder from which it resumes."""

import argparse

from oarlock.cli.runs import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.usage = "%(prog)s FILE --data PATH --out FOLDER [flags]"
    parser.epilog = (
        "A Caffe solver and a Paddle config have flags of their own: add --help after such a FILE."
    )
    parser.add_argument("model", metavar="FILE", help="a topology, as topology.save writes it")
    parser.add_argument(
        "--data",
        required=True,
        metavar="PATH",
        help="a CSV file, a JSON Lines file, or a folder of images in one sub-folder a class",
    )
    parser.add_argument("--test", metavar="PATH", help="the same, to test on after each pass")
    parser.add_argument(
        "--out",
        required=True,
        metavar="FOLDER",
        help="for the model, the log and the checkpoints; a run that is there goes on",
    )
    parser.add_argument(
        "--devices",
        metavar="N",
        help="share each batch among N devices, or all (default: one; all under oarlock launch)",
    )
    flags.declare(parser, "training", flags.TRAINING)
    flags.declare(parser, "columns", {**flags.LEARNT, **flags.COLUMNS})
    flags.declare(parser, "layout, where a file leaves a doubt", flags.LAYOUT)


def run(options: argparse.Namespace) -> None:
    """Start the run, or go on with it."""
    given = flags.given_settings(options)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock.cli.runs.training import train

    train(options, given)
