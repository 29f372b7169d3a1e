"""How long a large table takes to become batches, beside pandas: `python -m benchmarks.reading`.

The table has 49 columns of numbers with six decimals, and a label. Each figure comes from a new
process, after its imports. oarlock's times run from the file's name to the first checked float32
batch, and to the last of a first pass. That of pandas is for `read_csv` or `read_parquet` alone.
Memory is the most that the process has held, less what it held before. It needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

FEATURES, BATCH_SIZE, SHUFFLE_BUFFER = 49, 256, 10_000
_ROWS_AT_ONCE = 100_000


def write(path: Path, rows: int) -> None:
    """The same rows again and again, since making them takes longer than reading them."""
    random, count = np.random.default_rng(0), min(rows, _ROWS_AT_ONCE)
    columns = {f"x{at}": random.normal(size=count).round(6) for at in range(FEATURES)}
    part = pa.table(columns | {"label": random.integers(2, size=count)})
    if path.suffix == ".parquet":
        with pa.parquet.ParquetWriter(path, part.schema) as writer:
            for _ in range(rows // count):
                writer.write_table(part)
        return
    pa.csv.write_csv(part, text := pa.BufferOutputStream())
    header, body = text.getvalue().to_pybytes().split(b"\n", 1)
    with path.open("wb") as stream:
        stream.writelines([header, b"\n", *[body] * (rows // count)])


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def _run(contender: str, path: str) -> dict[str, float]:
    import pandas as pd

    from oarlock import readers
    from oarlock.topology import data_type, layer, parse_network
    from oarlock.trainer.data.feeder import Feeder
    from oarlock.trainer.runtime.model import model_for

    x = layer.data("x", data_type.dense_vector(FEATURES))
    label = layer.data("label", data_type.integer_value(2))
    graph = model_for(parse_network(layer.classification_cost(layer.fc(x, 2), label)), None).graph
    feeder = Feeder(graph, graph.vertices, BATCH_SIZE, None)
    source = pd.read_parquet(path) if contender == "frame" else path

    before, started, cpu = _memory("VmRSS"), time.perf_counter(), time.process_time()
    if contender == "pandas":
        rows = len(pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path))
        ready = time.perf_counter()
    else:
        reader = readers.table(source, gather={"x": ...}, keep="label")
        if contender == "shuffled":
            reader = readers.shuffle(reader, SHUFFLE_BUFFER)
        batches = feeder.batches(reader(), path)
        rows, ready = next(batches).size, time.perf_counter()
        rows += sum(batch.size for batch in batches)
    return {
        "rows": rows,
        "ready": ready - started,
        "seconds": time.perf_counter() - started,
        "cpu": time.process_time() - cpu,
        "memory": _memory("VmHWM") - before,
    }


def measure(contender: str, path: Path) -> dict[str, float]:
    """The figures of one new process."""
    command = [sys.executable, "-m", "benchmarks.reading", "--child", contender, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _report(path: Path, rows: int, contenders: list[str], rounds: int) -> None:
    write(path, rows)
    runs = [{name: measure(name, path) for name in contenders} for _ in range(rounds)]
    path.unlink()
    for name in contenders:
        ready, seconds, cpu, memory = (
            statistics.median(run[name][key] for run in runs)
            for key in ("ready", "seconds", "cpu", "memory")
        )
        ratios = [run[name]["seconds"] / run[contenders[0]]["seconds"] for run in runs]
        ratio = f"{statistics.median(ratios):.2f}" if "pandas" in contenders else ""
        # A frame is in memory before the clock starts, and making it sets the peak.
        held = "" if name == "frame" else f"{memory / 1e6:,.0f} MB"
        cells = [path.suffix[1:], f"{runs[0][name]['rows']:,}", name]
        cells += [f"{each:.2f} s" for each in (ready, seconds, cpu)]
        print("| " + " | ".join([*cells, ratio, held]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--times", type=int, default=10, help="the size of the longer table, or 0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet"])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_run(*options.child)))
        return
    print("| File | Rows | Reader | First batch | All rows | CPU time | Over pandas | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in options.formats:
            path = Path(folder, f"table.{suffix}")
            contenders = ["pandas", "oarlock", "shuffled", *["frame"] * (suffix == "parquet")]
            _report(path, options.rows, contenders, options.rounds)
            if options.times:
                _report(path, options.rows * options.times, ["shuffled"], 1)


if __name__ == "__main__":
    main()
