"""A model with its parameters, run one call at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import parameters, proto
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.files import PathLike
from oarlock.base.memory import shortfall
from oarlock.compat.paddle.swig_paddle.arguments import Arguments, slots_of
from oarlock.compat.paddle.swig_paddle.arrays import UnsupportError, index_below
from oarlock.compat.paddle.swig_paddle.configs import ModelConfig
from oarlock.compat.paddle.swig_paddle.evaluator import Evaluator
from oarlock.compat.paddle.swig_paddle.flags import FLAGS
from oarlock.compat.paddle.swig_paddle.inputs import Inputs
from oarlock.compat.paddle.swig_paddle.parameter import Parameter, ValuePool
from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.compat.paddle.swig_paddle.printers import Printers
from oarlock.compat.paddle.updates.buffers import NUM_PARAMETER_TYPES, PARAMETER_MOMENTUM
from oarlock.compat.paddle.updates.rules import GRADIENT, VALUE
from oarlock.compat.paddle.weights import read_weights
from oarlock.parameters import IParameterPool, ParameterFlag
from oarlock.topology.compiler.vertex import bound_slots
from oarlock.topology.kinds.base import BIAS, kind_of

PASS_TRAIN, PASS_TEST, PASS_GC = range(3)
CREATE_MODE_NORMAL, CREATE_MODE_SGD_SPARSE_CPU_TRAINING, CREATE_MODE_TESTING = 0, 3, 4

_MODES = (CREATE_MODE_NORMAL, CREATE_MODE_SGD_SPARSE_CPU_TRAINING, CREATE_MODE_TESTING)
_USUAL_TYPES = (VALUE, GRADIENT, PARAMETER_MOMENTUM)

Callback = Callable[[Parameter], object]


class GradientMachine(IParameterPool):
    """Its parameters are zero until `randParameters` or `loadParameters`, or you fill them.

    It is also a pool of their values.
    """

    def __init__(self, config: proto.ModelConfig, mode: int, types: Iterable[int]) -> None:
        if mode not in _MODES:
            raise ArgumentError(f"mode must be a CREATE_MODE_ constant, got {describe(mode)}.")
        self._inputs = Inputs(config)
        self._config = config = self._inputs.config
        for conf in config.layers:
            kind_of(conf)
        self._printers = Printers(self._inputs)
        wanted = {index_below(each, NUM_PARAMETER_TYPES, "buffer type") for each in types}
        wanted = {VALUE} if mode == CREATE_MODE_TESTING else {VALUE, *wanted}
        total = sum(each.size for each in config.parameters)
        if problem := shortfall(4 * total * len(wanted)):
            raise ConfigError(f"The model has {total:,} weights, and creating them {problem}.")
        self._parameters = [
            Parameter(each, id, wanted) for id, each in enumerate(config.parameters)
        ]
        self._pool = ValuePool(self._parameters)
        self._completion = _order_of_completion(config, self._parameters)
        self._seed = FLAGS.seed
        self._draws = self._steps = 0
        self._pass: Pass | None = None

    @staticmethod
    def createFromConfigProto(
        protoObj: ModelConfig | proto.ModelConfig,
        createMode: int = CREATE_MODE_NORMAL,
        paramTypes: Iterable[int] = _USUAL_TYPES,
    ) -> "GradientMachine":
        """With buffers of the types given, or under CREATE_MODE_TESTING with values alone."""
        return GradientMachine(ModelConfig._unwrapped(protoObj), createMode, paramTypes)

    createByModelConfig = createFromConfigProto

    @staticmethod
    def createByConfigProtoStr(
        protoStr: bytes,
        mode: int = CREATE_MODE_NORMAL,
        parameterTypes: Iterable[int] = _USUAL_TYPES,
    ) -> "GradientMachine":
        """As `createFromConfigProto`, from a ModelConfig in binary."""
        config = ModelConfig.createFromProtoString(protoStr)
        return GradientMachine.createFromConfigProto(config, mode, parameterTypes)

    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        """A parameter's value buffer, in its shape."""
        return self._pool.get_parameter(name, flag)

    def get_names(self) -> list[str]:
        """The parameters' names."""
        return self._pool.get_names()

    def getParameterSize(self) -> int:
        """The number of parameters."""
        return len(self._parameters)

    def getParameter(self, i: int) -> Parameter:
        """The parameter with this id."""
        return self._parameters[index_below(i, len(self._parameters), "parameter")]

    def getParameters(self) -> Iterator[Parameter]:
        """All parameters, in the order of their ids."""
        return iter(self._parameters)

    def getNonStaticParameters(self) -> Iterator[Parameter]:
        """Those that training changes by their gradients."""
        return (each for each in self._parameters if not each._config.is_static)

    def getNonStaticParameterSize(self) -> int:
        """The number of those."""
        return len(self._completion)

    def getNonStaticParameter(self, i: int) -> Parameter:
        """The one at this place among those."""
        place = index_below(i, len(self._completion), "parameter that is not static")
        return list(self.getNonStaticParameters())[place]

    def randParameters(self) -> None:
        """Draw initial values. A repeated call draws others."""
        self._fill(parameters.create(self._config, seed=self._seed + self._draws))
        self._draws += 1

    def loadParameters(self, path: PathLike) -> None:
        """Read every value from a pass folder, or anything else that `parameters.load` reads."""
        self._fill(read_weights(self._config, path, FLAGS.missing, self._seed))

    def start(self) -> None:
        """Nothing need be started."""

    def finish(self) -> None:
        """Nothing need be finished."""

    def onPassEnd(self) -> None:
        """Nothing need be done at the end of a pass."""

    def prefetch(self, inArgs: Arguments) -> None:
        """Nothing need be fetched: all rows of all parameters are here."""

    def forward(self, inArgs: Arguments, outArgs: Arguments, passType: int) -> None:
        """Fill `outArgs` with a slot for each output. A cost has one value a row."""
        outputs = slots_of(outArgs, "outArgs")
        outputs[:] = self._finish(self._begin(inArgs, passType)).slots()

    def forwardTest(self, inArgs: Arguments) -> list[dict[str, Any]]:
        """For each output in test mode, its "value", "id" and "prob" as arrays or None."""
        return [each.as_dict() for each in self._finish(self._begin(inArgs, PASS_TEST)).slots()]

    def backward(self, callback: Callback | None = None) -> None:
        """Add the gradients of the latest forward pass's summed costs to the buffers.

        Then `callback` gets each parameter that is not static, those of the last layer first.
        """
        self._check_backward(callback)
        latest = self._latest("backward")
        self._add_gradients(latest, latest.gradients(), callback)

    def forwardBackward(
        self, inArgs: Arguments, outArgs: Arguments, passType: int, callback: Callback | None = None
    ) -> None:
        """`forward` and `backward`, in less time than the two calls take."""
        self._check_backward(callback)
        outputs, begun = slots_of(outArgs, "outArgs"), self._begin(inArgs, passType)
        gradients = begun.gradients()
        outputs[:] = self._finish(begun).slots()
        self._add_gradients(begun, gradients, callback)

    def getLayerOutputs(self, layerNames: str | Sequence[str]) -> dict[str, dict[str, Any]]:
        """These layers' values in the latest forward pass, by name, each as in `forwardTest`."""
        names = (layerNames,) if isinstance(layerNames, str) else tuple(layerNames)
        slots = self._latest("getLayerOutputs").slots(names)
        return {name: slot.as_dict() for name, slot in zip(names, slots, strict=True)}

    def getLayerOutput(self, layerName: str) -> Arguments:
        """One layer's value in the latest forward pass, in the only slot."""
        arguments = Arguments()
        arguments._slots = self._latest("getLayerOutput").slots((layerName,))
        return arguments

    def makeEvaluator(self) -> Evaluator:
        """For all of the config's evaluators. A text printer's file starts afresh."""
        self._printers.start()
        return Evaluator()

    def eval(self, evaluator: Evaluator) -> None:
        """Add the latest forward pass to the evaluator's totals, and run the printers on it."""
        if not isinstance(evaluator, Evaluator):
            raise ArgumentError(f"eval needs what makeEvaluator gives, got {describe(evaluator)}.")
        evaluator._add(latest := self._latest("eval"))
        self._printers.evaluate(latest)

    def _fill(self, values: Mapping[str, NDArray[Any]]) -> None:
        for name, array in self._pool.arrays.items():
            array[...] = values[name]

    def _begin(self, arguments: Arguments, pass_type: int) -> Pass:
        if pass_type not in (PASS_TRAIN, PASS_TEST, PASS_GC):
            raise ArgumentError(f"passType must be a PASS_ constant, got {describe(pass_type)}.")
        batch = self._inputs.batch(arguments)
        weights = {name: array.copy() for name, array in self._pool.arrays.items()}
        # A gradient check needs the same dropout at every call.
        step = self._steps + 1 if pass_type == PASS_TRAIN else 0
        return Pass(batch, weights, pass_type != PASS_TEST, self._seed, step)

    def _finish(self, begun: Pass) -> Pass:
        for name, value in begun.forward().state.items():
            self._pool.arrays[name][...] = value
        self._pass, self._steps = begun, max(self._steps, begun.step)
        self._printers.print_layers(begun)
        return begun

    def _latest(self, call: str) -> Pass:
        if self._pass is None:
            raise UnsupportError(f"{call} needs a forward pass before it.")
        return self._pass

    def _check_backward(self, callback: object) -> None:
        if callback is not None and not callable(callback):
            raise ArgumentError(f"callback must be a function, got {describe(callback)}.")
        if any(GRADIENT not in each._buffers for each in self._completion):
            raise UnsupportError(
                "This machine has no gradient buffers. Create it with CREATE_MODE_NORMAL, and with "
                "PARAMETER_GRADIENT among its types."
            )

    def _add_gradients(
        self, latest: Pass, gradients: Mapping[str, Any], callback: Callback | None
    ) -> None:
        for parameter in self._completion:
            if (name := parameter.getName()) in gradients:
                parameter._buffers[GRADIENT] += np.asarray(gradients[name]).ravel()
            if parameter._config.sparse_update and (rows := latest.rows_read(name)) is not None:
                parameter._note_rows(rows)
        if callback is not None:
            for parameter in self._completion:
                callback(parameter)


def _order_of_completion(config: proto.ModelConfig, all: Sequence[Parameter]) -> list[Parameter]:
    """Backwards through the layers, a bias first. A shared parameter waits for its first user."""
    uses = []
    for conf in reversed(config.layers):
        slots = bound_slots(conf)
        uses += [slots[slot] for slot in sorted(slots, key=lambda slot: slot != BIAS)]
    last = {name: at for at, name in enumerate(uses)}
    trained = (each for each in all if not each._config.is_static)
    return sorted(trained, key=lambda each: last.get(each.getName(), len(uses)))
