"""The registry: accounts, service keys, bonds, model support, and jail."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rules import Conflict, Effect, Unauthorized, demand, found, no_effect
from verifier.models.profiles import ModelProfile
from verifier.protocol.signatures import account_address
from verifier.protocol.signed import Signed

NONCE = 1  # names a key binding; keys are never rotated here


@dataclass
class Account:
    number: int
    balance: int = 0
    sequence: int = 0
    public_key: bytes | None = None  # known from its first transaction


@dataclass
class Participant:
    operator: str
    service_pubkey: bytes
    registered_height: int

    def __post_init__(self) -> None:
        self.service_address = account_address(self.service_pubkey)

    def demand_signed(self, message: Signed, nonce: int) -> None:
        demand(nonce == NONCE, "service_authorization_nonce is not current", Unauthorized)
        demand(message.is_signed_by(self.service_pubkey), "invalid service signature", Unauthorized)


@dataclass
class BuilderNode(Participant):
    uri: str
    tls_pubkey_hash: bytes


@dataclass
class Support:
    inference: bool
    verification: bool
    fresh_until_epoch: int
    active: bool = False  # a fault-free duty has been settled


@dataclass
class Node(Participant):
    """A Cortex node, in the chain's words: a Worker, a Verifier or both."""

    slot: int
    bond: int = 0
    earlier_bond: int = 0  # what counts until `effective_epoch`
    effective_epoch: int = 0
    liabilities: int = 0  # duties not yet settled
    jail_count: int = 0
    clean_duties: int = 0  # since the last jail, or the last one forgiven
    banned: bool = False
    immune: bool = False  # no such thing on the real chain: a scripted peer must outlive its faults
    support: dict[bytes, Support] = field(default_factory=dict)
    confirmed: tuple[int, int, bytes] | None = None  # the latest confirmation's epoch, height and signature
    open_duties: dict[bytes, int] = field(default_factory=dict)  # Task id to round


class Hub:
    def __init__(self, params: Params) -> None:
        self.params = params
        self.height = 1
        self.accounts: dict[str, Account] = {}
        self.nodes: dict[str, Node] = {}
        self.builders: dict[str, BuilderNode] = {}
        self.workers: dict[str, Participant] = {}  # only their keys matter here
        self.profiles: dict[tuple[bytes, int], ModelProfile] = {}
        self.models: dict[bytes, ModelProfile] = {}

    @property
    def epoch(self) -> int:
        return self.height // self.params.epoch_length_blocks

    def add_profile(self, model: ModelProfile) -> None:
        self.profiles[model.profile.model_id, model.profile.profile_version] = model
        self.models[model.profile.model_id] = model

    def fund(self, address: str, amount: int) -> None:
        self.accounts.setdefault(address, Account(len(self.accounts))).balance += amount

    def node(self, operator: str) -> Node:
        return found(self.nodes.get(operator), f"cortex node {operator}")

    def enrol(self, operator: str, service_pubkey: bytes, bond: int = 0) -> Node:
        """As in a genesis file: the bond is in effect at once."""
        node = self.nodes[operator] = Node(operator, service_pubkey, self.height, len(self.nodes), bond)
        return node

    def effective_bond(self, node: Node) -> int:
        return node.bond if self.epoch >= node.effective_epoch else node.earlier_bond

    def reserved(self, node: Node) -> int:
        return node.liabilities * self.params.min_task_liability

    def fresh_support(self, node: Node, model_id: bytes) -> Support | None:
        support = node.support.get(model_id)
        return support if support and self.epoch < support.fresh_until_epoch else None

    def may_verify(self, node: Node, model_id: bytes) -> bool:
        support, bond = self.fresh_support(node, model_id), self.effective_bond(node)
        has_room = bond - self.reserved(node) >= self.params.min_task_liability
        bonded = bond >= self.params.service_bond_min_initial and has_room
        return support is not None and support.verification and bonded and not node.banned

    def stake(self, operator: str, amount: int, new_service_pubkey: bytes | None = None) -> Effect:
        """Register, if a service key is given, or else top up. Either counts from the next epoch."""
        if new_service_pubkey is None:
            demand(not self.node(operator).banned, "operator is tombstoned")
            demand(amount > 0, "amount must be positive")
        else:
            demand(operator not in self.nodes, "operator is already registered")
            taken = any(node.service_pubkey == new_service_pubkey for node in self.nodes.values())
            demand(not taken, "service key is already bound to another operator")
            least = self.params.service_bond_min_initial
            demand(amount >= least, f"initial service bond is below {least}")
        account = self.accounts[operator]
        demand(account.balance >= amount, f"balance {account.balance} is below {amount}: insufficient funds")

        def apply() -> None:
            node = self.enrol(operator, new_service_pubkey) if new_service_pubkey else self.nodes[operator]
            account.balance -= amount
            node.earlier_bond, node.effective_epoch = self.effective_bond(node), self.epoch + 1
            node.bond += amount

        return apply

    def declare(self, operator: str, model_id: bytes, *, inference: bool, verification: bool) -> Effect:
        node = self.node(operator)
        found(self.models.get(model_id), f"model {model_id.hex()}")
        demand(not node.banned, "operator is tombstoned")
        demand(inference or verification, "at least one capability is required")

        def apply() -> None:
            if support := self.fresh_support(node, model_id):  # declaring again renews nothing
                support.inference, support.verification = inference, verification
            else:
                node.support[model_id] = Support(inference, verification, self._renewal)

        return apply

    def confirm(self, operator: str, epoch: int, models: Sequence[bytes], signature: bytes) -> Effect:
        """A support confirmation, whose signature the caller has checked."""
        node = self.node(operator)
        demand(epoch == self.epoch, f"epoch_index {epoch} is not the current epoch {self.epoch}")
        demand(models and list(models) == sorted(set(models)), "supported_models must strictly ascend")
        if node.confirmed and node.confirmed[0] == epoch:
            demand(node.confirmed[2] == signature, "conflicting daily support confirmation", Conflict)
            return no_effect
        supports = [found(self.fresh_support(node, model), "declared model support") for model in models]

        def apply() -> None:
            node.confirmed = epoch, self.height, signature
            for support in supports:
                if support.active:
                    support.fresh_until_epoch = self._renewal

        return apply

    def punish(self, node: Node) -> None:
        if node.immune:
            return
        node.jail_count += 1
        node.clean_duties = 0
        node.banned |= node.jail_count >= self.params.tombstone_jail_count_threshold

    def credit(self, node: Node, model_id: bytes) -> None:
        """A fault-free duty renews support, and counts towards forgiving one jail."""
        if support := self.fresh_support(node, model_id):
            support.active, support.fresh_until_epoch = True, self._renewal
        if node.jail_count and not node.banned:
            node.clean_duties += 1
            if node.clean_duties >= self.params.jail_clear_normal_action_count:
                node.jail_count -= 1
                node.clean_duties = 0

    @property
    def _renewal(self) -> int:
        return self.epoch + self.params.support_window_epochs
