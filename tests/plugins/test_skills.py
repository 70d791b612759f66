"""Skills: where they are found, what the prompt holds, and what the model can reach."""

import re

import pytest
from isolation import WINDOWS
from sandboxes import each_sandbox, linux_only, use
from script import bash, read

needs_links = pytest.mark.skipif(WINDOWS, reason="needs symbolic links")


def skill(onefold, folder, description="Does it.", body="The steps.", more=""):
    return onefold.write(onefold.work / folder / "SKILL.md", f"---\ndescription: {description}\n{more}---\n{body}")


def offered(onefold, *args, **launch):
    """Each skill's path and description in the prompt, and what the person was told."""
    run = onefold.run("-p", "Hi", *args, **launch)
    assert run.code == 0
    lines = re.findall(r"(?m)^- (\S+) \((.+?\.md)\): (.*)", onefold.server.requests[-1].system)
    return {name: (path, description) for name, path, description in lines}, run.stderr


def test_with_none_the_prompt_and_the_screen_say_nothing_of_them(onefold, server):
    onefold.write(".claude/skills/README.md", "# Our skills")
    _, told = offered(onefold)
    assert "Skills are" not in server.requests[0].system and "skill" not in told.lower()


def test_each_agents_folders_are_searched_up_to_the_root_and_at_home(onefold, server):
    onefold.commit_all()
    in_project = [".agents", ".claude", ".codex", ".pi", ".opencode", "app/.claude"]
    at_home = [".agents", ".claude", ".codex", ".pi/agent", ".config/opencode"]
    folders = [*(onefold.work / name for name in in_project), *(onefold.home / name for name in at_home)]
    for number, folder in enumerate(folders):
        skill(onefold, folder / f"skills/group/s{number}", body="Unseen body")
    skill(onefold, onefold.base / ".claude/skills/above")
    skill(onefold, ".claude/skills/group/s1/examples/inner")
    onefold.write(".pi/skills/loose.md", "---\ndescription: One file.\n---\nUnseen body")
    skills, told = offered(onefold, cwd=onefold.work / "app")
    assert set(skills) == {"loose", *(f"s{number}" for number in range(11))}
    assert skills["s5"] == (".claude/skills/group/s5/SKILL.md", "Does it.")
    assert skills["s7"][0] == "~/.claude/skills/group/s7/SKILL.md"
    assert "Unseen body" not in server.requests[0].text and "12 skills" in told


def test_files_as_people_save_them(onefold):
    text = "---\nname: {}\ndescription: Use when: 需要处理文档和表格的时候\n---\nSteps"
    for name, codec in {"bom": "utf-8-sig", "wide": "utf-16", "chinese": "gbk"}.items():
        onefold.write(f".agents/skills/x-{name}/SKILL.md", text.format(name).replace("\n", "\r\n").encode(codec))
    onefold.write(".agents/skills/folder/skill.md", text.format("Not A Name"))
    skills, _ = offered(onefold)
    assert set(skills) == {"bom", "wide", "chinese", "folder"}
    assert {description for _, description in skills.values()} == {"Use when: 需要处理文档和表格的时候"}


@needs_links
def test_a_skipped_skill_is_named_with_the_cause_and_a_copy_is_not(onefold):
    skill(onefold, ".agents/skills/deploy", body="The project's")
    skill(onefold, ".codex/skills/deploy", body="The project's")
    (onefold.work / ".claude").mkdir()
    (onefold.work / ".claude/skills").symlink_to("../.agents/skills")
    skill(onefold, onefold.home / ".claude/skills/deploy", body="The person's")
    onefold.write(".codex/skills/bare/SKILL.md", "# No front matter")
    (onefold.work / ".codex/skills/gone").symlink_to("nowhere")
    (onefold.work / ".codex/skills/loop").symlink_to(".")
    (onefold.work / ".codex/skills/theirs").symlink_to(skill(onefold, onefold.outside / "theirs").parent)
    skills, told = offered(onefold)
    assert skills == {"deploy": (".agents/skills/deploy/SKILL.md", "Does it.")}
    causes = [
        ".codex/skills/gone: it is a broken link",
        ".codex/skills/theirs: it leads outside the repository",
        ".codex/skills/bare/SKILL.md: its front matter has no description",
        "~/.claude/skills/deploy/SKILL.md: .agents/skills/deploy/SKILL.md has the same name",
    ]
    listed = onefold.run("--doctor").stdout
    assert all(cause in told and cause in listed for cause in causes) and told.count("Skipped") == 4
    assert "deploy  .agents/skills/deploy/SKILL.md" in listed


@linux_only
@each_sandbox
def test_the_model_reads_and_runs_a_skill_while_the_rest_stays_hidden(onefold, sandbox):
    use(onefold, sandbox)
    claude = onefold.home / ".claude"
    skill(onefold, claude / "skills/pdf", body="Run the script.")
    onefold.write(claude / "skills/pdf/run.sh", "#!/bin/sh\necho it ran").chmod(0o755)
    onefold.write(claude / "skills/pdf/.env", "SERVICE_API_KEY=k3y-of-the-sk1ll-0123456789\nUSER_ID=private-id")
    (claude / "skills/linked").symlink_to(skill(onefold, claude / "plugins/linked", body="Linked steps").parent)
    onefold.write(claude / "history.jsonl", "private words")
    (claude / "skills/pdf/history").symlink_to("../../history.jsonl")
    results = onefold.results(
        read("~/.claude/skills/pdf/SKILL.md"),
        bash("~/.claude/skills/pdf/run.sh; cat ~/.claude/skills/linked/SKILL.md"),
        read("~/.claude/history.jsonl"),
        read("~/.claude/skills/pdf/history"),
        read("~/.claude/skills/pdf/.env"),
        bash("cd ~/.claude; cat history.jsonl skills/pdf/history; rev skills/pdf/.env; echo x >> skills/pdf/run.sh"),
    )
    assert "Run the script." in results[0] and "it ran" in results[1] and "Linked steps" in results[1]
    assert not re.search("private words|k3y-of|fo-y3k", "".join(results))
    assert (claude / "skills/pdf/run.sh").read_text().endswith("ran")


def test_with_no_sandbox_read_file_reaches_only_the_skills(onefold):
    skill(onefold, onefold.home / ".agents/skills/pdf")
    onefold.write(onefold.home / ".agents/notes.md", "private words")
    reads = [read("~/.agents/skills/pdf/SKILL.md"), read("~/.agents/notes.md")]
    own, other = onefold.results(reads, env={"ONEFOLD_SANDBOX": "none"})
    assert "The steps." in own and "outside the workdir" in other


def test_a_skill_is_a_command_unless_it_says_otherwise(onefold, server):
    skill(onefold, ".agents/skills/fix-it", body="Run awk '{print $1}'.")
    body = "Ship $0 with ${CLAUDE_SKILL_DIR}/go.sh"
    path = skill(onefold, ".claude/skills/ship", body=body, more="disable-model-invocation: true\n")
    skill(onefold, ".claude/skills/lore", more="user-invocable: false\n")
    skill(onefold, ".claude/skills/plan")
    skills, told = offered(onefold)
    assert set(skills) == {"fix-it", "lore", "plan"} and "is /skill:plan" in told
    repl = onefold.repl()
    for line in ("/fix-it a b", "/ship v2", "/skill:plan"):
        repl.ask(line)
    fix, ship, plan = (request.texts("user")[-1] for request in server.requests[1:])
    assert ".agents/skills/fix-it/" in fix and fix.endswith("Run awk '{print $1}'.\n\nARGUMENTS: a b")
    assert ship.endswith(f"Ship v2 with {path.parent.as_posix()}/go.sh") and plan.endswith("The steps.")
    assert "no command /lore" in repl.ask("/lore")


@pytest.mark.parametrize(("window", "budget", "all_fit"), [(200_000, 12_000, True), (16_000, 1600, False)])
def test_200_skills_keep_to_their_share_of_the_prompt(onefold, server, agent, window, budget, all_fit):
    for number in range(200):
        skill(onefold, f".agents/skills/skill-{number:03}", "Useful for many things. " * 40)
    skills, told = offered(onefold, env={"MODEL_WINDOWS": f"claude-sonnet-4-6={window}"})
    system = server.requests[0].system
    assert budget * 0.9 < agent.estimate_tokens(system[system.index("Skills are") :]) <= budget
    assert (len(skills) == 200) == all_fit == (f"still commands: {200 - len(skills)} " not in told)
    assert f"Skills may take {budget:,} tokens of the prompt. Descriptions cut to" in told


def test_a_skill_that_is_typed_goes_once(onefold, server):
    skill(onefold, ".claude/skills/pdf")
    assert onefold.run("-p", "/pdf x").code == 0
    assert server.requests[0].text.count("The steps.") == 1
