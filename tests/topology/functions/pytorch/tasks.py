"""Ways to train a module, each written twice: as a loss for oarlock, and as PyTorch's users do."""

import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from oarlock import topology
from oarlock.topology import data_type

VOCABULARY, CLASSES = 40, 3
IDS = data_type.integer_value_sequence(VOCABULARY)
LABEL = data_type.integer_value(CLASSES)


def logits_of(output):
    return getattr(output, "logits", output)


def sentence(random, end=()):
    """The ids below 3 are left for padding and the like."""
    return [*random.integers(3, VOCABULARY, random.integers(3, 20)).tolist(), *end]


def padded(rows, value):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def tokenized(net, rows):
    """What a tokenizer gives."""
    mask = padded([[1] * len(row) for row in rows], 0)
    pad = getattr(net.config, "pad_token_id", None) or 0
    return {"input_ids": padded(rows, pad), "attention_mask": mask}


class Classify:
    """A class for each array of a fixed shape, such as an image or a recording."""

    def __init__(self, *shape):
        self.shape = shape
        self.inputs = {"x": data_type.array(shape), "label": LABEL}

    def sample(self, random):
        return random.normal(size=self.shape).astype(np.float32), int(random.integers(CLASSES))

    def predict(self, net, batch):
        return logits_of(net(batch["x"]))

    def loss(self, net, batch):
        logits = self.predict(net, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])

    def torch_predict(self, net, samples):
        return logits_of(net(torch.tensor(np.stack([x for x, _ in samples]))))

    def torch_loss(self, net, samples):
        labels = torch.tensor([label for _, label in samples])
        return cross_entropy(self.torch_predict(net, samples), labels)


class ClassifyText(Classify):
    def __init__(self, end=()):
        self.end = end
        self.inputs = {"x": IDS, "label": LABEL}

    def sample(self, random):
        return sentence(random, self.end), int(random.integers(CLASSES))

    def predict(self, net, batch):
        ids, mask = batch["x"]
        return net(input_ids=ids, attention_mask=mask).logits

    def torch_predict(self, net, samples):
        return net(**tokenized(net, [ids for ids, _ in samples])).logits


class Embed(ClassifyText):
    """The embedding of a text, taken at its end token, stands for the logits."""

    def predict(self, net, batch):
        return net(input_ids=batch["x"]).text_embeds

    def torch_predict(self, net, samples):
        return torch.cat([net(torch.tensor([ids])).text_embeds for ids, _ in samples])


class ClassifyUnpadded(ClassifyText):
    """For a module of `(ids, lengths)`. PyTorch gets one sample at a time, with no padding."""

    def predict(self, net, batch):
        ids, mask = batch["x"]
        return net(ids, mask.sum(axis=1))

    def torch_predict(self, net, samples):
        return torch.cat([net(torch.tensor([x]), torch.tensor([len(x)])) for x, _ in samples])


class NextToken:
    """A language model, with the loss that the module itself computes."""

    def __init__(self, longest=None):
        self.longest = longest
        self.inputs = {"ids": IDS}

    def sample(self, random):
        ids = sentence(random)
        return (ids[: 2 + len(ids) % (self.longest - 1)] if self.longest else ids,)

    def predict(self, net, batch):
        return net(batch["ids"].values).logits

    def loss(self, net, batch):
        ids, mask = batch["ids"]
        return topology.weighted(net(ids, labels=ids).loss, mask[:, 1:])

    def torch_predict(self, net, samples):
        return [net(torch.tensor([ids])).logits[0] for (ids,) in samples]

    def torch_loss(self, net, samples):
        rows = [ids for (ids,) in samples]
        return net(**tokenized(net, rows), labels=padded(rows, -100)).loss


class Translate:
    """An encoder and a decoder. The source is text, or an array of some `shape`."""

    def __init__(self, *shape):
        self.shape = shape
        self.inputs = {"source": data_type.array(shape) if shape else IDS, "target": IDS}

    def sample(self, random):
        source = random.normal(size=self.shape).astype("f4") if self.shape else sentence(random)
        return source, sentence(random)

    def _output(self, net, batch):
        source = batch["source"] if self.shape else batch["source"].values
        return net(source, labels=batch["target"].values)

    def predict(self, net, batch):
        return self._output(net, batch).logits

    def loss(self, net, batch):
        target, mask = batch["target"]
        logits = self.predict(net, batch).astype(jnp.float32)
        costs = optax.softmax_cross_entropy_with_integer_labels(logits, target)
        return topology.weighted(costs, mask)

    def _torch_output(self, net, samples):
        sources, targets = zip(*samples, strict=True)
        if self.shape:
            return net(torch.tensor(np.stack(sources)), labels=padded(targets, -100))
        return net(**tokenized(net, sources), labels=padded(targets, -100))

    def torch_predict(self, net, samples):
        return [self._torch_output(net, [each]).logits[0] for each in samples]

    def torch_loss(self, net, samples):
        return self._torch_output(net, samples).loss
