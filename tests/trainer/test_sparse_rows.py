"""A table's update, against NumPy on the whole table."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import optax
import pytest

from oarlock import ConfigError, DivergenceError, infer, parameters
from oarlock.backend.patterns import sweep
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.rules.base import RowRule
from oarlock.trainer.runtime import model as runtime_model
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.runtime.placement import Placement
from oarlock.trainer.sgd import session_of
from oarlock.trainer.step.loss import Loss
from tests.backend.patterns.comparing import needs_kernels
from tests.trainer.models import assert_close

HEIGHT = 499
RANDOM = np.random.default_rng(0)
# The last row is among the used ones, since padding is numbered just past it.
SAMPLES = [
    (RANDOM.choice([1, 2, 3, 40, 41, 42, 300, 498], n).tolist(), RANDOM.normal(size=2))
    for n in [3, 1, 2, 0, 0, 0, 4, 2, 1, 1, 3, 2]
]


def model(form, **attributes):
    table = attr.Param("table", initial_std=1, **attributes)
    if form == "embedding":
        words = layer.data("words", data_type.integer_value_sequence(HEIGHT))
        out = layer.pooling(layer.embedding(words, 2, param_attr=table), "sum")
    else:
        words = layer.data("words", data_type.sparse_binary_vector(HEIGHT))
        out = layer.fc(words, 2, param_attr=table, bias_attr=False)
    y = layer.data("y", data_type.dense_vector(2))
    topology = parse_network(layer.square_error_cost(out, y))
    return topology, parameters.create(topology)


def reference(equation, table, slots, *, used_only):
    arrays = [table, *(np.zeros_like(table) for _ in range(slots))]
    for start in range(0, len(SAMPLES), 3):
        counts = np.float32(
            [np.bincount(np.int64(ids), minlength=HEIGHT) for ids, _ in SAMPLES[start : start + 3]]
        )
        targets = np.float32([y for _, y in SAMPLES[start : start + 3]])
        new = [each.copy() for each in arrays]
        equation(new[0], counts.T @ (counts @ arrays[0] - targets) * 2 / 3, *new[1:])
        keep = counts.any(axis=0)[:, None] | (not used_only)
        arrays = [np.where(keep, after, before) for after, before in zip(new, arrays, strict=True)]
    return {"table": arrays[0]}


def sgd(value, gradient):
    value -= 0.1 * gradient


def adagrad(value, gradient, total):
    total += gradient**2
    value -= 0.1 * gradient / (np.sqrt(total) + 1e-10)


def momentum(value, gradient, velocity):
    velocity[:] = 0.5 * velocity + gradient
    value -= 0.1 * velocity


def decaying(value, gradient):
    value -= 0.1 * (gradient + 0.5 * value)


def decaying_momentum(value, gradient, velocity):
    momentum(value, gradient + 0.5 * value, velocity)


def normalised(value, gradient, velocity):
    momentum(value, gradient / (1 + np.abs(gradient).mean()), velocity)


def on_the_host(value, gradient, velocity):
    momentum(value, gradient if np.isfinite(gradient).all() else 0, velocity)


def clipped(value, gradient):
    sgd(value, gradient / max(1, np.linalg.norm(gradient)))


@pytest.fixture
def gradient_heights(monkeypatch):
    """The number of rows of each gradient that the step is compiled to compute."""
    heights, gradients = set(), Loss.differentiate

    def noting(*arguments, **named):
        results = gradients(*arguments, **named)
        heights.add(len(results[1]["table"]))
        return results

    monkeypatch.setattr(Loss, "differentiate", noting)
    return heights


CASES = {
    # The rule, its plain twin, its state count, the table's attributes, and whether rows suffice.
    "sgd": (optimizer.Momentum(0.1), sgd, 0, {}, True),
    "adagrad": (optimizer.AdaGrad(0.1), adagrad, 1, {}, True),
    "own sgd": (lambda value, gradient: value - 0.1 * gradient, sgd, 0, {}, True),
    "own adagrad": (adagrad, adagrad, 1, {}, True),
    "multiplier": (optimizer.Momentum(0.2), sgd, 0, {"learning_rate": 0.5}, True),
    "momentum": (optimizer.Momentum(0.1, 0.5), momentum, 1, {}, False),
    "weight_decay": (optimizer.Momentum(0.1, weight_decay=0.5), decaying, 0, {}, False),
    "l2_rate": (sgd, decaying, 0, {"l2_rate": 0.5}, False),
    "asked, momentum": (optimizer.Momentum(0.1, 0.5), momentum, 1, {"sparse_update": True}, True),
    "asked, l2_rate": (sgd, decaying, 0, {"sparse_update": True, "l2_rate": 0.5}, True),
    "asked, a reduction": (normalised, normalised, 1, {"sparse_update": True}, False),
    "asked, host": (on_the_host, momentum, 1, {"sparse_update": True}, False),
    "asked, optax": (optax.sgd(0.1, 0.5), momentum, 1, {"sparse_update": True}, False),
}


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize(
    ("case", "form"),
    [*((case, "embedding") for case in CASES), ("adagrad", "fc"), ("asked, momentum", "fc")],
)
def test_rows_are_updated_as_the_rule_says(case, form, gradient_heights):
    rule, twin, slots, attributes, rows_suffice = CASES[case]
    topology, pool = model(form, **attributes)
    expected = reference(twin, pool["table"], slots, used_only="sparse_update" in attributes)
    SGDTrainer(rule).train(SAMPLES, topology, pool, batch_size=3)
    assert_close(pool, expected)
    assert (max(gradient_heights) < HEIGHT) == rows_suffice


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("oarlock.trainer.step.sparse._LARGE_TABLE", 0)
    monkeypatch.setattr(Executor, "speculates", False)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("rule", "twin", "slots", "attributes"),
    [
        (optimizer.Momentum(0.2, 0.5), momentum, 1, {"learning_rate": 0.5}),
        (decaying, decaying, 0, {}),
        # Its state needs the old values, after the new ones have taken their place.
        pytest.param(decaying_momentum, decaying_momentum, 1, {}, marks=pytest.mark.optimized),
    ],
)
def test_a_large_table_needs_no_whole_gradient_to_move_its_other_rows(
    rule, twin, slots, attributes, gradient_heights
):
    topology, pool = model("embedding", **attributes)
    expected = reference(twin, pool["table"], slots, used_only=False)
    SGDTrainer(rule).train(SAMPLES, topology, pool, batch_size=3)
    assert_close(pool, expected)
    assert max(gradient_heights) < HEIGHT


@needs_kernels
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("rule", [optimizer.Momentum, optimizer.Adam, optimizer.AdamW])
def test_the_usual_rules_move_unused_rows_natively_and_as_a_whole_update_does(rule, monkeypatch):
    made = partial(rule, 0.1, 0.9) if rule is optimizer.Momentum else partial(rule, 0.1)
    (topology, pool), (_, whole) = model("embedding"), model("embedding")
    with mock.patch.object(sweep, "Update", wraps=sweep.Update) as kernel:
        SGDTrainer(made()).train(SAMPLES, topology, pool, batch_size=3)
    assert kernel.called
    monkeypatch.setattr("oarlock.trainer.step.sparse._LARGE_TABLE", 2**30)
    monkeypatch.setattr(runtime_model, "_models", runtime_model.Cache(1))
    SGDTrainer(made()).train(SAMPLES, topology, whole, batch_size=3)
    assert_close(pool, dict(whole))


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("case", ["an unused row", "a sum of finite changes"])
def test_an_overflow_is_undone_wherever_it_hides(case):
    def growing(value, gradient):
        value[:] = 2 * value - gradient

    topology, pool = model("embedding")
    table = np.zeros((HEIGHT, 2), "f")
    table[7] = 3e38
    pool["table"] = table
    rule = growing if case == "an unused row" else optimizer.Momentum(1e38)
    with pytest.raises(DivergenceError, match="new value of parameter 'table'"):
        SGDTrainer(rule).train([([1, 1, 1], [1, 1])], topology, pool)
    np.testing.assert_array_equal(pool["table"], table)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("cause", ["the start", "a gradient", "a handler"])
def test_a_later_overflow_of_an_unused_row_is_undone(cause):
    """A step knows the range of what the step before has left, and may then skip its dry run."""

    def growing(value, gradient):
        value[:] = 1024 * value - gradient

    def handler(event):
        if cause == "a handler" and isinstance(event, EndIteration) and event.batch_id == 2:
            pool["table"] = with_row(2.0**120)

    def with_row(value):
        return np.where(np.arange(HEIGHT)[:, None] == 7, np.float32([value, 0]), np.float32(0))

    topology, pool = model("embedding")
    pool["table"] = with_row(2.0**70 if cause == "the start" else 0)
    samples = [([1], [0, 0])] * 20
    if cause == "a gradient":
        samples[3] = ([7], [2.0**59, 0])
    with pytest.raises(DivergenceError, match="new value of parameter 'table'") as caught:
        SGDTrainer(growing).train(samples, topology, pool, event_handler=handler, batch_size=1)
    assert caught.value.batch_id == {"the start": 5, "a gradient": 10, "a handler": 3}[cause]
    np.testing.assert_array_equal(pool["table"], with_row(2.0**120))


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("case", ["sgd", "adagrad", "momentum"])
def test_the_way_for_accelerators_gives_the_same(case, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    rule, twin, slots, *_ = CASES[case]
    topology, pool = model("embedding")
    expected = reference(twin, pool["table"], slots, used_only=False)
    with pytest.raises(DivergenceError):
        SGDTrainer(rule).train([*SAMPLES, ([1], [np.nan, 0])], topology, pool, batch_size=3)
    assert_close(pool, expected)


def halved_in_two_lines(value, gradient):
    change = -gradient / 2
    value[...] = change + value


def with_a_statistic(value, gradient, total):
    total += gradient**2
    sgd(value, gradient)


def truncated(value, gradient):
    whole = gradient.astype(int)
    whole[...] = gradient
    value -= whole


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        (sgd, RowRule.LINEAR),
        (halved_in_two_lines, RowRule.LINEAR),
        (lambda value, gradient: value - gradient * gradient, RowRule.SKIPS_ZEROS),
        (lambda value, gradient: value - value * gradient, RowRule.SKIPS_ZEROS),
        (lambda value, gradient: value - np.sign(gradient), RowRule.SKIPS_ZEROS),
        (lambda value, gradient: gradient - value, RowRule.BY_ELEMENT),
        (adagrad, RowRule.SKIPS_ZEROS),
        (with_a_statistic, RowRule.SKIPS_ZEROS),
        (truncated, None),
    ],
)
def test_only_a_multiple_of_the_gradient_is_applied_use_by_use(equation, expected):
    (own,) = session_of(SGDTrainer(equation), *model("embedding")).rules
    rule = own.plan(1, None).function.row_rule("table")
    assert rule is expected if expected else rule is not RowRule.LINEAR


def test_clip_norm_sees_the_whole_gradient():
    topology, pool = model("embedding")
    expected = reference(clipped, pool["table"], 0, used_only=False)
    SGDTrainer(sgd, clip_norm=1).train(SAMPLES, topology, pool, batch_size=3)
    assert_close(pool, expected)


@pytest.mark.usefixtures("either_step")
def test_a_table_that_two_fields_read_gets_both_gradients(gradient_heights):
    fields = [layer.data(name, data_type.integer_value(HEIGHT)) for name in "ab"]
    out = layer.addto([layer.embedding(each, 2, param_attr=attr.Param("table")) for each in fields])
    topology = parse_network(
        layer.square_error_cost(out, layer.data("y", data_type.dense_vector(2)))
    )
    pool, samples = (
        parameters.create(topology),
        [(5, 7, [1, 2]), (7, 7, [0, 1]), (0, 5, [3, 0])] * 4,
    )
    table = pool["table"]
    for a, b, y in samples:
        np.subtract.at(table, [a, b], 0.1 * 2 * (table[a] + table[b] - y))
    SGDTrainer(sgd).train(samples, topology, pool, batch_size=1)
    assert_close(pool, {"table": table})
    assert gradient_heights == {2}


def test_sparse_update_on_what_is_no_table_is_refused():
    x = layer.data("x", data_type.dense_vector(2))
    out = layer.fc(x, 2, name="out", param_attr=attr.Param(sparse_update=True))
    topology = parse_network(layer.square_error_cost(out, x))
    with pytest.raises(ConfigError, match="'_out.w0' has sparse_update"):
        SGDTrainer(sgd).train([], topology, parameters.create(topology))


def test_a_step_on_an_input_a_million_wide_holds_nothing_that_large(monkeypatch):
    x = layer.data("x", data_type.sparse_float_vector(1_000_000))
    y = layer.data("y", data_type.integer_value(2))
    topology = parse_network(layer.classification_cost(layer.fc(x, 2, name="out"), y))
    jit, temporary = Placement.jit, []

    def measuring(*given, **options):
        def run(*arguments):
            jitted = jit(*given, **options)
            temporary.append(
                jitted.jitted.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
            )
            return jitted(*arguments)

        return run

    monkeypatch.setattr(Placement, "jit", measuring)
    pool = parameters.create(topology)
    before = pool["_out.w0"]
    samples = [({999_999: 2.0, 3: 1.0}, 1), ([(3, 0.5)], 0)] * 16
    SGDTrainer(optimizer.AdaGrad(0.1)).train(samples, topology, pool)
    assert np.flatnonzero((pool["_out.w0"] != before).any(axis=1)).tolist() == [3, 999_999]
    assert jax.default_backend() != "cpu" or temporary[0] < 100_000


def test_a_repeated_index_adds_up_before_a_layer_squares_it():
    x = layer.data("x", data_type.sparse_float_vector(5))
    topology = parse_network(layer.factorization_machine(x, 3))
    pool = parameters.create(topology)
    samples = [{"x": [(3, 1.0), (1, 2.0), (3, 0.5)]}, {"x": [(1, 2.0), (3, 1.5)]}]
    (factors,) = pool.values()
    np.testing.assert_allclose(infer(topology, pool, samples), 3 * factors[1] @ factors[3], 1e-5)
