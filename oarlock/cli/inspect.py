"""`oarlock inspect`: a model, a weight file or a checkpoint as a table."""

import argparse

from oarlock.base.errors import ArgumentError
from oarlock.base.urls import as_location
from oarlock.cli.convert import add_source_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="a topology, a Paddle config (with --run), a Caffe or Caffe2 net, a weight file, a "
        "checkpoint or a run's folder",
    )
    parser.add_argument(
        "--graph",
        nargs="?",
        const="",
        metavar="PICTURE",
        help="draw the topology to a .svg, .png, .pdf or .dot file, or with no file print its DOT",
    )
    add_source_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from oarlock.cli.opening import open_any
    from oarlock.cli.overview import overview, topology_in
    from oarlock.topology.display.drawing import draw

    path = as_location(options.file)
    opened = open_any(path, options)
    if options.graph is None:
        print(overview(opened, path))
    elif (model := topology_in(opened.config, path)) is None:
        raise ArgumentError(
            f"{path} has no topology to draw. Give a model's config, a checkpoint or a Caffe net."
        )
    elif options.graph:
        draw(model, options.graph)
        print(f"Drew {len(model.layers):,} layers to {options.graph}.")
    else:
        print(draw(model))
