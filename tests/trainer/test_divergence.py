"""A run that stops being finite is stopped, named, and put back."""

import numpy as np
import optax
import pytest

from oarlock import CheckpointError, DivergenceError, parameters
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import (
    Checkpoints,
    EndIteration,
    EndPass,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from tests.trainer.models import B, W, assert_identical, regression, regression_samples

pytestmark = pytest.mark.usefixtures("either_step")

SAMPLES = regression_samples(120)


def with_bad(at, value=np.nan):
    return [{**s, "x": np.full(4, value)} if n == at else s for n, s in enumerate(SAMPLES)]


def train(trainer, samples, model, handler=None, **options):
    trainer.train(samples, *model, event_handler=handler, batch_size=1, **options)
    return model[1]


@pytest.mark.parametrize("handler_reads", ["nothing", "cost", "weights"])
def test_the_first_bad_batch_is_named_and_undone(handler_reads):
    trainer, unbroken = SGDTrainer(optimizer.Adam(0.01)), SGDTrainer(optimizer.Adam(0.01))
    for bad in (0, 33, 47, 119):
        model, expected, events, read = regression(), regression(), [], []

        def handler(event, events=events, read=read):
            events.append(event)
            if isinstance(event, EndIteration) and handler_reads != "nothing":
                read.append(event.cost if handler_reads == "cost" else event.parameters[W].sum())

        with pytest.raises(DivergenceError, match=f"pass 0, batch {bad} .*field 'x'") as caught:
            train(trainer, with_bad(bad), model, handler, test_data_reader=SAMPLES)
        assert (caught.value.pass_id, caught.value.batch_id, caught.value.step) == (0, bad, bad + 1)
        assert not any(isinstance(event, TestResult | EndPass) for event in events)
        batches = [event for event in events if isinstance(event, EndIteration)]
        assert bad < len(batches) <= bad + 32
        assert handler_reads == "nothing" or len(read) == bad
        assert np.isfinite([event.cost for event in batches[:bad]]).all()
        for event in batches[bad:]:
            with pytest.raises(DivergenceError):
                event.cost  # noqa: B018

        # Going on without that batch equals never having had it, so the optimizer is back too.
        rest = SAMPLES[:9]
        assert_identical(
            train(trainer, rest, model), train(unbroken, SAMPLES[:bad] + rest, expected)
        )


def bias_overflows(value, gradient, *, name, step):
    value -= 0.01 * gradient * (np.inf if (name, step) == (B, 40) else 1)


def state_overflows(value, gradient, first, second, *, name, step):
    second += np.inf if (name, step) == (W, 40) else 0
    value -= 0.01 * gradient


def on_the_host(value, gradient, *, name, step):
    if gradient.any():
        bias_overflows(value, gradient, name=name, step=step)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize(
    ("rule", "samples", "cause"),
    [
        (bias_overflows, SAMPLES, "new value of parameter '_out.wbias'"),
        (on_the_host, SAMPLES, "new value of parameter '_out.wbias'"),
        (state_overflows, SAMPLES, r"optimizer's state '_out.w0\[1\]'"),
        (optax.adam(0.01), with_bad(39, 1e12), "optimizer's state '.*nu/_out.w0'"),
        (optimizer.Momentum(0.01), with_bad(39, 1e25), "cost is not finite, from layer '__square"),
    ],
)
def test_what_is_at_fault_is_named(rule, samples, cause):
    model = regression()
    with pytest.raises(DivergenceError, match=f"batch 39 .*{cause}"):
        train(SGDTrainer(rule), samples, model)
    assert_identical(model[1], train(SGDTrainer(rule), samples[:39], regression()))


def test_a_gradient_that_alone_is_not_finite_is_named_in_a_later_pass():
    x = layer.data("x", data_type.dense_vector(1))
    topology = parse_network(
        layer.square_error_cost(layer.fc(x, 1, "sqrt", "out", bias_attr=False), x)
    )
    pool, passes = parameters.ParameterPool({W: [[1.0]]}), iter([[(1,)] * 3, [(1,), (0,)]])
    with pytest.raises(
        DivergenceError, match="pass 1, batch 1 .step 5.: the gradient of .*'_out.w0'"
    ):
        train(
            SGDTrainer(optimizer.Momentum(0.1)),
            lambda: next(passes),
            (topology, pool),
            num_passes=2,
        )


def test_a_bad_row_of_a_table_is_undone_and_padding_is_no_alarm():
    words = layer.data("words", data_type.integer_value_sequence(500))
    out = layer.pooling(layer.embedding(words, 1, "table"), "sum")
    topology = parse_network(
        layer.square_error_cost(out, layer.data("y", data_type.dense_vector(1)))
    )
    samples = [([1, 2], 1), ([3], 2), ([2, 4], np.inf), ([5], 1)]
    trainer = SGDTrainer(optimizer.AdaGrad(0.1, epsilon=0))
    model, expected = ((topology, parameters.create(topology)) for _ in range(2))
    with pytest.raises(DivergenceError, match="batch 2 .*field 'y'"):
        train(trainer, samples, model)
    assert_identical(model[1], train(trainer, samples[:2], expected))


@pytest.mark.parametrize(("bad", "stops"), [(50, False), (50, True), (119, False)])
def test_a_handler_cannot_swallow_it(bad, stops, tmp_path):
    def handler(event):
        try:
            assert not isinstance(event, EndIteration | EndPass) or np.isfinite(event.cost)
        except DivergenceError:
            if stops:
                raise StopTraining from None

    with pytest.raises(DivergenceError, match=f"batch {bad}"):
        trainer = SGDTrainer(optimizer.Momentum(0.01))
        train(trainer, with_bad(bad), regression(), handler, checkpoint=tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == [f"rescued-step-{bad}.safetensors"]


def test_steps_that_were_computed_ahead_and_never_taken_are_no_alarm():
    rule = optimizer.Momentum(optimizer.PiecewiseConstant([40], [0.01, 1e38]))

    def handler(event):
        if isinstance(event, EndIteration) and np.isfinite(event.cost) and event.step == 40:
            rule.learning_rate = 0.01

    expected = train(SGDTrainer(optimizer.Momentum(0.01)), SAMPLES, regression())
    assert_identical(train(SGDTrainer(rule), SAMPLES, regression(), handler), expected)


def test_no_checkpoint_holds_bad_values(tmp_path):
    trainer, options = SGDTrainer(optimizer.Momentum(0.01)), Checkpoints(tmp_path / "a", every=17)
    with pytest.raises(DivergenceError):
        train(trainer, with_bad(50), regression(), checkpoint=options)
    assert_identical(parameters.load(options.folder), train(trainer, SAMPLES[:34], regression()))

    def spoil(event):
        if isinstance(event, EndPass):
            event.parameters[B] = np.full(3, np.nan)

    with pytest.raises(CheckpointError, match="'_out.wbias' was set to values that are not finite"):
        train(trainer, SAMPLES, regression(), spoil, checkpoint=tmp_path / "b")
    assert list((tmp_path / "b").iterdir()) == []
