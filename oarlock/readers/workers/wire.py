"""Turning functions, samples and errors into bytes for a worker process, and back.

These bytes pass only between a process and its own child. They never come from a file.
"""

import io
import marshal
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, TypeAlias

import cloudpickle

from oarlock.readers.workers.seeding import generator_types, global_generators

_Key: TypeAlias = tuple[int, int]


class Codec:
    """One end of a connection.

    A class that cannot be imported, such as one of a script or notebook, is sent once and from
    then on named by a key. If it came back whole, cloudpickle would replace the methods of the
    original with copies that no longer see the script's globals.
    """

    def __init__(self, like: "Codec | None" = None) -> None:
        self.classes: dict[_Key, type] = dict(like.classes) if like else {}
        self.keys: dict[int, _Key] = dict(like.keys) if like else {}

    def pack(self, value: object, generators: list[Any] | None = None) -> bytes:
        """The bytes of `value`, which the other end must get.

        The random generators in it are added to `generators`, if that is given. A global one, as
        in `from random import random`, then becomes the other end's global one.
        """
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, self, generators)
        pickler.dump(value)
        new = {(os.getpid(), id(each)): each for each in pickler.sent_whole}
        pickler.dump(new)
        self._learn(new)
        return buffer.getvalue()

    def unpack(self, content: bytes | bytearray) -> Any:
        """The value that the other end packed."""
        unpickler = _Unpickler(io.BytesIO(content), self)
        value = unpickler.load()
        self._learn(unpickler.load())
        return value

    def portable(self, error: BaseException) -> object:
        """What unpacks as `error`, or as close to it as can be sent: same type, same message."""
        nearest = None
        for candidate in self._stand_ins(error):
            with suppress(Exception):
                copy = self._round_trip(candidate)
                if str(copy) == str(error) and type(copy) is type(error):
                    return candidate
                if nearest is None and candidate is not error:
                    nearest = candidate
        return nearest or _Parts(RuntimeError, (type(error).__name__,), {})

    def _stand_ins(self, error: BaseException) -> Iterator[object]:
        yield error
        args = tuple(map(self._value_or_repr, error.args))
        attributes = {name: self._value_or_repr(value) for name, value in vars(error).items()}
        if isinstance(error, OSError):
            for name in ("errno", "strerror", "filename", "filename2"):
                if (value := getattr(error, name)) is not None:
                    attributes[name] = self._value_or_repr(value)
        for kind in type(error).__mro__:
            if issubclass(kind, BaseException):
                yield _Parts(kind, args, attributes)

    def _value_or_repr(self, value: object) -> object:
        try:
            self._round_trip(value)
        except Exception:
            return _Text(repr(value))
        return value

    def _round_trip(self, value: object) -> Any:
        return Codec(self).unpack(Codec(self).pack(value))

    def _learn(self, classes: dict[_Key, type]) -> None:
        for key, each in classes.items():
            self.classes[key], self.keys[id(each)] = each, key


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, codec: Codec, generators: list[Any] | None) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._keys, self._generators = codec.keys, generators
        self.sent_whole: list[type] = []

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._keys:
            return _known_class, (self._keys[id(value)],)
        if self._generators is not None and isinstance(value, generator_types()):
            for name, each in global_generators().items():
                if value is each and name != "torch":
                    return _global_generator, (name,)
            self._generators.append(value)
        if isinstance(value, CodeType):
            # cloudpickle may drop the file's name, which the worker's traceback should show.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.sent_whole.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, codec: Codec) -> None:
        super().__init__(file)
        self._classes = codec.classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _known_class.__name__):
            return self._classes.__getitem__
        return super().find_class(module, name)


def _global_generator(name: str) -> Any:
    return global_generators()[name]


def _known_class(key: _Key) -> type:
    """The name under which `_Unpickler` looks a key up in its own codec."""
    raise pickle.UnpicklingError(
        f"Class {key} is known only to the connection that it was sent on."
    )


class _Text(str):
    """Prints as the object that it stands for did."""

    __repr__ = str.__str__


class _Parts:
    """Unpacks as an error without calling its constructor, whose arguments are not known."""

    def __init__(
        self, kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]
    ) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._parts


def _assemble(
    kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]
) -> BaseException:
    built_in: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind)
    for name, value in {"args": args, **attributes}.items():
        BaseException.__setattr__(error, name, value)
    return error
