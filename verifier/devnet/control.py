"""The routes by which the commands `devnet fund`, `skip` and `order` reach a running `devnet up`."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from verifier.devnet.chain.rest import read_body, refuse, reply
from verifier.devnet.chain.rules import Refused, demand
from verifier.devnet.chain.spelling import InvalidArgument, Json
from verifier.devnet.chain.state import Round
from verifier.devnet.desk import Desk
from verifier.devnet.kinds import WorkerKind
from verifier.protocol.records import U64, Address, Record, explain

MAX_SKIP_BLOCKS = 100_000
_BLOCKS_AT_ONCE = 200  # between which queries are answered

OnPlaced = Callable[[Round, WorkerKind], None]


class _Command(Record):
    @abstractmethod
    async def run(self, desk: Desk, on_placed: OnPlaced) -> Json: ...


class _Fund(_Command):
    address: Address
    amount: Annotated[int, Field(gt=0, le=10**15)]

    async def run(self, desk: Desk, on_placed: OnPlaced) -> Json:
        desk.net.fund(self.address, self.amount)
        return {"address": self.address, "balance": desk.net.chain.hub.accounts[self.address].balance}


class _Skip(_Command):
    blocks: U64 = 0
    to: U64 = 0
    epochs: U64 = 0

    async def run(self, desk: Desk, on_placed: OnPlaced) -> Json:
        net, hub = desk.net, desk.net.chain.hub
        epoch_start = (hub.epoch + self.epochs) * net.params.epoch_length_blocks
        target = max(net.height + self.blocks, self.to, epoch_start)
        demand(target - net.height <= MAX_SKIP_BLOCKS, f"skip at most {MAX_SKIP_BLOCKS:,} blocks at once")
        while net.height < target:
            net.step(min(_BLOCKS_AT_ONCE, target - net.height))
            await asyncio.sleep(0)
        return {"height": net.height, "epoch": hub.epoch}


class _Order(_Command):
    worker: WorkerKind = WorkerKind.HONEST
    assign: Address | None = None
    hold_until: U64 = 0
    wait: Literal["selected", "closed", "settled"] = "selected"

    async def run(self, desk: Desk, on_placed: OnPlaced) -> Json:
        net = desk.net
        nobody = "no node that may be drawn is listening; start `verifier run` and wait until it is ready"
        demand(self.assign or desk.is_heard, nobody)
        too_late = self.hold_until >= net.height + net.params.commit_window_blocks
        demand(not too_late, f"the peers can wait for less than {net.params.commit_window_blocks} blocks")
        round_ = await desk.place(await desk.answer(self.worker), self.worker, self.assign, self.hold_until)
        task_id, real = round_.facts.task_id, desk.real_verifiers(round_)
        on_placed(round_, self.worker)
        if real and self.wait != "selected":
            await (net.closed if self.wait == "closed" else net.settled)(task_id)
        return {
            "task_id": task_id.hex(),
            "selected": real,
            "commit_deadline": round_.commit_deadline or None,
            "verdict": round_.verdict,
            "conduct": {operator: round_.conduct(operator) for operator in real if round_.closed_height},
            "pay": {operator: round_.pay[operator] for operator in real if operator in round_.pay},
            "height": net.height,
        }


def control_routes(desk: Desk, on_placed: OnPlaced) -> list[Route]:
    def route(name: str, kind: type[_Command]) -> Route:
        async def answer(request: Request) -> Response:
            try:
                return reply(await kind.model_validate(await read_body(request)).run(desk, on_placed))
            except ValidationError as error:
                return refuse(InvalidArgument(explain(error)))
            except Refused as refusal:
                return refuse(refusal)

        return Route(f"/devnet/{name}", answer, methods=["POST"])

    return [route("fund", _Fund), route("skip", _Skip), route("order", _Order)]
