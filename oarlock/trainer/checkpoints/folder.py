"""A run's folder: saves that are made in the background, and which of them are kept."""

import hashlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from oarlock.base.errors import CheckpointError
from oarlock.base.files import file_errors
from oarlock.base.runs import BASE, FILES, MANIFEST, base_name, entries, rescued_name, step_of
from oarlock.base.urls import Location, Url
from oarlock.parameters.checkpoints import Base, hashed, read_manifest
from oarlock.parameters.files import Chunks, ordered_chunks, weights_chunks
from oarlock.trainer.checkpoints.bucket import Bucket
from oarlock.trainer.checkpoints.disk import Disk


class Storage(Protocol):
    """Keeps a folder whole, whenever the process dies. Its methods may raise any OSError."""

    def checkpoints(self) -> list[Location]:
        """Those that were finished, oldest first."""

    def claim(self) -> None:
        """Before anything is written: make sure that the folder is this run's, or raise."""

    def next_name(self, step: int) -> str:
        """That of the next checkpoint."""

    def add_file(self, name: str, chunks: Chunks) -> None:
        """Write a new file, to which no checkpoint refers yet."""

    def stage(self, name: str) -> str:
        """The name of the folder whose files `add_checkpoint` will add its own to."""

    def probe(self) -> AbstractContextManager[str]:
        """The name of a file that no other folder has, and this one has inside the block."""

    def add_checkpoint(self, name: str, files: Iterable[tuple[str, Chunks]]) -> bool:
        """Write the files in turn. False means that it was dropped, after `close`."""

    def remove_checkpoint(self, name: str) -> None:
        """Remove it, unless it holds a file of the user's: then it is theirs now."""

    def close(self) -> None:
        """Let another run have the folder."""


class Folder:
    """A run has it from construction to `close`.

    Attributes:
        damaged: Checkpoints that do not count among those to keep.
        scores: For each checkpoint that has one, a number of which less is better.
        spared: Those that were ranked by a figure which this run does not watch. They all stay.
    """

    def __init__(self, path: Location, keep: int | None, keep_best: int = 0) -> None:
        self.path = path
        self.damaged: Collection[Location] = ()
        self.scores: dict[Location, float] = {}
        self.spared: Collection[Location] = ()
        self._keep, self._keep_best = keep, keep_best
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None
        self._latest: tuple[int, Location] | None = None
        with file_errors("keep checkpoints in", path):
            if all((path / name).exists() for name in FILES):
                raise CheckpointError(
                    f"{path} is one checkpoint, and not a run's folder. Pass the folder that holds "
                    "it, or to resume from this very one, copy it into a new folder and pass that."
                )
            self._storage: Storage = Bucket(path) if isinstance(path, Url) else Disk(path)

    def checkpoints(self) -> list[Location]:
        """Those in it, oldest first."""
        return self._storage.checkpoints()

    def newest_step(self) -> int | None:
        """That of the checkpoint which a resume would go on from."""
        sound = [each for each in self.checkpoints() if each not in self.damaged]
        return step_of(sound[-1].name) if sound else None

    def add_rescued(self, step: int, weights: Mapping[str, Any]) -> Location:
        """Write weights now, as a file that is no checkpoint and is never pruned."""
        path = self.path / rescued_name(step)
        with file_errors("write the weights to", path):
            self._storage.claim()
            self._storage.add_file(path.name, ordered_chunks(weights))
        return path

    def bases(self) -> list[str]:
        """The names of its files of frozen weights."""
        return list(filter(BASE.fullmatch, entries(self.path)))

    def add_base(self, arrays: Mapping[str, Any], in_use: Collection[str]) -> Base:
        """Write frozen weights now, between two saves. The bases `in_use` are still needed."""
        name, digest = base_name([*self.bases(), *in_use]), hashlib.sha256()
        with file_errors("write the frozen weights to", self.path / name):
            self._storage.claim()
            # A run that is killed before each first checkpoint must not pile them up.
            self._prune_bases(in_use)
            self._storage.add_file(name, hashed(weights_chunks(arrays), digest))
        return Base(name, digest.hexdigest())

    @contextmanager
    def probe(self) -> Iterator[str]:
        """The name of a file by which another process can tell that it has this very folder."""
        with ExitStack() as stack:
            with file_errors("keep checkpoints in", self.path):
                name = stack.enter_context(self._storage.probe())
            yield name

    def stage(self, step: int) -> str:
        """Between two saves: the name of a folder in it, whose files the next save takes in."""
        with file_errors("keep checkpoints in", self.path):
            self._storage.claim()
            return self._storage.stage(self._storage.next_name(step))

    def save(
        self, step: int, files: Iterable[tuple[str, Chunks]], score: float | None = None
    ) -> None:
        """Start writing a checkpoint. `files` is read in the background."""
        self.wait()
        # A daemon, so that a second Ctrl-C need not wait for it.
        self._writer = threading.Thread(
            target=self._write, args=(step, files, score), name="oarlock-checkpoint", daemon=True
        )
        self._writer.start()

    def is_among_the_best(self, score: float) -> bool:
        """Whether a checkpoint with this score would be kept for it."""
        return sum(each <= score for each in list(self.scores.values())) < self._keep_best

    def raise_error(self) -> None:
        """Raise, once, what a save has failed with."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        """Let the latest save end."""
        if self._writer is not None:
            self._writer.join()
        self.raise_error()

    def close(self) -> None:
        """Let another run have the folder. A save that is still going on is dropped."""
        self._storage.close()

    def _write(self, step: int, files: Iterable[tuple[str, Chunks]], score: float | None) -> None:
        try:
            with file_errors("keep checkpoints in", self.path):
                self._storage.claim()
            target = self.path / self._storage.next_name(step)
            with file_errors("write the checkpoint", target):
                if not self._storage.add_checkpoint(target.name, files):
                    return
            before, self._latest = self._latest, (step, target)
            outdated = before[1] if before and before[0] == step else None
            if score is not None:
                if outdated and self.scores.get(outdated) == score:
                    del self.scores[outdated]
                self.scores[target] = score
            self._prune(outdated)
            self._prune_bases(())
        except BaseException as error:
            self._error = error

    def _prune(self, outdated: Location | None) -> None:
        """`outdated` is of the same step as the newest, as when `every` falls on a pass's end."""
        checkpoints = self.checkpoints()
        sound = [each for each in checkpoints if each not in self.damaged]
        # Of equal scores the earlier wins, as it does for the handlers.
        ranked = sorted((it for it in sound if it in self.scores), key=self.scores.__getitem__)
        newest = [each for each in sound if each != outdated][-(self._keep or len(sound)) :]
        older = checkpoints[: checkpoints.index(newest[0])] if self._keep else []
        best = [*ranked[: self._keep_best], *self.spared]
        for each in checkpoints:
            if (each in older or each == outdated) and each not in best:
                with file_errors("remove the old checkpoint", each):
                    self._storage.remove_checkpoint(each.name)

    def _prune_bases(self, in_use: Collection[str]) -> None:
        """Any folder with a manifest counts, since a checkpoint may be renamed to keep it."""
        found = entries(self.path)
        unused = set(filter(BASE.fullmatch, found)) - set(in_use)
        for name in sorted((name for name, is_dir in found.items() if is_dir), reverse=True):
            if unused:
                needs = self._bases_needed_by(self.path / name)
                unused -= unused if needs is None else set(needs)
        for name in unused:
            with file_errors("remove the old frozen weights", self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def _bases_needed_by(self, folder: Location) -> Collection[str] | None:
        """None if its manifest cannot say."""
        try:
            if (manifest := read_manifest(folder)) is not None:
                return list(manifest.get("bases", ()))
            return None if (folder / MANIFEST).exists() else ()
        except OSError:
            return None
