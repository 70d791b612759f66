"""Which folders tools reach, how the model asks for more, and what is said when the machine is in the way."""

import re
import subprocess
from pathlib import Path

import pytest
from sandboxes import answer, commands, each_sandbox, each_user, failed, linux_only, use
from script import bash, call

pytestmark = linux_only
COMMIT = "git -c user.name=A -c user.email=a@example.invalid commit -q"


def member(onefold):
    """The workdir to use: one package of a larger repository."""
    onefold.write("common/x.ts", "common\n")
    onefold.write("packages/app/main.ts", "main\n")
    onefold.commit_all()
    return onefold.work / "packages/app"


def asked_for(result):
    return re.findall(r'ask_for="(.*?)"', result)


@each_sandbox
@each_user
def test_a_member_reads_the_rest_of_its_repository_and_is_told_how_to_change_it(onefold, sandbox, user):
    use(onefold, sandbox)
    cat, read, log, blocked, *refused = onefold.results(
        bash("cat ../../common/x.ts"),
        call("read_file", path="../../common/x.ts"),
        bash("git status --short && git log --format=%s"),
        bash("echo x > ../../common/x.ts"),
        bash("echo x > main.ts; git stash"),
        call("write_file", path="../../common/y.ts", content="y"),
        call("bash", command="touch ../../common/y.ts", ask_for="../../common"),
        cwd=member(onefold),
        user=user,
    )
    assert (cat, read.strip(), log) == ("common", "common", "Start")
    assert asked_for(blocked) == [str(onefold.work)]
    assert all(f"--add-dir {onefold.work}." in result for result in refused), refused
    assert onefold.git("status", "--porcelain") == ""


WIDENERS = {
    "git": bash(f"{COMMIT} --allow-empty -m First"),
    "write_file": call("write_file", path="../../common/first.ts", content="first"),
    "ask_for": call("bash", command="touch ../../common/first.ts", ask_for="../../common"),
}


@each_sandbox
@pytest.mark.parametrize("way", WIDENERS)
def test_one_question_adds_the_rest_of_the_repository(onefold, server, sandbox, way):
    use(onefold, sandbox)
    server.script = [
        WIDENERS[way],
        call("write_file", path="../../top.txt", content="top"),
        bash(f"touch ../../common/y.ts && git add -A && {COMMIT} -m All"),
        "Finished.",
    ]
    repl = onefold.repl(cwd=member(onefold), columns=200)
    repl.submit("Go")
    assert "the rest of this repository" in answer(repl, "y")
    assert "Finished." in repl.wait_for_prompt()
    assert not any(map(failed, server.requests[-1].results))
    assert {"top.txt", "common/y.ts"} <= set(onefold.git("show", "--name-only").split())

    server.script = [bash("git config core.pager other")]
    repl.submit("Go on")
    assert "what git runs" in answer(repl, "n")
    assert "pager" not in onefold.read(".git/config")


@each_sandbox
@each_user
def test_ask_for_opens_one_folder_until_the_exit(onefold, server, sandbox, user):
    use(onefold, sandbox)
    server.script = [
        call("bash", command="touch ../outside/no/a", ask_for="../outside/no"),
        call("bash", command="touch ../outside/yes/a", ask_for="../outside/yes"),
        call("bash", command="touch ../outside/yes/b ../outside/c", ask_for="../outside/yes"),
        call("write_file", path="../outside/yes/d", content="d"),
        "Finished.",
    ]
    repl = onefold.repl(user=user, columns=200)
    repl.submit("Go")
    assert f"{onefold.outside}/no" in answer(repl, "n")
    assert f"{onefold.outside}/yes" in answer(repl, "y")
    assert "Finished." in repl.wait_for_prompt() and repl.exit() == 0
    assert failed(commands(onefold, "touch ../outside/yes/e", user=user)[0])
    made = sorted(str(path.relative_to(onefold.outside)) for path in onefold.outside.rglob("*"))
    assert made == ["yes", "yes/a", "yes/b", "yes/d"]


def test_ask_for_never_offers_the_home_folder_or_a_credential_store(onefold):
    use(onefold, "landlock")
    onefold.write(onefold.home / ".bashrc")
    (onefold.work / "link").symlink_to(onefold.home)
    wanted = ("~/", "/", "~/.ssh", "~/.bashrc", "./link", str(onefold.data))
    results = onefold.results(*(call("bash", command="touch ran", ask_for=folder) for folder in wanted))
    assert all("narrower folder" in result for result in results), results
    assert not (onefold.work / "ran").exists()


@each_sandbox
def test_a_blocked_write_names_the_folder_to_ask_for(onefold, sandbox):
    use(onefold, sandbox)
    in_go = "(: > {0}) 2>&1 | sed 's|.*: |go: open {0}: |' | tr A-Z a-z; exit 1"
    wanted = {
        "echo x > ../outside/x": onefold.outside,
        f"mkdir {onefold.outside}/new": onefold.outside,
        f'python -c \'open("{onefold.outside}/x", "w")\'': onefold.outside,
        in_go.format(onefold.outside / "go.sum"): onefold.outside,
        "mkdir ~/.tool": onefold.home / ".tool",
    }
    *results, in_home = commands(onefold, *wanted, "touch ~/notes.txt")
    assert list(map(asked_for, results)) == [[str(folder)] for folder in wanted.values()], results
    assert not asked_for(in_home) and 'access="outside"' in in_home


@pytest.mark.parametrize("line", ["touch '{}/x'", "echo x > '{}/x'"], ids=["quoted", "bare"])
def test_the_hint_names_a_folder_with_a_space_and_not_its_parent(onefold, line):
    use(onefold, "landlock")
    (folder := onefold.outside / "my notes").mkdir()
    assert asked_for(commands(onefold, line.format(folder))[0]) == [str(folder)]


def test_the_hint_does_not_name_the_folder_of_the_program_that_complains(onefold):
    use(onefold, "bubblewrap")
    onefold.commit_all()
    [result] = commands(onefold, "/bin/sh -c 'echo x > .git/hooks/pre-commit'")
    assert not asked_for(result) and 'access="outside"' in result


@each_sandbox
@pytest.mark.parametrize("kind", ["ssh", "openpgp"])
def test_a_signed_commit_is_told_to_ask_for_the_outside(onefold, sandbox, kind):
    use(onefold, sandbox)
    onefold.commit_all()
    key = onefold.write(onefold.home / ".ssh/config").with_name("id_ed25519")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (onefold.home / ".gnupg").mkdir(mode=0o700)
    onefold.git("config", "gpg.format", kind)
    onefold.git("config", "user.signingKey", key if kind == "ssh" else "A")
    [result] = commands(onefold, f"{COMMIT} -S --allow-empty -m Signed")
    assert failed(result) and "signing keys" in result and 'access="outside"' in result


@each_sandbox
@each_user
def test_read_file_reads_what_cat_can_and_no_more(onefold, sandbox, user):
    use(onefold, sandbox)
    onefold.env["DEPLOY_TOKEN"] = "closed-value"
    opened = [onefold.write(path, "open") for path in (onefold.outside / "a.txt", onefold.home / ".gitconfig-extra")]
    stores = [onefold.home / name for name in (".ssh/id_rsa", ".aws/config", ".netrc", ".config/gh/hosts.yml")]
    closed = [onefold.write(path, "closed") for path in (*stores, onefold.config / "note", onefold.data / "note")]
    (onefold.outside / "link").symlink_to(stores[0])
    closed += ["../outside/link", "~/.ssh", onefold.data, f"/proc/self/root{stores[0]}"]
    closed += ["/proc/self/environ", "/proc/thread-self/environ", "/proc/self/cmdline", "/dev/stdin"]
    cat, *results = onefold.results(
        bash(f"cat {opened[0]} {opened[1]}"),
        *(call("read_file", path=str(path)) for path in (*opened, onefold.outside, *closed)),
        user=user,
    )
    first, second, listing, *refused = results
    assert cat == "openopen" and first.strip() == second.strip() == "open" and "a.txt" in listing
    for path, result in zip(closed, refused, strict=True):
        assert re.search("is protected|the sandbox has its own", result), f"{path}: {result}"


@each_sandbox
@each_user
def test_the_temporary_folder_is_one_path_inside_outside_and_for_the_file_tools(onefold, server, sandbox, user):
    use(onefold, sandbox)
    server.script = [
        bash("echo inside > $TMPDIR/a; echo $TMPDIR"),
        call("write_file", path="$TMPDIR/b", content="tool\n"),
        call("bash", command="cat $TMPDIR/a $TMPDIR/b > $TMPDIR/c; echo $TMPDIR", access="outside"),
        lambda request: call("read_file", path=f"{request.results[0]}/c"),
        bash("cat $TMPDIR/c"),
        "Finished.",
    ]
    repl = onefold.repl(user=user)
    repl.submit("Go")
    answer(repl, "y")
    assert "Finished." in repl.wait_for_prompt()
    inside, _, outside, read, cat = server.requests[-1].results
    assert inside == outside and read.strip() == cat == "inside\ntool"
    assert repl.exit() == 0 and not Path(inside).exists()


@pytest.mark.parametrize(
    ("reason", "fix"),
    [("setting up uid map: Permission denied", "apparmor_parser"), ("No permissions to create", "user namespaces")],
    ids=["apparmor", "no-namespaces"],
)
def test_a_bubblewrap_that_fails_gives_the_reason_and_the_fix(onefold, reason, fix):
    use(onefold, "landlock")
    restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
    fix = "apparmor_parser" if restricted.exists() and restricted.read_text().strip() == "1" else fix
    onefold.write(onefold.base / "bin/bwrap", f"#!/bin/sh\necho 'bwrap: {reason}' >&2\nexit 1\n").chmod(0o755)
    onefold.env |= {"ONEFOLD_SANDBOX": None, "PATH": f"{onefold.base / 'bin'}:{onefold.environment()['PATH']}"}
    for told in (onefold.repl(columns=500).text, onefold.run("-p", "Go").stderr, onefold.run("--doctor").stdout):
        assert reason in told and fix in told and "landlock" in told, told


@each_sandbox
def test_a_read_only_home_gives_the_cause_and_a_fix_that_works(onefold, sandbox):
    use(onefold, sandbox)
    onefold.commit_all()
    onefold.home.chmod(0o555)
    run = onefold.run("-p", "Go", user=True)
    assert run.code and str(onefold.data) in run.stderr and "XDG_DATA_HOME" in run.stderr
    assert "Traceback" not in run.stderr
    env = {"XDG_DATA_HOME": onefold.outside}
    assert commands(onefold, f"{COMMIT} --allow-empty -m Next && echo done", user=True, env=env) == ["done"]


@pytest.mark.parametrize("network", [False, True])
def test_the_macos_profile_names_what_macos_needs(agent, network):
    """Only the text is checked: no test has run it."""
    work, scratch = Path('/Users/a/my "work"'), Path("/private/var/folders/ab/cd/T/onefold-1")
    protected, hidden = (work / ".git/hooks",), (Path("/Users/a/.ssh"),)
    plan = agent.Confinement(work, scratch, (work,), protected, hidden, {}, False, network, ())
    profile = agent.mac_profile(agent.Sandbox("sandbox-exec", plan, False, {}))
    assert profile.split()[:4] == ["(version", "1)", "(deny", "default)"]
    assert profile.count("(") == profile.count(")")

    patterns = re.findall(r'\(allow file-write\*[^(]*\(regex #"(.*?)"', profile)
    needed = ["/private/var/folders/ab/cd/T/tmp.x", "/private/tmp/sh-thd-1", "/dev/ptmx", "/dev/ttys001", "/dev/null"]
    others = ["/private/tmp/other", "/private/var/folders/ab/cd/C/x", "/dev/disk0", "/Users/a/.zshrc"]
    assert [path for path in needed + others if any(re.search(each, path) for each in patterns)] == needed

    assert "pseudo-tty" in profile and '(allow network-outbound (remote ip "localhost:*"))' in profile
    assert re.search(rf'\(allow network-bind [^(]*network-outbound \(subpath "{scratch}/tmp"\)', profile)
    assert "(allow mach-lookup (global-name" in profile and "(allow mach-lookup)" not in profile
    assert ("(remote ip)" in profile) == ("DNSConfiguration" in profile) == network

    opened = profile.index(rf'(allow file-write* (subpath "{scratch}/tmp") (subpath "/Users/a/my \"work\"")')
    for later in (
        r'(deny file-write* (subpath "/Users/a/my \"work\"/.git/hooks")',
        '(deny file-read* (subpath "/Users',
    ):
        assert profile.index(later) > opened
