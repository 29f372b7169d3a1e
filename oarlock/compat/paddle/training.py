"""A model in training by one of Paddle's rules: what the command and `paddle.v2` share."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.compat.paddle.optimizer import Optimizer, averaged_parameters
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.compat.paddle.swig_paddle.printers import Printers
from oarlock.compat.paddle.updates.clock import Clock
from oarlock.compat.paddle.updates.compiled import CompiledRule
from oarlock.compat.paddle.updates.rules import MASK, VALUE, pruning_mask
from oarlock.distributed.mesh import Devices
from oarlock.parameters import ParameterFlag, ParameterPool
from oarlock.topology.data_type import InputType
from oarlock.trainer.sgd import SGDTrainer, session_of

Columns = Mapping[str, Sequence[Any]]
Weights = Mapping[str, NDArray[Any]]


class Training:
    """The one trainer takes the steps. This does what Paddle did on the host between them."""

    def __init__(
        self,
        inputs: Inputs,
        types: Mapping[str, InputType],
        rule: Optimizer,
        pool: ParameterPool,
        seed: int,
        devices: Devices | None = None,
    ) -> None:
        self.inputs, self.types, self.pool, self.model = inputs, dict(types), pool, inputs.config
        self.printers = Printers(inputs)
        self.trainer = SGDTrainer(rule, devices=devices, seed=seed)
        self.session = session_of(self.trainer, self.model, pool, self.types)
        self._seed = seed

    @property
    def rule(self) -> CompiledRule:
        """The rule inside the trainer's step."""
        rule = self.session.rules[0].unwrapped
        assert isinstance(rule, CompiledRule)
        return rule

    def ignored(self) -> list[str]:
        """A sentence for each setting that the rule takes no notice of."""
        method = self.rule.method
        settings = {name for each in self.rule.traits.values() for name in method.ignores(each)}
        return [f"as in Paddle, {method.method} ignores {each}." for each in sorted(settings)]

    def prune(self) -> dict[str, NDArray[Any]]:
        """Zero what the pruning hooks leave out, and give their masks."""
        masks = {}
        for name, traits in self.rule.traits.items():
            if traits.pruned:
                masks[name] = pruning_mask(np, self.pool[name], traits.pruned)
                self.pool[name] = self.pool[name] * masks[name]
        return masks

    def restart(self) -> None:
        """Count updates and samples from 0, as a new updater does. The method's moments stay."""
        rule, session = self.rule, self.session
        buffers, masks = rule.get_buffers(session), self.prune()
        for name, own in buffers.items():
            for type in own.keys() - rule.method.types:
                own[type] = masks[name] if type == MASK else jnp.zeros_like(own[type])
        rule.set_buffers(session, buffers)
        # The steps that are counted again must not get the same dropout again.
        self._seed = (self._seed + session.clock.steps) % 2**32
        session.set_state(session.get_state()._replace(seed=np.uint32(self._seed)))
        session.rewind(0)
        session.clock.passes, rule.clocks = 0, {0: Clock.start(rule.method.config)}

    def catch_up(self) -> None:
        """Apply the decay that has been put off."""
        rule, session = self.rule, self.session
        if not (lazy := {name: each for name, each in rule.traits.items() if each.lazy}):
            return
        buffers = rule.get_buffers(session)
        numbers = rule.method.numbers(rule.clocks[session.clock.steps])
        for name, traits in lazy.items():
            buffers[name][VALUE] = self.pool[name]
            rule.method.catch_up(jnp, buffers[name], traits, numbers)
            self.pool[name] = np.asarray(buffers[name][VALUE])
        rule.set_buffers(session, buffers)

    def averaged(self) -> ParameterPool:
        """A copy of the weights to save: caught up, and averaged if the rule keeps an average."""
        self.catch_up()
        return averaged_parameters(self.trainer, self.model, self.pool, self.types)

    def weights(self) -> Weights:
        """A copy of the weights as they are now."""
        names = (each.name for each in self.model.parameters)
        return {name: self.pool.get_parameter(name, ParameterFlag.READ_ONLY) for name in names}

    def replay(self, columns: Columns, weights: Weights, step: int | None) -> Pass:
        """The pass of the training step of this number, or with None that of a test."""
        batch = self.inputs.batch_of(columns, self.types)
        return Pass(batch, weights, step is not None, self._seed, step or 0)

    def print(self, latest: Pass) -> None:
        """Run the model's printers."""
        self.printers.print_layers(latest)
        self.printers.evaluate(latest)
