"""The answers of `hub.v1.Query`."""

import re

from verifier.devnet.chain.hub import Node
from verifier.devnet.chain.keys import Participant
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.rules import Missing, demand, found
from verifier.devnet.chain.spelling import InvalidArgument, Json, amount, base64, paged, wide
from verifier.protocol.framing import digest, hash_fields, u32
from verifier.protocol.records import Named, Record

_CORTEX, _BUILDER = "PARTICIPANT_TYPE_CORTEX", "PARTICIPANT_TYPE_BUILDER"
_ACTIVE_MODEL = "MODEL_PROFILE_STATUS_ACTIVE"


def _participant_type(text: str) -> str:
    name = {"1": _CORTEX, "2": _BUILDER}.get(text, text)
    demand(name in (_CORTEX, _BUILDER), "participant_type is not valid", InvalidArgument)
    return name


def _key_status(participant: Participant) -> str:
    return f"SERVICE_KEY_STATUS_{'ACTIVE' if participant.is_active else 'REVOKED'}"


def _key_history(participant: Participant) -> Json:
    state = wide(
        service_authorization_nonce=participant.nonce, revoked_height=participant.revoked_height or None
    )
    if previous := participant.previous:
        state["previous_service_pubkey"] = base64(previous.service_pubkey)
        state |= wide(
            previous_service_authorization_nonce=previous.nonce,
            previous_retired_height=previous.retired_height,
        )
    return state


def current_service_key(chain: Chain, participant_type: str, operator: str) -> Json:
    hub, kind = chain.hub, _participant_type(participant_type)
    is_builder = kind == _BUILDER
    if is_builder:
        participant: Participant = found(hub.builders.get(operator), "service key binding")
    else:
        participant = hub.workers.get(operator) or hub.living_node(operator)
    binding = {
        "participant_type": kind,
        "operator_address": operator,
        "service_address": participant.service_address,
        "service_pubkey": base64(participant.service_pubkey),
        f"{'builder' if is_builder else 'cortex'}_service_key_status": _key_status(participant),
        **_key_history(participant),
        **wide(current_descriptor_version=int(is_builder)),
    }
    if pending := participant.pending:
        binding["pending_rotation"] = {
            "new_service_pubkey": base64(pending.service_pubkey),
            **wide(
                current_service_authorization_nonce=participant.nonce,
                next_service_authorization_nonce=participant.nonce + 1,
                registered_height=pending.registered_height,
                effective_height=pending.effective_height,
            ),
        }
    return {"binding": binding}


def service_descriptor(chain: Chain, participant_type: str, operator: str) -> Json:
    is_builder = _participant_type(participant_type) == _BUILDER
    builder = found(chain.hub.builders.get(operator) if is_builder else None, "service descriptor")
    endpoints = [
        {
            "endpoint_kind": f"SERVICE_ENDPOINT_KIND_{kind}",
            "uri": builder.uri,
            "protocol_version": "v1",
            "tls_pubkey_hash": builder.tls_pubkey_hash,
        }
        for kind in ("NEXUS_GRPC", "OBJECT_GATEWAY_HTTPS", "HEALTH_HTTPS")
    ]
    named = {"participant_type": _BUILDER, "operator_address": operator}
    return {"descriptor": {**named, **wide(descriptor_version=1), "endpoints": endpoints}}


def builder_set_names(members: tuple[str, ...]) -> Json:
    set_hash = hash_fields("DEVNET_BUILDER_SET", *map(str.encode, members))
    return {"builder_set_id": f"devnet-{set_hash[:4].hex()}", "builder_set_hash": set_hash}


def builder_set(chain: Chain, height: int) -> Json:
    """The set now in office answers for every past height."""
    demand(height <= chain.height, "builder set not found", Missing)
    members = chain.hub.builder_set
    return {"set": {**builder_set_names(members), "active_builders": members, **wide(effective_height=1)}}


def _spelt(value: object, name: str = "") -> object:
    """A Profile's settings. Each enum's prefix is its type's name, and only the sizes have 64 bits."""
    if isinstance(value, Record):
        return {key: _spelt(item, key) for key, item in value}
    if isinstance(value, tuple):
        return [_spelt(item) for item in value]
    if isinstance(value, Named):
        return f"{re.sub('(?<=.)(?=[A-Z])', '_', type(value).__name__).upper()}_{value.name}"
    return str(value) if name.endswith("_bytes") else value


def profile(chain: Chain, model_id: bytes, version: int) -> Json:
    known = found(chain.hub.profiles.get((model_id, version)), "profile")
    state = {
        **{name: _spelt(value) for name, value in known.profile},
        "runtime_class": "CAUSAL_LM_PREFILL_LOGPROBS_V1",
        "task_types": ["TASK_TYPE_TEXT_GENERATION", "TASK_TYPE_CHAT"],
        "status": _ACTIVE_MODEL,
        "manifest_uri": "",
        "source": known.manifest.source.model_dump(exclude={"provider", "repo_id"}),
        **wide(
            min_stake=chain.params.service_bond_min_initial,
            challenge_open_window_blocks=chain.params.challenge_open_window_blocks,
        ),
    }
    return {"profile": state}


def model(chain: Chain, model_id: bytes) -> Json:
    known = found(chain.hub.models.get(model_id), "model")
    state = {
        "model_id": model_id,
        **known.manifest.source.model_dump(include={"provider", "repo_id"}),
        "status": _ACTIVE_MODEL,
        "latest_profile_version": max(version for one, version in chain.hub.profiles if one == model_id),
        **wide(support_min_stake=chain.params.service_bond_min_initial),
    }
    return {"model": state}


def models(chain: Chain, page_token: bytes = b"", limit: int = 0) -> Json:
    ids, page = paged([(one, one) for one in sorted(chain.hub.models)], page_token, limit, chain.height)
    return {"models": [model(chain, model_id)["model"] for model_id in ids], "page": page}


def model_support(chain: Chain, operator: str, model_id: bytes) -> Json:
    node = chain.hub.node(operator)
    support = found(node.support.get(model_id), "model support")
    fresh = chain.hub.fresh_support(node, model_id) is not None
    activation = "VERIFIER_ASSIGNED_VALID" if support.activated else "NONE"
    state = {
        "operator_address": operator,
        "model_id": model_id,
        "declared_support": fresh,
        "support_active": fresh and support.activated and not node.jail_count,  # it may still be drawn
        "activation_kind": f"MODEL_SUPPORT_ACTIVATION_KIND_{activation}",
        "suspend_reason": f"MODEL_SUPPORT_SUSPEND_REASON_{'JAIL' if node.jail_count else 'NONE'}",
        **wide(support_fresh_until_epoch=support.fresh_until_epoch),
    }
    return {"support": state}


def model_capability(chain: Chain, operator: str, model_id: bytes) -> Json:
    support = found(chain.hub.node(operator).support.get(model_id), "model capability")
    able = {"inference_capability": support.inference, "verification_capability": support.verification}
    return {"capability": {"operator_address": operator, "model_id": model_id, **able}}


def _bond_status(chain: Chain, node: Node) -> str:
    for holds, status in (
        (node.banned, "TOMBSTONED"),
        (node.exited, "EXITED"),
        (not node.bond, "UNBONDING"),
        (node.jail_count, "JAILED"),
        (chain.hub.effective_bond(node), "ACTIVE"),
    ):
        if holds:
            return status
    return "REGISTERED"


def service_bond(chain: Chain, operator: str) -> Json:
    node = chain.hub.node(operator)
    bond = {
        "operator_address": operator,
        "status": f"SERVICE_BOND_STATUS_{_bond_status(chain, node)}",
        "jail_count": node.jail_count,
        "normal_action_count_since_jail": node.clean_duties,
        **wide(
            active_bond=node.bond,
            effective_active_bond=node.earlier_bond,  # which means nothing from effective_bond_epoch on
            reserved_liability=node.reserved,
            pending_unbonding_total=node.unbonding,
            bond_version=node.bond_version,
            effective_bond_epoch=node.effective_epoch,
        ),
    }
    return {"bond": bond}


def unbondings(chain: Chain, operator: str, status: int, page_token: bytes = b"", limit: int = 0) -> Json:
    demand(status in (1, 2), "status must be OPEN or MATURE", InvalidArgument)
    node, mature = chain.hub.nodes.get(operator), status == 2
    listed = [
        one for one in (node.unbondings if node else ()) if (chain.height >= one.mature_height) == mature
    ]
    rows, page = paged(sorted({entry.id: entry for entry in listed}.items()), page_token, limit, chain.height)
    entries = [
        {
            "unbonding_id": entry.id,
            "operator_address": operator,
            "status": f"UNBONDING_STATUS_{'MATURE' if mature else 'OPEN'}",
            **wide(amount=entry.amount, slash_applied_amount=0),
            **wide(request_height=entry.request_height, mature_height=entry.mature_height),
        }
        for entry in rows
    ]
    return {"entries": entries, "page": page}


def earnings(chain: Chain, operator: str) -> Json:
    """An unknown address has earned nothing, which is no error."""
    earned = amount(chain.hub.earnings.get(operator, 0))
    others = dict.fromkeys(("claimable_service_reward", "claimable_builder_reward"), amount(0))
    return {
        "earnings": {"address": operator, "claimable_task_fee": earned, "claimable_amount": earned, **others}
    }


def cortex_node(chain: Chain, operator: str) -> Json:
    node = chain.hub.living_node(operator)
    state = {
        "schema_version": 1,
        "operator_address": operator,
        "current_service_address": node.service_address,
        "current_service_pubkey": base64(node.service_pubkey),
        "service_key_status": _key_status(node),
        "active_task_liability_count": len(node.liabilities),
        "pending_stage_duty_count": len(node.hands),
        "pending_evidence_submission_count": sum(verify_round == 2 for _, verify_round in node.liabilities),
        **_key_history(node),
        **wide(
            current_descriptor_version=0,
            registered_height=node.registered_height,
            updated_height=node.registered_height,
        ),
    }
    return {"node": state}


def daily_support(chain: Chain, operator: str, epoch: int) -> Json:
    latest = chain.hub.node(operator).confirmed
    confirmed = found(latest if latest and latest.epoch == epoch else None, "daily support")
    state = {"operator_address": operator, "signature_digest": digest(confirmed.signature)}
    return {"support": state | wide(epoch=epoch, accepted_height=confirmed.height)}


def candidate_pool(chain: Chain) -> Json:
    pool = chain.hub.pool
    return {"snapshot": {"snapshot_id": pool.id, "active_count": len(pool.members), **wide(epoch=pool.epoch)}}


def pool_member(node: Node) -> Json:
    return {"operator_address": node.operator, "slot": node.slot, **wide(slot_version=1)}


def pool_members(chain: Chain, snapshot_id: bytes, page_token: bytes = b"", limit: int = 0) -> Json:
    pool = chain.hub.pool
    demand(snapshot_id == pool.id, "candidate pool snapshot not found", Missing)
    rows = [(u32(node.slot), node) for node in chain.hub.nodes.values() if node.operator in pool.members]
    nodes, page = paged(rows, page_token, limit, chain.height)
    return {"members": [pool_member(node) for node in nodes], "page": page}
