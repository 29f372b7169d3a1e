"""Samples with more than one reading, and labels that their type lets through."""

import numpy as np
import pytest

from oarlock import DataError, infer, parameters, readers, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.topology.catalogue.case import dense, integer

XS = np.linspace(0.1, 1, 8)[:, None]


def cost_of(model, reader, **options):
    trainer = SGDTrainer(optimizer.Momentum(0.0))
    return trainer.test(reader, model, parameters.create(model), **options).cost


def tripled(x):
    return layer.fc(x, 1, param_attr=attr.Param(initializer=np.full((x.size, 1), 3.0)))


def target_first(size=1, cost=layer.square_error_cost):
    y = dense("y", 1)
    return parse_network(cost(tripled(dense("x", size)), y))


def as_a_function(predicts=True, weighs=False):
    def predict(w, batch):
        return w * batch["x"]

    def loss(w, batch):
        costs = (predict(w, batch) - batch["y"]) ** 2
        return topology.weighted(costs, np.ones(costs.shape)) if weighs else costs

    inputs = {"y": data_type.array(1), "x": data_type.array(1)}
    return topology.from_function(
        loss, np.float32(3), inputs, predict=predict if predicts else None
    )


MODELS = {
    "built": target_first,
    "target given first": lambda: target_first(1, lambda out, y: layer.euclidean_cost(y, out)),
    "target through a layer": lambda: target_first(
        1, lambda out, y: layer.square_error_cost(out, layer.slope_intercept(y))
    ),
    "cost by hand": lambda: target_first(
        1, lambda out, y: layer.sum_cost(layer.l2_distance(out, y))
    ),
    "function": as_a_function,
    "loss alone": lambda: as_a_function(predicts=False),
    "weighted loss": lambda: as_a_function(weighs=True),
}
FORMS = {
    "tuples": (readers.np_array(XS, 3 * XS), 4),
    "lists": ([[x, 3 * x] for x in XS], 32),
    "batches": (readers.batch(readers.np_array(XS, 3 * XS), 4), 32),
    "ready": ([(XS, 3 * XS)], None),
}


@pytest.mark.parametrize("model", MODELS)
def test_pairs_that_fit_both_orders_are_refused_if_the_target_comes_first(model):
    made = MODELS[model]()
    for reader, size in FORMS.values():
        with pytest.raises(DataError, match=r"fit both \['y', 'x'\].*feeding=\['x', 'y'\]"):
            cost_of(made, reader, batch_size=size)
    assert cost_of(made, FORMS["tuples"][0], feeding=["x", "y"]) == pytest.approx(0, abs=1e-6)


def test_infer_does_not_take_the_target_of_a_pair_for_its_input():
    model = target_first()
    pool = parameters.create(model)
    with pytest.raises(DataError, match="feeding"):
        infer(model, pool, readers.np_array(XS, 3 * XS))
    np.testing.assert_allclose(infer(model, pool, readers.np_array(XS)), 3 * XS, rtol=1e-6)


def test_pairs_that_fit_one_order_are_never_reordered():
    model, xs = target_first(2), np.hstack([XS, 0 * XS])
    assert cost_of(model, readers.np_array(3 * XS, xs)) == pytest.approx(0, abs=1e-6)
    with pytest.raises(DataError, match=r"field 'y' of sample 0 has 2 .*feeding=\['x', 'y'\]"):
        cost_of(model, readers.np_array(xs, 3 * XS))


def test_one_sample_of_the_first_batch_can_show_the_order():
    y = integer("y", 2)
    model = parse_network(layer.classification_cost(layer.fc(dense("x", 1), 2), y))
    pairs = [(0, 1.0), (1, 0.5), (1, 0.0), (0, 1.0)]
    expected = cost_of(model, [{"y": y, "x": x} for y, x in pairs], batch_size=2)
    assert cost_of(model, pairs, batch_size=2) == expected


def test_two_inputs_or_a_target_and_a_weight_are_in_no_doubt():
    a, b, weight, y = (dense(name, 1) for name in "abwy")
    out = layer.scaling(tripled(b), a)
    model = parse_network(layer.square_error_cost(out, y, weight))
    assert cost_of(model, [(2, 1, 10, 5)]) == 10


def test_a_loss_whose_target_is_last_takes_tuples():
    def loss(w, batch):
        return (w * batch["z"] * batch["b"] - batch["a"]) ** 2

    model = topology.from_function(loss, np.float32(3), dict.fromkeys("zba", data_type.array(())))
    assert cost_of(model, [(2, 1, 5)]) == 1


def test_a_paddle_config_keeps_the_order_that_it_states(tmp_path):
    from oarlock.compat.paddle import parse_config

    (path := tmp_path / "config.py").write_text(
        "from paddle.trainer_config_helpers import *\n"
        "x, y = data_layer('x', 1), data_layer('y', 1)\n"
        "three = ParamAttr(initial_mean=3, initial_std=0)\n"
        "out = fc_layer(x, 1, act=LinearActivation(), param_attr=three)\n"
        "inputs(y, x)\n"
        "outputs(square_error_cost(out, y))\n"
    )
    types = dict.fromkeys("xy", data_type.dense_vector(1))
    cost = cost_of(parse_config(path).model_config, readers.np_array(3 * XS, XS), data_types=types)
    assert cost == pytest.approx(0, abs=1e-6)


def accuracy_cost(scores, label):
    return layer.sum_cost(layer.accuracy(scores, label))


@pytest.mark.parametrize("cost", [layer.softmax_cost, layer.hinge_cost, accuracy_cost])
@pytest.mark.parametrize("type", [data_type.integer_value(5), data_type.dense_vector(1)])
def test_a_label_beyond_the_scores_is_named(cost, type):
    model = parse_network(cost(dense("x", 3), layer.data("y", type)))
    x, y = np.zeros((4, 3)), np.array([0, 2, 3, 1])
    for reader, size in [(readers.np_array(x, y), 4), ([(x, y)], None)]:
        with pytest.raises(DataError, match="'y' of sample 2 has the label 3, but .* has 3 scores"):
            cost_of(model, reader, batch_size=size)


def test_the_ignored_label_may_be_beyond_the_scores():
    x, y = layer.data("x", data_type.array((2, 3))), layer.data("y", data_type.array(3, "uint8"))
    model = parse_network(layer.softmax_cost(x, y, ignore_label=255))
    assert cost_of(model, [(np.zeros((2, 3)), [0, 255, 1])]) == pytest.approx(np.log(2))
    with pytest.raises(DataError, match="has the label 254, .* and ignores 255"):
        cost_of(model, [(np.zeros((2, 3)), [255, 254, 1])])


def test_a_sigmoid_cost_refuses_a_target_that_is_no_share():
    model = parse_network(layer.sigmoid_cost(dense("x", 2), dense("y", 2)))
    with pytest.raises(DataError, match="sample 1 has the label -1, but .* targets from 0 to 1"):
        cost_of(model, [([0, 0], [0.5, 1]), ([0, 0], [1, -1])])


@pytest.fixture
def hidden_loader():
    """A reader whose generator hides that its batches come from a DataLoader."""
    torch = pytest.importorskip("torch")

    def make(samples, size, **options):
        loader = torch.utils.data.DataLoader(samples, batch_size=size, **options)
        return lambda: (batch for batch in loader)

    return make


def echoed(type, reader, *others):
    model = parse_network(layer.concat([layer.data("x", type), *others]))
    return infer(model, parameters.create(model), reader, batch_size=None)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_collated_lists_behind_a_generator_keep_their_samples(hidden_loader, shape):
    """The last batch, of two samples, would fit either way round."""
    rows = np.arange(6.0 * np.prod(shape)).reshape(6, *shape)
    reader = hidden_loader([{"x": each} for each in rows.tolist()], 4)
    np.testing.assert_array_equal(echoed(data_type.array(shape), reader), rows)


@pytest.mark.slow
def test_a_pair_of_a_list_and_a_number_behind_a_generator(hidden_loader):
    words, y = integer("words", 9, 1), dense("y", 1)
    vectors = layer.embedding(words, 1, param_attr=attr.Param(initializer=np.arange(9)[:, None]))
    model = parse_network(layer.square_error_cost(layer.pooling(vectors, "sum"), y))
    samples = [([1, 2, 3], 6.0), ([4, 5, 8], 17.0)]
    assert cost_of(model, hidden_loader(samples, 2), batch_size=None) == 0


@pytest.mark.slow
def test_a_list_of_the_samples_tensors_is_not_transposed(hidden_loader):
    import torch

    rows = torch.arange(12.0).reshape(6, 2)
    reader = hidden_loader(list(rows), 4, collate_fn=lambda samples: {"x": samples})
    np.testing.assert_array_equal(echoed(data_type.dense_vector(2), reader), rows)


@pytest.mark.slow
def test_a_list_of_tensors_that_fits_both_ways_is_refused(hidden_loader):
    reader = hidden_loader([{"x": [1.0, 2.0]}, {"x": [3.0, 4.0]}], 2)
    with pytest.raises(DataError, match="field 'x' as a list of 2 tensors.*DataLoader itself"):
        echoed(data_type.dense_vector(2), reader)
