"""Running a Python config."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, OarlockError
from oarlock.base.files import PathLike, as_path, read_bytes
from oarlock.base.text import decode_text
from oarlock.compat.paddle.modules import paddle_importable
from oarlock.compat.paddle.trainer_config_helpers import HELPERS
from oarlock.compat.paddle.trainer_config_helpers.builder import Builder, building
from oarlock.compat.paddle.trainer_config_helpers.declarations import check_declared_names
from oarlock.compat.paddle.trainer_config_helpers.optimizers import optimization
from oarlock.proto import TrainerConfig

Config = PathLike | Callable[[], object]
Args = str | Mapping[str, object] | None


def parse_config(trainer_config: Config, config_arg_str: Args = "") -> TrainerConfig:
    """Run a Paddle config, a file or a function, and return what it describes.

    A config is code, and can do anything that Python can: run only one that you trust.
    `config_arg_str` is "name=value,name=value" or a dict, for the config's `get_config_arg`.
    """
    return run_config(trainer_config, config_arg_str).config


def run_config(config: Config, args: Args) -> Builder:
    """As `parse_config`, with what the message cannot hold."""
    builder = Builder(_arguments(args))
    builder.config.opt_config.CopyFrom(optimization()[0])
    if callable(config):
        file = getattr(getattr(config, "__code__", None), "co_filename", "the config")
        with paddle_importable(Path.cwd()), building(builder), _located(file):
            config()
            check_declared_names()
        return builder
    path = as_path(config, "trainer_config")
    text = decode_text(read_bytes(path), path)
    names = {**HELPERS, "__name__": "__paddle_config__", "__file__": str(path)}
    with paddle_importable(path.parent), building(builder), _located(str(path)):
        exec(compile(text, str(path), "exec", dont_inherit=True), names)
        check_declared_names()
    return builder


def _arguments(args: Args) -> dict[str, str]:
    if isinstance(args, Mapping):
        return {name: str(value) for name, value in args.items()}
    pairs = [each.partition("=") for each in str(args or "").split(",") if each.strip()]
    if not isinstance(args, str | None) or not all(sign for _, sign, _ in pairs):
        raise ArgumentError(
            f"A config's arguments look like 'size=128,is_predict=1', got {describe(args)}."
        )
    return {name.strip(): value.strip() for name, _, value in pairs}


@contextmanager
def _located(file: str) -> Iterator[None]:
    """Raise any error of the block as a ConfigError that says where in the config it happened."""
    try:
        yield
    except SyntaxError as error:
        raise ConfigError(
            f"{error.filename or file}, line {error.lineno or 1}: {error.msg.rstrip('.?')}. "
            "A config must be Python 3."
        ) from error
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == file]
        where = f"{file}, line {lines[-1]}" if lines else file
        kind = "" if isinstance(error, OarlockError) else f"{type(error).__name__}: "
        raise ConfigError(f"{where}: {kind}{error}") from error
