"""Configs for the networks of Paddle's book and its generation test, by the expected file."""

import math
from functools import partial

from oarlock.compat.paddle import trainer_config_helpers as p
from tests.compat.paddle.layer_configs import data

LINEAR, SOFTMAX = p.LinearActivation(), p.SoftmaxActivation()


def classify(features, classes, **attrs):
    scores = p.fc_layer(features, classes, SOFTMAX, **attrs)
    p.outputs(p.classification_cost(scores, *data(label=classes)))


def book_01_fit_a_line():
    p.outputs(p.square_error_cost(p.fc_layer(*data(x=13), 1, LINEAR), *data(y=1)))


def book_02_lenet():
    pixel, label = data(pixel=784, label=10)
    x = p.simple_img_conv_pool(pixel, 5, 20, 2, num_channel=1, pool_stride=2)
    x = p.simple_img_conv_pool(x, 5, 50, 2, pool_stride=2)
    p.outputs(p.classification_cost(p.fc_layer(x, 10, SOFTMAX), label))


def book_03_vgg():
    (x,), channels = data(image=3072), 3
    for filters, rate, count in ((64, 0.3, 1), (128, 0.4, 1), (256, 0.4, 2), *[(512, 0.4, 2)] * 2):
        x = p.img_conv_group(
            x,
            [filters] * (count + 1),
            2,
            channels,
            conv_with_batchnorm=True,
            conv_batchnorm_drop_rate=[rate] * count + [0],
            pool_stride=2,
        )
        channels = None
    x = p.fc_layer(p.dropout_layer(x, 0.5), 512, LINEAR)
    x = p.batch_norm_layer(x, layer_attr=p.ExtraAttr(drop_rate=0.5))
    classify(p.fc_layer(x, 512, LINEAR), 10)


def book_03_resnet32():
    def conv(x, filters, size, stride, act=None, channels=None):
        x = p.img_conv_layer(
            x, size, filters, None, channels, LINEAR, 1, stride, size // 2, 1, False
        )
        return p.batch_norm_layer(x, act)

    x = conv(*data(image=3072), 16, 3, 1, channels=3)
    for filters in [16] * 5 + [32] * 5 + [64] * 5:
        stride = filters // x.num_filters
        branch = conv(conv(x, filters, 3, stride), filters, 3, 1, LINEAR)
        shortcut = x if stride == 1 else conv(x, filters, 1, stride, LINEAR)
        x = p.addto_layer([branch, shortcut], p.ReluActivation())
    classify(p.img_pool_layer(x, 8, pool_type=p.AvgPooling()), 10)


def book_04_word2vec():
    *words, last = (
        p.data_layer(f"{n}w", 2073) for n in ("first", "second", "third", "fourth", "fifth")
    )
    table = p.ParamAttr("_proj", initial_std=0.001, learning_rate=1, l2_rate=0)
    x, bias = (
        p.concat_layer([p.table_projection(each, 32, table) for each in words]),
        p.ParamAttr(learning_rate=2),
    )
    weights = p.ParamAttr(initial_std=1 / 16, learning_rate=1)
    x = p.fc_layer(x, 256, p.SigmoidActivation(), None, weights, bias, p.ExtraAttr(drop_rate=0.5))
    p.outputs(p.classification_cost(p.fc_layer(x, 2073, SOFTMAX, bias_attr=bias), last))


def book_05_recommender():
    def feature(name, count, size):
        return p.fc_layer(p.embedding_layer(p.data_layer(name, count), size), size)

    ids = ("user_id", 6041, 32), ("gender_id", 2, 16), ("age_id", 7, 16), ("job_id", 21, 16)
    user = p.fc_layer([feature(*each) for each in ids], 200)
    movie = [feature("movie_id", 3953, 32), p.fc_layer(*data(category_id=18), 32)]
    movie.append(p.sequence_conv_pool(p.embedding_layer(*data(movie_title=5174), 32), 3, 32))
    p.outputs(p.square_error_cost(p.cos_sim(user, p.fc_layer(movie, 200), 5), *data(score=1)))


def book_06_text_cnn():
    x = p.embedding_layer(*data(word=5147), 128)
    classify([p.sequence_conv_pool(x, length, 128) for length in (3, 4)], 2)


def book_06_stacked_lstm():
    weights = [p.ParamAttr(learning_rate=1e-3), p.ParamAttr(initial_std=0, learning_rate=1)]
    bias, x = p.ParamAttr(initial_std=0, l2_rate=0), p.embedding_layer(*data(word=5147), 128)
    for depth in range(3):
        wide = p.fc_layer(x, 512, LINEAR, None, weights if depth else None, bias)
        x = [wide, p.lstmemory(wide, reverse=depth == 1, act=p.ReluActivation(), bias_attr=bias)]
    classify([p.pooling_layer(each) for each in x], 2, param_attr=weights, bias_attr=bias)


def book_07_srl():
    std = 1 / math.sqrt(512) / 3
    usual, zero = p.ParamAttr(initial_std=std), p.ParamAttr(initial_std=0)
    slow = partial(p.ParamAttr, initial_std=std, learning_rate=1e-3)
    still = p.ParamAttr(initial_std=0, learning_rate=1)
    word, verb = data(word_data=44068, verb_data=3162)
    context = [p.data_layer(f"ctx_{at}_data", 44068) for at in ("n2", "n1", "0", "p1", "p2")]
    (mark,) = data(mark_data=2)
    more = [p.embedding_layer(verb, 32, None, p.ParamAttr("vemb", initial_std=std))]
    more.append(p.embedding_layer(mark, 5, None, zero))
    fixed = p.ParamAttr("emb", is_static=True, initial_std=0)
    embedded = [p.embedding_layer(each, 32, None, fixed) for each in (word, *context)] + more
    terms = [p.full_matrix_projection(each, 0, usual) for each in embedded]
    acts = p.ReluActivation(), p.SigmoidActivation(), p.SigmoidActivation()
    for depth in range(8):
        wide = p.mixed_layer(512, terms, bias_attr=usual)
        cell = p.lstmemory(wide, None, None, depth % 2, *acts, zero, still)
        terms = [
            p.full_matrix_projection(wide, 0, slow()),
            p.full_matrix_projection(cell, 0, still),
        ]
    scores = p.mixed_layer(106, terms, bias_attr=usual)
    p.inputs(word, verb, context, mark, target := data(target=106)[0])
    p.outputs(p.crf_layer(scores, target, param_attr=slow("crfw")))


def translator():
    """The decoder's step, and its static inputs."""
    x = p.embedding_layer(*data(source_language_word=30000), 512)
    ways = [p.simple_gru(x, 512, reverse=way) for way in (False, True)]
    encoded = p.concat_layer(ways)
    keys = p.fc_layer(encoded, 512, LINEAR, bias_attr=False)
    boot = p.fc_layer(p.first_seq(ways[1]), 512, bias_attr=False)

    def step(encoded, keys, word):
        state = p.memory("gru_decoder", 512, boot_layer=boot)
        inputs, clip = [p.simple_attention(encoded, keys, state), word], p.ExtraAttr(100)
        x = p.fc_layer(inputs, 1536, LINEAR, bias_attr=False, layer_attr=clip)
        return p.fc_layer(p.gru_step_layer(x, state, name="gru_decoder"), 30000, SOFTMAX)

    return step, [p.StaticInput(encoded), p.StaticInput(keys)]


def book_08_nmt_train():
    (step, statics), table = translator(), p.ParamAttr("_target_language_embedding")
    word = p.embedding_layer(*data(target_language_word=30000), 512, None, table)
    scores = p.recurrent_group(step, [*statics, word], name="decoder_group")
    p.outputs(p.classification_cost(scores, *data(target_language_next_word=30000)))


def book_08_nmt_generate():
    (step, statics), word = translator(), p.GeneratedInput(30000, "_target_language_embedding", 512)
    p.outputs(p.beam_search(step, [*statics, word], 0, 1, 3, 250, "decoder_group"))


def rnn_gen(width=1, nested=False):
    number, dummy = data(sent_id=1, dummy_data_input=2)

    def step(_, word):
        x = p.mixed_layer(5, p.full_matrix_projection(word, 0, p.ParamAttr("transtable")))
        back = p.trans_full_matrix_projection(x, 0, p.ParamAttr("wordvec"))
        return p.mixed_layer(5, back, act=p.ExpActivation())

    def search(dummy):
        inputs = [p.StaticInput(dummy), p.GeneratedInput(5, "wordvec", 5)]
        return p.beam_search(step, inputs, 0, 4, width, 10, "rnn_gen")

    tokens = p.recurrent_group(search, dummy, name="rnn_gen_concat") if nested else search(dummy)
    files = "./trainer/tests/dump_text.test", number, "./trainer/tests/test_gen_dict.txt"
    p.seqtext_printer_evaluator(tokens, *files)
    p.Inputs("sent_id", "dummy_data_input")
    p.Outputs("__beam_search_predict__")


rnn_gen_nobeam = rnn_gen
rnn_gen_beam = partial(rnn_gen, 2)
rnn_gen_nest = partial(rnn_gen, nested=True)
