"""Failures of the network. All are kinds of Unavailable: none says anything about a Task's evidence."""

from collections.abc import Mapping
from enum import Enum

from verifier.errors import InvalidEvidence, Unavailable, VerifierError

MAX_QUOTE = 200


def quote(text: object) -> str:
    """Someone else's words, made short and safe for a log line or a terminal."""
    words = str(text)
    escaped = ascii(words[:MAX_QUOTE])[1:-1]
    return escaped[:MAX_QUOTE] + ("..." if max(len(words), len(escaped)) > MAX_QUOTE else "")


class Malformed(Unavailable):
    """A peer's answer breaks the wire format or a size limit."""


class NotYet(Unavailable):
    """The chain has not reached the stage that was asked about."""


class Advice(Enum):
    RETRY = "retry"  # the same call may work shortly
    NEXT_BUILDER = "next_builder"  # this one cannot help for now
    STOP = "stop"  # it refuses these bytes for good
    SELF_RESCUE = "self_rescue"  # it relays nothing, so send the transaction ourselves


class BuilderError(Unavailable):
    """`code` is a Connect code, or one of ours: connection, timeout, malformed, pin, tls, descriptor."""

    def __init__(self, builder: str, code: str, reason: str, advice: Advice) -> None:
        super().__init__(builder, code, reason, advice)
        self.builder = builder
        self.code = code
        self.reason = reason
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.code}: {self.reason}"


class AllBuildersFailed(Unavailable):
    """`causes` has each Builder's failure, by operator address."""

    def __init__(self, causes: Mapping[str, VerifierError]) -> None:
        super().__init__(causes)
        self.causes = causes

    def __str__(self) -> str:
        causes = "; ".join(f"{builder}: {cause}" for builder, cause in self.causes.items())
        return f"no Builder could serve ({causes or 'the Task has none'})"

    @property
    def invalid(self) -> dict[str, InvalidEvidence]:
        """The Builders that answered, with data that fails a check."""
        return {name: cause for name, cause in self.causes.items() if isinstance(cause, InvalidEvidence)}


class TransactionRejected(Unavailable):
    """The chain refused a transaction, or ran it and failed. Later it may accept the same message."""

    exit_code = 1
