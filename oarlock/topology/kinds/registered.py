"""The builder for kinds that users register."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, layers, start
from oarlock.topology.kinds.base import is_built_in, kind_of

__all__ = ["of_kind"]


def of_kind(
    type: str,
    input: Layer | Sequence[Layer],
    *,
    act: str | None = None,
    name: str | None = None,
    param_attr: Mapping[str, Param] | None = None,
    layer_attr: Extra | None = None,
    **options: Any,
) -> Layer:
    """A layer of a type that you registered with `@layer_kind`.

    `param_attr` goes by slot. Further keyword arguments are stored in the topology as JSON, and
    the kind reads them as `self.options`.
    """
    inputs = layers(input)
    conf = start(str(type), name, inputs, act, layer_attr)
    if is_built_in(kind_of(conf)):
        raise ArgumentError(f"Layer type {type!r} is built in. Use its own builder function.")
    if param_attr is not None and not isinstance(param_attr, Mapping):
        raise ArgumentError('param_attr must go by slot here, as in {"w0": attr.Param(...)}.')
    if options:
        try:
            conf.options = json.dumps(options, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"The options of a {type} layer must be JSON: {error}.") from None
    return finish(conf, inputs, type, param_attr)
