"""What the chain holds for one Task, and what follows from it."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Generic, Self, TypeVar

from verifier.devnet.chain.hub import Pool, Seat
from verifier.devnet.chain.params import BPS, VERIFIERS_PER_ROUND, Params
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import RoundOutcome, Vote, quorum
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.profile import Profile
from verifier.protocol.value_evidence import Contradiction
from verifier.protocol.values import SCALE

Message = TypeVar("Message")
EXPLICIT = "PASS", "FAIL"  # the verdicts that can be challenged
_MIN_ORDER_VALUE = 1000


@dataclass(frozen=True)
class Accepted(Generic[Message]):
    message: Message
    height: int
    nonce: int  # of the service key that sent it


@dataclass(frozen=True)
class Proof:
    """Value evidence that the chain has accepted, for one position."""

    contradiction: Contradiction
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
            return cls(
                opened, drawn, close, close, selection, selection + params.challenge_commit_window_blocks
            )
        proposals = drawn + params.open_verify_builder_proposal_window_blocks
        close = proposals + params.self_rescue_margin_blocks
        deadline = opened + params.verify_open_deadline_blocks
        return cls(opened, drawn, proposals, close, close + params.delta_w_blocks, deadline)

    def without_handraises(self) -> Self:
        """The devnet's own short cut: the Verifiers are selected in the block that opens the round."""
        now = self.opened
        return type(self)(now, now, now, now, now, now + self.assignment_deadline - self.selection)


@dataclass(frozen=True)
class Terms:
    """What is fixed when a Task is recorded, for both of its rounds."""

    record_height: int
    params: Params
    params_version: int
    profile: Profile
    builders: tuple[str, ...]  # the dispatcher first
    builder_set: tuple[str, ...]  # the same, in the set's order
    pool: Pool
    generated_token_count: int

    @property
    def gross(self) -> int:
        return self.generated_token_count * self.params.price_bid // SCALE

    @property
    def slot_fee(self) -> int:
        """One Verifier's fee, before maintenance."""
        return self.gross * self.params.verify_ratio_bps // BPS // VERIFIERS_PER_ROUND

    @property
    def order_value(self) -> int:
        return max(_MIN_ORDER_VALUE, self.gross + VERIFIERS_PER_ROUND * self.slot_fee)

    @property
    def challenge_lock(self) -> int:
        return self.params.challenge_open_bond + VERIFIERS_PER_ROUND * self.slot_fee


@dataclass(eq=False, repr=False)
class Round:
    facts: TaskFacts  # with this round's number
    terms: Terms
    clock: Clock
    eligible: list[str] = field(default_factory=list)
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
    contradicted: dict[str, dict[int, Proof]] = field(default_factory=dict)  # by operator and position
    pay: dict[str, int] = field(default_factory=dict)  # filled at settlement

    @property
    def seat(self) -> Seat:
        return self.facts.task_id, self.number

    @property
    def profile(self) -> Profile:
        return self.terms.profile

    @property
    def builders(self) -> tuple[str, ...]:
        return self.terms.builders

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

    def as_of(self, height: int) -> Self:
        """What a node that has only reached this height knows."""

        def by_then(rows: dict[str, Accepted[Message]]) -> dict[str, Accepted[Message]]:
            return {operator: row for operator, row in rows.items() if row.height <= height}

        past = replace(
            self, commits=by_then(self.commits), reveals=by_then(self.reveals), reports=by_then(self.reports)
        )
        if self.clock.window_drawn > height:
            past.window = None
        if self.selected_height > height:
            past.selected, past.selected_height, past.commit_deadline, past.verify_deadline = (), 0, 0, 0
        if self.reveal_height > height:
            past.reveal_height = past.reveal_deadline = 0
        if self.closed_height > height:
            past.closed_height, past.outcome, past.unavailable = 0, None, False
        return past


@dataclass(eq=False, repr=False)
class Task:
    rounds: dict[int, Round]
    challenger: str | None = None  # who paid for round 2, unless the devnet opened it for nothing
    rounds_closed_height: int = 0
    finality_height: int = 0
    compacted_height: int = 0

    @property
    def facts(self) -> TaskFacts:
        return self.rounds[1].facts

    @property
    def terms(self) -> Terms:
        return self.rounds[1].terms

    @property
    def challenge_close_height(self) -> int:
        first = self.rounds[1]
        window = self.terms.params.challenge_open_window_blocks
        return first.closed_height + window if first.verdict in EXPLICIT else 0

    @property
    def evidence_close_height(self) -> int:
        """The last height for value evidence, or 0 if no reveal phase has begun."""
        deadline = max(round_.reveal_deadline for round_ in self.rounds.values())
        return deadline and deadline + self.terms.params.verifier_value_evidence_window_blocks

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

    def as_of(self, height: int) -> Self:
        opened = {n: one for n, one in self.rounds.items() if n == 1 or one.clock.opened <= height}
        ends = self.rounds_closed_height, self.finality_height, self.compacted_height
        return type(self)(
            {number: round_.as_of(height) for number, round_ in opened.items()},
            self.challenger,
            *(end if end <= height else 0 for end in ends),
        )
