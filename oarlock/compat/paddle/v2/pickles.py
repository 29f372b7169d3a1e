"""The plain data in Paddle's files of Python 2's pickle format, which is parsed and never run."""

import io
import pickletools
import struct
from collections.abc import Sequence
from typing import IO, Any

from oarlock.base.errors import FileFormatError
from oarlock.compat.paddle.swig_paddle.configs import ModelConfig as Wrapper
from oarlock.proto import ModelConfig
from oarlock.topology.data_type import InputType

_INPUT_TYPE = "paddle.trainer.PyDataProvider2 InputType"
_FIELDS = ("dim", "seq_type", "type")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES")


def plain_data(content: bytes, what: str) -> Any:
    """Numbers, text, tuples, lists and dicts. One of Paddle's input types is a dict of its fields.

    A string of Python 2 has one character for each byte.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    try:
        for opcode, argument, _ in pickletools.genops(io.BytesIO(content)):
            name = opcode.name
            if name == "MARK":
                marks.append(len(stack))
            elif name in _CONSTANTS or any(kind in name for kind in _LITERALS):
                stack.append(_CONSTANTS.get(name, argument))
            elif name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])  # type: ignore[index]
            elif name.startswith("TUPLE"):
                stack.append(tuple(take(int(name[5:]) if name[5:] else None)))
            elif name.endswith("LIST"):
                stack.append(take(None if name == "LIST" else 0))
            elif name.startswith("APPEND"):
                items = take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            elif name.endswith("DICT") or (name, argument) == ("GLOBAL", _INPUT_TYPE):
                items = take(None if name == "DICT" else 0)
                stack.append(dict(zip(items[::2], items[1::2], strict=True)))
            elif name.startswith("SETITEM"):
                items = take(2 if name == "SETITEM" else None)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            elif name == "NEWOBJ":
                stack[-2:] = [{}]
            elif name == "BUILD":
                _, fields = stack.pop()
                stack[-1].update(fields)
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise FileFormatError(
                    f"{what} holds an object ({argument or name}), and not plain numbers, text, "
                    "lists and dicts alone. oarlock unpickles nothing."
                )
        (value,) = stack
    except FileFormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileFormatError(f"{what} is damaged, or is no pickle of plain data.") from error
    return value


def read_inference_model(file: IO[bytes]) -> tuple[ModelConfig, list[tuple[str, InputType]]]:
    """A model and its inputs' types."""
    what = str(getattr(file, "name", "The model's file"))
    held = plain_data(file.read(), what)
    try:
        model = Wrapper.createFromProtoString(held["protobin"].encode("latin-1")).toProto()
        types = [InputType(**{name: it[name] for name in _FIELDS}) for _, it in held["data_type"]]
        return model, list(zip(model.input_layer_names, types, strict=True))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileFormatError(f"{what} is not what serialize_for_inference writes.") from error


def write_inference_model(
    file: IO[bytes], model: ModelConfig, types: Sequence[tuple[str, InputType]]
) -> None:
    """As Python 2 pickles `{"protobin": bytes, "data_type": [(name, InputType), ...]}`."""

    def string(content: bytes, opcode: bytes = b"T") -> bytes:
        return opcode + struct.pack("<I", len(content)) + content

    def pair(name: str, type: InputType) -> bytes:
        fields = (
            string(it.encode()) + b"J" + struct.pack("<i", getattr(type, it)) for it in _FIELDS
        )
        made = b"c" + _INPUT_TYPE.replace(" ", "\n").encode() + b"\n)\x81"
        return string(name.encode(), b"X") + made + b"N}(" + b"".join(fields) + b"u\x86b\x86"

    file.write(b"\x80\x02}(" + string(b"protobin") + string(model.SerializeToString()))
    file.write(string(b"data_type") + b"](" + b"".join(pair(*each) for each in types) + b"eu.")
    file.flush()
