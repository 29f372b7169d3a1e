"""What a layer kind is, what it is given, and the registry of kinds."""

import json
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp

from oarlock.base.errors import ArgumentError, ConfigError, choices
from oarlock.proto import LayerConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.consumer import Consumer

BIAS = "wbias"


@dataclass(frozen=True)
class Weight:
    """A parameter that a layer needs, and the normal distribution that it starts from.

    With `is_state` it has no gradient, and the layer sets it with `Run.update`.
    """

    shape: Shape
    _: KW_ONLY
    mean: float = 0.0
    std: float = 0.0
    is_state: bool = False


class Run:
    """One layer's part in one forward pass.

    Attributes:
        training: Whether this is a training pass.
        num_samples: The number of samples in the batch.
        dtype: The type for costly products: float32, or bfloat16.
        step: The number of the training step, as a traced int32. It is 0 where there is none.
        frozen: The slots of the layer's weights that the trainer has frozen.
    """

    def __init__(
        self,
        layer: str,
        training: bool,
        num_samples: int,
        key: jax.Array | None,
        dtype: Any = jnp.float32,
        *,
        step: Any = 0,
        frozen: frozenset[str] = frozenset(),
    ) -> None:
        self.training = training
        self.dtype = dtype
        self.step = step
        self.frozen = frozen
        self.num_samples = num_samples
        self.updates: dict[str, jax.Array] = {}
        self.written: dict[str, jax.Array] = {}
        self._layer = layer
        self._key = key
        self._draws = 0

    def key(self) -> jax.Array:
        """A new random key, which depends on the pass's key and this layer's name."""
        if self._key is None:
            raise ArgumentError(
                f"Layer {self._layer!r} draws random numbers here. Pass key=jax.random.key(step)."
            )
        self._draws += 1
        own = jax.random.fold_in(self._key, zlib.crc32(self._layer.encode()))
        return jax.random.fold_in(own, self._draws)

    def key_if_given(self) -> jax.Array | None:
        """As `key`, for a layer that cannot tell whether it will need one."""
        return None if self._key is None else self.key()

    def product(self, multiply: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        """`multiply(*operands)` in the run's `dtype`, given back in the first operand's type.

        Add a bias afterwards, so that precision="bfloat16" rounds the product alone.

        Example:
            run.product(jnp.matmul, inputs[0].rows, weights["w0"]) + weights["wbias"]
        """
        if self.dtype == jnp.float32:
            return multiply(*operands)
        return multiply(*(each.astype(self.dtype) for each in operands)).astype(operands[0].dtype)

    def update(self, slot: str, value: jax.Array) -> None:
        """Give a state weight its next value. A training step keeps it, unless it is frozen."""
        if slot not in self.frozen:
            self.updates[slot] = jax.lax.stop_gradient(value)


class LayerKind(Consumer):
    """A type of layer: its shape rule, its parameters and its forward function.

    One instance is made for each layer of the type. The compiler applies the layer's activation
    and dropout to what `forward` returns.

    Attributes:
        conf: The layer's message.
        output: The spec of its output, which `setup` returned.
        weights: Its parameters by slot, filled by `setup`. `w0`, `w1`, ... belong to the inputs of
            those numbers, `wbias` is the bias, and any other name may be used too.
        extras: The specs of further outputs, filled by `setup`.
        lookups: For each weight that only `tables.look_up` or a sparse `tables.times` reads, the
            number of the input that picks its rows. The step may then supply those rows alone.
        keeps_dtypes: Its weights come in the dtypes that the pool has them in, not as float32.
        low_precision: With precision="bfloat16", all its weights and real inputs come in that
            type, and its result is made float32 again. `Run.product` rounds a product alone.
    """

    applies_activation: ClassVar[bool] = True
    needs_batch_first: ClassVar[bool] = True
    low_precision: ClassVar[bool] = False
    keeps_dtypes: ClassVar[bool] = False

    def __init__(self, conf: LayerConfig, inputs: Sequence[Spec]) -> None:
        self.conf = conf
        super().__init__(inputs)
        self.weights: dict[str, Weight] = {}
        self.extras: dict[str, Spec] = {}
        self.lookups: dict[str, int] = {}
        if self.needs_batch_first and any(spec.batch_axis for spec in self.inputs):
            raise self.error("needs inputs whose first axis is the batch.")
        self.output = self.setup()
        if self.rowwise and inputs:
            steps = inputs[0].steps
            self.output = replace(self.output, steps=steps)
            self.extras = {name: replace(spec, steps=steps) for name, spec in self.extras.items()}

    @abstractmethod
    def setup(self) -> Spec:
        """Check `conf` against `inputs`, fill `weights`, and return the output's spec."""

    @abstractmethod
    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array | Value:
        """Compute the output, as a pure JAX function. Weights come in their declared shapes."""

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that `layer.of_kind` was given for this layer."""
        try:
            return dict(json.loads(self.conf.options or "{}"))
        except (ValueError, TypeError):
            raise self.error("has options that are not a JSON object.") from None

    def accepts_size(self, size: int) -> bool:
        """Whether `conf` may record this size. Paddle gives ids their number of classes."""
        return size in (0, self.output.size, self.output.classes)

    @property
    def subject(self) -> str:
        return _subject(self.conf)

    def source_name(self, index: int) -> str:
        return self.conf.inputs[index].input_layer_name


class CostKind(LayerKind):
    """A layer whose output joins the model's cost."""

    applies_activation = False
    # Whether the mean of its output is the batch's cost, whatever `total` divides by.
    outputs_shares = False

    @property
    def has_own_normaliser(self) -> bool:
        """Whether `total` may divide by anything but the number of samples."""
        return type(self).total is not CostKind.total

    def total(self, value: Value, run: Run) -> tuple[jax.Array, jax.Array | float]:
        """The batch's cost as a sum, and the normaliser that makes it a mean. Padding is zero."""
        return jnp.sum(value.data), run.num_samples


def layer_error(conf: LayerConfig, complaint: str) -> ConfigError:
    """An error about the layer of `conf`, which may have no name yet."""
    return ConfigError(f"{_subject(conf)} {complaint}")


def _subject(conf: LayerConfig) -> str:
    return f"Layer {conf.name!r} ({conf.type})" if conf.name else f"This {conf.type} layer"


KINDS: dict[str, type[LayerKind]] = {}

K = TypeVar("K", bound=type[LayerKind])


def layer_kind(*types: str) -> Callable[[K], K]:
    """Register a LayerKind class under the values of `LayerConfig.type` that it runs.

    Registering a name again replaces your earlier class, so a notebook cell can be run twice.
    oarlock's own types cannot be replaced.
    """
    if not types or not all(isinstance(name, str) and name for name in types):
        raise ArgumentError('layer_kind takes the name of the type, as in @layer_kind("scale").')

    def register(kind: K) -> K:
        if not (isinstance(kind, type) and issubclass(kind, LayerKind)):
            raise ArgumentError(f"@layer_kind needs a subclass of LayerKind, got {kind!r}.")
        for name in types:
            if name in KINDS and is_built_in(KINDS[name]) and not is_built_in(kind):
                raise ArgumentError(f"Layer type {name!r} is built in. Choose another name.")
        KINDS.update(dict.fromkeys(types, kind))
        return kind

    return register


def is_built_in(kind: type[LayerKind]) -> bool:
    """Whether oarlock itself defines `kind`."""
    return kind.__module__.startswith("oarlock.")


def kind_of(conf: LayerConfig) -> type[LayerKind]:
    """The class that runs a layer."""
    if conf.type not in KINDS:
        raise layer_error(
            conf,
            f"has a type that oarlock cannot run. {choices(conf.type, sorted(KINDS))} A type of "
            "your own needs its @layer_kind class to be imported first.",
        )
    return KINDS[conf.type]
