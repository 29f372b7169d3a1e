"""Testing a net, and the lines in which Caffe reports a net's outputs."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import DataError
from oarlock.compat.caffe.machine import copied
from oarlock.compat.caffe.net import Net

Outputs = Mapping[str, NDArray[Any]]


def scored_batches(net: Net, count: int) -> Iterator[tuple[float, Outputs]]:
    """The loss and the outputs of so many forward passes. The blobs then show the last."""
    machine, waiting = net._machine, deque[Any]()
    for number in range(1, count + 1):
        if not machine.is_one_function:
            loss = machine.forward(0, len(net.layers))
            yield loss, {name: net.blobs[name].data.astype(np.float64) for name in net.outputs}
            continue
        span = machine.advance(0, len(net.layers))
        names = {name: span.last[name] for name in net.outputs}
        values, loss, inputs = machine.run(span, tuple(names.values()))
        waiting.append((loss, outputs := {name: values[each] for name, each in names.items()}))
        if number == count:
            machine.show(
                inputs._replace(parameters=copied(inputs.parameters)), outputs, with_diffs=False
            )
        # One pass stays on the device while the next batch is read.
        while len(waiting) > (number < count):
            loss, outputs = waiting.popleft()
            yield float(loss), {name: np.asarray(outputs[name], np.float64) for name in names}


def mean_of(batches: Iterator[tuple[float, Outputs]]) -> tuple[float, Outputs]:
    """The means of what `scored_batches` yields."""
    (total, sums), count = next(batches), 1
    for loss, outputs in batches:
        for name, each in outputs.items():
            if each.shape != sums[name].shape:
                raise DataError(
                    f"Output {name!r} has shape {sums[name].shape} and then {each.shape}, so it "
                    "has no mean. Give that blob to a Silence layer."
                )
        sums = {name: sums[name] + each for name, each in outputs.items()}
        total, count = total + loss, count + 1
    return total / count, {name: each / count for name, each in sums.items()}


def output_lines(net: Net, outputs: Outputs) -> Iterator[str]:
    """One line for each value of each output."""
    for name, values in outputs.items():
        weight = net.blob_loss_weights[name]
        for value in np.ravel(values).tolist():
            weighted = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{name} = {value:g}{weighted}"


def figures(outputs: Outputs) -> dict[str, float]:
    """Each value by its output's name, which ends in [index] where that has several."""
    return {
        name if np.size(values) == 1 else f"{name}[{at}]": value
        for name, values in outputs.items()
        for at, value in enumerate(np.ravel(values).tolist())
    }


class Scalars(dict[str, list[tuple[int, float]]]):
    """A solver's first `scalar_writer`: (iteration, value) pairs by name, in memory."""

    def add_summary(self, scalar: tuple[str, float], global_step: int) -> None:
        """Record a (name, value) pair."""
        self.setdefault(scalar[0], []).append((global_step, float(scalar[1])))
