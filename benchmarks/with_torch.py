"""A PyTorch loop with channels last, fused optimizers and attention, nn.LSTM and a sparse bag."""

import statistics

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, max_pool2d, relu_, scaled_dot_product_attention

from benchmarks.workloads import (
    EPSILON,
    GPT_RATE,
    RATE,
    gpt_layers,
    inception_stages,
    repeated,
    resnet_blocks,
    trimmed,
    vgg_stages,
)

# XLA does so too. A velocity that decays in an unused row would otherwise become very slow.
torch.set_flush_denormal(True)


def started(module, w):
    module.weight.data = torch.from_numpy(np.ascontiguousarray(w))
    if getattr(module, "bias", None) is not None:
        nn.init.zeros_(module.bias)
    return module


def linear(w):
    return started(nn.Linear(*w.shape), w.T)


def convolution(w, **options):
    return started(nn.Conv2d(w.shape[1], len(w), w.shape[2], **options), w)


class Mlp(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.fc1, self.fc2, self.out = (linear(w) for w in weights.values())

    def forward(self, x):
        return self.out(relu_(self.fc2(relu_(self.fc1(x)))))


class LeNet(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.conv1, self.conv2 = convolution(weights["conv1"]), convolution(weights["conv2"])
        self.fc1, self.out = linear(weights["fc1"]), linear(weights["out"])

    def forward(self, x):
        x = max_pool2d(self.conv2(max_pool2d(self.conv1(x), 2)), 2)
        return self.out(relu_(self.fc1(x.flatten(1))))


class Lstm(nn.Module):
    """On padded batches, which take oneDNN's kernel and are quicker than packed ones."""

    def __init__(self, weights):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.from_numpy(weights["table"]), freeze=False)
        self.lstm = lstm = nn.LSTM(len(weights["lstm"]), len(weights["state"]))
        lstm.weight_ih_l0.data.copy_(torch.from_numpy(weights["lstm"].T))
        lstm.weight_hh_l0.data.copy_(torch.from_numpy(weights["state"].T))
        nn.init.zeros_(lstm.bias_ih_l0)
        # The other contenders train one bias, not two.
        nn.init.zeros_(lstm.bias_hh_l0).requires_grad_(False)
        self.out = linear(weights["out"])

    def forward(self, ids, lengths):
        outputs, _ = self.lstm(self.table(ids))
        return self.out(outputs[lengths - 1, torch.arange(len(lengths))])


class Bag(nn.Module):
    def __init__(self, weights):
        super().__init__()
        table = torch.from_numpy(weights["table"])
        self.table = nn.EmbeddingBag.from_pretrained(table, freeze=False, sparse=True)
        self.out = linear(weights["out"])

    def forward(self, ids, offsets):
        return self.out(self.table(ids, offsets))


def unit(w, stride=1):
    filters = convolution(w, stride=stride, padding=w.shape[2] // 2, bias=False)
    return nn.Sequential(filters, nn.BatchNorm2d(len(w), EPSILON))


class Block(nn.Module):
    def __init__(self, weights, name, stride):
        super().__init__()
        self.a, self.b = unit(weights[f"{name}_a"], stride), unit(weights[f"{name}_b"])
        self.skip = nn.Identity() if stride == 1 else unit(weights[f"{name}_skip"], stride)

    def forward(self, x):
        return relu_(self.b(relu_(self.a(x))).add_(self.skip(x)))


def resnet(weights):
    return nn.Sequential(
        unit(weights["stem"]),
        nn.ReLU(inplace=True),
        *(Block(weights, *each) for each in resnet_blocks(weights)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        linear(weights["out"]),
    )


class Stage(nn.Module):
    def __init__(self, weights, at):
        super().__init__()
        self.branches = nn.ModuleList(unit(weights[f"branch{at}_{size}"]) for size in (1, 3, 5))
        self.mix = unit(weights[f"mix{at}"])

    def forward(self, x):
        x = torch.cat([relu_(each(x)) for each in self.branches], 1)
        return max_pool2d(relu_(self.mix(x)), 3, 2)


def inception(weights):
    return nn.Sequential(
        unit(weights["stem"]),
        nn.ReLU(inplace=True),
        *(Stage(weights, at) for at in inception_stages(weights)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        linear(weights["out"]),
    )


def vgg(weights):
    layers = []
    for stage in vgg_stages(weights):
        for name in stage:
            layers += [unit(weights[name]), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(weights["out"]))


class StockBlock(nn.TransformerEncoderLayer):
    def __init__(self, weights, at, heads):
        width, inner = weights[f"up{at}"].shape
        super().__init__(width, heads, inner, dropout=0, layer_norm_eps=EPSILON, batch_first=True)
        self.self_attn.in_proj_weight.data.copy_(torch.from_numpy(weights[f"qkv{at}"].T))
        started(self.self_attn.out_proj, weights[f"mix{at}"].T)
        self.linear1, self.linear2 = linear(weights[f"up{at}"]), linear(weights[f"down{at}"])
        self.mask = nn.Transformer.generate_square_subsequent_mask(len(weights["positions"]))

    def forward(self, x):
        return super().forward(x, self.mask, is_causal=True)


class DecoderBlock(nn.Module):
    def __init__(self, weights, at, heads):
        super().__init__()
        self.qkv, self.mix, self.up, self.down = (
            linear(weights[f"{name}{at}"]) for name in ("qkv", "mix", "up", "down")
        )
        self.first, self.second = (nn.LayerNorm(self.mix.in_features, EPSILON) for _ in range(2))
        self.heads = heads

    def forward(self, x):
        qkv = self.qkv(self.first(x)).chunk(3, dim=-1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in qkv)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        # Its default form is its quickest, and within 0.0005 of Flax's default.
        return x + self.down(gelu(self.up(self.second(x))))


class Gpt(nn.Module):
    def __init__(self, weights, heads, stock):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.from_numpy(weights["table"]), freeze=False)
        self.positions = nn.Parameter(torch.from_numpy(weights["positions"]))
        self.blocks = nn.Sequential(
            *(
                (StockBlock if stock else DecoderBlock)(weights, at, heads)
                for at in gpt_layers(weights)
            ),
            nn.Identity() if stock else nn.LayerNorm(len(weights["out"]), EPSILON),
            linear(weights["out"]),
        )

    def forward(self, ids):
        return self.blocks(self.table(ids) + self.positions).flatten(0, 1)


NETWORKS = {
    "mlp": Mlp,
    "lenet": LeNet,
    "lstm": Lstm,
    "bag": Bag,
    "resnet": resnet,
    "inception": inception,
    "vgg": vgg,
}


def ready_inputs(workload, x):
    if workload.model == "mlp":
        return [torch.from_numpy(x)]
    if workload.model == "gpt":
        return [torch.from_numpy(x).long()]
    if workload.image:
        images = torch.from_numpy(x).reshape(-1, *workload.image)
        return [images.to(memory_format=torch.channels_last)]
    ids, lengths = trimmed(x)
    arrays = (
        (ids.T, lengths) if workload.model == "lstm" else (x[x >= 0], lengths.cumsum() - lengths)
    )
    return [torch.from_numpy(np.ascontiguousarray(each, np.int64)) for each in arrays]


def parts(workload, data):
    """The model, its optimizer and the ready batches."""
    if workload.model == "gpt":
        model = Gpt(workload.initial_weights(), workload.heads, workload.stock)
        optimizer = torch.optim.Adam(model.parameters(), GPT_RATE, fused=True)
    else:
        model = NETWORKS[workload.model](workload.initial_weights())
        model.to(memory_format=torch.channels_last)
        trained = [each for each in model.parameters() if each.requires_grad]
        # The fused kernel takes no sparse gradient.
        optimizer = torch.optim.SGD(trained, RATE, workload.momentum, fused=workload.model != "bag")
    ready = [
        (ready_inputs(workload, x), torch.from_numpy(labels).long().flatten())
        for x, labels in data.batches(workload.batch_size)
    ]
    return model, optimizer, ready


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    cost = cross_entropy(model(*batch[0]), batch[1])
    cost.backward()
    optimizer.step()
    return cost.item()


def tuned(model, onednn=False, compiled=False, threads=None):
    if threads:
        torch.set_num_threads(threads)
    if onednn:
        from benchmarks.onednn import use_onednn

        use_onednn(model)
    if compiled:
        # The last workload's shapes would otherwise make this one's dynamic.
        torch.compiler.reset()
        model.compile()


def prepare_encoder(workload, data, **options):
    from benchmarks import encoder

    net, ready = encoder.module(workload), encoder.ready_batches(workload, data)
    optimizer = encoder.adam(net)
    tuned(net, **options)

    def step(batch):
        optimizer.zero_grad()
        cost = net(**batch).loss
        cost.backward()
        optimizer.step()
        return cost.item()

    return lambda batches, clock: statistics.fmean(map(step, repeated(ready, batches)))


def prepare(workload, data, **options):
    if workload.model == "encoder":
        return prepare_encoder(workload, data, **options)
    model, optimizer, ready = parts(workload, data)
    tuned(model, **options)

    def train(batches, clock):
        costs = [take_step(model, optimizer, batch) for batch in repeated(ready, batches)]
        return statistics.fmean(costs)

    return train
