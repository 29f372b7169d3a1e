"""Fine-tune a pretrained encoder to tell positive sentences of film reviews from negative ones.

The data is sentence polarity v1.0, by Bo Pang and Lillian Lee, split as in sentence_polarity.py.
The result is saved for Transformers and as an ONNX file, which ONNX Runtime then serves.
"""

import argparse
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import optax
import torch
import transformers

from oarlock import parameters, readers, topology
from oarlock.compat import onnx
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

BATCH_SIZE = 32


def tables(folder, tokenizer):
    """The test, validation and training sentences, with all that the tokenizer gives."""
    rows = [
        {"text": line, "label": label}
        for label, name in enumerate(["rt-polarity.neg", "rt-polarity.pos"])
        for line in (folder / name).read_bytes().decode("cp1252").split("\n")
        if line.strip()
    ]
    table = datasets.Dataset.from_list(rows)
    table = table.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
    order, tenth = np.random.default_rng(0).permutation(len(table)), len(table) // 10
    return [table.select(part) for part in np.split(order, [tenth, 2 * tenth])]


def batches(table):
    return readers.bucket(table, BATCH_SIZE, key="input_ids")


def scores(net, batch):
    ids, mask = batch["input_ids"]
    return net(input_ids=ids, attention_mask=mask).logits


def loss(net, batch):
    logits, label = scores(net, batch), batch["label"]
    costs = optax.softmax_cross_entropy_with_integer_labels(logits, label)
    return costs, {"accuracy": logits.argmax(axis=1) == label}


def served(file, tokenizer, texts):
    """The class of each text. This needs neither JAX nor PyTorch."""
    session = onnxruntime.InferenceSession(file)
    for at in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(texts[at : at + BATCH_SIZE], padding=True, truncation=True)
        ids, mask = np.int64(batch["input_ids"]), np.bool_(batch["attention_mask"])
        (logits,) = session.run(None, {"input_ids": ids, "input_ids_mask": mask})
        yield from logits.argmax(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with rt-polarity.pos and rt-polarity.neg")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("build/classifier"))
    options = parser.parse_args()

    torch.manual_seed(0)  # PyTorch draws the new head.
    net = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=2
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    test, validation, train = tables(options.data, tokenizer)

    inputs = {
        "input_ids": data_type.integer_value_sequence(net.config.vocab_size),
        "label": data_type.integer_value(2),
    }
    model = topology.from_torch(loss, net, inputs, predict=scores)
    pool = parameters.create(model)
    rate = optax.linear_schedule(options.rate, 0, -(-len(train) // BATCH_SIZE))
    trainer = SGDTrainer(optax.adamw(rate, weight_decay=0.01))
    trainer.train(batches(train), model, pool, checkpoint=options.out / "run")
    for name, table in {"validation": validation, "test": test}.items():
        result = trainer.test(batches(table), model, pool)
        print(f"{name} accuracy: {result.metrics['accuracy']:.2%} of {len(table)} sentences")

    model.trained(pool).save_pretrained(options.out / "model")
    tokenizer.save_pretrained(options.out / "model")
    onnx.export(model, pool, options.out / "model.onnx")
    guesses = list(served(options.out / "model.onnx", tokenizer, test["text"][:]))
    print(f"served accuracy: {np.equal(guesses, test['label'][:]).mean():.2%} in ONNX Runtime")


if __name__ == "__main__":
    main()
