"""Teach a pretrained language model the style of a text with LoRA, and let it write.

Only the adapters are trained and saved. Kill it at any moment, and the same command goes on from
the last checkpoint to the same result.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import peft
import torch
import transformers

from oarlock import parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer

BATCH_SIZE, LENGTH = 4, 64


def pretrained(name):
    """A GPT-2 without dropout, so that a run can be compared with PyTorch's step by step."""
    net = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    torch.manual_seed(0)  # PyTorch draws the adapters.
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    return peft.get_peft_model(net, adapters)


def loss(net, batch):
    ids = batch["ids"]
    logits = net(input_ids=ids[:, :-1]).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean(axis=1)


def report(event):
    if isinstance(event, EndIteration):
        print(f"step {event.step}: cost {event.cost:.6f} a token", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--prompt", default="the film is")
    parser.add_argument("--out", type=Path, default=Path("build/lora"))
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text("utf-8", "replace"), verbose=False)["input_ids"]
    rows = np.reshape(ids[: len(ids) - len(ids) % (LENGTH + 1)], (-1, LENGTH + 1))
    rows = np.random.default_rng(0).permutation(rows)[: options.steps * BATCH_SIZE]

    inputs = {"ids": data_type.array(LENGTH + 1, "int32")}
    model = topology.from_torch(loss, pretrained(options.model), inputs)
    pool = parameters.create(model)
    SGDTrainer(optax.adamw(1e-3, weight_decay=0.01)).train(
        [{"ids": row} for row in rows],
        model,
        pool,
        event_handler=report,
        batch_size=BATCH_SIZE,
        checkpoint=Checkpoints(options.out / "run", every=10),
        progress=False,
    )

    tuned = model.trained(pool).eval()
    tuned.save_pretrained(options.out / "adapters")
    torch.manual_seed(0)
    prompt = tokenizer(options.prompt, return_tensors="pt")
    written = tuned.generate(
        **prompt, max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(written[0]))


if __name__ == "__main__":
    main()
