"""Networks that sum a sequence, weighted by how each step fits a state."""

from oarlock.base.checks import one_of
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    Name,
    SequenceSoftmaxActivation,
    SumPooling,
    TanhActivation,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import LayerOutput, named, readable, whole
from oarlock.compat.paddle.trainer_config_helpers.dense import concat_layer, fc_layer
from oarlock.compat.paddle.trainer_config_helpers.mixed import (
    full_matrix_projection,
    identity_projection,
    mixed_layer,
)
from oarlock.compat.paddle.trainer_config_helpers.sequences import expand_layer, pooling_layer
from oarlock.compat.paddle.trainer_config_helpers.small import (
    dot_prod_layer,
    scaling_layer,
    slope_intercept_layer,
)

__all__ = ["dot_product_attention", "multi_head_attention", "simple_attention"]

Layer = LayerOutput
_DOT, _ADDITIVE = "dot-product attention", "additive attention"


def _added(queries: Layer, keys: Layer, name: str, act: Act = None) -> Layer:
    terms = [identity_projection(queries), identity_projection(keys)]
    return mixed_layer(0, terms, name, act or TanhActivation())


def _weighted_sum(values: Layer, fits: Layer, attr: Attr, name: str, head: str = "") -> Layer:
    softmax = SequenceSoftmaxActivation()
    weights = fc_layer(fits, 1, softmax, f"{name}_softmax{head}", attr, bias_attr=False)
    weighted = scaling_layer(values, weights, f"{name}_scaling{head}")
    return pooling_layer(weighted, SumPooling(), f"{name}_pooling{head}")


def simple_attention(
    encoded_sequence: Layer,
    encoded_proj: Layer,
    decoder_state: Layer,
    transform_param_attr: Attr = None,
    softmax_param_attr: Attr = None,
    weight_act: Act = None,
    name: Name = None,
) -> Layer:
    """The sum of `encoded_sequence`, weighted by how each step fits `decoder_state`."""
    name, size = named("simple_attention", name), readable(encoded_proj).size
    term = full_matrix_projection(decoder_state, size, transform_param_attr)
    query = mixed_layer(size, term, f"{name}_transform")
    queries = expand_layer(query, encoded_sequence, f"{name}_expand")
    fits = _added(queries, encoded_proj, f"{name}_combine", weight_act)
    return _weighted_sum(encoded_sequence, fits, softmax_param_attr, name)


def dot_product_attention(
    encoded_sequence: Layer,
    attended_sequence: Layer,
    transformed_state: Layer,
    softmax_param_attr: Attr = None,
    name: Name = None,
) -> Layer:
    """A step's score is one learned factor times its product with the state."""
    name = named("dot_product_attention", name)
    queries = expand_layer(transformed_state, encoded_sequence, f"{name}_expand")
    fits = dot_prod_layer(queries, encoded_sequence, f"{name}_dot-product")
    return _weighted_sum(attended_sequence, fits, softmax_param_attr, name)


def multi_head_attention(
    query: Layer,
    key: Layer,
    value: Layer,
    key_proj_size: int,
    value_proj_size: int,
    head_num: int,
    attention_type: str,
    softmax_param_attr: Attr = None,
    name: Name = None,
) -> Layer:
    """The heads' sums side by side. Unlike our builder's, `query` is one row a sample."""
    name, heads = named("multi_head_attention", name), whole("head_num", head_num)
    one_of("attention_type", attention_type, (_DOT, _ADDITIVE))

    def for_all_heads(input: Layer, size: int, role: str) -> Layer:
        return mixed_layer(heads * size, full_matrix_projection(input), f"{name}_{role}_proj")

    wide = [
        expand_layer(for_all_heads(query, key_proj_size, "query"), key),
        for_all_heads(key, key_proj_size, "key"),
        for_all_heads(value, value_proj_size, "value"),
    ]
    sums = []
    for at in range(heads):
        queries, keys, values = (
            mixed_layer(each.size // heads, identity_projection(each, at * each.size // heads))
            for each in wide
        )
        if attention_type == _DOT:
            product = dot_prod_layer(queries, keys, f"{name}_dot-product_{at}")
            fits = slope_intercept_layer(
                product, f"{name}_dot-product_scaling_{at}", slope=keys.size**-0.5
            )
        else:
            fits = _added(queries, keys, f"{name}_combine_{at}")
        sums.append(_weighted_sum(values, fits, softmax_param_attr, name, f"_{at}"))
    return concat_layer(sums)
