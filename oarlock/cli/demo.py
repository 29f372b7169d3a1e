"""`oarlock demo`: train on the handwritten digits that ship with the package."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import as_path, file_errors, write_bytes

if TYPE_CHECKING:
    from oarlock.proto import ModelConfig

_BATCH_SIZE = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "--out", default="oarlock-demo", help="the folder for the model (default: %(default)s)"
    )
    parser.add_argument(
        "--passes", type=int, default=15, help="passes over the data (default: %(default)s)"
    )
    parser.add_argument(
        "--csv", metavar="FILE", help="train nothing, but write the digits as a table to try out"
    )


def run(options: argparse.Namespace) -> None:
    """Train, test, and save the topology and the weights."""
    if options.csv is not None:
        _write_table(as_path(options.csv, "--csv"))
        return
    passes = whole_number("--passes", options.passes)
    folder = as_path(options.out).absolute()
    topology_file, weights_file = folder / "model.pbtxt", folder / "weights.safetensors"
    _require_writable(folder, topology_file, weights_file)

    # JAX takes a second to import, which --help should not wait for.
    from oarlock import parameters, readers, topology
    from oarlock.topology import data_type, layer
    from oarlock.trainer import EndPass, SGDTrainer, optimizer
    from oarlock.trainer.handlers.progress_bar import is_watched

    train, test = (list(readers.datasets.digits(split)()) for split in ("train", "test"))

    pixel = layer.data("pixel", data_type.dense_vector(64), height=8, width=8)
    label = layer.data("label", data_type.integer_value(10))
    features = layer.img_conv(pixel, 3, 16, padding="same", act="relu", name="features")
    hidden = layer.fc(layer.img_pool(features, 2, name="pool"), 64, act="relu", name="hidden")
    output = layer.fc(hidden, 10, act="softmax", name="output")
    model = topology.parse_network(layer.classification_cost(output, label, name="cost"))
    _require_no_other_model(model, topology_file, weights_file)
    pool = parameters.create(model)
    print(f"Training on {len(train):,} handwritten digits of 8 x 8 pixels.\n")
    print(topology.summary(model), end="\n\n", flush=True)

    def log(event: object) -> None:
        if isinstance(event, EndPass):
            print(f"pass {event.pass_id + 1}/{passes}, cost {event.cost:.4f}", flush=True)

    steps = passes * math.ceil(len(train) / _BATCH_SIZE)
    trainer = SGDTrainer(optimizer.Adam(optimizer.CosineDecay(0.01, steps)))
    trainer.train(
        readers.shuffle(train, len(train)),
        model,
        pool,
        passes,
        event_handler=None if is_watched() else log,
        batch_size=_BATCH_SIZE,
    )
    result = trainer.test(test, model, pool, batch_size=len(test))
    accuracy = 1 - result.metrics["classification_error"]
    print(f"\nTest accuracy: {accuracy:.1%} on {result.num_samples} digits that it has not seen.")
    # Weights that a kill left without their topology would not be known as the demo's.
    topology.save(model, topology_file)
    pool.save(weights_file)
    print(f"Saved the topology to {topology_file}\nSaved the weights to {weights_file}")


def _write_table(path: Path) -> None:
    """A row for each digit, with its 64 grey levels from 0 to 1."""
    from oarlock.readers import datasets

    lines = [",".join([*(f"pixel{at}" for at in range(1, 65)), "digit"])]
    for sample in (each for split in ("train", "test") for each in datasets.digits(split)()):
        lines.append(",".join(f"{it:g}" for it in [*sample["pixel"], sample["label"]]))
    content = "\n".join([*lines, ""]).encode()
    with file_errors("write", path):
        if path.exists() and path.read_bytes() != content:
            raise ArgumentError(f"{path} exists, and would be lost. Name another file.")
    write_bytes(path, content)
    print(
        f"Wrote {len(lines) - 1:,} handwritten digits to {path}. Their label is the column digit."
    )


def _require_writable(folder: Path, *files: Path) -> None:
    """Fail now, rather than after the training."""
    with file_errors("save the model in", folder):
        if folder.is_file():
            raise ArgumentError(f"--out must be a folder, but {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for file in files:
            if file.is_dir():
                raise ArgumentError(f"Cannot save {file}: it is a folder. Choose another --out.")


def _require_no_other_model(model: "ModelConfig", topology_file: Path, weights_file: Path) -> None:
    """The demo replaces only what an earlier demo wrote."""
    from oarlock import parameters, topology
    from oarlock.base.runs import RECORD, holds_checkpoint
    from oarlock.topology.migrations import migrated

    folder, names = topology_file.parent, {each.name for each in model.parameters}
    try:
        own = topology_file.exists() and migrated(topology.load(topology_file), model) == model
        if own and weights_file.exists():
            own = set(parameters.load(weights_file)) == names
    except FileFormatError:
        own = False
    if holds_checkpoint(folder) or (folder / RECORD).exists():
        found = "a training run"
    elif not own and (topology_file.exists() or weights_file.exists()):
        found = "a model that is not the demo's"
    else:
        return
    raise ArgumentError(f"{folder} holds {found}, which would be lost. Choose another --out.")
