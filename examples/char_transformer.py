"""Train a small Transformer to predict a text's next character, and let it write.

The last twentieth of the text is held out.
"""

import argparse
import math
from pathlib import Path

import numpy as np

from oarlock import infer, parameters, readers
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, TestResult, optimizer

BATCH_SIZE = 16
CONTEXT = 64
HEADS = 4


def block(x, name):
    normed = layer.layer_norm(x, name=f"{name}_norm1")
    heard = layer.multi_head_attention(normed, num_heads=HEADS, causal=True, name=f"{name}_heads")
    x = layer.addto([x, heard])
    normed = layer.layer_norm(x, name=f"{name}_norm2")
    wide = layer.fc(normed, 4 * x.size, act="relu", name=f"{name}_up")
    return layer.addto([x, layer.fc(wide, x.size, name=f"{name}_down")])


def network(classes, size, blocks):
    text = layer.data("text", data_type.integer_value_sequence(classes))
    # The vectors start as large as the sinusoids that are added to them.
    x = layer.embedding(text, size, name="vector", param_attr=attr.Param(initial_std=0.7))
    x = layer.position_encoding(x)
    for at in range(blocks):
        x = block(x, f"block{at}")
    scores = layer.fc(layer.layer_norm(x, name="norm"), classes, name="scores")
    following = layer.data("next", data_type.integer_value_sequence(classes))
    return parse_network(layer.classification_cost(scores, following))


def windows(ids):
    """Samples of CONTEXT characters, each with the one that follows it."""
    parts = (ids[at : at + CONTEXT + 1] for at in range(0, len(ids) - CONTEXT, CONTEXT))
    return [{"text": part[:-1], "next": part[1:]} for part in parts]


def generate(topology, pool, ids, length, temperature, seed):
    random, ids = np.random.default_rng(seed), list(ids)
    for _ in range(length):
        (scores,) = infer(topology, pool, [{"text": ids[-CONTEXT:]}], "scores")
        # The largest score after Gumbel noise is a draw from the softmax.
        ids.append(int(np.argmax(scores[-1] + temperature * random.gumbel(size=scores.shape[1]))))
    return ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text file, or a folder of them")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--size", type=int, default=64, help=f"a multiple of {HEADS}")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--prompt", help="default: the start of the held-out text")
    parser.add_argument("--length", type=int, default=300, help="characters to write")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    files = sorted(options.data.iterdir()) if options.data.is_dir() else [options.data]
    text = "".join(path.read_text(options.encoding) for path in files if path.is_file())
    cut = len(text) - max(len(text) // 20, CONTEXT + 1)
    if cut <= CONTEXT:
        parser.error(f"the text has {len(text)} characters, and needs {2 * CONTEXT + 2} or more")
    alphabet = {char: at for at, char in enumerate(sorted(set(text)))}
    prompt = options.prompt or text[cut : cut + CONTEXT]
    if unknown := set(prompt) - alphabet.keys():
        parser.error(f"the prompt has {min(unknown)!r}, which is not in the text")
    ids = [alphabet[char] for char in text]
    train, held_out = windows(ids[:cut]), windows(ids[cut:])

    topology = network(len(alphabet), options.size, options.blocks)
    pool = parameters.create(topology, seed=options.seed)
    rate = optimizer.CosineDecay(0.01, steps=options.passes * math.ceil(len(train) / BATCH_SIZE))
    trainer = SGDTrainer(optimizer.AdamW(optimizer.Warmup(rate, 20)), seed=options.seed)

    def report(event):
        if isinstance(event, TestResult):
            bits = event.cost / CONTEXT / math.log(2)  # A sample's cost is the sum over its steps.
            print(f"pass {event.pass_id}: {bits:.3f} bits a held-out character", flush=True)

    shuffled = readers.shuffle(train, len(train), seed=options.seed)
    trainer.train(shuffled, topology, pool, options.passes, held_out, report, BATCH_SIZE)
    start, characters = [alphabet[char] for char in prompt], list(alphabet)
    written = generate(topology, pool, start, options.length, options.temperature, options.seed)
    print("".join(characters[at] for at in written))


if __name__ == "__main__":
    main()
