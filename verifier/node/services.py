"""What a running node has at hand, for its duties and for its own upkeep."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import ParamSpec, TypeVar

from verifier.network.builders.candidacy import Candidacy
from verifier.network.builders.directory import Builders
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.identity import Identity
from verifier.node.clock import Clock
from verifier.node.fitness.troubles import Troubles
from verifier.node.journal.store import Journal
from verifier.node.metrics import Metrics
from verifier.node.models import Models
from verifier.node.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Services:
    """`identity` and `sender` change at a key rotation, so read them at each use."""

    settings: Settings
    identity: Identity
    journal: Journal
    journal_thread: Executor
    clock: Clock
    chain: Chain
    builders: Builders
    sender: Sender
    candidacy: Candidacy
    models: Models
    metrics: Metrics
    troubles: Troubles

    def sign_as(self, identity: Identity) -> None:
        self.identity = self.builders.identity = identity
        self.sender = Sender(self.chain, identity.key, gas_price=self.settings.chain.gas_price)

    async def on_disk(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Journal calls run in order on one thread, so a slow disk never stops the loop."""
        call = partial(action, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self.journal_thread, call)
