"""`verifier status`, `board` and `watch`: read-only, and safe beside a running node."""

import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from verifier.cli.common import ConfigFile, Json, emit, note, printable, show_table
from verifier.errors import BadInput

StateDir = Annotated[Path | None, typer.Option(help="The node's state folder, in place of the settings'.")]
TaskPrefix = Annotated[
    str | None, typer.Argument(metavar="[TASK_ID]", help="A Task's id, or the start of it.")
]
TIMED_OUT = 3
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _state_dir(config: Path | None, given: Path | None) -> Path:
    if given:
        return given
    from verifier.node.settings import load_settings

    return load_settings(config).state_dir


def _step_line(step: dict[str, Any]) -> str:
    task = f"{step['task_id'][:12]} round {step['verify_round']}"
    return printable(
        f"{step['time']}  block {step['height']}  {task}  {step['step']:9}  {step['detail']}"
    ).rstrip()


def status(
    task_id: TaskPrefix = None, config: ConfigFile = None, state_dir: StateDir = None, as_json: Json = False
) -> None:
    """One duty in plain words, with its next deadline. By default the newest."""
    from verifier.node.journal.views import duty_status

    view = duty_status(_state_dir(config, state_dir), task_id)
    if as_json:
        return emit(view)
    typer.secho(f"Task {view['task_id']}, round {view['verify_round']}", bold=True)
    typer.echo(view["summary"])
    if due := view["next_deadline"]:
        typer.echo(
            f"Next deadline: {due['name']}, at block {due['height']}. That was {due['blocks_left']} blocks "
            f"(about {due['seconds_left']:.0f} s) away as of {view['height_seen_at']}."
        )
    facts = (
        ("our verdict", view["verdict"]),
        ("assessment", view["decision"] and f"{view['decision']} ({view['grade']})"),
        ("chain's verdict", view["round_verdict"]),
        ("Worker", view["worker"]),
        ("receipt", view["receipt"]),
    )
    typer.echo()
    show_table(*(fact for fact in facts if fact[1]), header=False)
    typer.echo("\n" + "\n".join(map(_step_line, view["steps"])))
    return None


def board(
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="Rows in each table.")] = 20,
    config: ConfigFile = None,
    state_dir: StateDir = None,
    as_json: Json = False,
) -> None:
    """Recent duties, newest first, and Workers by their pooled record, worst first."""
    from verifier.node.journal import views

    view = views.board(_state_dir(config, state_dir), limit)
    if as_json:
        return emit(view)
    duties = [
        (
            duty["task_id"][:12],
            duty["verify_round"],
            duty["outcome"] or f"{duty['step']}...",
            f"{duty['tokens']:,}",
            duty["verdict"] or "-",
            f"{duty['decision']} {duty['grade']}" if duty["decision"] else "-",
            duty["round_verdict"] or "-",
            {True: "yes", False: "no", None: "-"}[duty["in_cluster"]],
        )
        for duty in view["duties"]
    ]
    show_table(("Task", "round", "state", "tokens", "verdict", "assessment", "chain", "in cluster"), *duties)
    counts = "approved", "needs_review", "rejected"
    workers = [
        (w["address"], w["decision"], w["tasks"], *map(w["record"].get, counts)) for w in view["workers"]
    ]
    typer.echo()
    return show_table(("Worker", "record", "Tasks", *counts), *workers)


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([smhd]?)", text.lower())):
        raise BadInput(f"{text!r} is not a duration such as 90, 30s, 5m or 2h")
    return float(match[1]) * _UNITS[match[2]]


def _cursor(state_dir: Path, since: str) -> int:
    from verifier.node.journal.views import cursor_at

    if re.fullmatch(r"[0-9]{1,18}", since):
        return int(since)
    try:
        return cursor_at(state_dir, datetime.fromisoformat(since))
    except ValueError:
        raise BadInput(
            f"--since takes a step's id or a time such as 2027-01-31T12:00:00Z, not {since!r}"
        ) from None


def watch(
    task_id: TaskPrefix = None,
    since: Annotated[str | None, typer.Option(help="Resume after this step's id, or from this time.")] = None,
    duration: Annotated[str | None, typer.Option("--for", help="Stop after this long: 30s, 5m, 2h.")] = None,
    config: ConfigFile = None,
    state_dir: StateDir = None,
    as_json: Json = False,
) -> None:
    """A dated line for each step of one duty, or of every duty from now on.

    For one duty, exits 0 when it is finished, 1 if it failed, and 3 if --for ran out first.
    For all, exits when --for runs out: 1 if a duty failed meanwhile, and otherwise 0.
    """
    from verifier.node.journal.record import FAILURES, Step
    from verifier.node.journal.views import duty_status, steps_after

    folder = _state_dir(config, state_dir)
    end = time.monotonic() + _seconds(duration) if duration else float("inf")
    task_id = task_id and duty_status(folder, task_id)["task_id"]
    cursor = _cursor(folder, since or ("0" if task_id else datetime.now().isoformat()))
    failed = False
    while True:
        outcome = (
            task_id and duty_status(folder, task_id)["outcome"]
        )  # read first, so that no last step is lost
        for step in (steps := steps_after(folder, cursor, task_id)):
            emit(step) if as_json else typer.echo(_step_line(step))
            cursor = step["id"]
            failed |= step["step"] == Step.CLOSED and step["detail"].partition(":")[0] in FAILURES
        if outcome:
            raise typer.Exit(int(outcome in FAILURES))
        if not steps and time.monotonic() >= end:
            note(f"Stopped watching. Resume with --since {cursor}.")
            raise typer.Exit(TIMED_OUT if task_id else int(failed))
        time.sleep(0 if steps else 0.1)
