"""The trainer that users call."""

import inspect
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal

import jax.numpy as jnp

from oarlock.base.checks import describe, flag, number, one_of, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.base.ranks import world_size
from oarlock.distributed.mesh import Devices
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.proto import ParameterConfig
from oarlock.proto.shapes import Shape
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.topology.compiler.freezing import patterns_of, with_frozen
from oarlock.topology.compiler.graph import DataTypes, Graph, TopologyLike
from oarlock.trainer.checkpoints import Checkpoints
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.data.feeder import Feeder, Feeding
from oarlock.trainer.devices.choice import placement_for
from oarlock.trainer.devices.team import ManyProcesses
from oarlock.trainer.devices.team_keeper import TeamKeeper
from oarlock.trainer.devices.team_loop import TeamLoop
from oarlock.trainer.events import TestResult
from oarlock.trainer.handlers.progress_bar import ProgressBar, is_watched
from oarlock.trainer.loop import Handler, Loop
from oarlock.trainer.optimizer.base import BuiltInUpdate, MakesUpdate, Optimizer, is_plain
from oarlock.trainer.progress import Progress
from oarlock.trainer.rules.averaging import Average
from oarlock.trainer.rules.base import Update
from oarlock.trainer.rules.equations.function import CustomizeUpdateEquation
from oarlock.trainer.rules.equations.update import Experience, FunctionUpdate
from oarlock.trainer.rules.optax import OptaxUpdate, Transformation
from oarlock.trainer.runtime.model import Model, model_for
from oarlock.trainer.step.accumulate import Accumulator, Window
from oarlock.trainer.step.gradient import Settings, Step

UpdateEquation = Callable[..., Any] | CustomizeUpdateEquation | Transformation | MakesUpdate

_EACH_ALONE = (
    "This is one of several processes, but the trainer has no devices=, so each trains a copy of "
    "its own. Pass devices='all' to train together, or devices=1 if that is meant."
)


class ITrainer(ABC):
    """Anything that trains a topology's parameters from a reader."""

    @abstractmethod
    def train(
        self,
        train_data_reader: ReaderLike[Any],
        topology: TopologyLike,
        parameters: IParameterPool,
        *,
        test_data_reader: ReaderLike[Any] | None = None,
        event_handler: Handler | Sequence[Handler] | None = None,
    ) -> None:
        """Train, and leave the trained values in `parameters`."""


class SGDTrainer(ITrainer):
    """Trains by gradient descent, one batch at a time.

    Args:
        update_equation: A function `f(value, gradient, *state)`, a rule from `trainer.optimizer`,
            or an Optax transformation.
        reduction: "mean" takes the gradient of the mean cost over a batch's samples. "sum" takes
            that of their sum, as Paddle does. The reported cost is the mean either way.
        accumulate: How many batches make one update, which equals that of their joined samples.
        clip_norm: Scale the gradients down together, so that their joint norm is at most this.
        precision: With "bfloat16", training computes products in that type. Weights stay float32.
        devices: "all", a count or a list, to share each batch among those devices. The result
            is one device's, up to rounding.
        seed: Picks the random numbers of layers such as dropout.
        ema: The decay of a moving average of the weights, which the tests of `train` then use.
        freeze: Patterns such as "_conv*", for the names of parameters that must not change.
        shard_weights: Cut the weights and the update's state among the devices, to save memory.
    """

    def __init__(
        self,
        update_equation: UpdateEquation,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: Literal["float32", "bfloat16"] = "float32",
        devices: Devices | None = None,
        seed: int = 0,
        ema: float | None = None,
        freeze: str | Sequence[str] = (),
        shard_weights: bool = False,
    ) -> None:
        self._make_update = _update_maker(update_equation)
        self._settings = Settings(
            mean=one_of("reduction", reduction, ("mean", "sum")) == "mean",
            clip_norm=None if clip_norm is None else number("clip_norm", clip_norm, above=0),
            seed=whole_number("seed", seed, least=0, most=2**32 - 1),
            precision=one_of("precision", precision, ("float32", "bfloat16")),
            freeze=patterns_of("freeze", freeze),
        )
        self._accumulate = whole_number("accumulate", accumulate)
        self._ema = None if ema is None else number("ema", ema, least=0, below=1)
        self._equation: object = update_equation
        if isinstance(update_equation, CustomizeUpdateEquation):
            self._equation = update_equation.callback
        built_in = isinstance(update_equation, Optimizer | MakesUpdate)
        self._described = {
            "rule": type(update_equation).__name__ if built_in else "another update equation",
            "reduction": reduction,
            "seed": self._settings.seed,
            "accumulate": self._accumulate,
            "ema": self._ema,
        }
        self._placement = placement_for(devices, shard_weights)
        self._devices_chosen = devices is not None
        self._steps: dict[Hashable, Step] = {}
        # By the identity of the pool, since a user's own may be unhashable.
        self._progress: dict[int, tuple[object, dict[Hashable, Progress]]] = {}

    def train(
        self,
        train_data_reader: ReaderLike[Any],
        topology: TopologyLike,
        parameters: IParameterPool,
        num_passes: int = 1,
        test_data_reader: ReaderLike[Any] | None = None,
        event_handler: Handler | Sequence[Handler] | None = None,
        batch_size: int | None = 32,
        data_types: DataTypes | None = None,
        *,
        feeding: Feeding | None = None,
        checkpoint: PathLike | Checkpoints | None = None,
        progress: bool | None = None,
        read_ahead: int = 32,
    ) -> None:
        """Train `parameters` in place.

        Another call with the same topology and pool continues the step count, the update's state
        and the random streams.

        Args:
            train_data_reader: Called once a pass, and yields samples or `readers.batch` batches.
            topology: The model, with at least one cost.
            parameters: The pool. It holds the latest weights when this returns or raises.
            num_passes: How many times to go through the reader.
            test_data_reader: Measured after each pass, for a `TestResult` event.
            event_handler: A function of one event, or a list of them.
            batch_size: Samples in a batch, or None if the readers yield dicts or tuples of arrays.
            data_types: The type of each data layer, for a topology that does not carry them.
            feeding: Which field of a sample goes to which data layer, as a list of the layers'
                names or a dict from those to positions or keys.
            checkpoint: A folder to save the run in as it goes. If it holds a checkpoint, the run
                resumes from it, and `num_passes` counts from the start of the whole run.
            progress: Whether to show a bar. None shows one on a terminal or in a notebook.
            read_ahead: The most batches to read beyond the one whose event is being handled. With
                0, the reader sees all that handlers have done. It changes no result.
        """
        reader = as_reader(train_data_reader, "train_data_reader")
        test_reader = None
        if test_data_reader is not None:
            test_reader = as_reader(test_data_reader, "test_data_reader")
        num_passes = whole_number("num_passes", num_passes, least=0)
        read_ahead = whole_number("read_ahead", read_ahead, least=0)
        handlers = _handlers(event_handler)
        model, store, feeder = _prepare(topology, parameters, batch_size, data_types, feeding)
        settings = {**self._described, "batch_size": batch_size and int(batch_size)}
        loop_kind, keeper_kind = Loop, Checkpointer
        if isinstance(self._placement, ManyProcesses):
            loop_kind, keeper_kind = TeamLoop, TeamKeeper
            call = {
                "num_passes": num_passes,
                "read_ahead": min(read_ahead, 1),
                "whether there is a test_data_reader": test_reader is not None,
                "whether there is a checkpoint folder": checkpoint is not None,
            }
            self._placement.begin(model, self._placement.holding(store), settings | call)
        elif world_size() > 1 and not self._devices_chosen:
            warnings.warn(_EACH_ALONE, stacklevel=2)
        self._placement.claim(store)
        so_far = self._progress_of(model, store)
        keeper = None
        if checkpoint is not None:
            options = checkpoint if isinstance(checkpoint, Checkpoints) else Checkpoints(checkpoint)
            owners = [self._equation, *handlers]
            keeper = keeper_kind(options, model, so_far, store, settings, owners)
        with ExitStack() as stack:
            if progress is None:
                progress = is_watched() and not any(isinstance(h, ProgressBar) for h in handlers)
            if flag("progress", progress):
                handlers.insert(0, ProgressBar())
            for bar in handlers:
                if isinstance(bar, ProgressBar):
                    stack.enter_context(closing(bar))
            data = feeder, reader, test_reader
            loop = loop_kind(
                model, so_far, parameters, *data, handlers, read_ahead, keeper, topology
            )
            loop.run(num_passes)

    def test(
        self,
        reader: ReaderLike[Any],
        topology: TopologyLike,
        parameters: IParameterPool,
        batch_size: int | None = 32,
        data_types: DataTypes | None = None,
        *,
        feeding: Feeding | None = None,
    ) -> TestResult:
        """The `cost`, `metrics` and `num_samples` of a reader's samples, in test mode.

        It changes nothing, and the batch size does not affect the figures. Arguments are as in
        `train`.
        """
        source = as_reader(reader)
        model, store, feeder = _prepare(topology, parameters, batch_size, data_types, feeding)
        weights, name = self._placement.holding(store), "pass 0 of the test data"
        return TestResult(
            *self._placement.measure(model, weights, feeder, source, name, by_user=True)
        )

    def averaged(
        self,
        topology: TopologyLike,
        parameters: IParameterPool,
        data_types: DataTypes | None = None,
    ) -> ParameterPool:
        """A new pool, with the moving average that `ema` has kept of training `parameters`."""
        store = store_of(parameters)
        weights = progress_of(self, topology, parameters, data_types).averaged(store)
        if weights is None:
            raise ArgumentError(
                "There are no averaged weights: that needs a trainer with ema=, such as 0.999, "
                "which has trained this topology and pool."
            )
        return weights.pool()

    def _progress_of(self, model: Model, store: Store) -> Progress:
        pools, pool_id = self._progress, id(store.owner)
        if pool_id not in pools:
            pools[pool_id] = weakref.ref(store.owner, lambda _: pools.pop(pool_id, None)), {}
        by_model = pools[pool_id][1]
        if model.key not in by_model:
            by_model[model.key] = self._start(model, store)
        return by_model[model.key]

    def _start(self, model: Model, store: Store) -> Progress:
        graph, shapes = with_frozen(model.graph, self._settings.freeze), store.shapes()
        update = self._make_update(
            [graph.parameters[name] for name in graph.trainable],
            [shapes[name] for name in graph.trainable],
            graph,
        )
        if model.key not in self._steps:
            self._steps[model.key] = Step(
                model, self._settings, update.reads_config, self._placement
            )
        step = self._steps[model.key]
        with store.lock, self._placement.making_state():
            values = self._placement.holding(store).peek(graph.trainable)
            progress = Progress(step, update, update.initial_state(values))
            if self._accumulate > 1:
                progress.window = Window(self._accumulate, step.part(Accumulator).empty(values))
            if self._ema is not None:
                zeros = [jnp.zeros_like(each) for each in values]
                progress.average = Average(self._ema, graph.trainable, zeros)
        return progress


def progress_of(
    trainer: SGDTrainer,
    topology: TopologyLike,
    parameters: IParameterPool,
    data_types: DataTypes | None = None,
) -> Progress:
    """The step count and the update's state that the trainer's next `train()` goes on from."""
    model, store = model_for(topology, data_types), store_of(parameters)
    model.require_trainable(store)
    return trainer._progress_of(model, store)


def _prepare(
    topology: TopologyLike,
    parameters: IParameterPool,
    batch_size: int | None,
    data_types: DataTypes | None,
    feeding: Feeding | None,
) -> tuple[Model, Store, Feeder]:
    model, store = model_for(topology, data_types), store_of(parameters)
    model.require_trainable(store)
    return model, store, Feeder(model.graph, model.graph.vertices, batch_size, feeding)


def _update_maker(
    equation: Any,
) -> Callable[[Sequence[ParameterConfig], Sequence[Shape], Graph], Update]:
    if isinstance(equation, MakesUpdate):
        return lambda configs, *_: equation._update(configs)
    if isinstance(equation, Optimizer) and is_plain(equation):
        return lambda configs, *_: BuiltInUpdate(configs, equation)
    if isinstance(equation, Transformation) and not callable(equation):
        return lambda configs, _, graph: OptaxUpdate(configs, equation, graph)
    if not isinstance(equation, CustomizeUpdateEquation):
        equation = CustomizeUpdateEquation(equation)
    experience = Experience()
    return lambda configs, shapes, _: FunctionUpdate(configs, shapes, equation, experience)


def _handlers(given: Handler | Sequence[Handler] | None) -> list[Handler]:
    handlers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if given is None:
        return []
    for handler in handlers:
        try:
            inspect.signature(handler, follow_wrapped=False).bind(None)
        except ValueError:
            pass  # Some built-in functions have no signature to check.
        except TypeError:
            raise ArgumentError(
                "event_handler must be a function of one argument, the event, or a list of such "
                f"functions, got {getattr(handler, '__name__', None) or describe(handler)}."
            ) from None
        if (
            isinstance(handler, type)
            or inspect.iscoroutinefunction(handler)
            or inspect.isgeneratorfunction(handler)
        ):
            raise ArgumentError(
                f"The event handler {handler.__name__} is a class, a generator or async, so "
                "calling it would handle nothing. Pass a plain function or an instance."
            )
    return handlers
