"""The cap: every jailing that has happened or still could, counted once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from verifier.node.journal.record import DutyRecord, Outcome, Step
from verifier.node.settings import DutySettings
from verifier.node.standing import LAG_BLOCKS, Problem, Standing


@dataclass(frozen=True)
class Exposure:
    jailings: int  # the chain's count
    faults: int  # missed and foreign duties, which the chain counts only at settlement
    strangers: int  # unsettled duties that this journal never saw, and which may have been missed
    open: int  # raised hands, and duties not yet revealed
    cap: int
    cap_setting: str  # the key under [duties] that sets it
    ban: int  # the count that bans an operator

    @classmethod
    def of(
        cls, standing: Standing, records: Iterable[DutyRecord], has_revealed: bool, settings: DutySettings
    ) -> Self:
        """`records` are the duties that were unsettled when `standing` was read, or have begun since.

        Of two records of one duty, the later counts.
        """
        latest = {record.key: record for record in records}.values()
        height = standing.height - LAG_BLOCKS
        faults = [record for record in latest if record.may_jail(height) and not record.at_risk]
        seats = sum(_may_have_a_seat(record, standing.height) for record in latest)
        is_first = not has_revealed and settings.max_at_risk_at_first < settings.max_at_risk
        return cls(
            jailings=standing.jail_count,
            faults=sum(record.key not in standing.settled for record in faults),
            strangers=max(0, standing.liabilities - seats),
            open=sum(record.at_risk for record in latest),
            cap=settings.max_at_risk_at_first if is_first else settings.max_at_risk,
            cap_setting="max_at_risk_at_first" if is_first else "max_at_risk",
            ban=standing.hub.tombstone_jail_count_threshold,
        )

    @property
    def strikes(self) -> int:
        """What finishing the open duties well would not remove."""
        return self.jailings + self.faults + self.strangers

    @property
    def total(self) -> int:
        return self.strikes + self.open

    @property
    def problem(self) -> Problem | None:
        """Why the node is idle, when no open duty is the reason."""
        if self.strikes < self.cap:
            return None
        setting = f"duties.{self.cap_setting}"
        if not self.strikes:
            return Problem(f"{setting} is 0", "Raise it to take duties.")
        detail = f"no hand is raised, since the cap of {self.cap} is filled by {self._counted()}"
        certain = self.jailings + self.faults
        if certain >= self.ban:
            return Problem(detail, f"{self.ban} jailings ban an operator for good, and lock its bond.")
        if certain < self.cap:
            return Problem(detail, "The places come free when those duties settle without a fault.")
        settings = f"{setting} = {certain + 1}"
        if self.cap_setting != "max_at_risk":
            settings += " and duties.max_at_risk to no less"
        risk = (
            "One more miss then bans the operator for good, and the chain keeps the whole bond."
            if certain + 1 >= self.ban
            else f"One more miss then makes {certain + 1} of the {self.ban} jailings that ban an operator."
        )
        return Problem(
            detail,
            "Only clean duties clear a jailing, so waiting does not help. Find the cause with "
            f"`verifier board`, mend it, and set {settings}. {risk} Set it back once the count has fallen.",
        )

    def _counted(self) -> str:
        parts = (
            (self.jailings, "jailing", "jailings"),
            (self.faults, "fault that has not settled", "faults that have not settled"),
            (
                self.strangers,
                "unsettled duty that the journal lacks",
                "unsettled duties that the journal lacks",
            ),
        )
        return " and ".join(f"{count} {one if count == 1 else many}" for count, one, many in parts if count)


def _may_have_a_seat(record: DutyRecord, height: int) -> bool:
    """Whether the chain's count of liabilities, read at about this height, may include it."""
    if record.step in (Step.RAISED, Step.UNANSWERED):
        return height + LAG_BLOCKS >= (record.draw_height or 0)
    if record.settled_height is None:
        return record.outcome != Outcome.PASSED_OVER and not record.finished
    return record.settled_height > height - LAG_BLOCKS
