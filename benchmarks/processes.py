"""What several processes cost: `python -m benchmarks.processes [steps] [memory]`.

It prints the tables of docs/distributed.md. One process already uses every core, so a second shows
only what joining processes costs. Run `steps` on a machine that is doing nothing else.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import pairwise
from operator import truediv

# Each has its layers' sizes, the batch size, the steps that are timed in a round, and the rounds.
# Batches are read 16 or 10 at a time, so the timed steps read just as many as they train on.
WORKLOADS = {
    "tiny": ((16, 16, 10), 32, 32, 20),
    "mlp": ((784, 128, 64, 10), 32, 32, 20),
    "wide": ((784, 1024, 1024, 10), 1024, 20, 9),
}
# Processes exchange less once they have been undisturbed for a while.
WARM_UP = 17
RATE, MOMENTUM = 0.001, 0.9
LARGE = (2048,) * 25


def network(sizes):
    from oarlock.topology import data_type, layer, parse_network

    x = layer.data("x", data_type.dense_vector(sizes[0]))
    for at, size in enumerate(sizes[1:]):
        x = layer.fc(x, size, act="relu" if at < len(sizes) - 2 else "softmax", name=f"fc{at}")
    label = layer.data("label", data_type.integer_value(sizes[-1]))
    return parse_network(layer.classification_cost(x, label))


def batch_for(sizes, batch_size):
    import numpy as np

    rows = np.random.default_rng(0).standard_normal((batch_size, sizes[0]), "f")
    return rows, np.arange(batch_size, dtype=np.int32) % sizes[-1]


def with_oarlock(sizes, batch_size, steps, *, sharded=False, shard_weights=False):
    """The time at the end of each step, and the last cost. A handler reads every cost."""
    from oarlock import parameters, readers
    from oarlock.trainer import EndIteration, SGDTrainer, StopTraining, optimizer

    topology, times, costs = network(sizes), [], []
    # The last batches are read ahead as all others are, and not trained on.
    samples = list(zip(*batch_for(sizes, batch_size), strict=True)) * (steps + 32)

    def handler(event):
        if isinstance(event, EndIteration):
            costs.append(event.cost)
            times.append(time.perf_counter())
            if event.step == steps:
                raise StopTraining

    SGDTrainer(
        optimizer.Momentum(RATE, MOMENTUM), devices="all", shard_weights=shard_weights
    ).train(
        readers.shard(samples) if sharded else samples,
        topology,
        parameters.create(topology),
        event_handler=handler,
        batch_size=batch_size,
        progress=False,
    )
    return times, costs[-1]


@cache
def step_by_hand(shardings, whole):
    import jax
    import jax.numpy as jnp

    def loss(layers, x, labels):
        for weights, bias in layers[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        logs = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
        return -jnp.take_along_axis(logs, labels[:, None], axis=1).mean()

    def step(state, x, labels):
        cost, gradients = jax.value_and_grad(loss)(state[0], x, labels)
        velocities = jax.tree.map(lambda v, g: MOMENTUM * v + g, state[1], gradients)
        return (jax.tree.map(lambda w, v: w - RATE * v, state[0], velocities), velocities), cost

    return jax.jit(step, donate_argnums=0, out_shardings=((shardings, shardings), whole))


def by_hand(sizes, batch_size, steps, *, shard_weights=False):
    """The same in plain JAX. Each process stacks its own samples, and reads every cost."""
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from oarlock import parameters

    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, by_sample = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
    pool = parameters.create(network(sizes))
    layers = tuple((pool[f"_fc{at}.w0"], pool[f"_fc{at}.wbias"]) for at in range(len(sizes) - 1))

    def sharding(array):
        longest = PartitionSpec(*[None] * np.argmax(array.shape), "data")
        return NamedSharding(mesh, longest) if shard_weights and array.size >= 256 else whole

    state = jax.tree.map(
        lambda each: jax.make_array_from_callback(each.shape, sharding(each), each.__getitem__),
        (layers, jax.tree.map(np.zeros_like, layers)),
    )
    step, times = step_by_hand(jax.tree.map(sharding, layers), whole), []
    samples = list(zip(*batch_for(sizes, batch_size), strict=True))
    own = samples[jax.process_index() :: jax.process_count()]
    for _ in range(steps):
        columns = map(np.array, zip(*own, strict=True))
        batch = [jax.make_array_from_process_local_data(by_sample, each) for each in columns]
        state, cost = step(state, *batch)
        cost = float(cost)
        times.append(time.perf_counter())
    return times, cost


def measure_steps():
    """For each way, a step's mean time in each round, and the last cost. The ways take turns."""
    from oarlock.distributed import world_size

    ways = {"plain": with_oarlock}
    if world_size() > 1:
        ways |= {
            "by hand": by_hand,
            "shard": partial(with_oarlock, sharded=True),
            "weights by hand": partial(by_hand, shard_weights=True),
            "weights": partial(with_oarlock, shard_weights=True),
        }
    results = {}
    for name, (sizes, batch_size, steps, rounds) in WORKLOADS.items():
        seconds, costs = {way: [] for way in ways}, {}
        for turn in range(rounds if world_size() > 1 else 3):
            for way in reversed(ways) if turn % 2 else ways:
                ends, costs[way] = ways[way](sizes, batch_size, WARM_UP + steps)
                seconds[way].append((ends[-1] - ends[-1 - steps]) / steps)
        results[name] = seconds, list(costs.values())
    return results


def measure_memory(folder, passes):
    """The peak of each process that makes the large model, resumes, trains and saves."""
    from oarlock import parameters
    from oarlock.base.memory import resident_peak
    from oarlock.distributed.processes import WORLD
    from oarlock.trainer import SGDTrainer, optimizer

    topology, samples = network(LARGE), list(zip(*batch_for(LARGE, 64), strict=True))
    trainer = SGDTrainer(optimizer.Adam(), devices="all", shard_weights=True)
    trainer.train(samples, topology, parameters.create(topology), int(passes), checkpoint=folder)
    return WORLD.all_gather("the end", resident_peak()) if WORLD.size > 1 else [resident_peak()]


def launched(processes, *arguments):
    command = "-m", "oarlock", "launch", "-n", str(processes), "-m", __spec__.name, *arguments
    variables = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    output = subprocess.check_output([sys.executable, *command], env=variables, timeout=900)
    return json.loads(output.splitlines()[-1])


def print_steps():
    one, two = launched(1, "measure_steps"), launched(2, "measure_steps")
    columns = "One process", "Two, by hand", "Two", "With `shard`"
    columns += "Sharded weights, by hand", "With `shard_weights`"
    print(f"| Layers | Batch | {' | '.join(columns)} |")
    print("|---" * 8 + "|")

    def shown(seconds):
        return f"{1e3 * statistics.median(seconds):.2f} ms"

    for name, (sizes, batch_size, *_) in WORKLOADS.items():
        (alone, own_cost), (seconds, costs) = one[name], two[name]
        costs += own_cost
        if max(costs) - min(costs) > 0.01 * max(costs):
            sys.exit(f"The runs of {name} ended with different costs: {costs}")
        cells = [", ".join(map(str, sizes)), f"{batch_size:,}"]
        cells.append(shown(alone["plain"]))
        for peer, ways in ("by hand", ["plain", "shard"]), ("weights by hand", ["weights"]):
            cells.append(shown(seconds[peer]))
            for way in ways:
                ratio = statistics.median(map(truediv, seconds[way], seconds[peer]))
                cells.append(f"{shown(seconds[way])}, {ratio:.2f} times")
        print(f"| {' | '.join(cells)} |")


def print_memory():
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(LARGE))
    print(f"{weights:,} weights\n\n| Processes | From the start | Resumed |\n|---|---|---|")
    for processes in (1, 4):
        with tempfile.TemporaryDirectory() as folder:
            peaks = [max(launched(processes, "measure_memory", folder, it)) for it in "12"]
        print(f"| {processes} | {' | '.join(f'{each / 2**30:.2f} GiB' for each in peaks)} |")


def main(first="", *rest):
    if first.startswith("measure_"):
        from oarlock.distributed import is_root

        result = {"measure_steps": measure_steps, "measure_memory": measure_memory}[first](*rest)
        if is_root():
            print(json.dumps(result))
        return
    for table in [first, *rest] if first else ["steps", "memory"]:
        {"steps": print_steps, "memory": print_memory}[table]()


if __name__ == "__main__":
    main(*sys.argv[1:])
