"""How long a large table takes to become batches, beside pandas: `python -m benchmarks.reading`.

The table of numbers has 49 columns with six decimals, and a label. In the mixed one, a date and
time, a category and a text with a line break take the place of three of them. Each figure comes
from a new process, after its imports. A reader's times run from the file's name to the first
checked float32 batch, and to the last of a first pass. That of `oarlock train` is all that it does
before it makes the weights, with the text dropped. pandas reads the file, and parses the dates.
Memory is the most that the process has held, less what it held before. It needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

TABLES = ["numbers.csv", "mixed.csv", "mixed.jsonl", "numbers.parquet"]
FEATURES, BATCH_SIZE, SHUFFLE_BUFFER = 49, 256, 10_000
_ROWS_AT_ONCE = 100_000
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "café"]
_OTHERS = ["day", "city", "note"]


def _columns(count: int, is_mixed: bool) -> dict[str, Any]:
    random = np.random.default_rng(0)
    numbers = range(FEATURES - len(_OTHERS) * is_mixed)
    columns: dict[str, Any] = {f"x{at}": random.normal(size=count).round(6) for at in numbers}
    if is_mixed:
        moments = np.datetime64("2020-01-01", "s") + random.integers(10**8, size=count)
        words = random.choice(_WORDS, (count, 8))
        columns["day"] = pa.array(moments).cast(pa.string())
        columns["city"] = random.choice(["Oslo", "Rome", "New York"], count)
        columns["note"] = ["{} {} {} {},\n{} {} {} {}".format(*each) for each in words.tolist()]
    return columns | {"label": random.integers(2, size=count)}


def write(path: Path, rows: int) -> None:
    """The same rows again and again, since making them takes longer than reading them."""
    count = min(rows, _ROWS_AT_ONCE)
    part = pa.table(_columns(count, path.stem == "mixed"))
    if path.suffix == ".parquet":
        with pa.parquet.ParquetWriter(path, part.schema) as writer:
            for _ in range(rows // count):
                writer.write_table(part)
        return
    if path.suffix == ".jsonl":
        body = part.to_pandas().to_json(orient="records", lines=True).encode()
        with path.open("wb") as stream:
            stream.writelines([body] * (rows // count))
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
    from oarlock.runs import flags, preparing
    from oarlock.topology import data_type, layer, parse_network
    from oarlock.trainer.data.feeder import Feeder
    from oarlock.trainer.runtime.model import model_for

    others = _OTHERS * (Path(path).stem == "mixed")
    x = layer.data("x", data_type.dense_vector(FEATURES - len(others)))
    label = layer.data("label", data_type.integer_value(2))
    graph = model_for(parse_network(layer.classification_cost(layer.fc(x, 2), label)), None).graph
    feeder = Feeder(graph, graph.vertices, BATCH_SIZE, None)
    source = pd.read_parquet(path) if contender == "frame" else path

    before, started, cpu = _memory("VmRSS"), time.perf_counter(), time.process_time()
    if contender == "pandas":
        read = {
            ".csv": partial(pd.read_csv, parse_dates=others[:1]),
            ".jsonl": lambda path: pd.read_json(path, lines=True).astype({"day": "datetime64[us]"}),
            ".parquet": pd.read_parquet,
        }
        rows, ready = len(read[Path(path).suffix](path)), time.perf_counter()
    elif contender == "train":
        given = {"label": "label", "drop": others[2:]}
        job = preparing.prepared(None, path, None, flags.first_settings(given), given, None, None)
        rows, ready = job.training.count + job.validation.count, time.perf_counter()
    else:
        reader = readers.table(source, gather={"x": ...}, keep=["label", *others])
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
        ratios = [
            f"{statistics.median(run[name][key] / run['pandas'][key] for run in runs):.2f}"
            for key in ("seconds", "cpu")
            if "pandas" in contenders
        ]
        # A frame is in memory before the clock starts, and making it sets the peak.
        held = "" if name == "frame" else f"{memory / 1e6:,.0f} MB"
        cells = [path.name, f"{runs[0][name]['rows']:,}", name]
        cells += [f"{each:.2f} s" for each in (ready, seconds, cpu)]
        print("| " + " | ".join([*cells, " / ".join(ratios), held]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--times", type=int, default=10, help="the size of the longer table, or 0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_run(*options.child)))
        return
    print("| File | Rows | Reader | First batch | All rows | CPU time | Ratios | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.tables:
            path, contenders = Path(folder, name), ["pandas", "shuffled"]
            contenders += {".csv": ["train"], ".parquet": ["frame"]}.get(path.suffix, [])
            # pandas makes a Python object of every value in JSON Lines, which fills the memory.
            rows = options.rows // (10 if path.suffix == ".jsonl" else 1)
            _report(path, rows, contenders, options.rounds)
            if options.times:
                _report(path, rows * options.times, ["shuffled"], 1)


if __name__ == "__main__":
    main()
