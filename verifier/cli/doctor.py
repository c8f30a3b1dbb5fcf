"""`verifier doctor`."""

import typer

from verifier.cli.common import ConfigFile, Device, Json, emit, show_table
from verifier.cli.passwords import unlock
from verifier.errors import BadInput


def doctor(config: ConfigFile = None, device: Device = None, as_json: Json = False) -> None:
    """Is this node fit for duty? Each problem comes with its fix. Exits 1 on a FAIL."""
    import asyncio
    from dataclasses import asdict

    from verifier.node.doctor import Status, examine
    from verifier.node.settings import load_settings
    from verifier.protocol.signatures import SigningKey

    settings = load_settings(config, engine={"device": device})
    key: SigningKey | BadInput
    try:
        key = unlock(settings.key.keystore, settings.key.password_file)
    except BadInput as error:
        key = error
    findings = asyncio.run(examine(settings, key))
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
