"""Train on the digits with ready-made handlers, and draw the curves: training_curves.py [IMAGE]."""

import sys

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, handlers, optimizer

pixel = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
hidden = layer.dropout(layer.fc(pixel, 128, act="relu"), 0.2)
topology = parse_network(layer.classification_cost(layer.fc(hidden, 10, act="softmax"), label))
pool = parameters.create(topology)

train = readers.shuffle(readers.datasets.digits("train"), 2048)
test = readers.datasets.digits("test")

rule = optimizer.Adam(0.01)
history = handlers.History()
stopper = handlers.EarlyStopping(patience=6, restore_best=True)
plateau = handlers.ReduceOnPlateau(rule, factor=0.3, patience=2)

trainer = SGDTrainer(rule)
trainer.train(train, topology, pool, 50, test, [history, plateau, stopper])

history.plot(sys.argv[1] if len(sys.argv) > 1 else "training-curves.png")
error = trainer.test(test, topology, pool).metrics["classification_error"]
print(f"Best at step {stopper.best_step} of {history.passes['step'][-1]}: test error {error:.1%}")
