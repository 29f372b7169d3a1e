"""What saving a run costs in memory and on disk: `python -m benchmarks.saves`. It needs Linux.

Each row is two new processes that train the same model for three passes, one of them with a
checkpoint folder. Memory is the most that the process has held, less what it held before it made
the weights.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

_LAYERS = 8
_ROWS = {
    "plain SGD": ("sgd", 0),
    "Adam": ("adam", 0),
    "Adam, all but a last layer of 16 outputs frozen": ("adam", _LAYERS),
}


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def _run(width: int, rule: str, frozen: int, folder: str | None) -> dict[str, int]:
    import numpy as np

    from oarlock import parameters
    from oarlock.topology import data_type, layer, parse_network
    from oarlock.trainer import SGDTrainer, optimizer

    def train(size: int, checkpoint: str | None) -> int:
        x = layer.data("x", data_type.dense_vector(size))
        for at in range(_LAYERS):
            x = layer.fc(x, size, name=f"fc{at}", bias_attr=False)
        model = parse_network(layer.sum_cost(layer.fc(x, 16)))
        equation = optimizer.Adam(1e-9) if rule == "adam" else optimizer.Momentum(1e-9)
        trainer = SGDTrainer(equation, freeze=[f"_fc{at}.w0" for at in range(frozen)])
        samples, pool = [np.ones(size, np.float32)] * 2, parameters.create(model)
        trainer.train(samples, model, pool, 3, checkpoint=checkpoint)
        return 4 * sum(each.size for each in model.parameters)

    # A small one first, so that the compiler's own memory is not counted.
    train(8, None)
    before = _memory("VmRSS")
    return {"weights": train(width, folder), "peak": _memory("VmHWM") - before}


def _measured(*arguments: object) -> dict[str, int]:
    command = [sys.executable, "-m", "benchmarks.saves", "--child", json.dumps(arguments)]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=3072, help="of each of the 8 layers")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_run(*json.loads(options.child))))
        return
    print("| Run | Peak without saves | Peak with saves | Folder of 3 checkpoints |")
    print("|---|---|---|---|")
    for name, (rule, frozen) in _ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            plain, saving = (_measured(options.width, rule, frozen, it) for it in (None, folder))
            stored = sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())
        sizes = (f"{it / plain['weights']:.2f}" for it in (plain["peak"], saving["peak"], stored))
        print(f"| {name} | {' | '.join(sizes)} |", flush=True)
    print(f"In sizes of the weights, which are {plain['weights'] / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
