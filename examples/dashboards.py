"""Log a run on the digits to TensorBoard and JSON Lines, and draw its curves and its graph.

It writes into the folder `dashboards`, and needs the extras `tensorboard` and `plot`.
"""

from oarlock import cli, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, handlers, optimizer

pixel = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
topology = parse_network(layer.classification_cost(layer.fc(pixel, 10, name="scores"), label))
train = readers.shuffle(readers.datasets.digits("train"), 2048)

chosen = [
    handlers.EvaluateEvery(20, readers.datasets.digits("test")),
    handlers.TimeLimit(600),
    handlers.JSONLinesLog("dashboards/log.jsonl", every=5, gradient_norms=True),
    handlers.TensorBoard("dashboards/board", every=5),
]
trainer, pool = SGDTrainer(optimizer.Adam(0.02)), parameters.create(topology)
trainer.train(train, topology, pool, 4, event_handler=chosen, checkpoint="dashboards")

# In a shell, each of these follows the word `oarlock`.
for command in ("plot dashboards", "inspect dashboards --graph dashboards/model.dot"):
    if status := cli.main(command.split()):
        raise SystemExit(status)
print("Now run: tensorboard --logdir dashboards/board")
