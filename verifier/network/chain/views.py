"""The chain's state as its REST gateway spells it, under the chain's own field names.

Hashes are 0x and hex, other bytes are base64, and 64-bit integers are strings. Unknown keys are ignored.
A view names only what is read, since each field is one more way for a real answer to fail to parse.
An enum is its name without the prefix, such as "REVEALING", so that a new value breaks nothing.
"""

from base64 import b64decode
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
)

from verifier.protocol.profile import Profile
from verifier.protocol.records import U32, U64, Address, Hash, Items, Record
from verifier.protocol.summary import MetricSummary
from verifier.protocol.worker import EvidenceCommitments


def _without(prefix: str) -> AfterValidator:
    return AfterValidator(lambda name: name.removeprefix(prefix))


def _from_base64(value: object) -> object:
    return b64decode(value, validate=True) if isinstance(value, str) else value


def _from_hex_or_base64(value: object) -> object:
    """The SDK's own routes may not follow TrueOpen's spelling of a hash."""
    return value if str(value).startswith("0x") else _from_base64(value)


def _atomic_units(value: object) -> object:
    return (value.get("atomic_units") or 0) if isinstance(value, dict) else value


def at(*path: str, default: Any = ...) -> Any:
    """A field that lies deeper in the JSON."""
    return Field(default, validation_alias=AliasPath(*path))


Name = Annotated[str, Field(pattern=r"^[A-Z0-9_]{0,100}$")]
Text = Annotated[str, Field(max_length=4096)]
Base64 = Annotated[bytes, BeforeValidator(_from_base64)]
Amount = Annotated[int, Field(ge=0, lt=2**256), BeforeValidator(_atomic_units)]
Phase = Annotated[Name, _without("TASK_PHASE_")]
VerificationStatus = Annotated[Name, _without("VERIFICATION_STATUS_")]
Finality = Annotated[Name, _without("TASK_FINALITY_STATUS_V1_")]
TaskVerdict = Annotated[Name, _without("TASK_VERDICT_")]
FailureClass = Annotated[Name, _without("TASK_FAILURE_CLASS_")]
KeyStatus = Annotated[Name, _without("SERVICE_KEY_STATUS_")]
ModelStatus = Annotated[Name, _without("MODEL_PROFILE_STATUS_")]
BASIS_POINTS = 10_000
ALREADY_IN_MEMPOOL = 19
_NO_KIND = ("", "NONE", "UNSPECIFIED")


class Block(Record):
    model_config = ConfigDict(validate_by_name=True)

    chain_id: Text = at("block", "header", "chain_id")
    height: U64 = at("block", "header", "height")
    time: AwareDatetime = at("block", "header", "time")
    hash: Annotated[Base64, Field(min_length=32, max_length=32)] = at("block_id", "hash")


class TaskCore(Record):
    task_id: Hash | None = None
    session_id: Hash | None = None
    order_sequence: U64
    accepted_task_hash: Hash | None = None
    accepted_input_hash: Hash | None = None
    model_id: Hash | None = None
    profile_version: U32
    order_value: Amount = 0
    task_phase: Phase
    verification_status: VerificationStatus
    finality_status: Finality = ""
    effective_verify_round: U32 = 0
    task_finality_height: U64 | None = None
    evidence_retention_blocks_snapshot: U64 = 0


class WorkerAssignment(Record):
    winner_worker: Text | None = None
    dispatch_ticket_hash: Hash | None = None
    min_stake_snapshot: Amount = 0
    profile_execution_snapshot_hash: Hash | None = None
    evidence_schema_hash: Hash | None = None
    generation_params_digest: Hash | None = None


class Seat(Record):
    operator_address: Text
    slot: U32
    slot_version: U64


class VerifierAssignment(Record):
    verify_round: U32
    open_verify_height: U64
    selected_verifiers: Items[Seat]
    commit_deadline_height: U64
    reveal_deadline_height: U64  # 0 until the reveal phase
    verify_deadline_height: U64

    @property
    def operators(self) -> tuple[str, ...]:
        """A Verifier's position here is its selected_verifier_index."""
        return tuple(seat.operator_address for seat in self.selected_verifiers)


class RoundSummary(Record):
    """It appears when the reveal phase begins, so its presence does not mean that a round has closed."""

    max_closed_round: U32 = 0
    open_round_count: U32 = 0
    challenge_close_height: U64 | None = None


class ActiveTask(Record):
    core: TaskCore
    assignment: WorkerAssignment | None = None
    round_summary: RoundSummary | None = None
    round1_verifier_assignment: VerifierAssignment | None = None
    round2_verifier_assignment: VerifierAssignment | None = None


class TerminalTask(Record):
    """What is left of a Task after cleanup."""

    verdict: TaskVerdict = ""
    task_finality_height: U64 | None = None


class Task(Record):
    active: ActiveTask | None = None
    terminal: TerminalTask | None = None

    def verifiers(self, verify_round: int) -> VerifierAssignment | None:
        if not self.active:
            return None
        rounds = {1: self.active.round1_verifier_assignment, 2: self.active.round2_verifier_assignment}
        return rounds.get(verify_round)

    @property
    def settled_height(self) -> int | None:
        """None until pay and faults have been applied, and the liabilities released."""
        if self.terminal:
            return self.terminal.task_finality_height or 0
        if self.active and self.active.core.task_phase in ("SETTLED", "FAILED"):
            return self.active.core.task_finality_height or None
        return None


class TaskReference(Record):
    task_id: Hash
    task_phase: Phase
    model_id: Hash
    profile_version: U32


class InferReceiptState(Record):
    winner_worker: Text
    infer_receipt_hash: Hash
    generation_params_digest: Hash
    output_hash: Hash
    output_size_bytes: U64
    output_leaf_count: U64
    generated_token_count: U64
    required_evidence_commitments: EvidenceCommitments


class Window(Record):
    verify_round: U32 = at("window", "verify_round")
    infer_receipt_hash: Hash = at("window", "infer_receipt_hash")
    candidate_pool_snapshot_id: Hash = at("window", "candidate_pool_snapshot_id")
    builder_proposal_close_height: U64 = at("window", "builder_proposal_close_height")
    handraise_close_height: U64 = at("window", "handraise_close_height")
    selection_randomness_height: U64 = at("window", "selection_randomness_height")
    assignment_deadline_height: U64 = at("window", "assignment_deadline_height")
    status: Annotated[Name, _without("VERIFIER_CANDIDATE_WINDOW_STATUS_V1_")] = at("window", "status")
    members: Items[Seat] = ()

    def seat(self, operator: str) -> Seat | None:
        return next((seat for seat in self.members if seat.operator_address == operator), None)


class CommitState(Record):
    commit_key: Hash
    task_id: Hash
    verify_round: U32
    verifier_operator_address: Text
    commit_hash: Hash
    commit_signing_digest: Hash
    signature_digest: Hash
    commit_height: U64


class ResultReceiptState(Record):
    """A reveal that the chain accepted, so its salt is public."""

    commit_key: Hash
    task_id: Hash
    verify_round: U32
    verifier_operator_address: Text
    selected_verifier_index: U32
    verifier_value_root: Hash
    salt: Hash = Field(repr=False)
    metric_root: Hash
    metric_leaf_count: U32
    metric_summary: MetricSummary
    metric_summary_hash: Hash
    aggregate_proof_hash: Hash
    verifier_evidence_bundle_hash: Hash
    verifier_evidence_manifest_size_bytes: U64
    verifier_evidence_key_commitment: Hash | None = None
    result_payload_hash: Hash
    result_receipt_signing_digest: Hash
    signature_digest: Hash
    accepted_height: U64


class VerificationRound(Record):
    verify_round: U32
    closed_height: U64 | None = None
    verdict: TaskVerdict | None = None
    failure_class: FailureClass | None = None
    round_outcome: Annotated[Name, _without("ROUND_OUTCOME_V1_")] | None = None  # of round 2
    generated_token_count: U64 = 0


class Report(Record):
    verifier_operator_address: Text
    unavailable_task_builder_bitmap: Base64
    report_height: U64
    report_digest: Hash | None = None


class ValueEvidenceReceipt(Record):
    """A contradiction that was proved at one position. It is a jailing at settlement."""

    position: U64 = 0
    accepted_height: U64


class Budget(Record):
    price_bid: Amount  # for a million generated tokens
    verify_ratio_bps_snapshot: U32

    def slot(self, generated_tokens: int, verifiers: int) -> int:
        """What one Verifier's result is worth."""
        gross = generated_tokens * self.price_bid // 1_000_000
        return gross * self.verify_ratio_bps_snapshot // BASIS_POINTS // verifiers


class Payout(Record):
    operator_address: Text
    net: Amount


class Settlement(Record):
    verdict: TaskVerdict = at("settlement", "verdict")
    settlement_height: U64 = at("settlement", "settlement_height")
    verifier_slot_gross: Amount = at("plan", "verifier_slot_gross", default=0)
    verifier_payouts: Items[Payout] = at("plan", "verifier_payouts", default=())

    def paid(self, operator: str) -> int:
        """For round 1. The challenger pays round 2, straight to the operator's account."""
        return sum(payout.net for payout in self.verifier_payouts if payout.operator_address == operator)


class PendingRotation(Record):
    new_service_pubkey: Base64
    next_service_authorization_nonce: U64
    effective_height: U64


class ServiceKey(Record):
    operator_address: Text
    service_address: Text
    service_pubkey: Base64
    service_authorization_nonce: U64
    status: KeyStatus = Field(
        validation_alias=AliasChoices("cortex_service_key_status", "builder_service_key_status")
    )
    pending_rotation: PendingRotation | None = None
    previous_service_pubkey: Base64 = b""
    previous_service_authorization_nonce: U64 = 0
    previous_retired_height: U64 | None = None
    revoked_height: U64 | None = None

    @property
    def is_active(self) -> bool:
        return self.status == "ACTIVE"

    def public_key_for(self, nonce: int) -> bytes | None:
        """The current or the previous key. A revocation voids both."""
        keys = {
            self.previous_service_authorization_nonce: self.previous_service_pubkey,
            self.service_authorization_nonce: self.service_pubkey,
        }
        return keys.get(nonce) if nonce and self.is_active else None


class Endpoint(Record):
    endpoint_kind: Annotated[Name, _without("SERVICE_ENDPOINT_KIND_")]
    uri: Text
    tls_pubkey_hash: Hash | None = None


class BuilderSet(Record):
    active_builders: Items[Address]


class ProfileState(Profile):
    manifest_uri: Text = ""
    status: ModelStatus
    min_stake: Amount = 0

    @property
    def profile(self) -> Profile:
        return Profile(**{name: getattr(self, name) for name in Profile.model_fields})

    @property
    def is_open(self) -> bool:
        """Whether Verifiers are drawn for it."""
        return self.status in ("REGISTERED", "ACTIVE")


class Model(Record):
    model_id: Hash
    provider: Text
    repo_id: Text
    status: ModelStatus
    support_min_stake: Amount = 0


class ModelSupport(Record):
    declared_support: bool
    support_fresh_until_epoch: U64
    activation_kind: Name = ""

    def epochs_left(self, epoch: int) -> int:
        """How long it stays fresh. It has lapsed at 0."""
        return max(0, self.support_fresh_until_epoch - epoch) if self.declared_support else 0

    def is_fresh(self, epoch: int) -> bool:
        return self.epochs_left(epoch) > 0

    @property
    def is_renewable(self) -> bool:
        """Whether a confirmation extends it: from the first clean duty on, and in jail too."""
        return self.declared_support and self.activation_kind.rpartition("_")[2] not in _NO_KIND


class ModelCapability(Record):
    inference_capability: bool
    verification_capability: bool


class Bond(Record):
    active_bond: Amount
    effective_active_bond: Amount
    reserved_liability: Amount
    pending_unbonding_total: Amount = 0
    effective_bond_epoch: U64 = 0
    status: Annotated[Name, _without("SERVICE_BOND_STATUS_")]
    jail_count: U32
    normal_action_count_since_jail: U32 = 0

    def in_effect(self, epoch: int) -> int:
        return self.active_bond if epoch >= self.effective_bond_epoch else self.effective_active_bond

    def pending(self, epoch: int) -> int:
        """Paid in, and in effect from `effective_bond_epoch`."""
        return max(0, self.active_bond - self.in_effect(epoch))

    def free(self, epoch: int) -> int:
        return max(0, self.in_effect(epoch) - self.reserved_liability)


class Unbonding(Record):
    unbonding_id: Hash
    amount: Amount
    slash_applied_amount: Amount = 0
    mature_height: U64

    @property
    def remaining(self) -> int:
        return max(0, self.amount - self.slash_applied_amount)


class CortexNode(Record):
    current_service_address: Text
    current_service_pubkey: Base64
    service_authorization_nonce: U64
    service_key_status: KeyStatus
    active_task_liability_count: U32 = 0
    pending_stage_duty_count: U32 = 0
    pending_evidence_submission_count: U32 = 0

    @property
    def is_engaged(self) -> bool:
        """While it is, nothing can be withdrawn."""
        duties = self.active_task_liability_count + self.pending_stage_duty_count
        return duties + self.pending_evidence_submission_count > 0


class HubParams(Record):
    epoch_length_blocks: Annotated[U64, Field(gt=0)] = at("epoch", "epoch_length_blocks")
    support_window_epochs: U64 = at("support", "support_window_epochs")
    tombstone_jail_count_threshold: U32 = at("service", "tombstone_jail_count_threshold")
    jail_clear_normal_action_count: U32 = at("service", "jail_clear_normal_action_count")
    service_bond_min_initial: Amount = at("service", "service_bond_min_initial")
    service_unbonding_period_blocks: U64 = at("service", "service_unbonding_period_blocks")
    min_task_liability: Amount = at("service", "min_task_liability")
    task_liability_order_coverage_bps: U32 = at("service", "task_liability_order_coverage_bps")
    objective_forgery_slash_bps: U32 = at("service", "objective_forgery_slash_bps")
    business_denom: Annotated[str, Field(pattern=r"^[a-zA-Z][\w/:.-]{2,127}$")] = at(
        "phase0", "business_denom"
    )

    def epoch_of(self, height: int) -> int:
        return height // self.epoch_length_blocks

    def start_of(self, epoch: int) -> int:
        return epoch * self.epoch_length_blocks

    def liability(self, order_value: int, bond: int) -> int:
        """What one duty reserves until it settles, of a `bond` in effect."""
        return max(
            self.min_task_liability,
            -(-order_value * self.task_liability_order_coverage_bps // BASIS_POINTS),
            bond * self.objective_forgery_slash_bps // BASIS_POINTS,
        )


class TaskParams(Record):
    commit_window_blocks: U64 = at("deadlines", "commit_window_blocks")
    reveal_window_blocks: U64 = at("deadlines", "reveal_window_blocks")
    selected_verifier_count: Annotated[U32, Field(gt=0)] = at("weights", "selected_verifier_count")
    challenge_open_bond: Amount = at("challenge", "challenge_open_bond")
    challenge_verifier_count: U32 = at("challenge", "challenge_verifier_count")
    challenge_commit_window_blocks: U64 = at("challenge", "commit_window_blocks")


class ParamsLayout(Record):
    schema_version: U32 = at("params", "schema_version", default=0)
    dispatch: object = at("params", "dispatch", default=None)
    params_hash: Text | None = at("meta", "params_hash", default=None)


class Coin(Record):
    denom: Text = ""
    amount: Amount


class _Message(Record):
    task_id: Annotated[Hash, BeforeValidator(_from_hex_or_base64)] | None = at(
        "receipt", "task_id", default=None
    )


class Transaction(Record):
    messages: Items[_Message] = at("body", "messages", default=())
    fee: Items[Coin] = at("auth_info", "fee", "amount", default=())


class Account(Record):
    account_number: U64
    sequence: U64


class TransactionResult(Record):
    """From a broadcast, whose height is 0, or from a block. Code 0 is success."""

    height: U64 = 0
    code: U32 = 0
    codespace: Text = ""
    raw_log: str = ""

    def is_sdk(self, code: int) -> bool:
        """Each module numbers its own errors."""
        return (self.codespace, self.code) == ("sdk", code)

    @property
    def is_accepted(self) -> bool:
        return not self.code or self.is_sdk(ALREADY_IN_MEMPOOL)
