"""What a config says besides its layers: its arguments, inputs, outputs and data."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, choices
from oarlock.compat.paddle.trainer_config_helpers.builder import LayerOutput, current, fill, several

__all__ = ["Inputs", "Outputs", "define_py_data_sources2", "get_config_arg", "inputs", "outputs"]

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def get_config_arg(name: str, type: Callable[[str], Any], default: Any = None) -> Any:
    """The value of `name=value` among the config's arguments."""
    if (text := current().args.get(name)) is None:
        return default
    try:
        return _TRUTHS[text.lower()] if type is bool else type(text)
    except (KeyError, ValueError):
        kind = getattr(type, "__name__", "value")
        raise ArgumentError(f"The config argument {name}={text} is no {kind}.") from None


def Inputs(*names: str) -> None:
    """Add data layers to the inputs, by name."""
    for listed in (current().model, current().scopes[0]):
        listed.input_layer_names.extend(names)


def Outputs(*names: str) -> None:
    """Add layers to the outputs, by name."""
    for listed in (current().model, current().scopes[0]):
        listed.output_layer_names.extend(names)


def inputs(layers: LayerOutput | Sequence[LayerOutput], *args: LayerOutput) -> None:
    """Set the order of the input slots. Call it before `outputs`."""
    Inputs(*(layer.name for each in (layers, *args) for layer in several(each)))


def outputs(layers: LayerOutput | Sequence[LayerOutput], *args: LayerOutput) -> None:
    """Set the outputs. Without `inputs`, the inputs are the data layers they need, depth first."""
    given = [layer for each in (layers, *args) for layer in several(each)]
    if not current().model.input_layer_names:
        pending, seen = given[::-1], set()
        while pending:
            if (layer := pending.pop()) not in seen:
                seen.add(layer)
                pending += layer.parents[::-1]
                if layer.conf.type == "data" and not layer.parents:
                    Inputs(layer.name)
    Outputs(*(layer.name for layer in given))


def check_declared_names() -> None:
    """At the end of a config, since names may be declared before their layers."""
    model, layers = current().model, current().layers
    for name in (*model.input_layer_names, *model.output_layer_names):
        if name not in layers:
            raise ConfigError(f"There is no layer {name!r}. {choices(name, layers)}")
    if len(set(model.input_layer_names)) < len(model.input_layer_names):
        raise ConfigError("An input is listed twice. Call inputs(...) once, before outputs(...).")


def define_py_data_sources2(
    train_list: str | None, test_list: str | None, module: Any, obj: Any, args: Any = None
) -> None:
    """Name the data: two files that list data files, and the provider `obj` of `module`.

    `module`, `obj` and `args` may each be a pair, for training and for testing.
    """
    builder = current()
    for for_test, files in enumerate((train_list, test_list)):
        if files is None:
            continue
        own = [each[for_test] if _is_pair(each) else each for each in (module, obj, args)]
        if not (all(isinstance(each, str) for each in own[:2]) and isinstance(own[2], dict | None)):
            raise ArgumentError(
                f"A data source needs the names of a module and of its provider, and perhaps a "
                f"dict of args, got {describe(own)}."
            )
        conf = builder.config.test_data_config if for_test else builder.config.data_config
        fill(conf, type="py2", files=str(files), async_load_data=False, for_test=bool(for_test))
        # Paddle stores a pickle here. Ours is only for people: the provider gets the objects.
        shown = "" if own[2] is None else describe(own[2])
        fill(conf, load_data_module=own[0], load_data_object=own[1], load_data_args=shown)
        fill(conf, data_ratio=1, is_main_data=True, usage_ratio=1)
        builder.provider_args[bool(for_test)] = own[2] or {}


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2
