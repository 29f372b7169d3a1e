"""`oarlock test`: score a trained model on labelled data, beside a constant guess."""

import argparse

from oarlock.base.checks import whole_number
from oarlock.runs import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.usage = "%(prog)s MODEL --data PATH [flags]"
    parser.epilog = "A Caffe net has flags of its own: add --help after its file."
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="the folder of a run or of the demo, a checkpoint, or a topology with --weights",
    )
    parser.add_argument(
        "--data",
        required=True,
        metavar="PATH",
        help="a CSV, JSON Lines or Parquet file with labels, or images in one sub-folder a class",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="also draw the confusion matrix or the residuals, as a .png"
    )
    parser.add_argument("--weights", metavar="PATH", help="weights in place of the folder's own")
    parser.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="default: %(default)s"
    )
    columns = {"label": flags.LEARNT["label"], **flags.COLUMNS}
    flags.declare(parser, "columns, where no run has recorded them", columns)
    flags.declare(parser, "layout, where a file leaves a doubt", flags.LAYOUT)


def run(options: argparse.Namespace) -> None:
    """Print the report, and draw it if that is asked for."""
    given = flags.given_settings(options)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock.runs.folder import open_model, output_path
    from oarlock.runs.scoring import score

    picture = options.plot and output_path(options.plot, options.model, options.data)
    trained = open_model(options.model, options.weights)
    batch_size = whole_number("--batch-size", options.batch_size)
    report = score(trained, options.data, given, batch_size, tells=True)
    print(report, flush=True)
    if picture:
        report.plot(picture)
        print(f"\nDrew {picture}.")
