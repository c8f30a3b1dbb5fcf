"""Is this node fit for duty? It only looks, so it is safe beside a running node."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum

from verifier.errors import VerifierError
from verifier.models.folder import find_problems, locate
from verifier.network.builders.builder import Builder
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.envelope import CLOCK_SKEW_MS
from verifier.network.identity import Identity
from verifier.node.clock import MAX_LAG_SECONDS
from verifier.node.journal.database import JOURNAL_FILE, open_for_reading, read_meta, require_owner
from verifier.node.metrics import Metrics
from verifier.node.models import resolve_profile
from verifier.node.settings import ServedProfile, Settings
from verifier.node.standing import Standing, identify, read_standing
from verifier.node.startup import connect_builders, connect_bus
from verifier.node.waiting import Background
from verifier.protocol.signatures import SigningKey

_BUS_SECONDS = 8
_NEEDS_THE_CHAIN = "key", "builders", "bus", "fees", "bond", "support", "jail", "model"


class Status(StrEnum):
    PASS = "PASS"
    WARN = "WARN"
    FAIL = "FAIL"
    SKIPPED = "SKIPPED"


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    detail: str
    fix: str = ""


def _row(name: str, is_well: object, detail: object, fix: str, otherwise: Status = Status.FAIL) -> Finding:
    return Finding(name, Status.PASS, str(detail)) if is_well else Finding(name, otherwise, str(detail), fix)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _local(settings: Settings) -> Iterator[Finding]:
    folder = settings.state_dir
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    least = settings.duties.min_free_disk_bytes
    yield _row(
        "disk", free >= least, f"{_gigabytes(free)} free", f"Keep {_gigabytes(least)} free in {folder}."
    )
    if not (folder / JOURNAL_FILE).exists():
        yield Finding("journal", Status.PASS, "none yet; the first run creates it")
        return
    try:
        with closing(open_for_reading(folder)) as connection:
            meta = read_meta(connection)
        require_owner(meta, settings.chain.id, settings.operator)
    except VerifierError as error:
        yield _row("journal", False, error, "Point state_dir at this operator's live journal.")
        return
    foreign = meta.get("foreign_commit")
    detail = (
        f"Task {foreign} has a commit that this journal did not make" if foreign else "it is this operator's"
    )
    yield _row(
        "journal",
        not foreign,
        detail,
        "Stop any other node with this key; then `verifier journal acknowledge`.",
    )


def _device(settings: Settings, weight_bytes: int) -> Iterator[Finding]:
    from verifier.engine.device import describe
    from verifier.engine.model.selftest import self_test

    try:
        device = describe(settings.engine.device)
    except VerifierError as error:
        yield _row(
            "device",
            False,
            error,
            "Install the NVIDIA driver and a CUDA build of torch, or set engine.device.",
        )
        return
    fix = "Use a GPU, unless the model is small."
    yield _row("device", device.device != "cpu", f"{device.device}: {device.name}", fix, Status.WARN)
    free, total, weights = map(_gigabytes, (device.free_bytes, device.total_bytes, weight_bytes))
    detail = f"{free} of {total} free, for {weights} of weights"
    if device.total_bytes < 1.2 * weight_bytes:
        yield _row("memory", False, detail, "Serve fewer or smaller models, or use a larger device.")
    else:
        fix = "Unless the node itself is running, stop whatever holds the device's memory."
        yield _row("memory", device.free_bytes >= 1.2 * weight_bytes, detail, fix, Status.WARN)
    checks = self_test(settings.engine.device)
    wrong = "; ".join(f"{check.name}: {check.detail}" for check in checks if not check.ok)
    fix = "Do not run the node on this stack. Reinstall torch and triton at the versions in constraints.txt."
    yield _row("kernels", not wrong, wrong or f"self-test: {len(checks)} of {len(checks)} passed", fix)


async def _endpoints(settings: Settings) -> AsyncIterator[Finding]:
    blocks = []
    for number, url in enumerate(settings.chain.endpoints, 1):
        try:
            async with Chain([url], settings.chain.id) as chain:
                blocks.append((number, await chain.latest_block()))
        except VerifierError as error:
            yield _row(f"chain-{number}", False, error, "Correct this endpoint, or chain.id.", Status.WARN)
    if not blocks:
        yield _row("chain", False, "no endpoint answers", "Set chain.endpoints to a node's REST address.")
        return
    head = max((block for _, block in blocks), key=lambda block: block.height)
    for number, block in blocks:
        if (behind := head.height - block.height) > 5:
            yield _row(
                f"chain-{number}",
                False,
                f"{behind} blocks behind",
                "Let it sync, or replace it.",
                Status.WARN,
            )
    age = time.time() - head.time.timestamp()
    fix = "The chain has stalled, the endpoint is syncing, or this host's clock is ahead."
    yield _row("chain", age < MAX_LAG_SECONDS, f"block {head.height}, {max(age, 0):.1f} s old", fix)
    detail = f"{abs(age):.1f} s {'behind' if age < 0 else 'after'} the latest block's time"
    fix = "The bus allows 2 s of skew. Turn on NTP: `timedatectl set-ntp true`."
    yield _row("clock", -CLOCK_SKEW_MS / 1000 < age < MAX_LAG_SECONDS, detail, fix)


async def _peers(settings: Settings, chain: Chain, identity: Identity) -> AsyncIterator[Finding]:
    async def greet(builder: Builder) -> None:
        await builder.ingress.health()

    async with connect_builders(settings, chain, identity, Metrics()) as builders, Background() as background:
        answers = await builders.each(await chain.builder_set(), greet)
        failed = "".join(f"; {operator}: {error}" for operator, error in answers.items() if error)
        good = sum(error is None for error in answers.values())
        fix = "Check the firewall. For a wrong pin or scheme, the Builder must correct its descriptor."
        detail = f"{good} of {len(answers)} answer with the key that the chain pins{failed}"
        yield _row("builders", good and not failed, detail, fix, Status.WARN if good else Status.FAIL)
        if not (bus := connect_bus(settings, chain, builders, identity)):
            yield Finding("bus", Status.SKIPPED, "it is turned off, so no hand is raised")
            return
        background.start(bus.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(_BUS_SECONDS):
                while not bus.connected:
                    await asyncio.sleep(0.05)
        yield _row(
            "bus", bus.connected, bus.problem or "logged in", "Check the [bus] settings, and the clock."
        )


def _standing(settings: Settings, identity: Identity, standing: Standing) -> Iterator[Finding]:
    cap, bond, denom = settings.duties.max_at_risk, standing.bond, standing.hub.business_denom
    needed = standing.fees_for(max(cap, 1))
    fix = f"Send at least {needed:,} {denom} to {identity.key.address}."
    severity = Status.WARN if standing.balance >= standing.fees_for(1) else Status.FAIL
    yield _row("fees", standing.balance >= needed, f"{standing.balance:,} {denom}", fix, severity)
    effective, reserved = (bond.effective_active_bond, bond.reserved_liability) if bond else (0, 0)
    least = max(standing.min_stake, reserved + standing.hub.min_task_liability)
    fix = "Add to it with `verifier operator top-up`. A new bond takes effect in the next epoch."
    yield _row("bond", effective >= least, f"{effective:,} {denom} in effect, {least:,} needed", fix)
    for model_id, support in standing.support.items():
        left = standing.epochs_left(model_id)
        is_stuck = model_id in standing.due_for_confirmation() and support and not support.support_active
        fix = (
            "Run `verifier operator declare` once it has lapsed. Until then, only a completed duty renews it."
        )
        detail = f"model {model_id.hex()[:12]}: " + (
            f"fresh for {left} epochs" if left else "undeclared or lapsed"
        )
        yield _row("support", left and not is_stuck, detail, fix, Status.WARN if left else Status.FAIL)
    count, ban = standing.jail_count, standing.hub.tombstone_jail_count_threshold
    fix = "See `verifier board` for why. Clean duties clear it, if duties.max_at_risk is above the count."
    severity = Status.WARN if count < min(cap, ban) else Status.FAIL
    yield _row("jail", not count, f"{count} of the {ban} that ban an operator", fix, severity)


async def _model(settings: Settings, chain: Chain, served: ServedProfile) -> tuple[Finding, int]:
    """With the size of its weights."""
    try:
        model = await resolve_profile(settings, chain, served)
        folder = await asyncio.to_thread(locate, model)
    except VerifierError as error:
        return _row(
            "model", False, error, "Correct its [[profiles]] table: model_id, version, manifest, model_dir."
        ), 0
    problems = await asyncio.to_thread(list, find_problems(model.manifest, folder))
    detail = f"{model.name}: " + ("; ".join(problems[:3]) or "every file has the manifest's hash")
    size = sum(
        file.size_bytes for file in model.manifest.artifacts.files if file.path.endswith(".safetensors")
    )
    return _row(
        "model", not problems, detail, f"Download revision {model.manifest.source.revision} again."
    ), size


async def examine(settings: Settings, key: SigningKey | VerifierError) -> list[Finding]:
    """`key` is the service key, or why it could not be unlocked."""
    found = [*_local(settings), *[finding async for finding in _endpoints(settings)]]
    weight_bytes = 0
    async with Chain(settings.chain.endpoints, settings.chain.id) as chain:
        if not any(finding.id == "clock" for finding in found):
            found += (Finding(name, Status.SKIPPED, "it needs the chain") for name in _NEEDS_THE_CHAIN)
        else:
            try:
                if isinstance(key, VerifierError):
                    raise key
                identity = await identify(settings, chain, key)
            except VerifierError as error:
                found.append(_row("key", False, error, "Check [key] and operator; see docs/keys.md."))
                found += (
                    Finding(name, Status.SKIPPED, "it needs the key") for name in _NEEDS_THE_CHAIN[1:-1]
                )
            else:
                found.append(
                    Finding("key", Status.PASS, f"{key.address} is active, with nonce {identity.nonce}")
                )
                found += [finding async for finding in _peers(settings, chain, identity)]
                sender = Sender(chain, key, gas_price=settings.chain.gas_price)
                found += _standing(settings, identity, await read_standing(settings, chain, identity, sender))
            if not settings.profiles:
                found.append(
                    _row("model", False, "the settings name no Profile", "Add a [[profiles]] table.")
                )
            for served in settings.profiles:
                finding, size = await _model(settings, chain, served)
                found.append(finding)
                weight_bytes += size
    return [*found, *_device(settings, weight_bytes)]
