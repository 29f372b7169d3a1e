"""Ready-made event handlers."""

from oarlock.trainer.handlers.progress_bar import ProgressBar

__all__ = ["ProgressBar"]
