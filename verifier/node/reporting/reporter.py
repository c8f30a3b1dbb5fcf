"""Telling the operator how the node is: in the log, in the gauges and in the journal."""

import logging
import math
import time
from contextlib import suppress

from verifier.node.fitness.obstacles import Fitness
from verifier.node.journal.record import Step
from verifier.node.journal.store import DISK_ERRORS
from verifier.node.logs import event
from verifier.node.metrics import Obstacles
from verifier.node.reporting.heartbeat import Heartbeat
from verifier.node.services import Services

_PART_OF_STARTING = "starting", "chain", "model", "streams"
_REMINDER_SECONDS, _ENDPOINT_SECONDS = 3600, 600


class Reporting:
    def __init__(self, services: Services, fitness: Fitness) -> None:
        self.start_seconds: float | None = None
        self._services, self._fitness = services, fitness
        self._logged: dict[str, float] = {}  # when each obstacle that still stands was last logged
        self._was_ready = False
        self._passed_over: dict[str, float] = {}  # when each endpoint's trouble was last logged
        services.metrics.obstacles = fitness.obstacles
        services.metrics.gauges = self._gauges

    async def log_changes(self) -> None:
        obstacles, now = self._fitness.obstacles(), time.monotonic()
        if not obstacles and (self._logged or not self._was_ready):
            event("ready")
            self._was_ready = True
        self._logged = {label: at for label, at in self._logged.items() if label in obstacles}
        for label, reason in obstacles.items():
            if label not in self._logged or now - self._logged[label] > _REMINDER_SECONDS:
                is_expected = label == "draining" or (label in _PART_OF_STARTING and not self._was_ready)
                level = logging.INFO if is_expected else logging.WARNING
                event("no new duties", level, obstacle=label, reason=reason)
                self._logged[label] = now

    async def log_endpoints(self) -> None:
        """While one endpoint works, nothing else would show that its fallbacks do not."""
        now = time.monotonic()
        for name, why in self._services.chain.endpoint_problems().items():
            if now - self._passed_over.get(name, -math.inf) > _ENDPOINT_SECONDS:
                self._passed_over[name] = now
                event("an endpoint is passed over", logging.WARNING, endpoint=name, reason=why)

    async def store(self) -> None:
        """The height is only for showing: nothing that the node decides rests on a stored one."""
        services, clock = self._services, self._services.clock
        with suppress(*DISK_ERRORS):  # the journal's own `problem` tells of it
            await services.on_disk(
                services.journal.set_meta,
                heartbeat=self._heartbeat(self._fitness.obstacles()).model_dump_json(),
                height=clock.height,
                block_time=None,
                block_seconds=clock.block_seconds,
                seen_at=clock.seen_at,
            )

    def _heartbeat(self, obstacles: Obstacles) -> Heartbeat:
        candidacy, standing = self._services.candidacy, self._fitness.standing
        problems = {builder: str(problem) for builder, problem in candidacy.problems.items()}
        return Heartbeat(
            time=time.time(),
            obstacles=obstacles,
            denom=standing.hub.business_denom if standing else None,
            start_seconds=self.start_seconds,
            models=self._services.models.loaded(),
            streams=dict.fromkeys(candidacy.bound) | problems,
        )

    def _gauges(self) -> dict[str, float | None]:
        services, fitness, clock = self._services, self._fitness, self._services.clock
        unscored = [record for record in fitness.at_risk if record.step == Step.SELECTED]
        gauges = {
            "height": clock.height,
            "block_seconds": clock.block_seconds,
            "at_risk": len(fitness.at_risk),
            "queue_duties": len(unscored),
            "queue_tokens": sum(record.tokens for record in unscored),
            "tokens_per_second": sum(model.tokens_per_second for model in services.models.loaded()),
            "start_seconds": self.start_seconds,
            "endpoints_failing": len(services.chain.endpoint_problems()),
            "streams": len(services.candidacy.bound),
            "streams_missing": len(services.candidacy.problems),
        }
        if not (standing := fitness.standing) or not (exposure := fitness.exposure):
            return gauges
        support_blocks = min(map(standing.support_blocks_left, standing.support), default=0)
        return gauges | {
            "exposure": exposure.total,
            "cap": exposure.cap,
            "commit_window_seconds": standing.task.commit_window_blocks * clock.block_seconds,
            "jail_count": standing.jail_count,
            "fee_balance": standing.balance,
            "fees_needed": standing.fees_for(max(exposure.cap, 1)),
            "bond": standing.bond_in_effect,
            "bond_free": standing.free_bond,
            "bond_needed": standing.bond_needed,
            "support_seconds_left": support_blocks * clock.block_seconds,
            "earnings_claimable": standing.earnings,
        }
