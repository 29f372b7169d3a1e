"""Additive attention, as a few layers inside a step."""

from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.kinds.dense.arithmetic import scaling
from oarlock.topology.kinds.dense.layers import addto, fc
from oarlock.topology.kinds.sequence.pooling import expand, pooling

__all__ = ["simple_attention"]


def simple_attention(
    encoded_sequence: Layer,
    encoded_proj: Layer,
    decoder_state: Layer,
    name: str | None = None,
    *,
    transform_param_attr: Param | None = None,
    softmax_param_attr: Param | None = None,
) -> Layer:
    """The sum of the steps of `encoded_sequence`, weighted by how they suit `decoder_state`.

    The weights are the softmax over steps j of `tanh(decoder_state @ w + encoded_proj[j]) @ v`.
    `encoded_proj` is usually an fc of `encoded_sequence`, made once outside the group.
    """

    def part(suffix: str) -> str | None:
        return f"{name}_{suffix}" if name else None

    one_layer(encoded_sequence, "encoded_sequence")
    query = fc(
        one_layer(decoder_state, "decoder_state"),
        one_layer(encoded_proj, "encoded_proj").size,
        name=part("transform"),
        param_attr=transform_param_attr,
        bias_attr=False,
    )
    queries = expand(query, encoded_sequence, part("expand"))
    weights = fc(
        addto([queries, encoded_proj], "tanh", part("combine")),
        1,
        "sequence_softmax",
        part("softmax"),
        param_attr=softmax_param_attr,
        bias_attr=False,
    )
    return pooling(scaling(encoded_sequence, weights, part("scaling")), "sum", name)
