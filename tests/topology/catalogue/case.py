"""What a case is, the values that it runs on, and shorthands for writing one."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import jax
import numpy as np

from oarlock import topology
from oarlock.topology import data_type, layer, parse_network

SAMPLES = 3
LENGTHS = [3, 1, 4]
NESTED_LENGTHS = [[2, 1, 3], [2], [1, 1, 2, 1]]


@dataclass(frozen=True)
class Case:
    """A small model, and what its layer "out" must compute.

    A reference takes the values `v`, a dict with each field by its data layer's name and each
    parameter by its name. The parameters of "out" go by slot alone: "w0", "wbias". Real values are
    float64. A sequence, fed or returned, is a list with an array for each sample, and a nested one
    a list of such lists. A sparse field is shown dense.

    Attributes:
        build: Returns what `parse_network` takes.
        reference: `reference(v)` is the output, in its exact shape. An integer output is compared
            exactly and has no gradient.
        in_training: The reference for training, where that differs.
        edit: Changes the ModelConfig, to reach what only a loaded config can say.
        values: Replaces random values, by key: an array, or a function of the random array.
        observe: Further entries for `v`, read from the training output, such as a dropout mask.
        gradients: `gradients(v, cotangent, training)` gives the gradients by key, where they are by
            design not the derivative of the reference.
        lengths: By field, its sequences' lengths in place of LENGTHS or NESTED_LENGTHS.
        mixes_samples: A sample's output depends on the rest of the batch by design.
        constant: A real output has no gradient.
        absolute: The absolute tolerance. 0 holds tiny values to the relative one.
    """

    name: str
    build: Callable
    reference: Callable
    _: KW_ONLY
    in_training: Callable | None = None
    edit: Callable | None = None
    values: Mapping = field(default_factory=dict)
    observe: Callable | None = None
    gradients: Callable | None = None
    lengths: Mapping = field(default_factory=dict)
    mixes_samples: bool = False
    constant: bool = False
    absolute: float = 1e-5

    def config(self):
        config = parse_network(self.build())
        if self.edit:
            self.edit(config)
        return config

    def draw(self, config, seed=0):
        """The parameters and the fields, the same on every run."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()) + seed)
        params = {each.name: _reals(random, *each.dims) / 2 for each in config.parameters}
        fields = {conf.name: self._field(random, conf) for conf in _fed_layers(config)}
        assert self.values.keys() <= by_key(params, fields).keys()
        for group in (params, fields):
            for name, drawn in group.items():
                given = self.values.get(_key(name), drawn)
                group[name] = jax.tree.map(
                    lambda old, new: np.asarray(new, old.dtype),
                    drawn,
                    jax.tree.map(given, drawn) if callable(given) else given,
                )
        return params, fields

    def _field(self, random, conf):
        kind = conf.input_type
        lengths = self.lengths.get(conf.name, [SAMPLES, LENGTHS, NESTED_LENGTHS][kind.seq_type])
        return jax.tree.map(lambda count: _DRAW[kind.type](random, count, kind.dim), lengths)


def _fed_layers(config):
    return [conf for conf in config.layers if conf.HasField("input_type")]


def packed(config, fields):
    """The batch that the compiled model takes."""
    columns = {}
    for conf in _fed_layers(config):
        as_fed = _AS_FED.get(conf.input_type.type, lambda rows: rows)
        columns[conf.name] = jax.tree.map(as_fed, fields[conf.name])
    return topology.compile(config).pack(columns)


@dataclass(frozen=True)
class MetricCase(Case):
    """A model with one evaluator. `reference(v)` is the dict of figures that it reports."""


def _reals(random, *shape):
    return random.standard_normal(shape, np.float32)


def _marks(random, count, dim):
    return (random.random((count, dim)) < 0.4).astype(np.float32)


_DRAW = {
    data_type.DENSE: _reals,
    data_type.INTEGER: lambda random, count, dim: random.integers(dim, size=count, dtype=np.int32),
    data_type.SPARSE_BINARY: _marks,
    data_type.SPARSE_FLOAT: lambda *given: _marks(*given) * _reals(*given),
}
_AS_FED = {
    data_type.SPARSE_BINARY: lambda rows: [np.flatnonzero(row).tolist() for row in rows],
    data_type.SPARSE_FLOAT: lambda rows: [
        [(at, row[at]) for at in np.flatnonzero(row)] for row in rows
    ],
}


def _key(name):
    return name.removeprefix("_out.")


def by_key(params, batch):
    """Parameters and fields in one dict, as references see them."""
    return {_key(name): value for name, value in {**params, **batch}.items()}


def dense(name, size, nesting=0):
    return layer.data(name, data_type.dense_vector(size, nesting))


def integer(name, classes, nesting=0):
    return layer.data(name, data_type.integer_value(classes, nesting))


def each_sequence(function, *fields):
    """`function` of the fields' arrays, for each innermost sequence in turn."""
    if isinstance(fields[0], list):
        return [each_sequence(function, *parts) for parts in zip(*fields, strict=True)]
    return function(*fields)


def image(name, channels, height, width):
    return layer.data(name, data_type.dense_vector(channels * height * width), height, width)


def conf_of(config, name="out"):
    return next(conf for conf in config.layers if conf.name == name)


def retype(type):
    """An edit that gives "out" another name of its type."""
    return lambda config: setattr(conf_of(config), "type", type)


def as_paddle(config):
    """An edit that clears our own switches, which leaves what Paddle would have written."""
    for conf in config.layers:
        for message in (conf, *(each.pool_conf for each in conf.inputs)):
            for found, _ in message.ListFields():
                if found.number >= 1000 and found.name != "input_type":
                    message.ClearField(found.name)
