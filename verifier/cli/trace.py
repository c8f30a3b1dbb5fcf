"""`verifier trace`: a result token by token."""

from itertools import zip_longest
from typing import Annotated, Any

import typer

from verifier.cli.audit import TaskDir, receipt_and_task
from verifier.cli.common import ConfigFile, Json, ModelDir, OptionalProfile, emit, printable, show_table


def _real(fixed_point: int | None) -> str:
    return "-" if fixed_point is None else f"{fixed_point / 1e6:.4f}"


def _token(entry: dict[str, Any]) -> str:
    return f'"{entry["text"]}"' if entry.get("text") else str(entry.get("token_id", ""))


def _cells(row: dict[str, Any]) -> dict[str, object]:
    worker, verifier = row["worker"], row["verifier"]
    cells = {
        "position": row["position"],
        "token": _token(row),
        "difference": _real(row["abs_diff_fp"]),
        "Worker": _real(worker["logprob_fp"]) if "rank" in worker else worker["state"],
        "Verifier": _real(verifier["logprob_fp"]) if "rank" in verifier else verifier["state"],
        "ranks": " / ".join(str(side.get("rank", "-") or "out") for side in (worker, verifier)),
        "Jaccard": _real(row["jaccard_fp"]),
        "JS": _real(row["union_js_fp"]),
        "after": row.get("before", ""),
    }
    return {name: cell for name, cell in cells.items() if name != "after" or "before" in row}


def _show_lists(row: dict[str, Any]) -> None:
    typer.echo(f"\nPosition {row['position']}; * marks a token that the other side does not list.")
    lists = [row[side].get("top", []) for side in ("worker", "verifier")]
    shared = {entry["token_id"] for entry in lists[0]} & {entry["token_id"] for entry in lists[1]}
    columns = [
        [(_token(e) + ("" if e["token_id"] in shared else " *"), _real(e["logprob_fp"])) for e in entries]
        for entries in lists
    ]
    pairs = enumerate(zip_longest(*columns, fillvalue=("", "")), 1)
    rows = [(rank, *worker, *verifier) for rank, (worker, verifier) in pairs]
    show_table(("rank", "Worker", "logprob", "Verifier", "logprob"), *rows)


def trace(
    receipt: Annotated[
        str,
        typer.Argument(
            metavar="RECEIPT", help="A receipt's folder or file, or the start of a duty's Task id."
        ),
    ],
    limit: Annotated[int, typer.Option(min=0, help="How many positions to show; 0 shows all.")] = 20,
    position: Annotated[
        list[int] | None, typer.Option(help="Show this position, counted from 0. It can be repeated.")
    ] = None,
    in_order: Annotated[bool, typer.Option("--in-order", help="In the output's order.")] = False,
    top_k: Annotated[bool, typer.Option("--top-k", help="Add both sides' top-k lists.")] = False,
    no_text: Annotated[bool, typer.Option("--no-text", help="Leave out tokens and their ids.")] = False,
    task: TaskDir = None,
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Show a result token by token, worst positions first."""
    from verifier.audit.evidence import Exhibit, Sources
    from verifier.audit.trace import trace as trace_result

    folder, kept_task = receipt_and_task(receipt, config)
    exhibit = Exhibit.read(folder, Sources(task or kept_task, profile, model_dir))
    traced = trace_result(
        exhibit, limit=limit, positions=position or (), in_order=in_order, show_text=not no_text, top_k=top_k
    )
    if as_json:
        return emit(traced)
    rows = traced["positions"]
    typer.secho(f"{traced['verdict']}  Task {traced['task_id']}", bold=True)
    if traced["uncompared"] is not None:
        typer.echo(f"Nothing was compared: {printable(traced['uncompared'])}")
    typer.echo(f"{len(rows):,} of {traced['tokens']:,} positions, as the receipt states them.\n")
    if table := list(map(_cells, rows)):
        show_table(tuple(table[0]), *(tuple(cells.values()) for cells in table))
    for row in rows if top_k else ():
        _show_lists(row)
    return None
