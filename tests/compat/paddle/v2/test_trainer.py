"""`paddle.trainer.SGD`, against Paddle's loop in NumPy."""

import io

import numpy as np
import pytest

from oarlock import OarlockError
from oarlock.compat.paddle import swig_paddle
from oarlock.compat.paddle import v2 as paddle
from tests.compat.paddle.common import line_gradient, line_samples

SAMPLES = line_samples(6)
BATCHES = [SAMPLES[:4], SAMPLES[4:]]
START = np.array([[1, -0.2], [0.1, 2], [-3, 0.3]], "float32")
reader = paddle.batch(lambda: iter(SAMPLES), 4)


def close(found, expected):
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=1e-4, atol=1e-6)


def line(attr=None, extras=None, prints=False, **settings):
    x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
    y = paddle.layer.data("y", paddle.data_type.dense_vector(2))
    if prints:
        paddle.layer.printer(y)
    weights, linear = paddle.attr.Param("w", **attr or {}), paddle.activation.Linear()
    out = paddle.layer.fc(x, 2, linear, "out", weights, False, extras)
    parameters = paddle.parameters.create(cost := paddle.layer.square_error_cost(out, y))
    parameters.set("w", START)
    rule = paddle.optimizer.Momentum(learning_rate=0.02, **settings)
    return paddle.trainer.SGD(cost, parameters, rule), parameters


def cost_of(w, samples):
    return np.mean([((x @ w - y) ** 2).sum() for x, y in samples])


def test_each_call_restarts_the_schedule_and_the_average_and_keeps_the_momentum():
    trainer, parameters = line(
        {"l2_rate": 0},
        momentum=0.5,
        regularization=paddle.optimizer.L2Regularization(0.3),
        model_average=paddle.optimizer.ModelAverage(1),
        learning_rate_decay_a=0.1,
        learning_rate_decay_b=1,
    )
    w, velocity = START.astype(float), 0
    for _ in range(2):
        trainer.train(reader)
        history = []
        for count, batch in zip((4, 6), BATCHES, strict=True):
            velocity = 0.5 * velocity - 0.02 / (1 + 0.1 * count) * (
                line_gradient(w, batch) + 0.3 * w
            )
            history.append(w := w + velocity)
        assert parameters["w"].shape == (6,)
        close(parameters["w"], w)
        close(trainer.test(reader).cost, cost_of(w, SAMPLES))
        trainer.save_parameter_to_tar(file := io.BytesIO())
        saved = paddle.parameters.Parameters.from_tar(io.BytesIO(file.getvalue()))
        close(saved["w"], np.mean(history, 0))
    assert trainer.get_topology_proto().parameters[0].decay_rate == 0.3


def test_the_events_show_gradients_and_layers_and_take_new_weights():
    (trainer, parameters), seen, w = line(), [], START.astype(float)

    def handle(event):
        nonlocal w
        seen.append(type(event).__name__)
        batch = BATCHES[getattr(event, "batch_id", 0)]
        if isinstance(event, paddle.event.EndForwardBackward):
            close(parameters.get_grad("w"), line_gradient(w, batch))
            gradient = event.gm.getParameter(0).getBuf(swig_paddle.PARAMETER_GRADIENT)
            close(gradient.getData(), line_gradient(w, batch))
        elif isinstance(event, paddle.event.EndIteration):
            close(event.gm.getLayerOutputs("out")["out"]["value"], [x @ w for x, _ in batch])
            close(event.cost, cost_of(w, batch))
            w = (w - 0.02 * line_gradient(w, batch)) / 2
            event.gm.getParameter(0).getBuf(0).toNumpyArrayInplace()[:] /= 2
        elif isinstance(event, paddle.event.EndPass):
            close(trainer.test(reader).cost, cost_of(w, SAMPLES))
            parameters["w"] = w = w + 1

    swapped = paddle.batch(lambda: ((y, None, x) for x, y in SAMPLES), 4)
    trainer.train(swapped, 2, handle, feeding={"x": 2, "y": 0})
    batch = ["BeginIteration", "EndForwardBackward", "EndIteration"]
    assert seen == ["BeginPass", *batch, *batch, "EndPass"] * 2
    close(parameters["w"], w)


def test_a_replay_has_the_steps_dropout_which_the_next_call_does_not_repeat():
    (trainer, _), masks = line(extras=paddle.attr.Extra(drop_rate=0.5)), []

    def handle(event):
        if isinstance(event, paddle.event.EndIteration):
            out = event.gm.getLayerOutputs("out")["out"]["value"]
            close(((out - [y for _, y in SAMPLES]) ** 2).sum() / 6, event.cost)
            masks.append((out == 0).tobytes())

    for _ in range(2):
        trainer.train([SAMPLES], 2, handle)
    assert len(set(masks)) == 4


def test_an_edited_gradient_is_refused():
    def handle(event):
        if isinstance(event, paddle.event.EndForwardBackward):
            event.gm.getParameter(0).getBuf(swig_paddle.PARAMETER_GRADIENT)[0] = 0

    trainer, parameters = line()
    with pytest.raises(swig_paddle.UnsupportError, match="read but not changed"):
        trainer.train(reader, 1, handle)
    close(parameters["w"], START)


def test_pruned_weights_stay_zero_and_printers_print(capsys):
    trainer, parameters = line({"update_hooks": paddle.attr.Hook("pruning", 0.5)}, prints=True)
    trainer.train(reader)
    w = START * (mask := abs(START) > 0.5)
    for batch in BATCHES:
        w = w - 0.02 * mask * line_gradient(w, batch)
    close(parameters["w"], w)
    trainer.test(reader)
    assert capsys.readouterr().err.count("layer=y value:") == 4


def test_two_trainers_share_parameters_and_the_second_adds_its_own():
    first, parameters = line()
    more = paddle.layer.fc(paddle.layer.get_layer("out"), 1, name="more")
    second = paddle.trainer.SGD(paddle.layer.sum_cost(more), parameters, paddle.optimizer.Adam())
    assert parameters.names() == ["w", "_more.w0", "_more.wbias"]
    first.train([SAMPLES])
    close(parameters["w"], after := START - 0.02 * line_gradient(START, SAMPLES))
    second.train([SAMPLES])
    np.testing.assert_allclose(abs(parameters["w"] - after.ravel()), 1e-3, rtol=1e-2)


def test_a_setting_that_paddle_ignores_is_named():
    _, parameters = line()
    rule = paddle.optimizer.Adam(regularization=paddle.optimizer.L2Regularization(0.1))
    with pytest.warns(UserWarning, match="As in Paddle, adam ignores L2"):
        paddle.trainer.SGD(paddle.layer.sum_cost(paddle.layer.get_layer("out")), parameters, rule)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda t, p: t.train(lambda: iter(SAMPLES)), "paddle.batch"),
        (lambda t, p: t.train(reader, feeding=["x", "z"]), "feeding lacks data layer 'y'"),
        (lambda t, p: t.train(reader, feeding=["y", "x"]), "'x'"),
        (lambda t, p: t.train(reader, event_handler=3), "event_handler must be"),
        (lambda t, p: p.set("w", START.T), r"shape \(3, 2\)"),
        (lambda t, p: p.get("v"), "no parameter 'v'"),
        (lambda t, p: p.to_tar("file.tar"), "needs an open file"),
        (lambda t, p: paddle.trainer.SGD(None, p, "adam"), "paddle.optimizer.Adam"),
        (lambda t, p: paddle.layer.data("x", paddle.data_type.dense_vector(1)), "reset_parser"),
    ],
)
def test_a_mistake_is_named(call, complaint):
    with pytest.raises(OarlockError, match=complaint):
        call(*line())


def test_an_image_of_another_shape_than_the_model_assumes_is_refused():
    image = paddle.layer.data("image", paddle.data_type.dense_vector(16))
    cost = paddle.layer.sum_cost(paddle.layer.img_conv(image, 2, 1, num_channels=1))
    trainer = paddle.trainer.SGD(cost, paddle.parameters.create(cost), paddle.optimizer.Adam())
    flat = np.arange(16.0)
    assert trainer.test([[(flat,)]]) == trainer.test([[(flat.reshape(1, 4, 4),)]])
    with pytest.raises(OarlockError, match="images of 4 x 4"):
        trainer.train([[(flat.reshape(1, 2, 8),)]])


def test_a_flag_that_would_change_the_numbers_is_not_ignored():
    with pytest.raises(OarlockError, match="prev_batch_state"):
        paddle.init(prev_batch_state=True)
