"""`verifier run` and `run-task TASK_ID`: the node on a network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verifier.cli.common import ConfigFile, Device, Json, emit, note
from verifier.cli.engines import Engine, RayAddress, Replicas
from verifier.cli.inspect import StateDir
from verifier.cli.passwords import unlock

if TYPE_CHECKING:
    from verifier.node.settings import Settings
    from verifier.protocol.signatures import SigningKey
    from verifier.task.receipt import Receipt


def _prepare(config: Path | None, as_json: bool, **flags: Any) -> "tuple[Settings, SigningKey]":
    from verifier.node import logs
    from verifier.node.settings import load_settings

    settings = load_settings(config, **flags)
    logs.configure(as_json)
    return settings, unlock(settings.key.keystore, settings.key.password_file)


def run(
    config: ConfigFile = None,
    state_dir: StateDir = None,
    device: Device = None,
    engine: Engine = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    max_at_risk: Annotated[int | None, typer.Option(help="The cap on hands + duties + jailings.")] = None,
    metrics_port: Annotated[int | None, typer.Option(help="For /health, /ready and /metrics.")] = None,
    as_json: Json = False,
) -> None:
    """The daemon. The first SIGTERM or Ctrl-C lets it finish every raised hand and duty."""
    settings, key = _prepare(
        config,
        as_json,
        state_dir=state_dir and state_dir.absolute(),
        engine={"kind": engine, "device": device, "ray_address": ray_address, "replicas": replicas},
        duties={"max_at_risk": max_at_risk},
        metrics={"port": metrics_port},
    )
    from verifier.node.process import run_node, with_signals

    with_signals(lambda stop: run_node(settings, key, stop))
    if as_json:
        emit({"stopped": "drained"})


def serve_one(
    task_id: bytes, config: Path | None, device: str | None, out: Path | None, as_json: bool
) -> "Receipt":
    """Exits 1 for a missed duty, and 0 with no receipt for an excused one."""
    import shutil

    from verifier.errors import BadInput
    from verifier.node.journal.record import FAILURES, Outcome
    from verifier.node.journal.views import duty_status
    from verifier.node.process import run_duty, with_signals
    from verifier.task.receipt import RECEIPT_FILE, read_receipt

    if out and (out / RECEIPT_FILE).exists() and read_receipt(out).task_id != task_id:
        raise BadInput(f"{out} holds the receipt of another result; choose another folder")
    settings, key = _prepare(config, as_json, engine={"device": device})
    record = with_signals(lambda _: run_duty(settings, key, task_id))
    if record.outcome != Outcome.REVEALED:
        status = duty_status(settings.state_dir, record.task_id)
        emit(status) if as_json else note(status["summary"])
        raise typer.Exit(int(record.outcome in FAILURES))
    folder = record.receipt_folder(settings.state_dir)
    if out:
        shutil.copytree(folder, out, dirs_exist_ok=True)
    return read_receipt(folder)
