"""Downloading a known file into the user's cache."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oarlock.base.errors import FileAccessError
from oarlock.base.files import as_path, file_errors, read_bytes, write_bytes

TIMEOUT_S = 30.0
_CHUNK = 1 << 16


@dataclass(frozen=True)
class RemoteFile:
    """A file's name on its mirrors, and what its content must be."""

    name: str
    size: int
    sha256: str

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def cache_folder() -> Path:
    """Where downloads are kept."""
    if chosen := os.environ.get("OARLOCK_CACHE"):
        return as_path(chosen)
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "oarlock"


def fetch(file: RemoteFile, mirrors: Sequence[str], folder: Path) -> Path:
    """The path of a sound copy of `file` in `folder`, from the first mirror that has one."""
    path = folder / file.name
    if os.path.isfile(path) and file.matches(read_bytes(path)):
        return path
    # The network modules are slow to import, and most runs need none of them.
    from http.client import HTTPException

    with file_errors("make the cache folder (OARLOCK_CACHE chooses another)", folder):
        folder.mkdir(parents=True, exist_ok=True)
    faults = []
    for url in (mirror + file.name for mirror in mirrors):
        try:
            content = _download(url, file)
        except (OSError, HTTPException) as error:
            faults.append(f"{url}: {error}")
            continue
        if file.matches(content):
            write_bytes(path, content)
            return path
        faults.append(f"{url}: {_mismatch(content, file)}")
    raise FileAccessError(
        f"Cannot download {file.name} ({'; '.join(faults)}). Check the connection and any proxy "
        "settings, or get the data set's files another way and pass their folder as folder=."
    )


def _download(url: str, file: RemoteFile) -> bytes:
    from urllib.error import HTTPError
    from urllib.request import build_opener

    from tqdm import tqdm

    try:
        # A new opener, because the shared one keeps the proxy settings of its first use.
        response = build_opener().open(url, timeout=TIMEOUT_S)
    except HTTPError as error:
        error.close()
        raise
    content = bytearray()
    with response, tqdm(desc=file.name, total=file.size, unit="B", unit_scale=True) as bar:
        while len(content) <= file.size and (chunk := response.read(_CHUNK)):
            content += chunk
            bar.update(len(chunk))
    return bytes(content)


def _mismatch(content: bytes, file: RemoteFile) -> str:
    if len(content) > file.size:
        return f"it sent more than the file's {file.size:,} bytes"
    if len(content) < file.size:
        return f"it sent {len(content):,} of {file.size:,} bytes"
    return f"its SHA-256 checksum is {hashlib.sha256(content).hexdigest()}, not {file.sha256}"
