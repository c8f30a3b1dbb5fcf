"""The checks on a node's own state that it repeats for as long as it runs."""

import time
from contextlib import suppress

from verifier.node.fitness.history import ChainWasReset, blocks_to_store, check_history
from verifier.node.fitness.obstacles import Fitness
from verifier.node.journal.store import DISK_ERRORS
from verifier.node.services import Services

_HISTORY_SECONDS = 60


def foreign_commit_problem(task_id: str) -> str:
    return (
        f"Task {task_id} has a commit of ours that this journal did not make. Stop any other node with this "
        "key; then stop this one, and run `verifier journal acknowledge`"
    )


class Upkeep:
    def __init__(self, services: Services, fitness: Fitness) -> None:
        self._services, self._fitness = services, fitness
        self._history_due = 0.0

    async def check_disk(self) -> None:
        services, troubles = self._services, self._services.troubles
        await services.on_disk(services.journal.heal)
        if task_id := (await services.on_disk(services.journal.meta)).get("foreign_commit"):
            troubles.report("foreign_commit", foreign_commit_problem(task_id))
        has_space = await self._fitness.reserve_space()
        troubles.update("disk", None if has_space else "the disk is too full, or takes no writes")
        self._fitness.unchecked.discard("disk")

    async def check_history(self) -> None:
        services = self._services
        if time.monotonic() < self._history_due:
            return
        meta = await services.on_disk(services.journal.meta)
        try:
            problem = await check_history(services.chain, meta)
        except ChainWasReset as error:
            problem = str(error)
        services.troubles.update("history", problem)
        self._fitness.unchecked.discard("history")
        if not problem:
            is_firm = bool(services.chain.firm_height)  # it is 0 for a start's first seconds
            blocks = await blocks_to_store(services.chain, meta)
            with suppress(*DISK_ERRORS):
                await services.on_disk(services.journal.set_meta, **blocks)
            if is_firm:
                self._history_due = time.monotonic() + _HISTORY_SECONDS
