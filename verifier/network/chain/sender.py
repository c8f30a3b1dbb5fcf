"""One queue for an account's transactions, since they all share its sequence number."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from google.protobuf.message import Message

from verifier.errors import Unavailable
from verifier.network.chain import transactions
from verifier.network.chain.client import Chain
from verifier.network.chain.fees import FALLBACK_GAS, Fees
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.chain.views import Account, HubParams, TransactionResult
from verifier.network.errors import TransactionRejected, quote
from verifier.network.identity import Identity
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.signatures import SigningKey

# A transaction that is stuck holds back all later ones until it times out, so its life is kept short.
# It doubles after a loss, since an endpoint that lags takes what has timed out for the validators.
LIFETIME_BLOCKS, MAX_LIFETIME_BLOCKS = 5, 160
TURN_SECONDS = 8.0
TRIES = 6
MEMORY_BLOCKS, MAX_HEIGHT = 100, 2**63 - 1
OUT_OF_GAS, INSUFFICIENT_FEE, TIMED_OUT = 11, 13, 30  # the SDK's error codes
SEQUENCE_MISMATCH = re.compile(
    r"account sequence mismatch(?:, expected (\d{1,19}))?|incorrect account sequence"
)


@dataclass(frozen=True)
class Sent:
    """In the mempool. It is in a block by `timeout_height`, or never."""

    encoded: bytes = field(repr=False)
    timeout_height: int
    lifetime_blocks: int
    fee: int
    gas: int
    sequence: int
    kind: str  # of its message

    @property
    def hash(self) -> bytes:
        return digest(self.encoded)


class Sender:
    """Sending a message again while it is pending repeats the same transaction, and costs no second fee."""

    def __init__(
        self,
        chain: Chain,
        key: SigningKey,
        *,
        gas_price: float | None = None,  # by default the endpoint's least
        lifetime_blocks: int = LIFETIME_BLOCKS,
    ) -> None:
        self._chain = chain
        self._key = key
        self._fees = Fees(chain, gas_price)
        self._lifetime_blocks = lifetime_blocks
        self._turn = asyncio.Lock()
        self._params: HubParams | None = None
        self._account: Account | None = None  # with the sequence that follows our pending transactions
        self._pending: dict[bytes, Sent] = {}  # by message

    async def commit(self, commit: VerifyCommit) -> Sent:
        message = transactions.commit_message(commit, self._key.address)
        return await self.send(message, commit.expiry_height, is_idempotent=True)

    async def reveal(self, receipt: ResultReceipt) -> Sent:
        message = transactions.reveal_message(receipt, self._key.address)
        return await self.send(message, receipt.expiry_height, is_idempotent=True)

    async def report(
        self, task_id: bytes, verify_round: int, bitmap: bytes, deadline: int, invalid: bool = False
    ) -> Sent:
        message = transactions.report_message(
            task_id, verify_round, bitmap, self._key.address, invalid=invalid
        )
        return await self.send(message, deadline, is_idempotent=True)

    async def support_confirmation(self, identity: Identity, models: Iterable[bytes]) -> SupportConfirmation:
        """For the epoch of the next block. The same models give the same bytes all through it."""
        hub = await self._hub_params()
        epoch = hub.epoch_of(await self._chain.height() + 1)
        return SupportConfirmation(
            chain_id=identity.chain_id,
            epoch_index=epoch,
            operator_address=identity.operator,
            supported_models=tuple(sorted(set(models))),
            service_authorization_nonce=identity.nonce,
            expiry_height=hub.start_of(epoch + 1) - 1,
        ).signed_with(identity.key)

    async def confirm_support(self, identity: Identity, models: Iterable[bytes]) -> Sent:
        confirmation = await self.support_confirmation(identity, models)
        message = transactions.support_message(confirmation, self._key.address)
        return await self.send(message, confirmation.expiry_height, is_idempotent=True)

    async def send(
        self, message: Message, deadline: int | None = None, *, is_idempotent: bool = False
    ) -> Sent:
        """Returns once the mempool has it. `deadline` is the last height at which it is of use.

        Unless running twice is harmless, it leaves under one sequence number only. One endpoint's refusal
        does not show that no other took it, and a mismatch may then be with that very transaction.
        """
        async with self._turn:
            try:
                async with asyncio.timeout(TURN_SECONDS):
                    return await self._send(message, deadline, is_idempotent)
            except TimeoutError:
                raise Unavailable("the chain did not take the transaction in time") from None

    async def included(self, sent: Sent, poll_seconds: float = 0.5) -> int:
        """The height of its block. This waits as long as the chain does, and through an outage."""
        while True:
            with suppress(Unavailable):
                await self._chain.latest_block()
            if result := await self._outcome(sent):
                _require_success(result)
                return result.height
            if self._chain.firm_height > sent.timeout_height:
                raise Unavailable(
                    f"no endpoint shows the transaction in a block, and it expired at height "
                    f"{sent.timeout_height}; see `verifier operator status` before you send it again, "
                    "with a higher --gas-price if the validators ask for more than the endpoint does"
                )
            await asyncio.sleep(poll_seconds)

    async def fee(self, gas: int = FALLBACK_GAS) -> int:
        """By default a generous figure for one transaction, to compare a balance with."""
        return await self._fees.of(gas, (await self._hub_params()).business_denom)

    async def price_problem(self) -> str | None:
        """Why the endpoint would refuse every fee of ours."""
        return await self._fees.problem((await self._hub_params()).business_denom)

    async def estimate(self, message: Message) -> int:
        """The fee that sending it would cost. Raises TransactionRejected if the chain would refuse it."""
        return await self.fee(await self._gas(message, await self._read_account()))

    async def _send(self, message: Message, deadline: int | None, is_idempotent: bool) -> Sent:
        name = digest(transactions.pack(message).SerializeToString())
        height, lifetime = await self._chain.height(), self._lifetime_blocks
        if earlier := self._pending.get(name):
            if (fate := await self._fate(earlier, height)) == "alive":
                return earlier
            del self._pending[name]
            lifetime = min(earlier.lifetime_blocks * (2 if fate == "lost" else 1), MAX_LIFETIME_BLOCKS)
        self._forget_old(height)
        is_waiting = any(height < sent.timeout_height for sent in self._pending.values())
        account = self._account if is_waiting and self._account else await self._read_account()
        last, may_renumber = min(height + lifetime, deadline or MAX_HEIGHT), True
        for tries_left in reversed(range(TRIES)):
            try:
                gas = await self._gas(message, account)
                fee = await self.fee(gas)
                encoded = await self._sign(message, account, gas, fee, last)
                sent = Sent(encoded, last, lifetime, fee, gas, account.sequence, _kind(message))
                may_renumber = is_idempotent
                result = await self._broadcast(sent)
                if tries_left and result.is_sdk(TIMED_OUT) and deadline and last < deadline:
                    last = deadline  # our height is too low, and the chain alone says what has passed
                elif not (tries_left and self._learn(sent, result)):
                    _require_success(result)
                    break
            except TransactionRejected as error:
                if not (tries_left and may_renumber and (mismatch := SEQUENCE_MISMATCH.search(str(error)))):
                    raise
                # Only the error knows of the mempool's transactions; the account counts those in blocks.
                account = (
                    account.replace(sequence=int(mismatch[1])) if mismatch[1] else await self._read_account()
                )
        self._account = account.replace(sequence=account.sequence + 1)
        self._pending[name] = sent
        return sent

    def _forget_old(self, height: int) -> None:
        """A transaction is kept past its timeout, so that a repeat of its message learns from its fate."""
        oldest = height - MEMORY_BLOCKS
        self._pending = {name: sent for name, sent in self._pending.items() if sent.timeout_height > oldest}

    def _learn(self, sent: Sent, result: TransactionResult) -> bool:
        """Whether another try, with what this refusal has taught, may pass."""
        if result.is_sdk(OUT_OF_GAS):
            self._fees.ran_out(sent.kind, sent.gas)
        elif result.is_sdk(INSUFFICIENT_FEE):
            self._fees.raise_price(sent.fee, sent.gas)
        else:
            return False
        return not result.height  # one that failed in a block has used up its sequence

    async def _outcome(self, sent: Sent) -> TransactionResult | None:
        try:
            result = await self._chain.transaction(sent.hash)
        except Unavailable:
            return None  # the endpoint may keep no index of transactions
        if result:
            self._learn(sent, result)
        return result

    async def _fate(self, sent: Sent, height: int) -> Literal["alive", "failed", "lost"]:
        if result := await self._outcome(sent):
            return "alive" if not result.code and height < sent.timeout_height else "failed"
        if height < sent.timeout_height:
            return "alive" if (await self._chain.broadcast(sent.encoded)).is_accepted else "failed"
        if (await self._read_account()).sequence > sent.sequence:
            self._fees.ran_out(sent.kind, sent.gas)  # it ran and did not help, and no index says why
            return "failed"
        self._fees.raise_price(sent.fee, sent.gas)
        return "lost"

    async def _broadcast(self, sent: Sent) -> TransactionResult:
        result = await self._chain.broadcast(sent.encoded)
        # A faster endpoint may have passed it on already. Signing it anew would then run it twice.
        return result if result.is_accepted else await self._outcome(sent) or result

    async def _gas(self, message: Message, account: Account) -> int:
        """A simulation that is not offered, or that objects to having no fee, must not stop a rescue."""
        try:
            used = await self._chain.simulate(await self._sign(message, account, 0, 0, 0))
        except Unavailable as error:
            if isinstance(error, TransactionRejected) and not re.search(r"\bfees?\b", str(error)):
                raise
            used = None
        return self._fees.gas_limit(_kind(message), used)

    async def _sign(
        self, message: Message, account: Account, gas: int, fee: int, timeout_height: int
    ) -> bytes:
        return transactions.sign_transaction(
            self._key,
            [transactions.pack(message)],
            chain_id=await self._chain.chain_id(),
            account_number=account.account_number,
            sequence=account.sequence,
            gas=gas,
            fee=fee,
            denom=(await self._hub_params()).business_denom,
            timeout_height=timeout_height,
        )

    async def _read_account(self) -> Account:
        if account := await self._chain.account(self._key.address):
            return account
        denom = quote((await self._hub_params()).business_denom)
        raise TransactionRejected(
            f"the account {self._key.address} does not exist; send it some {denom} first"
        )

    async def _hub_params(self) -> HubParams:
        self._params = self._params or await self._chain.hub_params()
        return self._params


def _kind(message: Message) -> str:
    return message.DESCRIPTOR.full_name


def _require_success(result: TransactionResult) -> None:
    if not result.is_accepted:
        cause = f"{quote(result.codespace)} code {result.code}: {quote(result.raw_log)}"
        raise TransactionRejected(f"the chain refused the transaction with {cause}")
