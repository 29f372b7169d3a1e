"""`oarlock export`: write a trained model or a Caffe net as an ONNX file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="the folder of a run or of the demo, a checkpoint, or with --weights a topology or "
        "a Caffe net",
    )
    parser.add_argument("target", metavar="FILE", help="the .onnx file to write")
    parser.add_argument(
        "--weights", "-weights", metavar="PATH", help="a weight file, such as a .caffemodel"
    )
    parser.add_argument(
        "--output",
        action="append",
        metavar="LAYER",
        help="a layer or blob to export in place of the prediction; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action="append",
        metavar="BLOB=N,C,H,W",
        help="the shape of a Caffe net's input, if its database is absent; may be repeated",
    )
    parser.add_argument(
        "--stage", action="append", help="a stage that picks a Caffe net's layers; may be repeated"
    )
    parser.add_argument(
        "--no-check",
        action="store_true",
        help="write the file without first comparing it with the model in ONNX Runtime",
    )


def run(options: argparse.Namespace) -> None:
    """Write the file, and say what it takes and gives."""
    # JAX takes a second to import, which --help should not wait for.
    from oarlock.cli.exporting import export

    export(options)
