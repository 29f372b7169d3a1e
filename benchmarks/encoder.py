"""The module that every contender fine-tunes: a BERT of MiniLM-L6's size, with seeded weights."""

import torch
import transformers

RATE = 2e-5


def module(workload):
    """It has no dropout, since each library would draw other masks and compute other costs."""
    words, width = workload.shapes["table"]
    layers, heads, inner = workload.shapes["blocks"]
    config = transformers.BertConfig(
        vocab_size=words,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=inner,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config)


def adam(net):
    return torch.optim.Adam(net.parameters(), RATE, fused=True)


def ready_batches(workload, data):
    """The module's keyword arguments, with each batch padded to its longest sentence."""
    batches = []
    for ids, labels in data.batches(workload.batch_size):
        ids = torch.from_numpy(ids[:, : (ids >= 0).sum(axis=1).max()]).long()
        labels = torch.from_numpy(labels).long()
        batches.append(
            {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}
        )
    return batches
