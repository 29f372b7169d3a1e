"""Train a small Transformer with its weights sharded over a mesh, and resume it on another.

    JAX_NUM_CPU_DEVICES=4 python sharded_language_model.py book.txt --mesh 2 2 --kill-at 25
    JAX_NUM_CPU_DEVICES=4 python sharded_language_model.py book.txt --mesh 1 4 --kill-at 45
    JAX_NUM_CPU_DEVICES=2 oarlock launch -n 2 sharded_language_model.py book.txt --mesh 1 4

Each command goes on from the checkpoint of the one before. In the last, each process holds half of
every large matrix, and writes its own half.
"""

import argparse
import os
import signal
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from oarlock import distributed, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import BeginTraining, Checkpoints, EndIteration, SGDTrainer, optimizer

BYTES, CONTEXT, BATCH_SIZE = 256, 32, 16

# A block's first matrices are split by column and its last by row, so that what lies between them
# stays on its device.
SHARDS = {
    "*_heads.w[qkv]": P(None, "model"),
    "*_heads.wo": P("model", None),
    "*_up.w0": P(None, "model"),
    "*_up.wbias": P("model"),
    "*_down.w0": P("model", None),
    "_scores.w0": P(None, "model"),
}


def block(x, name):
    normed = layer.layer_norm(x, name=f"{name}_before_heads")
    heard = layer.multi_head_attention(normed, num_heads=4, causal=True, name=f"{name}_heads")
    x = layer.addto([x, heard])
    normed = layer.layer_norm(x, name=f"{name}_before_mlp")
    wide = layer.fc(normed, 4 * x.size, act="relu", name=f"{name}_up")
    return layer.addto([x, layer.fc(wide, x.size, name=f"{name}_down")])


def network(size, blocks):
    text = layer.data("text", data_type.integer_value_sequence(BYTES))
    x = layer.position_encoding(layer.embedding(text, size, name="vector"))
    for at in range(blocks):
        x = block(x, f"block{at}")
    scores = layer.fc(layer.layer_norm(x, name="norm"), BYTES, name="scores")
    following = layer.data("next", data_type.integer_value_sequence(BYTES))
    return parse_network(layer.classification_cost(scores, following))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any file, which is read as bytes")
    parser.add_argument("--mesh", type=int, nargs=2, default=(1, 1), metavar=("DATA", "MODEL"))
    parser.add_argument("--size", type=int, default=64, help="a multiple of 4 and of MODEL")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--run", default="run", help="the checkpoint folder")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die there, with no warning")
    options = parser.parse_args()
    distributed.initialize()

    ids = list(options.text.read_bytes())
    parts = [ids[at : at + CONTEXT + 1] for at in range(0, len(ids) - CONTEXT, CONTEXT)]
    samples = [{"text": part[:-1], "next": part[1:]} for part in parts]

    def report(event):
        if isinstance(event, BeginTraining) and distributed.is_root():
            print(f"from step {event.step}", flush=True)
        if isinstance(event, EndIteration) and event.step % 10 == 0 and distributed.is_root():
            # A sample's cost is the sum over its steps.
            bits = event.cost / CONTEXT / np.log(2)
            print(f"step {event.step}: {bits:.3f} bits a byte", flush=True)
        if isinstance(event, EndIteration) and event.step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    topology = network(options.size, options.blocks)
    trainer = SGDTrainer(
        optimizer.AdamW(0.003),
        devices=jax.make_mesh(options.mesh, ("data", "model")),
        shard_weights=SHARDS,
        remat="_block*",
    )
    trainer.train(
        readers.shard(readers.shuffle(samples, 10_000)),
        topology,
        parameters.create(topology),
        options.passes,
        event_handler=report,
        batch_size=BATCH_SIZE,
        checkpoint=Checkpoints(options.run, every=10),
    )


if __name__ == "__main__":
    main()
