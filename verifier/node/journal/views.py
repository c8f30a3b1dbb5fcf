"""Read-only views of a node's journal. None of them holds a salt, a token id or any text of a Task."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from verifier.errors import BadInput
from verifier.node.journal.database import open_for_reading, read_meta
from verifier.node.journal.record import DutyRecord, Outcome, Step

View = dict[str, Any]

# What an open duty is doing at each step, and the deadline that it is working towards.
_OPEN = {
    Step.RAISED: ("Our hand is raised. Waiting for the chain to select Verifiers.", "assignment"),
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
}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _duty_view(duty: DutyRecord, state_dir: Path) -> View:
    words, waits_for = (_ENDED[Outcome(duty.outcome)], "") if duty.outcome else _OPEN[Step(duty.step)]
    deadline = getattr(duty, f"{waits_for}_deadline", None)
    if waits_for == "reveal" and not deadline:
        waits_for, deadline = "commit", duty.commit_deadline
    assessment = json.loads(duty.assessment or "{}")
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
        "decision": assessment.get("decision"),
        "grade": assessment.get("grade"),
        "round_verdict": duty.round_verdict,
        "in_cluster": None if duty.in_cluster is None else bool(duty.in_cluster),
        "receipt": str(receipt) if receipt.exists() else None,
    }


def _step_view(row: sqlite3.Row) -> View:
    return dict(row) | {"time": _date(row["time"])}


def _find(connection: sqlite3.Connection, prefix: str | None) -> DutyRecord:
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
    if not rows:
        raise BadInput(
            f"no duty has a Task id that starts with {prefix}" if prefix else "there is no duty yet"
        )
    if len(matches := sorted({row["task_id"][: len(prefix or "") + 8] for row in rows})) > 1:
        raise BadInput(f"{prefix} is the start of several Task ids: {', '.join(matches)}")
    return DutyRecord(**rows[0])


def duty_status(state_dir: Path, task_id_prefix: str | None = None) -> View:
    with closing(open_for_reading(state_dir)) as connection:
        duty, meta = _find(connection, task_id_prefix), read_meta(connection)
        steps = connection.execute(
            "SELECT * FROM steps WHERE task_id = ? AND verify_round = ? ORDER BY id", duty.key
        )
        view: View = _duty_view(duty, state_dir) | {"steps": list(map(_step_view, steps))}
    height = max(int(meta.get("height", 0)), *(step["height"] for step in view["steps"]))
    if deadline := view["next_deadline"]:
        blocks = deadline["height"] - height
        deadline |= {
            "blocks_left": blocks,
            "seconds_left": round(blocks * float(meta.get("block_seconds", 0)), 1),
        }
    return view | {
        "height": height,
        "height_seen_at": _date(float(meta["seen_at"])) if "seen_at" in meta else None,
    }


def board(state_dir: Path, limit: int) -> View:
    with closing(open_for_reading(state_dir)) as connection:
        query = "SELECT * FROM duties WHERE outcome IS NOT ? ORDER BY rowid DESC LIMIT ?"
        duties = connection.execute(query, (Outcome.PASSED_OVER, limit)).fetchall()
        worst_first = "decision = 'rejected' DESC, decision = 'needs_review' DESC, tasks DESC"
        workers = connection.execute(
            f"SELECT * FROM workers ORDER BY {worst_first} LIMIT ?", (limit,)
        ).fetchall()
    return {
        "duties": [_duty_view(DutyRecord(**row), state_dir) for row in duties],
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
