"""The messages that a transaction may hold: who must sign each, and which rule it answers to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf.message import Message

from verifier.devnet.chain import bonds, duties, identity, support
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import DENOM
from verifier.devnet.chain.rules import Effect, Unauthorized, all_of, demand
from verifier.devnet.chain.spelling import read_address
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.convert import from_message
from verifier.network.proto import bank_pb2, hub_pb2, task_pb2
from verifier.protocol.messages import ResultReceipt, VerifyCommit


def read_amount(text: str) -> int:
    demand(text.isascii() and text.isdecimal() and len(text) <= 20, "an amount is not a decimal number")
    return int(text)


def duty_message(message: Message) -> VerifyCommit | ResultReceipt | None:
    """The commit or the reveal inside it, if there is one."""
    if isinstance(message, task_pb2.MsgSubmitVerifyCommit):
        return from_message(message.commit, VerifyCommit)
    if isinstance(message, task_pb2.MsgSubmitVerifyResult):
        return from_message(message.receipt, ResultReceipt)
    return None


def _self_rescue(chain: Chain, message: Any) -> Effect:
    inner = duty_message(message)
    assert inner
    is_own = message.submitter_address == chain.hub.node(inner.verifier_operator_address).service_address
    demand(is_own, "submitter is not the verifier's current service address", Unauthorized)
    return duties.accept_message(chain, inner)


def _report(chain: Chain, message: task_pb2.MsgReportDataUnavailable) -> Effect:
    """The handler ignores the evidence kind and the reason."""
    bitmap = message.unavailable_task_builder_bitmap
    return duties.accept_report(
        chain, message.task_id, message.verify_round, bitmap, message.submitter_address
    )


def _challenge(chain: Chain, message: task_pb2.MsgOpenChallengeRound) -> Effect:
    most = read_amount(message.max_total_debit.atomic_units)
    return chain.challenge(message.task_id, opener=message.opener_address, max_debit=most)


def _confirm(chain: Chain, message: hub_pb2.MsgBatchConfirmModelSupport) -> Effect:
    demand(message.confirmations, "confirmations must not be empty")
    context = {"chain_id": chain.params.chain_id, "epoch_index": message.epoch_index}
    batch = [from_message(item, SupportConfirmation, **context) for item in message.confirmations]
    return all_of(*map(partial(support.confirm, chain.hub), batch))


def _declare(chain: Chain, message: hub_pb2.MsgDeclareModelSupport) -> Effect:
    able = {"inference": message.inference_capability, "verification": message.verification_capability}
    return support.declare(chain.hub, message.operator_address, message.model_id, **able)


def _stake(chain: Chain, message: hub_pb2.MsgStakeService) -> Effect:
    operator, action = message.operator_address, message.action
    if action.HasField("top_up"):
        return bonds.top_up(chain.hub, operator, read_amount(action.top_up.amount.atomic_units))
    key, amount = action.register.service_pubkey, read_amount(action.register.amount.atomic_units)
    return bonds.register(chain.hub, operator, key, action.register.service_key_proof, amount)


def _unbond(chain: Chain, message: hub_pb2.MsgBeginServiceUnstake) -> Effect:
    return bonds.unbond(chain.hub, message.operator_address, read_amount(message.amount.atomic_units))


def _withdraw(chain: Chain, message: hub_pb2.MsgWithdrawServiceUnbonded) -> Effect:
    locator = message.locator
    demand(locator.ListFields(), "locator is required")
    entry_id = locator.by_id.id if locator.HasField("by_id") else None
    most = locator.batch.max_items
    return bonds.withdraw(chain.hub, message.operator_address, entry_id=entry_id, max_items=most)


def _rotate(chain: Chain, message: hub_pb2.MsgRotateServiceKey) -> Effect:
    demand(message.participant_type == identity.CORTEX, "participant_type is not that of a node")
    nonce, key = message.expected_current_service_authorization_nonce, message.new_service_pubkey
    return identity.rotate(chain.hub, message.operator_address, nonce, key, message.new_service_key_proof)


def _revoke(chain: Chain, message: hub_pb2.MsgRevokeServiceKey) -> Effect:
    demand(message.participant_type == identity.CORTEX, "participant_type is not that of a node")
    nonce = message.expected_current_service_authorization_nonce
    return identity.revoke(chain.hub, message.operator_address, nonce, message.reason_code)


def _claim(chain: Chain, message: hub_pb2.MsgClaimEarnings) -> Effect:
    return bonds.claim(chain.hub, message.signer_address, message.claim_class)


def _send(chain: Chain, message: bank_pb2.MsgSend) -> Effect:
    demand([coin.denom for coin in message.amount] == [DENOM], f"only {DENOM} exists: insufficient funds")
    amount = read_amount(message.amount[0].amount)
    return bonds.send(chain.hub, message.from_address, read_address(message.to_address), amount)


@dataclass(frozen=True)
class Handler:
    kind: type[Message]
    signer_field: str
    rule: Callable[[Chain, Any], Effect]

    @property
    def module(self) -> str:
        return str(self.kind.DESCRIPTOR.full_name.split(".")[-3])


HANDLERS = {
    f"/{handler.kind.DESCRIPTOR.full_name}": handler
    for handler in (
        Handler(task_pb2.MsgSubmitVerifyCommit, "submitter_address", _self_rescue),
        Handler(task_pb2.MsgSubmitVerifyResult, "submitter_address", _self_rescue),
        Handler(task_pb2.MsgReportDataUnavailable, "submitter_address", _report),
        Handler(task_pb2.MsgOpenChallengeRound, "opener_address", _challenge),
        Handler(hub_pb2.MsgBatchConfirmModelSupport, "submitter_address", _confirm),
        Handler(hub_pb2.MsgDeclareModelSupport, "operator_address", _declare),
        Handler(hub_pb2.MsgStakeService, "operator_address", _stake),
        Handler(hub_pb2.MsgBeginServiceUnstake, "operator_address", _unbond),
        Handler(hub_pb2.MsgWithdrawServiceUnbonded, "operator_address", _withdraw),
        Handler(hub_pb2.MsgRotateServiceKey, "operator_address", _rotate),
        Handler(hub_pb2.MsgRevokeServiceKey, "operator_address", _revoke),
        Handler(hub_pb2.MsgClaimEarnings, "signer_address", _claim),
        Handler(bank_pb2.MsgSend, "from_address", _send),
    )
}
