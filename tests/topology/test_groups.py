"""Recurrent groups: real configs, padding, random numbers, names and refusals."""

import jax
import numpy as np
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.topology.compiler.graph import Graph
from tests.topology.catalogue.case import conf_of, dense, integer
from tests.topology.catalogue.groups import decoder, fc, generator, gru, hierarchy, lstm, rnn

X, NESTED, ROW = dense("x", 2, 1), dense("nested", 2, 2), dense("row", 2)


def loaded(shared, name):
    config = topology.load(shared(f"corpus/paddle/protostr/{name}.protostr"))
    random = np.random.default_rng(0)
    v = {p.name: np.float32(random.normal(0, 0.1, p.dims)) for p in config.parameters}
    return config, v, random


def test_paddles_groups_compute_their_loops(shared):
    config, v, random = loaded(shared, "test_rnn_group")
    types = {
        "seq_input": data_type.dense_vector(100, 1),
        "sub_seq_input": data_type.dense_vector(100, 1),
    }
    model = topology.compile(config, types)
    xs = [random.normal(size=(count, 100)) for count in (3, 1)]
    found = jax.jit(model.forward)(v, model.pack(dict.fromkeys(types, xs)))

    def plain(name, x):
        h = np.zeros(200)
        for row in x:
            h = np.tanh(fc(v, name, row, h))
        return h

    def cells(x):
        h = c = g = np.zeros(100)
        of_lstm, of_gru = (f"@__{each}_group_0___recurrent_group" for each in ("lstm", "gru"))
        for row in x:
            z = row @ v["___mixed_0__.w0"] + h @ v[f"___lstm_group_0___input_recurrent{of_lstm}.w1"]
            h, c = lstm(z, c, v[f"___lstm_group_0__{of_lstm}.wbias"])
            weights = (v[f"___gru_group_0__{of_gru}.{slot}"] for slot in ("w0", "wbias"))
            g = gru(row @ v["___mixed_1__.w0"], g, *weights)
        return h, g

    for at, x in enumerate(xs):
        expected = [
            plain("rnn_forward@__recurrent_group_0__", x),
            plain("rnn_back@__recurrent_group_1__", x[::-1]),
            plain("rnn_subseq_forward@__recurrent_group_2__", x),
            *cells(x),
            plain("__fc_layer_0__@__recurrent_group_3__", x),
        ]
        for name, row in zip(config.output_layer_names, expected, strict=True):
            np.testing.assert_allclose(found[name][at], row, 2e-5, 1e-5, err_msg=name)


def test_paddles_shared_gru_has_one_set_of_weights_for_both_groups(shared):
    config, v, random = loaded(shared, "shared_gru")
    types = dict.fromkeys(("data_a", "data_b"), data_type.dense_vector(100, 1))
    model = topology.compile(config, {**types, "label": data_type.integer_value(10)})
    xs = [random.normal(size=(count, 100)) for count in (3, 1)]
    batch = model.pack({"data_a": xs, "data_b": xs, "label": [3, 7]})
    cost, gradients = jax.jit(model.value_and_grad)(v, batch)

    def chances(x):
        h = np.zeros(200)
        for row in x:
            h = gru(row @ v["mixed_param"], h, v["gru_param"], v["gru_bias"])
        scores = np.exp(2 * h @ v["softmax_param"])
        return scores / scores.sum()

    assert cost == pytest.approx(-np.log(chances(xs[0])[3] * chances(xs[1])[7]) / 2, rel=2e-5)
    assert all(each.any() for each in gradients.values())


@pytest.fixture(scope="module")
def logarithms():
    """A step whose gradient is NaN at zeros, and which overflows if it goes on for long."""

    def step(x):
        before = layer.memory("h", 2, ROW)
        ones = {"bias_attr": False, "param_attr": attr.Param(initializer=1)}
        logs = [layer.fc(each, 2, "log", **ones) for each in (x, layer.pooling(X))]
        return layer.addto([*logs, before], "square", "h")

    outputs = layer.pooling(layer.recurrent_group(step, X), "sum")
    config = parse_network(layer.square_error_cost(outputs, ROW))
    model = topology.compile(config)
    return model, jax.jit(model.value_and_grad), dict(parameters.create(config))


@pytest.mark.parametrize("lengths", [(2, 1), (0, 2), (0, 0)])
def test_steps_past_the_end_make_no_nan(logarithms, lengths):
    model, value_and_grad, params = logarithms
    batch = model.pack({"x": [np.full((n, 2), 2) for n in lengths], "row": np.ones((2, 2))})
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(value_and_grad(params, batch)))


def test_sequence_layers_in_a_step_see_one_sub_sequence():
    def encoder(words):
        return layer.lstm(words, 3, name="cell")

    grouped = parse_network(layer.recurrent_group(encoder, NESTED, name="g"))
    plain, random = parse_network(encoder(X)), np.random.default_rng(0)
    pool, same = parameters.create(grouped), parameters.create(plain)
    for name in pool:
        same[name.replace("@g", "")] = pool[name]
    texts = [[random.normal(size=(n, 2)) for n in counts] for counts in ([2, 0, 3], [], [1])]
    found = [each for text in infer(grouped, pool, [(each,) for each in texts]) for each in text]
    expected = infer(plain, same, [(each,) for text in texts for each in text])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 1e-6)


def test_a_cost_after_the_group_reads_the_scores_inside_it():
    def step(x):
        attrs = {"param_attr": attr.Param(initializer=[[1, 0], [0, 1]]), "bias_attr": False}
        y = layer.fc(x, 2, "softmax", "y", **attrs)
        return y, layer.memory("y", 2)

    config = parse_network(
        layer.classification_cost(layer.recurrent_group(step, X)[0], integer("label", 2, 1))
    )
    model = topology.compile(config)
    batch = model.pack({"x": [[[500, 0], [0, 300]]], "label": [[1, 0]]})
    assert jax.jit(model.value_and_grad)(dict(parameters.create(config)), batch)[0] == 800


def test_dropout_draws_a_mask_for_each_step():
    def step(x):
        return layer.dropout(x, 0.5, "kept"), layer.memory("kept", 64), layer.dropout(x, 0.5)

    model = topology.compile(
        parse_network(layer.recurrent_group(step, dense("x", 64, 1), name="g"))
    )
    batch = model.pack({"x": [np.ones((3, 64))] * 2})
    found = jax.jit(lambda key: model.forward({}, batch, training=True, key=key))(jax.random.key(0))
    kept, remembered, other = (np.array(found[name].unpack()) for name in ("g", "g_1", "g_2"))
    assert set(kept.ravel()) == {0, 2}
    assert len(np.unique(np.concatenate([kept, other]).reshape(-1, 64), axis=0)) == 12
    np.testing.assert_array_equal(remembered[:, 1:], kept[:, :-1])


def test_a_reversed_paddle_group_reads_sub_sequences_from_the_front():
    config = parse_network(layer.recurrent_group(lambda x: (x, layer.pooling(x)), NESTED, name="g"))
    config.sub_models[1].reversed = True
    sample = [[[1, 2]], [[3, 4], [5, 0]]]
    found = infer(config, parameters.create(config), [(sample,)], ["g", "g_1"])
    assert [each.tolist() for each in found["g"][0]] == sample
    assert found["g_1"][0].tolist() == [[5, 4], [1, 2]]


def test_inputs_of_different_lengths_are_refused_by_the_feeder():
    group = layer.recurrent_group(lambda a, b: layer.addto([a, layer.last_seq(b)]), [X, NESTED])
    model, row = topology.compile(parse_network(group)), [1, 2]
    with pytest.raises(
        OarlockError, match=r"'nested' of sample 0 .* length 2 where field 'x' has 1"
    ):
        model.pack({"x": [[row]], "nested": [[[row], [row]]]})
    with pytest.raises(OarlockError, match="a sub-sequence of no steps"):
        model.pack({"x": [[row]], "nested": [[[]]]})


@pytest.mark.parametrize("build", [decoder, hierarchy, generator])
def test_building_twice_gives_one_config(build):
    built = build()
    assert parse_network(built) == parse_network(built) == parse_network(build())


def test_a_table_that_a_step_reads_is_updated_whole():
    ids, table = integer("ids", 4, 1), attr.Param(name="table")
    inner = layer.recurrent_group(lambda x: layer.embedding(x, 2, param_attr=table), ids)
    outer = layer.embedding(ids, 2, param_attr=table), layer.embedding(ids, 2, "own")
    assert Graph(parse_network(inner, outer)).tables() == {"_own.w0": ["ids"]}


def test_the_summary_shows_the_layers_of_a_step():
    lines = [
        " ".join(line.split()) for line in topology.summary(parse_network(decoder())).split("\n")
    ]
    assert any(line.startswith("a_combine@out addto, tanh sequence of 1") for line in lines)


def group(step, input=X, **options):
    return layer.recurrent_group(step, input, **options)


def search(step=lambda row, word: layer.fc(word, 4), statics=(ROW,), **options):
    inputs = [*map(layer.StaticInput, statics), layer.GeneratedInput(4, "words", 2)]
    return layer.beam_search(step, inputs, **{"bos_id": 0, "eos_id": 1, "beam_size": 2, **options})


def escaping():
    inner = []
    made = group(lambda x: inner.append(layer.fc(ROW, 2)) or layer.addto([x, *inner]))
    return parse_network(made, inner)


def edited(edit, build=lambda: rnn(False)):
    config = parse_network(build())
    edit(config)
    return Graph(config)


def inner_output():
    inner = []
    config = parse_network(group(lambda x: inner.append(layer.fc(x, 2)) or inner[0], name="g"))
    return infer(config, parameters.create(config), [], inner[0])


REFUSALS = {
    "needs a sequence among its inputs": lambda: group(lambda x: x, ROW),
    "step must be a function": lambda: group(X),
    "What the step returns must be a layer": lambda: group(lambda x: None),
    "memory of 'h', but makes no layer": lambda: group(lambda x: layer.memory("h", 2)),
    "gives rows of 3 values, but its memory holds rows of 2": lambda: group(
        lambda x: layer.fc(layer.memory("h", 2), 3, name="h")
    ),
    "lengths may change": lambda: group(
        lambda x: [layer.addto(x, name="h"), layer.memory("h", 2, X)], NESTED
    ),
    "size 3, but its boot_layer 2": lambda: layer.memory("h", 3, ROW),
    "only one of boot_layer": lambda: layer.memory("h", 2, ROW, boot_bias=True),
    "depends on a step of its own group": lambda: group(
        lambda x: layer.fc(layer.memory("h", 2, x), 2, name="h")
    ),
    r"'bn' \(batch_norm\) keeps statistics": lambda: group(
        lambda x: layer.batch_norm(x, name="bn")
    ),
    "'c' .* is a cost inside": lambda: group(lambda x: layer.square_error_cost(x, x, name="c")),
    "reverse=True needs plain": lambda: group(lambda x: x, NESTED, reverse=True),
    "one row or one plain sequence": lambda: group(lambda x: NESTED),
    "sparse values into": lambda: group(
        lambda x: x, layer.data("s", data_type.sparse_binary_vector(4, 1))
    ),
    "h.delay1.* belongs inside": lambda: parse_network(layer.fc(layer.memory("h", 2), 2, name="h")),
    "fc .* belongs inside a step": escaping,
    "inside recurrent group 'g.group'": inner_output,
    "one GeneratedInput": lambda: layer.beam_search(lambda x: x, [X], 0, 1, 2),
    "needs a StaticInput": lambda: search(lambda word: layer.fc(word, 4), ()),
    "a value for each of 4 words": lambda: search(lambda row, word: word),
    "eos_id 4, but its input has only 4": lambda: search(eos_id=4),
    "num_results_per_sample": lambda: search(num_results_per_sample=3),
    "inputs of sizes 6 and 2": lambda: layer.gru_step(ROW, ROW),
    "arg_name cannot be 'state'": lambda: layer.get_output(ROW, "state"),
    "across the border": lambda: edited(
        lambda config: setattr(conf_of(config, "h@out").inputs[0], "input_layer_name", "x")
    ),
    "has no sub-model": lambda: edited(lambda config: config.ClearField("sub_models")),
    "named by no link or memory": lambda: edited(
        lambda config: config.sub_models[1].memories.pop()
    ),
    "Evaluator .* cannot be read": lambda: edited(
        lambda config: config.evaluators.add(
            name="e", type="classification_error", input_layers=["y@out", "x"]
        )
    ),
    "has beam_size 0": lambda: edited(
        lambda config: setattr(config.sub_models[1].generator, "beam_size", 0), search
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(OarlockError, match=message):
        REFUSALS[message]()
