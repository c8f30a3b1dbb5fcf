"""The messages that we send to the chain, and how a transaction is signed."""

from collections.abc import Sequence

from google.protobuf.message import Message

from verifier.network.convert import to_message
from verifier.network.identity import Participant
from verifier.network.proto import bank_pb2, cosmos_pb2, hub_pb2, task_pb2
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import hash_fields, repeated, u32, u64
from verifier.protocol.messages import ReportReason, ResultReceipt, VerifyCommit
from verifier.protocol.records import U64, Address, Hash, Named
from verifier.protocol.signatures import SigningKey, keccak256
from verifier.protocol.signed import Signed

PUBLIC_KEY_TYPE = "/cosmos.evm.crypto.v1.ethsecp256k1.PubKey"
SIGN_MODE_DIRECT = 1
CLAIM_TASK_FEE = 2  # the only class of earnings that accrues


class Revocation(Named):
    COMPROMISED = 1
    OPERATOR_SHUTDOWN = 2


class SupportConfirmation(Signed):
    """ModelSupportConfirmationV1. The chain id and the epoch are signed, but travel outside it."""

    chain_id: str
    epoch_index: U64
    operator_address: Address
    supported_models: tuple[Hash, ...]
    service_authorization_nonce: U64
    expiry_height: U64

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_DAILY_SUPPORT_CONFIRMATION_V1",
            self.chain_id.encode(),
            address_bytes(self.operator_address),
            u64(self.epoch_index),
            u64(self.service_authorization_nonce),
            u64(self.expiry_height),
            u32(len(self.supported_models)),
            repeated(self.supported_models),
        )


def commit_message(commit: VerifyCommit, submitter: str) -> Message:
    wrapped = to_message(commit, task_pb2.VerifyCommitV1)
    return task_pb2.MsgSubmitVerifyCommit(commit=wrapped, submitter_address=submitter)


def reveal_message(receipt: ResultReceipt, submitter: str) -> Message:
    wrapped = to_message(receipt, task_pb2.ResultReceiptV3)
    return task_pb2.MsgSubmitVerifyResult(receipt=wrapped, submitter_address=submitter)


def report_message(
    task_id: bytes, verify_round: int, bitmap: bytes, submitter: str, *, invalid: bool = False
) -> Message:
    """For the commit phase, whose evidence kind is 0. The chain takes no report after it."""
    return task_pb2.MsgReportDataUnavailable(
        task_id=task_id,
        verify_round=verify_round,
        unavailable_task_builder_bitmap=bitmap,
        submitter_address=submitter,
        reason=ReportReason.WORKER_EVIDENCE_INVALID if invalid else ReportReason.BUILDER_UNAVAILABLE,
    )


def support_message(confirmation: SupportConfirmation, submitter: str) -> Message:
    return hub_pb2.MsgBatchConfirmModelSupport(
        epoch_index=confirmation.epoch_index,
        confirmations=[to_message(confirmation, hub_pb2.ModelSupportConfirmationV1)],
        submitter_address=submitter,
    )


def register_message(operator: str, service_public_key: bytes, proof: bytes, amount: int) -> Message:
    message = hub_pb2.MsgStakeService(operator_address=operator)
    message.action.register.service_pubkey = service_public_key
    message.action.register.service_key_proof = proof
    message.action.register.amount.atomic_units = str(amount)
    return message


def top_up_message(operator: str, amount: int) -> Message:
    message = hub_pb2.MsgStakeService(operator_address=operator)
    message.action.top_up.amount.atomic_units = str(amount)
    return message


def declare_message(operator: str, model_id: bytes, *, inference: bool = False) -> Message:
    return hub_pb2.MsgDeclareModelSupport(
        operator_address=operator,
        model_id=model_id,
        inference_capability=inference,
        verification_capability=True,
    )


def unbond_message(operator: str, amount: int) -> Message:
    return hub_pb2.MsgBeginServiceUnstake(amount=_amount(amount), operator_address=operator)


def withdraw_message(operator: str) -> Message:
    """Every entry that has matured."""
    message = hub_pb2.MsgWithdrawServiceUnbonded(operator_address=operator)
    message.locator.batch.SetInParent()
    return message


def rotate_message(operator: str, new_public_key: bytes, proof: bytes, nonce: int) -> Message:
    return hub_pb2.MsgRotateServiceKey(
        participant_type=Participant.CORTEX,
        new_service_pubkey=new_public_key,
        expected_current_service_authorization_nonce=nonce,
        new_service_key_proof=proof,
        operator_address=operator,
    )


def revoke_message(operator: str, nonce: int, reason: Revocation) -> Message:
    return hub_pb2.MsgRevokeServiceKey(
        participant_type=Participant.CORTEX,
        expected_current_service_authorization_nonce=nonce,
        reason_code=reason,
        operator_address=operator,
    )


def claim_message(operator: str) -> Message:
    return hub_pb2.MsgClaimEarnings(claim_class=CLAIM_TASK_FEE, signer_address=operator)


def challenge_message(task_id: bytes, most: int, opener: str) -> Message:
    return task_pb2.MsgOpenChallengeRound(
        task_id=task_id, max_total_debit=_amount(most), opener_address=opener
    )


def payment_message(sender: str, recipient: str, amount: int, denom: str) -> Message:
    coin = cosmos_pb2.Coin(denom=denom, amount=str(amount))
    return bank_pb2.MsgSend(from_address=sender, to_address=recipient, amount=[coin])


def _amount(units: int) -> hub_pb2.Amount:
    return hub_pb2.Amount(atomic_units=str(units))


def pack(message: Message) -> cosmos_pb2.Any:
    return cosmos_pb2.Any(type_url=f"/{message.DESCRIPTOR.full_name}", value=message.SerializeToString())


def transaction_digest(transaction: cosmos_pb2.TxRaw, chain_id: str, account_number: int) -> bytes:
    """Keccak-256 of the SignDoc, where a stock Cosmos chain takes SHA-256."""
    document = cosmos_pb2.SignDoc(
        body_bytes=transaction.body_bytes,
        auth_info_bytes=transaction.auth_info_bytes,
        chain_id=chain_id,
        account_number=account_number,
    )
    return keccak256(document.SerializeToString())


def sign_transaction(
    key: SigningKey,
    messages: Sequence[cosmos_pb2.Any],
    *,
    chain_id: str,
    account_number: int,
    sequence: int,
    gas: int,
    fee: int,
    denom: str,
    timeout_height: int = 0,
) -> bytes:
    """An encoded TxRaw."""
    signer = cosmos_pb2.SignerInfo(sequence=sequence)
    signer.public_key.type_url = PUBLIC_KEY_TYPE
    signer.public_key.value = cosmos_pb2.PubKey(key=key.public_key).SerializeToString()
    signer.mode_info.single.mode = SIGN_MODE_DIRECT
    # The SDK refuses a coin of no value.
    coins = [cosmos_pb2.Coin(denom=denom, amount=str(fee))] if fee else []
    auth_info = cosmos_pb2.AuthInfo(signer_infos=[signer], fee=cosmos_pb2.Fee(amount=coins, gas_limit=gas))
    transaction = cosmos_pb2.TxRaw(
        body_bytes=cosmos_pb2.TxBody(messages=messages, timeout_height=timeout_height).SerializeToString(),
        auth_info_bytes=auth_info.SerializeToString(),
    )
    transaction.signatures.append(key.sign(transaction_digest(transaction, chain_id, account_number)))
    return transaction.SerializeToString()
