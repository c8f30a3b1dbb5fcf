"""The state folder: its disk, its journal, and the node that may be running in it."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from verifier.engine.sizes import size_text
from verifier.errors import VerifierError
from verifier.node.doctor.finding import Finding, Status, failed, judged, passed
from verifier.node.journal import queries
from verifier.node.journal.database import JOURNAL_FILE, open_for_reading, read_meta, require_owner
from verifier.node.journal.lock import is_locked
from verifier.node.journal.record import DutyRecord
from verifier.node.reporting.heartbeat import Heartbeat
from verifier.node.settings import Settings


@dataclass(frozen=True)
class State:
    is_running: bool
    meta: dict[str, str] = field(default_factory=dict)
    unfinished: list[DutyRecord] = field(default_factory=list)
    has_revealed: bool = False
    last_task: bytes | None = None
    problem: str | None = None

    @property
    def at_risk(self) -> int:
        return sum(record.at_risk for record in self.unfinished)

    @property
    def heartbeat(self) -> Heartbeat | None:
        """That of a node which is running now."""
        return Heartbeat.read(self.meta) if self.is_running else None


def read_state(settings: Settings) -> State:
    is_running = is_locked(settings.state_dir)
    if not (settings.state_dir / JOURNAL_FILE).exists():
        return State(is_running)
    try:
        with closing(open_for_reading(settings.state_dir)) as connection:
            require_owner(meta := read_meta(connection), settings.chain.id, settings.operator)
            last = queries.find_duties(connection, "selected_height > 0 ORDER BY rowid DESC LIMIT 1")
            last_task = bytes.fromhex(last[0].task_id) if last else None
            return State(
                is_running, meta, queries.unfinished(connection), queries.has_revealed(connection), last_task
            )
    except (VerifierError, sqlite3.Error) as error:
        return State(is_running, problem=str(error))


def examine_state(settings: Settings, state: State) -> list[Finding]:
    folder, least = settings.state_dir, settings.duties.min_free_disk_bytes
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    disk = judged(
        "disk", free >= least, f"{size_text(free)} free", f"Keep {size_text(least)} free in {folder}."
    )
    return [disk, _journal(state), *_node(state)]


def _journal(state: State) -> Finding:
    if state.problem:
        return failed("journal", state.problem, "Point state_dir at this operator's live journal.")
    if task_id := state.meta.get("foreign_commit"):
        fix = "Stop any other node with this key; then stop this one, and run `verifier journal acknowledge`."
        return failed("journal", f"Task {task_id} has a commit that this journal did not make", fix)
    return passed("journal", "it is this operator's" if state.meta else "none yet; the first run creates it")


def _node(state: State) -> list[Finding]:
    if beat := state.heartbeat:
        detail = "running" + "".join(f"; {label}: {reason}" for label, reason in beat.obstacles.items())
        return [judged("node", not beat.obstacles, detail, "It raises no hand until that ends.", Status.WARN)]
    if not state.is_running and state.at_risk:
        return [
            failed("node", f"not running, with duties open: {state.at_risk}", "Start it now: `verifier run`.")
        ]
    return []
