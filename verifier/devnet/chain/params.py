"""The chain's parameters. The defaults are those of the latest testnet genesis seen."""

from dataclasses import dataclass, fields

from verifier.errors import BadInput
from verifier.models.build import LOCAL_CHAIN_ID

DENOM = "uusdc"
VERIFIERS_PER_ROUND = 3
BUILDERS_PER_TASK = 3
WINDOW_RATIO_PPM, WINDOW_MIN, WINDOW_MAX = 100_000, 4, 21


@dataclass(frozen=True, kw_only=True)
class Params:
    chain_id: str = LOCAL_CHAIN_ID
    block_seconds: float | None = 0.5  # None: blocks are made only by `step`

    # From the Worker's receipt to selection.
    delta_w_blocks: int = 1
    open_verify_builder_proposal_window_blocks: int = 10
    self_rescue_margin_blocks: int = 10
    verify_open_deadline_blocks: int = 60
    # Round 1.
    commit_window_blocks: int = 20
    reveal_window_blocks: int = 10
    # Round 2.
    challenge_open_window_blocks: int = 100
    challenge_handraise_window_blocks: int = 5
    challenge_commit_window_blocks: int = 30
    challenge_reveal_window_blocks: int = 20
    # After the rounds.
    settle_margin_blocks: int = 1
    max_evidence_retention_blocks: int = 1000
    task_terminal_summary_retention_blocks: int = 1000
    # Operators.
    epoch_length_blocks: int = 120
    support_window_epochs: int = 180
    jail_clear_normal_action_count: int = 1
    tombstone_jail_count_threshold: int = 3
    service_bond_min_initial: int = 1_000_000
    min_task_liability: int = 15_000
    max_service_material_expiry_blocks: int = 604_800
    min_fee_per_gas: int = 1

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if isinstance(value, int | float) and not value > 0:
                raise BadInput(f"the devnet's {item.name} must be above 0, not {value}")
        handraises = self.open_verify_builder_proposal_window_blocks + self.self_rescue_margin_blocks
        if (selection := handraises + 2 * self.delta_w_blocks) >= self.verify_open_deadline_blocks:
            raise BadInput(f"verify_open_deadline_blocks must be above {selection}, when Verifiers are drawn")

    @property
    def collection_window_blocks(self) -> int:
        """The chain requires every reveal deadline of round 1 to fall inside it."""
        return 2 * (self.commit_window_blocks + self.reveal_window_blocks)
