"""A duty as the journal holds it, and the steps that it goes through."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Step(StrEnum):
    RAISED = "raised"
    ASSIGNED = "assigned"  # the chain lists a duty that no hand in this journal led to
    SELECTED = "selected"
    REPORTED = "reported"
    SCORED = "scored"  # our values, the salt and the signed commit are stored
    COMMITTED = "committed"
    COMPARED = "compared"  # the bundle and the signed reveal are stored
    REVEALED = "revealed"
    CLOSED = "closed"


class Outcome(StrEnum):
    REVEALED = "revealed"
    EXCUSED = "excused"  # we reported the data unavailable, and enough peers did too
    PASSED_OVER = "passed_over"  # we raised a hand, and others were selected
    MISSED = "missed"
    FOREIGN = "foreign"  # the chain holds a commit of ours that this journal did not make


FAILURES = Outcome.MISSED, Outcome.FOREIGN


@dataclass(frozen=True, repr=False)
class DutyRecord:
    task_id: str
    verify_round: int
    step: str
    outcome: str | None = None
    worker: str | None = None
    tokens: int = 0  # prompt and output
    reserved_bytes: int = 0
    assignment_deadline: int | None = None
    selected_height: int | None = None
    commit_deadline: int | None = None
    reveal_deadline: int | None = None
    handraise: str | None = None
    facts: str | None = None
    builders: str | None = None
    selected: str | None = None
    reported: bool = False
    salt: bytes | None = None
    value_root: bytes | None = None
    signed_commit: str | None = None
    stack: str | None = None
    signed_reveal: str | None = None
    verdict: str | None = None
    assessment: str | None = None
    round_verdict: str | None = None
    in_cluster: bool | None = None
    prune_at: int | None = None
    pruned: bool = False

    @property
    def key(self) -> tuple[str, int]:
        return self.task_id, self.verify_round

    @property
    def at_risk(self) -> bool:
        """Whether stopping now could cost a jailing."""
        return self.outcome is None and self.step != Step.REVEALED

    def receipt_folder(self, state_dir: Path) -> Path:
        return state_dir / "receipts" / f"{self.task_id}-{self.verify_round}"

    def task_folder(self, state_dir: Path) -> Path:
        return state_dir / "tasks" / f"{self.task_id}-{self.verify_round}"
