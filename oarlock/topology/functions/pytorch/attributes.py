"""What a call assigns to the attributes of its modules, which export would drop.

A buffer's new value is kept as state. Any other, such as `self.kl = ...`, lasts for the rest of the
loss. A module that reads such a value from an earlier step is refused.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.pytorch import structure
from oarlock.topology.functions.pytorch.skeleton import module_name

Attributes = dict[tuple[str, str], Any]
"""By the path of a module, and the name."""

FIRST_CALL = "If one call settles it, call the module once in training mode before from_torch."

_OF_ANY_MODULE = {*vars(torch.nn.Module())}
# Their modules assign nothing but caches.
_LIBRARIES = ("torch", "transformers", "peft", "timm")


@contextmanager
def assignments(
    module: Any, earlier: Mapping[tuple[str, str], Any], is_state: Callable[[Any], bool]
) -> Iterator[Attributes]:
    """Surrounds a call. Afterwards, what it gives has the values that were assigned.

    Args:
        earlier: Those of the calls before, in the same loss.
        is_state: Whether a new value would make the next step compute something else.
    """
    modules = dict(module.named_modules())
    own = {k: m for k, m in modules.items() if type(m).__module__.split(".")[0] not in _LIBRARIES}
    buffers = {path: dict(each._buffers) for path, each in modules.items()}
    for (path, name), value in earlier.items():
        setattr(modules[path], name, value)
    before = {at: structure.split(value, lambda _: True)[1] for at, value in _attributes(own)}
    assigned: Attributes = {}
    with _reads(own) as read:
        yield assigned
    for at, value in _attributes(own):
        leaves, old = structure.split(value, lambda _: True)[1], before.get(at, [])
        if [*map(id, leaves)] == [*map(id, old)]:
            continue
        if any(map(torch.is_tensor, leaves)):
            assigned[at] = value
        path, name = at
        if _fits(value, buffers[path].get(name)) or at in earlier or not own[path].training:
            continue
        if at in read and any(is_state(v) for v in leaves if not _is_in(v, old)):
            raise ConfigError(
                f"{module_name(path)} keeps {name!r} from one call for the next, but only buffers "
                "last from step to step. Register it as a buffer of a fixed shape, or reset it at "
                f"the start of the call. {FIRST_CALL}"
            )
    for path, each in modules.items():
        _write_buffers(path, each, buffers[path])


def flags(module: Any) -> set[tuple[str, str, bool]]:
    """The boolean attributes of all modules, also of a library's: path, name and value."""
    attributes = _attributes(dict(module.named_modules()))
    return {(*at, value) for at, value in attributes if type(value) is bool}


def _is_in(value: Any, leaves: list[Any]) -> bool:
    return any(
        value is each or (type(each) is type(value) is float and each == value) for each in leaves
    )


def _attributes(modules: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    for path, each in modules.items():
        for name, value in (vars(each) | each._buffers).items():
            if name not in _OF_ANY_MODULE:
                yield (path, name), value


@contextmanager
def _reads(modules: Mapping[str, Any]) -> Iterator[set[tuple[str, str]]]:
    """The attributes that are read before they are assigned."""
    paths = {id(each): path for path, each in modules.items()}
    read: set[tuple[str, str]] = set()
    written: set[tuple[str, str]] = set()
    assign = torch.nn.Module.__setattr__

    def get(module: Any, name: str) -> Any:
        if id(module) in paths and (paths[id(module)], name) not in written:
            read.add((paths[id(module)], name))
        return object.__getattribute__(module, name)

    def put(module: Any, name: str, value: Any) -> None:
        if id(module) in paths:
            written.add((paths[id(module)], name))
        assign(module, name, value)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.nn.Module, "__setattr__", put))
        for kind in {type(each) for each in modules.values()}:
            stack.enter_context(mock.patch.object(kind, "__getattribute__", get))
        yield read


def _fits(value: Any, buffer: Any) -> bool:
    return torch.is_tensor(value) and buffer is not None and value.shape == buffer.shape


def _write_buffers(path: str, module: Any, buffers: Mapping[str, Any]) -> None:
    """Turn `self.mean = new` into `self.mean.copy_(new)`, which export records."""
    for name, old in buffers.items():
        if (new := module._buffers.get(name)) is old:
            continue
        if _fits(new, old):
            old.copy_(new.detach())
        elif old is not None and name not in module._non_persistent_buffers_set:
            raise ConfigError(
                f"{module_name(path)} gives its buffer {name!r} another shape. State must keep "
                f"its shape, {tuple(old.shape)}."
            )
        module._buffers[name] = old
