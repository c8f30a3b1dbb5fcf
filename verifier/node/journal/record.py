"""A duty as the journal holds it, and the steps that it goes through."""

import sqlite3
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_type_hints

from pydantic import TypeAdapter, ValidationError

from verifier.errors import BadInput
from verifier.node.journal.reserve import bytes_for_duty
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import Verdict
from verifier.protocol.messages import Handraise, ResultReceipt, VerifyCommit
from verifier.protocol.profile import Profile
from verifier.protocol.records import explain
from verifier.task.assessment.record import Assessment, Decision

if TYPE_CHECKING:
    from verifier.network.chain.views import Window


class Step(StrEnum):
    RAISED = "raised"
    UNANSWERED = "unanswered"  # the draw is over and selected nobody
    ASSIGNED = "assigned"  # the chain lists a duty that no hand in this journal led to
    SELECTED = "selected"
    REPORTED = "reported"
    SCORED = "scored"  # our values, the salt and the signed commit are stored
    COMMITTED = "committed"
    COMPARED = "compared"  # the bundle and the signed reveal are stored
    REVEALED = "revealed"
    CLOSED = "closed"
    SETTLED = "settled"


class Outcome(StrEnum):
    REVEALED = "revealed"
    EXCUSED = "excused"  # we reported the data unavailable, and enough peers did too
    PASSED_OVER = "passed_over"  # we raised a hand, and others were selected, or nobody
    MISSED = "missed"
    FOREIGN = "foreign"  # the chain holds a commit of ours that this journal did not make
    UNKNOWN = "unknown"  # the chain cleaned up the Task before we saw how our part had ended


class Fault(StrEnum):
    """What the chain jails a Verifier for, when the Task settles."""

    MISS = "miss"  # no commit, and no confirmed report
    NO_REVEAL = "no_reveal"
    CONTRADICTION = "contradiction"  # someone proved that our leaves contradict each other


DutyKey = tuple[str, int]  # the Task's id in hex, and the round
FAILURES = Outcome.MISSED, Outcome.FOREIGN
_AS_JSON = {"json": True}


@dataclass(frozen=True, repr=False)
class DutyRecord:
    """The fields are in the order in which they are filled. A `_height` is a block of the chain."""

    task_id: str  # hex
    verify_round: int
    step: Step
    outcome: Outcome | None = None
    worker: str | None = None
    tokens: int = 0  # prompt and output
    reserved_bytes: int = 0

    handraise: Handraise | None = field(default=None, metadata=_AS_JSON)
    liability: int = 0  # of the bond, which selection would reserve
    hand_until: int | None = None  # the last height at which a Builder can pass it on
    draw_height: int | None = None
    assignment_deadline: int | None = None

    facts: TaskFacts | None = field(default=None, metadata=_AS_JSON)
    profile: Profile | None = field(default=None, metadata=_AS_JSON)
    builders: tuple[str, ...] = field(default=(), metadata=_AS_JSON)
    selected: tuple[str, ...] = field(default=(), metadata=_AS_JSON)
    selected_height: int | None = None
    commit_deadline: int | None = None
    verify_deadline: int | None = None  # the round has closed by then, whatever happens

    unscorable: str | None = None  # why the model cannot take the committed ids
    not_the_decode: str | None = None
    values_refusal: str | None = None  # what Builders gave in place of the Worker's values
    report: bytes | None = None  # a bit for each Builder that it names
    report_height: int | None = None

    salt: bytes | None = None
    value_root: bytes | None = None
    stack: dict[str, str] = field(default_factory=dict, metadata=_AS_JSON)
    signed_commit: VerifyCommit | None = field(default=None, metadata=_AS_JSON)
    commit_public_key: bytes | None = None
    commit_height: int | None = None
    uncompared: str | None = None  # why the reveal says that every position is missing

    reveal_deadline: int | None = None
    signed_reveal: ResultReceipt | None = field(default=None, metadata=_AS_JSON)
    reveal_public_key: bytes | None = None
    reveal_height: int | None = None
    verdict: Verdict | None = None
    assessment: Assessment | None = field(default=None, metadata=_AS_JSON)

    round_verdict: str | None = None
    in_cluster: bool | None = None
    challenge_deadline: int | None = None
    fault: Fault | None = None

    settled_height: int | None = None
    paid: int | None = None  # None until settlement, or if the chain no longer says
    prune_at: int | None = None  # the end of the evidence's retention
    finished_at: float | None = None  # since when, in Unix seconds, nothing is left to do
    pruned: bool = False

    @classmethod
    def raised(
        cls, handraise: Handraise, facts: TaskFacts, window: "Window", top_k: int, liability: int = 0
    ) -> Self:
        return cls(
            facts.task_id.hex(),
            facts.verify_round,
            Step.RAISED,
            worker=facts.worker_address,
            tokens=facts.token_count,
            reserved_bytes=bytes_for_duty(facts.generated_token_count, top_k),
            handraise=handraise,
            liability=liability,
            hand_until=window.builder_proposal_close_height,
            draw_height=window.selection_randomness_height,
            assignment_deadline=window.assignment_deadline_height,
        )

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        values = {}
        for name, (kind, is_json) in _columns().items():
            try:
                if row[name] is not None:
                    values[name] = (kind.validate_json if is_json else kind.validate_python)(row[name])
            except ValidationError as error:
                raise BadInput(
                    f"the journal's {name} of Task {row['task_id']} is damaged: {explain(error)}"
                ) from None
        return cls(**values)

    def to_row(self) -> dict[str, Any]:
        row = {}
        for name, (kind, is_json) in _columns().items():
            value = getattr(self, name)
            row[name] = kind.dump_json(value).decode() if is_json and value is not None else value
        return row

    @property
    def key(self) -> DutyKey:
        return self.task_id, self.verify_round

    @property
    def finished(self) -> bool:
        return self.finished_at is not None

    @property
    def at_risk(self) -> bool:
        """Whether stopping now could cost a jailing."""
        return self.outcome is None and self.step not in (Step.UNANSWERED, Step.REVEALED)

    def may_jail(self, height: int) -> bool:
        """Whether this duty may add to a jail count that was read at `height`."""
        is_counted = self.finished if self.settled_height is None else self.settled_height <= height
        return self.at_risk or (self.fault is not None and not is_counted)

    @property
    def is_disputed(self) -> bool:
        """The round passed a Task that our assessment rejects."""
        is_rejected = self.assessment is not None and self.assessment.decision == Decision.REJECTED
        return is_rejected and self.round_verdict == "PASS"

    def receipt_folder(self, state_dir: Path) -> Path:
        return state_dir / "receipts" / f"{self.task_id}-{self.verify_round}"

    def task_folder(self, state_dir: Path) -> Path:
        return state_dir / "tasks" / f"{self.task_id}-{self.verify_round}"


@cache
def _columns() -> dict[str, tuple[TypeAdapter[Any], bool]]:
    """Each field's type, and whether its column holds JSON."""
    kinds = get_type_hints(DutyRecord)
    return {item.name: (TypeAdapter(kinds[item.name]), bool(item.metadata)) for item in fields(DutyRecord)}


@dataclass(frozen=True)
class Passage:
    """When a duty reached a step."""

    step: Step
    time: float
    height: int
    detail: str = ""
