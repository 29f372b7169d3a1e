"""parse_network: names, order, and the attributes of parameters."""

import jax
import numpy as np
import pytest

from oarlock import ConfigError, parameters, topology
from oarlock.topology import attr, evaluator, layer, parse_network
from tests.topology.catalogue.case import dense, image, integer


def names(messages):
    return [each.name for each in messages]


def classifier():
    hidden = layer.fc(dense("x", 4), 5, "relu")
    output = layer.fc(hidden, 3, "softmax")
    return output, layer.classification_cost(output, integer("y", 3))


def test_unnamed_layers_and_parameters_get_paddles_names():
    config = parse_network(classifier()[1])
    assert names(config.layers) == ["x", "__fc_layer_0__", "__fc_layer_1__", "y", "__cost_0__"]
    assert names(config.parameters) == [
        f"___fc_layer_{at}__.{slot}" for at in (0, 1) for slot in ("w0", "wbias")
    ]
    assert config.output_layer_names == ["__cost_0__"]
    assert names(config.evaluators) == ["classification_error"]


def test_building_twice_gives_the_same_config():
    first = parse_network(classifier()[1])
    layer.fc(dense("stray", 1), 1)
    assert parse_network(classifier()[1]) == first


def test_a_part_of_a_model_keeps_its_names_and_finds_its_weights():
    x = dense("x", 2)
    left, right = layer.fc(x, 3), layer.fc(x, 3)
    assert right.name is None
    whole = parse_network(left, right)
    part = parse_network(right)
    assert names(part.layers) == ["x", "__fc_layer_1__"]
    pool = parameters.create(whole)
    found = topology.compile(part).forward(pool, {"x": np.eye(2)})[right.name]
    np.testing.assert_array_equal(found, pool["___fc_layer_1__.w0"])


def test_parts_that_were_numbered_apart_are_told_apart_when_joined():
    x = dense("x", 2)
    left, right = layer.fc(x, 3), layer.fc(x, 3)
    assert parse_network(left) == parse_network(right)
    parse_network(left, right)
    assert (left.name, right.name) == ("__fc_layer_0__", "__fc_layer_1__")


def test_a_generated_name_avoids_a_given_one():
    last = layer.fc(layer.fc(dense("x", 2), 2), 2, name="__fc_layer_0__")
    assert names(parse_network(last).layers) == ["x", "__fc_layer_1__", "__fc_layer_0__"]


def test_inputs_come_in_order_of_creation_and_unused_ones_are_left_out():
    b, _, a = dense("b", 1), dense("unused", 1), dense("a", 1)
    assert parse_network(layer.square_error_cost(a, b)).input_layer_names == ["b", "a"]


def test_outputs_may_come_in_lists_and_are_listed_once():
    a, b = dense("a", 1), dense("b", 1)
    assert parse_network([b, a], b).output_layer_names == ["b", "a"]


def test_a_repeated_layer_name_is_refused():
    with pytest.raises(ConfigError, match="Two layers are named 'h'"):
        parse_network(layer.fc(layer.fc(dense("x", 2), 2, name="h"), 2, name="h"))


def test_evaluators_get_distinct_names():
    output, label = layer.fc(dense("x", 2), 3), integer("y", 3)
    costs = [layer.classification_cost(output, label) for _ in range(2)]
    named = [evaluator.classification_error(output, label, "top2", top_k=2) for _ in range(2)]
    expected = ["classification_error", "classification_error_1", "top2"]
    assert names(parse_network(costs, named[0]).evaluators) == expected
    with pytest.raises(ConfigError, match="Two evaluators are named 'top2'"):
        parse_network(costs, named)


def test_a_chain_of_2000_layers_builds_saves_and_runs(tmp_path):
    last = dense("x", 1)
    for _ in range(2000):
        last = layer.addto(last, bias_attr=attr.Param("one", initializer=1))
    topology.save(parse_network(last), tmp_path / "chain.pb")
    config = topology.load(tmp_path / "chain.pb")
    config.layers.reverse()
    forward = jax.jit(topology.compile(config).forward)
    found = forward(dict(parameters.create(config)), {"x": np.float32([[0.5]])})
    assert found["__addto_1999__"].item() == 2000.5


def test_training_attributes_reach_the_parameter_config():
    given = attr.Param(learning_rate=2, l1_rate=0.1, l2_rate=0.2, gradient_clipping_threshold=5)
    fc = layer.fc(dense("x", 2), 3, param_attr=given, bias_attr=attr.Param(is_static=True))
    w, b = parse_network(fc).parameters
    assert (w.learning_rate, w.decay_rate_l1, w.decay_rate) == (2, 0.1, 0.2)
    assert (w.gradient_clipping_threshold, w.is_static) == (5, False)
    assert (b.learning_rate, b.decay_rate, b.is_static) == (1, 0, True)


def sharing(first, second, size=2):
    hidden = layer.fc(dense("x", 2), 2, name="a", param_attr=first, bias_attr=False)
    return parse_network(layer.fc(hidden, size, name="b", param_attr=second, bias_attr=False))


def test_any_user_of_a_shared_parameter_may_give_an_attribute():
    (shared,) = sharing(attr.Param("w", l2_rate=0.5), attr.Param("w", is_static=True)).parameters
    assert (shared.name, shared.decay_rate, shared.is_static) == ("w", 0.5, True)


@pytest.mark.parametrize(
    ("second", "size", "message"),
    [
        ({}, 3, r"'a' and 'b' share parameter 'w', but need shapes \(2, 2\) and \(2, 3\)"),
        ({"initial_std": 2}, 2, "'w' is given initial_std twice: 1 and 2"),
        ({"initializer": 0}, 2, "attributes of shared parameter 'w' disagree"),
    ],
)
def test_users_of_a_shared_parameter_must_agree(second, size, message):
    with pytest.raises(ConfigError, match=message):
        sharing(attr.Param("w", initial_std=1), attr.Param("w", **second), size)


def test_weight_layouts_are_as_documented():
    picture = image("x", 4, 5, 7)
    config = parse_network(
        layer.fc(picture, 3, name="fc"),
        layer.img_conv(picture, (3, 2), 6, "conv", groups=2),
        layer.img_conv(picture, 1, 6, "convt", groups=2, trans=True, shared_biases=False),
        layer.batch_norm(picture, name="bn"),
    )
    assert {each.name: tuple(each.dims) for each in config.parameters} == {
        "_fc.w0": (140, 3),
        "_fc.wbias": (1, 3),
        "_conv.w0": (6, 2, 2, 3),
        "_conv.wbias": (1, 6),
        "_convt.w0": (4, 3, 1, 1),
        "_convt.wbias": (1, 210),
        **{f"_bn.{slot}": (1, 4) for slot in ("w0", "w1", "w2", "wbias")},
    }
    assert [each.name for each in config.parameters if each.is_static] == ["_bn.w1", "_bn.w2"]
