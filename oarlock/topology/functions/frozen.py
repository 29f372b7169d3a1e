"""Making a function use its frozen statistics in training, as it does in tests.

The adapters switch the libraries' own layers. For any other code, its two modes are traced and
compared.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from oarlock.backend.comparison import agree_but_for
from oarlock.backend.rewrite import used_inputs
from oarlock.base.errors import ConfigError
from oarlock.topology.functions.function import Function, Probe, Result


def note_prediction(function: Function, probe: Probe) -> None:
    """Record which leaves a prediction reads."""
    slots = sorted(function.arguments(None)[0])
    used = used_inputs(probe.traced, [True] * len(jax.tree.leaves(probe.result)))
    read = {slot for slot, it in zip(slots, used, strict=False) if it}
    function.parts.predicted_from = read | (function.parts.predicted_from or set())


def with_frozen_state(
    function: Function,
    frozen: frozenset[str],
    is_training: bool,
    weights: Mapping[str, Any],
    inputs: Any,
    key: jax.Array,
    step: jax.Array,
) -> Result:
    """Call a function, of which the leaves `frozen` are frozen.

    If its modes differ in nothing but taking those statistics from the batch, it runs in test
    mode. If they differ in more, and only test mode reads the statistics, it is refused.
    """
    arguments = weights, inputs, key, step
    call = partial(function, frozen=frozen - _never_read(function, frozen, arguments))
    held = [slot for slot in function.state.shapes if slot in frozen]
    if not (held and is_training):
        return call(is_training, *arguments)
    training = _Trace(partial(call, True), arguments)
    following = [slot for slot in held if training.follows_batch(slot)]
    testing = _Trace(partial(call, False), arguments) if following else training
    if not (needed := [slot for slot in following if testing.reads(slot)]):
        return call(True, *arguments)

    def flags(of_weights: Callable[[str], bool], of_rest: bool) -> list[bool]:
        rest = jax.tree.map(lambda _: of_rest, arguments[1:])
        return jax.tree.leaves(({slot: of_weights(slot) for slot in weights}, *rest))

    others = [slot for slot in function.state.shapes if slot not in frozen]
    if not any(map(training.follows_batch, others)) and agree_but_for(
        (training.traced, training.outputs),
        (testing.traced, testing.outputs),
        stored=flags(needed.__contains__, False),
        varying=flags(lambda _: False, True),
    ):
        moved = call(True, *arguments)
        return call(False, *arguments)._replace(state=moved.state, written=moved.written)
    if ignored := [slot for slot in needed if not training.reads(slot)]:
        raise ConfigError(
            f"{function.subject} reads the frozen {ignored[0]!r} in tests, but not in training, so "
            "it would be trained on other statistics than it is tested on. In a function with "
            "state=, add an argument named frozen, and use the stored statistics if "
            f"`not training or {ignored[0]!r} in frozen`. In a module of your own, name the switch "
            "use_running_average, or in Equinox inference. Or freeze the weights alone."
        )
    return call(True, *arguments)


def _never_read(function: Function, frozen: frozenset[str], arguments: tuple[Any, ...]) -> set[str]:
    """The statistics of modules that use the batch's own even in tests and in `predict`."""
    parts = function.parts
    if parts.predicted_from is None:
        return set()
    unread = (parts.modules.keys() & frozen) - parts.predicted_from
    in_use = parts.modules_of(parts.predicted_from)
    if not (unread := {slot for slot in unread if not parts.modules[slot] & in_use}):
        return set()
    testing = _Trace(partial(function, False), arguments)
    return {slot for slot in unread if not testing.reads(slot)}


class _Trace:
    """One mode of a function.

    Attributes:
        outputs: For each array that it returns, whether that is part of the output or a metric.
    """

    def __init__(self, call: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
        self.traced, self._result = jax.make_jaxpr(call, return_shape=True)(*arguments)
        self._arguments = jax.tree.structure(arguments)
        self.outputs = self._chosen(self._result._replace(state=None, written=None))
        self._read = self._used(self.outputs)[0]

    def reads(self, slot: str) -> bool:
        """Whether the output depends on this leaf."""
        return bool(self._read[slot])

    def follows_batch(self, slot: str) -> bool:
        """Whether the next value of this leaf of the state depends on the inputs."""
        inputs = self._used(self._chosen(self._result.state.get(slot)))[1]
        return any(jax.tree.leaves(inputs))

    def _chosen(self, part: Any) -> list[bool]:
        wanted = {id(leaf) for leaf in jax.tree.leaves(part)}
        return [id(leaf) in wanted for leaf in jax.tree.leaves(self._result)]

    def _used(self, outputs: list[bool]) -> Any:
        return jax.tree.unflatten(self._arguments, used_inputs(self.traced, outputs))
