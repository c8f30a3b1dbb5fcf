"""`verifier run` and `run-task TASK_ID`: the node on a network."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import ConfigFile, Device, Json, emit, note
from verifier.cli.engines import Engine, EngineUrl, RayAddress, Replicas, WeightMemory
from verifier.cli.inspect import StateDir
from verifier.cli.passwords import ask_password

if TYPE_CHECKING:
    from verifier.node.keys import Keyring
    from verifier.node.settings import Settings
    from verifier.task.receipt import Receipt


def unlock_keys(settings: "Settings") -> "Keyring":
    """The keyring keeps the password, for the key that a rotation brings."""
    from verifier.network.keystore import load_key, read_keystore
    from verifier.node.keys import Keyring

    path = settings.key.keystore
    read_keystore(path)  # so that a wrong path is refused before a password is typed
    password = ask_password(path, settings.key.password_file)
    return Keyring([load_key(path, password)], password)


def run(
    config: ConfigFile = None,
    state_dir: StateDir = None,
    device: Device = None,
    engine: Engine = None,
    engine_url: EngineUrl = None,
    weight_memory: WeightMemory = None,
    fp8_scales: Annotated[str | None, typer.Option(help="stored or power-of-two, for block FP8.")] = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    max_at_risk: Annotated[int | None, typer.Option(help="The cap on hands + duties + jailings.")] = None,
    metrics_port: Annotated[int | None, typer.Option(help="For /health, /ready and /metrics.")] = None,
    as_json: Json = False,
) -> None:
    """The daemon. SIGTERM, SIGHUP or Ctrl-C lets it finish every raised hand and duty first.

    Exits 1 if it had to stop with a duty open.
    """
    started = time.monotonic()
    from verifier.node import logs
    from verifier.node.process import run_node, with_signals
    from verifier.node.salvage import settings_to_run

    settings, mistake = settings_to_run(
        config,
        state_dir=state_dir and state_dir.absolute(),
        engine={
            "kind": engine or ("vllm" if engine_url else None),
            "url": engine_url,
            "device": device,
            "weight_memory": weight_memory,
            "fp8_scales": fp8_scales,
            "ray_address": ray_address,
            "replicas": replicas,
        },
        duties={"max_at_risk": max_at_risk},
        metrics={"port": metrics_port},
    )
    keys = unlock_keys(settings)
    logs.configure(as_json)
    is_drained = with_signals(lambda stop: run_node(settings, keys, stop, mistake=mistake, started=started))
    if as_json:
        emit({"stopped": "drained" if is_drained else "with duties open"})
    raise typer.Exit(0 if is_drained else 1)


def serve_one(
    task_id: bytes, config: Path | None, device: str | None, out: Path | None, as_json: bool
) -> "Receipt":
    """Exits 1 for a missed duty, and 0 with no receipt for an excused one."""
    import shutil

    from verifier.errors import BadInput
    from verifier.node import logs
    from verifier.node.journal.record import FAILURES, Outcome
    from verifier.node.journal.views import duty_status
    from verifier.node.process import run_duty, with_signals
    from verifier.node.settings import load_settings
    from verifier.task.receipt import RECEIPT_FILE, read_receipt

    if out and (out / RECEIPT_FILE).exists() and read_receipt(out).task_id != task_id:
        raise BadInput(f"{out} holds the receipt of another result; choose another folder")
    settings = load_settings(config, engine={"device": device})
    keys = unlock_keys(settings)
    logs.configure(as_json)
    record = with_signals(lambda stop: run_duty(settings, keys, task_id, stop))
    if record.outcome != Outcome.REVEALED:
        status = duty_status(settings.state_dir, record.task_id)
        emit(status) if as_json else note(status["summary"])
        raise typer.Exit(int(record.outcome in FAILURES))
    folder = record.receipt_folder(settings.state_dir)
    if out:
        shutil.copytree(folder, out, dirs_exist_ok=True)
    return read_receipt(folder)
