"""/again gives the last request to another model, and /back returns to the earlier try."""

from dataclasses import replace
lazy import time

from agent import Context, Model, UsageError, UserMessage, command, hook
lazy from onefold_plugins._requests import count_turns, given_with_request, last_request
lazy from onefold_plugins.jobs import stop_jobs_since


class Repeated:
    """The request that is about to be made again, with the images that an editor sent along with it."""

    def __init__(self) -> None:
        self.request = ""
        self.images: list[UserMessage] = []


def unnamed_images(context: Context, request: str) -> list[UserMessage]:
    """One that the request names is attached again by that name."""
    images = (message for message in given_with_request(context) if message.image)
    return [message for message in images if message.text.partition(":\n")[0] not in request]


def take_back(context: Context) -> None:
    """With the jobs that it started, which would go on writing."""
    count = count_turns(context)
    stop_jobs_since(context, context.conversation.turns[-count].started.at)
    for _ in range(count):
        context.undo()


@command
def again(context: Context, argument: str) -> str:
    """[MODEL] undo the last turn, and ask this model"""
    request = last_request(context)
    name = argument.strip("\"'")
    if name:  # before anything is taken back
        if not name.isascii() or len(name.split()) > 1:
            raise UsageError("Give one model's id, as in /again ID. /model lists them.")
        Model(context.settings, name).check_price(context.settings)
    repeated = context.state(Repeated)
    repeated.request = request
    repeated.images = unnamed_images(context, request)
    take_back(context)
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
    """return to the try before /again"""
    conversation = context.conversation
    count = count_turns(context)
    if count and conversation.turns[-count].rivals and not (conversation.undone and conversation.undone[-1].rivals):
        take_back(context)
    elif not conversation.undone:
        raise UsageError("The last turn replaced no other. /again MODEL makes a second try.")
    context.undo(redo=True, rival=bool(conversation.undone[-1].rivals))  # with none, the second try never began
    while conversation.undone and not conversation.undone[-1].started.text:
        context.undo(redo=True)
    context.notice(f"This is the try of {conversation.turns[-1].started.model}. /back swaps again.")
