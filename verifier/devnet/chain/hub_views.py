"""The answers of `hub.v1.Query`."""

import re

from verifier.devnet.chain.duties import POOL_SNAPSHOT_ID
from verifier.devnet.chain.hub import NONCE, Node, Participant
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import BUILDERS_PER_TASK, DENOM
from verifier.devnet.chain.rules import Missing, demand, found
from verifier.devnet.chain.spelling import InvalidArgument, Json, amount, base64, paged, wide
from verifier.protocol.framing import digest, u32
from verifier.protocol.records import Named, Record

BUILDER_SET_ID = "devnet"
_CORTEX, _BUILDER = "PARTICIPANT_TYPE_CORTEX", "PARTICIPANT_TYPE_BUILDER"
_ACTIVE_KEY, _ACTIVE_MODEL = "SERVICE_KEY_STATUS_ACTIVE", "MODEL_PROFILE_STATUS_ACTIVE"


def _participant_type(text: str) -> str:
    name = {"1": _CORTEX, "2": _BUILDER}.get(text, text)
    demand(name in (_CORTEX, _BUILDER), "participant_type is not valid", InvalidArgument)
    return name


def current_service_key(chain: Chain, participant_type: str, operator: str) -> Json:
    hub, kind = chain.hub, _participant_type(participant_type)
    is_builder = kind == _BUILDER
    row: Participant | None = (
        hub.builders.get(operator) if is_builder else hub.nodes.get(operator) or hub.workers.get(operator)
    )
    participant = found(row, "service key binding")
    binding = {
        "participant_type": kind,
        "operator_address": operator,
        "service_address": participant.service_address,
        "service_pubkey": base64(participant.service_pubkey),
        f"{'builder' if is_builder else 'cortex'}_service_key_status": _ACTIVE_KEY,
        **wide(service_authorization_nonce=NONCE, current_descriptor_version=int(is_builder)),
    }
    return {"binding": binding}


def service_descriptor(chain: Chain, participant_type: str, operator: str) -> Json:
    is_builder = _participant_type(participant_type) == _BUILDER
    builder = found(chain.hub.builders.get(operator) if is_builder else None, "service descriptor")
    endpoints = [
        {
            "endpoint_kind": f"SERVICE_ENDPOINT_KIND_{kind}",
            "uri": builder.uri + path,
            "protocol_version": "v1",
            "tls_pubkey_hash": builder.tls_pubkey_hash,
        }
        for kind, path in (("NEXUS_GRPC", ""), ("HEALTH_HTTPS", "/healthz"))
    ]
    named = {"participant_type": _BUILDER, "operator_address": operator}
    return {"descriptor": {**named, **wide(descriptor_version=1), "endpoints": endpoints}}


def builder_set(chain: Chain, height: int = 0, set_id: str = BUILDER_SET_ID) -> Json:
    demand(set_id == BUILDER_SET_ID and height <= chain.height, "builder set not found", Missing)
    members = list(chain.hub.builders)
    return {
        "set": {"builder_set_id": set_id, "active_builders": members, "active_builder_count": len(members)}
    }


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
    source = known.manifest.source.model_dump(include={"provider", "repo_id"})
    latest = max(version for known_id, version in chain.hub.profiles if known_id == model_id)
    return {
        "model": {"model_id": model_id, **source, "status": _ACTIVE_MODEL, "latest_profile_version": latest}
    }


def model_support(chain: Chain, operator: str, model_id: bytes) -> Json:
    node = chain.hub.node(operator)
    support = found(node.support.get(model_id), "model support")
    fresh = chain.hub.fresh_support(node, model_id) is not None
    state = {
        "operator_address": operator,
        "model_id": model_id,
        "declared_support": fresh,
        "support_active": fresh and support.active and not node.jail_count,  # it may still be drawn
        "suspend_reason": f"MODEL_SUPPORT_SUSPEND_REASON_{'JAIL' if node.jail_count else 'NONE'}",
        **wide(support_fresh_until_epoch=support.fresh_until_epoch),
    }
    return {"support": state}


def model_capability(chain: Chain, operator: str, model_id: bytes) -> Json:
    support = found(chain.hub.node(operator).support.get(model_id), "model capability")
    able = {"inference_capability": support.inference, "verification_capability": support.verification}
    return {"capability": {"operator_address": operator, "model_id": model_id, **able}}


def _bond_status(chain: Chain, node: Node) -> str:
    if node.jail_count:
        return "TOMBSTONED" if node.banned else "JAILED"
    return "ACTIVE" if chain.hub.effective_bond(node) else "REGISTERED"


def service_bond(chain: Chain, operator: str) -> Json:
    hub, node = chain.hub, chain.hub.node(operator)
    bond = {
        "operator_address": operator,
        "status": f"SERVICE_BOND_STATUS_{_bond_status(chain, node)}",
        "jail_count": node.jail_count,
        "normal_action_count_since_jail": node.clean_duties,
        **wide(
            active_bond=node.bond,
            effective_active_bond=hub.effective_bond(node),
            reserved_liability=hub.reserved(node),
            pending_unbonding_total=0,
            effective_bond_epoch=node.effective_epoch,
        ),
    }
    return {"bond": bond}


def cortex_node(chain: Chain, operator: str) -> Json:
    node = chain.hub.node(operator)
    state = {
        "schema_version": 1,
        "operator_address": operator,
        "current_service_address": node.service_address,
        "current_service_pubkey": base64(node.service_pubkey),
        "service_key_status": _ACTIVE_KEY,
        "active_task_liability_count": node.liabilities,
        "pending_stage_duty_count": 0,
        "pending_evidence_submission_count": 0,
        **wide(
            service_authorization_nonce=NONCE,
            current_descriptor_version=0,
            registered_height=node.registered_height,
            updated_height=node.registered_height,
        ),
    }
    return {"node": state}


def daily_support(chain: Chain, operator: str, epoch: int) -> Json:
    latest = chain.hub.node(operator).confirmed
    _, height, signature = found(latest if latest and latest[0] == epoch else None, "daily support")
    state = {"operator_address": operator, "signature_digest": digest(signature)}
    return {"support": state | wide(epoch=epoch, accepted_height=height)}


def _pool(chain: Chain) -> list[Node]:
    return [node for node in chain.hub.nodes.values() if chain.hub.effective_bond(node) and not node.banned]


def candidate_pool(chain: Chain) -> Json:
    snapshot = {"snapshot_id": POOL_SNAPSHOT_ID, "active_count": len(_pool(chain))}
    return {"snapshot": snapshot | wide(epoch=chain.hub.epoch)}


def pool_members(chain: Chain, snapshot_id: bytes, page_token: bytes, limit: int) -> Json:
    demand(snapshot_id == POOL_SNAPSHOT_ID, "candidate pool snapshot not found", Missing)
    nodes, page = paged([(u32(node.slot), node) for node in _pool(chain)], page_token, limit)
    members = [
        {"slot": node.slot, "operator_address": node.operator, **wide(slot_version=1)} for node in nodes
    ]
    return {"members": members, "page": page}


def params(chain: Chain) -> Json:
    own = chain.params
    proposals = wide(
        open_verify_builder_proposal_window_blocks=own.open_verify_builder_proposal_window_blocks
    )
    groups = {
        "schema_version": 2,
        "epoch": wide(epoch_length_blocks=own.epoch_length_blocks, delta_w_blocks=own.delta_w_blocks),
        "support": {"support_window_epochs": own.support_window_epochs},
        "builder": {"builders_per_task": BUILDERS_PER_TASK, **proposals},
        "service": {
            "jail_clear_normal_action_count": own.jail_clear_normal_action_count,
            "tombstone_jail_count_threshold": own.tombstone_jail_count_threshold,
            "service_bond_min_initial": amount(own.service_bond_min_initial),
            "min_task_liability": amount(own.min_task_liability),
            "objective_forgery_slash_bps": 0,
            "task_liability_order_coverage_bps": 10_000,
            **wide(max_service_material_expiry_blocks=own.max_service_material_expiry_blocks),
        },
        "phase0": {
            "business_denom": DENOM,
            **wide(min_fee_per_gas_numerator=own.min_fee_per_gas, min_fee_per_gas_denominator=1),
        },
    }
    return {"params": groups, "meta": wide(params_version=1, updated_height=1)}
