"""An operator's messages about money: sending it, bonding it, taking it back, and claiming earnings."""

from verifier.devnet.chain.hub import Hub, Node, Unbonding
from verifier.devnet.chain.identity import demand_key_is_free, demand_proof
from verifier.devnet.chain.keys import FIRST_NONCE
from verifier.devnet.chain.params import MAX_UNBONDING_ENTRIES
from verifier.devnet.chain.rules import Effect, all_of, demand, found, no_effect
from verifier.protocol.framing import hash_fields, u64

_ALL, _TASK_FEE, _SERVICE, _BUILDER = 1, 2, 3, 4  # the classes of a claim


def send(hub: Hub, sender: str, recipient: str, amount: int) -> Effect:
    demand(amount > 0, "amount must be positive: invalid coins")
    return all_of(hub.debit(sender, amount), lambda: hub.fund(recipient, amount))


def register(hub: Hub, operator: str, service_pubkey: bytes, proof: bytes, amount: int) -> Effect:
    """An operator that has left may register again, and keeps its jail count."""
    former = hub.nodes.get(operator)
    demand(former is None or former.exited, "operator is already registered")
    demand(not (former and former.banned), "operator is tombstoned")
    demand_proof(hub, "TRUEOPEN_SERVICE_REGISTRATION_V1", operator, service_pubkey, proof, FIRST_NONCE)
    demand_key_is_free(hub, service_pubkey)
    _demand_enough(hub, amount)
    pay = hub.debit(operator, amount)

    def apply() -> None:
        node = Node(operator, service_pubkey, hub.height, former.slot if former else len(hub.nodes))
        node.jail_count = former.jail_count if former else 0
        hub.nodes[operator] = node
        _raise_bond(hub, node, amount)

    return all_of(pay, apply)


def top_up(hub: Hub, operator: str, amount: int) -> Effect:
    node = hub.living_node(operator)
    demand(not node.banned, "operator is tombstoned")
    demand(amount > 0, "amount must be positive")
    if not node.bond:
        _demand_enough(hub, amount)
    return all_of(hub.debit(operator, amount), lambda: _raise_bond(hub, node, amount))


def unbond(hub: Hub, operator: str, amount: int) -> Effect:
    node = hub.living_node(operator)
    free = hub.free_bond(node)
    demand(0 < amount <= free, f"unstake amount must be positive and at most the available bond {free}")
    demand(len(node.unbondings) < MAX_UNBONDING_ENTRIES, "too many open unbonding entries")

    def apply() -> None:
        node.lower_bond(amount)
        entry_id = hash_fields("DEVNET_UNBONDING", operator.encode(), u64(node.bond_version), u64(hub.height))
        mature = hub.height + hub.params.service_unbonding_period_blocks
        node.unbondings += (Unbonding(entry_id, amount, hub.height, mature),)

    return apply


def withdraw(hub: Hub, operator: str, *, entry_id: bytes | None = None, max_items: int = 0) -> Effect:
    """By id, an entry that is not mature is an error. A batch passes over it."""
    node = hub.living_node(operator)
    demand(not (node.liabilities or node.hands), "operator has open task liabilities or stage duties")
    demand(max_items <= MAX_UNBONDING_ENTRIES, f"max_items exceeds {MAX_UNBONDING_ENTRIES}")
    taken = [entry for entry in node.unbondings if hub.height >= entry.mature_height][: max_items or None]
    if entry_id is not None:
        taken = [found(next((one for one in node.unbondings if one.id == entry_id), None), "unbonding")]
        demand(hub.height >= taken[0].mature_height, f"unbonding matures at height {taken[0].mature_height}")

    def apply() -> None:
        node.unbondings = tuple(entry for entry in node.unbondings if entry not in taken)
        hub.fund(operator, sum(entry.amount for entry in taken))
        if not (node.bond or node.unbondings):
            node.exited, node.revoked_height, node.pending, node.support = True, hub.height, None, {}
            hub.announce_key(node)

    return apply if taken else no_effect


def claim(hub: Hub, signer: str, claim_class: int) -> Effect:
    demand(claim_class not in (_SERVICE, _BUILDER), "this claim class is a disabled feature")
    demand(claim_class in (_ALL, _TASK_FEE), "claim_class is not valid")
    if not (earned := hub.earnings.get(signer, 0)):
        return no_effect
    demand(earned >= hub.params.min_claim_amount, f"claimable amount {earned} is below min_claim_amount")
    return lambda: hub.fund(signer, hub.earnings.pop(signer, 0))


def _demand_enough(hub: Hub, amount: int) -> None:
    least = hub.params.service_bond_min_initial
    demand(amount >= least, f"initial service bond is below {least}")


def _raise_bond(hub: Hub, node: Node, amount: int) -> None:
    node.earlier_bond, node.effective_epoch = hub.effective_bond(node), hub.epoch + 1
    node.bond += amount
    node.bond_version += 1
