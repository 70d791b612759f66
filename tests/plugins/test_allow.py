"""/allow shows and changes what a project may do without asking."""

import re

import pytest
from loopback import Http
from sandboxes import answer, commands, each_sandbox, failed, linux_only, use
from script import bash

pytestmark = linux_only
NOTHING = "Nothing is allowed beyond the sandbox."


def listed(repl):
    return re.findall(r"(?m)^ *\d+  (.*)", repl.ask("/allow"))


def test_what_is_added_works_at_once_and_lasts_until_it_is_removed(onefold, server, site):
    use(onefold, "bubblewrap")
    onefold.commit_all()
    onefold.env["DEPLOY_TOKEN"] = "Zq81vXk2pL0wT7"
    local = site({"/": Http(200, "page")})
    steps = [
        bash(f"curl -fsS {local.url}"),
        bash("printenv DEPLOY_TOKEN"),
        bash("touch ../outside/file"),
        bash("git status", access="outside"),
    ]

    def worked(results):
        return [not failed(result) and not result.startswith("Refused") for result in results]

    repl = onefold.repl(columns=200)
    assert NOTHING in repl.ask("/allow")
    for words in (f"host {local.url}/", "env $DEPLOY_TOKEN", "folder '../outside'", "command git  status"):
        assert "Allowed in this project from now on" in repl.ask(f"/allow {words}")
    repl.ask("/allow env DEPLOY_TOKEN")
    rules = [f"host localhost:{local.port}", "env DEPLOY_TOKEN", f"folder {onefold.outside}"]
    assert listed(repl) == [*rules, "command git status"]
    server.script = steps
    repl.ask("Go")
    assert worked(server.requests[-1].results) == [True] * 4
    assert worked(onefold.results(*steps)) == [True] * 4
    (other := onefold.base / "other").mkdir()
    assert worked(onefold.results(*steps[:2], steps[3], cwd=other)) == [False] * 3

    for words in ("4", "folder ../outside", "DEPLOY_TOKEN", f"host LOCALHOST:{local.port}"):
        assert "No longer allowed" in repl.ask(f"/allow remove {words}")
    assert NOTHING in repl.ask("/allow")
    server.script = steps[:3]
    repl.submit("Again")
    answer(repl, "n")
    repl.wait_for_prompt()
    assert all(map(failed, server.requests[-1].results[-3:]))
    assert worked(onefold.results(*steps)) == [False] * 4


@each_sandbox
def test_the_whole_network(onefold, site, sandbox):
    use(onefold, sandbox)
    fetch = f"curl -fsS {site({'/': Http(200, 'page')}).url}"
    repl = onefold.repl()
    assert "the whole network" in repl.ask("/allow network")
    assert commands(onefold, fetch) == ["page"]
    assert "No longer allowed: the whole network" in repl.ask("/allow remove network")
    assert failed(*commands(onefold, fetch))


@each_sandbox
def test_an_allowed_folder_does_not_uncover_credentials(onefold, sandbox):
    use(onefold, sandbox)
    keys = onefold.write(onefold.home / ".ssh/config", "Host private")
    login = onefold.write(onefold.home / ".config/gh/hosts.yml", "user: private")
    repl = onefold.repl()
    repl.ask("/allow folder ~/.ssh")
    repl.ask("/allow folder ~/.config")
    results = commands(onefold, f"cat {keys}", f"cat {login}")
    assert all(failed(result) and "private" not in result for result in results)


def test_what_a_flag_allows_is_listed_and_not_said_to_be_removed(onefold):
    flags = ["--allow-host", "One.test", "--add-dir", onefold.outside, "--allow-network"]
    repl = onefold.repl(*flags, "--allow", "destructive", "--allow-env", "A_KEY", columns=200)
    by_flags = ["host one.test", f"folder {onefold.outside}", "network", "destructive"]
    assert re.findall(r"(\S.*)  \(by a flag\)", repl.ask("/allow")) == by_flags
    assert listed(repl) == ["env A_KEY  (until you exit)"]
    for words in ("network", "host one.test"):
        assert f"A flag allows {words} until you exit" in repl.ask(f"/allow remove {words}")
    assert "No longer allowed: A_KEY" in repl.ask("/allow remove 1")


def test_bad_input_says_what_is_wrong_and_allows_nothing(onefold):
    onefold.write(onefold.config / "file")
    onefold.write("file")
    repl = onefold.repl(columns=200)
    complaints = {
        "Write one of": ["all", "host", "env A B", "folder", "network now", "command git", "command a b; c"],
        "name, *.name or localhost:PORT": ["host *", "host localhost", "host a.test b.test"],
        "is not a folder": ["folder file", "folder missing", "folder ~nobody-at-all/x"],
        "Name a narrower folder": ["folder ~", "folder /"],
        "Onefold's own": [f"folder {onefold.config}"],
        "list that /allow shows": ["remove", "remove 1", "remove network"],
    }
    for complaint, inputs in complaints.items():
        for words in inputs:
            assert complaint in repl.ask(f"/allow {words}"), words
    assert NOTHING in repl.ask("/allow")


@pytest.mark.parametrize(("sandbox", "warns"), [("bubblewrap", False), ("landlock", True)])
def test_a_host_that_this_sandbox_cannot_single_out_is_not_allowed_in_silence(onefold, sandbox, warns):
    use(onefold, sandbox)
    assert ("cannot filter by host" in onefold.repl().ask("/allow host a.example")) == warns
