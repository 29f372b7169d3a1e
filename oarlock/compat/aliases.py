"""Importing our interfaces by the names of the systems that they stand in for."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

CAFFE = {"caffe": "oarlock.compat.caffe", "caffe.proto": "oarlock.proto"}
PADDLE = {
    "paddle": "oarlock.compat.paddle",
    "py_paddle": "oarlock.compat.paddle",
    "py_paddle.dataprovider_converter": "oarlock.compat.paddle.swig_paddle.converter",
}


class _Aliases(MetaPathFinder, Loader):
    """An alias is the module itself, so that a class is the same under both of its names."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        self._targets = targets

    def covers(self, name: str) -> bool:
        return name.partition(".")[0] in self._targets

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self.covers(name):
            return None
        parent, _, own = name.rpartition(".")
        held = getattr(sys.modules.get(parent), own, None)
        if not isinstance(held, ModuleType):
            real = self._targets.get(name) or f"{import_module(parent).__name__}.{own}"
            if find_spec(real) is None:
                return None
            held = import_module(real)
        return ModuleSpec(name, self, loader_state=held)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = real = module.__spec__.loader_state
        if not hasattr(real, "__path__"):
            # Python asks no finder for the children of a plain module.
            for name in getattr(real, "__all__", ()):
                if isinstance(child := getattr(real, name), ModuleType):
                    sys.modules[f"{module.__name__}.{name}"] = child


@contextmanager
def importable(targets: Mapping[str, str]) -> Iterator[None]:
    """Let the block import each package of `targets`, and its modules, under the key's name.

    They come before any installed package of that name, which is put back afterwards.
    """
    aliases = _Aliases(targets)

    def forget() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if aliases.covers(name)}

    hidden = forget()
    sys.meta_path.insert(0, aliases)
    try:
        yield
    finally:
        sys.meta_path.remove(aliases)
        forget()
        sys.modules.update(hidden)


def install() -> None:
    """Make `caffe`, `paddle` and `py_paddle` importable for the rest of this process's life."""
    sys.meta_path.insert(0, _Aliases(CAFFE | PADDLE))
