"""`oarlock train config.py`: train or test a Paddle config on the data that it declares."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from oarlock import distributed
from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike, as_path, read_bytes
from oarlock.base.text import decode_text

if TYPE_CHECKING:
    from oarlock.proto import TrainerConfig

# They chose hardware or the look of the log, and changed no result.
_IGNORED = """use_gpu gpu_id trainer_count use_mkldnn parallel_nn cudnn_dir dot_period comment
    log_clipping log_error_clipping test_all_data_in_one_period"""
_COUNTS = {
    "start_pass": (0, "start at this pass, from the saved weights of the one before"),
    "log_period": (100, "batches between lines of the log"),
    "test_period": (0, "also test after every so many batches"),
    "show_parameter_stats_period": (0, "batches between figures of weights and gradients"),
    "saving_period": (1, "passes between saves; the last pass is saved too"),
    "saving_period_by_batches": (0, "also save and test after every so many batches"),
    "seed": (1, "for weights, order and dropout"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags, under Paddle's spellings and ours."""

    def add(name: str, *others: str, **settings: Any) -> None:
        spellings = [*others, f"--{name.replace('_', '-')}", f"--{name}", f"-{name}"]
        parser.add_argument(*dict.fromkeys(spellings), **settings)

    parser.add_argument(
        "file", nargs="?", metavar="CONFIG", help="a Python config. It is code, and it is run"
    )
    add("config", metavar="CONFIG", help="the same")
    add("config_args", default="", metavar="A=1,B=2", help="for get_config_arg")
    add("job", choices=("train", "test"), default="train", help="(default: train)")
    add("num_passes", "--passes", type=int, metavar="N", help="the pass to stop before (100)")
    add("save_dir", "--out", metavar="FOLDER", help="for pass-00000 and so on (./output/model)")
    add("init_model_path", metavar="PATH", help="weights to start from, or to test")
    add(
        "load_missing_parameter_strategy",
        dest="missing",
        choices=("fail", "rand", "zero"),
        default="fail",
        help="for a parameter that those weights lack (default: fail)",
    )
    add("checkpoint", metavar="FOLDER", help="save the whole run here, and resume it exactly")
    for name, (default, text) in _COUNTS.items():
        add(name, type=int, default=default, metavar="N", help=f"{text} (default: {default})")
    truth = {"nargs": "?", "const": True, "type": _truth, "metavar": "BOOL"}
    add("save_only_one", **truth, default=False, help="remove a pass's folder after the next save")
    add("local", **truth, default=True, help=argparse.SUPPRESS)
    add("test_pass", type=int, metavar="N", help="with --job=test, the first saved pass to test")
    add("model_list", metavar="FILE", help="with --job=test, a path of weights on each line")
    add("predict_output_dir", metavar="FOLDER", help="with --job=test, write the outputs here")
    for name in _IGNORED.split():
        add(name, nargs="?", help=argparse.SUPPRESS)


def _truth(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "y", "yes", "0", "f", "false", "n", "no"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower()[0] in "1ty"


def run(options: argparse.Namespace) -> None:
    """Train, and after each pass test and save. Or test saved weights."""
    _check(options)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock.compat.paddle.job import Job, Periods
    from oarlock.compat.paddle.parsing import run_config
    from oarlock.compat.paddle.testing import run_tests
    from oarlock.compat.paddle.trainer_config_helpers.builder import fill

    distributed.initialize()
    path = as_path(options.file or options.config)
    parsed = run_config(path, options.config_args)
    fill(parsed.config, save_dir=options.out, init_model_path=options.init_model_path)
    parsed.config.start_pass = options.start_pass
    if options.job == "test":
        models = _models(options, parsed.config)
        run_tests(parsed, path, models, options.seed, options.missing, options.predict_output_dir)
        return
    periods = Periods(*(getattr(options, each.name) for each in fields(Periods)))
    job = Job(parsed, path, options.seed, periods, options.missing)
    job.run(options.passes, options.checkpoint)


def _check(options: argparse.Namespace) -> None:
    if (options.file is None) == (options.config is None):
        raise ArgumentError("Give one config, as in: oarlock train config.py")
    if not options.local:
        raise ArgumentError("There are no parameter servers. Use oarlock launch, without --local.")
    for name in _COUNTS:
        least = int(name in ("log_period", "saving_period"))
        whole_number(f"--{name.replace('_', '-')}", getattr(options, name), least, 2**31 - 1)
    if options.job == "test":
        return
    for name in ("test_pass", "model_list", "predict_output_dir"):
        if getattr(options, name) is not None:
            raise ArgumentError(f"--{name} goes with --job=test.")
    passes = 100 if options.passes is None else options.passes
    options.passes = whole_number("--passes", passes, least=options.start_pass + 1)


def _models(options: argparse.Namespace, config: "TrainerConfig") -> list[PathLike]:
    """The weights to test."""
    from oarlock.compat.paddle.weights import pass_folder

    if listing := options.model_list:
        lines = decode_text(read_bytes(as_path(listing)), listing).splitlines()
        if not (models := [line.strip() for line in lines if line.strip()]):
            raise ArgumentError(f"{listing} lists no weights. Give one path on each line.")
        return list(models)
    if config.init_model_path:
        return [config.init_model_path]
    if options.test_pass is None:
        raise ArgumentError("--job=test needs --init_model_path, --model_list or --test_pass.")
    first = whole_number("--test_pass", options.test_pass, least=0)
    end = whole_number("--passes", options.passes or first + 1, least=first + 1)
    due = [at for at in range(first, end) if at == first or at % options.saving_period == 0]
    return [pass_folder(config, at) for at in due]
