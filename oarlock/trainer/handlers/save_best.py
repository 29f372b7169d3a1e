"""Keeping the best weights in a file."""

from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike, as_path
from oarlock.base.ranks import is_root
from oarlock.parameters.files import write_weights
from oarlock.trainer.events import EndPass, TestResult
from oarlock.trainer.handlers.monitor import Mode, Monitor, Source


class SaveBest(Monitor):
    """Writes the weights that were tested to a `.safetensors` file whenever a result is the best.

    The file is replaced atomically. The other arguments are those of `EarlyStopping`.
    """

    def __init__(
        self,
        path: PathLike,
        monitor: str = "cost",
        *,
        min_delta: float = 0.0,
        mode: Mode = None,
        source: Source = "test",
    ) -> None:
        super().__init__(monitor, mode, source, min_delta)
        self._path = as_path(path).absolute()
        if self._path.suffix.lower() != ".safetensors":
            raise ArgumentError(f"SaveBest needs a path that ends in .safetensors, got {path}.")

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        if improved:
            # Fetching weights can need every process.
            weights = dict(event.averaged_parameters)
            if is_root():
                write_weights(weights, self._path)

    def _begin_another_run(self) -> None:
        """The file still holds the best so far, which another trainer has to beat too."""
        self._step = self._updates = None
