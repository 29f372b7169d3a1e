"""Writing a net in Python: `NetSpec`, and the `layers` and `params` that it is made of."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.proto import caffe_pb2
from oarlock.proto.caffe_pb2 import LayerParameter, NetParameter

# The types whose settings are not in the message of their own name.
_BORROWED = {
    **dict.fromkeys(("Deconvolution", "Im2col"), "convolution"),
    **dict.fromkeys(("ConvolutionDepthwise", "DepthwiseConvolution"), "convolution"),
    **dict.fromkeys(("LSTM", "RNN"), "recurrent"),
}


class _NotATopError(ArgumentError, TypeError):
    pass


class _NoSuchMemberError(UnknownNameError, AttributeError):
    pass


def param_name_dict() -> dict[str, str]:
    """By a layer's type, the name of the field that has its settings, without "_param"."""
    own = {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }
    return own | _BORROWED


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field from Python: a dict for a message, and a list or one entry for a repeated one."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise _NoSuchMemberError(
            f"{proto.DESCRIPTOR.name} has no {name!r}. {choices(name, fields)}"
        )
    field = getattr(proto, name)
    value = val.tolist() if isinstance(val, np.ndarray | np.generic) else val
    try:
        if isinstance(field, Message):
            _fill(field, value)
        elif not hasattr(field, "extend"):
            setattr(proto, name, value)
        else:
            for entry in value if isinstance(value, list | tuple | range) else [value]:
                if fields[name].message_type:
                    _fill(field.add(), entry)
                else:
                    field.append(entry)
    except ArgumentError:
        raise
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The {name} of {proto.DESCRIPTOR.name} cannot be {describe(val)} ({error})."
        ) from None


def _fill(message: Message, given: Any) -> None:
    if not isinstance(given, Mapping):
        message.MergeFrom(given)
        return
    for name, value in given.items():
        assign_proto(message, name, value)


class Top:
    """Top number `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> NetParameter:
        """The net that computes it, with made-up names."""
        return to_proto(self)


class Function:
    """One layer: its `type_name`, the tops that are its `inputs`, its `params` and its `tops`."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for at, each in enumerate(self.inputs):
            if not isinstance(each, Top):
                raise _NotATopError(f"{type_name} input {at} is not a Top (type is {type(each)})")
        self.ntop = whole_number("ntop", self.params.pop("ntop", 1), least=0)
        self.in_place = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def _message(self, name: str, bottoms: list[str], tops: list[str]) -> LayerParameter:
        layer = LayerParameter(name=name, type=self.type_name, bottom=bottoms, top=tops)
        stem = param_name_dict().get(self.type_name)
        own = getattr(layer, f"{stem}_param") if stem else layer
        for key, value in self.params.items():
            is_general = key not in own.DESCRIPTOR.fields_by_name and hasattr(layer, key)
            assign_proto(layer if is_general else own, key, value)
        return layer


def _net_of(ends: Iterable[Top | Function], given: Mapping[Top | Function, str]) -> NetParameter:
    names, counts = dict(given), Counter[str]()
    layers: dict[Function, LayerParameter] = {}

    def name_of(part: Top | Function, type_name: str) -> str:
        if part not in names:
            counts[type_name] += 1
            names[part] = f"{type_name}{counts[type_name]}"
        return names[part]

    # A stack in place of recursion, since a net may be a thousand layers deep.
    pending = [each.fn if isinstance(each, Top) else each for each in ends][::-1]
    while pending:
        if (fn := pending.pop()) in layers:
            continue
        if earlier := [top.fn for top in fn.inputs if top.fn not in layers]:
            pending += [fn, *reversed(earlier)]
            continue
        bottoms = [layers[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [name_of(top, fn.type_name) for top in fn.tops]
        layers[fn] = fn._message(
            name_of(fn.tops[0] if fn.tops else fn, fn.type_name), bottoms, tops
        )
    return NetParameter(layer=layers.values())


def to_proto(*tops: Top) -> NetParameter:
    """The net that computes these tops. Its layers and blobs are named like "Convolution1"."""
    return _net_of(tops, {})


class NetSpec:
    """A net whose blobs and layers are named after the attributes, or keys, that you assign.

    Example:
        from oarlock.compat.caffe import NetSpec, layers as L, params as P

        n = NetSpec()
        n.data = L.Input(shape={"dim": [1, 3, 32, 32]})
        n.conv = L.Convolution(n.data, num_output=8, kernel_size=3)
        n.pool = L.Pooling(n.conv, pool=P.Pooling.MAX, kernel_size=2, stride=2)
        Path("net.prototxt").write_text(str(n.to_proto()))
    """

    tops: dict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in (tops := vars(self).get("tops", {})):
            raise _NoSuchMemberError(f"The NetSpec has no top {name!r}. {choices(name, tops)}")
        return tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, top: Any) -> None:
        self[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def keys(self) -> list[str]:
        """The names assigned, in order."""
        return list(self.tops)

    def to_proto(self) -> NetParameter:
        """The net of all that was assigned, and of all that it depends on."""
        for name, each in self.tops.items():
            if not isinstance(each, Top | Function):
                raise _NotATopError(
                    f"{name!r} of the NetSpec is {describe(each)}, and not one top."
                )
        return _net_of(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """`layers.Convolution(*bottoms, **settings)`, and so for any type, gives that layer's top.

    `ntop=` gives a tuple of so many, or for 0 the layer. `in_place=True` writes to the bottoms.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        # Tools look for these to tell what an object is.
        if type_name.startswith("_") or type_name == "DESCRIPTOR":
            raise AttributeError(type_name)

        def make(*bottoms: Top, **settings: Any) -> Any:
            fn = Function(type_name, bottoms, settings)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return make


class Parameters:
    """The constants of the layers' settings, such as `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(caffe_pb2, f"{name}Parameter"):
            raise _NoSuchMemberError(
                f"No settings are {name!r}. {choices(name, param_name_dict())}"
            )
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()
