"""`verifier status`, `board` and `watch`: read-only, and safe beside a running node."""

import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from verifier.cli.common import ConfigFile, Json, emit, note, printable, show_table, wrapped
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


def _warn(text: str) -> None:
    typer.secho(wrapped(printable(text), 0), fg="red", bold=True)


def _show_node(node: dict[str, Any]) -> None:
    """Nothing, while all is well."""
    if node["stale"] or node["obstacles"]:
        _warn(node["summary"])
        show_table(*((f"  {label}", reason) for label, reason in node["obstacles"].items()), header=False)
        typer.echo()


def _amount(units: int, node: dict[str, Any]) -> str:
    return f"{units:,} {node['denom'] or ''}".rstrip()


def _finding_words(finding: dict[str, Any]) -> str:
    figure, bound = finding["statistic"], finding["reject_bound"]
    figures = f" ({figure:g}; above {bound:g} is a rejection)" if None not in (figure, bound) else ""
    return f"{finding['id']}: {finding['message']}{figures}"


def _show_dispute(duty: dict[str, Any], height: int) -> None:
    task = duty["task_id"][:12]
    _warn(f"The chain passed Task {task}, but our assessment rejects it.")
    for finding in duty["failed_findings"]:
        typer.echo(f"  {wrapped(printable(_finding_words(finding)), 2)}")
    advice = f"Its evidence is kept: `verifier audit {task}` shows it."
    if (deadline := duty["challenge_deadline"]) and deadline >= height:
        advice += (
            f" `verifier operator challenge` can open round 2 until block {deadline}, but that repeats the "
            "same metrics, so it cannot catch forged tokens, and it never pays."
        )
    typer.echo(f"  {wrapped(advice, 2)}\n")


def _show_uncompared(duty: dict[str, Any]) -> None:
    _warn(
        f"Nothing was compared for Task {duty['task_id'][:12]}: {duty['uncompared']}. "
        "Our reveal says that every position is missing, which the chain reads as a REJECT."
    )


def status(
    task_id: TaskPrefix = None, config: ConfigFile = None, state_dir: StateDir = None, as_json: Json = False
) -> None:
    """One duty in plain words, with its next deadline. By default the newest."""
    from verifier.node.journal.views import duty_status

    view = duty_status(_state_dir(config, state_dir), task_id)
    if as_json:
        return emit(view)
    _show_node(view["node"])
    if view["disputed"]:
        _show_dispute(view, view["height"])
    typer.secho(f"Task {view['task_id']}, round {view['verify_round']}", bold=True)
    typer.echo(view["summary"])
    if view["uncompared"]:
        _show_uncompared(view)
    if due := view["next_deadline"]:
        typer.echo(
            f"Next deadline: {due['name']}, at block {due['height']}. That was {due['blocks_left']} blocks "
            f"(about {due['seconds_left']:.0f} s) away as of {view['height_seen_at']}."
        )
    facts = (
        ("our verdict", view["verdict"]),
        ("assessment", view["decision"] and f"{view['decision']} ({view['grade']})"),
        *(("failed", _finding_words(found)) for found in view["failed_findings"] if not view["disputed"]),
        ("chain's verdict", view["round_verdict"]),
        ("paid", view["paid"] is not None and _amount(view["paid"], view["node"])),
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
    """Recent duties with what they paid, and Workers by their pooled record, worst first."""
    from verifier.node.journal import views

    view = views.board(_state_dir(config, state_dir), limit)
    if as_json:
        return emit(view)
    _show_node(view["node"])
    duties = [
        (
            duty["task_id"][:12],
            duty["verify_round"],
            duty["outcome"] or f"{duty['step']}...",
            f"{duty['tokens']:,}",
            "not compared" if duty["uncompared"] else duty["verdict"] or "-",
            f"{duty['decision']} {duty['grade']}" if duty["decision"] else "-",
            duty["round_verdict"] or "-",
            {True: "yes", False: "no", None: "-"}[duty["in_cluster"]],
            "-" if duty["paid"] is None else f"{duty['paid']:,}",
        )
        for duty in view["duties"]
    ]
    header = "Task", "round", "state", "tokens", "verdict", "assessment", "chain", "in cluster", "paid"
    show_table(header, *duties)
    typer.echo(f"Paid for all of this journal's duties: {_amount(view['paid'], view['node'])}\n")
    for duty in view["duties"]:
        if duty["disputed"]:
            _show_dispute(duty, view["height"])
    counts = "approved", "needs_review", "rejected"
    workers = [
        (w["address"], w["decision"], w["tasks"], *map(w["record"].get, counts)) for w in view["workers"]
    ]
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
