"""Describing a model as a ModelConfig, and compiling it to pure JAX functions."""

from oarlock.proto import ModelConfig
from oarlock.topology import attr, data_type, evaluator, layer
from oarlock.topology.builder.network import parse_network
from oarlock.topology.builder.node import Layer
from oarlock.topology.compiler.compiled import CompiledModel, compile
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.display.drawing import draw
from oarlock.topology.display.summary import summary
from oarlock.topology.files import load, save
from oarlock.topology.functions.adapters import (
    from_equinox,
    from_linen,
    from_nnx,
    from_torch,
    torch_operator,
)
from oarlock.topology.functions.models import from_function
from oarlock.topology.functions.topology import Topology
from oarlock.topology.functions.weighting import weighted
from oarlock.topology.groups.hypotheses import Hypothesis
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, Weight, layer_kind

__all__ = [
    "CompiledModel",
    "CostKind",
    "Hypothesis",
    "Layer",
    "LayerKind",
    "ModelConfig",
    "Run",
    "Spec",
    "Topology",
    "Value",
    "Weight",
    "attr",
    "compile",
    "data_type",
    "draw",
    "evaluator",
    "from_equinox",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_torch",
    "layer",
    "layer_kind",
    "load",
    "parse_network",
    "save",
    "summary",
    "torch_operator",
    "weighted",
]
