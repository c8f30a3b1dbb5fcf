"""One queue for an account's transactions, since they all share its sequence number."""

import asyncio
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from google.protobuf.message import Message

from verifier.errors import Unavailable
from verifier.network.chain import transactions
from verifier.network.chain.client import Chain
from verifier.network.chain.views import Account, HubParams, TransactionResult
from verifier.network.errors import TransactionRejected, quote
from verifier.network.identity import Identity
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.signatures import SigningKey

# A transaction that is stuck holds back all later ones until it times out, so its life is kept short.
LIFETIME_BLOCKS = 5
TURN_SECONDS = 8.0
GAS_MARGIN, FALLBACK_GAS, MAX_GAS = Fraction(3, 2), 300_000, 5_000_000
ALREADY_IN_MEMPOOL = 19  # the SDK's error code
SEQUENCE_MISMATCH = re.compile(
    r"account sequence mismatch(?:, expected (\d{1,19}))?|incorrect account sequence"
)


@dataclass(frozen=True)
class Sent:
    """In the mempool. It is in a block by `timeout_height`, or never."""

    encoded: bytes = field(repr=False)
    timeout_height: int
    fee: int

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
        gas_price: float | None = None,  # by default the chain's least
        lifetime_blocks: int = LIFETIME_BLOCKS,
    ) -> None:
        self._chain = chain
        self._key = key
        self._gas_price = gas_price
        self._lifetime_blocks = lifetime_blocks
        self._turn = asyncio.Lock()
        self._params: HubParams | None = None
        self._account: Account | None = None  # with the sequence that follows our pending transactions
        self._pending: dict[bytes, Sent] = {}  # by message

    async def commit(self, commit: VerifyCommit) -> Sent:
        return await self.send(transactions.commit_message(commit, self._key.address), commit.expiry_height)

    async def reveal(self, receipt: ResultReceipt) -> Sent:
        return await self.send(transactions.reveal_message(receipt, self._key.address), receipt.expiry_height)

    async def report(self, task_id: bytes, verify_round: int, bitmap: bytes, deadline: int) -> Sent:
        message = transactions.report_message(task_id, verify_round, bitmap, self._key.address)
        return await self.send(message, deadline)

    async def confirm_support(self, identity: Identity, models: Iterable[bytes]) -> Sent:
        """For the epoch of the next block, which must still be current on inclusion."""
        length = (await self._hub_params()).epoch_length_blocks
        epoch = (await self._chain.height() + 1) // length
        last = (epoch + 1) * length - 1
        return await self.send(transactions.support_message(identity, epoch, models, last), last)

    async def send(self, message: Message, deadline: int | None = None) -> Sent:
        """Returns once the mempool has it. `deadline` is the last height at which it is of use."""
        async with self._turn:
            try:
                async with asyncio.timeout(TURN_SECONDS):
                    return await self._send(message, deadline)
            except TimeoutError:
                raise Unavailable("the chain did not take the transaction in time") from None

    async def included(self, sent: Sent, poll_seconds: float = 0.5) -> int:
        """The height of its block. This waits as long as the chain does."""
        while True:
            height = (await self._chain.latest_block()).height
            if result := await self._chain.transaction(sent.hash):
                _require_success(result)
                return result.height
            # The index of transactions can be a block behind.
            if height > sent.timeout_height + 1:
                raise Unavailable(f"the transaction was in no block by height {sent.timeout_height}")
            await asyncio.sleep(poll_seconds)

    async def fee(self, gas: int = FALLBACK_GAS) -> int:
        """By default a generous figure for one transaction, to compare a balance with."""
        params = await self._hub_params()
        least = Fraction(params.min_fee_per_gas_numerator, params.min_fee_per_gas_denominator)
        return math.ceil(gas * (least if self._gas_price is None else Fraction(str(self._gas_price))))

    async def estimate(self, message: Message) -> int:
        """The fee that sending it would cost. Raises TransactionRejected if the chain would refuse it."""
        return await self.fee(await self._gas(message, await self._read_account()))

    async def _send(self, message: Message, deadline: int | None) -> Sent:
        height = await self._chain.height()
        if deadline is not None and height >= deadline:
            raise TransactionRejected(f"the deadline of height {deadline} has passed")
        self._pending = {name: sent for name, sent in self._pending.items() if height < sent.timeout_height}
        name = digest(transactions.pack(message).SerializeToString())
        if (earlier := self._pending.get(name)) and await self._is_alive(earlier):
            return earlier
        account = self._account if self._pending and self._account else await self._read_account()
        for tries_left in (2, 1, 0):
            try:
                sent = await self._broadcast(message, account, deadline)
                break
            except TransactionRejected as error:
                if not (mismatch := SEQUENCE_MISMATCH.search(str(error))) or not tries_left:
                    raise
                # Only the error knows of the mempool's transactions; the account counts those in blocks.
                account = (
                    account.replace(sequence=int(mismatch[1])) if mismatch[1] else await self._read_account()
                )
        self._account = account.replace(sequence=account.sequence + 1)
        self._pending[name] = sent
        return sent

    async def _outcome(self, sent: Sent) -> TransactionResult | None:
        try:
            return await self._chain.transaction(sent.hash)
        except Unavailable:
            return None  # the endpoint may keep no index of transactions

    async def _is_alive(self, sent: Sent) -> bool:
        if result := await self._outcome(sent):
            return not result.code
        return (await self._chain.broadcast(sent.encoded)).code in (0, ALREADY_IN_MEMPOOL)

    async def _broadcast(self, message: Message, account: Account, deadline: int | None) -> Sent:
        gas = await self._gas(message, account)
        fee = await self.fee(gas)
        last = await self._chain.height() + self._lifetime_blocks
        last = min(last, deadline or last)
        sent = Sent(await self._sign(message, account, gas, fee, last), last, fee)
        result = await self._chain.broadcast(sent.encoded)
        if result.code not in (0, ALREADY_IN_MEMPOOL):
            # A slower endpoint may have passed it on already. Signing it anew would then run it twice.
            _require_success(await self._outcome(sent) or result)
        return sent

    async def _gas(self, message: Message, account: Account) -> int:
        """A simulation that is not offered, or that objects to having no fee, must not stop a rescue."""
        try:
            used = await self._chain.simulate(await self._sign(message, account, 0, 0, 0))
        except Unavailable as error:
            if isinstance(error, TransactionRejected) and not re.search(r"\bfees?\b", str(error)):
                raise
            return FALLBACK_GAS
        if used > MAX_GAS:
            raise TransactionRejected(f"the transaction would use {used:,} gas; the limit is {MAX_GAS:,}")
        return math.ceil(used * GAS_MARGIN) or FALLBACK_GAS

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


def _require_success(result: TransactionResult) -> None:
    if result.code:
        cause = f"{quote(result.codespace)} code {result.code}: {quote(result.raw_log)}"
        raise TransactionRejected(f"the chain refused the transaction with {cause}")
