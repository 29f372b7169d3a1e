"""The flags that Caffe's commands share. Each may be written with one dash or two."""

import argparse
from typing import TYPE_CHECKING, Any

from oarlock.base.errors import ArgumentError

if TYPE_CHECKING:
    from oarlock.compat.caffe import Net


def add_flag(parser: argparse.ArgumentParser, name: str, help: str, **settings: Any) -> None:
    """Declare `--name` and `-name`."""
    parser.add_argument(f"--{name}", f"-{name}", help=help, **settings)


def add_common_flags(parser: argparse.ArgumentParser, name: str, what: str) -> None:
    """The file, as the flag `name` or on its own, and what picks the layers and the device."""
    parser.add_argument("file", nargs="?", metavar=name.upper(), help=what)
    add_flag(parser, name, "the same, as Caffe spells it", metavar="FILE")
    add_flag(parser, "weights", "weight files to start from, with commas between", metavar="FILES")
    add_flag(parser, "stage", "the net's stages, with commas between", default="", metavar="NAMES")
    add_flag(parser, "level", "the net's level (default: 0)", type=int)
    add_flag(parser, "gpu", 'GPU numbers with commas between, or "all"', metavar="IDS")


def add_net_flags(parser: argparse.ArgumentParser) -> None:
    """Those of the commands that run one net."""
    add_common_flags(parser, "model", "the net's .prototxt")
    add_flag(parser, "iterations", "how many batches to run (default: 50)", type=int, default=50)


def file_of(options: argparse.Namespace, name: str) -> str:
    """The file, however it was given."""
    given = [each for each in (options.file, getattr(options, name)) if each]
    if len(given) != 1:
        raise ArgumentError(f"Give one {name} file, on its own or as -{name} FILE.")
    return str(given[0])


def listed(words: str | None) -> list[str]:
    """The entries of a flag with commas between them."""
    return [each.strip() for each in (words or "").split(",") if each.strip()]


def gpu_numbers(options: argparse.Namespace) -> list[int] | None:
    """Those of `-gpu`, or None for all."""
    if options.gpu == "all":
        return None
    if not all(each.isdecimal() for each in listed(options.gpu)):
        raise ArgumentError(f'-gpu takes numbers such as 0,1, or "all", not {options.gpu!r}.')
    return [int(each) for each in listed(options.gpu)]


def net_of(options: argparse.Namespace, phase: str) -> "Net":
    """The net that the flags name, with its weights."""
    from oarlock.compat import caffe

    if options.iterations < 1:
        raise ArgumentError(f"-iterations must be at least 1, not {options.iterations}.")
    if options.gpu:
        caffe.set_device((gpu_numbers(options) or [0])[0])
        caffe.set_mode_gpu()
    stages = listed(options.stage)
    net = caffe.Net(file_of(options, "model"), phase, level=options.level or 0, stages=stages)
    for path in listed(options.weights):
        net.copy_from(path)
    return net
