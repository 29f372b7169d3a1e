"""Convolutional nets and decoders in Flax, as its users write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.workloads import (
    EPSILON,
    gpt_layers,
    inception_stages,
    resnet_blocks,
    vgg_stages,
    weights_for_channels_last,
)
from oarlock.topology import data_type, from_linen


def resnet(shapes):
    class ResNet(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            def unit(x, name, stride=1):
                filters, _, size, _ = shapes[name]
                x = nn.Conv(filters, (size, size), stride, size // 2, use_bias=False, name=name)(x)
                return nn.BatchNorm(not train, momentum=0.9, epsilon=EPSILON)(x)

            x = nn.relu(unit(x, "stem"))
            for name, stride in resnet_blocks(shapes):
                y = unit(nn.relu(unit(x, f"{name}_a", stride)), f"{name}_b")
                x = nn.relu(y + (x if stride == 1 else unit(x, f"{name}_skip", stride)))
            return nn.Dense(shapes["out"][1], name="out")(x.mean(axis=(1, 2)))

    return ResNet()


def inception(shapes):
    class Inception(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            def unit(x, name):
                x = nn.Conv(shapes[name][0], shapes[name][2:], use_bias=False, name=name)(x)
                return nn.relu(nn.BatchNorm(not train, momentum=0.9, epsilon=EPSILON)(x))

            x = unit(x, "stem")
            for at in inception_stages(shapes):
                x = jnp.concatenate([unit(x, f"branch{at}_{size}") for size in (1, 3, 5)], -1)
                x = nn.max_pool(unit(x, f"mix{at}"), (3, 3), (2, 2))
            return nn.Dense(shapes["out"][1], name="out")(x.mean(axis=(1, 2)))

    return Inception()


def vgg(shapes):
    class Vgg(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            for stage in vgg_stages(shapes):
                for name in stage:
                    x = nn.Conv(shapes[name][0], (3, 3), use_bias=False, name=name)(x)
                    x = nn.relu(nn.BatchNorm(not train, momentum=0.9, epsilon=EPSILON)(x))
                x = nn.max_pool(x, (2, 2), (2, 2))
            return nn.Dense(shapes["out"][1], name="out")(x.mean(axis=(1, 2)))

    return Vgg()


def transformer(shapes, heads):
    def dense(name, x):
        return nn.Dense(shapes[name][1], name=name)(x)

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, ids, train):
            x = nn.Embed(*shapes["table"], name="table")(ids)
            x += nn.Embed(*shapes["positions"], name="positions")(jnp.arange(ids.shape[1]))
            for at in gpt_layers(shapes):
                attention = nn.MultiHeadAttention(heads, name=f"attention{at}")
                x = nn.LayerNorm(EPSILON)(x + attention(x, mask=nn.make_causal_mask(ids)))
                x = nn.LayerNorm(EPSILON)(x + dense(f"down{at}", nn.relu(dense(f"up{at}", x))))
            return dense("out", x)

    return Transformer()


def gpt(shapes, heads):
    def dense(name, x):
        return nn.Dense(shapes[name][1], name=name)(x)

    def attention(qkv):
        batch, length, _ = qkv.shape
        q, k, v = (each.reshape(batch, length, heads, -1) for each in jnp.split(qkv, 3, axis=-1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v).reshape(batch, length, -1)

    class Gpt(nn.Module):
        @nn.compact
        def __call__(self, ids, train):
            x = nn.Embed(*shapes["table"], name="table")(ids)
            x += nn.Embed(*shapes["positions"], name="positions")(jnp.arange(ids.shape[1]))
            for at in gpt_layers(shapes):
                x += dense(f"mix{at}", attention(dense(f"qkv{at}", nn.LayerNorm(EPSILON)(x))))
                x += dense(f"down{at}", nn.gelu(dense(f"up{at}", nn.LayerNorm(EPSILON)(x))))
            return dense("out", nn.LayerNorm(EPSILON)(x))

    return Gpt()


def initial_variables(workload, module, example):
    """Like the peers, it draws no random weights, since the shared ones would replace them."""
    weights = weights_for_channels_last(workload)

    def value(path, leaf):
        layer, kind = path[-2].key, path[-1].key
        if kind == "kernel" and (at := path[1].key.removeprefix("attention")).isdigit():
            parts = *np.split(weights[f"qkv{at}"], 3, axis=1), weights[f"mix{at}"]
            return parts[("query", "key", "value", "out").index(layer)].reshape(leaf.shape)
        if kind in ("kernel", "embedding"):
            return weights[layer]
        return np.full(leaf.shape, kind in ("scale", "var"), np.float32)

    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), example, train=False))
    return jax.tree.map_with_path(value, shapes)


def loss(net, batch, training):
    logits = net(batch["x"], train=training)
    costs = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return costs.reshape(len(costs), -1).mean(axis=1)


def topology_of(workload):
    if workload.model == "gpt":
        length = workload.shapes["positions"][0]
        module = (transformer if workload.stock else gpt)(workload.shapes, workload.heads)
        example = np.zeros((1, length), np.int32)
        inputs = dict.fromkeys(("x", "label"), data_type.array(length, "int32"))
    else:
        shape = (*workload.image[1:], workload.image[0])
        networks = {each.__name__: each for each in (resnet, inception, vgg)}
        module = networks[workload.model](workload.shapes)
        example = np.zeros((1, *shape), np.float32)
        classes = workload.shapes["out"][1]
        inputs = {"x": data_type.array(shape), "label": data_type.integer_value(classes)}
    return from_linen(loss, module, initial_variables(workload, module, example), inputs)
