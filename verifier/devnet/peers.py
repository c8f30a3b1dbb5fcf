"""Verifiers that follow a script and need no model, to stand beside a real node."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from verifier.devnet.chain import duties
from verifier.devnet.chain.keys import FIRST_NONCE
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.rules import Rule
from verifier.devnet.chain.state import Round
from verifier.protocol.bundles import Bundle, bundle_hash
from verifier.protocol.framing import digest, hash_fields
from verifier.protocol.judgment import Verdict
from verifier.protocol.messages import (
    Handraise,
    ResultReceipt,
    VerifyCommit,
    builder_bitmap,
    result_commitment,
)
from verifier.protocol.profile import Profile
from verifier.protocol.result import verifier_bundle
from verifier.protocol.signatures import SigningKey
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import SCALE


@dataclass(frozen=True)
class Operator:
    operator_key: SigningKey = field(default_factory=SigningKey)
    service_key: SigningKey = field(default_factory=SigningKey)

    @property
    def address(self) -> str:
        return self.operator_key.address


@dataclass(frozen=True)
class Script:
    action: Literal["vote", "commit", "report", "silent"] = "vote"  # "commit" never reveals
    vote: Verdict | MetricSummary = Verdict.PASS
    delay: int = 0  # blocks from selection to sending the commit or report, which lands a block later
    reveal_delay: int = 0  # likewise, from the start of the reveal phase
    raises_hand: bool = True
    hold_until: int = 0  # a height before which it sends no commit or report
    rounds: tuple[int, ...] = (1, 2)  # those in which it may raise a hand
    names: tuple[int, ...] | None = None  # the places of the Task's Builders that its report names, or all
    commits_after: int | None = None  # blocks from its report to a change of mind, after which it votes


def summary_for(verdict: Verdict, profile: Profile, count: int) -> MetricSummary:
    """Perfect but for its mean. Too short an output cannot PASS, whatever its summary."""
    spec, bounds = profile.metrics, profile.verification_thresholds
    means = {
        Verdict.PASS: 0,
        Verdict.INCONCLUSIVE: bounds.pass_mean_abs_logprob_diff_max + 1,
        Verdict.REJECT: bounds.reject_mean_abs_logprob_diff_min,
    }
    return MetricSummary(
        finite_count=count,
        missing_compared_count=0,
        mean_abs_logprob_diff_fp_1e6=means[verdict],
        abs_logprob_diff_p95_fp_1e6=0,
        abs_logprob_diff_p99_fp_1e6=0,
        rank_delta_nonzero_rate_fp_1e6=0,
        topk_jaccard_mean_fp_1e6=SCALE if spec.compare_topk_jaccard else None,
        union_js_p99_fp_1e6=0 if spec.compare_union_js else None,
        compared_topk_count=count if spec.compare_topk_jaccard else 0,
        compared_rank_count=count if spec.compare_rank_delta else 0,
    )


class Ballot:
    """One operator's signed messages for a round. Its roots stand for no real values."""

    def __init__(
        self,
        round_: Round,
        operator: Operator,
        vote: Verdict | MetricSummary = Verdict.PASS,
        nonce: int = FIRST_NONCE,
    ) -> None:
        self._round, self._operator, self._vote = round_, operator, vote
        self._salt = secrets.token_bytes(32)
        self._root = hash_fields("DEVNET_PEER", self._salt)
        self._naming = {
            "chain_id": round_.facts.chain_id,
            "task_id": round_.facts.task_id,
            "verify_round": round_.number,
            "service_authorization_nonce": nonce,
        }

    def handraise(self, chain: Chain) -> Handraise:
        about = {"infer_receipt_hash", "output_hash", "model_id", "profile_version"}
        return Handraise(
            **self._naming,
            **self._round.facts.model_dump(include=about),
            member=duties.member(chain, self._round, self._operator.address),
            expiry_height=self._round.clock.handraise_close,
        ).signed_with(self._operator.service_key)

    def commit(self) -> VerifyCommit:
        scope = self._round.facts.verifier_scope(self._operator.address)
        return VerifyCommit(
            **self._naming,
            verifier_operator_address=scope.operator,
            commit_hash=result_commitment(scope, self._root, self._salt),
            expiry_height=self._round.commit_deadline,
        ).signed_with(self._operator.service_key)

    def summary(self) -> MetricSummary:
        if isinstance(self._vote, MetricSummary):
            return self._vote
        return summary_for(self._vote, self._round.profile, self._round.facts.generated_token_count)

    def bundle(self) -> Bundle:
        round_ = self._round
        return verifier_bundle(
            round_.facts, round_.profile, self._operator.address, self._root, self.summary()
        )

    def reveal(self) -> ResultReceipt:
        bundle, summary = self.bundle(), self.summary()
        return ResultReceipt(
            **self._naming,
            verifier_operator_address=self._operator.address,
            expiry_height=self._round.reveal_deadline or self._round.verify_deadline,
            generation_params_digest=self._round.facts.generation_params_digest,
            metric_root=self._root,
            metric_summary=summary,
            aggregate_proof_hash=digest(bundle.artifacts["aggregate_proof"]),
            verifier_evidence_bundle_hash=bundle_hash(bundle.manifest),
            verifier_evidence_manifest_size_bytes=len(bundle.manifest),
            salt=self._salt,
            verifier_value_root=self._root,
            metric_leaf_count=summary.leaf_count,
        ).signed_with(self._operator.service_key)


class Peer:
    """Its messages go straight to the chain, so no fault of a Builder or an endpoint stops it."""

    def __init__(self, chain: Chain, operator: Operator, script: Script) -> None:
        self.operator, self.address = operator, operator.address
        self.script = script  # read at selection; it may be changed at any time
        self.scripts: dict[bytes, Script] = {}  # for single Tasks, by id
        self._chain = chain
        self._to_reveal: dict[Round, tuple[Ballot, int]] = {}
        chain.watchers.append(self._follow)

    def _follow(self, event: Event, round_: Round) -> None:
        chain, task_id = self._chain, round_.facts.task_id
        script = self.scripts.get(task_id, self.script)
        is_willing = script.raises_hand and round_.number in script.rounds
        if event == Event.DRAWN and is_willing and self.address in (round_.window or ()):
            hand = Ballot(round_, self.operator).handraise(chain)
            chain.send(lambda: duties.accept_handraise(chain, hand))
        elif event == Event.SELECTED and self.address in round_.selected:
            self._act(round_, script)
        elif event == Event.REVEALING and round_ in self._to_reveal:
            ballot, delay = self._to_reveal[round_]
            self._send(delay, lambda: duties.accept_reveal(chain, ballot.reveal()))
        elif event == Event.CLOSED:
            self._to_reveal.pop(round_, None)
        elif event == Event.PRUNED:
            self.scripts.pop(task_id, None)

    def _act(self, round_: Round, script: Script) -> None:
        chain, builders = self._chain, len(round_.builders)
        delay = max(script.delay, script.hold_until - chain.height)
        if script.action == "report":
            bitmap = builder_bitmap(script.names or range(builders), builders)
            report = *round_.seat, bitmap, self.operator.service_key.address
            self._send(delay, lambda: duties.accept_report(chain, *report))
        if script.action == "silent" or (script.action == "report" and script.commits_after is None):
            return
        ballot = Ballot(round_, self.operator, script.vote)
        self._send(delay + (script.commits_after or 0), lambda: duties.accept_commit(chain, ballot.commit()))
        if script.action != "commit":
            self._to_reveal[round_] = ballot, script.reveal_delay

    def _send(self, delay: int, rule: Rule) -> None:
        if delay:
            self._chain.at(self._chain.height + delay, lambda: self._chain.send(rule))
        else:
            self._chain.send(rule)
