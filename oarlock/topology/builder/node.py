"""A layer while a model is being built, and what all builder functions share."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from oarlock.base.checks import describe, one_of
from oarlock.base.errors import ArgumentError
from oarlock.proto import EvaluatorConfig, LayerConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra, Param
from oarlock.topology.compiler.activations import ACTIVATION_NAMES, check_epilogue, clips_in_paddle
from oarlock.topology.compiler.values import Spec
from oarlock.topology.kinds.base import BIAS, LayerKind, kind_of

# Only the order of these numbers is used: it is the order of fields in a tuple sample.
_creation = itertools.count()
_recording: ContextVar[list["Layer"] | None] = ContextVar("recording", default=None)


@dataclass(eq=False, repr=False)
class Layer:
    """What a builder function returns. Pass it to other builders, and then to `parse_network`."""

    _kind: LayerKind
    _inputs: Sequence["Layer"]
    _prefix: str
    _attrs: Mapping[str, Param]
    _evaluators: Sequence["Evaluator"] = ()
    _generated_name: str | None = None
    _order: int = field(default_factory=lambda: next(_creation))
    _scope: str = ""
    _crf_costs: list["Layer"] = field(default_factory=list)

    def __post_init__(self) -> None:
        record([self])

    @property
    def name(self) -> str | None:
        """The name that it was given, or else the one from `parse_network`; before that, None.

        Inside a recurrent group, `parse_network` adds "@" and the group's name.
        """
        own = self._kind.conf.name or self._generated_name
        return own and own + self._scope

    @property
    def shape(self) -> Shape:
        """The shape of one row of its output: (size,), or (channels, height, width)."""
        return self._kind.output.shape

    @property
    def size(self) -> int:
        """The number of values in one row of its output."""
        return self._kind.output.size

    def __repr__(self) -> str:
        return f"<Layer {self.name or '(unnamed)'}: {self._kind.conf.type} {self.shape}>"


@dataclass(eq=False, repr=False)
class Evaluator:
    """A metric to pass to `parse_network`."""

    _conf: EvaluatorConfig
    _inputs: Sequence[Layer]
    _order: int = field(default_factory=lambda: next(_creation))


@contextmanager
def recording() -> Iterator[list[Layer]]:
    """Collect the layers that are made in this block, and in no inner block of its kind.

    A memory names a layer that no output need depend on, so following inputs would not find it.
    """
    made: list[Layer] = []
    token = _recording.set(made)
    try:
        yield made
    finally:
        _recording.reset(token)


def record(layers: Iterable[Layer]) -> None:
    """Count these layers as made in the innermost `recording` block, if there is one."""
    if (made := _recording.get()) is not None:
        made.extend(layers)


def spec_of(layer: Layer) -> Spec:
    """What a layer outputs."""
    return layer._kind.output


def one_layer(value: object, argument: str = "input") -> Layer:
    """Return `value` if it is a layer, or refuse it."""
    if not isinstance(value, Layer):
        raise ArgumentError(
            f"{argument} must be a layer, as made by layer.data or layer.fc, got {describe(value)}."
        )
    return value


def layers(value: Layer | Sequence[Layer]) -> list[Layer]:
    """One layer or several, as a list."""
    return [one_layer(each) for each in (value if isinstance(value, list | tuple) else [value])]


def start(
    type: str,
    name: str | None,
    inputs: Sequence[Layer],
    act: str | None = None,
    layer_attr: Extra | None = None,
) -> LayerConfig:
    """A layer's message, with the fields that all types have."""
    if name is not None and not (isinstance(name, str) and name):
        raise ArgumentError(f"A layer's name must be text, got {describe(name)}.")
    conf = LayerConfig(name=name or "", type=type, active_type="")
    if (
        act
        and one_of(f"The act of layer {name!r}" if name else "act", act, ACTIVATION_NAMES)
        != "linear"
    ):
        conf.active_type = act
    if clips_in_paddle(conf.active_type):
        conf.unclipped_activation = True
    for each in inputs:
        conf.inputs.add(input_layer_name=each._kind.conf.name)
    if layer_attr is not None:
        if not isinstance(layer_attr, Extra):
            raise ArgumentError(f"layer_attr must be an attr.Extra, got {describe(layer_attr)}.")
        if layer_attr.drop_rate:
            conf.drop_rate = layer_attr.drop_rate
            conf.inverted_dropout = True
        if layer_attr.error_clipping_threshold:
            conf.error_clipping_threshold = layer_attr.error_clipping_threshold
    return conf


def refuse_act_as_name(name: str | None, act: str | None, usual: str = "linear") -> None:
    """For a builder that takes its name where `fc` takes its activation, since a slip is unseen."""
    if act is None and name in ACTIVATION_NAMES:
        raise ArgumentError(
            f"{name!r} was given as a layer's name. For the activation, pass act={name!r}. To keep "
            f"the name and the usual activation, pass act={usual!r}."
        )


def finish(
    conf: LayerConfig,
    inputs: Sequence[Layer],
    prefix: str,
    attrs: Mapping[str, Param | None] | None = None,
    bias_attr: Param | bool | None = False,
    evaluators: Sequence[Evaluator] = (),
) -> Layer:
    """Check a layer against its inputs now, while the user's line is on the stack.

    `attrs` go by slot, `prefix` starts the name of an unnamed layer, and any `bias_attr` but False
    asks for a bias.
    """
    given = {slot: attr for slot, attr in (attrs or {}).items() if attr is not None}
    if bias_attr is not False:
        # Kinds look at whether the field is set. parse_network gives the real name.
        conf.bias_parameter_name = BIAS
        if bias_attr is not None and bias_attr is not True:
            given[BIAS] = bias_attr
    for slot, attr in given.items():
        if not isinstance(attr, Param):
            argument = "bias_attr" if slot == BIAS else "param_attr"
            raise ArgumentError(f"{argument} must be an attr.Param, got {describe(attr)}.")
    specs = [
        each._kind.extras[extra] if (extra := entry.input_layer_argument) else spec_of(each)
        for entry, each in zip(conf.inputs, inputs, strict=True)
    ]
    kind = kind_of(conf)(conf, specs)
    check_epilogue(kind)
    if unused := given.keys() - kind.weights.keys():
        raise kind.error(f"has no parameter {min(unused)!r} to take the attributes given.")
    if not conf.HasField("size"):
        conf.size = kind.output.size
    if len(kind.output.shape) == 3:
        conf.height, conf.width = kind.output.shape[1:]
    return Layer(kind, tuple(inputs), prefix, given, tuple(evaluators))
