"""Has another model finish the turn when a provider is down, overloaded or out of credit."""

import re
from collections.abc import Callable

from agent import Context, Model, UsageError, WireError, flag, hook, setting

# By the kind of fault, how often the same model is tried again first. Other faults are for the person to see.
RETRIES_FIRST = frozendict(credit=0, unreachable=1, busy=2, passing=2)
LONGEST_WAIT = 10  # seconds, that a provider may ask for

setting("MODEL_FALLBACK")
flag("--fallback", metavar="IDS", help="models to go on with when a provider fails, with commas")


class Fallback:
    def __init__(self) -> None:
        self.models: list[Model] = []
        self.turn: object = None
        self.failed: set[str] = set()  # in this turn


@hook("settings")
def read_fallbacks(context: Context) -> None:
    """Now, so that a missing key or price shows before it is needed."""
    settings = context.settings
    given = settings.get("MODEL_FALLBACK") if settings.flags.fallback is None else settings.flags.fallback
    for name in re.findall(r"""[^\s,，;"']+""", given):
        try:
            model = Model(settings, name)
            model.check_price(settings)
        except UsageError as error:
            raise UsageError(f"The fallback {name} cannot be used. {error}") from None
        context.state(Fallback).models.append(model)


@hook("doctor")
def list_fallbacks(context: Context) -> dict[str, Callable[[], str]]:
    names = ", ".join(model.name for model in context.state(Fallback).models)
    return {"Fallback": lambda: names} if names else {}


@hook("provider_failed")
def next_model(context: Context, error: WireError, retries: int) -> Model | None:
    if not context.model or error.fault not in RETRIES_FIRST:
        return None
    if retries < RETRIES_FIRST[error.fault] and error.retry_after <= LONGEST_WAIT:
        return None
    fallback = context.state(Fallback)
    if fallback.turn is not context.conversation.turns[-1]:
        fallback.turn = context.conversation.turns[-1]
        fallback.failed.clear()
    fallback.failed.add(context.model.name)
    return next((model for model in fallback.models if model.name not in fallback.failed), None)
