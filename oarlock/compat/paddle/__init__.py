"""PaddlePaddle 0.11's Python configs, its step-by-step API and its update rules."""

from oarlock.compat.paddle import optimizer, swig_paddle
from oarlock.compat.paddle.parsing import parse_config
from oarlock.compat.paddle.swig_paddle import DataProviderConverter

__all__ = ["DataProviderConverter", "optimizer", "parse_config", "swig_paddle"]
