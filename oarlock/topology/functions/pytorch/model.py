"""A module as the parameters, the state and the call that `from_model` needs."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError, ConfigError, choices
from oarlock.topology.data_type import INTEGER
from oarlock.topology.functions.function import Callee, Given, Padded, Written
from oarlock.topology.functions.models import Inputs, Model, from_model
from oarlock.topology.functions.parts import Parts
from oarlock.topology.functions.pytorch import hugging_face
from oarlock.topology.functions.pytorch.memory import snapshot
from oarlock.topology.functions.pytorch.padding import check_padding
from oarlock.topology.functions.pytorch.programs import Programs
from oarlock.topology.functions.pytorch.skeleton import Skeleton, named_tensors
from oarlock.topology.functions.pytorch.stand_in import Run, StandIn
from oarlock.topology.functions.topology import Topology, code_of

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


def topology_of(loss: Any, module: Any, inputs: Inputs, predict: Any, max_length: Any) -> Topology:
    """See `from_torch`."""
    skeleton = Skeleton(module)
    kinds = inputs if isinstance(inputs, Mapping) else {}
    sequences = {name: kind for name, kind in kinds.items() if getattr(kind, "seq_type", 0)}
    limits = _limits(module, sequences, max_length)
    programs = Programs(skeleton, has_sequences=bool(sequences))
    values = {
        name: _unchanging(each)
        for name, each in named_tensors(module)
        if name in skeleton.tensors and each.numel()
    }
    state: set[str] = set()
    # Only a trace shows which buffers change. The graphs are kept, so a second try is quick.
    while True:
        try:
            made = from_model(
                _model(skeleton, programs, values, state, limits), loss, predict, inputs
            )
            break
        except _MoreState as found:
            state.update(found.names)
    for code in code_of(made).values():
        assert code.pin is not None
        code.function.probe(code.pin.inputs, training=False)  # It may need other operators.
    if sequences:
        check_padding(made, inputs, limits)
    return made


def _unchanging(tensor: Any) -> Any:
    """`from_model` copies a NumPy array and not one of JAX. It also checks what JAX narrows."""
    array = snapshot(tensor)
    if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        with suppress(RuntimeError):  # JAX may have been started without its CPU backend.
            return jax.device_put(array, jax.local_devices(backend="cpu")[0])
    return array


def _limits(module: Any, sequences: Inputs, given: Any) -> dict[str, int]:
    """The most steps of each field that has a limit."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(sequences, given)
    if unknown := [name for name in given if name not in sequences]:
        raise ArgumentError(
            f"max_length names {unknown[0]!r}, which is no sequence among the inputs. "
            f"{choices(unknown[0], sequences)}"
        )
    limits = {}
    for name, kind in sequences.items():
        is_ids = kind.type == INTEGER or "int" in (kind.dtype or "")
        if given.get(name) is not None:
            limits[name] = whole_number("max_length", given[name], least=1)
        elif most := hugging_face.max_length(module, of_tokens=is_ids):
            limits[name] = most
    return limits


def _model(
    skeleton: Skeleton,
    programs: Programs,
    values: Mapping[str, Any],
    written: Collection[str],
    limits: Mapping[str, int],
) -> "_Torch":
    state = {name: values[name] for name in values if name in written}
    params = {k: v for k, v in values.items() if k not in state and k not in skeleton.constants}
    parts = Parts(ties=set(skeleton.ties))
    for name in state:
        parts.modules[name] = {each.rpartition(".")[0] for each in parts.names(name)}
    constants = {name: each for name, each in skeleton.constants.items() if name not in state}

    def filled(read: Callable[[str], Any]) -> Any:
        return skeleton.filled(lambda k: constants[k].copy() if k in constants else read(k))

    return _Torch(
        params,
        state,
        skeleton,
        programs,
        parts=parts,
        static=frozenset(params.keys() - skeleton.trained),
        max_lengths=limits,
        filled=filled,
    )


@dataclass
class _Torch(Model):
    """The state is what training writes to. All else that is not trained is a static parameter."""

    skeleton: Skeleton
    programs: Programs

    first_argument = "model"
    fine_lengths = True

    def state_name(self, path: str) -> str:
        return path

    @property
    def passes_state(self) -> bool:
        return False

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        given = given._replace(inputs={k: self._cut(k, v) for k, v in given.inputs.items()})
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

    def _cut(self, name: str, field: Any) -> Any:
        """A batch may be padded beyond the module's last position. No sample reaches so far."""
        if name not in self.max_lengths or jax.export.is_symbolic_dim(field.mask.shape[1]):
            return field
        return Padded(*(each[:, : self.max_lengths[name]] for each in field))
