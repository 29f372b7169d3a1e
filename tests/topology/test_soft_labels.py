import numpy as np
import pytest

from oarlock import ConfigError, parameters, readers, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

X = np.array([[1.0, 2, 3], [0, 500, -500], [2, 1, 0], [0, 1, 0]])
Y = np.array([[0.05, 0.05, 0.9], [0.1, 0.8, 0.1], [0.3, 0.4, 0.3], [0, 1, 0]])
LOG_P = X - np.logaddexp.reduce(X, axis=1, keepdims=True)


def model(cost=layer.classification_cost, act="softmax", label=None):
    x = layer.data("x", data_type.dense_vector(3))
    identity = attr.Param(name="w", initializer=np.eye(3))
    out = layer.fc(x, 3, act=act, param_attr=identity, bias_attr=False)
    return parse_network(cost(out, layer.data("y", label or data_type.dense_vector(3))))


@pytest.mark.parametrize("act", ["softmax", None])
def test_the_cost_the_error_and_the_gradient_are_those_of_the_formula(act, tmp_path):
    topology.save(model(act=act), tmp_path / "m.pbtxt")
    net, trainer = topology.load(tmp_path / "m.pbtxt"), SGDTrainer(optimizer.Momentum(1e-3, 0))
    pool, data = parameters.create(net), readers.np_array(x=X, y=Y)
    found = trainer.test(data, net, pool)
    assert found.cost == pytest.approx(-(Y * LOG_P).sum() / 4, rel=1e-5)
    assert found.metrics == {"classification_error": 0.25}
    trainer.train(data, net, pool, 1)
    expected = np.eye(3) - 1e-3 * X.T @ (np.exp(LOG_P) - Y) / 4
    np.testing.assert_allclose(pool["w"], expected, atol=1e-6)


def test_probabilities_of_zero_cost_nothing_for_classes_without_a_share():
    p = layer.data("p", data_type.dense_vector(3))
    net = parse_network(layer.cross_entropy_cost(p, layer.data("y", data_type.dense_vector(3))))
    trainer, pool = SGDTrainer(optimizer.Momentum(0.1)), parameters.create(net)
    found = trainer.test([([0.25, 0.75, 0], [0.5, 0.5, 0])], net, pool)
    assert found.cost == pytest.approx(-0.5 * np.log(0.25 * 0.75))
    assert np.isnan(trainer.test([([0.25, 0.75, 0], [2, 0, 0])], net, pool).cost)


def test_labels_that_are_no_shares_of_the_classes_are_refused():
    for label in data_type.sparse_binary_vector(3), data_type.dense_vector(1):
        with pytest.raises(ConfigError, match=r"label must be integer_value\(3\)"):
            model(label=label)
    with pytest.raises(ConfigError, match=r"label must be integer_value\(3\), but"):
        model(layer.cross_entropy_with_selfnorm_cost, None)
