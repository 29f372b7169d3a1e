"""Copying between pools, freeing parameters, and looking at them."""

import gc
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oarlock import ArgumentError, ConfigError, infer, parameters
from oarlock.parameters import ParameterPool
from oarlock.parameters.loans import is_viewed
from oarlock.parameters.memory import memory_stats
from oarlock.parameters.pool import store_of
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import CompleteTrainOneBatch, SGDTrainer, optimizer

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def in_use():
    gc.collect()
    return memory_stats()["cpu:0"]["bytes_in_use"]


@pytest.fixture
def pool():
    return ParameterPool({"w": 0 * W, "bias": np.zeros((1, 3), "f4"), "count": np.int32([0])})


def test_update_copies_by_name_and_keeps_shapes_and_types(pool):
    lent, source = pool.get_parameter("bias"), {"count": 7, "bias": W[:1].T, "w": range(6)}
    report = pool.update(source)
    assert (report.updated, report.complete, str(report)) == (["w", "bias", "count"], True, "3 fit")
    assert_array_equal(pool["w"], W, strict=True)
    assert_array_equal(np.asarray(lent), W[:1], strict=True)
    assert_array_equal(pool["count"], np.int32([7]), strict=True)


def test_update_reports_every_misfit_and_copies_nothing_unless_asked(pool):
    other = ParameterPool({"w": W.T, "bias": W[1], "new": W})
    listed = (
        r"1 missing \('count'\); 1 extra \('new'\); 1 misshapen \('w' is \(3, 2\), not \(2, 3\)"
    )
    with pytest.raises(ConfigError, match=listed):
        pool.update(other)
    assert not pool["bias"].any()
    report = pool.update(other, strict=False)
    assert (report.updated, report.missing, report.extra) == (["bias"], ["count"], ["new"])
    assert report.misshapen == {"w": ((2, 3), (3, 2))}
    assert_array_equal(pool["bias"], W[1:])
    assert not pool["w"].any()


@pytest.mark.parametrize(("count", "message"), [(0.5, "cannot hold"), (b"x", "byte strings")])
def test_a_value_that_is_refused_leaves_the_others_unwritten(pool, count, message):
    with pytest.raises(ArgumentError, match=message):
        pool.update({"w": W, "bias": W[0], "count": count})
    assert not pool["w"].any()


def test_update_says_what_it_takes(pool):
    with pytest.raises(ArgumentError, match="a pool, a dict of arrays or a path"):
        pool.update(["weights.npz"])
    with pytest.raises(ArgumentError, match="skip must be a list of names"):
        pool.update(pool, skip=[1])


def test_a_freed_parameter_keeps_its_name_and_is_refused_until_written(pool, tmp_path):
    lent = pool.get_parameter("w")
    with pytest.raises(KeyError, match="no parameter 'other'"):
        pool.free(["w", "other"])
    assert pool["w"].shape == (2, 3)
    pool.free(name for name in ["w", "w"])
    assert list(pool) == ["w", "bias", "count"]
    assert not lent.flags.writeable
    store = store_of(pool)
    uses = [pool.get, pool.get_parameter, lambda name: pool.save(tmp_path / "w.npz")]
    for use in [*uses, lambda name: store.get([name]), lambda name: store.donate([name])]:
        with pytest.raises(ArgumentError, match="'w' was freed"):
            use("w")
    pool["w"] = W
    assert_array_equal(store.donate(["w"])["w"], W)


def test_memory_is_counted_once_on_the_host_and_on_the_device():
    before = in_use()
    pool = ParameterPool({"a": np.ones(1000, "f4"), "b": np.ones(500, "f4")})
    held = weakref.ref(store_of(pool)._values["b"])
    assert in_use() == before + 6000
    same_buffer = jax.device_put(store_of(pool).get(["a"])["a"])
    assert in_use() == in_use() == before + 6000
    del same_buffer
    pool.free("b")
    assert (in_use(), held()) == (before + 4000, None)
    pool.free("a")
    assert in_use() == before
    assert memory_stats()["cpu:0"]["peak_bytes_in_use"] > 2**20


def test_free_after_training_gives_the_memory_back_and_stops_the_model():
    x, y = layer.data("x", data_type.dense_vector(100)), layer.data("y", data_type.dense_vector(50))
    config = parse_network(layer.square_error_cost(layer.fc(x, 50, name="out"), y))
    pool, trainer = parameters.create(config), SGDTrainer(optimizer.Momentum(1e-3))
    samples, views = [(np.ones(100), np.ones(50))] * 4, []

    def keep(event):
        if isinstance(event, CompleteTrainOneBatch):
            views.append(event.parameters)

    trainer.train(lambda: samples, config, pool, event_handler=keep, batch_size=2)
    weights, before = pool["_out.w0"], in_use()
    pool.free(["_out.w0"])
    assert before - in_use() == weights.nbytes
    with pytest.raises(ArgumentError, match="was freed"):
        trainer.train(lambda: samples, config, pool, batch_size=2)
    with pytest.raises(ArgumentError, match="was freed"):
        infer(config, pool, [{"x": np.ones(100)}], output="out")
    pool["_out.w0"] = weights
    trainer.train(lambda: samples, config, pool, batch_size=2)
    assert not np.array_equal(pool["_out.w0"], weights)
    assert views[0]._repr_html_() is None


def test_a_notebook_shows_figures_and_names_stay_text():
    pool = ParameterPool({"<b>&": [[1, 3, np.nan]], "gone": W, "none": [], "words": [b"a"]})
    pool.free("gone")
    page = pool._repr_html_()
    assert "<b>" not in page
    rows = [row.split("</td>")[:-1] for row in page.split("<tr>")[2:]]
    assert [[cell.partition(">")[2] for cell in row] for row in rows[:2]] == [
        ["&lt;b&gt;&amp;", "1 x 3", "float64", "3", "2", "1", "1", "3", "1"],
        ["gone", "", "freed", *[""] * 6],
    ]


def test_a_locked_array_can_be_lent_again_with_its_views(pool):
    store, lent = store_of(pool), pool.get_parameter("w")
    assert not is_viewed(lent)
    row = lent[1]
    store.put({"w": store.donate(["w"])["w"] + W})
    assert is_viewed(lent)
    store.lend_again("w", lent)
    row *= 2
    assert_array_equal(pool["w"], W * [[1], [2]])
