"""The chain's queries. A row that does not exist is None; a stage not yet reached raises NotYet."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Self, TypeVar

import httpx
from pydantic import AliasPath, Field, ValidationError

from verifier.errors import Unavailable
from verifier.network.chain import views
from verifier.network.chain.rest import BLOCKS, Gateway
from verifier.network.errors import Malformed, NotYet
from verifier.network.hedge import together
from verifier.network.identity import Participant
from verifier.protocol.facts import TaskFacts
from verifier.protocol.records import U64, Address, Items, Record, explain

TASK, HUB, TRANSACTIONS = "/TrueOpen/task/v1", "/TrueOpen/hub/v1", "/cosmos/tx/v1beta1"
HEIGHT_AGE_SECONDS = 0.25
MAX_PAGES = 100

T = TypeVar("T")


class _Page(Record):
    tasks: Items[views.TaskReference] = ()
    reports: Items[views.Report] = ()
    token: views.Text | None = Field(None, validation_alias=AliasPath("page", "next_page_token"))


class _Selection(Record):
    selected_task_builders: Items[Address] = ()


class _Descriptor(Record):
    endpoints: Items[views.Endpoint] = ()


class _Coin(Record):
    amount: views.Amount


class _Gas(Record):
    gas_used: U64


class Chain:
    """With no `chain_id`, that of the first endpoint to answer is adopted."""

    def __init__(
        self,
        endpoints: Sequence[str],
        chain_id: str | None = None,
        *,
        timeout: float = 5.0,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._gateway = Gateway(endpoints, chain_id, timeout, transport)
        self._query = self._gateway.query
        self._height_read_at = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._gateway.close()

    async def latest_block(self) -> views.Block:
        block = await self._gateway.latest_block()
        self._height_read_at = time.monotonic()
        return block

    async def block(self, height: int) -> views.Block | None:
        return await self._query(f"{BLOCKS}/{height}", views.Block, "block", "header")

    async def chain_id(self) -> str:
        return self._gateway.chain_id or (await self.latest_block()).chain_id

    async def height(self) -> int:
        """A recent height to sign with. During an outage it is the last one seen, so Builders stay usable."""
        if self._gateway.head and time.monotonic() - self._height_read_at > HEIGHT_AGE_SECONDS:
            self._height_read_at = time.monotonic()  # first, so that other callers do not ask as well
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(1):
                    await self.latest_block()
            self._height_read_at = time.monotonic()
        return (self._gateway.head or await self.latest_block()).height

    async def task(self, task_id: bytes) -> views.Task | None:
        return await self._query(_task(task_id), views.Task, "task")

    async def task_stage(self, task_id: bytes) -> views.TaskStage | None:
        return await self._query(_task(task_id, "stage"), views.TaskStage, "stage")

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
        pages = await self._pages(_task(task_id, "data_unavailable_reports", verify_round))
        return [report for page in pages for report in page.reports]

    async def active_tasks(self, operator: str) -> list[views.TaskReference]:
        """The operator's open duties as a Verifier."""
        pages = await self._pages(f"{TASK}/role/{operator}/DUTY_VERIFIER/active_tasks")
        return [task for page in pages for task in page.tasks]

    async def task_facts(self, task_id: bytes, verify_round: int) -> TaskFacts:
        task, receipt = await together(self.task(task_id), self.infer_receipt(task_id))
        if not isinstance(task, views.Task):
            raise Unavailable(f"the chain has no Task {task_id.hex()}")
        if not task.active:
            raise Unavailable(f"the chain has cleaned up Task {task_id.hex()}, and keeps only its summary")
        core, assignment = task.active.core, task.active.assignment
        if not assignment or not isinstance(receipt, views.InferReceiptState):
            raise NotYet(f"Task {task_id.hex()} has no Worker receipt yet")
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

    async def task_params(self) -> views.TaskParams:
        return _present(await self._query(f"{TASK}/params", views.TaskParams, "params"), "task parameters")

    async def hub_params(self) -> views.HubParams:
        return _present(await self._query(f"{HUB}/params", views.HubParams, "params"), "hub parameters")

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
        return await self._query(f"{HUB}/profile/{model_id.hex()}/{version}", views.ProfileState, "profile")

    async def model(self, model_id: bytes) -> views.Model | None:
        return await self._query(f"{HUB}/model/{model_id.hex()}", views.Model, "model")

    async def model_support(self, operator: str, model_id: bytes) -> views.ModelSupport | None:
        path = f"{HUB}/model_support/{operator}/{model_id.hex()}"
        return await self._query(path, views.ModelSupport, "support")

    async def model_capability(self, operator: str, model_id: bytes) -> views.ModelCapability | None:
        path = f"{HUB}/model_capability/{operator}/{model_id.hex()}"
        return await self._query(path, views.ModelCapability, "capability")

    async def has_confirmed_support(self, operator: str, epoch: int) -> bool:
        return await self._query(f"{HUB}/daily_support/{operator}/{epoch}", Record, "support") is not None

    async def bond(self, operator: str) -> views.Bond | None:
        return await self._query(f"{HUB}/service_bond/{operator}", views.Bond, "bond")

    async def cortex_node(self, operator: str) -> views.CortexNode | None:
        return await self._query(f"{HUB}/cortex_node/{operator}", views.CortexNode, "node")

    async def account(self, address: str) -> views.Account | None:
        return await self._query(f"/cosmos/auth/v1beta1/accounts/{address}", views.Account, "account")

    async def balance(self, address: str, denom: str) -> int:
        path = f"/cosmos/bank/v1beta1/balances/{address}/by_denom"
        coin = await self._query(path, _Coin, "balance", params={"denom": denom})
        return coin.amount if coin else 0

    async def simulate(self, transaction: bytes) -> int:
        """The gas that it uses."""
        body = {"tx_bytes": b64encode(transaction).decode()}
        gas = await self._query(f"{TRANSACTIONS}/simulate", _Gas, "gas_info", post=body)
        return _present(gas, "simulation").gas_used

    async def broadcast(self, transaction: bytes) -> views.TransactionResult:
        """Code 0 means only that the mempool took it."""
        body = {"tx_bytes": b64encode(transaction).decode(), "mode": "BROADCAST_MODE_SYNC"}
        result = await self._query(f"{TRANSACTIONS}/txs", views.TransactionResult, "tx_response", post=body)
        return _present(result, "broadcast result")

    async def transaction(self, transaction_hash: bytes) -> views.TransactionResult | None:
        path = f"{TRANSACTIONS}/txs/{transaction_hash.hex().upper()}"
        return await self._query(path, views.TransactionResult, "tx_response")

    async def _pages(self, path: str) -> list[_Page]:
        pages: list[_Page] = []
        params = None
        while len(pages) < MAX_PAGES:
            pages.append(await self._query(path, _Page, params=params) or _Page())
            if not (token := pages[-1].token):
                return pages
            params = {"page.page_token": token}
        raise Malformed(f"the chain's list goes on past {MAX_PAGES} pages")


def _task(task_id: bytes, *rest: object) -> str:
    return "/".join((f"{TASK}/task/{task_id.hex()}", *map(str, rest)))


def _present(value: T | None, name: str) -> T:
    if value is None:
        raise Unavailable(f"the endpoint has no {name}; is it a TrueOpen node?")
    return value
