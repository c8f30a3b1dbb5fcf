"""The node's decisions, as pure functions: whether to raise a hand, and to commit, report or wait."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from verifier.protocol.judgment import quorum

_FETCH_BYTES_PER_SECOND = 5e6  # a slow Builder
_HOST_SECONDS_PER_TOKEN = 50e-6  # several times the measured cost of checking and hashing


class Action(Enum):
    WAIT = auto()
    COMMIT = auto()
    REPORT = auto()


@dataclass(frozen=True)
class Peers:
    """The round's other Verifiers. A report counts only if its author has not committed."""

    selected: int
    committed: int = 0
    reported: int = 0

    @property
    def rule_out_a_report(self) -> bool:
        return self.selected - self.committed < quorum(self.selected)

    @property
    def confirm_our_report(self) -> bool:
        return self.reported + 1 >= quorum(self.selected)


@dataclass(frozen=True)
class Situation:
    scorable: bool  # the output and tokens are valid, and the model can take them
    sound: bool  # and the output is their decode, and the Worker's values are valid
    hopeless: bool  # what was committed can never be scored
    scored: bool
    reported: bool
    time_to_decide: bool
    report_is_lost: bool = False  # half the last margin has gone, and no report of ours is on chain


def decide(now: Situation, peers: Peers) -> Action:
    """A lone report and a lone commit are both punished, and committing voids our report.

    Our own faults appear here only as `scored` staying false, so they never lead to a report.
    """
    stays_excused = now.reported and not now.report_is_lost and peers.confirm_our_report
    if (now.sound and not stays_excused) or (now.scorable and peers.rule_out_a_report):
        return Action.COMMIT if now.scored else Action.WAIT
    return Action.REPORT if not now.reported and (now.hopeless or now.time_to_decide) else Action.WAIT


def decision_height(selected_at: int, commit_deadline: int, block_seconds: float) -> int:
    """Late enough to give the Builders most of the window, and early enough to land a report or a commit."""
    margin = max(20, math.ceil(30 / block_seconds))
    return commit_deadline - min(margin, math.ceil((commit_deadline - selected_at) / 3))


def rescue_height(first_sent: int, deadline: int) -> int:
    """When to stop trusting the Builders' relay, and pay for a transaction of our own."""
    return first_sent + min(10, (deadline - first_sent) // 3)


def seconds_needed(tokens: int, queued_tokens: int, tokens_per_second: float, evidence_bytes: int) -> float:
    """From selection to a signed commit. Attention makes a long Task slower per token, up to about 3x."""
    weighted = tokens * (1 + tokens / 131_072) + queued_tokens
    fetching = evidence_bytes / _FETCH_BYTES_PER_SECOND
    return weighted / tokens_per_second + tokens * _HOST_SECONDS_PER_TOKEN + fetching


def has_time(needed_seconds: float, window_blocks: int, block_seconds: float) -> bool:
    """The work must fit half the commit window. The other half is for a retry, and for landing the commit."""
    return needed_seconds <= window_blocks * block_seconds / 2
