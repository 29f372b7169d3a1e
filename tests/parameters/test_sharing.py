"""Which unnamed layers the topologies of one pool may share."""

import pytest

from oarlock import ConfigError, parameters
from oarlock.topology import attr, data_type, layer, parse_network
from tests.topology.catalogue.case import dense


def with_head(head, act="relu", source="x"):
    hidden = layer.fc(layer.dropout(dense(source, 2), 0.5), 3, act)
    return parse_network(layer.fc(hidden, 1, name=head))


@pytest.mark.parametrize(
    "other",
    [{"head": "critic"}, {"head": "actor", "act": "tanh"}, {"head": "actor", "source": "y"}],
)
def test_two_models_whose_unnamed_layers_have_one_number_are_refused(other):
    with pytest.raises(ConfigError, match=r"Topologies 1 and 2 .*'__fc_layer_0__'.* Name the"):
        parameters.create(with_head("actor"), with_head(**other))


def test_a_whole_model_goes_with_its_parts_and_with_itself():
    trunk = layer.fc(dense("x", 2), 3)
    left, right = layer.fc(trunk, 1), layer.fc(trunk, 1)
    whole = parse_network(left, right)
    pool = parameters.create(parse_network(layer.max_id(left)), parse_network(right), whole)
    assert set(pool) == set(parameters.create(whole))
    assert len(parameters.create(with_head("actor"), with_head("actor"))) == 4


def test_what_has_a_name_is_shared():
    def model(head):
        shared = attr.Param(name="shared")
        hidden = layer.fc(dense("x", 2), 3, param_attr=shared, bias_attr=False)
        return parse_network(layer.fc(layer.fc(hidden, 3, name="trunk"), 1, name=head))

    assert len(parameters.create(model("actor"), model("critic"))) == 7


@pytest.mark.parametrize("group", ["decoder", None])
def test_a_generator_shares_the_layers_of_the_model_that_trains_it(group):
    encoded = layer.fc(dense("x", 2), 4)

    def step(context, word):
        return layer.fc([context, word], 5, "softmax")

    before = layer.data("before", data_type.integer_value_sequence(5))
    words = layer.embedding(before, 3, param_attr=attr.Param(name="words"))
    static, generated = layer.StaticInput(encoded), layer.GeneratedInput(5, "words", 3)
    trained = parse_network(layer.recurrent_group(step, [static, words], name=group))
    search = layer.beam_search(
        step, [static, generated], bos_id=0, eos_id=1, beam_size=2, max_length=3, name=group
    )
    assert set(parameters.create(trained)) <= set(parameters.create(trained, parse_network(search)))
