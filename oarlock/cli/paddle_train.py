"""`oarlock train config.py`: train a Paddle config on the data that it declares."""

import argparse

from oarlock import distributed
from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags, under Paddle's spellings and ours."""
    add = parser.add_argument
    add("file", nargs="?", metavar="CONFIG", help="a Python config. It is code, and it is run")
    add("--config", "-config", metavar="CONFIG", help="the same")
    add("--config-args", "--config_args", default="", metavar="A=1,B=2", help="for get_config_arg")
    add(
        "--passes",
        "--num-passes",
        "--num_passes",
        type=int,
        default=100,
        help="the pass to stop before (default: %(default)s)",
    )
    add(
        "--out",
        "--save-dir",
        "--save_dir",
        metavar="FOLDER",
        help="where pass-00000 and so on are saved (default: ./output/model)",
    )
    add("--init-model-path", "--init_model_path", metavar="PATH", help="weights to start from")
    add(
        "--start-pass",
        "--start_pass",
        type=int,
        default=0,
        help="start at this pass, from the saved weights of the one before",
    )
    add("--checkpoint", metavar="FOLDER", help="save the whole run here, and resume it exactly")
    add(
        "--log-period",
        "--log_period",
        type=int,
        default=100,
        help="batches between lines of the log (default: %(default)s)",
    )
    add("--seed", type=int, default=1, help="for weights, order and dropout (default: %(default)s)")
    for ignored in ("--use_gpu", "--trainer_count"):
        add(ignored, nargs="?", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> None:
    """Train, and after each pass test and save."""
    if (options.file is None) == (options.config is None):
        raise ArgumentError("Give one config, as in: oarlock train config.py")
    start = whole_number("--start-pass", options.start_pass, least=0, most=2**31 - 1)
    passes = whole_number("--passes", options.passes, least=start + 1)
    period = whole_number("--log-period", options.log_period)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock.base.files import as_path
    from oarlock.compat.paddle.job import Job
    from oarlock.compat.paddle.parsing import run_config
    from oarlock.compat.paddle.trainer_config_helpers.builder import fill

    distributed.initialize()
    path = as_path(options.file or options.config)
    parsed = run_config(path, options.config_args)
    fill(parsed.config, save_dir=options.out, init_model_path=options.init_model_path)
    parsed.config.start_pass = start
    Job(parsed, path, options.seed, period).run(passes, options.checkpoint)
