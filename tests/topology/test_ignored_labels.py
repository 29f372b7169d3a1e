"""A cost that divides by its valid labels gives the same numbers however samples are batched."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from oarlock import parameters, readers
from oarlock.compat import caffe
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndPass, SGDTrainer, optimizer
from tests.topology import ignored_labels_run

_random = np.random.default_rng(1)
X, W = _random.normal(size=(7, 3)), _random.normal(size=(3, 4))
# The third batch of two has no valid label at all.
LABELS = np.array([[0, 1], [1, 1], [9, 0], [9, 9], [9, 9], [9, 9], [1, 9]])
TARGETS = {"softmax_cost": LABELS, "sigmoid_cost": np.hstack([LABELS, LABELS[:, ::-1]])}


def model_of(cost):
    x = layer.data("x", data_type.dense_vector(3))
    label = layer.data("label", data_type.dense_vector(TARGETS[cost].shape[1]))
    scores = layer.fc(x, 4, param_attr=attr.Param("w", initializer=W), bias_attr=False)
    scores = layer.reshape(scores, (2, 2))
    return parse_network(getattr(layer, cost)(scores, label, ignore_label=9, normalization="valid"))


def reference(cost, rows=slice(None)):
    """The mean over valid labels, and its gradient."""
    x, labels = X[rows], TARGETS[cost][rows]
    valid, exp = labels != 9, np.exp(x @ W)
    if cost == "sigmoid_cost":
        terms, errors = np.log1p(exp) - labels * (x @ W), (exp / (1 + exp) - labels) * valid
    else:
        chances = exp.reshape(-1, 2, 2) / exp.reshape(-1, 2, 2).sum(1, keepdims=True)
        chosen = labels[:, None] == np.arange(2)[:, None]
        terms = -(np.log(chances) * chosen).sum(1)
        errors = ((chances - chosen) * valid[:, None]).reshape(-1, 4)
    return terms[valid].mean(), x.T @ errors / valid.sum()


def plain_gradient(loss, params, batch, key):
    return jax.value_and_grad(lambda it: loss(it, batch).mean())(params)


@pytest.mark.parametrize(
    ("cost", "options"),
    [("softmax_cost", {}), ("sigmoid_cost", {}), ("softmax_cost", {"gradient": plain_gradient})],
)
def test_a_test_a_pass_and_a_window_count_each_valid_label_alike(cost, options):
    model, events = model_of(cost), []
    reader, pool = readers.np_array(x=X, label=TARGETS[cost]), parameters.create(model)
    trainer = SGDTrainer(optimizer.Momentum(1.0, momentum=0), accumulate=4, **options)
    mean, gradient = reference(cost)

    assert trainer.test(reader, model, pool, batch_size=2).cost == pytest.approx(mean, rel=1e-5)
    trainer.train(reader, model, pool, event_handler=events.append, batch_size=2)

    assert [e.cost for e in events if isinstance(e, EndPass)] == [pytest.approx(mean, rel=1e-5)]
    np.testing.assert_allclose(pool["w"], W - gradient, atol=1e-5)


@pytest.mark.slow
def test_a_summed_gradient_does_not_grow_where_labels_are_ignored():
    model = model_of("softmax_cost")
    pool, trainer = (
        parameters.create(model),
        SGDTrainer(optimizer.Momentum(1.0, momentum=0), reduction="sum"),
    )
    trainer.train(readers.np_array(x=X, label=LABELS), model, pool, batch_size=7)
    summed = reference("softmax_cost")[1] * (LABELS != 9).sum()
    np.testing.assert_allclose(pool["w"], W - summed / 2, atol=1e-5)


def test_a_caffe_net_averages_its_batches_as_caffe_does(tmp_path):
    (tmp_path / "net.prototxt").write_text("""
        layer { name: "in" type: "Input" top: "x" top: "label"
                input_param { shape { dim: 2 dim: 3 } shape { dim: 2 dim: 4 } } }
        layer { name: "ip" type: "InnerProduct" bottom: "x" top: "ip"
                inner_product_param { num_output: 4 bias_term: false } }
        layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "ip" bottom: "label"
                top: "loss" loss_param { ignore_label: 9 normalization: VALID } }""")
    net = caffe.Net(tmp_path / "net.prototxt", caffe.TRAIN)
    net.params["ip"][0].data[...] = W.T
    reader = readers.np_array(x=X[:4], label=TARGETS["sigmoid_cost"][:4])
    trainer = SGDTrainer(optimizer.Momentum(1.0, momentum=0), accumulate=2)
    (a, first), (b, second) = (reference("sigmoid_cost", slice(at, at + 2)) for at in (0, 2))

    result = trainer.test(reader, net.topology, net.parameters, batch_size=2)
    trainer.train(reader, net.topology, net.parameters, batch_size=2)

    assert result.cost == pytest.approx((a + b) / 2, rel=1e-5)
    np.testing.assert_allclose(net.params["ip"][0].data.T, W - (first + second) / 2, atol=1e-5)


@pytest.mark.slow
def test_a_window_that_the_first_release_left_open_is_finished(tmp_path):
    shutil.copytree(Path(__file__).parent / "kept" / "ignored-labels-run", tmp_path / "run")
    unbroken, resumed = [], []
    expected = ignored_labels_run.train(None, unbroken.append)
    found = ignored_labels_run.train(tmp_path / "run", resumed.append)

    assert resumed[0].step == 2
    assert resumed[-2].cost == pytest.approx(unbroken[-2].cost, rel=1e-6)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)
