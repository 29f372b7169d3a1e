"""Giving a layer that only predicts the weights that its counterpart trains.

No gradient reaches `crf_decoding` or `beam_search`, so weights of their own would stay random.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.proto import ModelConfig
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer
from oarlock.topology.groups.nodes import GroupLayer
from oarlock.topology.kinds.base import CostKind
from oarlock.topology.kinds.sequence.crf import Crf, CrfDecoding, before_dropout


def tie_decoders(model: ModelConfig, layers: Sequence[Layer]) -> None:
    """Edit `model`, which was written from these layers, or refuse it where that is in doubt."""
    for layer in _with_inner(layers):
        if isinstance(layer._kind, CrfDecoding) and (crf := _trainer_of(layer, layers)):
            if crf not in layers:
                _name_ahead(crf, model)
            use_transitions(model, str(layer.name), _parameter(crf))
    if any(isinstance(each._kind, CostKind) for each in layers):
        _check_generators([each for each in _with_inner(layers) if isinstance(each, GroupLayer)])


def use_transitions(model: ModelConfig, decoder: str, parameter: str) -> None:
    """Have a `crf_decoding` layer read `parameter`, in place of one that it has to itself."""
    (entry,) = (each.inputs[0] for each in model.layers if each.name == decoder)
    (own,) = (each for each in model.parameters if each.name == entry.input_parameter_name)
    entry.input_parameter_name = parameter
    if any(each.name == parameter for each in model.parameters):
        model.parameters.remove(own)
    else:
        own.name = parameter


def _with_inner(layers: Iterable[Layer]) -> Iterator[Layer]:
    for layer in layers:
        yield layer
        if isinstance(layer, GroupLayer):
            yield from _with_inner(layer._body.layers)


def _attr(layer: Layer, slot: str = "w0") -> Param:
    return layer._attrs.get(slot, Param())


def _parameter(layer: Layer) -> str:
    return _attr(layer).name or f"_{layer.name}.w0"


def _trainer_of(decoder: Layer, layers: Sequence[Layer]) -> Layer | None:
    """The `crf` whose transitions `decoder` is to read, or None if it keeps those that it has."""
    own, made = _attr(decoder), before_dropout(decoder._inputs[0])._crf_costs
    present = [each for each in made if each in layers]
    # A model for inference leaves the cost out. One that was parsed before has a name.
    crfs = present or [each for each in made if each.name] or made
    if own.is_static and not any(_attr(each).is_static for each in crfs):
        return None
    if own.name:
        trained = {_parameter(each) for each in (*made, *layers) if isinstance(each._kind, Crf)}
        if present and not own.is_static and own.name not in trained:
            raise _in_doubt(decoder, present, f"names the transitions {own.name!r}")
        return None
    if not crfs:
        others = [each for each in layers if isinstance(each._kind, Crf)]
        if alike := [each for each in others if each._kind.weights == decoder._kind.weights]:
            raise _in_doubt(decoder, alike, "reads scores that no crf reads")
        return None
    if len({_attr(each).name or each for each in crfs}) > 1:
        raise _in_doubt(decoder, crfs, "reads scores that several crf layers read")
    start = own.initializer
    if start is not None and not np.array_equal(start, _attr(crfs[0]).initializer):  # type: ignore[arg-type]
        if own.is_static:
            return None
        raise _in_doubt(decoder, crfs, "has an initializer of its own")
    return crfs[0]


def _in_doubt(decoder: Layer, crfs: Sequence[Layer], reason: str) -> ConfigError:
    named = [repr(_parameter(each)) for each in crfs if each.name or _attr(each).name]
    trained = f" Those of a crf are {' and '.join(dict.fromkeys(named))}." if named else ""
    return ConfigError(
        f"Layer {decoder.name!r} (crf_decoding) {reason}, so it would decode with transitions "
        f"that nothing trains.{trained} Give it and its crf the same attr.Param(name=...), or "
        "give it attr.Param(is_static=True) and set its transitions yourself."
    )


def _name_ahead(crf: Layer, model: ModelConfig) -> None:
    """Number a cost that `model` leaves out, unless it has a name that is free there."""
    taken = {each.name for each in model.layers}
    if crf.name and crf.name not in taken:
        return
    read = {entry.input_parameter_name for each in model.layers for entry in each.inputs}
    names = (f"__{crf._prefix}_{at}__" for at in itertools.count())
    crf._generated_name = next(n for n in names if n not in taken and f"_{n}.w0" not in read)


def _check_generators(groups: Sequence[GroupLayer]) -> None:
    """Two groups of one model differ in name, and so do the weights that are named after them."""
    loops = [each for each in groups if not each._body.generator]
    for generator in (each for each in groups if each._body.generator):
        twins = [each for each in loops if each._body.step == generator._body.step]
        untrained = [
            f"_{layer.name}.{slot}"
            for layer in _with_inner(generator._body.layers)
            if not layer._kind.conf.type.endswith("agent")
            for slot in layer._kind.weights
            if not (_attr(layer, slot).name or _attr(layer, slot).is_static)
        ]
        if twins and untrained:
            raise ConfigError(
                f"Generator {generator.name!r} has the step of group {twins[0].name!r}, but "
                f"weights of its own that nothing trains, such as {untrained[0]!r}. Give both the "
                "same name, and the generator a parse_network call of its own. If it is meant to "
                "have other weights, give it another step function."
            )
