"""The peak memory of a short LoRA run on DistilGPT2, with oarlock and with PyTorch's own loop.

    python -m benchmarks.lora_memory --batch-size 8 --length 256

Each loads the model from the Hugging Face hub, takes three steps of AdamW and saves the adapters,
in a process of its own. The figure is Linux's high-water mark of resident memory.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def with_torch(net, ids, batch_size):
    import torch

    rule = torch.optim.AdamW([each for each in net.train().parameters() if each.requires_grad])
    for batch in torch.tensor(ids).split(batch_size):
        rule.zero_grad()
        net(batch, labels=batch).loss.backward()
        rule.step()
    return net


def with_oarlock(net, ids, batch_size):
    import optax

    from oarlock import parameters, topology
    from oarlock.trainer import SGDTrainer

    def loss(net, batch):
        ids, mask = batch["ids"]
        return topology.weighted(net(ids, labels=ids).loss, mask[:, 1:])

    inputs = {"ids": topology.data_type.integer_value_sequence(net.config.vocab_size)}
    model = topology.from_torch(loss, net, inputs)
    pool = parameters.create(model)
    SGDTrainer(optax.adamw(1e-3)).train([(row,) for row in ids], model, pool, batch_size=batch_size)
    return model.trained(pool)


LOOPS = {"torch": with_torch, "oarlock": with_oarlock}


def peak_mib(loop, batch_size, length):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    net = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    ids = np.random.default_rng(0).integers(base.config.vocab_size, size=(3 * batch_size, length))
    with tempfile.TemporaryDirectory() as folder:
        loop(net, ids, batch_size).save_pretrained(folder)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--loop", choices=LOOPS, help="run only this one, in this process")
    given = parser.parse_args()
    if given.loop:
        print(given.loop, peak_mib(LOOPS[given.loop], given.batch_size, given.length), "MiB")
        return
    for name in LOOPS:
        subprocess.run(
            [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--loop", name], check=True
        )


if __name__ == "__main__":
    main()
