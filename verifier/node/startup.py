"""Bringing a node up, in the order that keeps it safe, and down again."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from verifier.errors import BadInput, InvalidEvidence, Unavailable, VerifierError
from verifier.network.builders.candidacy import Candidacy
from verifier.network.builders.directory import Builders
from verifier.network.chain.client import Chain
from verifier.network.chain.endpoint import check_endpoint
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import Block
from verifier.network.http import chain_tls
from verifier.network.identity import Identity
from verifier.node.clock import Clock
from verifier.node.daemon import Node
from verifier.node.fitness.history import check_history
from verifier.node.fitness.troubles import Troubles
from verifier.node.journal.database import require_owner
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import DISK_ERRORS, Journal
from verifier.node.keys import Keyring, read_binding
from verifier.node.metrics import Metrics
from verifier.node.models import Engines, Models
from verifier.node.services import Services
from verifier.node.settings import Settings
from verifier.node.waiting import Background, persist


def connect_chain(settings: Settings, troubles: Troubles) -> Chain:
    endpoints, ca_file = [], None
    for url in settings.chain.endpoints:
        with troubles.tolerating("settings"):
            check_endpoint(url)
            endpoints.append(url)
    with troubles.tolerating("settings"):
        chain_tls(settings.chain.ca_file)
        ca_file = settings.chain.ca_file
    return Chain(endpoints or settings.chain.endpoints, settings.chain.id, ca_file=ca_file)


def connect_builders(settings: Settings, chain: Chain, identity: Identity, metrics: Metrics) -> Builders:
    def count(builder: str, error: VerifierError) -> None:
        cause = error.check if isinstance(error, InvalidEvidence) else getattr(error, "code", "unavailable")
        metrics.builder_errors.labels(builder, cause).inc()

    api_keys = {builder: key.get_secret_value() for builder, key in settings.builders.api_keys.items()}
    return Builders(
        chain, identity, allow_plaintext=settings.builders.allow_plaintext, api_keys=api_keys, on_error=count
    )


async def _reach(
    settings: Settings, chain: Chain, keys: Keyring, troubles: Troubles, is_first_start: bool
) -> tuple[Block, Identity]:
    """A first start fails at once, since its settings are the likely cause. Later ones wait out an outage."""

    async def attempt() -> tuple[Block, Identity]:
        block, binding = await chain.latest_block(), await read_binding(chain, settings.operator)
        return block, await keys.identify(settings, binding)

    if is_first_start:
        return await attempt()
    # With a duty open, even "not our key" may be only the word of an endpoint that lags.
    return await persist(
        attempt, "reaching the chain", on=VerifierError if troubles.must_run else Unavailable
    )


@asynccontextmanager
async def open_services(
    settings: Settings,
    keys: Keyring,
    journal: Journal,
    metrics: Metrics,
    troubles: Troubles,
    engines: Engines | None = None,
) -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        require_owner(meta := journal.meta(), settings.chain.id, settings.operator)
        journal_thread = stack.enter_context(ThreadPoolExecutor(1, "journal"))
        chain = await stack.enter_async_context(connect_chain(settings, troubles))
        latest, identity = await _reach(settings, chain, keys, troubles, "chain_id" not in meta)
        if not troubles.must_run:  # otherwise the duty goes first, and the upkeep checks this
            await persist(partial(check_history, chain, meta), "reaching the chain")
            try:
                journal.set_meta(chain_id=settings.chain.id, operator=settings.operator)
            except DISK_ERRORS as error:
                raise BadInput(f"the journal in {settings.state_dir} cannot be written: {error}") from None

        builders = await stack.enter_async_context(connect_builders(settings, chain, identity, metrics))
        background = Background()
        models = Models(settings, chain, background, engines)
        stack.push_async_callback(partial(asyncio.to_thread, models.close))
        await stack.enter_async_context(background)
        clock = Clock(chain, latest)
        background.start(clock.run())
        yield Services(
            settings=settings,
            identity=identity,
            journal=journal,
            journal_thread=journal_thread,
            clock=clock,
            chain=chain,
            builders=builders,
            sender=Sender(chain, identity.key, gas_price=settings.chain.gas_price),
            candidacy=Candidacy(chain, builders),
            models=models,
            metrics=metrics,
            troubles=troubles,
        )


def duties_at_risk(journal: Journal) -> list[DutyRecord]:
    return [record for record in journal.open_duties() if record.at_risk]


@asynccontextmanager
async def open_node(settings: Settings, keys: Keyring, engines: Engines | None = None) -> AsyncIterator[Node]:
    """A node without its HTTP endpoints."""
    with Journal(settings.state_dir) as journal:
        troubles = Troubles(must_run=bool(duties_at_risk(journal)))
        async with open_services(settings, keys, journal, Metrics(), troubles, engines) as services:
            yield Node(services, keys)
