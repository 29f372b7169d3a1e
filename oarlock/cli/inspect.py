"""`oarlock inspect`: a model, a weight file or a checkpoint as a table."""

import argparse

from oarlock.base.errors import ArgumentError
from oarlock.base.urls import as_location
from oarlock.cli.convert import add_source_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        help="a topology, a Paddle config (with --run), a Caffe or Caffe2 net, a weight file, a "
        "checkpoint or a run's folder; with none, it tells what this installation computes with",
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
    if options.file is None and options.graph is not None:
        raise ArgumentError("Name the file to draw first: oarlock inspect FILE --graph PICTURE")
    if options.file is None:
        print(_installation())
        return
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


def _installation() -> str:
    import jax

    import oarlock
    from oarlock.backend import compile_cache, device

    cache = compile_cache.folder() or jax.config.values["jax_compilation_cache_dir"]
    return (
        f"oarlock {oarlock.__version__} on jax {jax.__version__}\n"
        f"devices: {jax.local_device_count()} ({device.platform()})\n"
        f"kernels: {_kernels()}\n"
        f"compile cache: {cache or 'off'}"
    )


def _kernels() -> str:
    from oarlock.backend import device
    from oarlock.backend.native import build, library

    if not device.is_cpu():
        return "XLA's, as on every accelerator"
    if (chosen := library.in_use()) != library.PLAIN:
        return f"native, for {chosen}"
    if any(library.available()):
        return "XLA's, as OARLOCK_KERNELS asks"
    if not (known := build.instruction_sets()):
        return "XLA's, since there are no native ones for this type of machine"
    if built := [each for each in known if build.library_path(each).exists()]:
        return f"XLA's, since this machine cannot load or run those for {' or '.join(built)}"
    return "XLA's, since the native ones are not built. `pip install -v` shows why"
