"""The `verifier` command. Each command imports what it needs when it runs, so that this stays quick."""

import os
import sqlite3
import sys

import typer

from verifier.cli import (
    audit,
    bench,
    bench_node,
    calibrate,
    check,
    demo,
    devnet,
    doctor,
    engines,
    inspect,
    journal,
    keys,
    mcp,
    operator,
    profile,
    run,
    run_task,
    trace,
)
from verifier.cli.common import emit, error_document, note
from verifier.errors import BadInput, VerifierError

app = typer.Typer(
    help="A Verifier node for the TrueOpen inference network.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.demo)
app.command("run")(run.run)
app.command("run-task")(run_task.run_task)
app.command("check")(check.check)
app.command("audit")(audit.audit)
app.command("trace")(trace.trace)
app.command("mcp")(mcp.mcp)
app.command("status")(inspect.status)
app.command("board")(inspect.board)
app.command("watch")(inspect.watch)
app.command("doctor")(doctor.doctor)
app.command("bench")(bench.bench)
app.command("bench-node")(bench_node.bench_node)
app.command("bench-replicas")(engines.bench_replicas)
app.add_typer(devnet.app, name="devnet")
app.add_typer(journal.app, name="journal")
app.add_typer(keys.app, name="keys")
app.add_typer(operator.app, name="operator")
profile.app.command("calibrate")(calibrate.calibrate)
app.add_typer(profile.app, name="profile")


def main() -> None:
    try:
        app()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except sqlite3.Error as error:
        _fail(BadInput(f"the journal cannot be used: {error}"))
    except (VerifierError, OSError) as error:
        _fail(error)


def _fail(error: Exception) -> None:
    note(f"error: {error}")
    if "--json" in sys.argv:
        emit(error_document(error))
    sys.exit(error.exit_code if isinstance(error, VerifierError) else 2)
