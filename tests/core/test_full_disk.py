"""A disk that is really full: a small tmpfs that only the program under test can see."""

import shlex
import shutil
import subprocess

import pytest
from script import bash, call

UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-c"]


@pytest.fixture
def small_disk(onefold):
    """Launches from now on find 1 MB at this folder, prepared by these shell commands."""

    def mount(folder, prepare):
        folder.mkdir(parents=True, exist_ok=True)
        setup = f"mount -t tmpfs -o size=1m,mode=700 tmpfs {shlex.quote(str(folder))}"
        if not shutil.which("unshare") or subprocess.run([*UNSHARE, setup], capture_output=True).returncode:
            pytest.skip("needs a mount namespace")
        script, command = f'{setup} && (cd {shlex.quote(str(folder))} && {prepare}); exec "$@"', onefold.command
        onefold.command = lambda *arguments: [*UNSHARE, script, "sh", *command(*arguments)]

    return mount


def test_a_failed_write_leaves_the_old_content(onefold, small_disk):
    prepare = "echo old > plain; echo old > linked; ln linked second; head -c 1020000 /dev/zero > filler"
    small_disk(onefold.work / "disk", prepare)
    large = "new " * 20_000
    edits = [call("edit_file", path=f"disk/{name}", old_text="old", new_text=large) for name in ("plain", "linked")]
    *failures, after = onefold.results(
        [*edits, call("write_file", path="disk/fresh", content=large)],
        bash("cd disk; ls -A; cat plain linked second"),
        args=["--no-sandbox"],
    )
    assert ["No space left on device" in failure for failure in failures] == [True] * 3
    assert after.split() == ["filler", "linked", "plain", "second", "old", "old", "old"]


def test_nothing_changes_without_a_snapshot_and_undo_works_once_there_is_room(onefold, server, small_disk):
    small_disk(onefold.data / "snapshots", "head -c 800000 /dev/zero > filler")
    path = onefold.write("a.txt", original := "old\n" * 100_000)
    for name in ("a.txt", "."):  # so old that the snapshot does not read them again as just written
        subprocess.run(["touch", "-d", "yesterday", onefold.work / name], check=True)
    server.script = [bash("echo new > a.txt"), bash("echo new > a.txt"), "Done."]
    repl = onefold.repl("--no-sandbox")
    assert "no snapshot could be kept" in repl.ask("Change it") and path.read_text() == original
    repl.ask(f"!rm {onefold.data}/snapshots/filler")
    repl.ask("Try again")
    assert path.read_text() == "new\n"
    assert "Restored a.txt" in repl.ask("/undo") and path.read_text() == original
