"""Paddle's data providers, `paddle.trainer.PyDataProvider2`, as readers."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from oarlock import readers
from oarlock.base.checks import describe
from oarlock.base.errors import ConfigError, DataError, choices
from oarlock.base.files import as_path, read_bytes
from oarlock.base.text import decode_text
from oarlock.proto.data_config_pb2 import DataConfig
from oarlock.topology.data_type import InputType


@dataclass(frozen=True)
class _Provider:
    generator: Callable[[Any, str], Iterator[Any]]
    input_types: Any
    should_shuffle: bool | None
    pool_size: int
    cache: int
    init_hook: Callable[..., object] | None


def provider(
    input_types: Any = None,
    should_shuffle: bool | None = None,
    pool_size: int = -1,
    min_pool_size: int = -1,
    can_over_batch_size: bool = True,
    calc_batch_size: object = None,
    cache: int = 0,
    check: bool = False,
    check_fail_continue: bool = False,
    init_hook: Callable[..., object] | None = None,
    slots: Any = None,
) -> Callable[[Callable[[Any, str], Iterator[Any]]], _Provider]:
    """Mark a generator `f(settings, file_name)` of samples. Every sample is checked."""
    if calc_batch_size or (check and check_fail_continue):
        raise ConfigError(
            "oarlock does not run a provider's calc_batch_size or check_fail_continue. Remove it."
        )
    settings = input_types or slots, should_shuffle, pool_size, cache, init_hook
    return lambda generator: _Provider(generator, *settings)


class Source(NamedTuple):
    """A reader of dicts by data layer, and the layers' types."""

    reader: readers.Reader[dict[str, Any]]
    types: dict[str, InputType]


def open_source(
    conf: DataConfig, args: Mapping[str, Any], inputs: Sequence[str], folder: Path, seed: int
) -> Source:
    """Start the provider of `conf`, inside `paddle_importable`. `folder` is that of the config."""
    found, files = _find_provider(conf), _listed_files(conf.files, folder)
    title = f"The provider {conf.load_data_module}.{conf.load_data_object}"
    settings = SimpleNamespace(
        logger=logging.getLogger("paddle"),
        file_list=files,
        input_order=list(inputs),
        input_types=None,
        slots=None,
        should_shuffle=found.should_shuffle,
        pool_size=found.pool_size,
    )
    if found.init_hook is not None:
        given = {"file_list": files, "is_train": not conf.for_test, "input_order": list(inputs)}
        found.init_hook(settings, **given | dict(args))
    types = _types(settings.input_types or found.input_types or settings.slots, inputs, title)

    def samples() -> Iterator[dict[str, Any]]:
        for file in files:
            for sample in found.generator(settings, file):
                if isinstance(sample, Mapping):
                    yield dict(sample)
                elif len(inputs) == 1:
                    yield {inputs[0]: sample}
                elif isinstance(sample, list | tuple) and len(sample) == len(inputs):
                    yield dict(zip(inputs, sample, strict=True))
                else:
                    raise DataError(
                        f"{title} gave {describe(sample)} for {file}, but a sample must be a dict, "
                        f"or a tuple in the order {list(inputs)}."
                    )

    reader = readers.cache(samples) if found.cache else samples
    if not conf.for_test if settings.should_shuffle is None else settings.should_shuffle:
        size = settings.pool_size if settings.pool_size > 0 else sys.maxsize
        reader = readers.shuffle(reader, size, seed)
    return Source(reader, types)


def _find_provider(conf: DataConfig) -> _Provider:
    name, wanted = conf.load_data_module, conf.load_data_object
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The data provider's module {name!r} cannot be imported: {error}. It is looked for "
            "beside the config, and in the current folder."
        ) from error
    except SyntaxError as error:
        raise ConfigError(f"The module {name!r} must be Python 3: {error}.") from error
    known = {name: each for name, each in vars(module).items() if isinstance(each, _Provider)}
    if wanted not in known:
        raise ConfigError(f"Module {name!r} has no @provider {wanted!r}. {choices(wanted, known)}")
    return known[wanted]


def _listed_files(listing: str, folder: Path) -> list[str]:
    """Paths are taken from the current folder, as in Paddle, or else from the config's."""

    def located(name: str) -> str:
        return (
            str(folder / name) if not as_path(name).exists() and (folder / name).exists() else name
        )

    path = as_path(located(listing))
    lines = decode_text(read_bytes(path), path).splitlines()
    if not (files := [located(line.strip()) for line in lines if line.strip()]):
        raise DataError(f"{path} lists no data files. Give one on each line.")
    return files


def _types(given: Any, inputs: Sequence[str], title: str) -> dict[str, InputType]:
    if isinstance(given, list | tuple) and len(given) == len(inputs):
        return dict(zip(inputs, given, strict=True))
    if isinstance(given, Mapping) and set(inputs) <= set(given):
        return {name: given[name] for name in inputs}
    raise ConfigError(
        f"{title} needs input_types for the inputs {list(inputs)}, as a dict or as a list in that "
        f"order, but has {describe(given)}."
    )
