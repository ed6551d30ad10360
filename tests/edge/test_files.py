"""Atomic writes: the fsync order, permissions, symlinks and the removal of temporary files."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

from spudsort.files import replace_atomically, write_file_atomically


def write_with_replace_atomically(path, content):
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(content)


parametrize_writers = pytest.mark.parametrize("write_file", [write_file_atomically, write_with_replace_atomically])


def run_python(script, *arguments, **options):
    preamble = "import os, sys; from pathlib import Path; from spudsort.files import *\n"
    return subprocess.run([sys.executable, "-c", preamble + script, *arguments], check=False, **options)


@parametrize_writers
def test_content_is_synced_before_the_rename_and_the_directory_after(tmp_path, monkeypatch, write_file):
    path = tmp_path / "result.json"
    fsync_calls = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: fsync_calls.append((os.fstat(descriptor).st_ino, path.exists()))
    )
    write_file(path, "new")
    assert fsync_calls == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_directory_is_synced_recursively(tmp_path, monkeypatch):
    synced_inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino))
    with replace_atomically(tmp_path / "model") as directory:
        (directory / "nested").mkdir(parents=True)
        (directory / "nested/weights").write_text("new")
    assert (tmp_path / "model/nested/weights").read_text() == "new"
    assert synced_inodes == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


@parametrize_writers
def test_failed_write_keeps_the_old_content_and_no_temporary_file(tmp_path, monkeypatch, write_file):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "result.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        write_file(path, "new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"result.json": "old"}


@parametrize_writers
def test_symlink_is_followed_and_the_mode_is_preserved(tmp_path, write_file):
    target = tmp_path / "target"
    target.write_text("old")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    write_file(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)


def test_inherit_owner_replaces_a_symlink_and_uses_the_directory_owner(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    path = tmp_path / "password"
    path.symlink_to(target)
    if os.geteuid() == 0:
        os.chown(tmp_path, 1234, 1234)
    write_file_atomically(path, "new", mode=0o640, inherit_owner=True)
    assert (target.read_text(), path.read_text()) == ("old", "new")
    assert (path.lstat().st_uid, stat.S_IMODE(path.lstat().st_mode)) == (tmp_path.stat().st_uid, 0o640)


@parametrize_writers
def test_file_system_without_permissions_or_directory_fsync(tmp_path, monkeypatch, write_file):
    def reject_call(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def reject_directory(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fchmod", reject_call)
    monkeypatch.setattr(os, "fchown", reject_call)
    monkeypatch.setattr(os, "fsync", reject_directory)
    (tmp_path / "result").write_text("old")
    write_file(tmp_path / "result", "new")
    assert (tmp_path / "result").read_text() == "new"


def test_redirected_stdout_is_written_directly(tmp_path):
    with (tmp_path / "output").open("w+") as output:
        run_python("write_file_atomically(Path('/dev/stdout'), 'new')", stdout=output)
        assert output.read() == "new"


def test_next_write_removes_temporary_files_of_killed_processes_only(tmp_path):
    script = "with replace_atomically(Path(sys.argv[1])) as path: path.mkdir(); os.kill(os.getpid(), 9)"
    assert run_python(script, tmp_path / "killed").returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 1
    with replace_atomically(tmp_path / "first.npz") as temporary_path:
        assert temporary_path.suffix == ".npz"
        temporary_path.write_text("new")
        write_file_atomically(tmp_path / "second", "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.npz", "second"]
