"""Recurrent groups, the cells of their steps, attention, and layers of ids."""

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, as_paddle, dense, each_sequence, integer


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def lstm(z, c, peepholes, act=np.tanh):
    a, i, f, o = np.split(z, 4, axis=-1)
    p_i, p_f, p_o = np.split(peepholes[0], 3)
    c = act(a) * sigmoid(i + p_i * c) + c * sigmoid(f + p_f * c)
    return sigmoid(o + p_o * c) * np.tanh(c), c


def gru(x, h, weight, bias):
    n = h.shape[-1]
    of_gates = weight.ravel()[: 2 * n * n].reshape(n, 2 * n)
    of_candidate = weight.ravel()[2 * n * n :].reshape(n, n)
    x_u, x_r, x_c = np.split(x + bias[0], 3, axis=-1)
    u, r = sigmoid(x_u + h @ of_gates[:, :n]), sigmoid(x_r + h @ of_gates[:, n:])
    return (1 - u) * h + u * np.tanh(x_c + (r * h) @ of_candidate)


def fc(v, name, *inputs):
    return sum(x @ v[f"_{name}.w{at}"] for at, x in enumerate(inputs)) + v[f"_{name}.wbias"][0]


def attend(v, name, source, keys, state, scope=""):
    query = state @ v[f"_{name}_transform{scope}.w0"]
    weights = softmax(np.tanh(query + keys) @ v[f"_{name}_softmax{scope}.w0"])
    return (weights * source).sum(axis=0)


def rows(found, size=2):
    return np.array(found).reshape(-1, size)


def rnn(reverse):
    def step(x, other, row):
        h = layer.fc([x, other, row, layer.memory("h", 2, boot)], 2, "tanh", "h")
        return layer.fc([h, x], 3, "softmax", "y")

    inputs = [dense("x", 2, 1), dense("other", 1, 1), dense("row", 1)]
    boot = dense("boot", 2)
    return layer.recurrent_group(step, inputs, reverse, "out")


def rnn_reference(v, reverse):
    outputs = []
    for x, other, row, h in zip(v["x"], v["other"], v["row"], v["boot"], strict=True):
        y = np.zeros((len(x), 3))
        for t in range(len(x))[:: -1 if reverse else 1]:
            h = np.tanh(fc(v, "h@out", x[t], other[t], row, h))
            y[t] = softmax(fc(v, "y@out", h, x[t]))
        outputs.append(y)
    return outputs


def lstm_group():
    def step(x):
        h = layer.memory("h", 2, boot_bias=True, boot_bias_active_type="sigmoid")
        z = layer.fc([x, h], 8, name="z")
        h = layer.lstm_step(z, layer.memory("c", 2), name="h")
        return h, layer.get_output(h, "state", "c")

    return layer.concat(layer.recurrent_group(step, dense("x", 1, 1), name="g"), name="out")


def lstm_group_reference(v):
    def one(x):
        h, c, found = sigmoid(v["_h+delay1@g.wbias"][0]), np.zeros(2), []
        for row in x:
            h, c = lstm(fc(v, "z@g", row, h), c, v["_h@g.wbias"])
            found.append([*h, *c])
        return rows(found, 4)

    return each_sequence(one, v["x"])


def with_old_names(config):
    as_paddle(config)
    for conf in config.layers:
        if conf.type.endswith("agent"):
            conf.type = f"sequence_{conf.type}"


def decoder():
    source, keys = dense("source", 2, 1), dense("keys", 1, 1)

    def step(x, source):
        h = layer.memory("h", 2)
        context = layer.simple_attention(source, keys, h, "a")
        return layer.gru_step(layer.fc([context, x], 6, name="z"), h, name="h")

    return layer.recurrent_group(step, [dense("x", 1, 1), layer.StaticInput(source)], name="out")


def decoder_reference(v):
    def one(x, source, keys):
        h, found = np.zeros(2), []
        for row in x:
            z = fc(v, "z@out", attend(v, "a", source, keys, h, "@out"), row)
            h = gru(z, h, v["_h@out.w0"], v["_h@out.wbias"])
            found.append(h)
        return rows(found)

    return each_sequence(one, v["x"], v["source"], v["keys"])


def hierarchy():
    def sentence(words):
        before = layer.memory("last", 2)

        def word(x):
            return layer.fc([x, layer.memory("h", 2, before)], 2, "tanh", "h")

        states = layer.recurrent_group(word, words, reverse=True, name="words")
        layer.first_seq(states, "last")
        return states

    return layer.recurrent_group(sentence, dense("x", 1, 2), name="out")


def hierarchy_reference(v):
    def one(sample):
        h, found = np.zeros(2), []
        for x in sample:
            found.append(np.zeros((len(x), 2)))
            for t in reversed(range(len(x))):
                found[-1][t] = h = np.tanh(fc(v, "h@words@out", x[t], h))
        return found

    return [one(sample) for sample in v["x"]]


def remembered_sequence():
    tape = dense("tape", 2, 1)

    def step(x):
        before = layer.memory("written", 2, tape)
        return layer.fc([before, layer.expand(x, before)], 2, "tanh", "written")

    return layer.recurrent_group(step, dense("x", 1, 1), name="out")


def remembered_sequence_reference(v):
    def one(x, tape):
        return [tape := np.tanh(fc(v, "written@out", tape, row)) for row in x]

    return [one(*sample) for sample in zip(v["x"], v["tape"], strict=True)]


def previous_id():
    def step(word):
        layer.max_id(layer.embedding(word, 4, "scores"), "best")
        return layer.embedding(layer.memory("best", 4, boot_with_const_id=3), 2, "e")

    return layer.recurrent_group(step, integer("x", 5, 1), name="out")


def previous_id_reference(v):
    def one(x):
        return v["_e@out.w0"][[3, *v["_scores@out.w0"][x].argmax(axis=1)][:-1]]

    return each_sequence(one, v["x"])


def generator():
    def step(row, word):
        return layer.fc([row, word], 4, name="y")

    inputs = [layer.StaticInput(dense("x", 2)), layer.GeneratedInput(4, "words", 2)]
    return layer.embedding(layer.beam_search(step, inputs, 0, 1, 1, 5, name="g"), 2, "out")


def generator_reference(v):
    def one(x):
        ids = [0]
        while ids[-1] != 1 and len(ids) <= 5:
            ids.append(fc(v, "y@g", x, v["words"][ids[-1]]).argmax())
        return v["w0"][ids[1:]]

    return [one(x) for x in v["x"]]


CASES = [
    Case(
        "group",
        lambda: rnn(False),
        lambda v: rnn_reference(v, False),
        lengths={"x": [0, 17, 2], "other": [0, 17, 2]},
    ),
    Case("reversed group", lambda: rnn(True), lambda v: rnn_reference(v, True)),
    Case("group of an lstm, with old names", lstm_group, lstm_group_reference, edit=with_old_names),
    Case("group with attention", decoder, decoder_reference, lengths={"x": [2, 3, 0]}),
    Case(
        "group in a group",
        hierarchy,
        hierarchy_reference,
        lengths={"x": [[2, 1, 3], [], [1, 2]]},
    ),
    Case(
        "group with a memory of a sequence",
        remembered_sequence,
        remembered_sequence_reference,
        lengths={"x": [2, 3, 1]},
    ),
    Case("group with a memory of ids", previous_id, previous_id_reference),
    Case("group that generates", generator, generator_reference),
    Case(
        "lstm_step",
        lambda: layer.lstm_step(dense("z", 8), dense("c", 2), act="sigmoid", name="out"),
        lambda v: lstm(v["z"], v["c"], v["wbias"], sigmoid)[0],
    ),
    Case(
        "get_output",
        lambda: layer.get_output(
            layer.lstm_step(dense("z", 8), dense("c", 2), bias_attr=False), "state", "out"
        ),
        lambda v: lstm(v["z"], v["c"], np.zeros((1, 6)))[1],
    ),
    Case(
        "gru_step",
        lambda: layer.gru_step(dense("x", 6), dense("h", 2), name="out"),
        lambda v: gru(v["x"], v["h"], v["w0"], v["wbias"]),
    ),
    Case("max_id", lambda: layer.max_id(dense("x", 5), "out"), lambda v: v["x"].argmax(axis=1)),
    Case(
        "max_id of several",
        lambda: layer.max_id(dense("x", 5), "out", beam_size=3),
        lambda v: np.argsort(-v["x"])[:, :3],
    ),
    Case(
        "eos",
        lambda: layer.eos(integer("x", 3), 1, "out"),
        lambda v: np.array([0, 1, 0]),
        values={"x": [2, 1, 0]},
    ),
]
