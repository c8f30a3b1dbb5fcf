"""Keeping the operator's model support fresh. An idle or jailed node has no duties that would renew it."""

import logging

from verifier.errors import Unavailable
from verifier.node.logs import event
from verifier.node.services import Services
from verifier.node.standing import Standing

_RETRY_BLOCKS = 20


class Support:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._warned_epoch = -1
        self._sent_at: int | None = None
        self._tries = 0

    async def keep_fresh(self, standing: Standing) -> None:
        """An operator has one confirmation to an epoch. A later call sees whether it has landed."""
        chain, operator = self._services.chain, self._services.identity.operator
        if standing.epoch != self._warned_epoch:
            self._warned_epoch = standing.epoch
            _warn(standing)
        renewable = list(filter(standing.is_renewable, standing.due_for_confirmation()))
        if not renewable or await chain.has_confirmed_support(operator, standing.epoch):
            self._sent_at, self._tries = None, 0
        elif self._sent_at is None or abs(standing.height - self._sent_at) >= _RETRY_BLOCKS:
            self._sent_at = standing.height
            await self._confirm(renewable)

    async def _confirm(self, models: list[bytes]) -> None:
        """By turns as our own transaction, and through a Builder, which needs no fee from us."""
        services, route = self._services, ("transaction", "builder")[self._tries % 2]
        self._tries += 1
        try:
            if route == "transaction":
                await services.sender.confirm_support(services.identity, models)
            else:
                signed = await services.sender.support_confirmation(services.identity, models)
                builders = await services.chain.builder_set()
                await services.builders.first(builders, lambda builder: builder.confirm_support(signed))
            event("confirming support", models=len(models), route=route)
        except Unavailable as error:
            event("support was not confirmed", logging.WARNING, route=route, error=str(error))


def _warn(standing: Standing) -> None:
    """Of support that the node cannot renew."""
    for model_id in standing.support:
        if not (left := standing.epochs_left(model_id)):
            fix = "run `verifier operator declare`"
        elif standing.is_running_out(model_id):
            fix = "only a completed duty renews it; once it lapses, run `verifier operator declare`"
        else:
            continue
        event("support is running out", logging.WARNING, model_id=model_id.hex(), epochs=left, fix=fix)
