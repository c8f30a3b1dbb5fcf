"""Bringing a node's services up, in the order that keeps it safe, and down again."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from functools import partial

from verifier.errors import BadInput, InvalidEvidence, Unavailable, VerifierError
from verifier.files import read_bounded
from verifier.network.builders.directory import Builders
from verifier.network.bus import Bus
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import Block
from verifier.network.identity import Identity
from verifier.node.clock import Clock
from verifier.node.duty.state import Services
from verifier.node.journal.database import require_owner
from verifier.node.journal.store import Journal
from verifier.node.metrics import Metrics
from verifier.node.models import Engines, Models
from verifier.node.settings import Settings
from verifier.node.standing import identify
from verifier.node.waiting import Background, persist
from verifier.protocol.signatures import SigningKey


def connect_builders(settings: Settings, chain: Chain, identity: Identity, metrics: Metrics) -> Builders:
    def count(builder: str, error: VerifierError) -> None:
        cause = error.check if isinstance(error, InvalidEvidence) else getattr(error, "code", "unavailable")
        metrics.builder_errors.labels(builder, cause).inc()

    api_keys = {builder: key.get_secret_value() for builder, key in settings.builders.api_keys.items()}
    return Builders(
        chain, identity, allow_plaintext=settings.builders.allow_plaintext, api_keys=api_keys, on_error=count
    )


def connect_bus(settings: Settings, chain: Chain, builders: Builders, identity: Identity) -> Bus | None:
    bus = settings.bus
    if not bus.enabled:
        return None
    authority = read_bounded(bus.ca_file, 1 << 20).decode("utf-8-sig", "replace") if bus.ca_file else ""
    return Bus(
        chain, builders, identity, servers=bus.servers, ca_pem=authority, allow_plaintext=bus.allow_plaintext
    )


async def _require_same_chain(chain: Chain, latest: Block, meta: dict[str, str]) -> None:
    """A testnet can be reset under the same id. Then the block that the journal last saw is not there."""
    if "block_time" not in meta:
        return
    height, time = int(meta["height"]), datetime.fromisoformat(meta["block_time"])
    if latest.height < height:
        is_other = latest.time > time  # an endpoint that only lags is behind in time too
    else:
        try:
            is_other = (block := await chain.block(height)) is not None and block.time != time
        except Unavailable:  # the endpoint has pruned it
            is_other = False
    if is_other:
        raise BadInput(
            f"the journal is from an earlier chain named {latest.chain_id}; move the state folder away"
        )


@asynccontextmanager
async def open_services(
    settings: Settings, key: SigningKey, journal: Journal, metrics: Metrics, engines: Engines | None = None
) -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        require_owner(meta := journal.meta(), settings.chain.id, settings.operator)
        journal_thread = stack.enter_context(ThreadPoolExecutor(1, "journal"))
        chain = await stack.enter_async_context(Chain(settings.chain.endpoints, settings.chain.id))

        async def reach() -> tuple[Block, Identity]:
            return await chain.latest_block(), await identify(settings, chain, key)

        # A first start fails at once, since its settings are the likely cause. Later ones wait out an outage.
        latest, identity = await (persist(reach, "reaching the chain") if "chain_id" in meta else reach())
        await _require_same_chain(chain, latest, meta)
        journal.set_meta(chain_id=settings.chain.id, operator=settings.operator)

        builders = await stack.enter_async_context(connect_builders(settings, chain, identity, metrics))
        background = Background()
        models = Models(settings, chain, background, engines)
        stack.push_async_callback(partial(asyncio.to_thread, models.close))
        await stack.enter_async_context(background)
        clock, bus = Clock(chain, latest), connect_bus(settings, chain, builders, identity)
        for loop in (clock, bus):
            if loop:
                background.start(loop.run())
        sender = Sender(chain, key, gas_price=settings.chain.gas_price)
        yield Services(
            settings, identity, journal, journal_thread, clock, chain, builders, sender, bus, models, metrics
        )
