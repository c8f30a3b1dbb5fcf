"""Cosmos transactions: the SDK's checks on signature, sequence, fee and timeout, then each message's rule."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from google.protobuf.message import Message

from verifier.devnet.chain.hub import Account
from verifier.devnet.chain.keys import address_of
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.messages import HANDLERS, Handler, duty_message, read_amount
from verifier.devnet.chain.params import DENOM
from verifier.devnet.chain.rules import Effect, Refused, all_of, no_effect
from verifier.network.chain.transactions import PUBLIC_KEY_TYPE, SIGN_MODE_DIRECT, transaction_digest
from verifier.network.convert import decode
from verifier.network.errors import Malformed
from verifier.network.proto import cosmos_pb2
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.signatures import verify_signature

INDEXED_BLOCKS = 1000  # how long a transaction can be found by its hash
_BASE_GAS, _GAS_PER_MESSAGE, _GAS_PER_BYTE = 60_000, 40_000, 10
_GAS_FOR_FEE = 15_000  # its transfer, which a simulation with no fee leaves out
_GAS_FOR_PHASE = 60_000  # the last commit also opens the reveal phase, and the last reveal closes the round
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
    messages: list[tuple[Handler, Message]]
    duty_messages: list[VerifyCommit | ResultReceipt]
    signer: str
    public_key: bytes
    sequence: int
    fee: int
    gas_limit: int
    timeout_height: int


@dataclass(frozen=True)
class Response:
    height: int = 0
    gas_wanted: int = 0
    gas_used: int = 0
    failure: Failed | None = None


class Transactions:
    def __init__(self, chain: Chain, observe: Observer) -> None:
        self.included: dict[bytes, Response] = {}  # by hash
        self.fees: defaultdict[str, list[int]] = defaultdict(list)  # by payer, the oldest first
        self.extra_gas = 0  # what a transaction uses in its block beyond its simulation
        self._chain, self._hub, self._observe = chain, chain.hub, observe
        self._mempool: dict[bytes, Transaction] = {}

    def reset(self) -> None:
        for rows in (self.included, self.fees, self._mempool):
            rows.clear()

    def simulate(self, data: bytes) -> int:
        """The gas that it needs now. As in the SDK, the signature and the fee's floor are not checked."""
        transaction = self._read(data, "simulate")
        self._admit(transaction, signed=False)
        self._plan(transaction)
        return self._gas(transaction)

    def broadcast(self, data: bytes, least_price: Decimal) -> None:
        """The mempool runs no message, so one that it takes can still fail in its block, and pays its fee."""
        transaction, key = self._read(data, "transaction"), digest(data)
        _sdk(key not in self._mempool, "tx already in mempool", key.hex().upper())
        fee, floor = transaction.fee, math.ceil(transaction.gas_limit * least_price)
        _sdk(
            fee >= floor, "insufficient fee", f"insufficient fees; got: {fee}{DENOM} required: {floor}{DENOM}"
        )
        self._admit(transaction)
        self._mempool[key] = transaction
        self._chain.send(partial(self._deliver, key))

    def _deliver(self, key: bytes) -> Effect:
        transaction, failure, chain = self._mempool.pop(key), None, self._chain
        limit, gas = transaction.gas_limit, self._gas(transaction) + self.extra_gas
        try:
            account = self._admit(transaction, in_block=True)
            account.sequence += 1
            account.balance -= transaction.fee
            account.public_key = transaction.public_key
            self.fees[transaction.signer].append(transaction.fee)
            _sdk(gas <= limit, "out of gas", f"gasWanted: {limit}, gasUsed: {gas}")
            self._plan(transaction)()
        except Failed as failed:
            failure = failed.with_traceback(None)
        self.included[key] = Response(chain.height, limit, gas, failure)
        chain.at(chain.height + INDEXED_BLOCKS, partial(self._forget, key))
        return no_effect

    def _forget(self, key: bytes) -> None:
        self.included.pop(key, None)

    def _gas(self, transaction: Transaction) -> int:
        return (
            _BASE_GAS
            + _GAS_PER_MESSAGE * len(transaction.messages)
            + _GAS_PER_BYTE * len(transaction.raw.body_bytes)
            + _GAS_FOR_FEE * bool(transaction.fee)
            + _GAS_FOR_PHASE * sum(map(self._ends_its_phase, transaction.duty_messages))
        )

    def _ends_its_phase(self, message: VerifyCommit | ResultReceipt) -> bool:
        task = self._chain.find(message.task_id)
        if not (round_ := task and task.rounds.get(message.verify_round)):
            return False
        landed = round_.commits if isinstance(message, VerifyCommit) else round_.reveals
        return set(round_.selected) - landed.keys() == {message.verifier_operator_address}

    def _admit(self, transaction: Transaction, *, signed: bool = True, in_block: bool = False) -> Account:
        """Outside a block, the sender's transactions in the mempool count as done."""
        height, chain_id = self._chain.height, self._chain.params.chain_id
        signer, fee, timeout = transaction.signer, transaction.fee, transaction.timeout_height
        late = f"block height: {height}, timeout height: {timeout}"
        _sdk(not timeout or height <= timeout, "tx timeout height", late)
        _sdk(signer in self._hub.accounts, "unknown address", f"account {signer} does not exist")
        account = self._hub.accounts[signer]
        waiting = [] if in_block else [other for other in self._mempool.values() if other.signer == signer]
        balance = account.balance - sum(other.fee for other in waiting)
        short = f"spendable balance {balance}{DENOM} is below {fee}{DENOM}"
        _sdk(balance >= fee, "insufficient funds", short)
        expected = account.sequence + len(waiting)
        mismatch = f"account sequence mismatch, expected {expected}, got {transaction.sequence}"
        _sdk(transaction.sequence == expected, "incorrect account sequence", mismatch)
        if signed:
            document = transaction_digest(transaction.raw, chain_id, account.number)
            valid = verify_signature(transaction.public_key, document, transaction.raw.signatures[0])
            hint = f"please verify account number ({account.number}) and chain-id ({chain_id})"
            _sdk(valid, "unauthorized", f"signature verification failed; {hint}")
        return account

    def _plan(self, transaction: Transaction) -> Effect:
        """All or nothing. Each message is checked against the state before the transaction."""
        effects = []
        for index, (handler, message) in enumerate(transaction.messages):
            try:
                effects.append(handler.rule(self._chain, message))
            except (Refused, Malformed) as refusal:
                log = f"failed to execute message; message index: {index}: {refusal}"
                raise Failed(log, _MODULE_CODE, handler.module) from None
        return all_of(*effects)

    def _read(self, data: bytes, route: str) -> Transaction:
        try:
            transaction = _parse(data)
        except Failed:
            raise
        except (Refused, Malformed, ValueError) as error:
            raise Failed(f"{error}: tx parse error", _SDK_CODES["tx parse error"], "sdk") from None
        for message in transaction.duty_messages:
            self._observe(message, route)
        senders = {getattr(message, handler.signer_field) for handler, message in transaction.messages}
        _sdk(senders == {transaction.signer}, "invalid pubkey", "pubKey does not match signer address")
        return transaction


def _parse(data: bytes) -> Transaction:
    raw = decode(data, cosmos_pb2.TxRaw)
    body, auth = decode(raw.body_bytes, cosmos_pb2.TxBody), decode(raw.auth_info_bytes, cosmos_pb2.AuthInfo)
    known = body.messages and all(packed.type_url in HANDLERS for packed in body.messages)
    _sdk(known, "tx parse error", "unable to resolve the type URL of a message")
    handlers = [HANDLERS[packed.type_url] for packed in body.messages]
    messages = [decode(packed.value, HANDLERS[packed.type_url].kind) for packed in body.messages]
    _sdk(len(auth.signer_infos) == len(raw.signatures) == 1, "unauthorized", "expected one signer")
    info = auth.signer_infos[0]
    _sdk(info.public_key.type_url == PUBLIC_KEY_TYPE, "invalid pubkey", f"expected {PUBLIC_KEY_TYPE}")
    _sdk(info.mode_info.single.mode == SIGN_MODE_DIRECT, "unauthorized", "expected SIGN_MODE_DIRECT")
    public_key = decode(info.public_key.value, cosmos_pb2.PubKey).key
    return Transaction(
        raw=raw,
        messages=list(zip(handlers, messages, strict=True)),
        duty_messages=[inner for inner in map(duty_message, messages) if inner],
        signer=address_of(public_key),
        public_key=public_key,
        sequence=info.sequence,
        fee=sum(read_amount(coin.amount) for coin in auth.fee.amount if coin.denom == DENOM),
        gas_limit=auth.fee.gas_limit,
        timeout_height=body.timeout_height,
    )
