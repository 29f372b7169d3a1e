"""What users give a trainer to update by: an update equation, or objectives that each have one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology import Layer
from oarlock.topology.compiler.freezing import patterns_of
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.optimizer.base import BuiltInRule, MakesRule, Optimizer, is_plain
from oarlock.trainer.optimizer.settings import Settings
from oarlock.trainer.rules.base import Fetch, Rule, Update
from oarlock.trainer.rules.equations.function import CustomizeUpdateEquation, refuse_own_updater
from oarlock.trainer.rules.equations.real_arrays import objects_used
from oarlock.trainer.rules.equations.update import EquationRule, Experience
from oarlock.trainer.rules.fingerprints import Fingerprint, code_in, digest, numbers_in, of_equation
from oarlock.trainer.rules.optax import OptaxRule, Transformation

UpdateEquation = Callable[..., Any] | CustomizeUpdateEquation | Transformation | MakesRule


class Objective:
    """One cost to minimise, with its own update equation and its own parameters.

    Give `SGDTrainer` a list of them. On each batch they run in order, each on the weights that the
    one before left, with its own random key and optimizer state. That is one step and one event.

    Args:
        cost: The name of a loss in the topology's dict of losses, or a cost layer or its name.
        update_equation: A function, a rule from `trainer.optimizer`, or an Optax transformation.
        only: Patterns for the names of the parameters that it trains. By default it trains all
            that its cost reads.
        every: It updates when this divides the step. At other steps it only reports its cost.

    Example:
        `b` follows `a`, which follows the data. Each has its own loss and its own rule.

        >>> import numpy as np
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> from oarlock.trainer import Objective, SGDTrainer, optimizer
        >>> losses = {
        ...     "lead": lambda params, batch: (params["a"] - batch["y"]) ** 2,
        ...     "follow": lambda params, batch: (params["b"] - params["a"] - batch["y"]) ** 2,
        ... }
        >>> params = {"a": np.zeros(1), "b": np.zeros(1)}
        >>> model = topology.from_function(losses, params, {"y": data_type.array(())})
        >>> pool = parameters.create(model)
        >>> lead = Objective("lead", optimizer.Momentum(0.5), only="a")
        >>> follow = Objective("follow", optimizer.Momentum(0.25), only="b")
        >>> SGDTrainer([lead, follow]).train([{"y": 3.0}], model, pool)
        >>> pool["a"].item(), pool["b"].item()
        (3.0, 3.0)
    """

    def __init__(
        self,
        cost: str | Layer,
        update_equation: UpdateEquation,
        *,
        only: str | Sequence[str] | None = None,
        every: int = 1,
    ) -> None:
        if not isinstance(cost, str | Layer):
            raise ArgumentError(
                f"An Objective's cost must be the name of a loss, or a cost layer, got "
                f"{describe(cost)}. The losses themselves go to the topology, in a dict by name."
            )
        RuleMaker(update_equation)
        self.cost = cost
        self.update_equation = update_equation
        self.only = None if only is None else patterns_of("only", only)
        self.every = whole_number("every", every)

    def __repr__(self) -> str:
        settings = f"only={self.only!r}, every={self.every}"
        return f"Objective({self.cost!r}, {self.update_equation!r}, {settings})"


class _CallingRule(EquationRule):
    """An equation, with the settings of the built-in rules that it calls, which a resume needs."""

    settings: Sequence[Settings] = ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.settings:
                stack.enter_context(each.in_use())
            yield

    def plan(self, number: int, fetch: Fetch) -> Update:
        for each in self.settings:
            each.require_restored()
        return super().plan(number, fetch)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "rules": [each.state_dict() for each in self.settings]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for each, stored in zip(self.settings, state.get("rules", ()), strict=False):
            each.load_state_dict(stored)


class RuleMaker:
    """A trainer's update equation, from which each session makes its Rule.

    Attributes:
        equation: As the user wrote it.
        name: What a checkpoint can tell of it.
        reduction: The one that its rates are meant for.
        runs_hooks: Whether it prunes the parameters that have Paddle's hook.
    """

    def __init__(self, given: Any) -> None:
        is_optax = isinstance(given, Transformation) and not callable(given)
        self.is_built_in = is_plain(given)
        self.equation = given.callback if isinstance(given, CustomizeUpdateEquation) else given
        is_named = isinstance(given, Optimizer | MakesRule)
        self.name = type(given).__name__ if is_named else "another update equation"
        is_ready = is_optax or isinstance(given, MakesRule | CustomizeUpdateEquation)
        self._given = given if is_ready or self.is_built_in else CustomizeUpdateEquation(given)
        self._experience = Experience()
        self.reduction = given._reduction if isinstance(given, MakesRule) else "mean"
        self.runs_hooks = isinstance(given, MakesRule) and given._runs_hooks
        if isinstance(given, CustomizeUpdateEquation):
            refuse_own_updater(given)

    @property
    def owner(self) -> object:
        """The object whose `state_dict`, if it has one, is the equation's."""
        owner = self.equation
        while isinstance(owner, partial):
            owner = owner.func
        return owner

    def is_for(self, equation: object) -> bool:
        """Whether `equation` is the one that the user gave."""
        # Each access to a method gives a new object, which is equal to the last.
        return equation is self._given or equation is self.equation or equation == self.equation

    def fingerprint(self, rule: Rule) -> Fingerprint:
        """That of a rule which this has made, as the script gives it."""
        if isinstance(rule, OptaxRule):
            return rule.fingerprint()
        if isinstance(rule, BuiltInRule):
            code = code_in(rule.settings.given().values())
            return Fingerprint([self.name], [], code, _digest_of(rule.settings))
        if isinstance(self._given, MakesRule):
            return Fingerprint([self.name], [], "", digest(self._given._settings()))
        return of_equation(self.equation)

    def settings_now(self, rule: Rule) -> str | None:
        """The fingerprint's settings as training has left them. None if it cannot change them."""
        if isinstance(rule, BuiltInRule):
            return _digest_of(Settings(self.equation))
        return numbers_in(self.equation) if isinstance(rule, _CallingRule) else None

    def rule(self, graph: Graph, names: Sequence[str]) -> Rule:
        """The rule for these parameters."""
        given, configs = self._given, [graph.parameters[name] for name in names]
        if isinstance(given, MakesRule):
            return given._make_rule(configs)
        if isinstance(given, CustomizeUpdateEquation):
            rule = _CallingRule(configs, given, self._experience)
            rule.optimizers = [
                it
                for it in objects_used(given.callback)
                if issubclass(type(it), Optimizer) and is_dataclass(it)
            ]
            rule.settings = list(map(Settings, rule.optimizers))
            return rule
        return BuiltInRule(configs, given) if self.is_built_in else OptaxRule(configs, given, graph)


def _digest_of(settings: Settings) -> str:
    return digest({name: numbers_in(each) for name, each in settings.given().items()})
