"""Builder functions refuse a mistake on the line that makes it."""

import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from tests.topology.catalogue.case import conf_of, dense, image, integer

X, PICTURE, LABEL = dense("x", 6), image("picture", 4, 5, 7), integer("label", 3)
SCORES = layer.fc(X, 3, name="scores")

BAD_ARGUMENTS = {
    "dim must be a whole number": lambda: data_type.dense_vector(0),
    "dim .* got 18446744073709551616": lambda: data_type.dense_vector(2**64),
    "value_range must be a whole number": lambda: data_type.integer_value(2.5),
    "data layer needs a name": lambda: layer.data(None, data_type.dense_vector(1)),
    "'x' must come from data_type": lambda: layer.data("x", 784),
    "width must be": lambda: layer.data("x", data_type.dense_vector(4), height=2),
    r"input must be a layer.*array of shape \(2, 3\)": lambda: layer.fc(np.ones((2, 3)), 2),
    "size .* got 0": lambda: layer.fc(X, 0),
    "size .* got True": lambda: layer.fc(X, True),
    "size .* got 18446744073709551616": lambda: layer.fc(X, 2**64),
    "act of layer 'h' cannot be 'rellu'. Did you mean 'relu'": lambda: layer.fc(X, 2, "rellu", "h"),
    "name must be text": lambda: layer.fc(X, 2, name=3),
    "param_attr must be an attr.Param": lambda: layer.fc(X, 2, param_attr={"name": "w"}),
    "bias_attr must be an attr.Param": lambda: layer.fc(X, 2, bias_attr=0.1),
    "layer_attr must be an attr.Extra": lambda: layer.fc(X, 2, layer_attr=attr.Param()),
    "for each of 2 input": lambda: layer.fc([X, X], 2, param_attr=[attr.Param()]),
    "dropout rate .* below 1": lambda: layer.dropout(X, 1),
    r"\(width, height\) pair": lambda: layer.img_conv(PICTURE, (1, 2, 3), 2),
    "no filter_size_y": lambda: layer.img_conv(PICTURE, (1, 2), 2, filter_size_y=2),
    "stride .* got 0": lambda: layer.img_conv(PICTURE, 3, 2, stride=0),
    "padding .* got -1": lambda: layer.img_conv(PICTURE, 3, 2, padding=-1),
    "needs an odd filter_size": lambda: layer.img_conv(PICTURE, 2, 2, padding="same"),
    "pool_type cannot be 'mean'": lambda: layer.img_pool(PICTURE, 2, pool_type="mean"),
    "epsilon .* above 0": lambda: layer.batch_norm(X, epsilon=0),
    "moving_average_fraction": lambda: layer.batch_norm(X, moving_average_fraction=1.5),
    "scale .* at least 0": lambda: layer.img_cmrnorm(PICTURE, 3, scale=-1),
    "label must be a layer": lambda: layer.classification_cost(SCORES, 1),
    "coeff must be a finite": lambda: layer.classification_cost(SCORES, LABEL, coeff=np.nan),
    "delta .* above 0": lambda: layer.huber_regression_cost(X, X, delta=0),
    "top_k must be": lambda: evaluator.classification_error(SCORES, LABEL, top_k=0),
    "parameter's name must be text": lambda: attr.Param(""),
    "initial_std .* at least 0": lambda: attr.Param(initial_std=-1),
    "starts in one way": lambda: attr.Param(initial_std=1, initializer=0),
    "got 1 and None": lambda: attr.Param(initial_min=1),
    "got 1 and 0": lambda: attr.Param(initial_min=1, initial_max=0),
    "takes layers and evaluators, got 'cost'": lambda: parse_network("cost"),
    "at least one layer": lambda: parse_network(),
}

MISFITS = {
    "no whole number of 2 x 2": lambda: layer.data("x", data_type.dense_vector(6), 2, 2),
    "cannot have a height": lambda: layer.data("x", data_type.integer_value(4), 2, 2),
    r"'h' \(fc\) needs real numbers, but its input 'label'": lambda: layer.fc(LABEL, 2, name="h"),
    "takes 1 or more input": lambda: layer.fc([], 2),
    'use act="sigmoid"': lambda: layer.fc(X, 1, "softmax"),
    r"'x' has shape \(6,\) and its input 'scores' has shape \(3,": lambda: layer.addto([X, SCORES]),
    "adds inputs of one shape": lambda: layer.addto([PICTURE, image("z", 4, 7, 5)]),
    r"needs an image, but its input has shape \(6,\)": lambda: layer.img_conv(X, 1, 2),
    "num_channels of a square image": lambda: layer.img_pool(X, 1, num_channels=2),
    "num_channels=3, but its input has 4": lambda: layer.img_conv(PICTURE, 1, 2, num_channels=3),
    "must divide both its 4 input": lambda: layer.img_conv(PICTURE, 1, 3, groups=3),
    "and its 3 filters": lambda: layer.img_conv(PICTURE, 1, 3, groups=2),
    r"no output: the image is \(5, 7\)": lambda: layer.img_conv(PICTURE, 6, 2),
    "no output for 5 pixels": lambda: layer.img_pool(PICTURE, 6, ceil_mode=False),
    "window that holds no pixel": lambda: layer.img_pool(PICTURE, 2, padding=2),
    r"or dense_vector\(3\), but it is integer_value\(4\)": lambda: layer.classification_cost(
        SCORES, integer("y", 4)
    ),
    "but it is dense, of size 7": lambda: layer.classification_cost(SCORES, dense("y", 7)),
    "has act='relu'": lambda: layer.classification_cost(layer.fc(X, 3, "relu"), LABEL),
    "use cross_entropy_cost": lambda: layer.classification_cost(
        layer.addto(layer.fc(X, 3, "softmax")), LABEL
    ),
    "gives raw scores": lambda: layer.cross_entropy_cost(SCORES, LABEL),
    "The prediction comes first": lambda: layer.cross_entropy_cost(LABEL, SCORES),
    r"dense_vector\(1\)": lambda: layer.classification_cost(SCORES, LABEL, weight=X),
    "size 3 and a label of size 6": lambda: layer.square_error_cost(SCORES, X),
    "Declare that input as a dense_vector": lambda: layer.square_error_cost(SCORES, LABEL),
    r"or dense_vector\(3\)": lambda: layer.multi_binary_label_cross_entropy_cost(SCORES, X),
    r"label of integer_value\(2\)": lambda: layer.huber_classification_cost(SCORES, LABEL),
    "must be from 1 to 3": lambda: evaluator.classification_error(SCORES, LABEL, top_k=4),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_refused(message):
    with pytest.raises(ArgumentError, match=message):
        BAD_ARGUMENTS[message]()


@pytest.mark.parametrize("message", MISFITS)
def test_a_layer_that_does_not_fit_its_inputs_is_refused(message):
    with pytest.raises(ConfigError, match=message):
        MISFITS[message]()


def test_a_layer_knows_its_shape_when_it_is_built():
    conv = layer.img_conv(PICTURE, (3, 2), 8, "conv")
    assert (conv.name, conv.shape, conv.size) == ("conv", (8, 4, 5), 160)
    assert repr(conv) == "<Layer conv: exconv (8, 4, 5)>"


def test_numpy_numbers_build_the_same_config():
    def build(whole, real):
        conv = layer.img_conv(PICTURE, whole(3), whole(2), groups=whole(2))
        return parse_network(layer.dropout(layer.img_cmrnorm(conv, whole(2), real(0.5)), real(0.5)))

    assert build(np.int64, np.float32) == build(int, float)


def test_linear_means_no_activation():
    assert parse_network(layer.fc(X, 2, "linear")) == parse_network(layer.fc(X, 2))


@pytest.mark.parametrize(("trans", "sizes"), [(False, (7, 5, 3, 2)), (True, (15, 11, 7, 5))])
def test_a_convolution_records_its_sizes_as_paddle_does(trans, sizes):
    config = parse_network(layer.img_conv(PICTURE, 3, 2, "out", stride=2, trans=trans))
    conv = conf_of(config).inputs[0].conv_conf
    assert (conv.img_size, conv.img_size_y, conv.output_x, conv.output_y) == sizes
