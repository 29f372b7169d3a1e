"""What layers and metrics share: saying what they need of their inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from oarlock.base.errors import ConfigError
from oarlock.topology.compiler.values import Spec, Steps, Value

_NESTINGS = ("one row a sample", "a sequence", "a nested sequence")


class LengthRule(NamedTuple):
    """For the feeder to check: `steps` has the lengths of `other`, or at `most` that many steps.

    With neither, it is never empty.
    """

    subject: str
    steps: Steps
    other: Steps | None
    most: int | None = None


class Consumer(ABC):
    """Something with inputs.

    Attributes:
        rowwise: Each row is handled on its own, so sequences need no special code. All inputs
            must then be sequences of the same lengths, or none may be.
        inputs: The specs of the inputs.
        real_inputs: The numbers of the inputs that `real_input` was asked for.
        length_rules: What the feeder must check of the samples.
    """

    rowwise: ClassVar[bool] = True

    def __init__(self, inputs: Sequence[Spec]) -> None:
        self.inputs = tuple(inputs)
        self.real_inputs: set[int] = set()
        self.length_rules: list[LengthRule] = []
        self._pairs: list[tuple[int, int]] = []
        for index in range(1, len(inputs) if self.rowwise else 0):
            depths = len(inputs[0].steps), len(inputs[index].steps)
            if depths[0] != depths[1]:
                raise self.error(
                    f"pairs the rows of its inputs, but its {self.input_name(0)} is "
                    f"{_NESTINGS[depths[0]]} and its {self.input_name(index)} is "
                    f"{_NESTINGS[depths[1]]}. Use layer.pooling, last_seq or expand on one of them."
                )
            self.pair_steps(0, index)

    @property
    @abstractmethod
    def subject(self) -> str:
        """How an error message starts: "Layer 'x' (fc)"."""

    @abstractmethod
    def source_name(self, index: int) -> str:
        """The name of the layer that an input reads, or "" if it has none yet."""

    def error(self, complaint: str) -> ConfigError:
        """An error that names this. `complaint` goes on from the name: "needs ..."."""
        return ConfigError(f"{self.subject} {complaint}")

    def input_name(self, index: int) -> str:
        """An input as an error message should call it."""
        name = self.source_name(index)
        return f"input {name!r}" if name else f"input {index}"

    def expect_inputs(self, least: int, most: float | None = None) -> None:
        """Refuse any other number of inputs. `most` defaults to `least`."""
        most = least if most is None else most
        if not least <= len(self.inputs) <= most:
            more = "" if most == least else " or more" if most == float("inf") else f" to {most}"
            raise self.error(f"takes {least}{more} input(s), but has {len(self.inputs)}.")

    def real_input(self, index: int, *, sparse: bool = False) -> Spec:
        """The spec of an input that must hold real numbers, and may be `sparse` or not."""
        spec = self.inputs[index]
        self.real_inputs.add(index)
        if spec.classes is not None:
            raise self.error(
                f"needs real numbers, but its {self.input_name(index)} is "
                f"integer_value({spec.classes}). Declare that input as a dense_vector, or put a "
                "layer.embedding between them."
            )
        if spec.sparse and not sparse:
            raise self.error(
                f"needs dense values, but its {self.input_name(index)} is sparse. Put a layer.fc "
                "between them, or declare that input as a dense_vector."
            )
        return spec

    def id_input(self, index: int) -> int:
        """The number of classes of an input that must hold one integer a row."""
        spec = self.inputs[index]
        if spec.classes is None or spec.size != 1:
            raise self.error(
                f"needs one integer a row from its {self.input_name(index)}. Give that an "
                "integer_value type; for a loaded config, do so in data_types."
            )
        return spec.classes

    def sequence_input(self, index: int, depth: int | None = None) -> Spec:
        """The spec of an input that must be a sequence, or be nested exactly `depth` deep."""
        spec = self.inputs[index]
        found = len(spec.steps)
        if found == 0 if depth is None else found != depth:
            raise self.error(
                f"needs {_NESTINGS[1 if depth is None else depth]}, but its "
                f"{self.input_name(index)} is {_NESTINGS[found]}. Check the types of the data "
                "layers; a loaded config gets them from data_types."
            )
        return spec

    def pair_steps(self, lead: int, index: int) -> None:
        """Need input `index` to have the lengths of the outer levels of input `lead`.

        It then arrives with the same rows.
        """
        pairs = zip(self.inputs[index].steps, self.inputs[lead].steps, strict=False)
        for steps, other in pairs:
            if steps is not other and steps.field and other.field:
                self.length_rules.append(LengthRule(self._in_a_sentence(), steps, other))
        if self.inputs[index].steps:
            self._pairs.append((lead, index))

    def refuse_empty(self, index: int, level: int = 0) -> None:
        """Have the feeder refuse a sample in which this level of an input has no steps."""
        steps = self.inputs[index].steps[level]
        if steps.field:
            self.length_rules.append(LengthRule(self._in_a_sentence(), steps, None))

    def limit_length(self, index: int, most: int) -> None:
        """Have the feeder refuse a sample in which an input has more steps."""
        steps = self.inputs[index].steps[0]
        self.length_rules.append(LengthRule(self._in_a_sentence(), steps, None, most))

    def paired(self, values: Sequence[Value]) -> list[Value]:
        """The inputs of one batch, laid out as `pair_steps` asked."""
        paired = list(values)
        for lead, index in self._pairs:
            levels = paired[lead].levels[: len(paired[index].levels)]
            paired[index] = paired[index].laid_out_as(levels)
        return paired

    def _in_a_sentence(self) -> str:
        return self.subject[0].lower() + self.subject[1:]
