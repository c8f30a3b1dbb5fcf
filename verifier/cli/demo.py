"""`verifier demo`."""

import textwrap
from typing import TYPE_CHECKING

import typer

from verifier.cli.common import (
    DEFAULT_PROFILE,
    Device,
    Json,
    ModelDir,
    ProfileName,
    emit,
    note,
    printable,
    show_table,
)

if TYPE_CHECKING:
    from verifier.devnet.demo import DemoRound


def _show(rounds: "list[DemoRound]", prompt: str) -> None:
    from verifier.protocol.judgment import enabled_metrics

    receipts = [played.receipts[0] for played in rounds]
    profile = receipts[0].profile
    typer.secho(
        f"\nTwo Workers say that they ran {receipts[0].model.repo_id}. The second ran a cheaper model.",
        bold=True,
    )
    rows = [
        (played.worker, textwrap.shorten(printable(played.output), 82, placeholder="..."))
        for played in rounds
    ]
    show_table(("prompt", prompt), *rows, header=False)
    typer.secho(
        "\nThree Verifiers raised their hands, scored every token in one prefill, committed, and revealed.",
        bold=True,
    )
    table: list[tuple[object, ...]] = [
        ("", *(played.worker for played in rounds), "PASS bound", "REJECT bound")
    ]
    for metric in enabled_metrics(profile.metrics):
        figures = (
            *(getattr(r.summary, metric.field) for r in receipts),
            *metric.bounds(profile.verification_thresholds),
        )
        table.append((metric.label, *(f"{figure / 1e6:.3f}" for figure in figures)))
    for stage in rounds[0].heights:
        table.append((f"block: {stage}", *(played.heights[stage] for played in rounds), "", ""))
    for label, cells in (
        ("the three votes", [" ".join(receipt.verdict for receipt in played.receipts) for played in rounds]),
        ("the round closed as", [played.outcome for played in rounds]),
        ("each Verifier's pay, in uusdc", [" ".join(map(str, played.pay)) for played in rounds]),
        (
            "our assessment",
            [r.assessment and f"{r.assessment.decision} ({r.assessment.grade})" for r in receipts],
        ),
    ):
        table.append((label, *cells, "", ""))
    show_table(*table)
    typer.echo(
        "\nA Worker's logprobs must match the model's own, within the Profile's bounds. The assessment also\n"
        "checks the prompt and the sampling; it advises the operator, and never changes the vote.\n"
        "The network here is a simulator. Next: `verifier devnet up`, or `verifier --help`."
    )


def demo(
    profile: ProfileName = DEFAULT_PROFILE,
    model_dir: ModelDir = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Verify an honest and a cheating Worker, from announcement to settlement on a local network."""
    import asyncio
    import logging

    from verifier.devnet.demo import PROMPT, run_demo
    from verifier.task.pipeline import Verifier

    logging.getLogger("verifier").setLevel(logging.ERROR)  # the nodes would warn of the cheat, mid-story
    rounds = asyncio.run(run_demo(Verifier(profile, model_dir=model_dir), device, note))
    if not as_json:
        return _show(rounds, PROMPT)
    shown = {"task_id", "verdict", "summary", "assessment"}
    tasks = [
        {
            "worker": played.worker,
            "round": played.outcome,
            "votes": [receipt.verdict for receipt in played.receipts],
            "heights": played.heights,
            "pay": played.pay,
        }
        | played.receipts[0].model_dump(mode="json", include=shown)
        for played in rounds
    ]
    return emit({"tasks": tasks})
