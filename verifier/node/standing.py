"""The operator's standing on chain, read in one pass, and what in it rules out a new duty."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import Bond, HubParams, ModelSupport, ProfileState, TaskParams
from verifier.network.identity import Identity
from verifier.node.journal.record import DutyKey, DutyRecord
from verifier.node.models import Key
from verifier.node.settings import Settings

LAG_BLOCKS = 3  # by which a row may be older than the height that was read before it
TRANSACTIONS_A_DUTY = 3  # a report, and its commit and reveal sent by ourselves


@dataclass(frozen=True)
class Problem:
    detail: str
    fix: str

    def __str__(self) -> str:
        return f"{self.detail}. {self.fix}"


@dataclass(frozen=True)
class Standing:
    height: int
    hub: HubParams
    task: TaskParams
    bond: Bond | None
    liabilities: int  # the operator's unsettled duties, by the chain's count
    settled: frozenset[DutyKey]  # faults of ours that the bond's jail count already shows
    balance: int
    fee: int  # a generous figure for one transaction
    earnings: int
    support: dict[bytes, ModelSupport | None]
    profiles: dict[Key, ProfileState | None]
    read_at: float = field(default_factory=time.monotonic)

    @property
    def epoch(self) -> int:
        return self.hub.epoch_of(self.height)

    @property
    def jail_count(self) -> int:
        return self.bond.jail_count if self.bond else 0

    @property
    def bond_in_effect(self) -> int:
        return self.bond.in_effect(self.epoch) if self.bond else 0

    @property
    def free_bond(self) -> int:
        return self.bond.free(self.epoch) if self.bond else 0

    @property
    def bond_needed(self) -> int:
        """For the Profile that asks least. A Task's own figure is checked with the Task."""
        stakes = (state.min_stake for state in self.profiles.values() if state)
        return max(min(stakes, default=0), self.hub.min_task_liability)

    def amount(self, units: int) -> str:
        return f"{units:,} {self.hub.business_denom}"

    def fees_for(self, duties: int) -> int:
        return TRANSACTIONS_A_DUTY * duties * self.fee

    def epochs_left(self, model_id: bytes) -> int:
        """How long support stays fresh. It has lapsed at 0."""
        support = self.support[model_id]
        return support.epochs_left(self.epoch) if support else 0

    def support_blocks_left(self, model_id: bytes) -> int:
        return max(0, (self.epoch + self.epochs_left(model_id)) * self.hub.epoch_length_blocks - self.height)

    def due_for_confirmation(self) -> list[bytes]:
        """Models whose support is past half its life."""
        half = self.hub.support_window_epochs // 2
        return [model_id for model_id in self.support if 0 < self.epochs_left(model_id) <= half]

    def is_renewable(self, model_id: bytes) -> bool:
        return bool((support := self.support[model_id]) and support.is_renewable)

    def is_running_out(self, model_id: bytes) -> bool:
        return model_id in self.due_for_confirmation() and not self.is_renewable(model_id)

    def profile_problem(self, key: Key) -> str | None:
        if not (state := self.profiles[key]) or not state.is_open:
            return "its Profile is frozen or delisted"
        if state.profile.uses_anchors:
            return "its Profile is checked by an anchor audit, in which this node takes no part"
        return None

    def bond_problem(self, needed: int | None = None) -> Problem | None:
        """Why the chain would draw nobody with this bond. A bond that is fully reserved is only busy."""
        bond, amount, needed = self.bond, self.amount, needed or self.bond_needed
        if bond and bond.status == "TOMBSTONED":
            return Problem("the operator is banned for good", "The chain releases no bond after a ban.")
        if bond and self.bond_in_effect < needed <= bond.active_bond:
            start = bond.effective_bond_epoch * self.hub.epoch_length_blocks
            detail = f"{amount(bond.active_bond)} is bonded, and takes effect at block {start}"
            return Problem(detail, f"Wait {start - self.height:,} blocks. There is nothing more to pay.")
        if not bond or self.bond_in_effect < needed:
            short = needed - (bond.active_bond if bond else 0)
            fix = f"Add {amount(short)} with `verifier operator top-up`. It counts from the next epoch."
            return Problem(f"{amount(self.bond_in_effect)} is in effect, and {needed:,} is needed", fix)
        if bond.pending_unbonding_total >= self.bond_in_effect:
            detail = f"{amount(bond.pending_unbonding_total)} is unbonding, which is no less than the bond"
            return Problem(detail, "Run `verifier operator withdraw` once it has matured.")
        return None


async def read_standing(
    settings: Settings, chain: Chain, identity: Identity, sender: Sender, faults: Iterable[DutyRecord] = ()
) -> Standing:
    """`faults` are duties that the journal expects a jailing for. They may have settled since it looked."""
    operator, hub, height = identity.operator, await chain.hub_params(), await chain.height()
    tasks = {record.key: await chain.task(bytes.fromhex(record.task_id)) for record in faults}
    settled_at = {key: task.settled_height for key, task in tasks.items() if task}
    bond, node = await chain.bond(operator), await chain.cortex_node(operator)
    keys = [served.key for served in settings.profiles]
    return Standing(
        height=height,
        hub=hub,
        task=await chain.task_params(),
        bond=bond,
        liabilities=node.active_task_liability_count if node else 0,
        settled=frozenset(key for key, at in settled_at.items() if at and at <= height - LAG_BLOCKS),
        balance=await chain.balance(identity.key.address, hub.business_denom),
        fee=await sender.fee(),
        earnings=await chain.earnings(operator),
        support={model_id: await chain.model_support(operator, model_id) for model_id, _ in keys},
        profiles={key: await chain.profile(*key) for key in keys},
    )
