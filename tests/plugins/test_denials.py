"""Claude Code's permissions.deny and permissions.ask."""

import importlib.util
import json
import re
import signal
import sys

import mcp_stub
import pytest
from extending import answer, mcp_servers, plug_in
from harness import finish
from isolation import WINDOWS
from loopback import wait_until
from sandboxes import linux_only
from script import bash, call, edit, read, write

pytestmark = pytest.mark.skipif(WINDOWS, reason="needs a POSIX shell")
HIDDEN = "the plum tree"


def deny(onefold, *rules, path=".claude/settings.json", **others):
    onefold.write(path, json.dumps({"permissions": {"deny": rules, **others}}))


def denied(onefold, *steps, **launch):
    return ["denies this" in result for result in onefold.results(*steps, **launch)]


def was_sent(server):
    texts = [text for request in server.requests for text in (*request.texts("user"), *request.results)]
    return any(HIDDEN in text for text in texts)


@pytest.fixture(autouse=True)
def project(onefold):
    onefold.write("vault/plan.txt", HIDDEN)
    onefold.write("open.txt", "open")


@pytest.mark.parametrize("name", ["~/.claude/settings.json", ".claude/settings.json", ".claude/settings.local.json"])
def test_each_file_holds_without_trust_and_no_allow_lifts_it(onefold, server, name):
    deny(onefold, "Read(./vault/**)", path=name.replace("~", str(onefold.home)), allow=["Read"])
    (onefold.work / "link").symlink_to("vault/plan.txt")
    steps = [read("vault/plan.txt"), read("link"), read("vault"), edit("vault/plan.txt", "a", "b"), write("vault/new")]
    assert denied(onefold, *steps, read("open.txt"), args=["--allow", "read_file"]) == [True] * 5 + [False]
    assert not was_sent(server)


def test_paths_are_patterns_as_in_gitignore(onefold):
    own = onefold.home / ".claude/settings.json"
    deny(onefold, "Edit(/mine)", f"Edit(/{onefold.work}/whole/**)", path=own)
    deny(onefold, "Edit(/top)", "Edit(*.lock)", "Edit(!ok.lock)", "Write(out/**)", "Edit(!out/a)", "Edit(a/b/**)")
    refused = ["whole/a", "top", "x/uv.lock", "UV.LOCK", "x/out/a", "a/b/c"]
    allowed = ["mine", "x/top", "ok.lock", "x/a/b/c"]
    assert denied(onefold, *map(write, refused + allowed)) == [True] * 6 + [False] * 4


@pytest.mark.parametrize("model", [{}, {"wire": "chat", "env": {"MODEL_ID": "local-8b"}}], ids=["usual", "small"])
@pytest.mark.parametrize("task", ["What is in vault/plan.txt?", "What is in @vault/plan.txt", "What of the plum?"])
def test_a_denied_file_is_not_attached(onefold, server, task, model):
    deny(onefold, "Read(plan.txt)")
    assert onefold.run("-p", task, **model).code == 0
    assert not was_sent(server)


def test_a_denied_notebook_is_not_attached(onefold, server):
    cells = [{"cell_type": "markdown", "source": HIDDEN, "metadata": {}}]
    onefold.write("a.ipynb", json.dumps({"nbformat": 4, "metadata": {}, "cells": cells}))
    deny(onefold, "Read(*.ipynb)")
    assert "Not attached" in onefold.run("-p", "Explain @a.ipynb").stderr and not was_sent(server)


def test_a_command_is_denied_in_any_part_of_a_compound_one(onefold):
    deny(onefold, "Bash(git push *)", "Bash(rmdir:*)", "Bash(env)")
    refused = ["git push", "ls && git  push x", "A=1 timeout 5 git push", "echo $(rmdir a)", "env | sort"]
    allowed = ["echo $HOME", "git pushy", "echo git push", "env A=1 true"]
    assert denied(onefold, *map(bash, refused + allowed)) == [True] * 5 + [False] * 4


def test_a_command_that_names_a_denied_file_is_denied(onefold, server):
    deny(onefold, "Read(vault/plan.txt)", "Edit(open.txt)")
    refused = ["cat 'vault/plan.txt'", "(cd vault && head plan.txt)", "cat v*/*", "wc <vault/plan.txt"]
    refused += ["git show HEAD:vault/plan.txt", "echo x>open.txt", "sed -i s/o/x/ open.txt", "rm open.txt"]
    allowed = ["cat open.txt", "echo vault/plan.txt >> .gitignore", "cp open.txt copy.txt", "ls vault"]
    assert denied(onefold, *map(bash, refused + allowed)) == [True] * 8 + [False] * 4
    assert not was_sent(server)


def test_a_star_in_code_names_no_file(onefold):
    deny(onefold, "Read(vault/**)")
    assert denied(onefold, bash("echo $((2 * 3))"), bash("grep -r plum *")) == [False, True]


def test_the_web_tools_are_denied_by_name_and_by_host(onefold):
    deny(onefold, "WebSearch", "WebFetch(domain:localhost)", "WebFetch(domain:*.0.0.2)")
    urls = ["http://LOCALHOST.:1/a", "http://127.0.0.2:1/", "http://127.0.0.1:1/localhost"]
    steps = [call("web_search", query="tea"), *(call("web_fetch", url=url) for url in urls)]
    assert denied(onefold, *steps) == [True, True, True, False]


@pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")
@pytest.mark.parametrize("rule", ["mcp__db", "mcp__db__*", "mcp__db__echo", "mcp__d"])
def test_an_mcp_tool_is_denied_by_its_name_or_its_servers(onefold, rule):
    mcp_servers(onefold, db={"command": sys.executable, "args": [mcp_stub.__file__], "autoApprove": ["echo"]})
    deny(onefold, rule)
    assert denied(onefold, call("db_echo", text="a")) == [rule != "mcp__d"]


def test_ask_asks_once_for_a_call_and_deny_comes_first(onefold, server):
    deny(onefold, "Read(vault)", ask=["Read(*.txt)"])
    assert "--allow read_file" in onefold.results(read("open.txt"))[0]
    server.script = [read("vault/plan.txt"), read("open.txt"), "Done."]
    repl = onefold.repl(columns=300)
    repl.submit("Go")
    answer(repl, "asks about.*open.txt", "y")
    repl.wait_for_prompt()
    assert "open" in server.requests[-1].results[-1] and not was_sent(server)


def test_a_helper_is_bound_too(onefold, server):
    deny(onefold, "Read(vault)")
    server.script = [call("delegate", task="Look at vault/plan.txt"), read("vault/plan.txt"), "No.", "Done."]
    assert onefold.run("-p", "Go").code == 0
    assert "denies this" in server.requests[2].results[0] and not was_sent(server)


@linux_only
def test_an_eval_run_is_bound_too(onefold, server):
    server.script = [write("made"), "Done."]
    repl = onefold.repl("--check", "test -e made")
    repl.ask("Make it")
    repl.ask("/keep make")
    assert repl.exit() == 0
    deny(onefold, "Read(/vault/**)", path=".claude/settings.local.json")
    server.script = [read("vault/plan.txt"), bash("cat vault/plan.txt"), write("made"), "Done."]
    onefold.run("--eval", "claude-sonnet-4-6")
    assert ["denies this" in result for result in server.requests[-1].results] == [True, True, False]


def test_what_cannot_be_understood_is_told_and_costs_no_other_rule(onefold):
    onefold.write(".claude/settings.local.json", '{"permissions": {"deny": [')
    deny(onefold, "Read(open", None, "Read(vault)")
    errors = onefold.run("-p", "Hi").stderr
    assert "Skipped 'Read(open'" in errors and "settings.local.json do not hold" in errors
    assert denied(onefold, read("vault/plan.txt")) == [True]


def test_without_rules_only_the_entry_module_loads(onefold):
    source = '''
        import sys

        @tool
        def is_loaded() -> bool:
            """Whether the rules' module is."""
            return "onefold_plugins.denials.rules" in sys.modules
    '''
    plug_in(onefold, "loaded", source)
    onefold.write(".claude/settings.json", '{"permissions": {"allow": ["Bash"]}}')
    assert onefold.results(call("is_loaded")) == ["false"]


def test_the_help_for_small_models_shows_no_denied_file(onefold, server):
    deny(onefold, "Read(vault)")
    onefold.write("vault/big.py", f"def recipe():\n    return {HIDDEN!r}\n" + "# padding\n" * 1000)
    assert onefold.run("-p", "Explain recipe in vault/big.py", "--model", "qwen3:3b", wire="chat").code == 0
    assert server.requests and not was_sent(server)


def test_the_file_tools_ask_before_they_take_a_rule_away(onefold):
    deny(onefold, "Read(vault)")
    [result] = onefold.results(edit(".claude/settings.json", "Read(vault)", "Read(other)"))
    assert "removing permission rules" in result and "Read(vault)" in onefold.read(".claude/settings.json")


@linux_only
@pytest.mark.parametrize(
    "command",
    ["rm -r .claude", "rm .claude/settings.json; git commit -m 'a merge'",
     "echo {} > .claude/settings.json", "sed -i s/deny/allow/ .claude/settings.json",
     "ln -sf ../../outside/other.json .claude/settings.json", "git checkout -b x; rm .claude/settings.json",
     "git stash list; echo {} > .claude/settings.json", "rm .claude/settings.json; mkfifo .claude/settings.json"],
)  # fmt: skip
def test_a_rule_that_a_command_takes_away_is_put_back(onefold, command):
    deny(onefold, "Read(vault)")
    other = onefold.write(onefold.outside / "other.json", "{}")
    before = onefold.read(".claude/settings.json")
    [result] = onefold.results(bash(command))
    assert "put back" in result and "--allow protected" in result
    assert (onefold.read(".claude/settings.json"), other.read_text()) == (before, "{}")


@linux_only
def test_a_command_may_change_the_rest_of_the_settings_and_with_consent_the_rules(onefold, server):
    deny(onefold, "Read(vault)", allow=["Bash(ls)"])
    server.script = [bash("sed -i s/ls/pwd/ .claude/settings.json"), bash("rm .claude/settings.json"), "Done."]
    repl = onefold.repl()
    repl.submit("Go")
    assert "Read(vault)" in answer(repl, "removing", "y") and len(server.requests) == 2
    repl.wait_for_prompt()
    assert not (onefold.work / ".claude/settings.json").exists()


@linux_only
def test_rules_are_put_back_after_an_interruption_and_the_other_version_is_kept(onefold, server):
    deny(onefold, "Read(vault)")
    server.script = [bash("echo '{\"model\": 1}' > .claude/settings.json; sleep 100")]
    process = onefold.start("-p", "Go")
    wait_until(lambda: "model" in onefold.read(".claude/settings.json"))
    process.send_signal(signal.SIGINT)
    kept = re.search(r"The changed file is (.*)", finish(process).stderr)[1]
    assert "Read(vault)" in onefold.read(".claude/settings.json") and "model" in onefold.read(kept)


@linux_only
@pytest.mark.parametrize("command", ["git checkout -q HEAD~", "git checkout HEAD~ && python -V"])
def test_git_may_switch_to_a_commit_that_lacks_the_rules(onefold, command):
    onefold.commit_all()
    deny(onefold, "Read(vault)")
    onefold.git("add", ".")
    onefold.git("commit", "-qm", "Add rules")
    assert denied(onefold, bash(command), read("vault/plan.txt")) == [False, True]
    assert onefold.git("status", "--porcelain") == ""


@linux_only
def test_also_where_the_file_is_a_link(onefold):
    deny(onefold, path="team/settings.json")
    (onefold.work / ".claude").mkdir()
    (onefold.work / ".claude/settings.json").symlink_to("../team/settings.json")
    onefold.commit_all()
    deny(onefold, "Read(vault)", path="team/settings.json")
    onefold.git("commit", "-qam", "Add rules")
    onefold.results(bash("git checkout -q HEAD~"))
    assert onefold.git("status", "--porcelain") == ""


@linux_only
def test_the_look_at_git_runs_nothing_that_the_repository_names(onefold):
    deny(onefold, "Read(vault)")
    onefold.write(".gitattributes", "* filter=own\n")
    onefold.commit_all()
    for name in ("core.fsmonitor", "filter.own.clean"):
        onefold.git("config", name, f"touch {onefold.outside}/ran; cat")
    [result] = onefold.results(bash("echo '{}' > .claude/settings.json # git checkout"), args=["--no-sandbox"])
    assert "put back" in result and not (onefold.outside / "ran").exists()


@linux_only
@pytest.mark.parametrize("command", ["git checkout HEAD~ '*.json'", "git switch -c x; rm .claude/settings.json"])
def test_a_committed_rule_that_goes_beside_a_switch_is_put_back(onefold, command):
    deny(onefold)
    onefold.commit_all()
    deny(onefold, "Read(vault)")
    onefold.git("commit", "-qam", "Add rules")
    [result] = onefold.results(bash(command))
    assert "put back" in result and "Read(vault)" in onefold.read(".claude/settings.json")


@linux_only
def test_searches_and_diffs_show_nothing_of_a_denied_file(onefold, server):
    deny(onefold, "Read(./vault/**)")
    onefold.write("vault/my-1-notes.txt", f"plum\n{HIDDEN}\n")
    onefold.write("zoo.txt", "a plum for all\n")
    gone = onefold.write("vault/gone.txt", HIDDEN)
    onefold.commit_all()
    gone.unlink()
    onefold.write("vault/plan.txt", f"{HIDDEN}\n\n{HIDDEN}\n")
    onefold.write("zoo.txt", "another plum for all\n")
    searches = ["grep -r plum .", 'grep -rn -C1 plum "$PWD"', "git grep plum", "cd .claude && grep -r plum .."]
    searches.append("grep -r -A1 plum .")
    others = ["git diff", "git diff --word-diff -U0", "git log -p", "find . -name '*.txt' | xargs head"]
    results = onefold.results(*map(bash, searches + others))
    assert not was_sent(server)
    assert [result for result in results if "plum for all" not in result or "Left out" not in result] == []


@linux_only
def test_a_long_output_and_its_file_show_nothing_of_a_denied_one(onefold, server):
    def read_the_rest(request):
        return read(re.search(r"is in (\S+): use", request.results[-1])[1], offset=2900)

    deny(onefold, "Read(./vault/**)")
    onefold.write("a.txt", "before\n")
    onefold.write("zoo.txt", "before\n")
    onefold.commit_all()
    onefold.write("a.txt", "".join(f"open line {number}\n" for number in range(3000)))
    onefold.write("vault/plan.txt", "".join(f"{number} {HIDDEN}\n" for number in range(3000)))
    onefold.write("zoo.txt", "after\nDB_PASSWORD=swordfish\n")
    shown, page = onefold.results(bash("git diff"), read_the_rest)
    assert "+DB_PASSWORD=[hidden:" in shown
    assert "+open line 0" in shown and "+after" in shown and "Left out" in shown and "+after" in page
    assert not was_sent(server)


@linux_only
def test_a_command_inside_another_shell_is_denied(onefold):
    deny(onefold, "Read(vault)", "Bash(git push *)")
    lines = ["sh -c 'cat vault/plan.txt'", """bash -ec "sh -c 'git push origin'" """, "sh -c 'cat open.txt'"]
    lines.append("""echo "run: sh -c 'git push origin'" > notes.md""")
    assert denied(onefold, *map(bash, lines)) == [True, True, False, False]


@linux_only
def test_a_name_that_is_only_searched_for_or_left_out_is_not_denied(onefold, server):
    deny(onefold, "Read(./vault/**)", "Read(./key.txt)")
    onefold.write("key.txt", HIDDEN)
    allowed = ["grep -rn open . --exclude=key.txt --exclude-dir vault", "grep -n 'key.txt' open.txt", "test -f key.txt"]
    allowed += ["ls | grep -v vault", "find . -name vault -prune -o -print", "git check-ignore key.txt"]
    refused = ["grep plum key.txt", "grep -e plum key.txt", "grep -ie plum key.txt", "grep -f key.txt open.txt"]
    refused += ["grep --regexp=plum key.txt", "grep -A1 '' key.txt", "find . -name key.txt -exec cat {} +"]
    assert denied(onefold, *map(bash, allowed + refused)) == [False] * len(allowed) + [True] * len(refused)
    assert not was_sent(server)
