"""What a step costs in two processes against one: `python -m benchmarks.processes`.

It prints the table of docs/distributed.md. One process already uses every core, so the difference
is what joining processes costs. Run it on a machine that is doing nothing else.
"""

import json
import os
import statistics
import subprocess
import sys
import time

# Each has its layers' sizes, the batch size, and the number of steps that are timed.
WORKLOADS = {
    "tiny": ((16, 16, 10), 32, 112),
    "mlp": ((784, 128, 64, 10), 32, 112),
    "wide": ((784, 1024, 1024, 10), 1024, 12),
}


def seconds_a_step(sizes, batch_size, steps, *, sharded):
    """The median, with a handler that reads every cost."""
    import numpy as np

    from oarlock import parameters, readers
    from oarlock.topology import data_type, layer, parse_network
    from oarlock.trainer import EndIteration, SGDTrainer, optimizer

    x = layer.data("x", data_type.dense_vector(sizes[0]))
    for size in sizes[1:-1]:
        x = layer.fc(x, size, act="relu")
    label = layer.data("label", data_type.integer_value(sizes[-1]))
    topology = parse_network(
        layer.classification_cost(layer.fc(x, sizes[-1], act="softmax"), label)
    )
    rows = np.random.default_rng(0).standard_normal((batch_size, sizes[0]), "f")
    samples = [{"x": row, "label": at % sizes[-1]} for at, row in enumerate(rows)]
    samples *= steps + steps // 4
    times, costs = [], []

    def handler(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            times.append(time.perf_counter())

    SGDTrainer(optimizer.Momentum(0.001, 0.9), devices="all").train(
        readers.shard(samples) if sharded else samples,
        topology,
        parameters.create(topology),
        event_handler=handler,
        batch_size=batch_size,
        progress=False,
    )
    # One process takes small steps in bursts, so a median needs spans of several.
    span = 16 if steps > 100 else 1
    return statistics.median(np.diff(times[-steps::span]) / span), costs[-1]


def measure():
    from oarlock.distributed import is_root, world_size

    ways = (False, True) if world_size() > 1 else (False,)
    results = {
        name: [seconds_a_step(*workload, sharded=sharded) for sharded in ways]
        for name, workload in WORKLOADS.items()
    }
    if is_root():
        print(json.dumps(results))


def launched(processes):
    command = "-m", "oarlock", "launch", "-n", str(processes), "-m", __spec__.name, "measure"
    variables = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    output = subprocess.check_output([sys.executable, *command], env=variables, timeout=600)
    return json.loads(output)


def main():
    one, two = launched(1), launched(2)
    print("| Layers | Batch | One process | Two | Two, with `shard` |\n|---|---|---|---|---|")
    for name, (sizes, batch_size, _) in WORKLOADS.items():
        seconds, costs = zip(*one[name], *two[name], strict=True)
        if max(costs) - min(costs) > 0.01 * max(costs):
            sys.exit(f"The runs of {name} ended with different costs: {costs}")
        cells = (
            ", ".join(map(str, sizes)),
            f"{batch_size:,}",
            *(f"{1e3 * s:.2f} ms" for s in seconds),
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else main()
