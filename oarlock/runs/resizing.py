"""Letting a user change a layer's size in an automatic topology, and nothing else."""

import math

from oarlock.proto import ModelConfig
from oarlock.topology.compiler.values import Spec
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.kinds.base import kind_of


def resized(config: ModelConfig) -> ModelConfig:
    """A copy, in which the parameters of `fc` layers have the shapes that those layers now need."""
    result = ModelConfig()
    result.CopyFrom(config)
    declared, specs = {each.name: each for each in result.parameters}, dict[str, Spec]()
    for conf in result.layers:
        # Whatever else is amiss, the compiler says it best.
        if any(it.input_layer_name not in specs or it.input_layer_argument for it in conf.inputs):
            break
        kind = kind_of(conf)(conf, [specs[each.input_layer_name] for each in conf.inputs])
        specs[conf.name] = kind.output
        for slot, name in bound_slots(conf).items() if conf.type == "fc" else ():
            weight, parameter = kind.weights.get(slot), declared.get(name)
            if weight and parameter and tuple(parameter.dims) != weight.shape:
                parameter.dims[:], parameter.size = weight.shape, math.prod(weight.shape)
                parameter.initial_std = parameter.initial_std and weight.std
    return result
