"""Following the operator's service key. A rotation takes effect at a fixed height, whatever is open."""

import asyncio

from verifier.errors import BadInput
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import PendingRotation
from verifier.node.keys import Keyring
from verifier.node.logs import event
from verifier.node.services import Services
from verifier.node.standing import TRANSACTIONS_A_DUTY
from verifier.protocol.signatures import SigningKey

_PAUSE_SECONDS = 2


async def require_fees(chain: Chain, sender: Sender, successor: SigningKey) -> None:
    """The old service account's balance does not move with a rotation."""
    denom, needed = (await chain.hub_params()).business_denom, TRANSACTIONS_A_DUTY * await sender.fee()
    if await chain.balance(successor.address, denom) < needed:
        raise BadInput(
            f"the next service key cannot pay fees: send {needed:,} {denom} to {successor.address}"
        )


class Rotation:
    def __init__(self, services: Services, keys: Keyring) -> None:
        self._services, self._keys = services, keys
        self._pending: PendingRotation | None = None

    async def follow(self) -> None:
        services, keys = self._services, self._keys
        binding = await services.chain.service_key(services.settings.operator)
        if not binding or binding.service_authorization_nonce < services.identity.nonce:
            return  # an endpoint that lags
        self._pending = binding.pending_rotation
        try:
            identity = await keys.identify(services.settings, binding)
            if identity.nonce != services.identity.nonce:
                services.sign_as(identity)
                event("the service key was rotated", address=identity.key.address, nonce=identity.nonce)
            if successor := await keys.successor(services.settings, binding):
                await require_fees(services.chain, services.sender, successor)
        except BadInput as error:
            services.troubles.report("key", str(error))
        else:
            services.troubles.clear("key")

    async def pause(self) -> None:
        """One block when a rotation is near, since nothing signed with the old key lands after it."""
        clock = self._services.clock
        if self._pending and clock.seconds_until(self._pending.effective_height) < 4 * _PAUSE_SECONDS:
            await clock.tick()
        else:
            await asyncio.sleep(_PAUSE_SECONDS)
