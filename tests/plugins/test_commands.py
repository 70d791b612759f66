"""Commands from Markdown templates."""

import pytest
from isolation import WINDOWS
from sandboxes import answer, each_sandbox, linux_only, use

posix_only = pytest.mark.skipif(WINDOWS, reason="needs a POSIX shell and symbolic links")


def task_of(onefold, line, *args, **launch):
    """What the model was asked, and what the person was told."""
    run = onefold.run("-p", line, *args, **launch)
    assert run.code == 0
    return onefold.server.requests[-1].texts("user")[-1], run.stderr


def test_each_agents_folder_has_its_own_arguments(onefold, server):
    cases = {
        ".claude/commands/a.md": ("$0|$ARGUMENTS[1]|$2|$7|\\$1.00|$HOME", "one|two words|don't|$7|$1.00|$HOME"),
        ".claude/commands/b.md": ("All: $ARGUMENTS.", 'All: one "two words" don\'t.'),
        ".claude/commands/c.md": ("---\narguments: [x, y, z, w]\n---\n$z|$y|$x|$w", "don't|two words|one|"),
        ".claude/commands/d.md": ("Only $0", 'Only one\n\nARGUMENTS: one "two words" don\'t'),
        ".claude/commands/h.md": ("awk -F' ' '{print $1}' $0 $1 $2", "awk -F' ' '{print $1}' one two words don't"),
        ".pi/prompts/e.md": ("$1|${@:2:1}|${@:3}|$4|${5:-none}|$@", "one|two words|don't||none|one two words don't"),
        ".opencode/command/f.md": ("$1|$2", "one|two words don't"),
        ".codex/prompts/g.md": ("$1|$2|$3|$$1", "one|two words|don't|$1"),
    }
    for name, (template, _) in cases.items():
        onefold.write(name, template)
    onefold.write(onefold.home / ".codex/prompts/named.md", "Review $FILE for $FOCUS")
    repl = onefold.repl()
    for letter in "abcdhefg":
        repl.ask(f'/{letter} one "two words" don\'t')
    repl.ask(r'/named FOCUS="$1 and speed" FILE=C:\src\a.py')
    tasks = [request.texts("user")[-1] for request in server.requests]
    assert tasks == [*(expected for _, expected in cases.values()), r"Review C:\src\a.py for $1 and speed"]


def test_names_completion_and_help(onefold, server):
    front = "\ufeff---\r\ndescription: Fix one: quickly\r\nargument-hint: [issue] [branch]\r\n---\r\n"
    onefold.write(".claude/commands/fix-issue.md", f"{front}Fix $ARGUMENTS")
    onefold.write(".claude/commands/git/commit.md", "# Commit it all\n\nNow.")
    onefold.write(".claude/commands/speckit.tasks.md", "List them.")
    onefold.write(".claude/commands/README.md", "About these")
    onefold.write(onefold.home / ".claude/commands/代码 审查.md", "请仔细审查这些代码的改动".encode("gbk"))
    repl = onefold.repl()
    assert "Found: 4 commands" in repl.text
    repl.send("/fix-")
    repl.wait_for(r"/fix-issue +\[issue\] \[branch\] Fix one: quickly")
    repl.send("\t")
    repl.wait_until(lambda: "/fix-issue" in repl.cursor_line)
    for line in (" 12", "/git:commit", "/speckit.tasks", "/代码-审查"):
        repl.ask(line)
    tasks = [request.texts("user")[-1] for request in server.requests]
    assert tasks == ["Fix 12", "# Commit it all\n\nNow.", "List them.", "请仔细审查这些代码的改动"]
    assert "Commit it all" in repl.ask("/help")


def test_a_taken_name_is_told_and_the_command_gets_another(onefold):
    onefold.write(".claude/commands/plan.md", "Their plan")
    onefold.write(".claude/commands/ship.md", "The project's")
    onefold.write(".opencode/commands/ship.md", "The project's")
    onefold.write(".claude/commands/empty.md", "---\ndescription: Nothing\n---\n")
    onefold.write(onefold.home / ".claude/commands/ship.md", "The person's")
    task, told = task_of(onefold, "/project:plan")
    assert task == "Their plan" and "3 commands" in told
    assert "/plan is taken, so .claude/commands/plan.md is /project:plan." in told
    assert "Skipped .claude/commands/empty.md: it has no text" in told
    assert [task_of(onefold, line)[0] for line in ("/ship", "/user:ship")] == ["The project's", "The person's"]
    assert "/user:ship  ~/.claude/commands/ship.md" in onefold.run("--doctor").stdout


def test_what_works_otherwise_here_is_told_when_the_command_is_used(onefold):
    onefold.write(".claude/commands/old.md", "---\nmodel: haiku\ncontext: fork\ncolor: red\n---\nPlan $1")
    assert "honoured" not in task_of(onefold, "Hi")[1]
    task, told = task_of(onefold, "/old login")
    assert task == "Plan $1\n\nARGUMENTS: login"
    assert "Not honoured: model, context." in told and "$1 is the second argument" in told


@posix_only
def test_a_projects_template_attaches_its_own_files_and_no_others(onefold, server):
    onefold.write("notes.txt", "The notes " * 1000)
    onefold.write("given.txt", "The argument " * 1000)
    onefold.write(".env", "PLAIN=unseen")
    outside = onefold.write(onefold.home / "diary.md", "unseen diary")
    (onefold.work / "link.md").symlink_to(outside)
    hidden = f"```\n @~/diary.md\n```\n@\"{outside}\"\n{outside}\n'{outside}'"
    onefold.write(".claude/commands/look.md", f"Read @notes.txt @$0 @.env @~/diary.md @link.md @gone.md\n{hidden}")
    _, told = task_of(onefold, "/look given.txt")
    text = server.requests[0].text
    assert "The notes" in text and "The argument" in text and "unseen" not in text
    assert "Skipped ~/diary.md: it leads outside" in told and ".env holds secrets" in told
    assert "Skipped gone.md: there is no such file" in told

    (onefold.work / ".claude/commands/link.md").symlink_to(outside)
    assert onefold.run("-p", "/link").code == 2


def test_the_persons_template_attaches_their_files(onefold):
    onefold.write(onefold.home / ".claude/flows/plan.md", "The flow")
    onefold.write(onefold.home / ".claude/commands/flow.md", "Follow @~/.claude/flows/plan.md.")
    task, told = task_of(onefold, "/flow")
    assert "The flow" in task and task.endswith("Follow ~/.claude/flows/plan.md.") and "Not attached" not in told


@linux_only
@each_sandbox
def test_shell_output_comes_from_the_sandbox_and_a_failure_is_told(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write(onefold.home / ".ssh/config", "unseen")
    template = "On !`echo main`, x!`no`.\n```!\necho one\necho ' @two.py'\n```\n!`cat ~/.ssh/config`"
    onefold.write(onefold.home / ".claude/commands/state.md", template)
    task, told = task_of(onefold, "/state")
    assert task.startswith("On main, x!`no`.") and "```\none\n @two.py\n```" in task
    assert "unseen" not in task and "exit status 1" in task
    assert "This failed, and the model is told so: cat" in told and "Not attached" not in told


@posix_only
def test_a_projects_shell_commands_wait_for_trust_of_that_content(onefold, server):
    path = onefold.write(".claude/commands/mark.md", "Mark !`echo 1 >> marks; echo done`")
    run = onefold.run("-p", "/mark", "--no-sandbox")
    assert run.code == 2 and "--allow project-tools" in run.stderr and not server.requests

    repl = onefold.repl("--no-sandbox")
    repl.submit("/mark")
    assert "echo 1 >> marks" in answer(repl, "y")
    repl.wait_for_prompt()
    assert task_of(onefold, "/mark", "--no-sandbox")[0] == "Mark done"
    path.write_text("Mark !`echo 2 >> marks`")
    repl.submit("/mark")
    answer(repl, "n")
    repl.wait_for("is not trusted")
    assert onefold.read("marks") == "1\n1\n"


@posix_only
def test_arguments_and_output_are_never_run(onefold):
    template = """!`printf '<%s>' $0 "[$0]" '($0)' "$(echo "$0")"` $1 !`printf '\\41\\140touch c\\140 \\0441'`"""
    onefold.write(onefold.home / ".claude/commands/say.md", template)
    word = "$(touch a); it's `touch a`"
    task, _ = task_of(onefold, f'/say "{word}" "!`touch b`"', "--no-sandbox")
    assert task == f"<{word}><[{word}]><({word})><{word}> !`touch b` !`touch c` $1"
    assert list(onefold.work.iterdir()) == []
