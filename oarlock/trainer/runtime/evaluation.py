"""Running layers in test mode, and measuring a reader with them."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.patterns import with_kernels
from oarlock.base.errors import ArgumentError
from oarlock.base.passes import reading_pass
from oarlock.parameters.store import Store
from oarlock.readers.protocol import reading
from oarlock.readers.splits import new_split
from oarlock.topology.compiler.compiled import Outcome, run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.data.global_batch import GlobalBatchFeeder
from oarlock.trainer.metrics import MetricTotals, Report, Reporter, Summary, Transfer
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.runtime.model import Cache, Model
from oarlock.trainer.runtime.placement import ONE_DEVICE, MeshPlacement, Placement

Source = Callable[[], Iterable[Any]]

# Training's keys have the step in this place, so no test draws what a training batch drew.
_TESTING = 0


class Evaluation:
    """Some layers in test mode, jitted.

    Attributes:
        layers: Their names, in running order.
        parameters: The names of those that they need.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Iterable[str],
        result: Callable[[Outcome], Any],
        placement: Placement = ONE_DEVICE,
    ) -> None:
        self.layers = layers = graph.needed_for(wanted)
        used = {name for layer in layers for name in graph.vertices[layer].slots.values()}
        inputs = [name for name in graph.inputs if name in layers]
        self.parameters = [name for name in graph.parameters if name in used]

        def evaluate(weights: Arrays, arrays: Sequence[Any], numbers: jax.Array) -> Any:
            seed, position, step = numbers
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _TESTING), position)
            batch, step = dict(zip(inputs, arrays, strict=True)), step.astype(jnp.int32)
            run = partial(run_layers, graph, layers, weights, batch, key=key, step=step)
            return with_kernels(lambda: result(run(training=False)), (weights, arrays))

        self._jitted = placement.jit(evaluate, batch=1)

    def __call__(
        self, weights: Arrays, arrays: Sequence[Any], seed: int, position: int, step: int = 0
    ) -> Any:
        """Start on the batch at this position. Its random numbers depend on that and the seed."""
        return self._jitted(weights, arrays, np.array([seed, position, step], np.uint32))


@dataclass
class Test:
    """The cost and metrics of one set of weights, on any reader.

    Attributes:
        graph: The model's, with what the trainer has frozen.
        own: The trainer's compiled functions, for a model that is not shareable.
        averages: Gives the arrays that stand in for the store's, on one device if asked to.
        step: What a loss gets as its `step`.
    """

    model: Model
    graph: Graph
    reporter: Reporter
    own: Cache[Any]
    placement: Placement
    store: Store
    seed: int
    step: int
    averages: Callable[[bool], Arrays] = lambda whole: {}

    def measure(self, feeder: Feeder, reader: Source, source: str, *, by_user: bool) -> Summary:
        """`source` names the reader in errors. Other processes may not join a test `by_user`."""
        placement = self.placement
        if not (isinstance(placement, MeshPlacement) and placement.group.size > 1):
            return self._measure(placement, feeder, reader, source)
        if not isinstance(feeder, GlobalBatchFeeder):
            feeder = GlobalBatchFeeder(feeder, placement.dealers)
        with new_split() as split:
            if not by_user or placement.group.all_come_to(f"the test in {_caller()}"):
                placement.connect()
                placement.share(self.graph, self.store)
                return self._measure(placement, feeder, reader, source)
            alone = self._measure(ONE_DEVICE, feeder.alone, reader, source)
            if split.seen:
                raise ArgumentError(
                    "A test on readers.shard needs every process, but this one alone started it. "
                    "Call it in every process, or give it the whole reader."
                )
            return alone

    def _measure(self, where: Placement, feeder: Feeder, reader: Source, source: str) -> Summary:
        graph, reporter, totals = self.graph, self.reporter, MetricTotals(self.reporter)
        read = [name for it in reporter.evaluators for name in graph.metrics[it].conf.input_layers]
        evaluate = (self.model.compiled if self.model.is_shareable else self.own).get(
            (reporter, graph.frozen, where),
            lambda: Evaluation(
                graph, [*graph.inputs, *reporter.costs, *read], reporter.report, where
            ),
        )
        averages = None
        with reading_pass(0), reading(reader, "The test reader") as items:
            for position, batch in enumerate(feeder.batches(items, source)):
                with self.store.lock:
                    weights = self.store.get(evaluate.parameters, where.place)
                    if averages is None or where is self.placement:
                        averages = self.averages(where is not self.placement)
                    weights |= {name: it for name, it in averages.items() if name in weights}
                    numbers = evaluate(weights, batch.arrays, self.seed, position, self.step)
                totals.add(Report(Transfer(numbers)), batch.size)
        return totals.summary()


def _caller() -> str:
    """Where the user's code called, which tells one test from another."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("oarlock.trainer"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a thread"
