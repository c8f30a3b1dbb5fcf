"""A duty's decisions, as pure functions: to commit, report or wait, and by when."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from verifier.protocol.judgment import quorum

_LEAST_MARGIN_BLOCKS = 4  # to send a transaction, see it land, and send it once more


class Action(Enum):
    WAIT = auto()
    COMMIT = auto()
    REPORT = auto()  # naming every Builder
    REPORT_THE_FAILED = auto()  # naming only those that did not serve us


class Data(Enum):
    AWAITED = auto()  # the Builders have not had their chance yet
    LACKING = auto()  # no valid output or tokens
    INVALID = auto()  # what was committed cannot be scored, or is not the decode; waiting changes nothing
    WITHOUT_VALUES = auto()  # scorable, but no valid Worker values were served
    SOUND = auto()


class Time(IntEnum):
    EARLY = auto()
    HALFWAY = auto()
    DECISION = auto()
    LAST_CALL = auto()


@dataclass(frozen=True)
class Peers:
    """The round's other Verifiers. A report counts only if its author has not committed."""

    selected: int  # with us
    committed: int = 0
    reported: int = 0
    reported_all: int = 0  # those of the reports that name every Builder

    def _make_a_quorum(self, count: int) -> bool:
        return count >= quorum(self.selected)

    @property
    def back_a_commit(self) -> bool:
        return self._make_a_quorum(self.committed + 1)

    @property
    def rule_out_a_commit(self) -> bool:
        return not self._make_a_quorum(self.selected - self.reported)

    @property
    def rule_out_a_report(self) -> bool:
        return not self._make_a_quorum(self.selected - self.committed)

    @property
    def confirm_a_report(self) -> bool:
        return self._make_a_quorum(self.reported_all + 1)

    @property
    def may_confirm_a_report(self) -> bool:
        """One that names fewer Builders counts if they are the only attesters, which no query shows."""
        return self._make_a_quorum(self.reported + 1)


@dataclass(frozen=True)
class Situation:
    data: Data
    time: Time
    can_commit: bool  # we have our values, or know that there can be none
    report: Action | None = None  # the kind that we have made
    report_landed: bool = False
    builders_failed: bool | None = None  # whether any failed to serve sound data; None until all were asked
    is_refused: bool = False  # every Builder has itself denied what we lack, or served it invalid

    @property
    def is_report_due(self) -> bool:
        """Peers must see it before their last call, so it leaves room for a restart where it can."""
        patience = Time.HALFWAY if self.is_refused else Time.DECISION
        is_lacking = self.data in (Data.LACKING, Data.WITHOUT_VALUES)
        return self.data == Data.INVALID or (is_lacking and self.time >= patience)


def decide(now: Situation, peers: Peers) -> Action:
    """A commit needs a peer's commit, and a report a peer's report. Only a report can still be changed.

    Our own faults appear here only as `can_commit` staying false, so they never lead to a report.
    """
    commit = Action.COMMIT if now.can_commit else Action.WAIT
    if now.data != Data.LACKING and peers.rule_out_a_report:
        return commit
    is_excused = now.report == Action.REPORT and now.report_landed and peers.confirm_a_report
    if now.time == Time.LAST_CALL and now.can_commit and peers.back_a_commit and not is_excused:
        return Action.COMMIT
    if now.data == Data.SOUND:
        return commit if _lets_sound_data_pass(now, peers) else _hold_back(now)
    return Action.REPORT if now.is_report_due and not now.report else Action.WAIT


def _lets_sound_data_pass(now: Situation, peers: Peers) -> bool:
    if not now.report:
        return not peers.rule_out_a_commit or now.builders_failed is False
    if now.report == Action.REPORT_THE_FAILED:
        return peers.back_a_commit
    is_lost = now.time == Time.LAST_CALL and not now.report_landed and not peers.rule_out_a_commit
    return is_lost or not peers.may_confirm_a_report


def _hold_back(now: Situation) -> Action:
    """Until the model has run, data that looks sound may prove invalid, which calls for a full report."""
    is_known = now.can_commit or now.time >= Time.DECISION
    return Action.REPORT_THE_FAILED if is_known and now.builders_failed and not now.report else Action.WAIT


def margin(window_blocks: int, block_seconds: float) -> int:
    """Blocks kept for landing a message: 20, or 30 s if that is more, but at most a third of the window."""
    wanted = max(20, math.ceil(30 / block_seconds))
    return min(wanted, max(_LEAST_MARGIN_BLOCKS, math.ceil(window_blocks / 3)))


def decision_height(opened_at: int, deadline: int, block_seconds: float) -> int:
    """When to stop waiting for the Builders, in the commit phase or the reveal phase."""
    return deadline - margin(deadline - opened_at, block_seconds)


def last_call_height(opened_at: int, deadline: int, block_seconds: float) -> int:
    """When to stop waiting for a peer's report. The reference sends one 20 blocks before the deadline."""
    wanted = max(10, math.ceil(8 / block_seconds))
    return deadline - min(wanted, math.ceil(margin(deadline - opened_at, block_seconds) * 2 / 3))


def time_at(height: int, opened_at: int, deadline: int, block_seconds: float) -> Time:
    """How far the commit phase has gone."""
    if height >= last_call_height(opened_at, deadline, block_seconds):
        return Time.LAST_CALL
    if height >= decision_height(opened_at, deadline, block_seconds):
        return Time.DECISION
    return Time.HALFWAY if 2 * height >= opened_at + deadline else Time.EARLY


def rescue_height(first_sent: int, deadline: int) -> int:
    """When to stop trusting the Builders' relay, and pay for a transaction of our own."""
    left = deadline - first_sent
    return first_sent + (min(10, left // 3) if left > _LEAST_MARGIN_BLOCKS else 0)
