"""Expected failures. Each type leads to a different action on chain and a different exit code."""


class VerifierError(Exception):
    """The root of every failure that has a message for the user."""

    exit_code = 2


class BadInput(VerifierError):
    """A file, flag or setting that the user must correct."""


class InvalidEvidence(VerifierError):
    """Committed material that fails a check. It is refused or reported, and is never a vote."""

    exit_code = 1

    def __init__(self, check: str, reason: str) -> None:
        super().__init__(check, reason)
        self.check = check
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.check}: {self.reason}"


class Unavailable(VerifierError):
    """A source did not answer, or has not got what was asked for. Trying again may work."""


class EngineFault(VerifierError):
    """Our own failure, such as running out of memory or a NaN. It is retried, and is never a vote."""


def require(holds: object, check: str, reason: str) -> None:
    """Fail the check with this stable id unless the condition holds."""
    if not holds:
        raise InvalidEvidence(check, reason)
