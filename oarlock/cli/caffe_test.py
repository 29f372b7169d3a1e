"""`oarlock test`, with the flags and the lines of `caffe test`."""

import argparse
from collections.abc import Iterator
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.cli.caffe_flags import add_net_flags, net_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_net_flags(parser)


def run(options: argparse.Namespace) -> None:
    from oarlock.compat.caffe.reports import mean_of, output_lines, scored_batches

    if not options.weights:
        raise ArgumentError("Give the weights to score, as in -weights lenet.caffemodel.")
    net = net_of(options, "TEST")
    print(f"Running for {options.iterations} iterations.")

    def shown() -> Iterator[Any]:
        for number, (loss, outputs) in enumerate(scored_batches(net, options.iterations)):
            for name, values in outputs.items():
                for value in values.flat:
                    print(f"Batch {number}, {name} = {value:g}")
            yield loss, outputs

    loss, outputs = mean_of(shown())
    print(f"Loss: {loss:g}", *output_lines(net, outputs), sep="\n")
