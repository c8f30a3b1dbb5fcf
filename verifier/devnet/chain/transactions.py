"""Cosmos transactions: the SDK's checks on signature, sequence, fee and timeout, then each message's rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import Message

from verifier.devnet.chain import duties
from verifier.devnet.chain.hub import Account
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import DENOM
from verifier.devnet.chain.rules import Effect, Refused, Unauthorized, demand, no_effect
from verifier.network.chain.transactions import (
    PUBLIC_KEY_TYPE,
    SIGN_MODE_DIRECT,
    SupportConfirmation,
    transaction_digest,
)
from verifier.network.convert import decode, from_message
from verifier.network.errors import Malformed
from verifier.network.identity import registration_digest
from verifier.network.proto import cosmos_pb2, hub_pb2, task_pb2
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.signatures import account_address, verify_signature

INDEXED_BLOCKS = 1000  # how long a transaction can be found by its hash
_BASE_GAS, _GAS_PER_MESSAGE, _GAS_PER_BYTE = 60_000, 40_000, 10
_MESSAGES: dict[str, type[Message]] = {
    f"/{kind.DESCRIPTOR.full_name}": kind
    for kind in (
        task_pb2.MsgSubmitVerifyCommit,
        task_pb2.MsgSubmitVerifyResult,
        task_pb2.MsgReportDataUnavailable,
        hub_pb2.MsgBatchConfirmModelSupport,
        hub_pb2.MsgStakeService,
        hub_pb2.MsgDeclareModelSupport,
    )
}
_SDK_CODES = {
    "tx parse error": 2,
    "unauthorized": 4,
    "insufficient funds": 5,
    "invalid pubkey": 8,
    "unknown address": 9,
    "out of gas": 11,
    "insufficient fee": 13,
    "tx already in mempool": 19,
    "tx timeout height": 30,
    "incorrect account sequence": 32,
}
_MODULE_CODE = 1100  # made up: the modules' own codes were not seen

Rule = Callable[[], Effect]
Observer = Callable[[VerifyCommit | ResultReceipt, str], None]


class Failed(Refused):
    def __init__(self, log: str, code: int, codespace: str) -> None:
        super().__init__(log)
        self.code, self.codespace = code, codespace


def _sdk(holds: object, error: str, detail: str) -> None:
    if not holds:
        raise Failed(f"{detail}: {error}", _SDK_CODES[error], "sdk")


@dataclass(frozen=True)
class Transaction:
    raw: cosmos_pb2.TxRaw
    rules: list[tuple[str, Rule]]  # each message's module and rule
    signer: str
    public_key: bytes
    sequence: int
    fee: int
    gas_limit: int
    timeout_height: int

    @property
    def gas_used(self) -> int:
        return _BASE_GAS + _GAS_PER_MESSAGE * len(self.rules) + _GAS_PER_BYTE * len(self.raw.body_bytes)


@dataclass(frozen=True)
class Response:
    height: int = 0
    gas_wanted: int = 0
    gas_used: int = 0
    failure: Failed | None = None


class Transactions:
    def __init__(self, chain: Chain, observe: Observer) -> None:
        self.included: dict[bytes, Response] = {}  # by hash
        self._chain, self._hub, self._observe = chain, chain.hub, observe
        self._mempool: dict[bytes, Transaction] = {}

    def simulate(self, data: bytes) -> int:
        """The gas that it needs. As in the SDK, the signature and the fee's floor are not checked."""
        transaction = self._parse(data, "simulate")
        self._admit(transaction, signed=False)
        self._plan(transaction)
        return transaction.gas_used

    def broadcast(self, data: bytes) -> None:
        """The mempool runs no message, so one that it takes can still fail in its block, and pays its fee."""
        transaction, key = self._parse(data, "transaction"), digest(data)
        _sdk(key not in self._mempool, "tx already in mempool", key.hex().upper())
        self._admit(transaction)
        self._mempool[key] = transaction
        self._chain.send(partial(self._deliver, key))

    def _deliver(self, key: bytes) -> Effect:
        transaction, failure, chain = self._mempool.pop(key), None, self._chain
        try:
            account = self._admit(transaction, in_block=True)
            account.sequence += 1
            account.balance -= transaction.fee
            account.public_key = transaction.public_key
            gas = f"gasWanted: {transaction.gas_limit}, gasUsed: {transaction.gas_used}"
            _sdk(transaction.gas_used <= transaction.gas_limit, "out of gas", gas)
            for effect in self._plan(transaction):
                effect()
        except Failed as failed:
            failure = failed.with_traceback(None)
        self.included[key] = Response(chain.height, transaction.gas_limit, transaction.gas_used, failure)
        chain.at(chain.height + INDEXED_BLOCKS, partial(self._forget, key))
        return no_effect

    def _forget(self, key: bytes) -> None:
        self.included.pop(key, None)

    def _admit(self, transaction: Transaction, *, signed: bool = True, in_block: bool = False) -> Account:
        """Outside a block, the sender's transactions in the mempool count as done."""
        chain, signer, fee, timeout = (
            self._chain,
            transaction.signer,
            transaction.fee,
            transaction.timeout_height,
        )
        late = f"block height: {chain.height}, timeout height: {timeout}"
        _sdk(not timeout or chain.height <= timeout, "tx timeout height", late)
        _sdk(signer in self._hub.accounts, "unknown address", f"account {signer} does not exist")
        account = self._hub.accounts[signer]
        waiting = [] if in_block else [other for other in self._mempool.values() if other.signer == signer]
        floor = transaction.gas_limit * chain.params.min_fee_per_gas
        _sdk(not signed or fee >= floor, "insufficient fee", f"got: {fee}{DENOM} required: {floor}{DENOM}")
        balance = account.balance - sum(other.fee for other in waiting)
        _sdk(
            balance >= fee, "insufficient funds", f"spendable balance {balance}{DENOM} is below {fee}{DENOM}"
        )
        expected = account.sequence + len(waiting)
        mismatch = f"account sequence mismatch, expected {expected}, got {transaction.sequence}"
        _sdk(transaction.sequence == expected, "incorrect account sequence", mismatch)
        if signed:
            document = transaction_digest(transaction.raw, chain.params.chain_id, account.number)
            valid = verify_signature(transaction.public_key, document, transaction.raw.signatures[0])
            hint = f"please verify account number ({account.number}) and chain-id ({chain.params.chain_id})"
            _sdk(valid, "unauthorized", f"signature verification failed; {hint}")
        return account

    def _plan(self, transaction: Transaction) -> list[Effect]:
        """All or nothing. Each message is checked against the state before the transaction."""
        effects = []
        for index, (module, rule) in enumerate(transaction.rules):
            try:
                effects.append(rule())
            except Refused as refusal:
                log = f"failed to execute message; message index: {index}: {refusal}"
                raise Failed(log, _MODULE_CODE, module) from None
        return effects

    def _parse(self, data: bytes, route: str) -> Transaction:
        try:
            raw = decode(data, cosmos_pb2.TxRaw)
            body, auth = (
                decode(raw.body_bytes, cosmos_pb2.TxBody),
                decode(raw.auth_info_bytes, cosmos_pb2.AuthInfo),
            )
            known = body.messages and all(packed.type_url in _MESSAGES for packed in body.messages)
            _sdk(known, "tx parse error", "unable to resolve the type URL of a message")
            messages = [decode(packed.value, _MESSAGES[packed.type_url]) for packed in body.messages]
            rules = [
                (message.DESCRIPTOR.file.package[:-3], self._rule(message, route)) for message in messages
            ]
            _sdk(len(auth.signer_infos) == len(raw.signatures) == 1, "unauthorized", "expected one signer")
            info = auth.signer_infos[0]
            _sdk(info.public_key.type_url == PUBLIC_KEY_TYPE, "invalid pubkey", f"expected {PUBLIC_KEY_TYPE}")
            _sdk(info.mode_info.single.mode == SIGN_MODE_DIRECT, "unauthorized", "expected SIGN_MODE_DIRECT")
            public_key = decode(info.public_key.value, cosmos_pb2.PubKey).key
            signer = account_address(public_key)
            fee = sum(_amount(coin.amount) for coin in auth.fee.amount if coin.denom == DENOM)
        except (Malformed, ValueError) as error:
            raise Failed(f"{error}: tx parse error", _SDK_CODES["tx parse error"], "sdk") from None
        senders = {
            getattr(one, "submitter_address", None) or getattr(one, "operator_address", "")
            for one in messages
        }
        _sdk(senders == {signer}, "invalid pubkey", "pubKey does not match signer address")
        return Transaction(
            raw, rules, signer, public_key, info.sequence, fee, auth.fee.gas_limit, body.timeout_height
        )

    def _rule(self, message: Message, route: str) -> Rule:
        chain = self._chain
        match message:
            case task_pb2.MsgSubmitVerifyCommit():
                commit = from_message(message.commit, VerifyCommit)
                self._observe(commit, route)
                return partial(self._own, commit, message.submitter_address)
            case task_pb2.MsgSubmitVerifyResult():
                reveal = from_message(message.receipt, ResultReceipt)
                self._observe(reveal, route)
                return partial(self._own, reveal, message.submitter_address)
            case task_pb2.MsgReportDataUnavailable():
                report = message.task_id, message.verify_round, message.unavailable_task_builder_bitmap
                return partial(duties.accept_report, chain, *report, message.submitter_address)
            case hub_pb2.MsgBatchConfirmModelSupport():
                context = {"chain_id": chain.params.chain_id, "epoch_index": message.epoch_index}
                batch = [from_message(item, SupportConfirmation, **context) for item in message.confirmations]
                return partial(self._confirm, batch)
            case hub_pb2.MsgDeclareModelSupport():
                able = {
                    "inference": message.inference_capability,
                    "verification": message.verification_capability,
                }
                return partial(self._hub.declare, message.operator_address, message.model_id, **able)
        assert isinstance(message, hub_pb2.MsgStakeService)
        if message.action.HasField("top_up"):
            return partial(
                self._hub.stake, message.operator_address, _amount(message.action.top_up.amount.atomic_units)
            )
        action = message.action.register
        return partial(self._register, message.operator_address, action, _amount(action.amount.atomic_units))

    def _own(self, message: VerifyCommit | ResultReceipt, submitter: str) -> Effect:
        is_own = submitter == self._hub.node(message.verifier_operator_address).service_address
        demand(is_own, "submitter is not the verifier's current service address", Unauthorized)
        return duties.accept_message(self._chain, message)

    def _register(self, operator: str, action: hub_pb2.MsgStakeService.Register, amount: int) -> Effect:
        proven = registration_digest(self._chain.params.chain_id, operator, action.service_pubkey)
        demand(
            verify_signature(action.service_pubkey, proven, action.service_key_proof),
            "invalid service key proof",
        )
        return self._hub.stake(operator, amount, action.service_pubkey)

    def _confirm(self, batch: list[SupportConfirmation]) -> Effect:
        demand(batch, "confirmations must not be empty")
        effects, hub = [], self._hub
        for item in batch:
            lifetime = item.expiry_height - hub.height
            demand(
                0 <= lifetime <= hub.params.max_service_material_expiry_blocks,
                "expiry_height is out of range",
            )
            hub.node(item.operator_address).demand_signed(item, item.service_authorization_nonce)
            effects.append(
                hub.confirm(
                    item.operator_address, item.epoch_index, item.supported_models, item.service_signature
                )
            )

        def apply() -> None:
            for effect in effects:
                effect()

        return apply


def _amount(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise ValueError("an amount is not a decimal number")
    return int(text)
