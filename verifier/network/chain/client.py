"""The chain's queries.

None or an empty list means that no endpoint has the row just now, which proves nothing. A stage not
yet reached raises NotYet, and every other failure is Unavailable.
"""

import asyncio
import re
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import httpx
from pydantic import AliasChoices, AliasPath, Field, ValidationError

from verifier.errors import Unavailable
from verifier.network.chain import views
from verifier.network.chain.endpoint import RestRequest
from verifier.network.chain.heights import FIRM_SECONDS, Heights
from verifier.network.chain.rest import Gateway
from verifier.network.errors import Malformed, NotYet
from verifier.network.hedge import together
from verifier.network.http import chain_tls
from verifier.network.identity import Participant
from verifier.protocol.facts import TaskFacts
from verifier.protocol.records import U64, Address, Hash, Items, Record, explain

TASK, HUB, TRANSACTIONS = "/TrueOpen/task/v1", "/TrueOpen/hub/v1", "/cosmos/tx/v1beta1"
HEIGHT_AGE_SECONDS = 0.25
MAX_PAGES, SEARCH_LIMIT = 100, 100
UNBONDING_STATUSES = "1", "2"  # OPEN and MATURE. A name may not parse in a query string

T = TypeVar("T")


class _Page(Record, Generic[T]):
    rows: Items[T] = Field(
        (), validation_alias=AliasChoices("tasks", "reports", "receipts", "models", "members", "entries")
    )
    token: views.Text | None = Field(None, validation_alias=AliasPath("page", "next_page_token"))


class _Pool(Record):
    snapshot_id: Hash


class _Member(Record):
    operator_address: Address


class _Selection(Record):
    selected_task_builders: Items[Address] = ()


class _Descriptor(Record):
    endpoints: Items[views.Endpoint] = ()


class _Earnings(Record):
    claimable_task_fee: views.Amount = 0


class _NodeSettings(Record):
    minimum_gas_price: views.Text = ""


class _Search(Record):
    txs: Items[views.Transaction] = ()
    total: U64 = 0


class _Gas(Record):
    gas_used: U64


class Chain:
    """With no `chain_id`, that of the first endpoint to answer is adopted."""

    def __init__(
        self,
        endpoints: Sequence[str],
        chain_id: str | None = None,
        *,
        ca_file: Path | None = None,
        timeout: float = 5.0,
        firm_seconds: float = FIRM_SECONDS,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._heights = Heights(firm_seconds)
        self._gateway = Gateway(endpoints, chain_id, self._heights, timeout, chain_tls(ca_file), transport)
        self._height_read_at = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._gateway.close()

    def endpoint_problems(self) -> dict[str, str]:
        """Why each endpoint that is being passed over is, by host and port."""
        return self._gateway.problems()

    async def latest_block(self) -> views.Block:
        """The best guess, to sign and to hurry by. It falls when the endpoint behind it recants or fails."""
        block = await self._gateway.latest_block()
        self._height_read_at = time.monotonic()
        return block

    @property
    def firm_block(self) -> views.Block | None:
        """A block that every live endpoint has long since reached, as `latest_block` has seen them."""
        return self._heights.firm

    @property
    def firm_height(self) -> int:
        """The only height to close, delete or store by."""
        return block.height if (block := self.firm_block) else 0

    async def block(self, height: int) -> views.Block | None:
        return next(iter(await self._gateway.blocks_at(height)), None)

    async def has_block(self, height: int, block_hash: bytes) -> bool | None:
        """False for a chain that was reset. None if no endpoint has that height, yet or any longer."""
        hashes = [block.hash for block in await self._gateway.blocks_at(height)]
        return block_hash in hashes if hashes else None

    async def chain_id(self) -> str:
        return self._gateway.chain_id or (await self.latest_block()).chain_id

    async def height(self) -> int:
        """A recent height to sign with. During an outage it is the last one seen, so Builders stay usable."""
        if self._heights.head and time.monotonic() - self._height_read_at > HEIGHT_AGE_SECONDS:
            self._height_read_at = time.monotonic()  # first, so that other callers do not ask as well
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(1):
                    await self.latest_block()
            self._height_read_at = time.monotonic()
        return (self._heights.head or await self.latest_block()).height

    async def task(self, task_id: bytes) -> views.Task | None:
        return await self._query(_task(task_id), views.Task, "task")

    async def infer_receipt(self, task_id: bytes) -> views.InferReceiptState | None:
        return await self._query(_task(task_id, "infer_receipt"), views.InferReceiptState, "receipt")

    async def task_builders(self, task_id: bytes) -> tuple[str, ...]:
        """In the order of a report's bitmap. Empty for a Task that is unknown or pruned."""
        selection = await self._query(_task(task_id, "builders"), _Selection, "selection")
        return selection.selected_task_builders if selection else ()

    async def window(self, task_id: bytes, verify_round: int) -> views.Window | None:
        window = await self._query(_task(task_id, "verifier_window", verify_round), views.Window)
        if window and window.status == "SOURCE_FROZEN":
            raise NotYet("the window has not been drawn yet")
        return window

    async def commit(self, task_id: bytes, verify_round: int, operator: str) -> views.CommitState | None:
        return await self._query(
            _task(task_id, "commit", verify_round, operator), views.CommitState, "commit"
        )

    async def result_receipt(
        self, task_id: bytes, verify_round: int, operator: str
    ) -> views.ResultReceiptState | None:
        path = _task(task_id, "result_receipt", verify_round, operator)
        return await self._query(path, views.ResultReceiptState, "receipt")

    async def verification_round(self, task_id: bytes, verify_round: int) -> views.VerificationRound | None:
        path = _task(task_id, "verification_round", verify_round)
        return await self._query(path, views.VerificationRound, "round")

    async def reports(self, task_id: bytes, verify_round: int) -> list[views.Report]:
        return await self._rows(_task(task_id, "data_unavailable_reports", verify_round), views.Report)

    async def value_evidence(
        self, task_id: bytes, verify_round: int, operator: str
    ) -> list[views.ValueEvidenceReceipt]:
        path = _task(task_id, "verifier_value_evidence", verify_round, operator)
        return await self._rows(path, views.ValueEvidenceReceipt)

    async def budget(self, task_id: bytes) -> views.Budget | None:
        return await self._query(_task(task_id, "budget"), views.Budget, "budget")

    async def settlement(self, task_id: bytes) -> views.Settlement | None:
        return await self._query(_task(task_id, "settlement"), views.Settlement)

    async def active_tasks(self, operator: str) -> list[views.TaskReference]:
        """The operator's open duties as a Verifier."""
        return await self._rows(f"{TASK}/role/{operator}/DUTY_VERIFIER/active_tasks", views.TaskReference)

    async def task_facts(self, task_id: bytes, verify_round: int) -> TaskFacts:
        task, receipt = await together(self.task(task_id), self.infer_receipt(task_id))
        if not isinstance(task, views.Task):
            raise Unavailable(f"the chain has no Task {task_id.hex()}")
        if not task.active:
            raise Unavailable(f"the chain has cleaned up Task {task_id.hex()}, and keeps only its summary")
        core, assignment = task.active.core, task.active.assignment
        if not assignment or not isinstance(receipt, views.InferReceiptState):
            raise NotYet(f"Task {task_id.hex()} has no Worker receipt yet")
        if not assignment.dispatch_ticket_hash:
            raise Malformed(f"Task {task_id.hex()} has no dispatch ticket; the chain speaks an older wire")
        stated = dict(receipt) | dict(assignment) | dict(core)
        renamed = {
            "chain_id": await self.chain_id(),
            "verify_round": verify_round,
            "task_id": task_id,
            "task_hash": core.accepted_task_hash,
            "input_hash": core.accepted_input_hash,
            "worker_address": receipt.winner_worker,
        }
        try:
            return TaskFacts.model_validate(stated | renamed, extra="ignore")
        except ValidationError as error:
            raise Malformed(f"the chain's Task is incomplete: {explain(error)}") from None

    async def task_params(self, task_id: bytes | None = None) -> views.TaskParams:
        """Those that the Task froze. Without one, or where they are not served, those of a new Task."""
        with suppress(Unavailable):
            if task_id and (
                frozen := await self._query(_task(task_id, "params"), views.TaskParams, "params")
            ):
                return frozen
        return _present(await self._query(f"{TASK}/params", views.TaskParams, "params"), "task parameters")

    async def hub_params(self) -> views.HubParams:
        return _present(await self._query(f"{HUB}/params", views.HubParams, "params"), "hub parameters")

    async def layouts(self) -> tuple[views.ParamsLayout, views.ParamsLayout]:
        """Of the Task module's parameters and the hub's, as any release of the wire has them."""
        task, hub = await together(
            *(self._query(f"{root}/params", views.ParamsLayout) for root in (TASK, HUB))
        )
        return _present(task, "task parameters"), _present(hub, "hub parameters")

    async def service_key(
        self, operator: str, participant: Participant = Participant.CORTEX
    ) -> views.ServiceKey | None:
        path = f"{HUB}/current_service_key/PARTICIPANT_TYPE_{participant.name}/{operator}"
        return await self._query(path, views.ServiceKey, "binding")

    async def builder_endpoints(self, operator: str) -> tuple[views.Endpoint, ...]:
        path = f"{HUB}/service_descriptor/PARTICIPANT_TYPE_BUILDER/{operator}"
        descriptor = await self._query(path, _Descriptor, "descriptor")
        return descriptor.endpoints if descriptor else ()

    async def builder_set(self) -> tuple[str, ...]:
        """The Builders in office, as of the last block that the application is sure to have."""
        path = f"{HUB}/builder_set/by_height/{max(await self.height() - 1, 1)}"
        found = await self._query(path, views.BuilderSet, "set")
        return found.active_builders if found else ()

    async def profile(self, model_id: bytes, version: int) -> views.ProfileState | None:
        """Its `.profile` is the protocol's Profile."""
        return await self._query(f"{HUB}/profile/0x{model_id.hex()}/{version}", views.ProfileState, "profile")

    async def model(self, model_id: bytes) -> views.Model | None:
        return await self._query(f"{HUB}/model/0x{model_id.hex()}", views.Model, "model")

    async def models(self) -> list[views.Model]:
        return await self._rows(f"{HUB}/models", views.Model)

    async def candidates(self) -> list[str]:
        """The operators that a Task recorded now can draw."""
        if not (pool := await self._query(f"{HUB}/candidate_pool/current", _Pool, "snapshot")):
            return []
        members = await self._rows(
            f"{HUB}/candidate_pool/snapshot/0x{pool.snapshot_id.hex()}/members", _Member
        )
        return [member.operator_address for member in members]

    async def model_support(self, operator: str, model_id: bytes) -> views.ModelSupport | None:
        path = f"{HUB}/model_support/{operator}/0x{model_id.hex()}"
        return await self._query(path, views.ModelSupport, "support")

    async def model_capability(self, operator: str, model_id: bytes) -> views.ModelCapability | None:
        path = f"{HUB}/model_capability/{operator}/0x{model_id.hex()}"
        return await self._query(path, views.ModelCapability, "capability")

    async def has_confirmed_support(self, operator: str, epoch: int) -> bool:
        return await self._query(f"{HUB}/daily_support/{operator}/{epoch}", Record, "support") is not None

    async def bond(self, operator: str) -> views.Bond | None:
        return await self._query(f"{HUB}/service_bond/{operator}", views.Bond, "bond")

    async def unbondings(self, operator: str) -> list[views.Unbonding]:
        """Those not yet withdrawn, soonest first."""
        path = f"{HUB}/service_unbondings/{operator}"
        entries: dict[bytes, views.Unbonding] = {}
        for status in UNBONDING_STATUSES:  # in this order, an entry that matures meanwhile is not missed
            rows = await self._rows(path, views.Unbonding, {"status": status})
            entries |= {row.unbonding_id: row for row in rows}
        return sorted(entries.values(), key=lambda entry: entry.mature_height)

    async def earnings(self, address: str) -> int:
        """What can be claimed."""
        row = await self._query(f"{HUB}/earnings/{address}", _Earnings, "earnings")
        return row.claimable_task_fee if row else 0

    async def cortex_node(self, operator: str) -> views.CortexNode | None:
        return await self._query(f"{HUB}/cortex_node/{operator}", views.CortexNode, "node")

    async def account(self, address: str) -> views.Account | None:
        return await self._query(f"/cosmos/auth/v1beta1/accounts/{address}", views.Account, "account")

    async def balance(self, address: str, denom: str) -> int:
        path = f"/cosmos/bank/v1beta1/balances/{address}/by_denom"
        coin = await self._query(path, views.Coin, "balance", params={"denom": denom})
        return coin.amount if coin else 0

    async def minimum_gas_price(self, denom: str) -> Fraction:
        """Each node's own setting, such as "0.005uusdc". One with no price for `denom` gives 0."""
        settings = _present(await self._query("/cosmos/base/node/v1beta1/config", _NodeSettings), "settings")
        price = re.search(
            rf"(?:^|,)(\d{{1,20}}(?:\.\d{{1,20}})?){re.escape(denom)}(?:,|$)", settings.minimum_gas_price
        )
        return Fraction(price[1] if price else 0)

    async def fees_paid(self, address: str, denom: str) -> tuple[int, bool]:
        """By the endpoint's index of transactions, newest first, and whether all in it were counted."""
        paid, counted = 0, 0
        for page in range(1, MAX_PAGES + 1):
            found = await self._search(f"tx.fee_payer='{address}'", page, SEARCH_LIMIT)
            paid += sum(coin.amount for row in found.txs for coin in row.fee if coin.denom == denom)
            counted += len(found.txs)
            if counted >= found.total or not found.txs:
                return paid, True
        return paid, False

    async def last_received_task(self) -> bytes | None:
        """The Task of the latest Worker's receipt in the endpoint's index of transactions."""
        found = await self._search("message.action='/task.v1.MsgSubmitInferReceipt'", 1, 1)
        return next(
            (message.task_id for row in found.txs for message in row.messages if message.task_id), None
        )

    async def simulate(self, transaction: bytes) -> int:
        """The gas that it uses."""
        request = RestRequest(f"{TRANSACTIONS}/simulate", post={"tx_bytes": b64encode(transaction).decode()})
        return _present((await self._gateway.query(request, _Gas, "gas_info")).value, "simulation").gas_used

    async def broadcast(self, transaction: bytes) -> views.TransactionResult:
        """To every endpoint, since one may take it and pass it on to nobody. Success is not yet a block."""
        body = {"tx_bytes": b64encode(transaction).decode(), "mode": "BROADCAST_MODE_SYNC"}
        reply = await self._gateway.query(
            RestRequest(f"{TRANSACTIONS}/txs", post=body),
            views.TransactionResult,
            "tx_response",
            is_conclusive=lambda result: result.is_accepted,
            everywhere=True,
        )
        return _present(reply.value, "broadcast result")

    async def transaction(self, transaction_hash: bytes) -> views.TransactionResult | None:
        path = f"{TRANSACTIONS}/txs/{transaction_hash.hex().upper()}"
        return await self._query(path, views.TransactionResult, "tx_response")

    async def _search(self, query: str, page: int, limit: int) -> _Search:
        params = {"query": query, "order_by": "ORDER_BY_DESC", "page": str(page), "limit": str(limit)}
        return _present(await self._query(f"{TRANSACTIONS}/txs", _Search, params=params), "index")

    async def _query(
        self, path: str, kind: type[T], *keys: str, params: Mapping[str, str] | None = None
    ) -> T | None:
        return (await self._gateway.query(RestRequest(path, params), kind, *keys)).value

    async def _rows(self, path: str, kind: type[T], params: Mapping[str, str] | None = None) -> list[T]:
        """The chain takes a page's token only at the height that the first page was read at."""
        pages: Any = _Page
        rows: list[T] = []
        request = RestRequest(path, params)
        for _ in range(MAX_PAGES):
            reply = await self._gateway.query(request, pages[kind], is_conclusive=lambda page: page.rows)
            if not (page := reply.value):
                if rows:
                    raise Unavailable("no endpoint has the rest of the chain's list")
                return []
            rows += page.rows
            if not page.token:
                return rows
            following = {**(params or {}), "page.page_token": page.token}
            request = RestRequest(path, following, height=request.height or reply.height)
        raise Malformed(f"the chain's list goes on past {MAX_PAGES} pages")


def _task(task_id: bytes, *rest: object) -> str:
    return "/".join((f"{TASK}/task/0x{task_id.hex()}", *map(str, rest)))


def _present(value: T | None, name: str) -> T:
    if value is None:
        raise Unavailable(f"the endpoint has no {name}; is it a TrueOpen node?")
    return value
