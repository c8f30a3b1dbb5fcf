"""The `verifier` command. Each command imports what it needs when it runs, so that this stays quick."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from verifier.cli import (
    audit,
    bench,
    bench_node,
    bench_streaming,
    calibrate,
    check,
    demo,
    devnet,
    doctor,
    inspect,
    journal,
    keys,
    mcp,
    operator,
    probe,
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
app.command("probe")(probe.probe)
app.command("audit")(audit.audit)
app.command("trace")(trace.trace)
app.command("mcp")(mcp.mcp)
app.command("status")(inspect.status)
app.command("board")(inspect.board)
app.command("watch")(inspect.watch)
app.command("doctor")(doctor.doctor)
app.command("bench")(bench.bench)
app.command("bench-node")(bench_node.bench_node)
app.command("bench-streaming")(bench_streaming.bench_streaming)
app.add_typer(devnet.app, name="devnet")
app.add_typer(journal.app, name="journal")
app.add_typer(keys.app, name="keys")
app.add_typer(operator.app, name="operator")
profile.app.command("calibrate")(calibrate.calibrate)
app.add_typer(profile.app, name="profile")
for group in (app, devnet.app, journal.app, keys.app, operator.app, profile.app):
    for command in group.registered_commands:  # a summary that is given is wrapped, not cut short
        command.short_help = (command.callback.__doc__ or "").partition("\n")[0]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"verifier {version('verifier')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(gc.freeze)  # or Python would spend half a second collecting torch's objects as it exits
    try:
        app()
    except SystemExit as stop:
        # typer exits from its handler of a usage error, whose class is private in some releases.
        if "--json" in sys.argv and (usage := getattr(stop.__context__, "format_message", None)):
            emit({"error": usage()})
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (VerifierError, OSError) as error:
        _fail(error)
    except Exception as error:
        if type(error).__module__ != "sqlite3":  # by name, since most commands never import it
            raise
        _fail(BadInput(f"the journal cannot be used: {error}"))


def _fail(error: Exception) -> None:
    note(f"error: {error}")
    if "--json" in sys.argv:
        emit(error_document(error))
    sys.exit(error.exit_code if isinstance(error, VerifierError) else 2)
