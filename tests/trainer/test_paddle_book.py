"""The configs of Paddle's book, as its own parser wrote them, load and train."""

import numpy as np
import pytest

from oarlock import ArgumentError, infer, parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer, optimizer


def test_fit_a_line_finds_the_line(shared):
    config = topology.load(shared("corpus/paddle/parsed/book_01_fit_a_line.protostr"))
    random = np.random.default_rng(0)
    xs, slope = random.normal(size=(200, 13)), random.normal(size=13)
    samples, pool = list(zip(xs, xs @ slope + 3, strict=True)), parameters.create(config)
    trainer = SGDTrainer(optimizer.Momentum(0.01), reduction="sum")
    with pytest.raises(ArgumentError, match="data layer 'x'.*data_types"):
        trainer.train(samples, config, pool)
    types = {"x": data_type.dense_vector(13), "y": data_type.dense_vector(1)}
    trainer.train(samples, config, pool, 10, batch_size=10, data_types=types)
    np.testing.assert_allclose(pool["___fc_layer_0__.w0"][:, 0], slope, atol=1e-4)
    np.testing.assert_allclose(infer(config, pool, xs)[:, 0], xs @ slope + 3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "field", "size", "passes"),
    [
        ("02_lenet", "pixel", 784, 12),
        ("03_resnet32", "image", 3072, 6),
        ("03_vgg", "image", 3072, 12),
    ],
)
def test_image_classifiers_learn(shared, name, field, size, passes):
    config = topology.load(shared(f"corpus/paddle/parsed/book_{name}.protostr"))
    types = {field: data_type.dense_vector(size), "label": data_type.integer_value(10)}
    random, pool, batches = np.random.default_rng(0), parameters.create(config), []
    samples = [(random.random(size) + at % 2, at % 2) for at in range(8)]

    def handler(event):
        if isinstance(event, EndIteration):
            batches.append(event)

    SGDTrainer(optimizer.Adam(0.001)).train(samples, config, pool, passes, None, handler, 8, types)
    assert batches[-1].cost < 0.6 * batches[0].cost
    metrics = batches[-1].metrics
    assert list(metrics) == ["classification_error_evaluator"]
    assert metrics["classification_error"] == metrics["classification_error_evaluator"] <= 0.5
