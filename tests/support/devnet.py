"""Tasks that need no model, and a node's clients, for tests on the devnet."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from support.values import random_values
from verifier.devnet.chain import duties, machine
from verifier.devnet.chain.hub import BuilderNode
from verifier.devnet.chain.params import Params
from verifier.devnet.commit import Generation, commit_task
from verifier.devnet.ledger import Ledger
from verifier.devnet.peers import Ballot, Operator, Peer
from verifier.models.profiles import load_profile
from verifier.network.builders.directory import Builders
from verifier.network.builders.ingress import Timeouts
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.identity import Identity
from verifier.protocol.framing import digest, u64
from verifier.protocol.generation import FinishReason
from verifier.protocol.signatures import SigningKey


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


class World:
    """The chain's state machine with scripted peers, and no server in front of it."""

    def __init__(self, *scripts, **params):
        self.chain = machine.Chain(Params(**{"challenge_open_window_blocks": 5, **params}))
        self.hub, self.ledger, self.count = self.chain.hub, Ledger(self.chain), 0
        self.hub.add_profile(bundled_model())
        for name in "abc":
            self.hub.builders[name] = BuilderNode(name, SigningKey().public_key, 1, "", b"")
        self.peers = [self.add(script) for script in scripts]
        self.names = [peer.address for peer in self.peers]
        self.nodes = [self.hub.nodes[name] for name in self.names]

    def add(self, script, bond=10**9):
        operator = Operator()
        self.hub.enrol(operator.address, operator.service_key.public_key, bond)
        return Peer(self.chain, operator, script)

    def step(self, blocks=1):
        for _ in range(blocks):
            self.chain.step()

    def step_to(self, height):
        self.step(height - self.chain.height)

    def announce(self, facts=None, verifiers=None, **options):
        self.count += 1
        facts = facts or _some_facts().replace(task_id=digest(u64(self.count)))
        self.chain.send(lambda: self.chain.record(facts, verifiers, **options))
        self.step()
        return self.chain.task(facts.task_id).rounds[1]

    def open(self, facts=None):
        """A round at the block of its draw, for which the peers have raised their hands."""
        round_ = self.announce(facts)
        self.step_to(round_.clock.selection)
        return round_

    def assign(self):
        """A round of the first three peers, in their order."""
        return self.announce(verifiers=self.names[:3])

    def finish(self, round_):
        while not round_.closed_height:
            self.step()
        return round_

    def settle(self, round_):
        task = self.chain.task(round_.facts.task_id)
        while not task.finality_height:
            self.step()
        return task

    def include(self, message):
        self.chain.send(lambda: duties.accept_message(self.chain, message))
        self.step()

    def ballot(self, round_, place=0):
        return Ballot(round_, self.peers[place].operator)

    def resign(self, message, **changes):
        return message.replace(**changes).signed_with(self.peers[0].operator.service_key)

    def jails(self):
        return [node.jail_count for node in self.nodes]


@cache
def _some_facts():
    return modelless_task().facts
