"""parameters.create, and the initial values that builders ask for."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oarlock import ArgumentError, ConfigError, parameters, topology
from oarlock.topology import ModelConfig, attr, layer, parse_network
from tests.topology.catalogue.case import dense, image


def fc(size=3, inputs=2, name="h", **options):
    return layer.fc(dense("x", inputs), size, name=name, **options)


def start(built, name="_h.w0"):
    return parameters.create(parse_network(built))[name]


def assert_drawn_from(values, cumulative):
    """Kolmogorov and Smirnov's test, at the 0.1% level."""
    found = np.array([cumulative(each) for each in sorted(values.ravel().tolist())])
    assert values.size >= 10_000
    assert abs(found - np.linspace(0, 1, values.size)).max() < 1.95 / math.sqrt(values.size)


def conv(**options):
    return layer.img_conv(image("x", 32, 4, 4), 4, 64, "h", groups=2, **options)


@pytest.mark.parametrize(
    ("built", "mean", "variance"),
    [
        (fc(200, 100), 0, 1 / 100),
        (layer.fc([dense("x", 100), dense("z", 300)], 200, name="h"), 0, 1 / 400),
        (conv(), 0, 2 / (16 * 16)),
        (conv(trans=True, stride=2), 0, 2 / (16 * 4)),
        (fc(200, 100, param_attr=attr.Param(initial_mean=3, initial_std=2)), 3, 4),
        (fc(200, 100, param_attr=attr.Param(initial_mean=3)), 3, 1 / 100),
    ],
)
def test_weights_start_normal(built, mean, variance):
    values = start(built)
    assert values.dtype == np.float32
    assert_drawn_from(values, lambda x: (1 + math.erf((x - mean) / math.sqrt(2 * variance))) / 2)


def test_a_uniform_start_fills_its_range():
    values = start(fc(200, 100, param_attr=attr.Param(initial_min=-1, initial_max=3)))
    assert -1 <= values.min() < values.max() <= 3
    assert_drawn_from(values, lambda x: (x + 1) / 4)


def test_biases_and_batch_norm_start_as_the_identity():
    built = layer.batch_norm(fc(bias_attr=attr.Param(learning_rate=2)), name="bn")
    pool = parameters.create(parse_network(built))
    for name, value in {"h.wbias": 0, "bn.w0": 1, "bn.w1": 0, "bn.w2": 1, "bn.wbias": 0}.items():
        assert_array_equal(pool[f"_{name}"], np.full((1, 3), value, np.float32), strict=True)


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (0.5, np.full((2, 3), 0.5)),
        (np.arange(6).reshape(3, 2).T, [[0, 2, 4], [1, 3, 5]]),
        (lambda name: np.full((2, 3), len(name)), np.full((2, 3), 5)),
    ],
)
def test_given_values_travel_in_the_topology(tmp_path, initializer, expected):
    config = parse_network(fc(param_attr=attr.Param(initializer=initializer, is_static=True)))
    topology.save(config, tmp_path / "model.pbtxt")
    found = parameters.create(topology.load(tmp_path / "model.pbtxt"))["_h.w0"]
    assert_array_equal(found, np.float32(expected), strict=True)


@pytest.mark.parametrize(
    ("initializer", "message"),
    [
        (np.ones((3, 2)), r"shape \(2, 3\), but its initializer has shape \(3, 2\)"),
        (np.nan, "finite"),
        (np.full((2, 3), 1e300), "finite in float32"),
        ([[1], [1, 2]], "array of numbers"),
        ("xavier", "array of numbers"),
        (lambda name: None, "array of numbers"),
    ],
)
def test_a_bad_initializer_is_refused_by_name(initializer, message):
    with pytest.raises(ConfigError, match=f"'_h.w0' .*{message}"):
        parse_network(fc(param_attr=attr.Param(initializer=initializer)))


def test_values_depend_on_the_seed_and_the_name_alone():
    first = fc(2)
    longer = parse_network(layer.fc(first, 2, name="more"))
    longer.parameters.reverse()
    pool = parameters.create(longer, seed=0)
    assert_array_equal(pool["_h.w0"], start(first))
    assert (pool["_h.w0"] != pool["_more.w0"]).all()
    assert (pool["_h.w0"] != parameters.create(longer, seed=1)["_h.w0"]).all()


def test_topologies_share_parameters_by_name():
    first = parse_network(fc(param_attr=attr.Param(initializer=7)))
    pool = parameters.create(first, parse_network(layer.fc(fc(), 1, name="top")))
    assert list(pool) == ["_h.w0", "_h.wbias", "_top.w0", "_top.wbias"]
    assert (pool["_h.w0"] == 7).all()
    with pytest.raises(ConfigError, match=r"'_h.w0' is declared with shapes \(2, 3\) and \(2, 4\)"):
        parameters.create(first, parse_network(fc(4)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"initial_std": -1}, "must not be negative"),
        ({"initial_mean": math.nan}, "must be finite"),
        ({"initial_std": 1e300}, "finite in float32"),
        ({"initial_strategy": 2}, "initial_strategy 2"),
        ({"initial_values": bytes(12)}, "hold 3 numbers"),
    ],
)
def test_a_faulty_parameter_config_is_refused(fields, message):
    with pytest.raises(ConfigError, match=f"'w' .*{message}"):
        parameters.create(ModelConfig(parameters=[{"name": "w", "size": 2, **fields}]))


@pytest.mark.parametrize(
    ("given", "seed", "message"),
    [
        ((), 0, "at least one topology"),
        ((fc(),), 0, "parse_network"),
        ((ModelConfig(), 0), 0, "seed="),
        ((ModelConfig(),), -1, "seed must be"),
    ],
)
def test_bad_arguments_are_refused(given, seed, message):
    with pytest.raises(ArgumentError, match=message):
        parameters.create(*given, seed=seed)
