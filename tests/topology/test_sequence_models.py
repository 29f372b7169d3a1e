"""Recurrent layers, the CRF and attention: crowded batches, faults, starts and real configs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from oarlock import infer, parameters, topology
from oarlock.backend.cpu.rows import rows_or_zeros
from oarlock.base.errors import ArgumentError, ConfigError, DataError
from oarlock.topology import attr, data_type, evaluator, layer, parse_network
from oarlock.topology.inputs.ragged import Level, Packed
from oarlock.topology.kinds.sequence.recurrence import schedule, walk
from oarlock.trainer import EndPass, SGDTrainer, optimizer
from tests.topology.catalogue import cells
from tests.topology.catalogue.case import conf_of, dense, integer


@pytest.mark.parametrize(("backend", "reverse"), [("cpu", False), ("cpu", True), ("gpu", True)])
def test_a_schedule_visits_each_sequence_in_order_in_one_lane(backend, reverse, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    plan_of = jax.jit(lambda level: schedule(level, reverse=reverse))
    random = np.random.default_rng(0)
    tight = [[0] * 40, [16] * 15 + [0] * 25, [6] * 40, [15] * 16 + [0] * 24]
    for lengths in [*tight, *(random.permutation(np.arange(40) % 13) for _ in range(20))]:
        lengths = np.int32(lengths)
        rows, before, turns, _ = jax.device_get(plan_of(Level(lengths, 240, 16)))
        assert rows.shape[1] == (15 if backend == "cpu" else 40)
        assert sorted(rows[:turns][rows[:turns] < 240]) == list(range(lengths.sum()))
        assert turns == 0 or (rows[turns - 1] < 240).any()
        for end, length in zip(lengths.cumsum()[lengths > 0], lengths[lengths > 0], strict=True):
            own = list(range(end - length, end))[:: -1 if reverse else 1]
            ((turn, lane),) = np.argwhere(rows == own[0])
            assert list(rows[turn : turn + length, lane]) == own
            assert list(before[own]) == [240, *own[:-1]]


def test_shared_lanes_give_the_gradients_of_a_plain_padded_scan():
    random = np.random.default_rng(0)
    level = Level(np.int32(random.integers(12, size=30)), 192, 16)
    x, gates, candidate, gain, cotangent = (
        random.standard_normal(shape, np.float32) / 2
        for shape in [(192, 6), (3, 3), (3, 3), (1, 3), (192, 3)]
    )

    def step(x, state, mix, gain):
        return (jnp.tanh(mix(jax.nn.sigmoid(mix(state[0])) * state[0])) * gain + state[0] / 2,)

    def ours(x, gates, candidate, gain):
        return walk(step, [3], schedule(level, reverse=True), x, [gates, candidate], gain)[0]

    def plain(x, gates, candidate, gain):
        def turn(h, x):
            reset = jax.nn.sigmoid(x[:, :3] + h @ gates)
            return (jnp.tanh(x[:, 3:] + (reset * h) @ candidate) * gain + h / 2,) * 2

        steps = level.to_padded(x, reverse=True).swapaxes(0, 1)
        padded = jax.lax.scan(turn, jnp.zeros((30, 3)), steps)[1].swapaxes(0, 1)
        return jnp.where(level.valid[:, None], level.from_padded(padded, reverse=True), 0)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, x, gates, candidate, gain)
        return y, *pull_back(cotangent)

    found, wanted = jax.jit(lambda: (with_gradients(ours), with_gradients(plain)))()
    for each, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(each, other, rtol=2e-5, atol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, np.int32, jnp.bfloat16])
def test_picked_rows_equal_numpys_also_when_mapped(dtype):
    arrays = np.arange(2 * 5 * 300).reshape(2, 5, 300).astype(dtype)
    numbers = np.int32([[4, 5, 0, 0], [5, 2, 3, 9]])
    padded = np.concatenate([arrays, np.zeros_like(arrays)], axis=1)
    found = jax.jit(rows_or_zeros)([arrays[0], arrays[1, :, :1]], numbers[0])
    np.testing.assert_array_equal(found[0], padded[0, numbers[0]], strict=True)
    np.testing.assert_array_equal(found[1], padded[1, numbers[0], :1], strict=True)
    mapped = jax.jit(jax.vmap(jax.vmap(rows_or_zeros, (None, 0)), (0, None)))(arrays, numbers)
    np.testing.assert_array_equal(mapped, padded[:, numbers], strict=True)


@pytest.mark.optimized
def test_an_lstms_gradient_can_be_mapped_and_differentiated_again():
    level = Level(np.int32([3, 0, 2, 1]), 8, 4)
    x = layer.data("x", data_type.dense_vector_sequence(2))
    config = parse_network(layer.lstm(x, 3, "out"))
    model, params = topology.compile(config), dict(parameters.create(config))
    xs = np.random.default_rng(0).standard_normal((2, 8, 2), np.float32)

    @jax.jit
    @jax.grad
    def gradient(x):
        return jnp.square(model.forward(params, {"x": Packed(x, (level,))})["out"].data[:6]).sum()

    mapped = jax.jit(jax.vmap(gradient))(xs)
    np.testing.assert_allclose(mapped, [gradient(each) for each in xs], rtol=1e-5, atol=1e-7)
    differences = (gradient(xs[0] + 0.01 * xs[1]) - gradient(xs[0] - 0.01 * xs[1])) / 0.02
    np.testing.assert_allclose(jax.jvp(gradient, (xs[0],), (xs[1],))[1], differences, atol=1e-4)


@pytest.mark.optimized
@pytest.mark.slow
def test_an_lstms_hessian_equals_the_differences_of_its_gradient():
    x = layer.data("x", data_type.dense_vector_sequence(2))
    config = parse_network(layer.pooling(layer.lstm(x, 2), "sum", name="out"))
    model = topology.compile(config)
    start, unravel = ravel_pytree(dict(parameters.create(config)))
    batch = model.pack({"x": [np.ones((3, 2)), -np.ones((1, 2))]})

    def total(weights):
        return model.forward(unravel(weights), batch)["out"].sum()

    gradient = jax.jit(jax.grad(total))
    steps = 0.003 * np.eye(len(start), dtype=np.float32)
    differences = [(gradient(start + step) - gradient(start - step)) / 0.006 for step in steps]
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(start), differences, atol=2e-4)


def test_a_nan_stays_in_its_own_sample():
    x = dense("x", 2, 1)
    outputs = [
        layer.recurrent(x, name="cell"),
        layer.multi_head_attention(x, name="heard"),
        layer.crf_decoding(x, name="path"),
    ]
    config = parse_network(outputs)
    model, params = topology.compile(config), dict(parameters.create(config))
    batch = model.pack({"x": [np.ones((length, 2)) for length in (9, 3, 3, 2, 2, 2, 1, 1)]})
    rows = batch["x"].data.copy()
    rows[1] = np.nan

    def total(data):
        found = model.forward(params, {"x": Packed(data, batch["x"].levels)})
        return (found["cell"].data ** 2 + found["heard"].data ** 2)[:23].sum(), found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(rows)
    assert np.isfinite(gradient[9:]).all()
    for name in ("cell", "heard"):
        assert [np.isnan(each).any() for each in found[name].unpack()] == [True] + [False] * 7
    first, *others = found["path"].unpack()
    assert (first == -2).all() and (np.concatenate(others) >= 0).all()


def tagger(nesting=1):
    x, y, shared = dense("x", 3, nesting), integer("y", 3, nesting), attr.Param(name="chain")
    wrong = layer.crf_decoding(x, label=y, param_attr=shared, name="wrong")
    cost = layer.crf(x, y, param_attr=shared, name="cost")
    metrics = evaluator.sum(wrong, name="error"), evaluator.chunk(wrong, y, "IOB", 1, name="chunk")
    return parse_network(cost, wrong, metrics)


def test_decoding_with_a_label_marks_wrong_steps_and_still_gives_evaluators_the_path():
    config = tagger()
    pool = parameters.create(config)
    pool["chain"] = np.zeros((5, 3))
    samples = [
        {"x": np.eye(3)[[0, 1, 2, 0]], "y": [0, 1, 2, 2]},
        {"x": np.zeros((1, 3)), "y": [0]},  # A tie goes to the lowest class.
    ]
    marks = infer(config, pool, samples, "wrong")
    assert [each.tolist() for each in marks] == [[[0], [0], [0], [1]], [[0]]]
    metrics = SGDTrainer(optimizer.Adam()).test(samples, config, pool).metrics
    assert metrics["error"] == pytest.approx(1 / 5)
    assert (metrics["chunk.precision"], metrics["chunk.recall"]) == pytest.approx((2 / 3, 1))
    assert conf_of(config, "wrong").size == conf_of(config, "cost").size == 3


def test_a_nested_sample_is_one_chain_and_a_label_out_of_range_gives_nan():
    random = np.random.default_rng(0)
    x, table = random.standard_normal((5, 3), np.float32), random.standard_normal((5, 3))
    model, y = topology.compile(tagger(2)), [0, 2, 1, 1, 0]
    batch = model.pack({"x": [[x[:2], x[2:]]] * 2, "y": [[y[:2], y[2:]]] * 2})
    batch["y"].data[9] = 3
    found = jax.jit(model.forward)({"chain": table}, batch)
    np.testing.assert_allclose(found["cost"], [[cells.crf_cost(x, table, y)], [np.nan]], 2e-5)
    good, bad = (np.concatenate(each)[:, 0] for each in found["wrong"].unpack())
    assert list(good) == list(cells.best_path(x, table) != y)
    assert np.isnan(bad[-1])


def test_a_long_chain_with_large_scores_keeps_its_small_cost():
    config = parse_network(layer.crf(dense("x", 2, 1), integer("y", 2, 1), name="cost"))
    model, y = topology.compile(config), np.arange(1000) % 2
    batch = model.pack({"x": [np.eye(2)[y] * 5 + 20], "y": [y]})
    cost = jax.jit(model.forward)({"_cost.w0": np.zeros((4, 2))}, batch)["cost"]
    np.testing.assert_allclose(cost, [[1000 * np.log1p(np.exp(-5))]], rtol=3e-4)


def test_parameters_have_findable_names_and_the_forget_gate_starts_open():
    x = dense("x", 3, 1)
    given = {"param_attr": attr.Param(name="in"), "bias_attr": attr.Param(l2_rate=0.1)}
    pool = parameters.create(
        parse_network(
            layer.lstm(x, 2, "a"),
            layer.lstm(x, 1, "b", bidirectional=True, **given),
            layer.lstm(x, 1, "c", bias_attr=attr.Param(initial_mean=3)),
            layer.gru(x, 2, "d", bias_attr=False),
        )
    )
    assert " ".join(pool) == (
        "_a.w0 _a.wh _a.wbias in_fw _b_fw.wh _b_fw.wbias in_bw _b_bw.wh _b_bw.wbias "
        "_c.w0 _c.wh _c.wbias _d.w0 _d.wh"
    )
    assert pool["_a.wbias"].tolist() == [[0, 0, 0, 0, 1, 1, 0, 0]]
    assert pool["_b_bw.wbias"].tolist() == [[0, 0, 1, 0]]
    assert pool["_c.wbias"].tolist() == [[3, 3, 3, 3]]


def steps(size=4, nesting=1):
    return dense("x", size, nesting)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: layer.lstm(steps(nesting=0), 2), "needs a sequence"),
        (lambda: layer.gru(integer("x", 5, 1), 2), "layer.embedding"),
        (lambda: layer.gru(steps(), 0), "size must be"),
        (lambda: layer.lstm(steps(), 2, reverse=True, bidirectional=True), "both ways"),
        (lambda: layer.lstm(steps(), 2, bias_attr=1.0), "bias_attr must be"),
        (lambda: layer.bidirectional_gru([steps()], 2), "must be a layer"),
        (lambda: layer.lstmemory(steps(6)), "needs 4 input value.* has 6"),
        (lambda: layer.grumemory(steps(6), 3), "9 in all"),
        (lambda: layer.lstmemory(steps(), bias_attr=False), "peepholes"),
        (lambda: layer.lstmemory(steps(), act="gelu"), "cannot have the activation 'gelu'"),
        (lambda: layer.grumemory(steps(3), gate_act="softmax"), "gate_act cannot be"),
        (lambda: layer.crf(steps(), integer("y", 3, 1)), r"must be integer_value\(4\)"),
        (lambda: layer.crf(steps(), integer("y", 4)), "needs a sequence"),
        (lambda: layer.crf(steps(), integer("y", 4, 1), weight=steps(1)), "one row a sample"),
        (lambda: layer.crf("x", integer("y", 4, 1)), "must be a layer"),
        (lambda: layer.crf_decoding(steps(), 3), "has size 3"),
        (lambda: layer.multi_head_attention(steps(), num_heads=3), "multiple of its num_heads"),
        (lambda: layer.multi_head_attention(steps(nesting=2)), "is a nested sequence"),
        (lambda: layer.multi_head_attention(dense("q", 4), steps(), causal=True), "a sequence"),
        (lambda: layer.multi_head_attention(steps(), param_attr=attr.Param("w")), "four matrices"),
        (lambda: layer.multi_head_attention(steps(), param_attr={"w": attr.Param()}), "no param"),
        (lambda: layer.layer_norm(steps(), epsilon=0), "epsilon must be"),
        (lambda: layer.position_encoding(steps(nesting=0)), "needs a sequence"),
    ],
)
def test_builders_refuse_what_cannot_run(build, complaint):
    with pytest.raises((ArgumentError, ConfigError), match=complaint):
        build()


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: layer.crf(steps(), integer("y", 4, 1)), "pairs them step by step"),
        (lambda: layer.bidirectional_lstm(dense("y", 1, 1), 2), "no steps"),
    ],
)
def test_lengths_without_a_meaning_are_refused(build, complaint):
    config = parse_network(build())
    columns = {"x": [np.ones((2, 4))], "y": [[]]}
    with pytest.raises(DataError, match=complaint):
        topology.compile(config).pack({name: columns[name] for name in config.input_layer_names})


def test_paddles_own_cells_load_with_their_layouts(shared):
    config = topology.load(shared("corpus/paddle/protostr/simple_rnn_layers.protostr"))
    types = {"data": data_type.dense_vector_sequence(200)}
    model, params = topology.compile(config, types), dict(parameters.create(config))
    batch = model.pack({"data": [np.random.default_rng(0).standard_normal((4, 200))]})
    sources = {conf.name: conf.inputs[0].input_layer_name for conf in config.layers[1:]}
    lstm, gru = "__lstmemory_1__", "__gru_1__"
    names = [lstm, gru, sources[lstm], sources[gru]]
    found = jax.jit(lambda *given: model.forward(*given, outputs=names))(params, batch)
    rows = {name: np.float64(each.unpack()[0]) for name, each in found.items()}
    options = {"reverse": True, "act": cells.sigmoid}
    wanted = cells.lstm(rows[sources[lstm]], params[f"_{lstm}.w0"].reshape(200, 800), **options)
    np.testing.assert_allclose(rows[lstm], wanted, rtol=2e-5, atol=1e-5)
    gates, candidate = np.split(params[f"_{gru}.w0"].ravel(), [80000])
    matrices = gates.reshape(200, 400), candidate.reshape(200, 200)
    wanted = cells.gru(rows[sources[gru]], *matrices, **options)
    np.testing.assert_allclose(rows[gru], wanted, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("book", ["book_06_stacked_lstm", "book_07_srl"])
@pytest.mark.slow
def test_the_books_recurrent_models_train(book, shared):
    config = topology.load(shared(f"corpus/paddle/parsed/{book}.protostr"))
    sizes = {conf.name: conf.size for conf in config.layers if conf.type == "data"}
    types = {
        name: data_type.integer_value(size, int(name != "label")) for name, size in sizes.items()
    }
    random = np.random.default_rng(0)
    samples = [
        {
            name: random.integers(n, size=None if name == "label" else at)
            for name, n in sizes.items()
        }
        for at in (3, 5, 1, 4)
    ]
    costs = []
    SGDTrainer(optimizer.Momentum(0.01)).train(
        samples,
        config,
        parameters.create(config),
        num_passes=4,
        event_handler=lambda event: isinstance(event, EndPass) and costs.append(event.cost),
        data_types=types,
    )
    assert costs == sorted(costs, reverse=True) and costs[-1] < 0.999 * costs[0]
