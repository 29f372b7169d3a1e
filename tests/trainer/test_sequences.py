"""Sequences and sparse vectors through the feeder, the trainer and infer."""

import jax
import numpy as np
import pytest

from oarlock import ConfigError, DataError, infer, parameters, readers, topology
from oarlock.topology import data_type, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer import EndPass, SGDTrainer, optimizer
from oarlock.trainer.data.feeder import Feeder
from tests.trainer.models import counting_compiles

TRAINER = SGDTrainer(optimizer.Momentum(0.5))


def tagger(nesting=1):
    words = layer.data("words", data_type.integer_value(6, nesting))
    tags = layer.data("tags", data_type.integer_value(3, nesting))
    out = layer.embedding(words, 3, name="out")
    config = parse_network(layer.classification_cost(out, tags, name="cost"))
    return config, parameters.create(config)


def tagged(lengths):
    random = np.random.default_rng(0)
    return [(words := random.integers(6, size=n), words % 3) for n in lengths]


def echo(type):
    config = parse_network(layer.data("x", type))
    return lambda samples: infer(
        config, parameters.create(config), [{"x": x} for x in samples], batch_size=2
    )


LENGTH_MIXES = {
    "independent": lambda random, size: random.integers(1, 201, size),
    "equal": lambda random, size: np.full(size, random.integers(1, 201)),
    "up to a bound": lambda random, size: random.integers(1, random.integers(2, 202), size),
    "one long": lambda random, size: [random.integers(1, 201), *[1] * (size - 1)],
}


@pytest.mark.parametrize("size", [1, 8])
def test_any_lengths_up_to_200_give_at_most_20_shapes(size):
    fields = [layer.data(name, data_type.integer_value_sequence(2)) for name in "ab"]
    graph, random, shapes = Graph(parse_network(fields)), np.random.default_rng(0), set()
    for mix in LENGTH_MIXES.values():
        for _ in range(50):
            lengths = [
                np.concatenate([mix(random, size) for _ in range(5)])[: 4 * size + 1] for _ in "ab"
            ]
            samples = [([0] * a, [0] * b) for a, b in zip(*lengths, strict=True)]
            for fed in Feeder(graph, graph.vertices, size, None).batches(samples, ""):
                leaves, structure = jax.tree.flatten(fed.arrays)
                shapes.add((structure, *(leaf.shape for leaf in leaves)))
    assert 5 <= len(shapes) <= 20


@pytest.mark.slow
def test_1000_batches_compile_at_most_20_times_and_learn():
    lengths = np.random.default_rng(0).integers(1, 201, 4001)
    config, pool = tagger()
    with counting_compiles() as compiles:
        SGDTrainer(optimizer.Momentum(0.01)).train(readers.bucket(tagged(lengths), 4), config, pool)
        assert compiles() <= 20
    assert pool["_out.w0"].argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 3, 50])
def test_cost_is_by_sequence_and_error_by_step_for_any_batch_size(batch_size):
    config, pool = tagger()
    samples, events = tagged([3, 0, 20, 1, 0, 7, 2]), []
    words, tags = (np.concatenate(column) for column in zip(*samples, strict=True))
    scores = pool["_out.w0"][words].astype(np.float64)
    costs = np.log(np.exp(scores).sum(axis=1)) - scores[range(len(tags)), tags]
    SGDTrainer(optimizer.Momentum(0)).train(
        samples, config, pool, 1, samples, events.append, batch_size
    )
    assert isinstance(events[-2], EndPass)
    for figures in events[-3:-1]:
        assert figures.num_samples == 7
        assert figures.cost == pytest.approx(costs.sum() / 7, rel=1e-6)
        assert figures.metrics["classification_error"] == np.mean(scores.argmax(axis=1) != tags)


def test_the_gradient_is_that_of_real_steps_alone():
    config, pool = tagger()
    samples, table = tagged([3, 0, 5]), pool["_out.w0"]
    words, tags = (np.concatenate(column) for column in zip(*samples, strict=True))
    p = np.exp(table[words]) / np.exp(table[words]).sum(axis=1, keepdims=True)
    np.subtract.at(table, words, 0.5 * (p - np.eye(3)[tags]) / 3)
    TRAINER.train(samples, config, pool)
    np.testing.assert_allclose(pool["_out.w0"], table, atol=1e-6)


def test_batch_norm_keeps_the_statistics_of_real_steps_and_skips_an_empty_batch():
    x = layer.data("x", data_type.dense_vector_sequence(2))
    config = parse_network(layer.square_error_cost(layer.batch_norm(x, name="norm"), x))
    pool, rows = parameters.create(config), np.random.default_rng(0).normal(3, 2, (5, 2))
    TRAINER.train([(rows[:2],), (rows[2:],), ([],), ([],)], config, pool, batch_size=2)
    np.testing.assert_allclose(pool["_norm.w1"][0], 0.1 * rows.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(pool["_norm.w2"][0], 0.9 + 0.1 * rows.var(axis=0), rtol=1e-5)
    assert np.isfinite(pool["_norm.w0"]).all()


@pytest.mark.parametrize(
    ("type", "samples", "expected"),
    [
        (data_type.integer_value_sequence(9), [[1, 2], (), np.uint8([8]), [3.0], range(2)], None),
        (data_type.dense_vector_sequence(2), [[[1, 2], [3, 4]], np.zeros((0, 2)), np.eye(2)], None),
        (data_type.dense_vector_sequence(1), [[1.5, 2]], [[[1.5], [2]]]),
        (data_type.integer_value_sub_sequence(9), [[[1], [], [2, 3]], [], [[4] * 20] * 5], None),
        (data_type.dense_vector_sub_sequence(1), [[[[1.0]], [[2.0], [3.0]]]], None),
        (
            data_type.sparse_binary_vector(3),
            [[2, 0], {1}, [], [1, 1]],
            [[1, 0, 1], [0, 1, 0], [0] * 3, [0, 2, 0]],
        ),
        (data_type.sparse_float_vector(2), [[(1, 0.5)], {0: 2}, {}], [[0, 0.5], [2, 0], [0, 0]]),
        (data_type.sparse_binary_vector_sequence(2), [[[1], []]], [[[0, 1], [0, 0]]]),
        (data_type.sparse_float_vector_sequence(2), [[{1: 3}]], [[[0, 3]]]),
        (data_type.sparse_binary_vector_sub_sequence(2), [[[[0]], [[1]]]], [[[[1, 0]], [[0, 1]]]]),
        (data_type.sparse_float_vector_sub_sequence(2), [[[{0: 4}]]], [[[[4, 0]]]]),
    ],
    ids=lambda given: repr(given) if isinstance(given, data_type.InputType) else "",
)
def test_infer_gives_each_sample_back_unpadded(type, samples, expected):
    def plain(value):
        return [plain(each) for each in value] if hasattr(value, "__len__") else float(value)

    assert plain(echo(type)(samples)) == plain(expected or samples)


def test_a_bare_list_of_steps_is_a_sample_for_infer():
    config, pool = tagger()
    for found, words in zip(infer(config, pool, [[1, 2], [3], []]), [[1, 2], [3], []], strict=True):
        np.testing.assert_array_equal(found, pool["_out.w0"][words])


@pytest.mark.parametrize(
    ("type", "bad", "message"),
    [
        (data_type.integer_value_sequence(9), [1, 9], "at step 1 is 9, which is out of range"),
        (data_type.integer_value_sequence(9), np.array([-1]), "at step 0 is -1"),
        (data_type.integer_value_sequence(9), [1, 0.5], "at step 1 is 0.5"),
        (data_type.integer_value_sequence(9), 4, "is 4, but .* a list of steps"),
        (data_type.integer_value_sequence(9), "12", "a list of steps"),
        (data_type.dense_vector_sequence(2), [[1, 2], [3]], "at step 1 has 1 value"),
        (data_type.integer_value_sub_sequence(9), [[1], 2], "in sub-sequence 1 is 2"),
        (data_type.sparse_binary_vector(9), [1, 9], "has the index 9, .* from 0 to 8"),
        (data_type.sparse_binary_vector(9), [0.5], "has the index 0.5"),
        (data_type.sparse_float_vector(9), [1, 2], r"needs a list of \(index, value\) pairs"),
        (data_type.sparse_float_vector(9), {-1: 2}, "has the index .*-1"),
    ],
)
def test_a_bad_step_is_refused_with_its_place(type, bad, message):
    with pytest.raises(DataError, match=f"field 'x' of sample 2 .*{message}"):
        echo(type)([[], [], bad])


@pytest.mark.parametrize(
    ("nesting", "good", "bad", "message"),
    [
        (1, [1, 2], [1], "a sequence of length 1 where field 'words' has 2"),
        (2, [[1], [2, 0]], [[1, 2], [0]], "a sub-sequence of length 2 where field 'words' has 1"),
        (2, [[1], [2, 0]], [[1]], "a sequence of length 1 where field 'words' has 2"),
    ],
)
def test_fields_that_are_paired_must_have_equal_lengths(nesting, good, bad, message):
    samples = [(good, good)] * 2 + [(good, bad)]
    with pytest.raises(
        DataError, match=f"pass 0 .* 'tags' of sample 2 has {message}.*layer 'cost'"
    ):
        TRAINER.train(samples, *tagger(nesting))


def test_an_empty_sequence_is_refused_by_the_layer_that_cannot_take_it():
    x = layer.data("x", data_type.dense_vector_sequence(1))
    config = parse_network(layer.last_seq(layer.addto(x), name="end"), layer.pooling(x, name="top"))
    pool, samples = parameters.create(config), [[1, 2], []]
    assert infer(config, pool, samples, "top").tolist() == [[2], [0]]
    with pytest.raises(DataError, match="'x' of sample 1 has a sequence of no steps.*layer 'end'"):
        infer(config, pool, samples, "end")
    with pytest.raises(DataError, match="'x' of sample 1 has a sequence of no steps"):
        topology.compile(config).pack({"x": samples})


def test_computed_lengths_that_differ_give_nan_and_no_plausible_number():
    x, y = (layer.data(name, data_type.dense_vector_sequence(1)) for name in "xy")
    config = parse_network(layer.addto([layer.pooling(x, "sum", stride=2), y]))
    pool = parameters.create(config)
    assert infer(config, pool, [([1, 2, 3], [10, 20])])[0].tolist() == [[13], [23]]
    assert np.isnan(infer(config, pool, [([1, 2, 3], [10])])[0]).all()


def test_mixing_sequences_with_single_rows_is_refused_when_built():
    steps = layer.data("steps", data_type.dense_vector_sequence(2))
    row = layer.data("row", data_type.dense_vector(2))
    with pytest.raises(ConfigError, match="'steps' is a sequence and .* 'row' is one row a sample"):
        layer.square_error_cost(steps, row)
    with pytest.raises(ConfigError, match="needs a sequence, but its input 'row'"):
        layer.pooling(row)
    with pytest.raises(ConfigError, match="needs dense values"):
        layer.addto(layer.data("bag", data_type.sparse_binary_vector(2)))
