"""forward and value_and_grad, without the trainer."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oarlock import ArgumentError, ConfigError, DataError, parameters, topology
from oarlock.topology import attr, layer, parse_network
from tests.topology.catalogue.case import as_paddle, dense, image, integer
from tests.topology.catalogue.normalization import batch_statistics

X = np.float32([[1, 2], [3, -1], [0, 4]])
Y = np.float32([[1], [0], [-2]])
W = np.float32([[0.5], [-1]])
BATCH = {"x": X, "y": Y}
PARAMS = {"_out.w0": W, "_out.wbias": np.float32([[0.25]])}
RESIDUAL = X @ W + 0.25 - Y


def regression(coeff=1.0, **options):
    out = layer.fc(dense("x", 2), 1, name="out", **options)
    return parse_network(layer.square_error_cost(out, dense("y", 1), name="cost", coeff=coeff))


def test_value_and_grad_is_least_squares_mean():
    cost, gradients = jax.jit(topology.compile(regression()).value_and_grad)(PARAMS, BATCH)
    assert_allclose(cost, np.mean(RESIDUAL**2), 1e-6)
    assert_allclose(gradients["_out.w0"], 2 * X.T @ RESIDUAL / 3, 1e-6)
    assert_allclose(gradients["_out.wbias"], [[2 * RESIDUAL.mean()]], 1e-6)


@pytest.mark.parametrize(("paddle", "reported"), [(False, 3), (True, 1)])
def test_coeff_scales_the_gradient_and_only_our_reported_cost(paddle, reported):
    config = regression(coeff=3)
    if paddle:
        as_paddle(config)
    cost, gradients = jax.jit(topology.compile(config).value_and_grad)(PARAMS, BATCH)
    assert_allclose(cost, reported * np.mean(RESIDUAL**2), 1e-6)
    assert_allclose(gradients["_out.w0"], 2 * X.T @ RESIDUAL, 1e-6)


def test_the_cost_sums_every_cost_layer_and_no_other_output():
    out, y = layer.fc(dense("x", 2), 1, name="out"), dense("y", 1)
    config = parse_network(
        out, layer.square_error_cost(out, y), layer.square_error_cost(out, y, y, coeff=0.5)
    )
    del config.output_layer_names[1:]
    cost, _ = jax.jit(topology.compile(config).value_and_grad)(PARAMS, BATCH)
    assert_allclose(cost, np.mean(RESIDUAL**2 * (1 + 0.5 * Y)), 1e-6)


def test_static_and_spare_parameters_get_zero_gradients():
    model = topology.compile(regression(param_attr=attr.Param(is_static=True)))
    _, gradients = jax.jit(model.value_and_grad)({**PARAMS, "spare": X}, BATCH)
    assert_array_equal(gradients["_out.w0"], np.zeros((2, 1)))
    assert_array_equal(gradients["spare"], np.zeros((3, 2)))
    assert gradients["_out.wbias"].all()


def test_forward_needs_only_what_its_outputs_read():
    model = topology.compile(regression())
    assert_allclose(model.forward(PARAMS, {"x": X}, outputs="out")["out"], RESIDUAL + Y)
    assert_array_equal(model.forward({}, {"y": Y.ravel()}, outputs=["y"])["y"], Y)
    assert list(model.forward(PARAMS, BATCH)) == ["cost"]


def test_vmap_gives_per_sample_gradients():
    model = topology.compile(regression())
    singles = {name: field[:, None] for name, field in BATCH.items()}
    _, gradients = jax.jit(jax.vmap(model.value_and_grad, (None, 0)))(PARAMS, singles)
    assert_allclose(gradients["_out.w0"][:, :, 0], 2 * X * RESIDUAL, 1e-6)


def test_editing_a_config_leaves_its_compiled_model_alone():
    config = regression()
    model = topology.compile(config)
    config.layers[1].active_type = "relu"
    assert_allclose(model.forward(PARAMS, BATCH, outputs="out")["out"], RESIDUAL + Y)


@pytest.mark.parametrize(
    ("params", "batch", "error", "message"),
    [
        (PARAMS, {"x": X}, DataError, "no field 'y'"),
        (PARAMS, {"x": X, "y": Y[:2]}, DataError, "same number of samples"),
        (PARAMS, {"x": 1.0, "y": 1.0}, DataError, "same number of samples"),
        (PARAMS, {"x": Y, "y": Y}, DataError, r"'x' .* shape \(3, 1\).* shape \(2,\)"),
        (PARAMS, {"x": X * 1j, "y": Y}, DataError, "'x' .* needs real numbers"),
        (PARAMS, {"x": [[1], [1, 2]], "y": Y}, DataError, "'x' .* an array of numbers"),
        (PARAMS, {"x": X.astype(str), "y": Y}, DataError, "'x' .* an array of numbers"),
        (PARAMS, (X, Y), ArgumentError, "batch must be a dict"),
        (None, BATCH, ArgumentError, "params must be a dict"),
        ({"_out.w0": W}, BATCH, ConfigError, "'_out.wbias' is missing .* layer 'out'"),
        ({**PARAMS, "_out.w0": X}, BATCH, ConfigError, r"has shape \(3, 2\).* shape \(2, 1\)"),
    ],
)
@pytest.mark.parametrize("function", ["forward", "value_and_grad"])
def test_arguments_that_do_not_fit_are_refused(function, params, batch, error, message):
    with pytest.raises(error, match=message):
        getattr(topology.compile(regression()), function)(params, batch)


@pytest.mark.parametrize(
    ("outputs", "message"), [("outt", "Did you mean 'out'"), (dense("x", 2), "names of layers")]
)
def test_outputs_must_name_layers(outputs, message):
    with pytest.raises(ArgumentError, match=message):
        topology.compile(regression()).forward(PARAMS, BATCH, outputs=outputs)


def test_a_transposed_matrix_is_refused():
    model = topology.compile(parse_network(layer.fc(dense("x", 2), 3, name="h", bias_attr=False)))
    with pytest.raises(ConfigError, match=r"'_h.w0' has shape \(3, 2\)"):
        model.forward({"_h.w0": X}, BATCH)


def test_a_model_with_no_cost_has_no_gradient():
    with pytest.raises(ConfigError, match="no cost layer"):
        topology.compile(parse_network(dense("x", 2))).value_and_grad({}, BATCH)


def test_an_image_is_fed_flat_or_channels_first_but_not_channels_last():
    model = topology.compile(parse_network(image("x", 3, 4, 5)))
    pixels = np.arange(120).reshape(2, 3, 4, 5)
    for fed in (pixels, pixels.reshape(2, 60)):
        assert_array_equal(model.forward({}, {"x": fed})["x"], np.float32(pixels), strict=True)
    with pytest.raises(DataError, match=r"shape \(3, 4, 5\) for each sample"):
        model.forward({}, {"x": pixels.transpose(0, 2, 3, 1)})


def test_fractional_labels_are_refused():
    with pytest.raises(DataError, match="'y' .* needs integers"):
        topology.compile(parse_network(integer("y", 3))).forward({}, {"y": [0.5]})


def test_dropout_masks_depend_on_the_key_and_the_layer_and_keep_the_right_share():
    x = dense("x", 10_000)
    model = topology.compile(parse_network([layer.dropout(x, 0.2, name) for name in "ab"]))
    batch = {"x": np.ones((2, 10_000))}
    run = jax.jit(lambda seed: model.forward({}, batch, training=True, key=jax.random.key(seed)))
    first, again, other = ({k: np.array(v) > 0 for k, v in run(s).items()} for s in (0, 0, 1))
    assert_array_equal(first["a"], again["a"])
    assert first["a"].mean() == pytest.approx(0.8, abs=0.015)
    for one, two in ((first["a"], first["b"]), (first["a"], other["a"]), first["a"]):
        assert (one & two).mean() == pytest.approx(0.64, abs=0.02)
    with pytest.raises(ArgumentError, match="Layer 'a' draws random numbers"):
        model.forward({}, batch, training=True)


def batch_norm_step(x, **options):
    field = image("x", 2, 2, 2)
    config = parse_network(
        layer.square_error_cost(layer.batch_norm(field, name="bn", **options), field)
    )
    params = {**parameters.create(config), "_bn.w1": X[:1], "_bn.w2": X[:1] ** 2}
    model = topology.compile(config)
    (_, state), gradients = jax.jit(lambda p: model.value_and_grad(p, {"x": x}, with_state=True))(
        params
    )
    assert not np.any([gradients["_bn.w1"], gradients["_bn.w2"]])
    return state


@pytest.mark.parametrize("offset", [0, 4096])
def test_moving_statistics_follow_the_biased_batch_statistics(offset):
    x = offset + np.random.default_rng(0).integers(-8, 8, (4, 2, 2, 2)) / 4
    state = batch_norm_step(x, moving_average_fraction=0.75)
    means, variances = batch_statistics(x)
    assert state.keys() == {"_bn.w1", "_bn.w2"}
    assert_allclose(state["_bn.w1"], 0.75 * X[:1] + 0.25 * np.array([means]), 1e-6)
    assert_allclose(state["_bn.w2"], 0.75 * X[:1] ** 2 + 0.25 * np.array([variances]), 1e-6)


def test_frozen_statistics_do_not_move():
    assert batch_norm_step(np.ones((4, 8)), use_global_stats=True) == {}
