"""Generators: Paddle's own results, and the rules of both beam searches."""

from itertools import pairwise, product

import jax
import numpy as np
import pytest

from oarlock import infer, parameters, topology
from oarlock.topology import Hypothesis, attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.topology.catalogue.case import dense, integer
from tests.topology.catalogue.groups import attend, fc, softmax

WORDS, END = 5, 1


def generated_by_paddles_weights(shared, setting, samples, nesting=0):
    folder = shared("corpus/paddle")
    config = topology.load(folder / f"parsed/rnn_gen_{setting}.protostr")
    pool = parameters.create(config)
    for name in pool:
        pool[name] = np.fromfile(folder / "rnn_gen/t1" / name, "<f4", offset=16).reshape(5, 5)
    types = {
        "sent_id": data_type.integer_value(15),
        "dummy_data_input": data_type.dense_vector(2, nesting),
    }
    found = infer(config, pool, [{"dummy_data_input": each} for each in samples], data_types=types)
    return found, list(map(float, (folder / f"rnn_gen/r1.test.{setting}").read_text().split()))


def test_greedy_search_gives_paddles_file(shared):
    found, expected = generated_by_paddles_weights(shared, "nobeam", np.zeros((15, 2)))
    assert [n for at, (best,) in enumerate(found) for n in (at, *best.tokens)] == expected


def test_beam_search_gives_paddles_file(shared):
    found, expected = generated_by_paddles_weights(shared, "beam", np.zeros((15, 2)))
    printed = []
    for at, hypotheses in enumerate(found):
        printed.append(at)
        for rank, (tokens, score) in enumerate(hypotheses):
            printed += [rank, score, *tokens]
    assert printed == pytest.approx(expected, abs=1e-6)


def test_a_generator_inside_a_group_gives_paddles_file(shared):
    (found,), expected = generated_by_paddles_weights(shared, "nest", [[[[0, 0]]] * 15], nesting=2)
    assert [0, *(token for (best,) in found for token in best.tokens)] == expected


def step(source, word):
    h = layer.memory("h", 3, layer.last_seq(source, "boot"))
    h = layer.fc([layer.simple_attention(source, source, h, "a"), word, h], 3, "tanh", "h")
    return layer.fc(h, WORDS, "softmax", "y")


def generator(source, beam, longest):
    inputs = [layer.StaticInput(source), layer.GeneratedInput(WORDS, "words", 2)]
    return layer.beam_search(step, inputs, 0, END, beam, longest, name="g")


def plain_search(v, source, beam, longest, results, log=True, paddle=False):
    """The hypotheses, or None if two paths were too close for float32 to tell their order."""
    live, finished, floor = [(0.0, [], source[-1])], [], 0.0
    while True:
        others = []
        for score, tokens, h in live:
            context = attend(v, "a", source, source, h, "@g")
            h = np.tanh(fc(v, "h@g", context, v["words"][[0, *tokens][-1]], h))
            chances = softmax(fc(v, "y@g", h))
            for word in np.argsort(-chances)[:beam].tolist():
                longer = score + (np.log(chances[word]) if log else chances[word])
                ends = word == END or len(tokens) + 1 == longest
                (finished if ends else others).append((longer, [*tokens, word], h))
        for paths, kept in ((others, beam), (finished, results)):
            if (np.diff(sorted(-path[0] for path in paths)[: kept + 1]) < 1e-5).any():
                return None
        if not others:
            break
        live = sorted(others, key=lambda path: -path[0])[:beam]
        if not paddle:
            continue
        finished = [path for path in finished if path[0] >= live[-1][0]]
        floor = min([floor, *(path[0] for path in finished)])
        if len(finished) >= beam and floor >= live[0][0]:
            break
    return [path[1::-1] for path in sorted(finished, key=lambda path: -path[0])[:results]]


def random_weights(config, random):
    return {each.name: np.float32(random.normal(size=each.dims)) for each in config.parameters}


def assert_same(found, expected):
    assert [each.tokens for each in found] == [tokens for tokens, _ in expected]
    assert [each.score for each in found] == pytest.approx([s for _, s in expected], abs=2e-5)


@pytest.mark.parametrize(
    ("beam", "longest", "results", "log", "paddle"),
    [
        (1, 6, 1, True, False),
        pytest.param(3, 9, 2, True, False, marks=pytest.mark.slow),
        pytest.param(3, 9, 8, True, True, marks=pytest.mark.slow),
        (7, 4, 5, True, True),
        pytest.param(2, 5, 2, False, True, marks=pytest.mark.slow),
    ],
)
def test_search_follows_the_rules_on_random_models(beam, longest, results, log, paddle):
    config = parse_network(generator(dense("source", 3, 1), beam, longest))
    # Only more results than the beam holds can show at which step a search stopped.
    config.sub_models[1].generator.num_results_per_sample = results
    config.sub_models[1].generator.log_prob = log
    if paddle:
        config.sub_models[1].generator.ClearField("keeps_best_finished")
    model = topology.compile(config)
    forward, lengths = jax.jit(model.forward), []
    for seed in range(25):
        random = np.random.default_rng(seed)
        params = random_weights(config, random)
        sources = [np.float32(random.normal(size=(count, 3))) for count in (2, 5, 1, 3)]
        found = forward(params, model.pack({"source": sources}))["g"].unpack()
        for hypotheses, source in zip(found, sources, strict=True):
            expected = plain_search(params, np.float64(source), beam, longest, results, log, paddle)
            if expected is not None:
                assert_same(hypotheses, expected)
                lengths.append(len(hypotheses[0].tokens))
    assert len(lengths) >= 90
    assert {1, longest} <= set(lengths) or not (log and paddle)


@pytest.mark.parametrize(
    "results", [5, *(pytest.param(each, marks=pytest.mark.slow) for each in (1, 40))]
)
def test_a_beam_with_room_for_every_path_gives_the_likeliest_of_all(results):
    """Each sample is a Markov chain of its own, as a flat table of [last word, next word]."""
    words, longest = 3, 4

    def follow(table, word):
        return layer.sum_to_one_norm(layer.linear_comb(word, table))

    inputs = [
        layer.StaticInput(dense("table", words**2)),
        layer.GeneratedInput(words, "eye", words),
    ]
    model = topology.compile(
        parse_network(layer.beam_search(follow, inputs, 0, END, 40, longest, results, "g"))
    )
    tables = np.random.default_rng(0).dirichlet(np.ones(words), (200, words))
    batch = {"table": np.float32(tables.reshape(200, -1))}
    found = jax.jit(model.forward)({"eye": np.eye(words)}, batch)["g"].unpack()
    sentences = [
        tokens
        for length in range(1, longest + 1)
        for tokens in product(range(words), repeat=length)
        if END not in tokens[:-1] and (tokens[-1] == END or length == longest)
    ]
    for hypotheses, table in zip(found, tables, strict=True):
        scores = {each: np.log(table[(0, *each[:-1]), each]).sum() for each in sentences}
        best = sorted(scores.values(), reverse=True)[:results]
        assert len({tuple(each.tokens) for each in hypotheses}) == len(best)
        np.testing.assert_allclose([each.score for each in hypotheses], best, atol=2e-5)
        np.testing.assert_allclose([scores[tuple(e.tokens)] for e in hypotheses], best, atol=2e-5)


@pytest.mark.parametrize(
    "finish",
    [
        lambda scores: layer.dropout(scores, 0.5),
        lambda scores: layer.custom(lambda p, x: jax.nn.softmax(p * x), scores, np.ones((1, 1))),
    ],
    ids=["scores-after-dropout", "function-with-softmax"],
)
def test_a_step_gets_exactly_one_softmax(finish):
    def step(cue, word):
        return finish(layer.fc(cue, 2, param_attr=attr.Param(initializer=np.eye(2))))

    inputs = [layer.StaticInput(dense("cue", 2)), layer.GeneratedInput(2, "words", 1)]
    model = parse_network(layer.beam_search(step, inputs, 0, END, 2, 1))
    (found,) = infer(model, parameters.create(model), [{"cue": np.log([2, 6])}])
    assert_same(found, [([1], np.log(0.75)), ([0], np.log(0.25))])


def test_each_sub_sequence_gets_its_own_beams():
    def sentence(words):
        return generator(words, 2, 4)

    config = parse_network(layer.recurrent_group(sentence, dense("text", 3, 2), name="outer"))
    random = np.random.default_rng(0)
    pool, params = parameters.create(config), random_weights(config, random)
    for name, value in params.items():
        pool[name] = value
    v = {name.replace("@outer", ""): value for name, value in params.items()}
    texts = [[random.normal(size=(n, 3)) for n in counts] for counts in ([2, 1], [], [3, 1, 2])]
    for found, text in zip(infer(config, pool, [(each,) for each in texts]), texts, strict=True):
        for hypotheses, words in zip(found, text, strict=True):
            assert_same(hypotheses, plain_search(v, words, 2, 4, 2))


def test_layers_after_the_choice_and_remembered_sequences_follow_their_paths():
    def write(word):
        before = layer.memory("written", 2, dense("tape", 2, 1))
        written = layer.fc([before, layer.expand(word, before)], 2, "tanh", "written")
        return layer.fc(layer.pooling(written, "sum"), WORDS, "softmax", "y")

    words = layer.GeneratedInput(WORDS, "words", 2)
    config = parse_network(layer.beam_search(write, words, 0, END, 3, 4, name="g"))
    # A loaded config may remember the word through layers that read it.
    config.layers.add(name="copy", type="maxid", inputs=[{"input_layer_name": "one_hot"}])
    projection = {"type": "table", "name": "t", "input_size": WORDS, "output_size": WORDS}
    reads = {"input_layer_name": "__word__@g", "input_parameter_name": "eye"}
    config.layers.add(
        name="one_hot", type="mixed", size=WORDS, inputs=[{**reads, "proj_conf": projection}]
    )
    config.parameters.add(name="eye", size=WORDS**2, dims=[WORDS, WORDS])
    config.sub_models[1].layer_names.extend(["copy", "one_hot"])
    (memory,) = (m for m in config.sub_models[1].memories if m.layer_name == "__word__@g")
    memory.layer_name = "copy"

    random = np.random.default_rng(0)
    v = {**random_weights(config, random), "eye": np.eye(WORDS)}
    tapes = [random.normal(size=(count, 2)) for count in (3, 1, 2)]
    model = topology.compile(config)
    found = jax.jit(model.forward)(v, model.pack({"tape": tapes}))["g"].unpack()
    for hypotheses, first in zip(found, tapes, strict=True):
        assert hypotheses
        for tokens, score in hypotheses:
            tape, total = first, 0
            for before, word in pairwise([0, *tokens]):
                tape = np.tanh(fc(v, "written@g", tape, v["words"][before]))
                total += np.log(softmax(fc(v, "y@g", tape.sum(axis=0)))[word])
            assert score == pytest.approx(total, abs=2e-5)


def test_impossible_words_are_dropped_and_a_nan_shows_in_its_own_sample():
    inputs = [layer.StaticInput(dense("p", 3)), layer.GeneratedInput(3, "words", 1)]
    config = parse_network(layer.beam_search(lambda p, word: p, inputs, 0, 1, 2, 3))
    samples = {"p": np.float32([[0, 1, 0], [0, np.nan, 1], [0, 0, 0]])}
    (beams,) = topology.compile(config).forward(dict(parameters.create(config)), samples).values()
    certain, (broken,), nothing = beams.unpack()
    assert (certain, nothing) == ([Hypothesis([1], 0.0)], [])
    assert np.isnan(broken.score)
    assert broken.tokens == [-2]


def test_a_generator_says_what_the_same_step_was_trained_to_say():
    def decode(cue, word):
        return layer.fc(layer.fc([cue, word, layer.memory("h", 12)], 12, "tanh", "h"), WORDS)

    def cue():
        return layer.StaticInput(dense("cue", 2))

    words = layer.embedding(integer("before", WORDS, 1), 4, param_attr=attr.Param(name="words"))
    scores = layer.recurrent_group(decode, [cue(), words])
    training = parse_network(layer.classification_cost(scores, integer("next", WORDS, 1)))
    inputs = [cue(), layer.GeneratedInput(WORDS, "words", 4)]
    generating = parse_network(layer.beam_search(decode, inputs, 0, END, 2, 8))
    assert {p.name for p in training.parameters} == {p.name for p in generating.parameters}

    said = {(1, 0): [2, 2, 3, END], (0, 1): [4, END]}
    samples = [{"cue": cue, "before": [0, *ids[:-1]], "next": ids} for cue, ids in said.items()]
    pool = parameters.create(training)
    SGDTrainer(optimizer.Adam(0.05)).train(lambda: samples * 60, training, pool, batch_size=2)
    found = infer(generating, pool, [(cue,) for cue in said])
    assert [hypotheses[0].tokens for hypotheses in found] == list(said.values())
    assert all(-0.1 < hypotheses[0].score < 0 for hypotheses in found)


@pytest.mark.slow
def test_the_books_translator_trains_and_generates(shared):
    folder = shared("corpus/paddle/parsed")
    training = topology.load(folder / "book_08_nmt_train.protostr")
    types = dict.fromkeys(training.input_layer_names, data_type.integer_value_sequence(30000))
    samples = [([5, 6, 7], [0, 8, 9], [8, 9, 1]), ([10, 11], [0, 12], [12, 1])]
    pool, costs = parameters.create(training), []
    SGDTrainer(optimizer.Momentum(0.5)).train(
        lambda: samples * 3,
        training,
        pool,
        batch_size=2,
        data_types=types,
        event_handler=lambda event: isinstance(event, EndIteration) and costs.append(event.cost),
    )
    assert costs[0] == pytest.approx(2.5 * np.log(30000), rel=1e-2)
    assert costs[2] < costs[1] < costs[0]

    generating = topology.load(folder / "book_08_nmt_generate.protostr")
    generating.sub_models[-1].generator.max_num_frames = 6
    for hypotheses in infer(generating, pool, [each[:1] for each in samples], data_types=types):
        scores = [each.score for each in hypotheses]
        assert len(scores) == 3
        assert 0 > scores[0] >= scores[1] >= scores[2]
        assert set(hypotheses[0].tokens) <= {1, 8, 9, 12}
