"""What PaddlePaddle 0.11 itself can run, of all that a ModelConfig may hold."""

from oarlock.proto.model_config_pb2 import ModelConfig

_LAYERS = """addto agent average batch_norm bilinear_interp blockexpand clip concat concat2 conv3d
    conv_shift convex_comb cos cos_vm crf crf_decoding cross_entropy_over_beam ctc cudnn_batch_norm
    cudnn_conv cudnn_convt data deconv3d detection_output dot_prod eos_id exconv exconvt expand
    factorization_machine fc featmap_expand gated_recurrent gather_agent get_output gru_step
    hsigmoid huber huber_classification huber_regression interpolation kmax_seq_score l2_distance
    lambda_cost lstm_step lstmemory max maxid maxout mixed multi-class-cross-entropy
    multi_binary_label_cross_entropy multi_class_cross_entropy_with_selfnorm multibox_loss multiplex
    nce norm out_prod pad pool pool3d power prelu print rank-cost recurrent recurrent_layer_group
    resize roi_pool row_conv row_l2_norm sampling_id scale_shift scale_sub_region scaling
    scatter_agent selective_fc seq_slice seqconcat seqlastins seqreshape sequence_agent
    sequence_gather_agent sequence_scatter_agent slope_intercept smooth_l1
    soft_binary_class_cross_entropy spp square_error sub_nested_seq sum_cost sum_to_one_norm tensor
    trans warp_ctc"""
_RARE_LAYERS = """crop data_norm gru_step_naive mdlstmemory priorbox rotate subseq switch_order
    mkldnn_addto mkldnn_batch_norm mkldnn_concat mkldnn_conv mkldnn_fc mkldnn_pool"""
_ACTIVATIONS = """abs brelu exponential linear log reciprocal relu sequence_softmax sigmoid softmax
    softrelu softsign sqrt square stanh tanh"""

LAYERS = frozenset(_LAYERS.split())


def foreign_part(model: ModelConfig) -> str | None:
    """What Paddle would abort on or compute differently, since it skips our own fields."""
    for conf in model.layers:
        if conf.type not in LAYERS and conf.type not in _RARE_LAYERS.split():
            return f"layer {conf.name!r} has the type {conf.type!r}, which Paddle lacks"
        for name in (conf.active_type, conf.active_gate_type, conf.active_state_type):
            if name and name not in _ACTIVATIONS.split():
                return f"layer {conf.name!r} has the activation {name!r}, which Paddle lacks"
        if conf.inverted_dropout and conf.drop_rate:
            return f"Paddle would scale layer {conf.name!r} by 1 - drop_rate, unlike oarlock"
        if conf.from_logits:
            return f"Paddle would take the raw scores of cost {conf.name!r} for probabilities"
    return None
