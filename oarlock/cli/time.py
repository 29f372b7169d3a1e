"""`oarlock time`, with the flags and the lines of `caffe time`."""

import argparse

from oarlock.cli.caffe_flags import add_flag, add_net_flags, net_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_net_flags(parser)
    add_flag(parser, "phase", "(default: TRAIN)", choices=("TRAIN", "TEST"), default="TRAIN")


def run(options: argparse.Namespace) -> None:
    from oarlock.compat.caffe.timing import Timer

    count = options.iterations
    timer = Timer(net_of(options, options.phase))
    print(f"Initial loss: {timer.loss:g}")
    print("*** Benchmark begins ***", f"Testing for {count} iterations.", sep="\n")
    print("Average time per layer: ", flush=True)
    for name, forward, backward in timer.layers(count):
        print(f"{name:>10}\tforward: {1000 * forward:g} ms.")
        print(f"{name:>10}\tbackward: {1000 * backward:g} ms.", flush=True)
    forward, both = timer.whole(count)
    print(f"Average Forward pass: {1000 * forward:g} ms.")
    print(f"Average Backward pass: {1000 * max(both - forward, 0):g} ms.")
    print(f"Average Forward-Backward: {1000 * both:g} ms.")
    print(f"Total Time: {1000 * both * count:g} ms.", "*** Benchmark ends ***", sep="\n")
