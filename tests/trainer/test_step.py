"""The step's use of the device."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest

from oarlock import DivergenceError, parameters
from oarlock.backend.native import library
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import EndIteration, SGDTrainer, StopTraining, optimizer
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Transfer
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.runtime.speculation import LONGEST_BURST, Burst, suits_bursts
from tests.trainer.models import W, assert_close, regression, regression_samples


def test_a_single_step_donates_the_weights_even_after_they_were_read(monkeypatch):
    monkeypatch.setattr(Executor, "speculates", False)
    topology, pool = regression()
    trainer = SGDTrainer(optimizer.Adam())
    trainer.train(regression_samples(), topology, pool)
    before, copy = store_of(pool).get([W])[W], pool[W]
    trainer.train(regression_samples(), topology, pool)
    assert before.is_deleted()
    assert (pool[W] != copy).all()


@pytest.mark.usefixtures("either_step")
def test_no_recent_result_is_waited_for_unless_a_handler_asks(monkeypatch):
    fetch, steps, ages = Transfer.fetch, {}, []

    def noting(transfer):
        if max(steps.values()) < 100:
            ages.append(max(steps.values()) - steps[transfer])
        return fetch(transfer)

    def handler(event):
        if isinstance(event, EndIteration):
            steps[event._report.transfer] = event.step

    monkeypatch.setattr(Transfer, "fetch", noting)
    SGDTrainer(optimizer.Adam()).train(regression_samples(101), *regression(), 1, None, handler, 1)
    assert min(ages) >= 4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bursts are for the CPU alone")
@pytest.mark.parametrize("looks", [False, True])
def test_bursts_grow_while_nothing_disturbs_them(monkeypatch, looks):
    start, lengths, read, ahead = Burst.__init__, [], [], []

    def noting(burst, *arguments):
        start(burst, *arguments)
        lengths.append(burst.length)

    def reader():
        for sample in regression_samples(100):
            read.append(None)
            yield sample

    def handler(event):
        if isinstance(event, EndIteration):
            ahead.append(len(read) - event.step)
            assert not looks or event.parameters[W].any()

    monkeypatch.setattr(Burst, "__init__", noting)
    rule = optimizer.Adam(optimizer.CosineDecay(0.01, 100))
    SGDTrainer(rule).train(reader, *regression(), event_handler=handler, batch_size=1)
    assert sum(lengths) == 100
    assert max(lengths) == (1 if looks else LONGEST_BURST)
    assert max(ahead) < 2 * LONGEST_BURST


@pytest.mark.optimized
def test_a_burst_that_is_queued_ahead_changes_no_bit(monkeypatch):
    started, start = [], Burst.start_successor
    monkeypatch.setattr(Burst, "start_successor", lambda *a: started.append(start(*a)))
    rule = optimizer.Momentum(0.01, 0.9)
    trainer, samples = SGDTrainer(rule), regression_samples(150)

    def run(act, at, read_ahead):
        (topology, pool), costs, data = regression(), [], list(samples)
        rule.learning_rate = 0.01
        if act == "diverge":
            data[at - 1] = {**data[0], "x": np.full(4, np.nan)}

        def handler(event):
            if isinstance(event, EndIteration):
                costs.append(event.cost)
                if event.step == at and act == "write":
                    pool[W] = pool[W] / 2
                if event.step == at and act == "rate":
                    rule.learning_rate = 0.002
                if event.step == at and act == "stop":
                    raise StopTraining

        with pytest.raises(DivergenceError) if act == "diverge" else nullcontext():
            trainer.train(data, topology, pool, 1, None, handler, 1, read_ahead=read_ahead)
        return costs, pool[W].tolist()

    for act in ("write", "rate", "stop", "diverge"):
        for at in (79, 80, 81, 82, 90):
            assert run(act, at, 32) == run(act, at, 0)
    assert len(started) > 40


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bursts are for the CPU alone")
@pytest.mark.parametrize(("filters", "is_small"), [(4, True), (2000, False)])
def test_a_small_convolutional_net_runs_in_bursts_with_the_same_result(
    monkeypatch, filters, is_small
):
    image = layer.data("x", data_type.dense_vector(2 * 16 * 16), height=16, width=16)
    hidden = layer.batch_norm(layer.img_conv(image, 3, filters, bias_attr=False), "relu")
    output = layer.fc(layer.img_pool(hidden, 7), 1)
    model = parse_network(
        layer.square_error_cost(output, layer.data("y", data_type.dense_vector(1)))
    )
    batch = HostBatch([np.zeros((8, 512), "f"), np.zeros((8, 1), "f")], 8, 8)
    assert suits_bursts(Graph(model), batch) == (is_small and library.in_use() != library.PLAIN)
    with library.using(library.PLAIN):
        assert not suits_bursts(Graph(model), batch)
    samples = [(np.cos(np.arange(512) * n), [n % 3]) for n in range(1, 81)]

    def trained(speculates):
        monkeypatch.setattr(Executor, "speculates", speculates)
        pool = parameters.create(model)
        SGDTrainer(optimizer.Momentum(0.01, 0.9)).train(samples, model, pool, 2, batch_size=8)
        return dict(pool)

    if is_small:
        assert_close(trained(True), trained(False))
