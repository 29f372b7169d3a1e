"""The fine-tuning examples as plain PyTorch loops, which print the same figures.

    python -m benchmarks.plain_pytorch classifier FOLDER
    python -m benchmarks.plain_pytorch lora TEXT

They share no code with oarlock or the examples, apart from the order of the classifier's batches.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers


def batches_of_rows(lengths):
    """The order is the one thing that is taken from oarlock: that of its first pass."""
    from oarlock import readers

    return list(readers.bucket(range(len(lengths)), 32, key=lengths.__getitem__)())


def classifier(options):
    name = options.model or "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(0)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts, labels = [], []
    for label, ending in enumerate(["neg", "pos"]):
        with open(options.data / f"rt-polarity.{ending}", encoding="cp1252") as file:
            texts += [line.rstrip("\n") for line in file if line.strip()]
        labels += [label] * (len(texts) - len(labels))
    order, tenth = np.random.default_rng(0).permutation(len(texts)), len(texts) // 10
    train = order[2 * tenth :]

    def outputs(rows):
        batch = tokenizer([texts[at] for at in rows], padding=True, return_tensors="pt")
        return net(**batch, labels=torch.tensor([labels[at] for at in rows]))

    batches = batches_of_rows([len(tokenizer.encode(texts[at])) for at in train])
    optimizer = torch.optim.AdamW(net.parameters(), options.rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    net.train()
    for rows in batches:
        optimizer.zero_grad()
        outputs(train[rows]).loss.backward()
        optimizer.step()
        schedule.step()
    net.eval()
    for part, rows in {"validation": order[tenth : 2 * tenth], "test": order[:tenth]}.items():
        with torch.no_grad():
            logits = torch.cat([outputs(rows[at : at + 32]).logits for at in range(0, tenth, 32)])
        right = logits.argmax(1).numpy() == np.take(labels, rows)
        print(f"{part} accuracy: {right.mean():.2%} of {tenth} sentences")
    return net


def lora(options):
    import peft

    name = options.model or "distilbert/distilgpt2"
    text = options.data.read_text(encoding="utf-8", errors="replace")
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False))
    rows = ids.unfold(0, 65, 65)
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    net = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    net = peft.get_peft_model(net, config).eval()  # No dropout.
    trained = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=0.01)
    for step, batch in enumerate(rows.split(4)[: options.steps], 1):
        optimizer.zero_grad()
        cost = torch.nn.functional.cross_entropy(
            net(input_ids=batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
        )
        cost.backward()
        optimizer.step()
        print(f"step {step}: cost {cost.item():.6f} a token", flush=True)
    return net


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["classifier", "lora"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--rate", type=float, default=1e-4, help="the classifier's")
    parser.add_argument("--steps", type=int, default=100, help="LoRA's")
    options = parser.parse_args(arguments)
    return {"classifier": classifier, "lora": lora}[options.example](options)


if __name__ == "__main__":
    main()
