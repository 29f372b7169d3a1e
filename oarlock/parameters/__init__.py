"""The parameter pool: the one owner of a model's weights."""

from oarlock.parameters.initial import create
from oarlock.parameters.interface import IParameterPool, ParameterFlag
from oarlock.parameters.matching import UpdateReport
from oarlock.parameters.pool import ParameterPool, load

__all__ = ["IParameterPool", "ParameterFlag", "ParameterPool", "UpdateReport", "create", "load"]
