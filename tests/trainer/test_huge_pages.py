"""Large tables are offered to Linux for huge pages, which changes no number."""

from unittest import mock

import jax
import numpy as np
import pytest

from oarlock import parameters
from oarlock.backend.cpu import huge_pages
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

HEIGHT, WIDTH = 1 << 16, 16


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's tables are in pages")
def test_a_table_and_its_state_are_moved_once_and_keep_their_values(monkeypatch):
    ids = layer.data("ids", data_type.integer_value(HEIGHT))
    rows = layer.embedding(ids, WIDTH, param_attr=attr.Param("table"))
    target = layer.data("target", data_type.dense_vector(WIDTH))
    topology = parse_network(layer.square_error_cost(rows, target))
    samples = [(at * 997 % HEIGHT, np.ones(WIDTH, "f")) for at in range(70)]
    trainer = SGDTrainer(optimizer.AdaGrad(0.1))

    def run(samples, allowed):
        monkeypatch.setattr(huge_pages, "_is_allowed", lambda: allowed)
        pool = parameters.create(topology)
        with mock.patch.object(huge_pages, "_collapse", wraps=huge_pages._collapse) as collapse:
            trainer.train(samples, topology, pool, batch_size=1)
        return pool["table"], [call.args[1] for call in collapse.call_args_list]

    allowed = huge_pages._is_allowed()
    (moved, sizes), (plain, no_sizes) = run(samples, allowed), run(samples, False)
    assert sizes == [moved.nbytes] * 2 * allowed
    assert not no_sizes
    np.testing.assert_array_equal(moved, plain)
    assert not run(samples[:5], allowed)[1]
