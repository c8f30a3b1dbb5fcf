"""How long a node that was told to stop waits for its duties. A drain always ends."""

from collections.abc import Iterable

from verifier.node.journal.record import DutyRecord

_MARGIN, _LEAST_SECONDS = 2, 30


def last_height(records: Iterable[DutyRecord]) -> int:
    """After it, none of these duties can be saved. A hand's grows when it is selected."""
    return max(
        (
            record.reveal_deadline
            or record.verify_deadline
            or record.commit_deadline
            or record.assignment_deadline
            or 0
            for record in records
        ),
        default=0,
    )


def patience(records: Iterable[DutyRecord], height: int, block_seconds: float) -> float:
    """Seconds from the sight of `height` until the deadlines have surely passed, unless the chain halts."""
    return _LEAST_SECONDS + _MARGIN * block_seconds * max(0, last_height(records) - height)
