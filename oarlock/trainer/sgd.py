"""The trainer that users call."""

import inspect
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.checks import describe, flag, number, one_of, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.base.ranks import world_size
from oarlock.distributed.mesh import Devices
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.topology.compiler.freezing import patterns_of
from oarlock.topology.compiler.graph import DataTypes, TopologyLike, unique_names
from oarlock.topology.functions.topology import refresh_code
from oarlock.trainer.checkpoints import Checkpoints
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.identity import Identity
from oarlock.trainer.data.feeder import Feeder, Feeding
from oarlock.trainer.data.spare_columns import trained_columns
from oarlock.trainer.events import Handler, TestResult
from oarlock.trainer.handlers.progress_bar import ProgressBar, is_watched
from oarlock.trainer.loop import Loop
from oarlock.trainer.rules.objective import Objective, RuleMaker, UpdateEquation
from oarlock.trainer.runtime.evaluation import Test
from oarlock.trainer.runtime.model import Cache, Model, model_for
from oarlock.trainer.runtime.options import Options
from oarlock.trainer.runtime.placement import ShardWeights, placement_for
from oarlock.trainer.session import Clock, Session
from oarlock.trainer.step.own_gradient import GradientFunction
from oarlock.trainer.validation import Validation, checked_test_readers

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
            or an Optax transformation. Or a list of `Objective`s, each with one of those.
        reduction: "mean" takes the gradient of the mean cost over a batch's samples. "sum" takes
            that of their sum, as Paddle does. By default it is "sum" for Paddle's rules, and else
            "mean". The reported cost is the mean either way.
        accumulate: How many batches make one update, which equals that of their joined samples.
        clip_norm: Scale the gradients down together, so that their joint norm is at most this.
        skip_nonfinite: Skip up to so many batches in a row whose cost or gradient is not finite,
            as if they were not in the data. Their events have `skipped`. One more diverges.
        precision: With "bfloat16", training computes products in that type. Weights stay float32.
        devices: "all", a count or a list, to share each batch among those devices. Or a JAX mesh,
            along whose axis "data" batches are split. The result is one device's, up to rounding.
        seed: Picks the random numbers of layers such as dropout, in training and in tests.
        ema: The decay of a moving average of the weights, which the tests of `train` then use.
        freeze: Patterns such as "_conv*", for the names of parameters that must not change.
        only: Patterns for the parameters to train. All others are frozen.
        gradient: `f(loss, params, batch, key)`, which returns `(cost, gradients)` in place of
            `jax.value_and_grad`. `loss(params, batch)` is pure, and gives a cost for each sample.
        shard_weights: Shard the weights and the rule's state, to save memory. True splits each
            along its longest axis. A dict such as `{"*.up": P(None, "model")}` gives the
            `PartitionSpec` of the parameters that each pattern matches.
        remat: Patterns such as "layers.*", for the parameters of blocks whose activations are
            computed again in the backward pass, and not kept. Each number makes a block.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
        >>> trainer = SGDTrainer(optimizer.Adam(0.1), clip_norm=1.0)
        >>> trainer.train(samples, model, pool, num_passes=100)
        >>> trainer.test(samples, model, pool).cost < 0.01
        True
    """

    def __init__(
        self,
        update_equation: UpdateEquation | Objective | Sequence[Objective],
        *,
        reduction: Literal["mean", "sum"] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        skip_nonfinite: int = 0,
        precision: Literal["float32", "bfloat16"] = "float32",
        devices: Devices | None = None,
        seed: int = 0,
        ema: float | None = None,
        freeze: str | Sequence[str] = (),
        only: str | Sequence[str] | None = None,
        gradient: GradientFunction | None = None,
        shard_weights: ShardWeights = False,
        remat: str | Sequence[str] = (),
    ) -> None:
        objectives = _objectives(update_equation)
        equations: list[Any] = [each.update_equation for each in objectives] or [update_equation]
        makers = tuple(map(RuleMaker, equations))
        self._options = Options(
            objectives=objectives,
            rule_makers=makers,
            reduction=_reduction(reduction, makers, gradient),
            accumulate=whole_number("accumulate", accumulate),
            clip_norm=None if clip_norm is None else number("clip_norm", clip_norm, above=0),
            skip_nonfinite=whole_number("skip_nonfinite", skip_nonfinite, least=0),
            precision=one_of("precision", precision, ("float32", "bfloat16")),
            seed=whole_number("seed", seed, least=0, most=2**32 - 1),
            ema=None if ema is None else number("ema", ema, least=0, below=1),
            freeze=patterns_of("freeze", freeze),
            only=None if only is None else patterns_of("only", only),
            gradient=_gradient_function(gradient),
            remat=patterns_of("remat", remat),
            placement=placement_for(devices, shard_weights),
        )
        self._devices_chosen = devices is not None
        self._own_steps: Cache[Any] = Cache(256)
        # For each model, that of the latest run, which tests of its averages or copies go by.
        self._latest: dict[Hashable, Clock] = {}
        # For each model, the numbers that its latest training folder gave the classes.
        self._classes: dict[Hashable, dict[str, dict[str, int]]] = {}
        # By the identity of the pool, since a user's own may be unhashable.
        self._sessions: dict[int, tuple[object, dict[Hashable, Session]]] = {}

    def train(
        self,
        train_data_reader: ReaderLike[Any],
        topology: TopologyLike,
        parameters: IParameterPool,
        num_passes: int = 1,
        test_data_reader: ReaderLike[Any] | Mapping[str, ReaderLike[Any]] | None = None,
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

        Another call with the same topology and pool continues the step count, the rule's state
        and the random streams.

        Args:
            train_data_reader: Called once a pass, and yields samples or `readers.batch` batches.
            topology: The model, with at least one cost.
            parameters: The pool. It holds the latest weights when this returns or raises.
            num_passes: How many times to go through the reader.
            test_data_reader: Measured after each pass, for a `TestResult` event. A dict such as
                `{"dev": a, "shifted": b}` gives one for each reader, with its `name`.
            event_handler: A function of one event, or a list of them.
            batch_size: Samples in a batch, or None if the readers yield dicts or tuples of arrays.
            data_types: The type of each data layer, for a topology that does not carry them.
            feeding: Which field of a sample goes to which data layer, as a list of the layers'
                names or a dict from those to positions or keys.
            checkpoint: A folder to save the run in as it goes. If it holds a checkpoint, the run
                resumes from it, and `num_passes` counts from the start of the whole run.
            progress: Whether to show a bar. None shows one on a terminal or in a notebook.
            read_ahead: The most batches to read beyond the one whose event is being handled. With
                0, the reader sees all that handlers have done. It changes no result, unless the
                reader shares a global random generator with other code.

        Example:
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type, layer
            >>> from oarlock.trainer import SGDTrainer, optimizer
            >>> x = layer.data("x", data_type.dense_vector(1))
            >>> y = layer.data("y", data_type.dense_vector(1))
            >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
            >>> model = topology.parse_network(cost)
            >>> pool = parameters.create(model)
            >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
            >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
            >>> trainer.train(samples, model, pool, num_passes=20, batch_size=2)
            >>> pool["_line.w0"].round(2)
            array([[2.]], dtype=float32)
        """
        reader = as_reader(train_data_reader, "train_data_reader")
        num_passes = whole_number("num_passes", num_passes, least=0)
        read_ahead = whole_number("read_ahead", read_ahead, least=0)
        handlers = checked_handlers(event_handler)
        options, store = self._options, store_of(parameters)
        model = self._model(topology, store, data_types)
        feeder = Feeder(model.graph, model.graph.vertices, batch_size, feeding)
        self._classes[model.key] = {}
        feeder.number_classes(self._classes[model.key], is_training=True)
        feeder.order_columns(store, is_training=True)
        test_readers = checked_test_readers(test_data_reader, model.graph.inputs)
        settings = {**options.described(model.graph), "batch_size": feeder.batch_size}
        if world_size() > 1 and not self._devices_chosen:
            warnings.warn(_EACH_ALONE, stacklevel=2)
        call = {
            "num_passes": num_passes,
            "read_ahead": min(read_ahead, 32),
            "whether there is a test_data_reader": bool(test_readers),
            "the names of the test readers": list(test_readers),
            "whether there is a checkpoint folder": checkpoint is not None,
        }
        with options.placement.in_use():
            options.placement.of(model.graph).begin(model.graph, store, settings | call)
            session, checkpointer = self._session(model, store), None
        self._latest[model.key] = session.clock
        identity = Identity(session, num_passes)
        if checkpoint is not None:
            saving = checkpoint if isinstance(checkpoint, Checkpoints) else Checkpoints(checkpoint)
            owners = [*(each.owner for each in options.rule_makers), *handlers]
            checkpointer = Checkpointer(saving, session, settings, owners, identity)
            handlers[:0] = checkpointer.handlers
        with options.placement.in_use(), ExitStack() as stack, identity.counting():
            if progress is None:
                progress = is_watched() and not any(isinstance(h, ProgressBar) for h in handlers)
            if flag("progress", progress):
                handlers.insert(0, ProgressBar())
            for bar in handlers:
                if isinstance(bar, ProgressBar):
                    stack.enter_context(closing(bar))
            data = feeder, reader, Validation(test_readers, handlers)
            loop = Loop(session, parameters, topology, *data, handlers, read_ahead, checkpointer)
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

        It changes nothing, and the batch size affects only the random numbers of a model that
        draws some. Arguments are as in `train`.

        Args:
            reader: The samples to evaluate on, or a function that returns an iterator of them.
            topology: The model, with at least one cost.
            parameters: The pool.
            batch_size: Samples in a batch, or None if the reader yields dicts or tuples of arrays.
            data_types: The type of each data layer, for a topology that does not carry them.
            feeding: Which field of a sample goes to which data layer.

        Returns:
            A `TestResult`. Its `cost` is the mean loss, and `metrics` is a dict by name.

        Example:
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type, layer
            >>> from oarlock.trainer import SGDTrainer, optimizer
            >>> x = layer.data("x", data_type.dense_vector(1))
            >>> y = layer.data("y", data_type.dense_vector(1))
            >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
            >>> model = topology.parse_network(cost)
            >>> pool = parameters.create(model)
            >>> pool["_line.w0"] = [[2.0]]
            >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
            >>> result = trainer.test([{"x": [1.0], "y": [5.0]}], model, pool)
            >>> result.cost, result.num_samples
            (9.0, 1)
        """
        source, options, store = as_reader(reader), self._options, store_of(parameters)
        model = self._model(topology, store, data_types)
        feeder = Feeder(model.graph, model.graph.vertices, batch_size, feeding)
        feeder.number_classes(self._classes.get(model.key, {}), is_training=False)
        feeder.order_columns(store, is_training=False)
        store.make_current()
        known = self._known(store).get(model.key)
        graph = known.graph if known else options.frozen(model.graph)
        step = (known.clock if known else self._latest.get(model.key, Clock())).steps
        reporter = model.reporter(options.costs(model.graph))
        placement = options.placement.of(model.graph)
        test = Test(model, graph, reporter, self._own_steps, placement, store, options.seed, step)
        with placement.in_use():
            summary = test.measure(feeder, source, "pass 0 of the test data", by_user=True)
        return TestResult(*summary)

    def averaged(
        self,
        topology: TopologyLike,
        parameters: IParameterPool,
        data_types: DataTypes | None = None,
    ) -> ParameterPool:
        """A new pool, with the moving average that `ema` has kept of training `parameters`.

        Args:
            topology: The model, as `train` was given it.
            parameters: The pool that was trained. It stays as it is.
            data_types: Those that `train` was given, if any.

        Example:
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type, layer
            >>> from oarlock.trainer import SGDTrainer, optimizer
            >>> x = layer.data("x", data_type.dense_vector(1))
            >>> y = layer.data("y", data_type.dense_vector(1))
            >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
            >>> model = topology.parse_network(cost)
            >>> pool = parameters.create(model)
            >>> trainer = SGDTrainer(optimizer.Momentum(0.25), ema=0.99)
            >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, num_passes=5)
            >>> trainer.averaged(model, pool)
            <ParameterPool '_line.w0': (1, 1), '_line.wbias': (1, 1)>
        """
        if (pool := session_of(self, topology, parameters, data_types).averaged_pool()) is None:
            raise ArgumentError(
                "There are no averaged weights: that needs a trainer with ema=, such as 0.999, "
                "which has trained this topology and pool."
            )
        trained_columns(store_of(pool)).update(trained_columns(store_of(parameters)))
        return pool

    def optimizer_state(
        self,
        topology: TopologyLike,
        parameters: IParameterPool,
        data_types: DataTypes | None = None,
    ) -> Any:
        """A copy, in NumPy arrays, of the state that the rule has from training `parameters`.

        That is Optax's own tree, or for other rules a list of arrays by parameter name. A trainer
        of objectives gives a dict of those by cost. In a handler it is that of exactly the event.

        Args:
            topology: The model, as `train` was given it.
            parameters: The pool that was trained.
            data_types: Those that `train` was given, if any.

        Example:
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type, layer
            >>> from oarlock.trainer import SGDTrainer, optimizer
            >>> x = layer.data("x", data_type.dense_vector(1))
            >>> y = layer.data("y", data_type.dense_vector(1))
            >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
            >>> model = topology.parse_network(cost)
            >>> pool = parameters.create(model)
            >>> trainer = SGDTrainer(optimizer.Adam(0.1))
            >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool)
            >>> mean, square = trainer.optimizer_state(model, pool)["_line.w0"]
            >>> mean.shape
            (1, 1)
        """
        session = session_of(self, topology, parameters, data_types)
        with session.store.lock:
            states = session.readable_rule_states()
            copies = jax.tree.map(_copy, states)
        costs = unique_names(self._options.costs(session.graph))
        return dict(zip(costs, copies, strict=True)) if costs else copies[0]

    def _model(self, topology: TopologyLike, store: Store, data_types: DataTypes | None) -> Model:
        """The one that this trainer has begun with for this pool, or else that of the moment."""
        model = model_for(topology, data_types)
        if session := self._known(store).get(model.key):
            model = session.model
        else:
            refresh_code(topology)
            model = model_for(topology, data_types)
        model.require_trainable(store)
        return model

    def _known(self, store: Store) -> dict[Hashable, Session]:
        """The sessions with this pool, by their model's key."""
        pools, pool_id = self._sessions, id(store.owner)
        if pool_id not in pools:
            pools[pool_id] = weakref.ref(store.owner, lambda _: pools.pop(pool_id, None)), {}
        return pools[pool_id][1]

    def _session(self, model: Model, store: Store) -> Session:
        store.make_current()
        if model.key not in (known := self._known(store)):
            known[model.key] = Session(model, store, self._options, self._own_steps)
        return known[model.key]


def session_of(
    trainer: SGDTrainer,
    topology: TopologyLike,
    parameters: IParameterPool,
    data_types: DataTypes | None = None,
) -> Session:
    """The clock and the state that the trainer's next `train()` goes on from."""
    store = store_of(parameters)
    return trainer._session(trainer._model(topology, store, data_types), store)


def _objectives(given: object) -> tuple[Objective, ...]:
    if isinstance(given, Objective):
        return (given,)
    # An Optax transformation is a named tuple.
    if type(given) not in (list, tuple):
        return ()
    objectives: tuple[Any, ...] = tuple(given)  # type: ignore[arg-type]
    if not objectives or not all(isinstance(each, Objective) for each in objectives):
        raise ArgumentError(
            "A list in place of update_equation must hold one or more Objective(cost, "
            f"update_equation), got {describe(given)}."
        )
    return objectives


def _reduction(given: object, makers: Sequence[RuleMaker], gradient: object) -> str:
    if given is not None:
        return one_of("reduction", given, ("mean", "sum"))
    # A `gradient` function does its own reducing.
    usual = {"mean"} if gradient else {each.reduction for each in makers}
    if len(usual) > 1:
        raise ArgumentError(
            "Paddle's rules are meant for a batch's summed gradient, and the other objectives' for "
            "its mean. Choose one for all, with reduction='sum' or reduction='mean'."
        )
    return usual.pop()


def _gradient_function(given: Any) -> GradientFunction | None:
    try:
        if given is not None:
            inspect.signature(given, follow_wrapped=False).bind(*range(4))
    except TypeError:
        raise ArgumentError(
            "gradient must be a function f(loss, params, batch, key) that returns (cost, "
            f"gradients), got {getattr(given, '__name__', None) or describe(given)}."
        ) from None
    function: GradientFunction | None = given
    return function


def _copy(leaf: Any) -> Any:
    return jnp.copy(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np.array(leaf)


def checked_handlers(given: Handler | Sequence[Handler] | None) -> list[Handler]:
    """A new list of what was given as `event_handler`."""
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
