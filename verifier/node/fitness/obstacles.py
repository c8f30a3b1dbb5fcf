"""Whether the node is fit for a new duty, and the readings that this rests on."""

import time
from collections.abc import Mapping

from verifier.node import logs
from verifier.node.duty.state import Duty
from verifier.node.fitness.exposure import Exposure
from verifier.node.journal.record import DutyKey, DutyRecord
from verifier.node.metrics import Obstacles
from verifier.node.services import Services
from verifier.node.standing import LAG_BLOCKS, Standing, read_standing

_STALE_SECONDS = 30


class Fitness:
    def __init__(self, services: Services, duties: Mapping[DutyKey, Duty]) -> None:
        self.standing: Standing | None = None
        self.draining = False
        self.unchecked = {"standing", "duties", "history", "disk"}  # each is looked at once before a hand
        self._services, self._duties = services, duties
        self._has_revealed = False
        # A duty leaves `duties` when it settles, and must count until a later standing shows that.
        self._ended: dict[DutyKey, DutyRecord] = {}

    @property
    def at_risk(self) -> list[DutyRecord]:
        return [duty.record for duty in self._duties.values() if duty.record.at_risk]

    @property
    def exposure(self) -> Exposure | None:
        if not self.standing:
            return None
        return Exposure.of(self.standing, self._records(), self._has_revealed, self._services.settings.duties)

    def remember(self, record: DutyRecord) -> None:
        self._ended[record.key] = record

    def _records(self) -> list[DutyRecord]:
        return [*self._ended.values(), *(duty.record for duty in self._duties.values())]

    async def read_standing(self) -> Standing:
        services = self._services
        height = services.clock.height - LAG_BLOCKS
        faults = [record for record in self._records() if record.may_jail(height) and not record.at_risk]
        standing = await read_standing(
            services.settings, services.chain, services.identity, services.sender, faults
        )
        self._has_revealed = self._has_revealed or await services.on_disk(services.journal.has_revealed)
        height = standing.height - LAG_BLOCKS
        stored = await services.on_disk(services.journal.unsettled, height)
        kept = [record for record in self._ended.values() if (record.settled_height or 0) > height]
        self.standing, self._ended = standing, {record.key: record for record in (*stored, *kept)}
        self.unchecked.discard("standing")
        return standing

    async def reserve_space(self, more: int = 0) -> bool:
        services = self._services
        needed = more + sum(record.reserved_bytes for record in self.at_risk)
        least_free = services.settings.duties.min_free_disk_bytes
        return await services.on_disk(services.journal.hold_space, needed, least_free)

    def obstacles(self) -> Obstacles:
        """What keeps the node from any new duty. Being busy is not among them."""
        services = self._services
        found: dict[str, object] = {
            "draining": self.draining and "the node is stopping",
            "starting": self.unchecked and f"not checked yet: {', '.join(sorted(self.unchecked))}",
            "log": logs.problem(),
            "journal": services.journal.problem,
            "chain": services.clock.problem,
            "model": services.models.problem,
            "streams": not services.candidacy.connected and self._why_no_stream(),
        }
        if self.standing:
            found |= self._on_chain(self.standing, found["chain"])
        return services.troubles.found | {label: str(reason) for label, reason in found.items() if reason}

    def _why_no_stream(self) -> str:
        problems = self._services.candidacy.problems
        causes = "; ".join(f"{builder}: {problem}" for builder, problem in problems.items())
        return f"no stream to a Builder is bound ({causes or 'none has been opened yet'})"

    def _on_chain(self, standing: Standing, clock_problem: object) -> dict[str, object]:
        exposure, needed = self.exposure, standing.fees_for(1)
        is_stale = time.monotonic() - standing.read_at > _STALE_SECONDS
        return {
            "chain": clock_problem or (is_stale and "the operator's standing cannot be read"),
            "fees": standing.balance < needed
            and f"{self._services.identity.key.address} needs {standing.amount(needed)} to pay for a rescue",
            "bond": standing.bond_problem(),
            "support": not any(map(standing.epochs_left, standing.support))
            and "no model's support is declared and fresh. Run `verifier operator declare`.",
            "jail": exposure and exposure.problem,
        }
