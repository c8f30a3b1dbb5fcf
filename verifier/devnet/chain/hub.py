"""The registry's state: accounts, Builders, and each node's bond, support and jail."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from verifier.devnet.chain.keys import Participant, RetiredKey
from verifier.devnet.chain.params import BPS, Params
from verifier.devnet.chain.rules import Effect, demand, found
from verifier.models.profiles import ModelProfile
from verifier.protocol.framing import hash_fields, u64

Seat = tuple[bytes, int]  # a Task's id and a round


@dataclass
class Account:
    number: int
    balance: int = 0
    sequence: int = 0
    public_key: bytes | None = None  # known from its first transaction


@dataclass
class BuilderNode(Participant):
    uri: str
    tls_pubkey_hash: bytes


@dataclass(frozen=True)
class Support:
    inference: bool
    verification: bool
    fresh_until_epoch: int
    activated: bool = False  # a paid duty has settled, so that confirmations now renew it
    withdrawn: bool = False  # by a revocation of the key


@dataclass(frozen=True)
class Unbonding:
    id: bytes
    amount: int
    request_height: int
    mature_height: int


@dataclass(frozen=True)
class Confirmation:
    epoch: int
    height: int
    signature: bytes


@dataclass
class Node(Participant):
    """A Cortex node, in the chain's words: a Worker, a Verifier or both."""

    slot: int
    bond: int = 0
    earlier_bond: int = 0  # what counts until `effective_epoch`
    effective_epoch: int = 0
    bond_version: int = 1
    unbondings: tuple[Unbonding, ...] = ()
    exited: bool = False
    jail_count: int = 0
    clean_duties: int = 0  # since the last jail, or the last one forgiven
    banned: bool = False
    immune: bool = False  # no such thing on the real chain: a scripted peer must outlive its faults
    confirmed: Confirmation | None = None  # the latest
    support: dict[bytes, Support] = field(default_factory=dict)
    hands: set[Seat] = field(default_factory=set)  # accepted, and not yet answered
    open_duties: dict[bytes, int] = field(default_factory=dict)  # Task id to round, until the round closes
    liabilities: dict[Seat, int] = field(default_factory=dict)  # until the Task settles

    @property
    def is_active(self) -> bool:
        """A ban revokes the key."""
        return super().is_active and not self.banned

    @property
    def is_retired(self) -> bool:
        """It has withdrawn its whole bond, or is banned and has no Task left. Only its bond's row remains."""
        return self.exited or (self.banned and not (self.liabilities or self.hands))

    @property
    def reserved(self) -> int:
        return sum(self.liabilities.values())

    @property
    def unbonding(self) -> int:
        return sum(entry.amount for entry in self.unbondings)

    def lower_bond(self, amount: int) -> None:
        """Unlike a rise, a fall counts at once."""
        self.bond -= min(amount, self.bond)
        self.earlier_bond = min(self.earlier_bond, self.bond)
        self.bond_version += 1


@dataclass(frozen=True)
class Pool:
    """Who may be drawn for a Task that is recorded in one epoch."""

    epoch: int
    members: frozenset[str] = frozenset()

    @property
    def id(self) -> bytes:
        return hash_fields("DEVNET_CANDIDATE_POOL", u64(self.epoch))


class Hub:
    def __init__(self, params: Params) -> None:
        self.params = params
        self.height = 1
        self.accounts: dict[str, Account] = {}
        self.earnings: dict[str, int] = {}  # claimable, by operator
        self.nodes: dict[str, Node] = {}
        self.builders: dict[str, BuilderNode] = {}
        self.departed: frozenset[str] = frozenset()  # Builders out of office, whose rows stay
        self.workers: dict[str, Participant] = {}  # only their keys matter here
        self.profiles: dict[tuple[bytes, int], ModelProfile] = {}
        self.models: dict[bytes, ModelProfile] = {}
        self.pool = Pool(0)
        self.key_watchers: list[Callable[[Participant], None]] = []

    @property
    def epoch(self) -> int:
        return self.height // self.params.epoch_length_blocks

    @property
    def builder_set(self) -> tuple[str, ...]:
        return tuple(address for address in self.builders if address not in self.departed)

    def snapshot(self) -> Self:
        """A copy that later blocks do not change."""
        past = copy(self)
        past.accounts = {address: copy(account) for address, account in self.accounts.items()}
        past.builders = {address: copy(builder) for address, builder in self.builders.items()}
        past.earnings, past.nodes = dict(self.earnings), {}
        for operator, node in self.nodes.items():
            own = past.nodes[operator] = copy(node)
            own.support, own.hands = dict(node.support), set(node.hands)
            own.open_duties, own.liabilities = dict(node.open_duties), dict(node.liabilities)
        return past

    def begin_block(self) -> None:
        """Rotations and the epoch's pool come before the block's transactions."""
        self.height += 1
        for node in self.nodes.values():
            if node.pending and node.pending.effective_height <= self.height:
                self.replace_key(node, node.pending.service_pubkey)
        if self.epoch != self.pool.epoch:
            able = [node for node in self.nodes.values() if node.is_active and self.effective_bond(node)]
            self.pool = Pool(self.epoch, frozenset(node.operator for node in able))

    def add_profile(self, model: ModelProfile) -> None:
        self.profiles[model.profile.model_id, model.profile.profile_version] = model
        self.models[model.profile.model_id] = model

    def fund(self, address: str, amount: int) -> None:
        self.accounts.setdefault(address, Account(len(self.accounts))).balance += amount

    def debit(self, address: str, amount: int) -> Effect:
        balance = self.accounts[address].balance if address in self.accounts else 0
        demand(balance >= amount, f"spendable balance {balance} is below {amount}: insufficient funds")
        return lambda: self.fund(address, -amount)

    def node(self, operator: str) -> Node:
        return found(self.nodes.get(operator), f"cortex node {operator}")

    def living_node(self, operator: str) -> Node:
        node = self.node(operator)
        return found(None if node.is_retired else node, f"cortex node {operator}")

    def enrol(self, operator: str, service_pubkey: bytes, bond: int) -> Node:
        """As in a genesis file: bonded, in the pool and declared for every model, all at once."""
        node = Node(operator, service_pubkey, self.height, len(self.nodes), bond, bond)
        node.support = dict.fromkeys(self.models, Support(False, True, self.renewal))
        self.nodes[operator] = node
        self.pool = replace(self.pool, members=self.pool.members | {operator})
        return node

    def replace_key(self, participant: Participant, service_pubkey: bytes) -> None:
        participant.previous = RetiredKey(participant.service_pubkey, participant.nonce, self.height)
        participant.service_pubkey, participant.nonce = service_pubkey, participant.nonce + 1
        participant.pending, participant.revoked_height = None, 0
        self.announce_key(participant)

    def announce_key(self, participant: Participant) -> None:
        for watcher in self.key_watchers:
            watcher(participant)

    def effective_bond(self, node: Node) -> int:
        return node.bond if self.epoch >= node.effective_epoch else node.earlier_bond

    def free_bond(self, node: Node) -> int:
        return self.effective_bond(node) - node.reserved

    def liability(self, node: Node, order_value: int) -> int:
        """What one selection reserves."""
        params = self.params
        covered = -(-order_value * params.task_liability_order_coverage_bps // BPS)
        slashable = self.effective_bond(node) * params.objective_forgery_slash_bps // BPS
        return 0 if node.immune else max(params.min_task_liability, covered, slashable)

    @property
    def renewal(self) -> int:
        """The epoch at which support that is declared or renewed now will lapse."""
        return self.epoch + self.params.support_window_epochs

    def fresh_support(self, node: Node, model_id: bytes) -> Support | None:
        support = node.support.get(model_id)
        is_fresh = support and not support.withdrawn and self.epoch < support.fresh_until_epoch
        return support if is_fresh else None

    def may_verify(self, node: Node, model_id: bytes, order_value: int = 0) -> bool:
        support, bond = self.fresh_support(node, model_id), self.effective_bond(node)
        return (
            node.is_active
            and support is not None
            and support.verification
            and bond >= self.params.service_bond_min_initial
            and node.unbonding < bond
            and self.free_bond(node) >= self.liability(node, order_value)
        )
