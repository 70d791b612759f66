"""Reading each skill's front matter, opening its folder to the model, and making it a command."""

import functools
import os
import re
from pathlib import Path

from agent import Context
from onefold_plugins._front_matter import Markdown
from onefold_plugins._their_files import HOMES, Place, home_of
from onefold_plugins._their_files.names import add_command
from onefold_plugins._their_files.reading import Skipped, markdown_files, name_of, part_below, read, skipping, tell_once
lazy from onefold_plugins._their_files.templates import task_from

SKILL_FILE = "skill.md"  # in any case
NAME = r"\w[\w.:-]{0,63}"


class Skill:
    def __init__(self, context: Context, place: Place) -> None:
        self.real, text = read(context, place)
        self.path = name_of(context, self.real)
        self.file = Markdown(text)
        self.has_folder = place.path.name.lower() == SKILL_FILE
        self.name = self.file.text("name")
        if not re.fullmatch(NAME, self.name):
            self.name = place.path.parent.name if self.has_folder else place.path.stem
        self.description = f"{self.file.text('description')} {self.file.text('when_to_use')}".strip()
        self.is_for_model = not self.file.switch("disable-model-invocation", default=False)


def invoke(skill: Skill, place: Place, context: Context, argument: str) -> str:
    folder = skill.path.rpartition("/")[0]  # a file that a task names would be attached, and so come twice
    heading = f"Follow the skill {skill.name}. The files that it names are in {folder}/"
    return f"{heading}\n\n{task_from(context, place, argument)}"


def share(context: Context, folder: Path, shared: list[Path]) -> None:
    """Never more than skills: a link must not open all of ~/.claude."""
    if any(part_below(folder, other) for other in shared):
        return
    for agent in HOMES:
        if home_of(context, agent).resolve().is_relative_to(folder):
            raise Skipped(f"it leads to {name_of(context, folder)}, which holds more than skills")
    context.share(folder)
    shared.append(folder)


def add_skill(context: Context, place: Place, skill: Skill, notes: list[str]) -> None:
    if skill.file.switch("user-invocable", default=True):
        # Only Claude Code fills in $1, which in any other skill is some script's.
        template = Place(place.path, place.own, "claude" if place.agent == "claude" else "agents")
        run = functools.partial(invoke, skill, template)
        add_command(context, place, skill.file, skill.name, run, ["skill"], notes)


def find_skills(context: Context, folders: list[Place], notes: list[str]) -> list[Skill]:
    """Of two with one name, the first."""
    skills: dict[str, Skill] = {}
    shared = [context.workdir]
    for folder in folders:
        root = Path(os.path.realpath(folder.path))
        for path in markdown_files(context, folder, notes, only=SKILL_FILE):
            with skipping(context, path, notes):
                skill = Skill(context, folder.at(path))
                if not skill.description:
                    if skill.has_folder or skill.file.fields:
                        raise Skipped("its front matter has no description")
                    continue  # such as a README
                if first := skills.get(skill.name):
                    if first.file.body != skill.file.body:
                        raise Skipped(f"{first.path} has the same name")
                    continue
                # Skills use each other's scripts, and name their own by the path of a link.
                share(context, root, shared)
                if skill.real.name.lower() == SKILL_FILE:
                    share(context, skill.real.parent, shared)
                add_skill(context, folder.at(path), skill, notes)
                skills[skill.name] = skill
    tell_once(context, notes)
    return list(skills.values())
