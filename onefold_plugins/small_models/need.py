"""Which models get help."""

from agent import Context

TINY_BILLIONS = 4


class WithoutTools(set[str]):
    """The models whose servers have said that they cannot call tools."""


def needs_help(context: Context) -> bool:
    model = context.model
    return bool(model and (model.small or model.name in context.state(WithoutTools)))


def needs_guiding(context: Context) -> bool:
    """Whether it is shown no tools from the start of a turn."""
    model = context.model
    return bool(model and (0 < model.billions < TINY_BILLIONS or model.name in context.state(WithoutTools)))
