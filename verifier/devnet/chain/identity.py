"""An operator's messages about its service key: rotation and revocation."""

from dataclasses import replace

from verifier.devnet.chain.hub import Hub, Node
from verifier.devnet.chain.keys import Rotation
from verifier.devnet.chain.rules import Effect, demand
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import hash_fields, u32, u64
from verifier.protocol.signatures import verify_signature

CORTEX = 1  # the participant type of Workers and Verifiers
ROTATION_COOLDOWN_BLOCKS = 9601
_REVOCATION_REASONS = 1, 2, 3


def demand_proof(hub: Hub, domain: str, operator: str, public_key: bytes, proof: bytes, *nonces: int) -> None:
    """A new key must have signed that it serves this operator on this chain."""
    scope = hub.params.chain_id.encode(), u32(CORTEX), address_bytes(operator)
    signed = hash_fields(domain, *scope, public_key, *map(u64, nonces))
    demand(verify_signature(public_key, signed, proof), "invalid service key proof")


def demand_key_is_free(hub: Hub, public_key: bytes) -> None:
    for other in (*hub.builders.values(), *(node for node in hub.nodes.values() if not node.exited)):
        demand(other.service_pubkey != public_key, "service address is already bound")
        is_reserved = other.pending and other.pending.service_pubkey == public_key
        demand(not is_reserved, "service address is reserved by a pending rotation")


def rotate(hub: Hub, operator: str, nonce: int, public_key: bytes, proof: bytes) -> Effect:
    """It takes effect at the start of the second epoch from now, whatever is open then."""
    node = _node_at(hub, operator, nonce)
    demand(not node.banned, "operator is tombstoned")
    demand(node.pending is None, "a service key rotation is already pending")
    if node.previous:
        earliest = node.previous.retired_height + ROTATION_COOLDOWN_BLOCKS
        demand(hub.height >= earliest, f"the previous service key is retained until height {earliest}")
    demand_proof(hub, "TRUEOPEN_SERVICE_KEY_ROTATION_V1", operator, public_key, proof, nonce, nonce + 1)
    demand_key_is_free(hub, public_key)

    def apply() -> None:
        node.pending = Rotation(public_key, hub.height, (hub.epoch + 2) * hub.params.epoch_length_blocks)

    return apply


def revoke(hub: Hub, operator: str, nonce: int, reason: int) -> Effect:
    """It cancels a pending rotation even if the key is revoked already, and open duties do not stop it."""
    node = _node_at(hub, operator, nonce)
    demand(reason in _REVOCATION_REASONS, "reason_code is not valid")

    def apply() -> None:
        node.pending, node.revoked_height = None, node.revoked_height or hub.height
        node.support = {model: replace(support, withdrawn=True) for model, support in node.support.items()}
        hub.pool = replace(hub.pool, members=hub.pool.members - {operator})
        hub.announce_key(node)

    return apply


def _node_at(hub: Hub, operator: str, nonce: int) -> Node:
    node = hub.living_node(operator)
    demand(nonce == node.nonce, f"expected service authorization nonce {nonce}, but it is {node.nonce}")
    return node
