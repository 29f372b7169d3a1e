"""A folder of test images gets the numbers that its classes had in training."""

from pathlib import Path

import pytest
from PIL import Image

from oarlock import DataError, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, TestResult, optimizer

FEEDING = {"x": "pixel", "label": "label"}


def folder(path, **options):
    return readers.image_folder(path, mode="L", **options)


def test_a_test_folder_that_lacks_a_class_or_has_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, grey in {"train/dark": 0, "train/light": 255, "test/light": 255, "odd/x": 9}.items():
        Path(name).mkdir(parents=True)
        Image.new("L", (1, 1), grey).save(f"{name}/1.png")
    output = layer.fc(layer.data("x", data_type.dense_vector(1)), 2, "softmax")
    label = layer.data("label", data_type.integer_value(2))
    model, events = parse_network(layer.classification_cost(output, label)), []
    trainer, pool = SGDTrainer(optimizer.Adam(0.3)), parameters.create(model)
    train = readers.shuffle(folder("train"), 2)
    trainer.train(train, model, pool, 30, folder("test"), events.append, feeding=FEEDING)

    def error(trainer, reader):
        return trainer.test(reader, model, pool, feeding=FEEDING).metrics["classification_error"]

    assert [it for it in events if isinstance(it, TestResult)][-1].cost < 0.1
    assert error(trainer, folder("test")) == error(trainer, readers.batch(folder("test"), 1)) == 0
    with pytest.raises(DataError, match="is the class 'x', but training had"):
        error(trainer, folder("odd"))
    fresh = SGDTrainer(optimizer.Adam())
    with pytest.raises(DataError, match="with 1 of the 2 classes.*classes=train.classes"):
        error(fresh, folder("test"))
    assert error(fresh, folder("test", classes=["dark", "light"])) == 0
    assert error(fresh, folder("train")) == 0
