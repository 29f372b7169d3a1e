"""A solver class for each update rule."""

from typing import Any

from oarlock.base.files import PathLike
from oarlock.compat.caffe.settings import settings_of
from oarlock.compat.caffe.solver import Solver
from oarlock.proto.caffe_pb2 import SolverParameter


class SGDSolver(Solver):
    """Gradient descent with momentum, whatever the file's `type`. Its siblings are alike."""

    _type = "SGD"


class NesterovSolver(Solver):
    """Nesterov's momentum."""

    _type = "Nesterov"


class AdaGradSolver(Solver):
    """AdaGrad."""

    _type = "AdaGrad"


class RMSPropSolver(Solver):
    """RMSProp."""

    _type = "RMSProp"


class AdaDeltaSolver(Solver):
    """AdaDelta."""

    _type = "AdaDelta"


class AdamSolver(Solver):
    """Adam."""

    _type = "Adam"


def get_solver(prototxt: PathLike | SolverParameter, **options: Any) -> Solver:
    """The solver of the class that the file's `type` names. `options` are those of `Solver`."""
    settings = settings_of(prototxt)
    found = (each for each in Solver.__subclasses__() if each._type == settings.message.type)
    return next(found, Solver)(settings, **options)
