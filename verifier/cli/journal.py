"""`verifier journal`: move a node, or let it raise hands again."""

from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import ConfigFile, Json, note
from verifier.cli.facts import present
from verifier.cli.passwords import PasswordFile, ask_password
from verifier.errors import BadInput

app = typer.Typer(help="Move a stopped node's state to another folder or machine.", no_args_is_help=True)
ExportFile = Annotated[Path, typer.Argument(metavar="FILE", help="The encrypted export.")]


@app.command()
def export(
    file: ExportFile, config: ConfigFile = None, password_file: PasswordFile = None, as_json: Json = False
) -> None:
    """Write the journal, receipts and Tasks to one encrypted file, and retire this copy."""
    from verifier.node.journal.transfer import export_journal
    from verifier.node.settings import load_settings

    settings = load_settings(config)
    if not (password := ask_password(file, password_file or settings.key.password_file, twice=True)):
        raise BadInput("the password is empty")
    open_duties = export_journal(settings.state_dir, file, password)
    present({"path": str(file), "open_duties": open_duties}, as_json)
    note("This state folder is retired. Import the file in one place only; the keystore is not in it.")


@app.command("import")
def import_(
    file: ExportFile, config: ConfigFile = None, password_file: PasswordFile = None, as_json: Json = False
) -> None:
    """Unpack an export into the settings' state folder, which must hold no journal."""
    from verifier.node.journal.transfer import import_journal
    from verifier.node.settings import load_settings

    settings = load_settings(config)
    password = ask_password(file, password_file or settings.key.password_file)
    open_duties = import_journal(file, settings.state_dir, password, settings.chain.id, settings.operator)
    present({"state_dir": str(settings.state_dir), "open_duties": open_duties}, as_json)


@app.command()
def acknowledge(config: ConfigFile = None, as_json: Json = False) -> None:
    """Raise hands again after a foreign commit. First make sure that no other node holds this key."""
    from verifier.node.journal.database import open_for_reading
    from verifier.node.journal.store import Journal
    from verifier.node.settings import load_settings

    state_dir = load_settings(config).state_dir
    open_for_reading(state_dir).close()
    with Journal(state_dir) as journal:
        task_id = journal.meta().get("foreign_commit")
        journal.set_meta(foreign_commit=None)
    present({"acknowledged": task_id}, as_json)
