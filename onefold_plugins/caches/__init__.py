"""Warm caches for toolchains, which never change the person's own. The rest loads with a sandbox."""

from agent import Context, Sandbox, hook
lazy from onefold_plugins.caches.toolchains import give_caches


@hook("sandbox")
def prepare_caches(context: Context, sandbox: Sandbox) -> None:
    if sandbox.backend:
        give_caches(context, sandbox)
