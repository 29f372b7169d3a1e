"""What a data provider gets from `from paddle.trainer.PyDataProvider2 import *`."""

# ruff: noqa: F403

from types import SimpleNamespace as _Names

from oarlock.compat.paddle.data_types import *
from oarlock.compat.paddle.providers import provider as provider

CacheType = _Names(NO_CACHE=0, CACHE_PASS_IN_MEM=1)
DataType = _Names(Dense=0, SparseNonValue=1, SparseValue=2, Index=3)
SequenceType = _Names(NO_SEQUENCE=0, SEQUENCE=1, SUB_SEQUENCE=2)
xrange, unicode, basestring = range, str, str
