"""Tasks that need no model, and a node's clients, for tests on the devnet."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from support.values import random_values
from verifier.devnet.commit import Generation, commit_task
from verifier.devnet.peers import Operator
from verifier.models.profiles import load_profile
from verifier.network.builders.directory import Builders
from verifier.network.builders.ingress import Timeouts
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.identity import Identity
from verifier.protocol.generation import FinishReason


@cache
def bundled_model():
    return load_profile("smollm2-135m")


def modelless_task(tokens=40, output=b"an answer", **options):
    """Well-formed for the bundled Profile, but its output is not the decode of its tokens."""
    profile, ids = bundled_model().profile, [40 + position % 20 for position in range(tokens)]
    values = random_values(0, ids, profile.required_top_k)
    generation = Generation(b"a prompt", [1, 2], ids, values, output, FinishReason.USER_STOP, 4096)
    return commit_task(generation, profile, **options)


@dataclass
class Clients:
    operator: Operator
    identity: Identity
    chain: Chain
    builders: Builders
    sender: Sender


@asynccontextmanager
async def clients_of(net, operator):
    """With timeouts that a loaded machine does not reach."""
    identity = Identity(net.chain_id, operator.address, operator.service_key, 1)
    async with (
        Chain(net.chain_urls, net.chain_id, timeout=30) as chain,
        Builders(chain, identity, timeouts=Timeouts(stall=30, call=60)) as builders,
    ):
        yield Clients(operator, identity, chain, builders, Sender(chain, operator.service_key))


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.005)
