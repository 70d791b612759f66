"""--acp: the Agent Client Protocol, by which an editor drives the agent. The rest loads with the flag."""

from agent import Context, Write, flag, hook
lazy from onefold_plugins.acp.calls import note_write
lazy from onefold_plugins.acp.loading import load_sdk
lazy from onefold_plugins.acp.server import serve

flag("--acp", action="store_true", help="serve an editor, by the Agent Client Protocol on stdio")


@hook("main")
def serve_editor(context: Context) -> int | None:
    if not context.settings.flags.acp:
        return None
    load_sdk()
    return serve(context.settings)


@hook("before_write")
def keep_for_editor(context: Context, write: Write) -> None:
    if context.settings.flags.acp:
        note_write(context, write)
