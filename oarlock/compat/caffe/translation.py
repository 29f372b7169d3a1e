"""A net as a ModelConfig, for one set of input shapes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import NamedTuple

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.fillers import describe_filler
from oarlock.compat.caffe.translators import TRANSLATORS
from oarlock.compat.caffe.translators.losses import is_loss, loss_weights
from oarlock.compat.caffe.translators.site import Learned, Site, Tensor
from oarlock.compat.caffe.wiring import output_names
from oarlock.proto import ModelConfig, ParameterConfig
from oarlock.proto.caffe_pb2 import FillerParameter, LayerParameter, ParamSpec
from oarlock.proto.shapes import Shape
from oarlock.topology import Layer, data_type, evaluator, layer, parse_network
from oarlock.topology.builder.node import recording
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.vertex import bind_slot, bound_slots


class Use(NamedTuple):
    """One blob of one layer: the parameter that holds it, and the shape that this layer sees."""

    name: str
    shape: Shape
    owns: bool


class Stage(NamedTuple):
    """One Caffe layer in the topology.

    Attributes:
        reads, writes: The topology's layers whose values are its bottoms and its tops.
        layers: Those that it runs. A data layer runs none, nor does one on the host.
    """

    message: LayerParameter
    reads: list[str]
    writes: list[str]
    layers: list[str]
    uses: list[Use]


@dataclass
class Parameter:
    """An array of the net: a blob with all its users, or state that Caffe does not show."""

    shape: Shape
    filler: FillerParameter = field(default_factory=FillerParameter)
    multipliers: ParamSpec = field(default_factory=ParamSpec)
    has_gradient: bool = False


class Translation:
    """The topology of a net's first `count` layers, and where Caffe's layers and blobs are in it.

    `fed` has the shapes of the tops that the topology does not compute: those of data layers, and
    of layers that run on the host. `hosted` has the shapes of the latter's own blobs, by layer.

    Attributes:
        stages: One for each layer.
        shapes: Caffe's shape of each value that a stage writes.
        weights: The loss weights that are not 0, by value.
        blobs: The value that each blob has in the end.
        holders: The blob of each value, but for that of a loss with no top.
        in_place: The blobs that have several values.
        learned, hidden: The parameters that are Caffe's learnable blobs, in its order; the others.
        without_gradient: The values that come from data alone, unless force_backward is on.
        by_sample: Whether a sample is one position on axis 0 of the inputs. If their lengths there
            differ, a sample is all of them.
    """

    def __init__(
        self,
        net: Definition,
        layers: Sequence[LayerParameter],
        count: int,
        fed: Mapping[str, Shape],
        hosted: Mapping[int, Sequence[Shape]],
    ) -> None:
        self._net, self._fed = net, fed
        lengths = {shape[:1] for shape in fed.values()}
        self.by_sample = len(lengths) == 1 and () not in lengths and not hosted
        self.outputs = output_names(layers[:count])
        self.learned: dict[str, Parameter] = {}
        self.hidden: dict[str, Parameter] = {}
        self.stages: list[Stage] = []
        self.shapes: dict[str, Shape] = {}
        self.weights: dict[str, float] = {}
        self.blobs: dict[str, str] = {}
        self.holders: dict[str, str] = {}
        self.in_place = {name for each in layers for name in each.top if name in each.bottom}
        self.without_gradient: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._nodes: list[Layer] = []
        self._slots: dict[tuple[str, str], str] = {}
        self._shared: dict[str, str] = {}
        self._last_writers = {name: each for each in layers for name in each.top}
        self._taken = set(self._last_writers)
        for at, message in enumerate(layers[:count]):
            self._add(message, hosted.get(at))
        self.config = self._config()
        self.graph = Graph(self.config)

    def shape_of(self, blob: str) -> Shape:
        """Caffe's shape of a blob."""
        return self.shapes[self.blobs[blob]]

    def _add(self, message: LayerParameter, own: Sequence[Shape] | None) -> None:
        is_fed = message.type not in TRANSLATORS
        site = Site(self._net, message, [self._tensors[name] for name in message.bottom])
        reads, weights = [self.blobs[name] for name in message.bottom], loss_weights(message)
        with recording() as made:
            if own is not None:
                tops = [self._from_host(name) for name in message.top]
                site.blobs.extend(Learned([], "", shape, FillerParameter()) for shape in own)
            else:
                tops = [self._input(site, name) for name in message.top] if is_fed else _tops(site)
            for at, weight in enumerate(weights):
                # Each top is a layer of its own, so that it has a name and a gradient of its own.
                if tops[at].node not in made or any(tops[at].node is x.node for x in tops[:at]):
                    tops[at] = tops[at]._replace(node=layer.addto(tops[at].node))
                if weight and not is_loss(message):
                    layer.batch_sum_cost(tops[at].node, coeff=weight)
        for name, top in zip(message.top, tops, strict=False):
            is_last = self._last_writers[name] is message and name not in self._fed
            self.blobs[name] = _named(top.node, name if is_last else self._free(name, top.node))
            self._tensors[name], self.holders[self.blobs[name]] = top, name
        names = [_named(each, self._free(f"{message.name}:{each._prefix}", each)) for each in made]
        self._nodes += made

        writes = [str(top.node.name) for top in tops]
        self.shapes.update({name: top.shape for name, top in zip(writes, tops, strict=True)})
        self.weights.update({name: w for name, w in zip(writes, weights, strict=True) if w})
        uses = self._uses(site, reads)
        learns = any(self.learned[use.name].has_gradient for use in uses)
        if not (learns or self._net.message.force_backward) and self._from_data_alone(reads):
            self.without_gradient.update(writes)
        self.stages.append(Stage(message, reads, writes, [] if is_fed else names, uses))

    def _from_data_alone(self, values: Iterable[str]) -> bool:
        return self.without_gradient.issuperset(values)

    def _input(self, site: Site, name: str) -> Tensor:
        shape = self._fed[name]
        if min(shape, default=1) < 1:
            raise site.error(f"gives {name!r} the shape {shape}, which holds no values.")
        if self.by_sample:
            return Tensor(layer.data(name, data_type.array(shape[1:])), shape)
        return Tensor(layer.data(name, data_type.array(shape)), (1, *shape)).reshaped(*shape)

    def _from_host(self, name: str) -> Tensor:
        """It may be empty, as long as no layer of the topology reads it."""
        shape = self._fed[name] if name in self._fed else self._tensors[name].shape
        held = tuple(max(length, 1) for length in shape)
        node = layer.data(self._free(f"{name}:host"), data_type.array(held))
        return Tensor(node, (1, *held)).reshaped(*held)._replace(shape=shape)

    def _free(self, wanted: str, node: Layer | None = None) -> str:
        """The name that `node` has, or else one like `wanted` that nothing has."""
        if node is not None and node.name:
            return node.name
        name, count = wanted, 0
        while name in self._taken:
            count += 1
            name = f"{wanted}#{count}"
        self._taken.add(name)
        return name

    def _uses(self, site: Site, reads: Sequence[str]) -> list[Use]:
        message, count = site.message, len(site.blobs)
        if len(message.param) > count:
            raise site.error(f"has {len(message.param)} param entries, but {count} blob(s).")
        specs = [*message.param, *(ParamSpec() for _ in range(count - len(message.param)))]
        # Caffe computes these gradients for frozen blobs too, and they count in clipping.
        always = self._net.message.force_backward or (
            message.type in ("LSTM", "RNN")
            and (any(spec.lr_mult for spec in specs) or not self._from_data_alone(reads))
        )
        uses = []
        for at, (blob, spec) in enumerate(zip(site.blobs, specs, strict=True)):
            uses.append(use := self._use(site, at, blob, spec))
            parameter = self.learned[use.name]
            if message.type == "BatchNorm":
                parameter.multipliers.lr_mult = 0
            else:
                parameter.has_gradient = always or parameter.multipliers.lr_mult != 0
            self._slots.update({(str(node.name), blob.slot): use.name for node in blob.nodes})
        return uses

    def _use(self, site: Site, at: int, blob: Learned, spec: ParamSpec) -> Use:
        owns = spec.name not in self._shared
        name = self._free(f"{site.message.name}/{at}") if owns else self._shared[spec.name]
        if spec.name:
            self._shared[spec.name] = name
        parameter = self.learned.setdefault(name, Parameter(blob.shape, blob.filler))
        permissive = spec.share_mode == ParamSpec.PERMISSIVE
        same_size = math.prod(blob.shape) == math.prod(parameter.shape)
        if blob.shape != parameter.shape and not (permissive and same_size):
            raise site.error(
                f"needs shape {blob.shape} for the shared param {spec.name!r}, which has shape "
                f"{parameter.shape}. Shapes of one size can be shared with share_mode: PERMISSIVE."
            )
        for setting in ("lr_mult", "decay_mult"):
            if spec.HasField(setting):
                value, earlier = getattr(spec, setting), getattr(parameter.multipliers, setting)
                if parameter.multipliers.HasField(setting) and value != earlier:
                    raise site.error(
                        f"gives the shared param {spec.name!r} the {setting} {value:g}, and an "
                        f"earlier layer gives {earlier:g}. Give it once."
                    )
                setattr(parameter.multipliers, setting, value)
        return Use(name, blob.shape, owns)

    def _config(self) -> ModelConfig:
        outputs = {name: self._tensors[name] for name in self.outputs}
        figures = [
            evaluator.sum(each.by_sample or each.node, name)
            for name, each in outputs.items()
            if each.size == 1
        ]
        config = parse_network(self._nodes, figures)
        for conf in config.evaluators:
            conf.ClearField("sklearn_rules")
        config.output_layer_names[:] = [
            str((each.by_sample or each.node).name) for each in outputs.values()
        ]
        made_up = {each.name: tuple(each.dims) for each in config.parameters}
        for conf in config.layers:
            conf.ClearField("weighs_by_valid_labels")
            if conf.type == "softmax_cost":
                conf.ClearField("unclipped_activation")
            elif conf.type == "sigmoid_cost":
                conf.options = '{"any_targets": true}'
            slots = bound_slots(conf)
            conf.ClearField("named_parameters")
            for slot, made in slots.items():
                if (name := self._slots.get((conf.name, slot))) is None:
                    name = self._free(f"{conf.name}/{slot}")
                    self.hidden[name] = Parameter(made_up[made])
                bind_slot(conf, slot, name)
        config.ClearField("parameters")
        config.parameters.extend(starmap(declared, {**self.learned, **self.hidden}.items()))
        return config


def _tops(site: Site) -> list[Tensor]:
    message = site.message
    site.require(all(each.size for each in site.bottoms), "bottoms that hold values")
    passing = list(message.propagate_down)
    if not passing or site.net.message.force_backward:
        passing = [True] * len(site.bottoms)
    site.bottoms = [
        x if passes else x.then(layer.pointwise(x.node, "stop_gradient"))
        for x, passes in zip(site.bottoms, passing, strict=True)
    ]
    try:
        tops = TRANSLATORS[message.type](site)
    except (ArgumentError, ConfigError) as error:
        if str(error).startswith(str(site.error(""))):
            raise
        raise site.error(f"cannot take the {site.described()}. {error}") from None
    return [tops] if isinstance(tops, Tensor) else list(tops)


def _named(node: Layer, name: str) -> str:
    node._kind.conf.name = name
    return name


def declared(name: str, parameter: Parameter) -> ParameterConfig:
    """A parameter as a topology declares it."""
    config = ParameterConfig(
        name=name, size=math.prod(parameter.shape), dims=parameter.shape or [1]
    )
    describe_filler(parameter.filler, parameter.shape, config)
    if not parameter.has_gradient:
        config.is_static = True
    elif parameter.multipliers.lr_mult != 1:
        config.learning_rate = parameter.multipliers.lr_mult
    return config
