"""The two modules' parameters, in the chain's groups."""

from verifier.devnet.chain import params as constants
from verifier.devnet.chain.endpoints import Endpoint
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rules import Unimplemented, demand
from verifier.devnet.chain.spelling import Json, amount, wide


def _pick(params: Params, *names: str) -> Json:
    """Counts of blocks have 64 bits, and the rest 32."""
    values = {name: getattr(params, name) for name in names}
    return {name: str(value) if name.endswith("_blocks") else value for name, value in values.items()}


def _task_groups(own: Params) -> Json:
    deadlines = "verify_open_deadline", "commit_window", "reveal_window", "collection_window", "settle_margin"
    window = "ratio_ppm", "window_min", "window_max"
    return {
        "schema_version": 1,
        "deadlines": _pick(own, *(f"{name}_blocks" for name in deadlines), "self_rescue_margin_blocks"),
        "weights": {
            **_pick(own, *(f"verifier_candidate_{name}" for name in window)),
            "verifier_stake_weight_ppm": constants.STAKE_WEIGHT_PPM,
            "verifier_performance_weight_ppm": constants.PERFORMANCE_WEIGHT_PPM,
            "selected_verifier_count": constants.VERIFIERS_PER_ROUND,
        },
        "verification": _pick(own, "result_reveal_missing_slash_bps"),
        "evidence": {
            **_pick(own, "max_evidence_retention_blocks", "verifier_value_evidence_window_blocks"),
            "max_verifier_value_evidence_positions": constants.MAX_EVIDENCE_POSITIONS,
        },
        "cleanup": _pick(own, "task_terminal_summary_retention_blocks"),
        "generation": wide(max_output_tokens=131_072),
        "fee": _pick(own, "maintenance_rate_bps"),
        "dispatch": wide(record_deadline_blocks=600),
        "challenge": {
            "max_verify_round": 2,
            "challenge_verifier_count": constants.VERIFIERS_PER_ROUND,
            "challenge_open_bond": amount(own.challenge_open_bond),
            **_pick(own, "challenge_inconclusive_bond_slash_bps", "challenge_fault_slash_bps"),
            **wide(
                candidate_window_delay_blocks=own.delta_w_blocks,
                handraise_window_blocks=own.challenge_handraise_window_blocks,
                assignment_delay_blocks=own.delta_w_blocks,
                commit_window_blocks=own.challenge_commit_window_blocks,
                reveal_window_blocks=own.challenge_reveal_window_blocks,
            ),
        },
    }


def task_module(chain: Chain) -> Json:
    return {"params": _task_groups(chain.params), "meta": wide(params_version=chain.params_version)}


def frozen(chain: Chain, endpoint: Endpoint, task_id: bytes) -> Json:
    demand(not endpoint.lacks_frozen_params, "Not Implemented", Unimplemented)
    terms = chain.task(task_id).terms
    return {"params": _task_groups(terms.params), **wide(params_version=terms.params_version)}


def hub_module(chain: Chain) -> Json:
    own = chain.params
    groups = {
        "schema_version": 2,
        "epoch": _pick(own, "epoch_length_blocks", "delta_w_blocks"),
        "support": {**_pick(own, "support_window_epochs"), "max_supported_models_per_operator": 256},
        "builder": {"builder_set_cap": 15, **_pick(own, "open_verify_builder_proposal_window_blocks")},
        "service": {
            **_pick(own, "jail_clear_normal_action_count", "tombstone_jail_count_threshold"),
            **_pick(own, "objective_forgery_slash_bps", "task_liability_order_coverage_bps"),
            **_pick(own, "service_unbonding_period_blocks", "max_service_material_expiry_blocks"),
            "max_open_unbonding_entries_per_operator": constants.MAX_UNBONDING_ENTRIES,
            "max_unbonding_withdraw_items_per_tx": constants.MAX_UNBONDING_ENTRIES,
            "service_bond_min_initial": amount(own.service_bond_min_initial),
            "min_task_liability": amount(own.min_task_liability),
        },
        "reward": {"min_claim_amount": amount(own.min_claim_amount)},
        "phase0": {  # no fee check reads this price: each endpoint has its own
            "business_denom": constants.DENOM,
            **wide(min_fee_per_gas_numerator=1, min_fee_per_gas_denominator=1),
        },
    }
    return {"params": groups, "meta": wide(params_version=chain.params_version)}
