"""Training on gradients that come through the blobs.

A Python layer, a callback or a diff that the program has written has no place in the training step.
The net's own passes then fill the parameters' diffs, and the step gets those as its batch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.base.errors import DivergenceError
from oarlock.compat.caffe.data.sources import Batch
from oarlock.compat.caffe.iterations import Iterations
from oarlock.compat.caffe.machine import Machine
from oarlock.compat.caffe.translation import declared
from oarlock.compat.caffe.translators.neurons import affine
from oarlock.topology import Layer, attr, data_type, evaluator, layer, parse_network
from oarlock.trainer.events import BeginIteration, CompleteTrainOneBatch, TestResult


class Updates:
    """A topology whose gradient is the diffs that it is fed, and whose figures are fed too.

    Attributes:
        scalars: The outputs that it reports as metrics.
    """

    def __init__(self, machine: Machine, scalars: list[str], iter_size: int) -> None:
        self.scalars, self._weights, self._iter_size = scalars, machine.weights, iter_size
        learned = {n: each for n, each in machine.translation.learned.items() if each.has_gradient}
        if not learned:
            raise machine.net.error("has no blob that learns. Check its lr_mult.")
        self._names = list(learned)
        costs = [layer.batch_sum_cost(_fed("loss", 1))]
        for name, each in learned.items():
            diff = _fed(f"diff of {name}", math.prod(each.shape))
            product = layer.scale_axes(diff, param_attr=attr.Param(name=name))
            nothing = layer.addto([product, affine(layer.pointwise(product, "stop_gradient"), -1)])
            costs.append(layer.batch_sum_cost(nothing))
        figures = [evaluator.sum(_fed(f"output {name}", 1), name) for name in scalars]
        self.config = parse_network(costs, figures)
        self.config.ClearField("parameters")
        self.config.parameters.extend(declared(name, each) for name, each in learned.items())

    def batches(self, iteration: int, reports: Sequence[Mapping[str, float]] = ()) -> list[Batch]:
        """One iteration's, the last of which has the diffs. `reports` have each one's figures."""
        diffs = {name: np.array(self._weights.diffs[name].snapshot()) for name in self._names}
        broken = [f"the diff of {n!r}" for n, each in diffs.items() if not np.isfinite(each).all()]
        if not all(math.isfinite(each["loss"]) for each in reports):
            broken = ["the loss"]
        if broken:
            raise DivergenceError(
                f"At iteration {iteration}, {broken[0]} is not finite. The weights are as they "
                "were before it. Lower base_lr, or set clip_gradients.",
                step=(iteration + 1) * self._iter_size,
            )
        blank = dict.fromkeys(["loss", *(f"output {name}" for name in self.scalars)], 0.0)
        batches = []
        for number, report in enumerate(reports or [blank] * self._iter_size, 1):
            batch = {name: np.full((1, 1), each, np.float32) for name, each in report.items()}
            for name, diff in diffs.items():
                given = diff if number == self._iter_size else np.zeros_like(diff)
                batch[f"diff of {name}"] = given.reshape(1, -1)
            batches.append(batch)
        return batches


def _fed(name: str, size: int) -> Layer:
    return layer.data(name, data_type.array((size,)))


class StepwiseIterations(Iterations):
    """Its reader makes an iteration's tests and passes, so it must not be read ahead."""

    def reader(self) -> Iterator[Batch]:
        solver, machine = self._solver, self._machine
        updates = solver._by_diffs()
        for _ in range(self._batches // self._size):
            self._results: list[TestResult] = []
            machine.weights.renew_loans()
            machine.weights.clear_diffs()
            self._test(self._results.append)
            for on_start, _ready in solver._callbacks:
                on_start()
            reports = [self._forward_backward() for _ in range(self._size)]
            for _start, on_gradients_ready in solver._callbacks:
                on_gradients_ready()
            yield from updates.batches(solver.iter, reports)

    def _forward_backward(self) -> dict[str, Any]:
        machine = self._machine
        inputs = machine.overwritten_inputs()
        report = {"loss": machine.forward(0, len(machine.layers))}
        for name in self._scalars:
            data = machine.blobs[name].data
            report[f"output {name}"] = float(data.sum()) / max(data.size, 1)
        machine.backward(0, len(machine.layers))
        for name, content in inputs.items():
            machine.blobs[name]._data.set(content)
        return report

    def _begin(self, event: BeginIteration) -> None:
        for result in self._results:
            self._announce(event, result)
        self._set_rate()

    def _start(self) -> None:
        """The blobs always show the latest pass, so this and the next two have nothing to do."""

    def _keep(self, event: BeginIteration) -> None:
        pass

    def _fill_blobs(self, event: CompleteTrainOneBatch) -> None:
        pass
