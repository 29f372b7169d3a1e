"""The trainer of v2, and that of the API which came just before it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from oarlock import trainer
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, DataError
from oarlock.compat.paddle.optimizer import Optimizer
from oarlock.compat.paddle.swig_paddle.flags import FLAGS
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.training import Columns, Training
from oarlock.compat.paddle.v2 import event
from oarlock.compat.paddle.v2.announcer import Announcer
from oarlock.compat.paddle.v2.data_feeder import DataFeeder, Feeding
from oarlock.compat.paddle.v2.parameters import Parameters, checked
from oarlock.compat.paddle.v2.topology import Layers, Topology
from oarlock.proto import ModelConfig
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.trainer import (
    BaseEvent,
    CompleteTrainOneBatch,
    CustomizeUpdateEquation,
    ITrainer,
    LazyParameterPool,
)
from oarlock.trainer.sgd import checked_handlers

__all__ = [
    "SGD",
    "BaseEvent",
    "CompleteTrainOneBatch",
    "CustomizeUpdateEquation",
    "ITrainer",
    "LazyParameterPool",
    "SGDTrainer",
    "default_event_handler",
]


def default_event_handler(event: object) -> None:
    """The handler that does nothing."""


class SGD:
    """Trains `parameters` in place, on the summed gradient of each batch.

    Args:
        cost: A cost layer, or a list of them.
        parameters: Those that the model needs and that are not among them are drawn and added.
        update_equation: A rule of `paddle.optimizer`. Its momentum, L2 rate and clipping go to
            each parameter whose own is 0.
        extra_layers: Layers to run besides, for their evaluators.
        is_local, pserver_spec, use_etcd: There are no parameter servers, so it must be local.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> y = paddle.layer.data("y", paddle.data_type.dense_vector(1))
        >>> cost = paddle.layer.square_error_cost(line, y)
        >>> weights = paddle.parameters.create(cost)
        >>> rule = paddle.optimizer.Momentum(learning_rate=0.1)
        >>> trainer = paddle.trainer.SGD(cost, weights, rule)
    """

    def __init__(
        self,
        cost: Layers,
        parameters: Parameters,
        update_equation: Optimizer,
        extra_layers: Layers | None = None,
        is_local: bool = True,
        pserver_spec: object = None,
        use_etcd: bool = True,
    ) -> None:
        if not isinstance(update_equation, Optimizer):
            raise ArgumentError(
                "update_equation must be a rule such as paddle.optimizer.Adam(), got "
                f"{describe(update_equation)}."
            )
        if not is_local:
            raise ArgumentError("oarlock has no parameter servers. Leave out is_local=False.")
        self._parameters, topology = checked(parameters), Topology(cost, extra_layers)
        self._model, self._types, rule = (
            topology.proto(),
            topology.data_type(),
            update_equation._rule,
        )
        defaults = {"momentum": rule._momentum, "decay_rate": rule._l2}
        defaults["gradient_clipping_threshold"] = rule.config.gradient_clipping_threshold
        for config in self._model.parameters:
            config.ClearField("sparse_remote_update")
            for field, value in defaults.items():
                if value and not getattr(config, field):
                    setattr(config, field, value)
        pool, types = parameters._pool_for(self._model), dict(self._types)
        self._run = Training(Inputs(self._model), types, update_equation, pool, FLAGS.seed)
        for sentence in self._run.ignored():
            warnings.warn(sentence[0].upper() + sentence[1:], stacklevel=2)

    def get_topology_proto(self) -> ModelConfig:
        """The model that is trained."""
        return self._model

    def train(
        self,
        reader: ReaderLike[Any],
        num_passes: int = 1,
        event_handler: Callable[[Any], object] | None = None,
        feeding: Feeding = None,
    ) -> None:
        """Train. Each call counts updates, samples and the average from 0, and keeps the moments.

        Args:
            num_passes: How many times to go through the reader.
            reader: Called once a pass, and yields lists of samples, as `paddle.batch` makes it.
            event_handler: A function of one of `paddle.event`'s events.
            feeding: Each data layer's place in a sample. By default, the order of their making.

        Example:
            >>> from oarlock.compat.paddle import v2 as paddle
            >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
            >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
            >>> y = paddle.layer.data("y", paddle.data_type.dense_vector(1))
            >>> cost = paddle.layer.square_error_cost(line, y)
            >>> weights = paddle.parameters.create(cost)
            >>> rule = paddle.optimizer.Momentum(learning_rate=0.1)
            >>> trainer = paddle.trainer.SGD(cost, weights, rule)
            >>> trainer.train(paddle.batch([([1, 0, 0], [2])], 32), num_passes=20)
            >>> round(paddle.infer(line, weights, [([1, 0, 0],)]).item(), 2)
            2.0
        """
        checked_handlers([event_handler or default_event_handler])
        run, announcer = self._run, Announcer(self._run, self._parameters, event_handler)
        batches = self._batches(reader, feeding, lambda it: setattr(announcer, "columns", it))
        run.restart()
        settings: dict[str, Any] = {"batch_size": None, "progress": False, "read_ahead": 0}
        settings |= {"event_handler": announcer, "data_types": run.types}
        run.trainer.train(batches, run.model, run.pool, num_passes, **settings)

    def test(self, reader: ReaderLike[Any], feeding: Feeding = None) -> event.TestResult:
        """The cost and metrics of a reader's batches, with the latest weights and no average."""
        run = self._run
        weights = run.weights() if run.printers else {}

        def note(columns: Columns) -> None:
            if run.printers:
                run.print(run.replay(columns, weights, None))

        batches = self._batches(reader, feeding, note)
        result = run.trainer.test(batches, run.model, run.pool, None, run.types)
        return event.TestResult(result.cost, result.metrics)

    def save_parameter_to_tar(self, f: IO[bytes]) -> None:
        """Write the parameters to an open file, averaged if the rule has a `model_average`.

        Args:
            f: The file, open to write bytes.

        Example:
            >>> from oarlock.compat.paddle import v2 as paddle
            >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
            >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
            >>> y = paddle.layer.data("y", paddle.data_type.dense_vector(1))
            >>> cost = paddle.layer.square_error_cost(line, y)
            >>> weights = paddle.parameters.create(cost)
            >>> rule = paddle.optimizer.Momentum(learning_rate=0.1)
            >>> trainer = paddle.trainer.SGD(cost, weights, rule)
            >>> with open("line.tar", "wb") as file:
            ...     trainer.save_parameter_to_tar(file)
        """
        self._parameters._to_tar(f, self._run.averaged())

    def _batches(
        self, reader: ReaderLike[Any], feeding: Feeding, note: Callable[[Columns], object]
    ) -> Callable[[], Iterator[Columns]]:
        source, feeder = as_reader(reader), DataFeeder(self._types, feeding)
        plain = {name for name, type in self._types if not type.seq_type}
        frames = {name: it for name, it in self._run.inputs.frames().items() if name in plain}

        def batches() -> Iterator[Columns]:
            for batch in source():
                if isinstance(batch, tuple) and not all(isinstance(it, Sequence) for it in batch):
                    raise DataError(
                        "The reader yields single samples, but must yield lists of them. Wrap it, "
                        "as in paddle.batch(reader, 32)."
                    )
                columns = feeder.columns(batch)
                for name, frame in frames.items():
                    _check_frame(name, columns[name], frame)
                note(columns)
                yield columns

        return batches


def _check_frame(name: str, images: Sequence[Any], frame: tuple[int, int]) -> None:
    """Paddle takes an array's last two axes for its height and width, whatever the model says."""
    for shape in {getattr(each, "shape", ()) for each in images}:
        if len(shape) in (2, 3) and shape[-2:] != frame:
            raise DataError(
                f"Data layer {name!r} is fed an array of shape {shape}, but the model takes it for "
                f"images of {frame[0]} x {frame[1]}. Give layer.data its height and width, and put "
                "the channels first."
            )


class SGDTrainer(trainer.SGDTrainer):
    """`oarlock.trainer.SGDTrainer`, which here sums a batch's gradients for every equation."""

    def __init__(self, update_equation: Any, **settings: Any) -> None:
        super().__init__(update_equation, **{"reduction": "sum", **settings})
