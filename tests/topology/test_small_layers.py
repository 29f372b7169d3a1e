"""What mixed and the small layers refuse, and what they do at their edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError, parameters, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.lookups import Picked, TableRows
from tests.topology.catalogue.case import conf_of, dense, image, integer

X, Y, ONE = dense("x", 6), dense("y", 4), dense("one", 1)
STEPS, NESTED = dense("steps", 6, 1), dense("nested", 6, 2)
IDS, PICTURE = integer("ids", 3), image("picture", 4, 3, 3)
WIDE = layer.data("wide", data_type.sparse_float_vector(1_000_000))
SAME = layer.identity_projection


def mixed(*terms, size=None):
    return layer.mixed(size, terms, "out")


BAD_ARGUMENTS = {
    "must be projections or operators.*identity_projection": lambda: mixed(X),
    r"projections or operators, got \(\)": lambda: mixed(),
    "projections or operators, got .*Layer": lambda: layer.concat([SAME(X), Y]),
    "input must be a layer.*identity projection": lambda: layer.fc(SAME(X), 2),
    "Only a concat of projections": lambda: layer.concat([X, Y], bias_attr=True),
    "offset .* got -1": lambda: SAME(X, offset=-1),
    r"list of \(start, end\) pairs": lambda: layer.slice_projection(X, (0, 2)),
    "slice's end .* from 3 to 6, got 7": lambda: layer.slice_projection(X, [(2, 7)]),
    "context_len .* got 0": lambda: layer.context_projection(STEPS, 0),
    "padding_attr must be": lambda: layer.context_projection(STEPS, 3, padding_attr=0),
    "filter must be a layer": lambda: layer.conv_operator(PICTURE, 3, 3, 2),
    "list of two layers": lambda: layer.interpolation([X], ONE),
    "weight must be a layer": lambda: layer.scaling(X, 0.5),
    "partial_sum or channel_shared": lambda: layer.prelu(X, partial_sum=2, channel_shared=True),
}

BAD_SHAPES = {
    "'out'.*fc projection of its input 'x'.*needs a size": lambda: mixed(
        layer.full_matrix_projection(X)
    ),
    "input 'y'.*gives 4 values, but the layer adds terms of 6": lambda: mixed(SAME(X), SAME(Y)),
    "gives 6 values, but has size 2": lambda: mixed(SAME(X, size=2)),
    "cannot fit 4 column.* into 6 from offset 3": lambda: mixed(SAME(X, 3), size=4),
    "needs real numbers.*'ids'": lambda: mixed(SAME(IDS)),
    "needs dense values.*'wide'": lambda: mixed(SAME(WIDE)),
    "needs one integer a row from its input 'x'": lambda: layer.embedding(X, 2),
    "needs a sequence, but its input 'x'": lambda: layer.sequence_conv(X, 3, 2),
    "pairs the rows": lambda: mixed(layer.context_projection(STEPS, 1), SAME(X)),
    "mixed.*'x' has 6 values.*'y' has 4": lambda: mixed(layer.dotmul_operator(X, Y)),
    "filters of 2 x 4 x 3 x 3 values": lambda: mixed(layer.conv_operator(PICTURE, X, 3, 2)),
    "takes projections only": lambda: layer.concat([SAME(X), layer.dotmul_operator(X, X)]),
    "one value a row from its input 'y'": lambda: layer.scaling(X, Y),
    "interpolation.*inputs of one size": lambda: layer.interpolation([X, Y], ONE),
    "cos layer.*inputs of one size": lambda: layer.cos_sim(X, Y),
    "needs 8 in its input 'x', which has 6": lambda: layer.cos_sim(Y, X, size=2),
    "needs 4 in its input 'x', which has 6": lambda: layer.linear_comb(Y, X),
    "kernel of odd size": lambda: layer.conv_shift(X, Y),
    "min below max": lambda: layer.clip(X, 1, 0),
    "partial_sum 4, which must divide": lambda: layer.prelu(X, partial_sum=4),
    "groups of 3, which must divide": lambda: layer.maxout(PICTURE, 3),
    r"2 input.* to choose from.*integer_value\(3\)": lambda: layer.multiplex([IDS, X, X]),
    "If that is a sequence, pool it": lambda: layer.trans(STEPS),
    "first axis is the batch": lambda: layer.fc(layer.trans(X), 2),
    "would mix samples": lambda: layer.resize(X, 12),
    "Use layer.seq_reshape": lambda: layer.resize(STEPS, 3),
    "'nested' is a nested sequence": lambda: layer.seq_concat(STEPS, NESTED),
}


@pytest.mark.parametrize("message", [*BAD_ARGUMENTS, *BAD_SHAPES])
def test_builders_refuse(message):
    with pytest.raises(ArgumentError if message in BAD_ARGUMENTS else ConfigError, match=message):
        {**BAD_ARGUMENTS, **BAD_SHAPES}[message]()


@pytest.mark.parametrize(
    ("builder", "arguments", "usual"),
    [
        (layer.img_conv, (PICTURE, 3, 4), "linear"),
        (layer.mixed, (6, SAME(X)), "linear"),
        (layer.multiplex, ([IDS, X, X, X],), "linear"),
        (layer.lstmemory, (dense("gates", 8, 1),), "tanh"),
        (layer.grumemory, (STEPS, 2), "tanh"),
    ],
)
def test_an_activation_in_the_place_of_the_name_is_refused(builder, arguments, usual):
    with pytest.raises(ArgumentError, match=f"pass act='relu'.*pass act='{usual}'"):
        builder(*arguments, "relu")
    named = parse_network(builder(*arguments, "relu", act=usual)).layers[-1]
    plain = parse_network(builder(*arguments)).layers[-1]
    assert (named.name, named.active_type) == ("relu", plain.active_type)


BAD_CONFIGS = {
    "projection of type 'pool'": lambda conf: setattr(conf.inputs[0].proj_conf, "type", "pool"),
    "operator of type 'sum'": lambda conf: setattr(conf.operator_confs[0], "type", "sum"),
    "has input_size 5": lambda conf: setattr(conf.inputs[0].proj_conf, "input_size", 5),
    "slices within its 6": lambda conf: setattr(conf.inputs[0].proj_conf.slices[0], "end", 7),
    "must pick two": lambda conf: conf.operator_confs[0].input_indices.append(0),
    "no projection and no operator": lambda conf: conf.ClearField("operator_confs"),
    "bias_size 3, which must equal": lambda conf: setattr(conf, "bias_size", 3),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_faulty_mixed_config_is_refused(message):
    terms = [layer.slice_projection(X, [(0, 6)]), layer.dotmul_operator(X, X)]
    config = parse_network(layer.mixed(6, terms, "out", bias_attr=True))
    BAD_CONFIGS[message](conf_of(config))
    with pytest.raises(ConfigError, match=f"'out'.*{message}"):
        topology.compile(config)


def test_a_table_must_have_a_row_for_each_class():
    config = parse_network(layer.embedding(IDS, 2))
    conf_of(config, "ids").ClearField("input_type")
    conf_of(config, "ids").size = 1
    with pytest.raises(ConfigError, match=r"has 3 rows, but is given integer_value\(4\)"):
        topology.compile(config, {"ids": data_type.integer_value(4)})


def test_weights_read_by_rows_are_tables():
    terms = [
        layer.table_projection(IDS),
        layer.full_matrix_projection(WIDE),
        layer.full_matrix_projection(X),
        layer.trans_full_matrix_projection(WIDE),
    ]
    outputs = mixed(*terms, size=2), layer.factorization_machine(WIDE, 2, name="pairs")
    assert Graph(parse_network(outputs)).tables() == {
        "_out.w0": ["ids"],
        "_out.w1": ["wide"],
        "_pairs.w0": ["wide"],
    }


def test_a_factorization_machine_needs_only_the_rows_in_use():
    model = topology.compile(parse_network(layer.factorization_machine(WIDE, 2, name="out")))
    batch = model.pack({"wide": [[(7, 2.0), (999_999, 0.5)], []]})
    whole = np.broadcast_to(np.nan, (1_000_000, 2))
    rows = TableRows(jnp.array([[1.0, 2], [3, 4]]), Picked(jnp.array([7, 999_999])), whole)
    y = jax.jit(lambda: model.forward({"_out.w0": rows}, batch)["out"])()
    np.testing.assert_allclose(y, [[11], [0]])


def output_of(out, batch):
    model = topology.compile(parse_network(out))
    return jax.jit(model.forward)({}, batch(model) if callable(batch) else batch)["out"]


def test_an_id_out_of_range_multiplexes_nan():
    batch = {"ids": np.array([-1, 0, 3]), "one": np.ones((3, 1))}
    y = output_of(layer.multiplex([IDS, ONE, ONE, ONE], "out"), batch)
    np.testing.assert_array_equal(y, [[np.nan], [1], [np.nan]])


def test_only_the_sequence_that_does_not_fit_is_reshaped_to_nan():
    samples = [np.ones((1, 6)), np.arange(12.0).reshape(2, 6), np.ones((3, 6))]
    out = layer.seq_reshape(STEPS, 12, name="out")
    short, fits, odd = output_of(out, lambda model: model.pack({"steps": samples})).unpack()
    np.testing.assert_array_equal(short, np.full((1, 12), np.nan))
    np.testing.assert_array_equal(fits, [range(12)])
    np.testing.assert_array_equal(odd, np.full((2, 12), np.nan))


def test_cosines_of_huge_tiny_and_zero_vectors():
    y = np.float32([[1e30], [1e-30], [0]]) * np.float32([3, 4, 0, 0])
    out = layer.cos_sim(Y, dense("axis", 4), name="out")
    found = output_of(out, {"y": y, "axis": np.eye(4)[[0, 1, 0]]})
    np.testing.assert_allclose(found, [[0.6], [0.8], [0]], rtol=1e-6)


def test_a_batch_of_empty_sequences_makes_no_nan():
    x = layer.fc(STEPS, 2, bias_attr=False)
    steps = [
        layer.row_l2_norm(x),
        layer.sum_to_one_norm(x),
        layer.cos_sim(x, x),
        layer.l2_distance(x, x),
        layer.power(x, layer.fc(x, 1, bias_attr=attr.Param(initializer=-1))),
        layer.sequence_conv(x, 3, 2, padding_attr=True),
    ]
    config = parse_network(layer.sum_cost(layer.pooling(layer.concat(steps), "sum")))
    model, params = topology.compile(config), dict(parameters.create(config, seed=0))
    found = jax.jit(model.value_and_grad)(params, model.pack({"steps": [[], []]}))
    assert not any(leaf.any() for leaf in jax.tree.leaves(found))
