"""The chain's parameters, under its own names. The windows are those of upstream's fast genesis seeds."""

from dataclasses import dataclass, fields

from verifier.errors import BadInput
from verifier.models.build import LOCAL_CHAIN_ID

DENOM = "uusdc"
BPS = 10_000
VERIFIERS_PER_ROUND = 3
STAKE_WEIGHT_PPM, PERFORMANCE_WEIGHT_PPM = 200_000, 800_000
MAX_UNBONDING_ENTRIES = 16  # open at once, and withdrawn by one message
MAX_EVIDENCE_POSITIONS = 64


@dataclass(frozen=True, kw_only=True)
class Params:
    chain_id: str = LOCAL_CHAIN_ID
    block_seconds: float | None = 0.5  # None: blocks are made only by `step`

    # From the Worker's receipt to selection.
    delta_w_blocks: int = 1
    open_verify_builder_proposal_window_blocks: int = 10
    self_rescue_margin_blocks: int = 10
    verify_open_deadline_blocks: int = 60
    verifier_candidate_ratio_ppm: int = 100_000
    verifier_candidate_window_min: int = 4
    verifier_candidate_window_max: int = 21
    # Round 1.
    commit_window_blocks: int = 20
    reveal_window_blocks: int = 10
    verifier_value_evidence_window_blocks: int = 10
    # Round 2.
    challenge_open_window_blocks: int = 100
    challenge_handraise_window_blocks: int = 5
    challenge_commit_window_blocks: int = 30
    challenge_reveal_window_blocks: int = 20
    challenge_open_bond: int = 100_000
    challenge_fault_slash_bps: int = 0
    challenge_inconclusive_bond_slash_bps: int = 0
    # Settlement. The testnet's price is 10, at which any Task's pay rounds down to nothing.
    settle_margin_blocks: int = 1
    price_bid: int = 30_000_000  # uusdc for a million output tokens
    verify_ratio_bps: int = 1000
    maintenance_rate_bps: int = 0
    result_reveal_missing_slash_bps: int = 0
    objective_forgery_slash_bps: int = 300
    max_evidence_retention_blocks: int = 1000
    task_terminal_summary_retention_blocks: int = 1000
    # Operators.
    epoch_length_blocks: int = 120
    support_window_epochs: int = 180
    jail_clear_normal_action_count: int = 1
    tombstone_jail_count_threshold: int = 3
    service_bond_min_initial: int = 1_000_000
    service_unbonding_period_blocks: int = 240
    min_task_liability: int = 15_000
    task_liability_order_coverage_bps: int = 10_000
    max_service_material_expiry_blocks: int = 604_800
    min_claim_amount: int = 1

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if item.name.endswith("_bps"):
                if not 0 <= value <= BPS:
                    raise BadInput(f"the devnet's {item.name} must be from 0 to {BPS}, not {value}")
            elif item.name == "challenge_open_bond":
                if value < 0:
                    raise BadInput(f"the devnet's {item.name} must not be negative")
            elif isinstance(value, int | float) and not 0 < value < 2**63:
                raise BadInput(f"the devnet's {item.name} must be above 0 and fit 63 bits, not {value}")
        handraises = self.open_verify_builder_proposal_window_blocks + self.self_rescue_margin_blocks
        if (selection := handraises + 2 * self.delta_w_blocks) >= self.verify_open_deadline_blocks:
            raise BadInput(f"verify_open_deadline_blocks must be above {selection}, when Verifiers are drawn")

    @property
    def collection_window_blocks(self) -> int:
        """The chain requires every reveal deadline of round 1 to fall inside it."""
        return 2 * (self.commit_window_blocks + self.reveal_window_blocks)
