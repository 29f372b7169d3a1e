"""A run's folder at a URL, where nothing can be renamed or locked.

The manifest is written last and removed first, so it marks a whole checkpoint.

A run that was killed cannot be told from one that is alive, so the folder goes to the latest run
that has saved in it. That one leaves a mark, and removes any other. A run whose mark has gone stops
before it adds or removes anything more.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from oarlock.base.errors import CheckpointError
from oarlock.base.runs import (
    FILES,
    MANIFEST,
    checkpoint_name,
    is_checkpoint_file,
    list_checkpoints,
    named_as_checkpoints,
)
from oarlock.base.urls import Location, Url
from oarlock.parameters.files import Chunks

_OWNER = ".owner-"


class Bucket:
    """A `Storage` that changes nothing before `claim`, so a run that is refused disturbs none."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._mark = url / f"{_OWNER}{secrets.token_hex(8)}"
        self._claimed = self._closed = False
        # A missing bucket or permission should show now, and not after the first pass.
        self._mark.write_bytes(b"")
        self._mark.unlink(missing_ok=True)
        self._whole = list_checkpoints(url)
        self._unfinished: list[Location] = []

    def checkpoints(self) -> list[Location]:
        return list(self._whole)

    def claim(self) -> None:
        if self._claimed:
            self._require_mark()
            return
        self._require_no_newer()
        self._mark.write_bytes(b"")
        self._claimed = True
        for name in self._url.entries():
            if name.startswith(_OWNER) and name != self._mark.name:
                (self._url / name).unlink(missing_ok=True)
        self._require_no_newer()
        self._unfinished = [it for it in named_as_checkpoints(self._url) if it not in self._whole]
        for each in self._unfinished:
            self._remove(each.name)

    def next_name(self, step: int) -> str:
        # The run that left an unfinished one may still be writing to it.
        return checkpoint_name([*self._whole, *self._unfinished], step)

    def add_file(self, name: str, chunks: Chunks) -> None:
        (self._url / name).write_chunks(chunks)

    def stage(self, name: str) -> str:
        return name

    @contextmanager
    def probe(self) -> Iterator[str]:
        # If it is left behind, the next run removes it as it does any other mark.
        mark = self._url / f"{_OWNER}{secrets.token_hex(8)}"
        mark.write_bytes(b"")
        try:
            yield mark.name
        finally:
            mark.unlink(missing_ok=True)

    def add_checkpoint(self, name: str, files: Iterable[tuple[str, Chunks]]) -> bool:
        checkpoint = self._url / name
        for file, chunks in files:
            if self._closed:
                return False
            if file == MANIFEST:
                self._require_mark()
                (checkpoint / file).write_bytes(b"".join(chunks))
            else:
                (checkpoint / file).write_chunks(chunks)
        self._whole.append(checkpoint)
        self._require_mark()
        return True

    def remove_checkpoint(self, name: str) -> None:
        if all(map(is_checkpoint_file, (self._url / name).entries())):
            self._remove(name)
            self._whole.remove(self._url / name)

    def close(self) -> None:
        self._closed = True
        if self._claimed:
            with suppress(OSError):
                self._mark.unlink()

    def _remove(self, name: str) -> None:
        checkpoint = self._url / name
        files = {*FILES, *filter(is_checkpoint_file, checkpoint.entries())}
        for file in sorted(files, key=lambda file: file != MANIFEST):
            (checkpoint / file).unlink(missing_ok=True)
        with suppress(OSError):
            checkpoint.rmdir()

    def _require_no_newer(self) -> None:
        if not set(list_checkpoints(self._url)) <= set(self._whole):
            raise self._in_use("has saved in it since this one started")

    def _require_mark(self) -> None:
        # A listing, since a caching file system would answer for a file from its own copy.
        if self._mark.name not in self._url.entries():
            raise self._in_use("has taken it over")

    def _in_use(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"Another run is using the checkpoint folder {self._url}: it {how}, so this one has "
            "stopped. Wait for it to end, or give this run a folder of its own."
        )
