"""`verifier devnet soak`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import Json, emit, note, show_table
from verifier.cli.folders import require_empty


class Windows(StrEnum):
    LONG = "long"
    DEFAULT = "default"


def soak(
    tasks: Annotated[int, typer.Option(min=1)] = 100,
    seed: int = 0,
    faults: Annotated[
        bool, typer.Option("--faults", help="Kill nodes, and break everything around them.")
    ] = False,
    windows: Annotated[
        Windows,
        typer.Option(
            help="To commit and to reveal: 60 s and 40 s, or the chain's default of 25 s and 12.5 s."
        ),
    ] = Windows.LONG,
    folder: Annotated[Path | None, typer.Option("--dir", help="Keep the nodes' logs and state here.")] = None,
    as_json: Json = False,
) -> None:
    """Drive three real node processes through seeded Tasks. Exits 1 if one misses a duty or does wrong."""
    import asyncio
    import tempfile
    from dataclasses import asdict

    from verifier.devnet.soak.run import DEFAULT_WINDOWS, LONG_WINDOWS, Plan, run_soak

    plan = Plan(tasks, seed, faults, LONG_WINDOWS if windows == Windows.LONG else DEFAULT_WINDOWS)
    with tempfile.TemporaryDirectory(prefix="verifier-soak-") as temporary:
        report = asyncio.run(run_soak(require_empty(folder or Path(temporary)), plan, note))
    emit(asdict(report)) if as_json else show_table(*asdict(report).items(), header=False)
    raise typer.Exit(0 if report.is_clean else 1)
