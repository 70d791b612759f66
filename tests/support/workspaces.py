"""A real Workspace in this process, for tests that need many more steps than launches could give."""

import contextlib
import time

from isolation import remove, scratch_folder


@contextlib.contextmanager
def workspace_of(agent):
    """An empty workdir with no sandbox."""
    folder = scratch_folder()
    flags = agent.parse_flags(["-C", str(folder), "--no-sandbox"])
    workspace = agent.Workspace(agent.load_settings(flags, {}), lambda event: None)
    try:
        yield workspace
    finally:
        workspace.snapshots.store.database.close()
        workspace.close()
        remove(folder)


def context_of(agent, workspace):
    return agent.Context(workspace, agent.PlugIns(None), agent.Conversation())


def changes_of(workspace, work):
    """Run `work` as the one tool call of a turn, and return what undo is told."""
    workspace.turn.begin(time.time())
    with workspace.turn.running_tool(writes=True), workspace.turn.watching():
        work()
    return workspace.turn.end().changes


def undo(agent, workspace, changes):
    return workspace.undo(agent.Record(changes))
