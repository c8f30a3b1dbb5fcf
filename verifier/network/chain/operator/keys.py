"""Replacing and revoking the service key."""

from verifier.errors import BadInput, Unavailable
from verifier.network.chain import transactions
from verifier.network.chain.operator.plan import Plan, Position, count
from verifier.network.chain.transactions import Revocation
from verifier.network.keystore import RotationProof
from verifier.protocol.signatures import account_address

ROTATION_EPOCHS = 2


async def plan_rotation(position: Position, proof: RotationProof) -> Plan:
    key, operator = position.require_key(), position.address
    proof.require_for(position.block.chain_id, operator)
    position.require_not_banned()
    nonce, service = key.service_authorization_nonce, account_address(proof.service_pubkey)
    if pending := key.pending_rotation:
        raise BadInput(
            f"a rotation to {account_address(pending.new_service_pubkey)} is already pending until "
            f"{position.when(pending.effective_height)}; only a revocation cancels it"
        )
    if proof.service_pubkey == key.service_pubkey:
        raise BadInput(f"{service} is the current service key; make another with `verifier keys new`")
    if proof.nonce != nonce:
        raise BadInput(
            f"the proof is for nonce {proof.nonce}; make it again with `keys prove --nonce {nonce}`"
        )
    effective = position.hub.start_of(position.hub.epoch_of(position.height + 1) + ROTATION_EPOCHS)
    notes = [
        f"It takes effect at {position.when(effective)}, whatever duties are open then. "
        "Only a revocation can stop it.",
        "The node must hold both keys by then: put the new keystore beside its settings as "
        "next-service-key.json, with the same password, and check with `verifier doctor`.",
    ]
    if not key.is_active:
        notes.append("The revocation ended every declaration, so declare each model again after that height.")
    traps = []
    if not await position.chain.balance(service, position.hub.business_denom):
        traps.append(
            f"The new key's account is empty, and the old one's fees do not move. Fund it first, with "
            f"`verifier operator send {service}`."
        )
    if service == operator:
        traps.append("The new key is the operator's own. Whoever takes the node could then move the bond.")
    return Plan(
        transactions.rotate_message(operator, proof.service_pubkey, proof.service_key_proof, nonce),
        f"Replace the service key {key.service_address} with {service}",
        {"service_address": service, "nonce": nonce + 1, "effective_height": effective},
        notes,
        traps,
    )


async def plan_revocation(position: Position, reason: Revocation) -> Plan:
    key = position.require_key()
    facts: dict[str, object] = {"service_address": key.service_address}
    if not key.is_active and not key.pending_rotation:
        return Plan(None, f"The service key {key.service_address} is already revoked", facts)
    traps = []
    if duties := await _duties_at_risk(position):
        ban = position.hub.tombstone_jail_count_threshold - position.require_bond().jail_count
        traps.append(
            f"The operator has {count(duties, 'open duty or raised hand', 'open duties or raised hands')}. "
            f"A duty cannot be finished without the key, each is a jailing, and {ban} more would ban the "
            "operator and lock its bond for good. Stop the node, which finishes them, and revoke then."
        )
    if pending := key.pending_rotation:
        traps.append(f"This cancels the pending rotation to {account_address(pending.new_service_pubkey)}.")
    return Plan(
        transactions.revoke_message(position.address, key.service_authorization_nonce, reason),
        f"Revoke the service key {key.service_address}",
        facts,
        [
            "It acts at once, ends every model declaration, and cannot be undone.",
            "The way back is `verifier operator rotate-key`, up to two epochs' wait, and new declarations.",
        ],
        traps,
    )


async def _duties_at_risk(position: Position) -> int:
    node = position.node
    try:
        duties = len(await position.chain.active_tasks(position.address))
    except Unavailable:  # a duty in round 2 fails the whole query
        duties = max(1, node.active_task_liability_count if node else 0)
    return max(duties, node.pending_stage_duty_count if node else 0)
