import errno
import stat

import pytest

from oarlock.base.errors import ArgumentError, FileAccessError, MissingFileError
from oarlock.base.files import as_path, atomic_path, read_bytes, write_bytes


def test_as_path_expands_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert as_path("~/a") == tmp_path / "a"
    with pytest.raises(ArgumentError, match="folder must be a string or a Path, got 3"):
        as_path(3, "folder")


def test_read_errors_name_the_file_and_keep_the_number(tmp_path):
    with pytest.raises(MissingFileError, match="Cannot read .*absent") as caught:
        read_bytes(tmp_path / "absent")
    assert caught.value.errno == errno.ENOENT
    with pytest.raises(FileAccessError, match="Cannot read"):
        read_bytes(tmp_path)


def test_a_write_makes_folders_and_leaves_only_the_file(tmp_path):
    path = tmp_path / "a" / "b" / ("long" * 60)
    write_bytes(path, b"content")
    assert read_bytes(path) == b"content"
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    with (
        pytest.raises(FileAccessError, match="Cannot write .*weights: No space") as caught,
        atomic_path(path) as temporary,
    ):
        temporary.write_bytes(b"half")
        assert temporary.name.startswith(".")
        raise OSError(errno.ENOSPC, "No space left")
    assert caught.value.errno == errno.ENOSPC
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_goes_through_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_bytes(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
