"""One trainer's work on one model and one pool, which a later `train()` goes on from."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.device import is_cpu
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.memory import release_free_memory
from oarlock.base.shards import held_here, is_spread
from oarlock.distributed.processes import WORLD
from oarlock.parameters import ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import DeviceStore, Store
from oarlock.proto import ParameterConfig
from oarlock.proto.dtypes import as_declared, master_dtype
from oarlock.proto.shapes import parameter_dtype
from oarlock.topology.compiler.batch_statistics import layers_that_need_two_samples
from oarlock.trainer.data.single_samples import SingleSamples
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.rules.wrappers import configured, scaled
from oarlock.trainer.runtime.evaluation import Test
from oarlock.trainer.runtime.model import Cache, Model
from oarlock.trainer.runtime.options import Options
from oarlock.trainer.step.accumulate import empty_window
from oarlock.trainer.step.program import Program
from oarlock.trainer.step.state import TrainState

# The next step's shards come from another thread's arena, so glibc would hold on to both.
_WORTH_RELEASING = 1 << 26


@dataclass
class Clock:
    """How far training has come, as the host counts it.

    Attributes:
        steps: The batches trained on.
        updates: With `accumulate` the windows that were applied, and otherwise the steps that were
            not skipped.
        pending: The batches in the window.
        passes: The passes trained on, whole or not, which picks the readers' random numbers.
        skipped, last_skipped: How many batches in a row were last skipped, and up to which step.
    """

    steps: int = 0
    updates: int = 0
    pending: int = 0
    passes: int = 0
    skipped: int = 0
    last_skipped: int = 0


class Session:
    """It holds the TrainState between calls, except for the weights, which the pool owns.

    Attributes:
        parts, rules: The objectives, and the rule of each.
        trained, buffers, frozen: The names of the weights that a rule changes, of those that layers
            change, and of all others.
    """

    def __init__(self, model: Model, store: Store, options: Options, own: Cache[Any]) -> None:
        """`own` keeps the compiled steps that no other trainer may share."""
        self.model = model
        self.options = options = replace(options, placement=options.placement.of(model.graph))
        self.clock = Clock()
        self.reporter = model.reporter(options.costs(model.graph))
        self.parts = options.parts(model.graph, self.reporter)
        self.graph = graph = self.parts[0].loss.graph
        self.rules = [
            configured(maker.rule(graph, part.loss.trained), options.clip_norm)
            for maker, part in zip(options.rule_makers, self.parts, strict=True)
        ]
        trained = {name for rule in self.rules for name in rule.names}
        self.trained = tuple(name for name in graph.trainable if name in trained)
        self.buffers = graph.state
        self.frozen = tuple(n for n in graph.parameters if not (n in trained or n in graph.state))
        self.single_samples = SingleSamples(layers_that_need_two_samples(graph))
        # The trainer forgets a session when its pool goes, so this must not keep the pool.
        self._owner: Callable[[], Any] = weakref.ref(store.owner)
        self._own_steps = own
        self._conversions = {
            name: _conversion(graph.parameters[name], trained=name in trained)
            for name in (*self.trained, *self.buffers)
        }
        options.placement.share(graph, store)
        self._offered_averages: Arrays = {}
        if options.ema is not None and options.placement.spread_names(graph):
            self._gather_average = WORLD.share(self, [self._offered_averages])
        with store.lock, options.placement.making_state():
            self._state = self._first_state()
            first = self._get(self.trained).values()
            self._first_weights: list[Callable[[], Any]] = list(map(weakref.ref, first))

    @property
    def store(self) -> Store:
        """The inside of the pool."""
        owner = self._owner()
        return owner if isinstance(owner, DeviceStore) else store_of(owner)

    def get_state(self) -> TrainState:
        """The state after the latest step, without the weights. Later steps will donate it."""
        self.store.make_current()
        return self._state._replace(step=np.uint32(self.clock.steps))

    def set_state(self, state: TrainState) -> None:
        """Go on from a state like that of `get_state`. The clock stays as it is."""
        self.store.make_current()
        self._state, self._first_weights = state._replace(params={}, buffers={}), []
        self._offered_averages.update(state.averages)

    def readable_rule_states(self) -> Any:
        """Whole, in this process. If one is spread, every process must ask."""
        placement = self.options.placement
        if any(map(is_spread, jax.tree.leaves(self.get_state().opt_states))):
            # Quiet processes first take a step for nothing, which donates these arrays.
            placement.group.all_gather("reading the optimizer's state")
        return placement.readable(self.get_state().opt_states)

    def rewind(self, steps: int) -> None:
        """Go on as after so many batches, with an empty window."""
        self.drop_window()
        self.clock.steps, self.clock.updates = steps, steps // self.options.accumulate

    def drop_window(self) -> None:
        """Forget the batches since the last update."""
        window = jax.tree.map(jnp.zeros_like, self.get_state().window)
        self._state = self._state._replace(window=window)
        self.clock.pending = 0

    def check_out(self, store: Store) -> tuple[TrainState, Arrays]:
        """The whole state, for steps to donate until `check_in`, and the frozen weights."""
        if self._first_weights:
            self._start_from_latest_weights()
        names = list(self.graph.parameters)
        frozen = set(names).difference(self.trained, self.buffers)
        weights = store.donate(names, self._conversions, self.options.placement.place, frozen)
        state = self._state._replace(
            params={name: weights.pop(name) for name in self.trained},
            buffers={name: weights.pop(name) for name in self.buffers},
            step=np.uint32(self.clock.steps),
            halted=np.False_,
        )
        return state._replace(ranges=self.parts[0].tables.unknown_ranges(state)), weights

    def check_in(self, store: Store, state: TrainState) -> None:
        """Give the pool its weights back, and keep the rest."""
        self.options.placement.note_result(state)
        self._state = state._replace(params={}, buffers={}, ranges={})
        self._offered_averages.update(state.averages)
        weights = state.params | state.buffers
        store.put(
            weights if isinstance(store, DeviceStore) else self.options.placement.readable(weights)
        )

    def offer(self, state: TrainState, replaced: TrainState) -> None:
        """Let other processes read the shards of a step's result, before it is checked in.

        All have joined that step, so this frees the shards that it has kept for them.
        """
        if isinstance(store := self.store, DeviceStore) and store.gather:
            store.put(state.params | state.buffers)
        self._offered_averages.update(state.averages)
        self.options.placement.group.note_change()
        old = jax.tree.leaves((replaced.params, replaced.buffers, replaced.averages))
        # A step that was voted down leaves a table as it is.
        alive = set(map(id, state.params.values()))
        kept = [it for it in old if is_spread(it) and not (it.is_deleted() or id(it) in alive)]
        for each in kept:
            each.delete()
        if is_cpu() and sum(each.nbytes for each in kept) >= _WORTH_RELEASING:
            release_free_memory()

    def lose_state(self) -> None:
        """The device has destroyed what was checked out. New weights get a new state."""
        if isinstance(store := self.store, DeviceStore):
            store.free([*self.trained, *self.buffers])
        self._first_weights = [lambda: None] * len(self.trained)
        self.clock.updates = self.clock.pending = 0

    def compiled(self, program: Program, how: Hashable, make: Callable[[], Any]) -> Any:
        """The function that `make` gives for running a program in some way, made once."""
        key = program, self.reporter, how, self.options.placement
        if self.model.is_shareable and program.is_shareable:
            return self.model.compiled.get(key, make)
        return self._own_steps.get((self.model, key), make)

    def scale_rule(self, at: int, scale: Callable[[], float]) -> Callable[[], None]:
        """Multiply the changes of one objective by `scale()`, until the result is called."""
        undo = partial(self.rules.__setitem__, at, self.rules[at])
        self.rules[at] = scaled(self.rules[at], scale)
        return undo

    def averages(self, whole: bool = False) -> dict[str, Any]:
        """The moving averages of the weights, once there are any. `whole` ones are NumPy's."""
        averages = self.get_state().averages
        averages = averages if self.clock.updates else {}
        if not whole:
            return averages
        return {
            name: np.array(self._gather_average(name, each) if is_spread(each) else held_here(each))
            for name, each in averages.items()
        }

    def averaged_pool(self) -> ParameterPool | None:
        """A copy of the pool, with the moving averages in it. None if there are none."""
        store = self.store
        with store.lock:
            if self.options.ema is None or not (averages := self.averages(whole=True)):
                return None
            arrays = {name: store.read(name) for name in store.names() if name not in averages}
            arrays |= {name: self._conversions[name](it) for name, it in averages.items()}
            return ParameterPool({name: arrays[name] for name in store.names()})

    def test(self) -> Test:
        """That of the averaged weights if there are any, and otherwise of the pool's."""
        options, model = self.options, (self.model, self.graph, self.reporter, self._own_steps)
        return Test(
            *model, options.placement, self.store, options.seed, self.clock.steps, self.averages
        )

    def first_params(self) -> Arrays:
        """The trained weights as the first step will get them. The pool stays as it is."""
        return self._converted(self.trained)

    def _converted(self, names: tuple[str, ...]) -> Arrays:
        return {name: self._conversions[name](each) for name, each in self._get(names).items()}

    def _get(self, names: tuple[str, ...]) -> Arrays:
        return self.store.get(names, self.options.placement.place)

    def _start_from_latest_weights(self) -> None:
        """A rule's first state may hold the weights, which may have been written to since."""
        pairs = zip(self._first_weights, self._get(self.trained).values(), strict=True)
        if any(first() is not latest for first, latest in pairs):
            with self.options.placement.making_state():
                self._state = self._first_state()
        for rule, state in zip(self.rules, self._state.opt_states, strict=True):
            for name, mask in rule.unwrapped.masks(state).items():
                self.store.put({name: self._converted((name,))[name] * mask})
        self._first_weights = []

    def _first_state(self) -> TrainState:
        options, params = self.options, self.first_params()
        opt_states = tuple(rule.init({n: params[n] for n in rule.names}) for rule in self.rules)
        window, averages = None, {}
        if options.accumulate > 1:
            if self.rules[0].unwrapped.evaluates_cost:
                raise ArgumentError(
                    "This Optax transformation evaluates the cost again, as a line search does, "
                    "which it cannot do over several batches. Leave out accumulate=."
                )
            window = empty_window(self.parts[0].loss, self.parts[0].tables, params)
        if options.ema is not None:
            averages = {
                name: jnp.zeros_like(each, master_dtype(each.dtype))
                for name, each in (params | self._converted(self.buffers)).items()
                if jnp.issubdtype(each.dtype, jnp.inexact)
            }
        seed = np.uint32(options.seed)
        return TrainState({}, {}, opt_states, window, averages, np.uint32(0), seed, np.False_, {})


def _conversion(config: ParameterConfig, *, trained: bool) -> Callable[[Any], Any]:
    """What gives a weight its declared dtype, or if it is trained in half precision float32."""
    dtype = master_dtype(parameter_dtype(config)) if trained else parameter_dtype(config)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ConfigError(
            f"Parameter {config.name!r} is {dtype}, which JAX would now narrow to 32 bits. Keep "
            "jax_enable_x64 on while training, or make the topology with it off."
        )

    def convert(array: Any) -> Any:
        if array.dtype == dtype:
            return array
        converted = as_declared(array, config, trained=trained)
        return converted.reshape(array.shape) if converted.size == array.size else converted

    return convert
