"""`oarlock train`: train a topology on data files."""

import argparse

from oarlock.base.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("model", metavar="FILE", help="a Caffe solver or a Paddle config")


def run(options: argparse.Namespace) -> None:
    """Refuse a file that no other module took."""
    raise ArgumentError(f"{options.model} is neither a Caffe solver nor a Paddle config.")
