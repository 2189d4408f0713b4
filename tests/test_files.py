"""The one rule by which every command writes files."""

import errno
import os
from pathlib import Path

import pytest

from ortlab import OrtlabError
from ortlab._base.files import Destination, replacing


def destination(path, **options):
    return Destination(path, "the test", lambda file: file.read_text().startswith("ours"), **options)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_only_an_own_or_empty_file_is_replaced_without_force(tmp_path):
    path = tmp_path / "a"
    path.touch()
    destination(path).write("ours")
    destination(path).write("theirs")
    with pytest.raises(OrtlabError, match=r"/a: it exists, and the test did not write it.*--force.*force=True"):
        destination(path)
    destination(path, force=True).write("ours again")
    assert contents(tmp_path) == {"a": "ours again"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    chosen = destination(tmp_path / "a")
    (tmp_path / "a").write_text("theirs")
    with pytest.raises(OrtlabError, match="did not write it"):
        chosen.write("ours")
    assert contents(tmp_path) == {"a": "theirs"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("folder", "it is a folder"), ("no/a", "no folder"), ("pipe", "ordinary"), ("loop", "links"), ("a" * 300, "long")],
)
def test_force_does_not_help_where_no_file_can_be(tmp_path, name, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OrtlabError, match=cause):
        destination(tmp_path / name, force=True)


def test_links_and_permissions_stay(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    link.symlink_to(real)
    destination(link).write("ours")
    real.chmod(0o640)
    destination(link).write("ours again")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "ours again", 0o640)
    real.chmod(0o444)
    with pytest.raises(OrtlabError, match=r"read-only.*--force"):
        destination(link)


def test_companions_arrive_or_leave_with_the_main_file(tmp_path):
    (tmp_path / "stale").write_text("ours")
    with replacing(*(destination(tmp_path / name) for name in ("main", "weights", "stale"))) as draft:
        draft.write_text("ours 1")
        draft.with_name("weights").write_text("ours 2")
        draft.with_name("weights").chmod(0o600)
    assert contents(tmp_path) == {"main": "ours 1", "weights": "ours 2"}
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "main").stat().st_mode


@pytest.mark.parametrize("failing", ["write_bytes", "replace"])
def test_a_failure_leaves_the_old_files_whole(tmp_path, monkeypatch, failing):
    old = {name: f"ours: old {name}" for name in ("main", "weights", "stale")}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    original = getattr(Path, failing)

    def fail_on_main(path, argument):
        if failing == "write_bytes" or argument.name == "main":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, argument)

    monkeypatch.setattr(Path, failing, fail_on_main)
    together = replacing(*(destination(tmp_path / name) for name in (*old, "added")))
    with pytest.raises(OrtlabError, match=r"cannot write .*main: No space left on device$"), together as draft:
        draft.with_name("weights").write_text("new")
        draft.with_name("added").write_text("new")
        draft.write_bytes(b"new")
    assert contents(tmp_path) == old
