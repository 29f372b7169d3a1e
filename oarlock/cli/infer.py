"""`oarlock infer`: write a trained model's predictions for a data file."""

import argparse

from oarlock.runs import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.usage = "%(prog)s MODEL --data PATH [flags]"
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="the folder of a run or of the demo, a checkpoint, or a topology with --weights",
    )
    parser.add_argument(
        "--data",
        required=True,
        metavar="PATH",
        help="a CSV, JSON Lines or Parquet file, or one image or a folder; labels are not needed",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="a CSV or .jsonl file (default: CSV on standard output)"
    )
    parser.add_argument(
        "--output",
        action="append",
        metavar="LAYER",
        help="a layer to write in place of the prediction; may be repeated",
    )
    parser.add_argument(
        "--keep",
        action="append",
        metavar="A,B",
        help="columns to copy to the result, such as an id",
    )
    parser.add_argument("--weights", metavar="PATH", help="weights in place of the folder's own")
    parser.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="default: %(default)s"
    )
    flags.declare(parser, "columns, where no run has recorded them", flags.COLUMNS)
    flags.declare(parser, "layout, where a file leaves a doubt", flags.LAYOUT)


def run(options: argparse.Namespace) -> None:
    """Write a row for each sample."""
    given = flags.given_settings(options)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock.runs.predicting import predict

    predict(options, given)
