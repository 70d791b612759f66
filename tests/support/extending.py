"""Helpers for tests of the web tools, plug-ins and MCP."""

import json
import textwrap


def plug_in(onefold, name, source, project=False):
    """Write tools/NAME.py, with `tool` imported, in the config folder or in the project."""
    folder = onefold.work / ".onefold" if project else onefold.config
    return onefold.write(folder / "tools" / f"{name}.py", f"from agent import tool\n{textwrap.dedent(source)}")


def extend(onefold, source, name="extra", project=False):
    """Write a plug-in that has the whole API imported."""
    return plug_in(onefold, name, f"from agent import *\n{textwrap.dedent(source)}", project)


def mcp_servers(onefold, project=False, **servers):
    folder = onefold.work / ".onefold" if project else onefold.config
    return onefold.write(folder / "mcp.json", json.dumps({"mcpServers": servers}))


def shorten_web_limit(onefold, seconds):
    plug_in(onefold, "impatient", f"import agent\nagent.WEB_SECONDS = {seconds}")


def answer(repl, question, reply):
    """Wait for an approval whose text matches `question`, and answer it. Returns what was shown."""
    repl.wait_for(rf"(?s){question}.*^Allow\?")
    shown = repl.recent
    repl.submit(reply)
    return shown
