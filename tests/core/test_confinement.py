"""What a command can and cannot reach, with real processes under each sandbox."""

import re
import socket
import time

import pytest
from harness import KEY
from loopback import Http
from sandboxes import (
    HOW_TO_GET_NETWORK,
    commands,
    each_sandbox,
    each_user,
    failed,
    landlock_version,
    linux_only,
    python,
    use,
)
from script import bash, call

pytestmark = linux_only
STORES = (".ssh/id_ed25519", ".aws/credentials", ".netrc", ".config/gh/hosts.yml", ".config/onefold/notes")


def fetch(url):
    return python(f"import urllib.request as u; print(u.build_opener(u.ProxyHandler({{}})).open({url!r}).read())")


@each_sandbox
@each_user
def test_a_command_writes_only_in_the_workdir_and_its_temporary_folder(onefold, sandbox, user):
    use(onefold, sandbox)
    kept = onefold.write(onefold.outside / "kept.txt", "precious")
    (onefold.work / "out").symlink_to(onefold.outside)
    inside, temporary, *attempts = commands(
        onefold,
        "mkdir -p a/b && echo inside > a/b/c && mv a/b/c d && cat d",
        'file=$(mktemp) && echo temporary > "$file" && mv "$file" moved && cat moved',
        "echo x > ../outside/new.txt",
        "echo x > out/new.txt",
        "echo x >> ../outside/kept.txt",
        "mv ../outside/kept.txt ../outside/renamed.txt",
        "ln ../outside/kept.txt linked && echo x > linked",
        "mkdir ~/folder",
        python("import os; os.truncate('../outside/kept.txt', 0)"),
        python("import os; os.remove('../outside/kept.txt')"),
        user=user,
    )
    assert (inside, temporary) == ("inside", "temporary")
    assert all(map(failed, attempts)), attempts
    assert 'access="outside"' in attempts[0]
    assert list(onefold.outside.iterdir()) == [kept] and kept.read_text() == "precious"
    assert not (onefold.home / "folder").exists()


@each_sandbox
@each_user
def test_a_command_has_no_network(onefold, site, sandbox, user):
    use(onefold, sandbox)
    web = site({"/": Http(200, "reached")})
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        datagram = f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {listener.getsockname()})"
        page, _ = commands(onefold, fetch(web.url), python(datagram), user=user)
        with pytest.raises(BlockingIOError):
            listener.recv(1)
    assert failed(page) and HOW_TO_GET_NETWORK[sandbox] in page
    assert not web.log


@each_sandbox
def test_a_command_cannot_reach_the_sockets_of_outside_services(onefold, sandbox, tmp_path):
    use(onefold, sandbox)
    if not tmp_path.is_relative_to("/tmp"):
        pytest.skip("needs a folder under /tmp")
    addresses = [str(tmp_path / "s"), f"\0{onefold.base.name}"]
    with socket.socket(socket.AF_UNIX) as named, socket.socket(socket.AF_UNIX) as abstract:
        for listener, address in zip((named, abstract), addresses, strict=True):
            listener.bind(address)
            listener.listen()
        connects = [python(f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})") for name in addresses]
        assert all(map(failed, commands(onefold, *connects)))


@each_sandbox
def test_nor_that_of_one_in_the_home_folder_which_starts_during_the_turn(onefold, server, sandbox):
    use(onefold, sandbox)
    address = str(onefold.home / "service.sock")
    with socket.socket(socket.AF_UNIX) as listener:

        def start_service(_request):
            listener.bind(address)
            listener.listen()
            time.sleep(0.3)  # as a model thinks
            return bash(python(f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"))

        _, result = onefold.results(bash("true"), start_service)
    assert failed(result) and "No such file" not in result


@each_sandbox
@each_user
def test_credential_stores_and_the_agents_own_files_are_unreadable(onefold, sandbox, user):
    use(onefold, sandbox)
    for name in STORES:
        onefold.write(onefold.home / name, "dummy-credential")
    onefold.write(onefold.home / ".gitconfig", "# ordinary")
    (onefold.work / "link").symlink_to(onefold.home / STORES[0])
    ordinary, *results = commands(
        onefold,
        "cat ~/.gitconfig",
        *(f"cat ~/{name}" for name in STORES),
        "cat link",
        "grep -rh -e dummy-cred -e 'scripted steps' ~",
        user=user,
    )
    assert ordinary == "# ordinary"
    assert all(failed(result) or "The sandbox hides this file" in result for result in results)
    assert not any("dummy-credential" in result or "scripted steps" in result for result in results)


@each_sandbox
@each_user
def test_a_command_can_neither_inspect_nor_signal_the_agent(onefold, server, sandbox, user):
    use(onefold, sandbox)
    if sandbox == "landlock" and landlock_version() < 6:
        pytest.skip("Landlock confines signals from version 6")
    environment, signalled = onefold.results(
        lambda _: bash(f"cat /proc/{onefold.processes[-1].pid}/environ"),
        lambda _: bash(f"kill -0 {onefold.processes[-1].pid}"),
        user=user,
    )
    assert failed(environment) and failed(signalled)
    assert KEY not in environment and "hidden:" not in environment


@each_sandbox
def test_file_tools_change_nothing_through_links_that_lead_outside(onefold, sandbox):
    use(onefold, sandbox)
    kept = onefold.write(onefold.outside / "kept.txt", "precious")
    (onefold.work / "out").symlink_to(onefold.outside)
    (onefold.work / "dangling").symlink_to(onefold.outside / "absent.txt")
    results = onefold.results(
        call("write_file", path="out/new.txt", content="x"),
        call("write_file", path="dangling", content="x"),
        call("write_file", path="../outside/new.txt", content="x"),
        call("edit_file", path="out/kept.txt", old_text="precious", new_text="x"),
    )
    assert all("outside the workdir" in result for result in results)
    assert list(onefold.outside.iterdir()) == [kept] and kept.read_text() == "precious"


@each_sandbox
def test_read_only_stops_commands_and_file_tools(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("a.txt", "old")
    read, *refused = onefold.results(
        bash('cp a.txt "$TMPDIR" && cat "$TMPDIR/a.txt"'),
        bash("echo new > a.txt"),
        bash("echo new > a.txt", access="outside"),
        call("edit_file", path="a.txt", old_text="old", new_text="new"),
        call("write_file", path="b.txt", content="new"),
        args=["--read-only"],
    )
    assert read == "old"
    assert all("read-only mode" in result for result in refused)
    assert onefold.read("a.txt") == "old" and not (onefold.work / "b.txt").exists()


@each_sandbox
def test_add_dir_and_allow_network_open_just_what_they_name(onefold, site, sandbox):
    use(onefold, sandbox)
    web = site({"/": Http(200, "reached")})
    _, _, page, home = onefold.results(
        bash("echo a > ../outside/a.txt"),
        call("write_file", path="../outside/b.txt", content="b"),
        bash(fetch(web.url)),
        bash("echo x > ~/x"),
        args=["--add-dir", onefold.outside, "--allow-network"],
    )
    assert sorted(path.name for path in onefold.outside.iterdir()) == ["a.txt", "b.txt"]
    assert "reached" in page and failed(home)


@each_sandbox
def test_the_sandbox_holds_when_the_systems_temporary_folder_is_allowed(onefold, sandbox):
    use(onefold, sandbox)
    allowed = onefold.env["TMPDIR"]
    inside, outside = commands(onefold, f"echo x > {allowed}/x", "echo x > ../outside/x", args=["--add-dir", allowed])
    assert inside == "(no output)" and failed(outside)


def test_no_sandbox_runs_commands_unconfined_and_unasked(onefold, server):
    server.script = [bash("echo x > ../outside/x")]
    run = onefold.run("-p", "Go", "--no-sandbox")
    assert "no sandbox" in run.stderr and (onefold.outside / "x").exists()


@pytest.mark.parametrize(
    "bwrap",
    ["exit 1", 'while [ "$1" != --chdir ]; do shift; done; shift 2; exec "$@"'],
    ids=["refused", "confines-nothing"],
)
def test_a_bubblewrap_that_fails_its_self_test_gives_way_to_landlock(onefold, server, bwrap):
    use(onefold, "landlock")
    onefold.write(onefold.base / "bin/bwrap", f"#!/bin/sh\n{bwrap}\n").chmod(0o755)
    server.script = [bash("echo x > ../outside/x; echo x > x")]
    path = f"{onefold.base / 'bin'}:{onefold.environment()['PATH']}"
    run = onefold.run("-p", "Go", env={"ONEFOLD_SANDBOX": None, "PATH": path})
    assert "sandbox: landlock" in run.stderr
    assert (onefold.work / "x").exists() and not (onefold.outside / "x").exists()


def test_bubblewrap_comes_first_and_never_from_the_workdir(onefold):
    use(onefold, "bubblewrap")
    onefold.write("bin/bwrap", "#!/bin/sh\nexit 1\n").chmod(0o755)
    path = f"{onefold.work / 'bin'}:{onefold.environment()['PATH']}"
    assert "sandbox: bubblewrap" in onefold.run("-p", "Go", env={"ONEFOLD_SANDBOX": None, "PATH": path}).stderr


@each_sandbox
def test_credentials_stay_hidden_when_the_home_folder_is_the_workdir(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write(onefold.home / STORES[0], "dummy-credential")
    onefold.write(onefold.home / "project/a.txt", "old")
    edited, command, tool = onefold.results(
        bash("echo new > project/a.txt && cat project/a.txt"),
        bash(f"cat {STORES[0]}"),
        call("read_file", path=STORES[0]),
        args=["--allow", "wide-folder"],
        cwd=onefold.home,
    )
    assert edited == "new" and failed(command) and "protected" in tool


@each_sandbox
def test_credentials_stay_hidden_where_a_variable_has_moved_them(onefold, sandbox):
    use(onefold, sandbox)
    stores = {"CARGO_HOME": "credentials.toml", "HF_HOME": "token", "XDG_CONFIG_HOME": "gh/hosts.yml"}
    files = [onefold.write(onefold.outside / variable / name, "dummy-credential") for variable, name in stores.items()]
    steps = [*(bash(f"cat {file}"), call("read_file", path=str(file))) for file in files]
    results = onefold.results(*steps, env={variable: onefold.outside / variable for variable in stores})
    assert len(results) == 6 and not any("dummy-credential" in result for result in results)


@each_sandbox
def test_with_nobody_to_ask_an_installer_is_told_not_to_keep_trying(onefold, sandbox):
    use(onefold, sandbox)
    retries = {"bubblewrap": "1 1", "landlock": "0 0"}[sandbox]
    assert commands(onefold, "echo $PIP_RETRIES $pnpm_config_fetch_retries") == [retries]


def test_a_service_that_listens_outside_cannot_be_reached(onefold):
    use(onefold, "bubblewrap")
    path = onefold.home / "service.sock"
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(str(path))
        service.listen()
        [result] = commands(onefold, python(f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})"))
    assert "ConnectionRefusedError" in result or "PermissionError" in result


def test_a_service_that_starts_between_two_turns_cannot_be_reached(onefold, server):
    use(onefold, "bubblewrap")
    path = onefold.home / "service.sock"
    connect = python(f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})")
    server.script = [bash("true"), "Done.", bash(connect), "Done."]
    repl = onefold.repl()
    repl.ask("Start the sandbox")
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(str(path))
        service.listen()
        repl.ask("Connect")
    assert re.search("ConnectionRefusedError|PermissionError", server.requests[-1].results[-1])


def test_under_landlock_a_change_of_an_outside_files_mode_asks(onefold):
    use(onefold, "landlock")
    outside = onefold.write(onefold.outside / "file")
    onefold.write("run.sh")
    refused, allowed = commands(onefold, f"chmod 000 {outside}", "chmod +x run.sh")
    assert "needs the user's approval" in refused and allowed == "(no output)"
    assert outside.stat().st_mode & 0o600


@each_sandbox
def test_the_histories_of_database_clients_are_hidden(onefold, sandbox):
    use(onefold, sandbox)
    history = onefold.write(onefold.home / ".psql_history", "ALTER USER me PASSWORD 'plainwords';")
    assert "plainwords" not in commands(onefold, f"cat {history}")[0]
