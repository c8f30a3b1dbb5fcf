"""Read-only views of a node's journal. None of them holds a salt, a token id or any text of a Task."""

import json
import re
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from verifier.errors import BadInput
from verifier.node.journal.database import open_for_reading, read_meta
from verifier.node.journal.lock import is_locked
from verifier.node.journal.queries import earned, find_duties
from verifier.node.journal.record import DutyRecord, Outcome, Step
from verifier.node.reporting.heartbeat import Heartbeat
from verifier.task.assessment.record import Status

View = dict[str, Any]
_STALE_SECONDS, _STALE_BLOCKS = 15, 10  # a view is stale once it is older than both
_LASTING = "jail", "foreign_commit"  # obstacles that a restart would meet again

# What an open duty is doing at each step, and the deadline that it is working towards.
_OPEN = {
    Step.RAISED: ("Our hand is raised. Waiting for the chain to select Verifiers.", "assignment"),
    Step.UNANSWERED: ("The draw selected nobody. Watching until its deadline, to be sure.", "assignment"),
    Step.ASSIGNED: ("The chain lists this as our duty. Reading its facts.", "commit"),
    Step.SELECTED: ("We are selected. Fetching and scoring the Task.", "commit"),
    Step.REPORTED: ("The Task's data is bad or unserved, and we are reporting it. Still trying.", "commit"),
    Step.SCORED: ("Scored. Our commit is signed, and on its way to the chain.", "commit"),
    Step.COMMITTED: ("Our commit is on chain. Waiting to reveal.", "reveal"),
    Step.COMPARED: ("Our reveal is signed, and on its way to the chain.", "reveal"),
    Step.REVEALED: ("Our reveal is on chain. Waiting for the round to close.", "reveal"),
}
_ENDED = {
    Outcome.REVEALED: "Done: we committed and revealed.",
    Outcome.EXCUSED: "Excused: we reported the data unavailable, and peers confirmed it.",
    Outcome.PASSED_OVER: "We raised a hand, and were not selected.",
    Outcome.MISSED: "Missed. The chain may jail the operator for it.",
    Outcome.FOREIGN: "The chain holds a commit of ours that this journal did not make.",
    Outcome.UNKNOWN: "The chain cleaned up the Task before we saw how our part had ended.",
}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _duty_view(duty: DutyRecord, state_dir: Path) -> View:
    words, waits_for = (_ENDED[duty.outcome], "") if duty.outcome else _OPEN[duty.step]
    deadline = getattr(duty, f"{waits_for}_deadline", None)
    if waits_for == "reveal" and not deadline:
        waits_for, deadline = "commit", duty.commit_deadline
    assessment = duty.assessment
    failed = [found for found in assessment.findings if found.status == Status.FAIL] if assessment else []
    receipt = duty.receipt_folder(state_dir)
    return {
        "task_id": duty.task_id,
        "verify_round": duty.verify_round,
        "step": duty.step,
        "outcome": duty.outcome,
        "summary": words,
        "next_deadline": {"name": waits_for, "height": deadline} if deadline else None,
        "worker": duty.worker,
        "tokens": duty.tokens,
        "verdict": duty.verdict,
        "decision": assessment and assessment.decision,
        "grade": assessment and assessment.grade,
        "failed_findings": [finding.model_dump(mode="json") for finding in failed],
        "uncompared": duty.uncompared,
        "round_verdict": duty.round_verdict,
        "in_cluster": duty.in_cluster,
        "disputed": duty.is_disputed,
        "challenge_deadline": duty.challenge_deadline,
        "fault": duty.fault,
        "settled_height": duty.settled_height,
        "paid": duty.paid,
        "receipt": str(receipt) if receipt.exists() else None,
    }


def _node_view(meta: dict[str, str], state_dir: Path) -> View:
    """Whether anything is serving the duties, and how far the rest of a view can be trusted."""
    beat, is_running = Heartbeat.read(meta), is_locked(state_dir)
    seen_at = float(meta["seen_at"]) if "seen_at" in meta else None
    limit = max(_STALE_SECONDS, _STALE_BLOCKS * float(meta.get("block_seconds", 0)))
    is_stale = not is_running or seen_at is None or time.time() - seen_at > limit
    as_of = f"block {meta['height']}, seen at {_date(seen_at)}" if seen_at else "its last step"
    obstacles = beat.obstacles if beat else {}
    if not is_running:
        words = f"The node is not running, so no duty is being served. This is as of {as_of}."
        obstacles = {label: reason for label, reason in obstacles.items() if label in _LASTING}
    elif is_stale:
        words = f"The node is running, but its view is stale. This is as of {as_of}; see /ready and the log."
    else:
        words = "The node is running, but takes no new duty." if obstacles else "The node is running."
    return {
        "running": is_running,
        "stale": is_stale,
        "summary": words,
        "obstacles": obstacles,
        "denom": beat and beat.denom,
    }


def _step_view(row: sqlite3.Row) -> View:
    return dict(row) | {"time": _date(row["time"])}


def _find(connection: sqlite3.Connection, prefix: str | None) -> DutyRecord | None:
    """The latest round of the one Task with this prefix; with no prefix, the newest duty."""
    if prefix is None:
        rows = connection.execute("SELECT * FROM duties ORDER BY rowid DESC LIMIT 1").fetchall()
    elif re.fullmatch("[0-9a-f]{1,64}", prefix := prefix.lower().removeprefix("0x")):
        query = (
            "SELECT * FROM duties WHERE task_id BETWEEN ? AND ? ORDER BY task_id, verify_round DESC LIMIT 8"
        )
        rows = connection.execute(query, (prefix, prefix + "g")).fetchall()
    else:
        raise BadInput("a Task id, or the start of one, is 1 to 64 hex digits")
    if not rows and prefix:
        raise BadInput(f"no duty has a Task id that starts with {prefix}")
    if len(matches := sorted({row["task_id"][: len(prefix or "") + 8] for row in rows})) > 1:
        raise BadInput(f"{prefix} is the start of several Task ids: {', '.join(matches)}")
    return DutyRecord.from_row(rows[0]) if rows else None


def duty_status(state_dir: Path, task_id_prefix: str | None = None) -> View:
    with closing(open_for_reading(state_dir)) as connection:
        node = _node_view(meta := read_meta(connection), state_dir)
        if not (duty := _find(connection, task_id_prefix)):
            raise BadInput(" ".join(("there is no duty yet.", node["summary"], *node["obstacles"].values())))
        steps = connection.execute(
            "SELECT * FROM steps WHERE task_id = ? AND verify_round = ? ORDER BY id", duty.key
        )
        view: View = _duty_view(duty, state_dir) | {"steps": list(map(_step_view, steps))}
    height = max(int(meta.get("height", 0)), *(step["height"] for step in view["steps"]), 0)
    if deadline := view["next_deadline"]:
        blocks = deadline["height"] - height
        deadline |= {
            "blocks_left": blocks,
            "seconds_left": round(blocks * float(meta.get("block_seconds", 0)), 1),
        }
    return view | {
        "node": node,
        "height": height,
        "height_seen_at": _date(float(meta["seen_at"])) if "seen_at" in meta else None,
    }


def board(state_dir: Path, limit: int) -> View:
    with closing(open_for_reading(state_dir)) as connection:
        meta, paid = read_meta(connection), earned(connection)
        duties = find_duties(
            connection, "outcome IS NOT ? ORDER BY rowid DESC LIMIT ?", Outcome.PASSED_OVER, limit
        )
        worst_first = "decision = 'rejected' DESC, decision = 'needs_review' DESC, tasks DESC"
        workers = connection.execute(
            f"SELECT * FROM workers ORDER BY {worst_first} LIMIT ?", (limit,)
        ).fetchall()
    return {
        "node": _node_view(meta, state_dir),
        "height": int(meta.get("height", 0)),
        "paid": paid,
        "duties": [_duty_view(duty, state_dir) for duty in duties],
        "workers": [dict(row) | {"record": json.loads(row["record"])} for row in workers],
    }


def steps_after(state_dir: Path, cursor: int, task_id: str | None = None) -> list[View]:
    """The next steps of every duty, or of one Task. A step's `id` is the cursor that resumes after it."""
    with closing(open_for_reading(state_dir)) as connection:
        where, parameters = ("AND task_id = ?", [task_id]) if task_id else ("", [])
        query = f"SELECT * FROM steps WHERE id > ? {where} ORDER BY id LIMIT 1000"
        return list(map(_step_view, connection.execute(query, [cursor, *parameters])))


def cursor_at(state_dir: Path, moment: datetime) -> int:
    """The cursor that yields the steps from this moment on."""
    with closing(open_for_reading(state_dir)) as connection:
        query = "SELECT id FROM steps WHERE time < ? ORDER BY id DESC LIMIT 1"
        row = connection.execute(query, (moment.timestamp(),)).fetchone()
    return int(row[0]) if row else 0
