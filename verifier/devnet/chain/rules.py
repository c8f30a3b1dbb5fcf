"""How a rule is written: it checks a message and returns its effect, so that a check can be a dry run."""

from collections.abc import Callable
from typing import TypeVar

from verifier.errors import VerifierError

Effect = Callable[[], None]
Rule = Callable[[], Effect]
Row = TypeVar("Row")


class Refused(VerifierError):
    """A message or query that breaks a rule of the chain."""


class Missing(Refused):
    """It names a row that does not exist."""


class TooEarly(Refused):
    """The round has not reached the stage that it belongs to."""


class Unauthorized(Refused):
    """Its sender may not send it, or did not sign it."""


class Conflict(Refused):
    """A different message was already accepted in its place."""


class Unimplemented(Refused):
    """The node has no such route."""


def no_effect() -> None:
    """What an identical repeat does."""


def all_of(*effects: Effect) -> Effect:
    def apply() -> None:
        for effect in effects:
            effect()

    return apply


def demand(holds: object, reason: str, error: type[Refused] = Refused) -> None:
    if not holds:
        raise error(reason)


def found(row: Row | None, name: str) -> Row:
    if row is None:
        raise Missing(f"{name} not found")
    return row
