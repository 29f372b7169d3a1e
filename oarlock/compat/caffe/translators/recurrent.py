"""The recurrent layers. Axis 0 is the steps in time, and axis 1 the streams."""

import math

from oarlock.compat.caffe.translators.shapes import cut
from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.topology import Layer, layer
from oarlock.topology.kinds.base import BIAS
from oarlock.topology.kinds.sequence.streams import CARRIED


@translates("LSTM", "RNN")
def _recurrence(site: Site) -> list[Tensor]:
    given, is_lstm = site.message.recurrent_param, site.message.type == "LSTM"
    size, exposed = (
        site.positive("num_output", given.num_output),
        (1 + is_lstm) * given.expose_hidden,
    )
    site.expect((2 + exposed, 3 + exposed), 1 + exposed)
    x, continues, *static = site.bottoms[: len(site.bottoms) - exposed]
    fits = len(x.shape) >= 2 and continues.shape == x.shape[:2]
    site.require(fits, "a first bottom of shape (steps, streams, ...), and a second of those two")
    initial = site.bottoms[len(site.bottoms) - exposed :]
    state = (1, x.shape[1], size)
    site.require(all(each.shape == state for each in initial), f"an initial state of shape {state}")
    site.require(all(each.shape[:1] == x.shape[1:2] for each in static), "a static row a stream")
    fixed = static[0].reshaped(1, *static[0].shape).node if static else None
    if is_lstm:
        pair = (initial[0].node, initial[1].node) if initial else None
        node = layer.stream_lstm(x.node, continues.node, size, static=fixed, initial=pair)
    else:
        first = initial[0].node if initial else None
        node = layer.stream_rnn(x.node, continues.node, size, static=fixed, initial=first)
    rows = 4 * size if is_lstm else size
    site.learn(node, "w0", (rows, math.prod(x.shape[2:])), given.weight_filler)
    site.learn(node, BIAS, (rows,), given.bias_filler)
    for each in static:
        site.learn(node, "w2", (rows, math.prod(each.shape[1:])), given.weight_filler)
    site.learn(node, "w1", (rows, size), given.weight_filler)
    last = [Tensor(layer.get_output(node, name), state) for name in CARRIED[:exposed]]
    if not is_lstm:
        node = layer.inner_product(node, size, act="tanh", axis=2)
        site.learn(node, "w0", (size, size), given.weight_filler)
        site.learn(node, BIAS, (size,), given.bias_filler)
    return [x.then(node), *last]


@translates("LSTMUnit")
def _lstm_unit(site: Site) -> list[Tensor]:
    site.expect(3, 2)
    before, gates, continues = site.bottoms
    streams, size = (*before.shape, 0, 0, 0)[1:3]
    shapes = [(1, streams, size), (1, streams, 4 * size), (1, streams)]
    site.require(
        [each.shape for each in site.bottoms] == shapes,
        "a cell of shape (1, streams, size), gates of (1, streams, 4 * size), and (1, streams)",
    )
    i, f, o, g = (
        layer.addto(cut(gates, 2, at * size, (at + 1) * size).node, act)
        for at, act in enumerate(("sigmoid", "sigmoid", "sigmoid", "tanh"))
    )
    kept = layer.scale_axes(
        _product(f, before.node), layer.pointwise(continues.node, "stop_gradient")
    )
    cell = layer.addto([kept, _product(i, g)])
    return [before.then(cell), before.then(_product(o, layer.addto(cell, "tanh")))]


def _product(a: Layer, b: Layer) -> Layer:
    return layer.combine([a, b], "product")
