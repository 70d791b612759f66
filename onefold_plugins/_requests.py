"""The person's last request, which may have taken several turns."""

from agent import Context, UsageError, UserMessage


def count_turns(context: Context) -> int:
    """The last turn, and those that it only carried on, as /retry does."""
    for count, turn in enumerate(reversed(context.conversation.turns), 1):
        if turn.started.text:
            return count
    return 0


def changed_files(context: Context) -> set[str]:
    """By those of its turns that have ended."""
    turns = context.conversation.turns
    return {*turn.record.changes for turn in turns[len(turns) - count_turns(context) :]}


def given_with_request(context: Context) -> list[UserMessage]:
    """Its attachments, with our own notes."""
    turn = context.conversation.turns[-count_turns(context)]
    return [message for message in turn.messages[turn.length :] if isinstance(message, UserMessage)]


def last_request(context: Context) -> str:
    """With what the person typed while the model worked."""
    if not (count := count_turns(context)):
        raise UsageError("This conversation has no turn yet.")
    turns = context.conversation.turns
    return "\n\n".join(turns[-1].request) or turns[-count].started.text
