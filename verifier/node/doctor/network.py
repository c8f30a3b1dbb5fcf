"""The chain and the Builders: whether they answer, and whether they speak our wire."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from itertools import pairwise
from statistics import median_low

from verifier.errors import Unavailable, VerifierError
from verifier.network.builders.builder import Builder
from verifier.network.builders.candidacy import try_binding
from verifier.network.builders.directory import Builders
from verifier.network.chain.client import Chain
from verifier.network.chain.compatibility import WIRE, parse_views, recent_task, wire_of
from verifier.network.chain.views import Block
from verifier.network.errors import Malformed
from verifier.node.clock import MAX_LAG_SECONDS
from verifier.node.doctor.finding import Finding, Status, failed, judged, passed, skipped
from verifier.node.doctor.state import State
from verifier.node.fitness.history import ChainWasReset, check_history
from verifier.node.settings import Settings

_APART_BLOCKS, _RATE_BLOCKS, _BIND_SECONDS = 5, 21, 10
_WIRE_FIXES = {
    "older": f"This release speaks {WIRE} alone. Check chain.endpoints, or wait for the network's upgrade.",
    "newer": "Upgrade verifier before you run it: a duty that it cannot read is a jailing.",
}


async def examine_endpoints(settings: Settings, head: Block | None) -> AsyncIterator[Finding]:
    """Each by itself, against the block that all of them together lead us to believe."""
    for number, url in enumerate(settings.chain.endpoints, 1):
        name = f"chain-{number}"
        try:
            async with Chain([url], settings.chain.id, ca_file=settings.chain.ca_file) as chain:
                block = await chain.latest_block()
        except VerifierError as error:
            yield failed(name, error, "Correct this endpoint, or chain.id.", Status.WARN)
            continue
        if head and (behind := head.height - block.height) > _APART_BLOCKS:
            yield failed(name, f"{behind:,} blocks behind", "Let it sync, or replace it.", Status.WARN)
        elif head and -behind > _APART_BLOCKS + 100 * (time.time() - head.time.timestamp()):
            detail = f"it claims block {block.height:,}, which the chain cannot have reached"
            yield failed(name, detail, "Replace it.", Status.WARN)


def examine_head(head: Block, seen_at: float) -> list[Finding]:
    age = seen_at - head.time.timestamp()
    stalled = "The chain has stalled, the endpoint is syncing, or this host's clock is ahead."
    skew = f"{abs(age):.1f} s {'behind' if age < 0 else 'after'} the latest block's time"
    return [
        judged("chain", age < MAX_LAG_SECONDS, f"block {head.height}, {max(age, 0):.1f} s old", stalled),
        judged("clock", abs(age) < MAX_LAG_SECONDS, skew, "Turn on NTP: `timedatectl set-ntp true`."),
    ]


async def measure_block_seconds(chain: Chain) -> float | None:
    """The median of the last few gaps, as the node's own clock takes it."""
    head = (await chain.latest_block()).height
    blocks = await asyncio.gather(*map(chain.block, range(max(2, head - _RATE_BLOCKS), head + 1)))
    gaps = [(later.time - one.time).total_seconds() for one, later in pairwise(blocks) if one and later]
    return max(median_low(gaps), 0.01) if gaps else None


async def examine_wire(chain: Chain) -> Finding:
    wire = await wire_of(chain)
    if wire.age == "same":
        return passed("wire", wire.reason)
    return failed(
        "wire", f"the chain speaks a wire {wire.age} than {WIRE}: {wire.reason}", _WIRE_FIXES[wire.age]
    )


async def examine_history(chain: Chain, state: State) -> list[Finding]:
    try:
        doubt = await check_history(chain, state.meta)
    except ChainWasReset as error:
        return [failed("history", error, "Keep the old folder for its receipts.")]
    fix = "Let the endpoints sync. After a reset, give the new chain a state_dir of its own."
    return [failed("history", doubt, fix)] if doubt else []


async def examine_task(chain: Chain, state: State) -> Finding:
    try:
        task_id = await recent_task(chain) or state.last_task
        views = await parse_views(chain, task_id) if task_id else []
    except Malformed as error:
        return failed("task", error, _WIRE_FIXES["newer"])
    if not task_id or not views:
        return Finding("task", Status.SKIPPED, "the chain shows no recent Task to read; try again later")
    return passed("task", f"Task {task_id.hex()[:12]} reads as expected: {', '.join(views)}")


async def examine_builders(chain: Chain, builders: Builders, state: State) -> list[Finding]:
    async def greet(builder: Builder) -> None:
        await builder.ingress.health()

    async def bind(operator: str) -> str | None:
        try:
            await asyncio.wait_for(try_binding(builders, operator), _BIND_SECONDS)
        except (Unavailable, TimeoutError) as error:
            return str(error) or f"no answer in {_BIND_SECONDS} s"
        return None

    members = await chain.builder_set()
    fix = "Check the firewall. For a wrong pin or scheme, the Builder must correct its descriptor."
    found = [
        _each("builders", await builders.each(members, greet), "answer with the key that the chain pins", fix)
    ]
    fix = (
        "Without a stream, that Builder's Tasks are never heard of. Check builders.api_keys and the firewall."
    )
    if not state.is_running:
        problems = dict(zip(members, await asyncio.gather(*map(bind, members)), strict=True))
        return [*found, _each("streams", problems, "accept our binding", fix)]
    if (beat := state.heartbeat) and beat.streams:  # a binding of ours would evict the node's
        return [*found, _each("streams", beat.streams, "are bound by the running node", fix)]
    return found + skipped("the running node has opened none yet, and ours would evict its own", "streams")


def _each(name: str, problems: Mapping[str, object], verb: str, fix: str) -> Finding:
    causes = "".join(f"; {operator}: {problem}" for operator, problem in problems.items() if problem)
    good = sum(not problem for problem in problems.values())
    detail = f"{good} of {len(problems)} {verb}{causes}"
    return judged(name, good and not causes, detail, fix, Status.WARN if good else Status.FAIL)
