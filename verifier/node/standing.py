"""The operator's standing on chain, and what in it is an obstacle to a new duty."""

from dataclasses import dataclass

from verifier.errors import BadInput
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import Bond, HubParams, ModelSupport, ProfileState, TaskParams
from verifier.network.identity import Identity
from verifier.node.models import Key
from verifier.node.settings import Settings
from verifier.protocol.signatures import SigningKey


async def identify(settings: Settings, chain: Chain, key: SigningKey) -> Identity:
    binding = await chain.service_key(settings.operator)
    if binding is None:
        raise BadInput(f"{settings.operator} is not registered; run `verifier operator register`")
    if binding.service_pubkey != key.public_key:
        raise BadInput(f"the keystore holds {key.address}, but the operator's service key is another")
    if not binding.is_active:
        raise BadInput(f"the service key's status is {binding.status}, not ACTIVE")
    return Identity(settings.chain.id, settings.operator, key, binding.service_authorization_nonce)


@dataclass(frozen=True)
class Standing:
    height: int
    hub: HubParams
    task: TaskParams
    bond: Bond | None
    balance: int
    fee: int  # a generous figure for one transaction
    key_is_current: bool
    support: dict[bytes, ModelSupport | None]
    profiles: dict[Key, ProfileState | None]

    @property
    def epoch(self) -> int:
        return self.height // self.hub.epoch_length_blocks

    @property
    def jail_count(self) -> int:
        return self.bond.jail_count if self.bond else 0

    @property
    def min_stake(self) -> int:
        return max((state.min_stake for state in self.profiles.values() if state), default=0)

    def is_open(self, key: Key) -> bool:
        state = self.profiles[key]
        return state is not None and state.is_open

    def epochs_left(self, model_id: bytes) -> int:
        """How long support stays fresh. It has lapsed at 0."""
        support = self.support[model_id]
        return (
            max(0, support.support_fresh_until_epoch - self.epoch)
            if support and support.declared_support
            else 0
        )

    def fees_for(self, duties: int) -> int:
        """Each duty may need a report, and its commit and reveal sent by ourselves."""
        return 3 * duties * self.fee

    def due_for_confirmation(self) -> list[bytes]:
        """Models whose support is past half its life. Only a completed duty makes it renewable."""
        half = self.hub.support_window_epochs // 2
        return [model_id for model_id in self.support if 0 < self.epochs_left(model_id) <= half]


async def read_standing(settings: Settings, chain: Chain, identity: Identity, sender: Sender) -> Standing:
    operator, hub = identity.operator, await chain.hub_params()
    binding = await chain.service_key(operator)
    keys = [(served.model_id, served.version) for served in settings.profiles]
    return Standing(
        height=await chain.height(),
        hub=hub,
        task=await chain.task_params(),
        bond=await chain.bond(operator),
        balance=await chain.balance(identity.key.address, hub.business_denom),
        fee=await sender.fee(),
        key_is_current=bool(
            binding and binding.is_active and binding.service_authorization_nonce == identity.nonce
        ),
        support={model_id: await chain.model_support(operator, model_id) for model_id, _ in keys},
        profiles={key: await chain.profile(*key) for key in keys},
    )
