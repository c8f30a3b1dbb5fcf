"""A round from the chain's public facts: each commitment, each verdict, and the two gates."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from verifier.audit.dossier import Moment, RoundReport, Scorecard, Seat
from verifier.audit.public import DECIDED, Participation, PublicRound, PublicTask
from verifier.audit.rows import Check, NoSource, NotApplicable, Rows, expect, expect_equal, expect_fields
from verifier.errors import InvalidEvidence
from verifier.network.chain.views import ResultReceiptState, VerificationRound
from verifier.protocol.addresses import address_bytes
from verifier.protocol.bundles import bundle_hash
from verifier.protocol.framing import ZERO32
from verifier.protocol.judgment import RoundOutcome, Vote, close_round, judge, quorum
from verifier.protocol.messages import ResultReceipt, commit_key, result_commitment
from verifier.protocol.result import verifier_bundle

_NO_QUORUM = "VERIFY_FAILED", "VERIFY_UNAVAILABLE"


def require_retained(task: PublicTask) -> None:
    if task.past_retention:
        raise NoSource(
            "the Task is past its retention, so the chain may have pruned this",
            "Ask an archive node, at a height before the Task's cleanup.",
        )


@dataclass(frozen=True)
class _Voter:
    task: PublicTask
    round: PublicRound
    index: int

    @property
    def participation(self) -> Participation:
        return self.round.participations[self.index]

    @property
    def result(self) -> ResultReceiptState:
        if not self.participation.result:
            require_retained(self.task)
            raise NotApplicable(
                "it committed, and has not revealed" if self.participation.commit else "it has not committed"
            )
        try:
            address_bytes(self.participation.operator)
        except ValueError as error:
            raise InvalidEvidence("round", f"its address is not valid: {error}") from None
        return self.participation.result

    @property
    def vote(self) -> Vote:
        summary, profile = self.result.metric_summary, self.task.profile
        return Vote(judge(summary, profile.metrics, profile.verification_thresholds), summary.leaf_count)


_VOTER: Rows[_Voter] = Rows()


@_VOTER.add("commitment", "Its revealed value root and salt open its commitment")
def _commitment(voter: _Voter) -> None:
    result, participation = voter.result, voter.participation
    if not participation.commit:
        require_retained(voter.task)
        raise InvalidEvidence("round", "the chain holds a reveal with no commit")
    scope = voter.round.facts.verifier_scope(participation.operator)
    expect(result.salt != ZERO32, "the salt is zero")
    opened = result_commitment(scope, result.verifier_value_root, result.salt)
    expect_equal("commit_hash", participation.commit.commit_hash, opened, "the salt and value root give")


@_VOTER.add("result", "Its summary covers every token, and hashes to the accepted result")
def _result(voter: _Voter) -> str | None:
    result, facts, operator = voter.result, voter.round.facts, voter.participation.operator
    summary = result.metric_summary
    expect_equal("the summary's leaf count", summary.leaf_count, facts.generated_token_count, "the Task has")
    expect_equal("metric_leaf_count", result.metric_leaf_count, summary.leaf_count, "the summary has")
    # The chain keeps neither the nonce nor the expiry, and the payload holds neither.
    reveal = ResultReceipt.model_construct(
        **dict(result), chain_id=facts.chain_id, generation_params_digest=facts.generation_params_digest
    ).replace(verifier_operator_address=operator, verifier_evidence_key_commitment=ZERO32)
    hashes = facts.infer_receipt_hash, facts.profile_execution_snapshot_hash
    derived = {
        "commit_key": commit_key(facts.chain_id, facts.task_id, facts.verify_round, operator),
        "selected_verifier_index": voter.index,
        "metric_summary_hash": summary.hash(),
        "result_payload_hash": reveal.payload_hash(facts.task_hash, voter.index, *hashes),
    }
    expect_fields(result, derived, "recomputes to")
    bundle = verifier_bundle(facts, voter.task.profile, operator, result.metric_root, summary)
    if bundle_hash(bundle.manifest) != result.verifier_evidence_bundle_hash:
        return "its bundle hash does not follow from its root and summary, which the chain allows"
    return None


@_VOTER.add("verdict", "Its summary has a verdict under the Profile")
def _verdict(voter: _Voter) -> str:
    unseen = "" if voter.result.metric_summary.finite_count else ", of which it compared none"
    return f"{voter.vote.verdict} over {voter.vote.count:,} tokens{unseen}"


@_VOTER.add("leaves", "Nobody has proved on the chain that its leaves contradict each other")
def _leaves(voter: _Voter) -> None:
    _ = voter.result  # only a reveal has leaves
    positions = ", ".join(map(str, voter.participation.contradicted[:8]))
    expect(not positions, f"the chain accepted evidence against it at positions {positions}")


@dataclass(frozen=True)
class Tally:
    task: PublicTask
    round: PublicRound

    @cached_property
    def voters(self) -> list[_Voter]:
        return [_Voter(self.task, self.round, index) for index in range(len(self.round.participations))]

    @cached_property
    def votes(self) -> dict[int, Vote]:
        """A summary that cannot be judged fails its own row, and is no vote."""
        votes = {}
        for voter in self.voters:
            with suppress(InvalidEvidence, NotApplicable, NoSource):
                votes[voter.index] = voter.vote
        return votes

    @property
    def closed(self) -> VerificationRound:
        state = self.round.state
        if not state or len(self.votes) < len(self.voters):
            require_retained(self.task)
        if not state or not state.closed_height:
            raise NotApplicable("the round is still open")
        return state

    @property
    def outcome(self) -> RoundOutcome:
        return close_round(len(self.voters), self.votes)

    def checks(self) -> list[Check]:
        prefix = f"round{self.round.facts.verify_round}_"
        voters = [_VOTER.run(voter, f"{prefix}verifier{voter.index}_") for voter in self.voters]
        return [check for checks in voters for check in checks] + _GATES.run(self, prefix)

    def report(self) -> RoundReport:
        outcome = None
        with suppress(NoSource, NotApplicable):
            outcome = self.outcome if self.closed else None
        seats = (
            Seat(
                verifier_address=participation.operator,
                committed=bool(participation.commit),
                revealed=bool(participation.result),
                reported=participation.reported,
                compared_nothing=bool(
                    participation.result and not participation.result.metric_summary.finite_count
                ),
                verdict=self.votes[index].verdict if index in self.votes else None,
                in_cluster=bool(outcome and index in outcome.members),
            )
            for index, participation in enumerate(self.round.participations)
        )
        return RoundReport(
            verify_round=self.round.facts.verify_round,
            verdict=outcome.verdict if outcome else None,
            chain_verdict=self.round.state.verdict if self.round.state else None,
            verifiers=tuple(seats),
        )

    def scorecards(self) -> list[Scorecard]:
        number, profile = self.round.facts.verify_round, self.task.profile
        revealed = (
            (participation.operator, participation.result)
            for participation in self.round.participations
            if participation.result
        )
        return [
            Scorecard.of(number, operator, result.metric_summary, profile) for operator, result in revealed
        ]

    def timeline(self) -> list[Moment]:
        state = self.round.state
        heights: dict[str, int | None] = {"opened": self.round.assignment.open_verify_height}
        for index, participation in enumerate(self.round.participations):
            heights[f"Verifier {index} committed"] = (
                participation.commit.commit_height if participation.commit else None
            )
            heights[f"Verifier {index} revealed"] = (
                participation.result.accepted_height if participation.result else None
            )
        heights["closed"] = state.closed_height if state else None
        number = self.round.facts.verify_round
        events = [Moment(step=f"round {number}: {step}", height=at) for step, at in heights.items() if at]
        return sorted(events, key=lambda event: event.height or 0)


_GATES: Rows[Tally] = Rows()


@_GATES.add("quorum_gate", "The chain's outcome fits the number of reveals")
def _quorum_gate(tally: Tally) -> str:
    verdict, needed = tally.closed.verdict, quorum(len(tally.voters))
    counted = f"{len(tally.votes)} of {len(tally.voters)} revealed, and {needed} are needed"
    is_met = len(tally.votes) >= needed
    expect(not verdict or is_met != (verdict in _NO_QUORUM), f"{counted}, but the chain has {verdict}")
    if verdict == "VERIFY_UNAVAILABLE":
        reports = sum(participation.reported for participation in tally.round.participations)
        counted = f"{reports} of {len(tally.voters)} reported the data unavailable, and {needed} are needed"
        expect(reports >= needed, f"{counted}, but the chain has {verdict}")
    return counted


@_GATES.add("consensus_gate", "The chain's outcome fits the votes that agree")
def _consensus_gate(tally: Tally) -> str:
    verdict, outcome = tally.closed.verdict, tally.outcome
    if outcome.verdict in _NO_QUORUM:
        raise NotApplicable("too few revealed")
    if verdict or outcome.verdict in DECIDED:  # an undecided challenge may close with no verdict
        expect_equal("the chain's verdict", verdict, outcome.verdict, "the votes give")
    members = ", ".join(map(str, outcome.members))
    return f"{outcome.verdict}, by Verifiers {members}" if members else outcome.verdict
