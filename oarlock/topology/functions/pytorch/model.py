"""A module as the parameters, the state and the call that `from_model` needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.function import Callee, Given, Padded, Written
from oarlock.topology.functions.models import Inputs, Model, from_model
from oarlock.topology.functions.parts import Parts
from oarlock.topology.functions.pytorch.programs import Programs
from oarlock.topology.functions.pytorch.skeleton import Skeleton, named_tensors
from oarlock.topology.functions.pytorch.stand_in import Run, StandIn
from oarlock.topology.functions.pytorch.tensors import as_array
from oarlock.topology.functions.topology import Topology

_STREAM = 0x746F7263
"""Sets the module's random numbers apart from those that the loss draws from the same key."""


class _MoreState(ConfigError):
    """The module wrote to tensors that were taken to be constant."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(
            f"The module writes to {min(names)!r} for some shapes of the batch, but did not when "
            "the topology was made. Have it write always or never."
        )
        self.names = names


def topology_of(loss: Any, module: Any, inputs: Inputs, predict: Any) -> Topology:
    """See `from_torch`."""
    skeleton = Skeleton(module)
    kinds = inputs.values() if isinstance(inputs, Mapping) else ()
    programs = Programs(skeleton, has_sequences=any(getattr(k, "seq_type", 0) for k in kinds))
    values = {
        name: as_array(each)
        for name, each in named_tensors(module)
        if name in skeleton.tensors and each.numel()
    }
    state: set[str] = set()
    # Only a trace shows which buffers change. The graphs are kept, so a second try is quick.
    while True:
        try:
            return from_model(_model(skeleton, programs, values, state), loss, predict, inputs)
        except _MoreState as found:
            state.update(found.names)


def _model(
    skeleton: Skeleton, programs: Programs, values: Mapping[str, Any], written: Collection[str]
) -> "_Torch":
    state = {name: values[name] for name in values if name in written}
    params = {k: v for k, v in values.items() if k not in state and k not in skeleton.constants}
    parts = Parts(ties=set(skeleton.ties))
    for name in state:
        parts.modules[name] = {each.rpartition(".")[0] for each in parts.names(name)}
    static = params.keys() - skeleton.trained
    return _Torch(params, state, skeleton, programs, parts=parts, static=frozenset(static))


@dataclass
class _Torch(Model):
    """The state is what training writes to. All else that is not trained is a static parameter."""

    skeleton: Skeleton
    programs: Programs

    first_argument = "model"

    def state_name(self, path: str) -> str:
        return path

    @property
    def passes_state(self) -> bool:
        return False

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        run = Run(
            self.skeleton,
            self.programs,
            given.params | given.state,
            jax.random.fold_in(given.key, _STREAM),
            [each for each in given.inputs.values() if isinstance(each, Padded)],
            self.parts.modules_of(given.frozen),
        )
        module = StandIn(run, run.module).train(given.training)
        returned, _ = super().call(function, given._replace(params=module))
        if isinstance(returned, Mapping):
            returned = dict(returned)  # JAX does not know a ModelOutput.
        if not given.training:
            return returned, None
        if more := run.written - given.state.keys() - self.skeleton.trained:
            raise _MoreState(more)
        state = {name: run.arrays[name] for name in given.state}
        if assigned := sorted(run.written & self.skeleton.trained):
            return returned, Written(state, {k: run.arrays[k] for k in given.params}, assigned)
        return returned, state

    def joined(self, params: Any, state: Any) -> Any:
        arrays = self.skeleton.constants | params | state
        return self.skeleton.filled(lambda name: np.array(arrays[name]))
