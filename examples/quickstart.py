"""A whole oarlock program: a reader, a topology, an update equation and an event handler."""

from oarlock import infer, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import CompleteTrainOneBatch, SGDTrainer

samples = list(readers.datasets.digits("train")())
images = [sample["pixel"] for sample in samples]
digits = [sample["label"] for sample in samples]

pixel = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
hidden = layer.fc(pixel, 128, act="relu", name="hidden")
output = layer.fc(hidden, 10, act="softmax", name="output")
topology = parse_network(layer.classification_cost(output, label))
pool = parameters.create(topology, seed=0)


def reader():
    for image, digit in zip(images, digits, strict=True):
        yield {"pixel": image, "label": digit}


def momentum(value, gradient, velocity):
    velocity[:] = 0.9 * velocity - 0.05 * gradient
    value += velocity


def on_event(event):
    if isinstance(event, CompleteTrainOneBatch) and event.batch_id % 100 == 0:
        print(event.pass_id, event.batch_id, event.cost)


trainer = SGDTrainer(momentum)
shuffled = readers.shuffle(reader, 8192, seed=0)
trainer.train(shuffled, topology, pool, num_passes=5, event_handler=on_event)
probabilities = infer(topology, pool, [{"pixel": images[0]}], output="output")
print(f"predicted {probabilities.argmax()}, labelled {digits[0]}")
