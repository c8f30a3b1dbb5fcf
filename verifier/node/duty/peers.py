"""What the round's Verifiers have sent. A row once seen is kept, since a later answer may lack it."""

from verifier.network.chain.views import CommitState, Report
from verifier.network.hedge import together
from verifier.node.duty.state import Duty
from verifier.node.policy import Peers
from verifier.protocol.judgment import Verdict, judge
from verifier.protocol.messages import builder_bitmap


def every_builder(duty: Duty) -> bytes:
    count = len(duty.record.builders)
    return builder_bitmap(range(count), count)


class CommitPhase:
    """Each Verifier's commit and report, by operator. Our own are among them."""

    def __init__(self, duty: Duty) -> None:
        self.commits: dict[str, CommitState] = {}
        self.reports: dict[str, Report] = {}
        self._duty = duty

    async def read(self) -> None:
        """One try. What it saw before a failure stands."""
        duty, chain = self._duty, self._duty.services.chain

        async def read_commit(operator: str) -> None:
            if commit := await duty.row(chain.commit, operator):
                self.commits[operator] = commit

        async def read_reports() -> None:
            self.reports |= {
                row.verifier_operator_address: row for row in await duty.row(chain.reports) or ()
            }

        await together(read_reports(), *map(read_commit, set(duty.record.selected) - set(self.commits)))

    @property
    def peers(self) -> Peers:
        duty = self._duty
        undecided = [operator for operator in duty.peers if operator not in self.commits]
        named = [
            self.reports[peer].unavailable_task_builder_bitmap for peer in undecided if peer in self.reports
        ]
        committed = len(duty.peers) - len(undecided)
        return Peers(len(duty.record.selected), committed, len(named), named.count(every_builder(duty)))


async def has_a_peer_rejected(duty: Duty) -> bool:
    profile, chain = duty.profile, duty.services.chain
    reveals = await together(*(duty.ask_row(chain.result_receipt, operator) for operator in duty.peers))
    summaries = (reveal.metric_summary for reveal in reveals if reveal)
    return Verdict.REJECT in (
        judge(one, profile.metrics, profile.verification_thresholds) for one in summaries
    )
