"""Recurrent layers, the CRF, and the parts of a Transformer."""

import itertools

import numpy as np

from oarlock.topology import attr, data_type, layer
from tests.topology.catalogue.case import Case, as_paddle, dense, each_sequence, integer

RAGGED = {"x": [4, 0, 3]}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def relu(x):
    return np.maximum(x, 0)


def unrolled(step, x, size, reverse):
    h, c, outputs = np.zeros(size), np.zeros(size), np.zeros((len(x), size))
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        h, c = step(x[t], h, c)
        outputs[t] = h
    return outputs


def lstm(x, w, peepholes=(0, 0, 0), reverse=False, act=np.tanh, gate=sigmoid, state=np.tanh):
    def step(x, h, c):
        a, i, f, o = (x + h @ w).reshape(4, -1)
        c = act(a) * gate(i + peepholes[0] * c) + c * gate(f + peepholes[1] * c)
        return gate(o + peepholes[2] * c) * state(c), c

    return unrolled(step, x, len(w), reverse)


def gru(x, gates, candidate, reverse=False, act=np.tanh, gate=sigmoid):
    size = len(candidate)

    def step(x, h, c):
        u, r = gate(x[: 2 * size] + h @ gates).reshape(2, -1)
        return (1 - u) * h + u * act(x[2 * size :] + (r * h) @ candidate), c

    return unrolled(step, x, size, reverse)


def simple(v, x):
    return unrolled(lambda x, h, c: (np.tanh(x + v["wbias"][0] + h @ v["w0"]), c), x, 2, False)


def lstmemory(v, x, **options):
    bias = v["wbias"][0]
    return lstm(x + bias[:8], v["w0"], bias[8:].reshape(3, 2), **options)


def grumemory(v, x, **options):
    flat = v["w0"].ravel()
    return gru(x + v.get("wbias", 0), flat[:8].reshape(2, 4), flat[8:].reshape(2, 2), **options)


def projected(cell, v, x, prefix="", reverse=False):
    z, w = x @ v[f"{prefix}w0"] + v[f"{prefix}wbias"], v[f"{prefix}wh"]
    if cell == "lstm":
        return lstm(z, w, reverse=reverse)
    return gru(z, w[:, : 2 * len(w)], w[:, 2 * len(w) :], reverse)


def both_ways(cell, v, x):
    return projected(cell, v, x, "_out_fw."), projected(cell, v, x, "_out_bw.", reverse=True)


def final_outputs(forward, backward):
    return np.concatenate([forward[-1], backward[0]])


def as_one_chain(function, sample):
    """`function` of a nested sample's rows, cut into the same sub-sequences."""
    return np.split(function(np.concatenate(sample)), np.cumsum([len(s) for s in sample])[:-1])


def path_score(x, table, path):
    moves = sum(table[2 + a, b] for a, b in itertools.pairwise(path))
    return table[0, path[0]] + table[1, path[-1]] + x[range(len(x)), path].sum() + moves


def all_paths(x):
    return list(itertools.product(range(x.shape[1]), repeat=len(x)))


def crf_cost(x, table, label):
    if not len(x):
        return 0.0
    total = sum(np.exp(path_score(x, table, path)) for path in all_paths(x))
    return np.log(total) - path_score(x, table, label)


def best_path(x, table):
    return np.array(max(all_paths(x), key=lambda p: path_score(x, table, p)) if len(x) else [], int)


def attention(v, queries, keys, values, heads, causal=False):
    q = queries @ v["wq"] + v.get("bq", 0)
    k, values = keys @ v["wk"], values @ v["wv"] + v.get("bv", 0)
    mixed = np.zeros(q.shape)
    for t, head in itertools.product(range(len(q)), np.split(np.arange(q.shape[1]), heads)):
        seen = range(t + 1 if causal else len(k))
        shares = [np.exp(q[t, head] @ k[s, head] / len(head) ** 0.5) for s in seen]
        for s in seen:
            mixed[t, head] += shares[s] / sum(shares) * values[s, head]
    return mixed @ v["wo"] + v.get("wbias", 0)


def with_positions(x):
    y = x.copy()
    for t, column in np.ndindex(x.shape):
        wave = np.cos if column % 2 else np.sin
        y[t, column] += wave(t / 10000 ** ((column - column % 2) / x.shape[1]))
    return y


def normalized(x):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 0.01)


CASES = [
    Case(
        "lstmemory, reversed, with three different activations",
        lambda: layer.lstmemory(dense("x", 8, 1), "out", reverse=True, act="relu"),
        lambda v: [lstmemory(v, x, reverse=True, act=relu) for x in v["x"]],
        edit=as_paddle,
        lengths=RAGGED,
    ),
    Case(
        "grumemory runs on across sub-sequences",
        lambda: layer.grumemory(dense("x", 6, 2), name="out", act="sigmoid", gate_act="tanh"),
        lambda v: [
            as_one_chain(lambda x: grumemory(v, x, act=sigmoid, gate=np.tanh), sample)
            for sample in v["x"]
        ],
    ),
    Case(
        "recurrent, whose dropout stays out of the recurrence",
        lambda: layer.recurrent(
            dense("x", 2, 1), name="out", layer_attr=attr.Extra(drop_rate=0.25)
        ),
        lambda v: [simple(v, x) for x in v["x"]],
        in_training=lambda v: [
            simple(v, x) * kept / 0.75 for x, kept in zip(v["x"], v["kept"], strict=True)
        ],
        observe=lambda output: {"kept": [each != 0 for each in output]},
    ),
    Case(
        "lstm",
        lambda: layer.lstm(dense("x", 3, 1), 2, "out"),
        lambda v: [projected("lstm", v, x) for x in v["x"]],
        lengths={"x": [0, 11, 5]},
    ),
    Case(
        "gru of sparse steps, reversed",
        lambda: layer.gru(
            layer.data("x", data_type.sparse_float_vector(5, 1)), 2, "out", reverse=True
        ),
        lambda v: [projected("gru", v, x, reverse=True) for x in v["x"]],
    ),
    Case(
        "bidirectional_lstm",
        lambda: layer.bidirectional_lstm(dense("x", 2, 1), 1, "out"),
        lambda v: np.array([final_outputs(*both_ways("lstm", v, x)) for x in v["x"]]),
    ),
    Case(
        "bidirectional_gru of every step",
        lambda: layer.bidirectional_gru(dense("x", 2, 1), 1, "out", return_seq=True),
        lambda v: [np.hstack(both_ways("gru", v, x)) for x in v["x"]],
    ),
    Case(
        "crf, weighted",
        lambda: layer.crf(dense("x", 3, 1), integer("y", 3, 1), weight=dense("w", 1), name="out"),
        lambda v: v["w"] * [[crf_cost(x, v["w0"], y)] for x, y in zip(v["x"], v["y"], strict=True)],
        lengths={"x": [4, 0, 1], "y": [4, 0, 1]},
    ),
    Case(
        "crf_decoding",
        lambda: layer.crf_decoding(dense("x", 3, 1), name="out"),
        lambda v: [best_path(x, v["w0"]) for x in v["x"]],
        values={"w0": lambda w: 4 * w},
        lengths={"x": [6, 0, 1]},
    ),
    Case(
        "causal self-attention",
        lambda: layer.multi_head_attention(dense("x", 4, 1), num_heads=2, causal=True, name="out"),
        lambda v: [attention(v, x, x, x, 2, causal=True) for x in v["x"]],
        lengths=RAGGED,
    ),
    Case(
        "attention to other sequences, one of them empty",
        lambda: layer.multi_head_attention(
            dense("x", 3, 1), dense("k", 2, 1), dense("v", 1, 1), size=4, num_heads=2, name="out"
        ),
        lambda v: each_sequence(lambda *x: attention(v, *x, 2), v["x"], v["k"], v["v"]),
        lengths={"k": [0, 5, 2], "v": [0, 5, 2]},
    ),
    Case(
        "attention of one query a sample",
        lambda: layer.multi_head_attention(
            dense("x", 2), dense("k", 3, 1), name="out", bias_attr=False
        ),
        lambda v: np.array(
            [attention(v, x[None], k, k, 1)[0] for x, k in zip(v["x"], v["k"], strict=True)]
        ),
    ),
    Case(
        "layer_norm",
        lambda: layer.layer_norm(dense("x", 4, 1), name="out", epsilon=0.01),
        lambda v: [normalized(x) * v["w0"] + v["wbias"] for x in v["x"]],
    ),
    Case(
        "position_encoding",
        lambda: layer.position_encoding(dense("x", 5, 1), "out"),
        lambda v: [with_positions(x) for x in v["x"]],
        lengths=RAGGED,
    ),
]
