"""A script that is refused today. Release 6ac999e left its first pass in kept/doubtful_6ac999e."""

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, handlers, optimizer


def train(folder, passes):
    """Returns the steps of all events."""
    x, y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
    model = parse_network(layer.square_error_cost(layer.fc(x, 1), y))
    hashed = readers.xmap_readers(lambda word: hash(word) % 3, list("abcd"), 1, processes=True)
    noisy = readers.map_readers(lambda n, rng: n + rng.random(), hashed)
    reader = readers.map_readers(lambda n, rng: {"x": [n], "y": [rng.random()]}, noisy)
    steps = []

    def handler(event):
        handlers.History()(event)
        steps.append(event.step)

    trainer, pool = SGDTrainer(optimizer.Momentum(0.1)), parameters.create(model)
    trainer.train(reader, model, pool, passes, None, handler, 2, checkpoint=folder)
    return steps
