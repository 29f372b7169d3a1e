"""What a case is, the values that it runs on, and shorthands for writing one."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from oarlock.topology import data_type, layer, parse_network

SAMPLES = 3


@dataclass(frozen=True)
class Case:
    """A small model, and what its layer "out" must compute.

    A reference takes the values `v`, a dict with each field by its data layer's name and each
    parameter by its name. The parameters of "out" go by slot alone: "w0", "wbias". Real values are
    float64, and fields are as a user feeds them.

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
    absolute: float = 1e-5

    def config(self):
        config = parse_network(self.build())
        if self.edit:
            self.edit(config)
        return config

    def draw(self, config):
        """The parameters and the batch, the same on every run."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        params = {each.name: _reals(random, *each.dims) / 2 for each in config.parameters}
        batch = {
            conf.name: _DRAW[conf.input_type.type, conf.input_type.seq_type](random, conf.size)
            for conf in config.layers
            if conf.type == "data"
        }
        assert self.values.keys() <= by_key(params, batch).keys()
        for group in (params, batch):
            for name, drawn in group.items():
                given = self.values.get(_key(name), drawn)
                group[name] = np.asarray(given(drawn) if callable(given) else given, drawn.dtype)
        return params, batch


@dataclass(frozen=True)
class MetricCase(Case):
    """A model with one evaluator. `reference(v)` is the dict of figures that it reports."""


def _reals(random, *shape):
    return random.standard_normal(shape, np.float32)


# By the type and seq_type of an InputType.
_DRAW = {
    (data_type.DENSE, 0): lambda random, dim: _reals(random, SAMPLES, dim),
    (data_type.INTEGER, 0): lambda random, dim: random.integers(dim, size=SAMPLES, dtype=np.int32),
}


def _key(name):
    return name.removeprefix("_out.")


def by_key(params, batch):
    """Parameters and fields in one dict, as references see them."""
    return {_key(name): value for name, value in {**params, **batch}.items()}


def dense(name, size):
    return layer.data(name, data_type.dense_vector(size))


def integer(name, classes):
    return layer.data(name, data_type.integer_value(classes))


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
