"""A Verifier's clients on a devnet, and servers that misbehave on loopback."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

import httpx

from support.values import random_values
from verifier.devnet.commit import Generation, commit_task
from verifier.devnet.net import Devnet
from verifier.devnet.peers import Ballot, Operator
from verifier.models.profiles import load_profile
from verifier.network.builders.connect import Channel
from verifier.network.builders.directory import Builders
from verifier.network.builders.ingress import Ingress, Timeouts
from verifier.network.chain.client import Chain
from verifier.network.http import new_client
from verifier.network.identity import Identity
from verifier.protocol.generation import FinishReason
from verifier.protocol.signatures import SigningKey

US = Identity("chain", SigningKey().address, SigningKey(), 7)


@cache
def model():
    return load_profile("smollm2-135m")


def made_up_task(tokens=12, output=b"Some words. " * 60):
    ids, profile = list(range(tokens)), model().profile
    values = random_values(0, ids, profile.required_top_k)
    return commit_task(
        Generation(b"a prompt", [1, 2], ids, values, output, FinishReason.USER_STOP, 4096), profile
    )


@dataclass
class Node:
    net: Devnet
    operator: Operator
    identity: Identity
    chain: Chain
    builders: Builders
    errors: list  # (Builder, failure), as the directory reports them

    @property
    def addresses(self):
        return [builder.address for builder in self.net.builders]

    async def select(self, task=None):
        """A Task that has this node as its third Verifier, beside two peers that have committed."""
        task = task or made_up_task()
        self.net.submit(
            task, [self.net.add_peer().address, self.net.add_peer().address, self.operator.address]
        )
        await self.step(2)
        return task, Ballot(self.net.chain.round(task.facts.task_id, 1), self.operator)

    async def step(self, blocks=1):
        self.net.step(blocks)
        await self.chain.latest_block()


@asynccontextmanager
async def node_on(net, **options):
    net.add_profile(model())
    operator, errors = net.add_verifier(), []
    identity = Identity(net.chain_id, operator.address, operator.service_key, 1)
    async with (
        Chain(net.chain_urls, net.chain_id, timeout=60) as chain,
        Builders(chain, identity, on_error=lambda *failure: errors.append(failure), **options) as builders,
    ):
        yield Node(net, operator, identity, chain, builders, errors)


@asynccontextmanager
async def raw_server(handle, tls=None):
    """Yields the port of a server that gives `handle` each connection's streams."""
    sessions = []

    async def session(reader, writer):
        sessions.append(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await handle(reader, writer)
        writer.close()

    server = await asyncio.start_server(session, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in sessions:
            task.cancel()
        await asyncio.gather(*sessions, return_exceptions=True)


def redirect(node, **changes):
    """Change the first Builder's descriptor, and return the one it had."""
    listed, address = node.net.chain.hub.builders, node.addresses[0]
    old, listed[address] = listed[address], replace(listed[address], **changes)
    return old


def call_mock(answer, operation):
    """Run an operation on a Builder whose every HTTP response `answer` gives."""

    async def height():
        return 100

    async def run():
        async with new_client(transport=httpx.MockTransport(answer)) as client:
            channel = Channel(client, httpx.URL("https://builder.invalid"), {})
            return await operation(
                Ingress(SigningKey().address, channel, lambda: US, height, Timeouts(call=60))
            )

    return asyncio.run(run())
