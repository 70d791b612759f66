"""Subagent files: a name, when to use it, its tools and model, and its instructions."""

import re

from agent import Context, estimate_tokens, one_line
from onefold_plugins._front_matter import Markdown
from onefold_plugins._their_files import Place, share_of_window
from onefold_plugins._their_files.reading import Skipped, markdown_files, name_of, read, skipping, tell_once

NAME = r"\w[\w .:-]{0,63}"
OUR_TOOLS = frozendict(  # for Claude Code's names
    read="read_file",
    notebookread="read_file",
    ls="read_file",
    bash="bash",
    grep="bash",
    glob="bash",
    websearch="web_search",
    webfetch="web_fetch",
)
HEADING = "Agents for delegate, which can only read and answer:"
LIST_SHARE = 0.05  # of the window
MAX_LIST_TOKENS = 8000


def tools_in(file: Markdown, field: str) -> set[str]:
    """`Bash(git diff:*)` counts as the tool."""
    words = re.findall(r"[\w*-]+", re.sub(r"\([^)]*\)", "", file.text(field)))
    return {word.lower() for word in words}


class Role:
    def __init__(self, context: Context, place: Place) -> None:
        real, text = read(context, place)
        file = Markdown(text)
        self.path = name_of(context, real)
        self.name = file.text("name") if re.fullmatch(NAME, file.text("name")) else place.path.stem
        self.description = file.text("description")
        self.instructions = file.body
        self.model = file.text("model")
        self.has_fields = bool(file.fields)
        self.allowed = {OUR_TOOLS.get(name, name) for name in tools_in(file, "tools")}
        self.denied = {OUR_TOOLS.get(name, name) for name in tools_in(file, "disallowedTools")}

    def allows(self, tool: str) -> bool:
        is_listed = not self.allowed or not self.allowed.isdisjoint({tool, "*", "all"})
        return is_listed and tool not in self.denied


def find_roles(context: Context, folders: list[Place], notes: list[str]) -> dict[str, Role]:
    """Of two with one name, the first: a project's before the person's."""
    roles: dict[str, Role] = {}
    for folder in folders:
        for path in markdown_files(context, folder, notes):
            with skipping(context, path, notes):
                role = Role(context, folder.at(path))
                if role.description:
                    roles.setdefault(role.name, role)
                elif role.has_fields:  # a README has none
                    raise Skipped("its front matter has no description")
    tell_once(context, notes)
    return roles


def catalogue(context: Context, roles: list[Role]) -> str:
    """With descriptions as long as there is room for."""
    for length in (400, 150, 50):
        text = "\n".join([HEADING, *(f"- {role.name}: {one_line(role.description, length)}" for role in roles)])
        tokens = estimate_tokens(text)
        if tokens <= share_of_window(context, LIST_SHARE, MAX_LIST_TOKENS, tokens):
            return text
    return f"{HEADING} {', '.join(role.name for role in roles)}"
