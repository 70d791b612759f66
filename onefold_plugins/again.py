"""/again gives the last request to another model, and /back returns to the earlier try."""

from dataclasses import replace
lazy import time

from agent import Context, Model, UsageError, UserMessage, command, hook
lazy from onefold_plugins._requests import count_turns, last_request


class Repeated:
    """The request that is about to be made again, with the images that an editor sent along with it."""

    def __init__(self) -> None:
        self.request = ""
        self.images: list[UserMessage] = []


def unnamed_images(context: Context, request: str, count: int) -> list[UserMessage]:
    """One that the request names is attached again by that name."""
    turn = context.conversation.turns[-count]
    given = (message for message in turn.messages[turn.length :] if isinstance(message, UserMessage))
    return [message for message in given if message.image and message.text.partition(":\n")[0] not in request]


@command
def again(context: Context, argument: str) -> str:
    """take the last turn back, and give its request to another model"""
    request = last_request(context)
    name = argument.strip("\"'")
    if name:  # before anything is taken back
        if not name.isascii() or len(name.split()) > 1:
            raise UsageError("Give one model's id, as in /again ID. /model lists them.")
        Model(context.settings, name)
    count = count_turns(context)
    repeated = context.state(Repeated)
    repeated.request = request
    repeated.images = unnamed_images(context, request, count)
    for _ in range(count):
        context.undo()
    if name:
        context.switch_model(name)
    context.notice("Trying again. Afterwards, /back returns to the earlier try.")
    return request


@hook("attach")
def show_images_again(context: Context, task: str) -> list[UserMessage]:
    repeated = context.state(Repeated)
    images = repeated.images if task == repeated.request else []
    repeated.images = []
    return [replace(image, at=time.time()) for image in images]


@command
def back(context: Context, _argument: str) -> None:
    """swap the last turn for the try that it replaced"""
    conversation = context.conversation
    count = count_turns(context)
    is_undone_already = conversation.undone and conversation.undone[-1].rivals
    if not is_undone_already:
        if not (count and conversation.turns[-count].rivals):
            raise UsageError("The last turn replaced no other. /again MODEL makes a second try.")
        for _ in range(count):
            context.undo()
    context.undo(redo=True, rival=True)
    while conversation.undone and not conversation.undone[-1].started.text:
        context.undo(redo=True)
    context.notice(f"This is the try of {conversation.turns[-1].started.model}. /back swaps again.")
