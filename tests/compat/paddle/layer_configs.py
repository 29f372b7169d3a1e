"""Configs for the networks of Paddle's own parser tests, by the name of the expected file."""

from oarlock.compat.paddle import trainer_config_helpers as p


def data(**sizes):
    return [p.data_layer(name.replace("__", "-"), size) for name, size in sizes.items()]


def img_layers():
    conv = p.img_conv_layer(
        p.data_layer("image", 256 * 256),
        (32, 32),
        64,
        num_channels=1,
        padding=(1, 1),
        act=p.LinearActivation(),
    )
    normalised = p.img_cmrnorm_layer(p.batch_norm_layer(conv), 32)
    p.outputs(p.img_pool_layer(conv, 32), normalised)


def layer_activations():
    (x,) = data(input=100)
    names = "Tanh Sigmoid Softmax Identity Linear Exp Relu BRelu SoftRelu STanh Abs Square"
    acts = [getattr(p, f"{name}Activation")() for name in names.split()]
    p.outputs([p.fc_layer(x, 100, act, f"layer_{at}") for at, act in enumerate(acts)])


def projections():
    x = p.embedding_layer(*data(test=100), 256)
    x = p.mixed_layer(100, p.full_matrix_projection(x))
    same = p.mixed_layer(input=p.identity_projection(p.mixed_layer(100, p.table_projection(x))))
    scaled = p.mixed_layer(input=p.dotmul_projection(same))
    context = p.mixed_layer(input=p.context_projection(scaled, 3))
    with p.mixed_layer() as product:
        product += p.dotmul_operator(a=same, b=scaled)
        product += p.scaling_projection(same)
    image, filters = data(img=1024, filter=576)
    terms = [p.full_matrix_projection(context), p.trans_full_matrix_projection(product)]
    for more in ({}, {"stride": 2, "padding": 1, "trans": True}):
        both = (
            p.conv_operator(image, filters, 3, 64, 1, **more),
            p.conv_projection(image, 3, 64, 1, **more),
        )
        terms.append(p.full_matrix_projection(p.mixed_layer(input=both)))
    extras = p.ExtraAttr(drop_rate=0.5, error_clipping_threshold=40)
    p.outputs(p.mixed_layer(100, terms, layer_attr=extras))


def shared_gru():
    shared = {
        "mixed_param_attr": p.ParamAttr("mixed_param"),
        "gru_param_attr": p.ParamAttr("gru_param"),
        "gru_bias_attr": p.ParamAttr("gru_bias", initial_mean=0, initial_std=0),
    }
    cells = [p.simple_gru(each, 200, **shared) for each in data(data_a=100, data_b=100)]
    ends, table = [p.last_seq(each) for each in cells], p.ParamAttr("softmax_param")
    scores = p.fc_layer(ends, 10, p.SoftmaxActivation(), param_attr=table, bias_attr=False)
    p.outputs(p.classification_cost(scores, *data(label=10)))


def simple_rnn_layers():
    sigmoid = p.SigmoidActivation()
    x = p.fc_layer(*data(data=200), 200, sigmoid)
    cells = [p.recurrent_layer(x, sigmoid, reverse=way) for way in (False, True)]
    for cell, parts in ((p.lstmemory, 4), (p.grumemory, 3)):
        for way in (False, True):
            wide = p.fc_layer(x, 200 * parts, p.LinearActivation(), bias_attr=False)
            cells.append(cell(wide, act=sigmoid, reverse=way))
    p.outputs([(p.last_seq, p.first_seq)[at % 2](each) for at, each in enumerate(cells)])


def test_BatchNorm3D():
    volume = p.data_layer("data3D", 360, depth=3, height=6, width=20)
    p.outputs(p.batch_norm_layer(volume, num_channels=1, img3D=True))


def test_clip_layer():
    p.outputs(p.clip_layer(*data(input=300), -10, 10))


def test_cost_layers():
    x, labels, probs, label = data(input=200, labels=5000, probs=10, xe__label=10)
    hidden = p.fc_layer(x, 4)
    costs = [
        p.ctc_layer(x, labels),
        p.warp_ctc_layer(x, labels),
        p.crf_layer(hidden, *data(crf_label=4)),
        p.rank_cost(*data(left=1, right=1, label=1)),
        p.lambda_cost(*data(list_feature=100, list_scores=1)),
        p.cross_entropy(probs, label),
        p.cross_entropy_with_selfnorm(probs, label),
        p.huber_regression_cost(x, labels),
        p.huber_classification_cost(*data(huber_probs=1, huber_label=1)),
        p.multi_binary_label_cross_entropy(probs, label),
        p.sum_cost(hidden),
        p.nce_layer(hidden, labels),
    ]
    names = "input labels crf_label left right label list_feature list_scores probs xe-label"
    p.Inputs(*names.split(), "huber_probs", "huber_label")
    p.outputs(costs)


def test_expand_layer():
    x, pattern = data(data=30, data_seq=30)
    levels = p.ExpandLevel.FROM_SEQUENCE, p.ExpandLevel.FROM_NO_SEQUENCE
    p.outputs([p.expand_layer(x, pattern, expand_level=each) for each in levels])


def test_factorization_machine():
    p.outputs(p.factorization_machine(*data(data=1024), 10))


def test_fc():
    (x,) = data(data=100)
    hidden = p.fc_layer(p.trans_layer(x), 100, bias_attr=False)
    p.inputs(x, *data(mask=100))
    p.outputs(hidden)


def test_grumemory_layer():
    acts = {"act": p.SigmoidActivation(), "gate_act": p.TanhActivation()}
    p.outputs(p.grumemory(*data(data=120), size=40, reverse=True, **acts))


def test_hsigmoid():
    p.outputs(p.hsigmoid(*data(data=100, label=10)))


def test_l2_distance_layer():
    p.outputs(p.l2_distance_layer(*data(x=128, y=128)))


def test_maxout():
    image, linear = p.data_layer("data", 2304, height=48, width=48), p.LinearActivation()
    x = p.maxout_layer(p.img_conv_layer(image, 3, 16, padding=1, act=linear), 2)
    x = p.img_conv_layer(p.img_pool_layer(x, 2, stride=2), 3, 128, padding=1, act=linear)
    blocks = p.block_expand_layer(p.maxout_layer(x, 4), 1, 6, 1, 1)
    p.outputs(p.fc_layer(blocks, 384, bias_attr=False))


def test_bilinear_interp():
    linear = p.LinearActivation()
    x = p.img_conv_layer(*data(data=2304), 3, 16, num_channels=1, padding=1, act=linear)
    x = p.img_pool_layer(p.bilinear_interp_layer(x, 64, 64), 2, stride=2)
    p.outputs(p.fc_layer(x, 384, bias_attr=False))


def test_print_layer():
    p.print_layer(x := p.data_layer("input", 100))
    p.outputs(x)


def test_spp_layer():
    p.outputs(p.spp_layer(p.data_layer("data", 3200, height=20, width=10), pyramid_height=2))


def unused_layers():
    p.outputs(p.sampling_id_layer(*data(probs=100)))


def test_multiplex_layer():
    p.outputs(p.multiplex_layer(data(index=1, data1=30, data2=30, data3=30)))


def test_ntm_layers():
    w, a, b, c, d = data(w=1, a=100, b=100, c=200, d=31)
    p.outputs(
        p.interpolation_layer([a, b], w),
        p.power_layer(a, w),
        p.scaling_layer(a, w),
        p.cos_sim(a, b),
        p.cos_sim(a, c, size=2),
        p.sum_to_one_norm_layer(a),
        p.conv_shift_layer(a, d),
        p.tensor_layer(a, b, 1000),
        p.slope_intercept_layer(a, slope=0.7, intercept=0.9),
        p.linear_comb_layer(b, c),
    )


def test_prelu_layer():
    x = p.data_layer("input", 300, height=10, width=10)
    ways = {}, {"partial_sum": 1}, {"partial_sum": 5}, {"channel_shared": True}
    for way in ways:
        p.prelu_layer(x, **way)
    p.outputs(p.prelu_layer(x, channel_shared=False))


def test_resize_layer():
    p.outputs(p.resize_layer(*data(input=300), 150))


def test_rnn_group():
    x, nested, _ = data(seq_input=100, sub_seq_input=100, label=1)
    four, three = (p.mixed_layer(size, p.full_matrix_projection(x)) for size in (400, 300))

    def named(name):
        return lambda y: p.fc_layer([y, p.memory(name, 200)], 200, name=name)

    def unnamed(y):
        previous = p.memory(None, 200)
        previous.set_input(output := p.fc_layer([y, previous], 200))
        return output

    p.outputs(
        p.last_seq(p.recurrent_group(named("rnn_forward"), x)),
        p.first_seq(p.recurrent_group(named("rnn_back"), x, reverse=True)),
        p.last_seq(p.recurrent_group(named("rnn_subseq_forward"), p.SubsequenceInput(nested))),
        p.last_seq(p.lstmemory_group(four)),
        p.last_seq(p.gru_group(three)),
        p.last_seq(p.recurrent_group(unnamed, x)),
    )


def test_row_l2_norm_layer():
    p.outputs(p.row_l2_norm_layer(*data(input=300)))


def test_sequence_pooling():
    (x,), types = data(dat_in=100), [p.MaxPooling(), p.AvgPooling(), p.SumPooling()]
    levels = p.AggregateLevel.TO_SEQUENCE, p.AggregateLevel.TO_NO_SEQUENCE
    p.outputs(
        [p.pooling_layer(x, type, agg_level=level) for type in types for level in levels],
        [p.pooling_layer(x, type, stride=5) for type in types],
        p.pooling_layer(x, p.MaxPooling(output_max_index=True)),
    )


def test_split_datasource():
    p.define_py_data_sources2("train.list", "test.list", module=["a", "b"], obj=("c", "d"))
    p.settings(batch_size=1000)
    p.outputs(data(a=10))


def util_layers():
    both = data(a=10, b=10)
    p.outputs(
        p.addto_layer(both),
        p.concat_layer(both),
        p.concat_layer([p.identity_projection(each) for each in both]),
    )
