"""Ready-made event handlers, and the learning-rate finder."""

from oarlock.trainer.handlers.early_stopping import EarlyStopping
from oarlock.trainer.handlers.evaluate_every import EvaluateEvery
from oarlock.trainer.handlers.filters import on
from oarlock.trainer.handlers.history import History
from oarlock.trainer.handlers.logs import CSVLog, JSONLinesLog
from oarlock.trainer.handlers.plateau import ReduceOnPlateau
from oarlock.trainer.handlers.profiler import Profiler
from oarlock.trainer.handlers.progress_bar import ProgressBar
from oarlock.trainer.handlers.rate_finder import RateSweep, find_learning_rate
from oarlock.trainer.handlers.save_best import SaveBest
from oarlock.trainer.handlers.tensorboard_log import TensorBoard
from oarlock.trainer.handlers.time_limit import TimeLimit

__all__ = [
    "CSVLog",
    "EarlyStopping",
    "EvaluateEvery",
    "History",
    "JSONLinesLog",
    "Profiler",
    "ProgressBar",
    "RateSweep",
    "ReduceOnPlateau",
    "SaveBest",
    "TensorBoard",
    "TimeLimit",
    "find_learning_rate",
    "on",
]
