"""`verifier doctor`."""

import time

import typer

from verifier.cli.common import ConfigFile, Device, Json, emit, show_table
from verifier.cli.run import unlock_keys
from verifier.errors import BadInput


def doctor(config: ConfigFile = None, device: Device = None, as_json: Json = False) -> None:
    """Is this node fit for duty? Each problem comes with its fix. Exits 1 on a FAIL."""
    started = time.monotonic()
    import asyncio
    from dataclasses import asdict

    from verifier.node.doctor.examination import examine
    from verifier.node.doctor.finding import Status
    from verifier.node.keys import Keyring
    from verifier.node.settings import load_settings

    settings = load_settings(config, engine={"device": device})
    keys: Keyring | BadInput
    try:
        keys = unlock_keys(settings)
    except BadInput as error:
        keys = error
    findings = asyncio.run(examine(settings, keys, time.monotonic() - started))
    is_fit = all(finding.status != Status.FAIL for finding in findings)
    if as_json:
        emit({"fit": is_fit, "checks": list(map(asdict, findings))})
    else:
        rows: list[tuple[str, ...]] = []
        for finding in findings:
            rows.append((finding.status, finding.id, finding.detail))
            rows += [("", "", f"Fix: {finding.fix}")] * bool(finding.fix)
        show_table(*rows, header=False)
        typer.secho("\nFit for duty." if is_fit else "\nNot fit for duty.", bold=True)
    raise typer.Exit(0 if is_fit else 1)
