"""Whether a node did what its Task called for. This reads the chain's rows, and none of the node's code."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from verifier.devnet.chain.state import Round
from verifier.devnet.peers import Script
from verifier.devnet.soak.tasks import Sort
from verifier.protocol.judgment import Verdict, quorum
from verifier.protocol.messages import named_builders

_SEEING_BLOCKS = 8  # a commit may land this long after the node last looked at its peers


class Mark(StrEnum):
    RIGHT = "right"
    UNSAVABLE = "unsavable"  # it did right, and the peers left no true conduct that the chain does not jail
    MISSED = "missed"  # the chain jails it, and need not have
    WRONG = "wrong"  # its conduct or verdict was not the one that the Task called for


@dataclass(frozen=True)
class Case:
    """A closed round. `scripts` has the scripted peers among its Verifiers; the others are real nodes."""

    round_: Round
    sort: Sort
    scripts: Mapping[str, Script]

    def judge(self, node: str) -> tuple[Mark, str]:
        """With the reason for a mark that fails the soak."""
        if fault := self._wrong_report(node) or self._wrong_commit(node) or self._wrong_reveal(node):
            return Mark.WRONG, fault
        conduct = self.round_.conduct(node)
        if not conduct.is_fault:
            return Mark.RIGHT, ""
        if self._is_savable():
            return Mark.MISSED, f"it ended as {conduct}"
        if node in self.round_.commits or node in self.round_.reports:
            return Mark.UNSAVABLE, ""
        return Mark.WRONG, "it neither committed nor reported"

    def _scripted(self, action: str) -> int:
        return sum(script.action == action for script in self.scripts.values())

    def _is_savable(self) -> bool:
        """By the scripts alone, so that one node's failure is never another's excuse."""
        nodes, needed = len(self.round_.selected) - len(self.scripts), quorum(len(self.round_.selected))
        can_report = not self.sort.is_sound and nodes + self._scripted("report") >= needed
        can_commit = self.sort != Sort.UNSERVED and nodes + self._scripted("vote") >= needed
        return can_report or (can_commit and not self._must_withhold())

    def _must_withhold(self) -> bool:
        """After a peer's REJECT, a reveal that lacks only the Worker's values would fail the Task unseen."""
        votes = [script.vote for script in self.scripts.values() if script.action == "vote"]
        return self.sort.lacks_values and Verdict.REJECT in votes

    def _wrong_report(self, node: str) -> str | None:
        reports = self.round_.reports
        if node not in reports:
            return None
        names_all = len(named_builders(reports[node].message)) == len(self.round_.builders)
        if not self.sort.is_sound:
            return None if names_all else "its report of bad data spared a Builder"
        if self._scripted("report") < quorum(len(self.round_.selected)):
            return "it reported sound data"
        return "its report named a Builder that served it" if names_all else None

    def _wrong_commit(self, node: str) -> str | None:
        """On bad data a commit is the last resort, for when no report can be confirmed."""
        commits, reports = self.round_.commits, self.round_.reports
        if node not in commits or self.sort.is_sound:
            return None
        if self.sort == Sort.UNSERVED:
            return "it committed without the output"
        height = commits[node].height
        committed = {peer for peer, commit in commits.items() if commit.height < height}
        reported = {peer for peer, report in reports.items() if report.height < height - _SEEING_BLOCKS}
        if not committed or reported - committed - {node}:
            return "it committed to bad data although a report could have been confirmed"
        return None

    def _wrong_reveal(self, node: str) -> str | None:
        if node not in self.round_.reveals:
            return None
        if self._must_withhold():
            return "it cast the deciding REJECT without the Worker's values"
        has_compared = self.round_.reveals[node].message.metric_summary.finite_count > 0
        if has_compared != self.sort.can_be_compared:
            return f"it revealed that {'values were' if has_compared else 'nothing was'} compared"
        verdict = self.round_.votes[node].verdict
        return None if verdict == self.sort.verdict else f"it revealed {verdict}, not {self.sort.verdict}"
