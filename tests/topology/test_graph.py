"""A config that was edited or loaded is checked before anything runs."""

import pytest

from oarlock import ArgumentError, ConfigError, topology
from oarlock.topology import ModelConfig, data_type, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from tests.topology.catalogue.case import conf_of, image, integer


@pytest.fixture
def config():
    conv = layer.img_conv(image("x", 1, 6, 6), 2, 2, "conv")
    pool = layer.img_pool(layer.batch_norm(conv, name="bn"), 2, name="pool")
    out = layer.fc(layer.img_cmrnorm(pool, 3, name="lrn"), 3, "softmax", "out")
    return parse_network(layer.classification_cost(out, integer("y", 3), name="cost"))


def part(config, path):
    """`path` is a layer, then perhaps "input" for its first input, then perhaps a field of that."""
    name, *rest = path.split(".")
    message = conf_of(config, name).inputs[0] if rest else conf_of(config, name)
    return getattr(message, rest[1]) if rest[1:] else message


@pytest.mark.parametrize(
    ("path", "field", "value", "message"),
    [
        ("conv.input", "input_layer_name", "bn", "'(conv|bn)' .* cycle: .*'conv' -> 'bn'"),
        ("out.input", "input_layer_name", "out", "'out' .* cycle: 'out' -> 'out'"),
        ("out.input", "input_layer_name", "pooll", "'out' .* reads layer 'pooll'.* mean 'pool'"),
        ("out.input", "input_layer_argument", "state", "'out' .* output 'state' of 'lrn'"),
        ("out", "type", "dense", r"'out' \(dense\) has a type that oarlock cannot run"),
        ("out", "name", "conv", "Two layers are named 'conv'"),
        ("out", "name", "", r"Layer number 5 \(fc\) has no name"),
        ("out", "active_type", "swish", "'out' .* unknown activation 'swish'"),
        ("out", "drop_rate", 1, "'out' .* drop_rate 1"),
        ("out", "size", 4, r"'out' .* needs shape \(18, 4\) for parameter '_out.w0'"),
        ("out", "bias_parameter_name", "b", "'out' .* 'b', which the config does not declare"),
        ("out.input", "input_parameter_name", "", "'out' .* no parameter for its weight 'w0'"),
        ("pool", "bias_parameter_name", "_out.wbias", "'pool' .* has no use for it"),
        ("conv", "size", 49, "'conv' .* has size 49, but .* give 50"),
        ("conv.input.conv_conf", "stride", 0, "'conv' .* each of at least 1"),
        ("conv.input.conv_conf", "channels", 2, "'conv' .* expects images of 2 x 6 x 6"),
        ("bn.input.image_conf", "channels", 3, "'bn' .* has 3 channels"),
        ("pool.input.pool_conf", "pool_type", "sum", "'pool' .* has pool_type 'sum'"),
        ("pool.input.pool_conf", "output_x", 4, "'pool' .* window that holds no pixel"),
        ("pool.input.pool_conf", "output_x", 1, "'pool' .* records an output of 1"),
        ("lrn.input.norm_conf", "norm_type", "rnorm", "'lrn' .* has norm_type 'rnorm'"),
        ("x", "size", 72, r"'x' .* has size 72, but its type is dense_vector\(36\)"),
    ],
)
def test_a_faulty_layer_is_refused_by_name(config, path, field, value, message):
    setattr(part(config, path), field, value)
    with pytest.raises(ConfigError, match=message):
        topology.compile(config)


FAULTS = {
    "output_layer_names names layer 'gone'": lambda c: c.output_layer_names.append("gone"),
    "input_layer_names has 'out'": lambda c: c.input_layer_names.append("out"),
    "'_conv.w0' is declared twice": lambda c: c.parameters.add(name="_conv.w0", size=8),
    r"'_conv.w0' has size 8, but its dims": lambda c: c.parameters[0].dims.append(2),
    "Evaluator 'e' has type 'mood'": lambda c: c.evaluators.add(name="e", type="mood"),
    "error' names layer 'gone'": lambda c: c.evaluators[0].input_layers.append("gone"),
    "error' takes a prediction, a label": lambda c: c.evaluators[0].input_layers.pop(),
    "'cost' .* takes 2 to 3 input.*has 1": lambda c: conf_of(c, "cost").inputs.pop(),
    "has no layers": lambda c: c.CopyFrom(ModelConfig()),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused(config, message):
    FAULTS[message](config)
    with pytest.raises(ConfigError, match=message):
        topology.compile(config)


def test_a_layer_in_place_of_a_topology_points_to_parse_network():
    with pytest.raises(ArgumentError, match="parse_network"):
        topology.compile(integer("y", 2))


def test_state_and_static_parameters_are_not_trainable(config):
    config.parameters[0].is_static = True
    config.parameters.add(name="unused", size=1)
    graph = Graph(config)
    assert graph.state == ("_bn.w1", "_bn.w2")
    assert graph.trainable == ("_conv.wbias", "_bn.w0", "_bn.wbias", "_out.w0", "_out.wbias")


def test_data_types_fill_in_a_copy_of_the_config(config):
    conf_of(config, "y").ClearField("input_type")
    graph = Graph(config, [("y", data_type.integer_value(3)), ("spare", data_type.dense_vector(1))])
    assert graph.inputs["y"].output.classes == 3
    assert not conf_of(config, "y").HasField("input_type")


@pytest.mark.parametrize(
    ("data_types", "message"),
    [
        ({"x": data_type.dense_vector(9)}, r"'x' .* dense_vector\(36\), but data_types gives"),
        ({"why": data_type.integer_value(3)}, "'why', which is no data layer, and lacks 'y'"),
        ({"y": data_type.integer_value(5)}, "'y' .* has size 3"),
        ({"y": int}, "must come from data_type"),
        ([data_type.integer_value(3)], "must map the names"),
    ],
)
def test_data_types_that_do_not_fit_are_refused(config, data_types, message):
    conf_of(config, "y").ClearField("input_type")
    with pytest.raises((ArgumentError, ConfigError), match=message):
        topology.compile(config, data_types)
