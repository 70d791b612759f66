"""The store behind /undo: random trees come back exactly, and its limits hold."""

import contextlib
import os
import shutil
import stat
import time

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from isolation import WINDOWS
from workspaces import changes_of, context_of, undo, workspace_of

ODD_NAME = "run.bat" if WINDOWS else "a\nb"  # on Windows, the suffix decides a file's mode
names = st.lists(st.sampled_from(["a", "b", "树 1", ODD_NAME]), min_size=1, max_size=3).map("/".join)
kinds = ["write", "write", "write", "folder", "delete", "move", "chmod", *([] if WINDOWS else ["link"])]
actions = st.lists(st.tuples(st.sampled_from(kinds), names, names, st.binary(max_size=3)), min_size=1, max_size=8)


@pytest.fixture
def workspace(agent):
    with workspace_of(agent) as workspace:
        yield workspace


def delete(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def act(root, steps):
    """Change the tree as commands might. What cannot be done, such as a folder inside a file, is left out."""
    for kind, name, other, data in steps:
        path = root / name
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if kind == "move":
                path.replace(root / other)
            elif kind == "chmod":
                path.chmod(0o555 if WINDOWS and path.is_file() else 0o700)
            elif kind == "write" and path.is_file():
                path.write_bytes(data)
            else:
                delete(path)
                if kind == "write":
                    path.write_bytes(data)
                elif kind == "folder":
                    path.mkdir()
                elif kind == "link":
                    path.symlink_to(other)


def picture(root):
    paths = [parent / name for parent, folders, files in root.walk() for name in folders + files]
    found = {}
    for path in paths:
        mode = path.lstat().st_mode
        found[path] = [oct(mode), os.readlink(path) if stat.S_ISLNK(mode) else None]
        if stat.S_ISREG(mode):
            found[path].append(path.read_bytes())
    return found


@settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate], max_examples=30 if WINDOWS else 80)
@given(start=actions, turns=st.lists(actions, min_size=1, max_size=3), watched=st.booleans())
def test_undo_and_redo_restore_any_tree_exactly(agent, start, turns, watched):
    with workspace_of(agent) as workspace, pytest.MonkeyPatch.context() as patch:
        if not watched:  # as on a network drive, or on another system than Linux
            patch.setattr(agent.Watcher, "LOCAL_DISKS", ())
        root, history = workspace.workdir, []
        act(root, start)
        for steps in turns:
            before, changes = picture(root), changes_of(workspace, lambda steps=steps: act(root, steps))
            history.append((before, changes, picture(root)))
        for before, changes, _ in reversed(history):
            assert undo(agent, workspace, changes).skipped == []
            assert picture(root) == before
        for _, changes, after in history:
            assert undo(agent, workspace, {name: pair[::-1] for name, pair in changes.items()}).skipped == []
            assert picture(root) == after


@pytest.mark.parametrize("days", [-400, 400])
def test_a_change_counts_whatever_date_it_gives_the_file(agent, workspace, days):
    (path := workspace.workdir / "a").write_text("old")
    os.utime(path, (date := time.time() + days * 86400, date))

    def unpack():
        path.write_text("new!" if WINDOWS else "new")  # only ctime shows this, and Windows has none
        os.utime(path, (date, date))

    undo(agent, workspace, changes_of(workspace, unpack))
    assert path.read_text() == "old"


def test_past_the_limit_for_a_tree_files_are_linked_and_still_come_back(agent, workspace, monkeypatch):
    monkeypatch.setattr(agent, "MAX_TREE_BYTES", 1000)
    for size in (100, 300, 900):
        (workspace.workdir / str(size)).write_bytes(bytes(size))
    changes = changes_of(workspace, lambda: [path.unlink() for path in workspace.workdir.iterdir()])
    assert [name for name, (before, _) in changes.items() if before[0].startswith(agent.LARGE)] == ["900"]
    assert undo(agent, workspace, changes).restored == ["100", "300", "900"]
    assert (workspace.workdir / "900").read_bytes() == bytes(900)


def test_with_too_many_files_the_file_tools_are_still_covered(agent, workspace, monkeypatch):
    monkeypatch.setattr(agent, "MAX_TREE_FILES", 2)
    for name in "abc":
        (workspace.workdir / name).write_text("old")
    notices = []
    workspace.turn.emit = notices.append
    context = context_of(agent, workspace)
    changes = changes_of(
        workspace, lambda: [agent.edit_file(context, "a", "old", "new"), agent.write_file(context, "d", "new")]
    )
    undone = undo(agent, workspace, changes)
    assert (undone.restored, undone.deleted, undone.skipped) == (["a"], ["d"], [])
    assert {path.name: path.read_text() for path in workspace.workdir.iterdir()} == dict.fromkeys("abc", "old")
    assert "covers the file tools, not commands" in notices[0].text


def test_storage_is_bounded_by_dropping_the_oldest_contents(agent, workspace, monkeypatch):
    monkeypatch.setattr(agent, "MAX_STORE", 1_000_000)
    path, snapshots = workspace.workdir / "data", workspace.snapshots
    turns = [changes_of(workspace, lambda n=n: path.write_bytes(bytes([n]) * 100_000)) for n in range(40)]
    snapshots.store.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert snapshots.store.file.stat().st_size < 1_400_000
    outcomes = [undo(agent, workspace, changes) for changes in reversed(turns)]
    assert [outcome.restored for outcome in outcomes[:5]] == [["data"]] * 5
    assert "no copy of it is left" in next(outcome.skipped[0] for outcome in outcomes if outcome.skipped)


def test_the_store_of_a_folder_unused_for_90_days_is_deleted(workspace):
    folder = workspace.snapshots.store.file.parent
    folder.mkdir(parents=True, exist_ok=True)
    for days in (89, 91):
        (folder / f"{days}.sqlite").touch()
        os.utime(folder / f"{days}.sqlite", (date := time.time() - days * 86400, date))
    workspace.snapshots.scan("start")
    assert [(folder / f"{days}.sqlite").exists() for days in (89, 91)] == [True, False]


def test_a_later_snapshot_reads_only_what_changed(agent, workspace, monkeypatch):
    for name in "abc":
        (workspace.workdir / name).write_text(name)
        os.utime(workspace.workdir / name, (0, 0))
    workspace.snapshots.scan("start")
    (workspace.workdir / "b").write_text("changed")
    read, digest_of = [], agent.digest_of
    monkeypatch.setattr(agent, "digest_of", lambda data: read.append(data) or digest_of(data))
    after_restart = agent.Snapshots(workspace.workdir, agent.Store(workspace.snapshots.store.file), [])
    after_restart.scan("start")
    after_restart.store.database.close()
    after_restart.close()
    assert read == [b"changed"]


def test_a_late_scan_behind_the_prompt_hides_no_change_of_a_command(workspace):
    def work():
        (workspace.workdir / "made").write_text("by the command")
        workspace.turn.scan_ahead()

    assert list(changes_of(workspace, work)) == ["made"]
