"""What the chain holds for one Task, and what follows from it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, Self, TypeVar

from verifier.devnet.chain.params import Params
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import RoundOutcome, Vote, quorum
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.profile import Profile

Message = TypeVar("Message")
EXPLICIT = "PASS", "FAIL"  # the verdicts that can be challenged


@dataclass(frozen=True)
class Accepted(Generic[Message]):
    message: Message
    height: int


class Conduct(StrEnum):
    """How a selected Verifier's duty ended."""

    REVEALED = "revealed"
    EXCUSED = "excused"  # it reported, and the unavailability was confirmed
    UNEXCUSED = "unexcused"  # it reported, but too few others did
    STRANDED = "stranded"  # it committed, but too few others did for a reveal phase to begin
    MISSED = "missed"  # it sent nothing, or did not reveal when it could

    @property
    def is_fault(self) -> bool:
        return self not in (Conduct.REVEALED, Conduct.EXCUSED)


@dataclass(frozen=True)
class Clock:
    """The heights from the opening of a round to selection."""

    opened: int
    window_drawn: int
    proposal_close: int
    handraise_close: int
    selection: int
    assignment_deadline: int

    @classmethod
    def of(cls, params: Params, verify_round: int, opened: int) -> Self:
        drawn = opened + params.delta_w_blocks
        if verify_round == 2:
            close = drawn + params.challenge_handraise_window_blocks
            selection = close + params.delta_w_blocks
            return cls(opened, drawn, close, close, selection, selection + 1)
        proposals = drawn + params.open_verify_builder_proposal_window_blocks
        close = proposals + params.self_rescue_margin_blocks
        deadline = opened + params.verify_open_deadline_blocks
        return cls(opened, drawn, proposals, close, close + params.delta_w_blocks, deadline)


@dataclass(eq=False, repr=False)
class Round:
    facts: TaskFacts  # with this round's number
    profile: Profile
    builders: tuple[str, ...]
    clock: Clock
    eligible: list[str]
    window: list[str] | None = None
    hands: list[str] = field(default_factory=list)
    attesters: set[str] = field(default_factory=set)  # Builders that put a handraise on chain
    selected: tuple[str, ...] = ()
    # Heights are 0 until they are known.
    selected_height: int = 0
    commit_deadline: int = 0
    reveal_height: int = 0
    reveal_deadline: int = 0
    verify_deadline: int = 0
    closed_height: int = 0
    commits: dict[str, Accepted[VerifyCommit]] = field(default_factory=dict)
    reveals: dict[str, Accepted[ResultReceipt]] = field(default_factory=dict)
    reports: dict[str, Accepted[bytes]] = field(default_factory=dict)
    votes: dict[str, Vote] = field(default_factory=dict)
    unavailable: bool = False
    outcome: RoundOutcome | None = None

    @property
    def number(self) -> int:
        return self.facts.verify_round

    @property
    def verdict(self) -> str | None:
        return self.outcome.verdict if self.outcome else None

    @property
    def cluster(self) -> list[str]:
        return [self.selected[index] for index in self.outcome.members] if self.outcome else []

    def reports_confirm_unavailability(self) -> bool:
        """A quorum must name each Builder that vouched for the data. A commit voids its sender's report."""
        standing = [report for operator, report in self.reports.items() if operator not in self.commits]
        bitmaps = [int.from_bytes(report.message, "little") for report in standing]
        vouching = self.attesters if self.attesters and self.number == 1 else self.builders
        return all(
            sum(bitmap >> self.builders.index(builder) & 1 for bitmap in bitmaps)
            >= quorum(len(self.selected))
            for builder in vouching
        )

    def conduct(self, operator: str) -> Conduct:
        """Meaningful once the round has closed."""
        if operator in self.reveals:
            return Conduct.REVEALED
        if operator in self.commits:
            return Conduct.MISSED if self.reveal_height else Conduct.STRANDED
        if operator in self.reports:
            return Conduct.EXCUSED if self.unavailable else Conduct.UNEXCUSED
        return Conduct.MISSED


@dataclass(eq=False, repr=False)
class Task:
    rounds: dict[int, Round]
    challenge_close_height: int = 0
    rounds_closed_height: int = 0
    finality_height: int = 0
    compacted_height: int = 0

    @property
    def facts(self) -> TaskFacts:
        return self.rounds[1].facts

    @property
    def latest(self) -> Round:
        return self.rounds[len(self.rounds)]

    @property
    def challenge_outcome(self) -> str | None:
        second = self.rounds.get(2)
        if second is None or second.outcome is None:
            return None
        if second.verdict in EXPLICIT:
            return "CONCURRED" if second.verdict == self.rounds[1].verdict else "DIVERGED"
        if not second.selected:
            return "UNAVAILABLE"
        return "UNRESOLVED" if second.reveals or second.unavailable else "EXPIRED"

    @property
    def effective(self) -> Round:
        """Only an opposite verdict replaces round 1's."""
        return self.rounds[2 if self.challenge_outcome == "DIVERGED" else 1]
