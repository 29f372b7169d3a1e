"""Fit a line to noisy points, and compare it with the least-squares solution."""

import numpy as np

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import EndPass, SGDTrainer

random = np.random.default_rng(0)
xs = random.normal(size=(1000, 3))
ys = xs @ [2.0, -3.0, 0.5] + 4.0 + random.normal(scale=0.1, size=1000)

x = layer.data("x", data_type.dense_vector(3))
y = layer.data("y", data_type.dense_vector(1))
topology = parse_network(layer.square_error_cost(layer.fc(x, 1, name="line"), y))
pool = parameters.create(topology)

rate = 0.1


def sgd(value, gradient):
    value -= rate * gradient


def halve_the_rate(event):
    global rate
    if isinstance(event, EndPass):
        print(f"pass {event.pass_id}: mean squared error {event.cost:.4f}")
        rate /= 2


reader = readers.shuffle(readers.np_array(xs, ys), 1000)
SGDTrainer(sgd).train(reader, topology, pool, num_passes=8, event_handler=halve_the_rate)

exact, *_ = np.linalg.lstsq(np.column_stack([xs, np.ones(len(xs))]), ys)
print("trained:      ", *(f"{w:7.3f}" for w in np.append(pool["_line.w0"], pool["_line.wbias"])))
print("least squares:", *(f"{w:7.3f}" for w in exact))
