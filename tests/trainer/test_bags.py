"""Tables of which only each sequence's sum is read, against the step that has a whole gradient."""

from unittest import mock

import jax
import numpy as np
import pytest

from oarlock import parameters
from oarlock.backend.kernels import bags
from oarlock.backend.native import library
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.runtime import model
from oarlock.trainer.step.sparse import Tables
from tests.trainer.models import assert_close

HEIGHT = 997
WORDS = layer.data("words", data_type.integer_value_sequence(HEIGHT))
TABLE = attr.Param("table", initial_std=1)


def rows(words=WORDS, name="rows", **options):
    return layer.embedding(words, 3, name, param_attr=TABLE, **options)


def mean(x, **options):
    return layer.pooling(x, "avg", **options)


def trained_on(*features, extra=()):
    label = layer.data("label", data_type.integer_value(2))
    cost = layer.classification_cost(layer.fc(list(features), 2, "softmax"), label)
    return parse_network(cost, *extra)


def with_activation():
    return layer.mixed(3, layer.table_projection(WORDS, 3, TABLE), act="tanh")


NESTED = layer.data("words", data_type.integer_value_sub_sequence(HEIGHT))
NO_BAGS = {
    "a maximum too": lambda x: trained_on(mean(x), layer.pooling(x, "max")),
    "a layer between": lambda x: trained_on(mean(layer.fc(x, 2))),
    "windows": lambda x: trained_on(layer.last_seq(mean(x, stride=2))),
    "an evaluator": lambda x: trained_on(mean(x), extra=[evaluator.sum(x)]),
    "a second lookup": lambda x: trained_on(mean(x), layer.last_seq(rows(name="again"))),
    "dropout": lambda _: trained_on(mean(rows(layer_attr=attr.Extra(drop_rate=0.5)))),
    "error clipping": lambda _: trained_on(
        mean(rows(layer_attr=attr.Extra(error_clipping_threshold=1)))
    ),
    "an activation": lambda _: trained_on(mean(with_activation())),
    "nested": lambda _: trained_on(mean(rows(NESTED))),
}


@pytest.mark.parametrize("case", NO_BAGS)
def test_a_table_whose_single_rows_matter_is_no_bag(case):
    assert not Graph(NO_BAGS[case](rows())).bags()


def two_poolings():
    x = rows()
    return trained_on(mean(x), layer.pooling(x, "sqrt", bias_attr=True))


def with_an_infinite_slope_where_empty():
    x = layer.embedding(WORDS, 3, param_attr=attr.Param("table", initial_mean=9, initial_std=0.1))
    return trained_on(layer.addto([mean(x)], act="sqrt"))


@pytest.mark.parametrize("make", [two_poolings, with_an_infinite_slope_where_empty])
def test_a_bag_trains_as_with_a_whole_gradient(make, monkeypatch):
    topology = make()
    assert Graph(topology).bags() == {"table"}
    draw = np.random.default_rng(0)
    samples = [
        (draw.choice([0, 5, 6, HEIGHT - 1], length).tolist(), length % 2)
        for length in [0, 3, 9, 0, 0, 0, 0, 0, 1, 2, 7, 4]
    ]

    def run():
        pool, costs = parameters.create(topology), []

        def note(event):
            if isinstance(event, EndIteration):
                costs.append(event.cost)

        SGDTrainer(optimizer.Momentum(0.5)).train(samples, topology, pool, 2, None, note, 4)
        return {**pool, "costs": costs}

    with mock.patch.object(bags, "call", wraps=bags.call) as kernel:
        found = run()
    assert kernel.called == (jax.default_backend() == "cpu" and library.in_use() != library.PLAIN)
    monkeypatch.setattr(model, "_models", model.Cache(1))
    with mock.patch.object(Tables, "rows_to_compute", return_value={}) as whole:
        assert_close(found, run())
    assert whole.called


@pytest.mark.optimized
@pytest.mark.parametrize("width", [1, 203])
@pytest.mark.parametrize("kernels", list(library.available()))
def test_the_kernels_equal_numpy_and_copy_no_table(width, kernels):
    draw = np.random.default_rng(width)
    lengths = np.int32([2, 0, 40, 1, 0])
    table, changes = (draw.standard_normal((count, width), "f") for count in (20_000, 5))
    ids, owners = draw.integers(10, size=64, dtype=np.int32), np.arange(5).repeat(lengths)
    sums, changed = np.zeros_like(changes), table.copy()
    np.add.at(sums, owners, table[ids[:43]])
    np.add.at(changed, ids[:43], changes[owners])

    def both(table, ids, lengths, changes):
        (sums,) = bags.SummedRows()(table, ids, lengths)
        return bags.AddedToRows()(table, ids, lengths, changes + 0 * sums)[0], sums

    arguments = jax.device_put(table.copy()), ids, lengths, changes
    with library.using(kernels):
        compiled = jax.jit(both, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 4
    jax.tree.map(np.testing.assert_array_equal, compiled(*arguments), (changed, sums))
