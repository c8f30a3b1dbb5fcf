"""The doctor's checks, in the order in which each needs the ones before it."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress

from verifier.errors import BadInput, Unavailable, VerifierError
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.node.doctor import engine, network, operator
from verifier.node.doctor.finding import Finding, Status, failed, passed, skipped
from verifier.node.doctor.state import State, examine_state, read_state
from verifier.node.fitness.troubles import Troubles
from verifier.node.keys import Keyring, read_binding
from verifier.node.metrics import Metrics
from verifier.node.settings import Settings
from verifier.node.startup import connect_builders, connect_chain

_NEED_THE_KEY = "builders", "streams", "fees", "bond", "support", "jail"
_NEED_THE_MODEL = "memory", "speed", "start"
_NEED_THE_WIRE = "task", "key", *_NEED_THE_KEY, "model", *_NEED_THE_MODEL


async def examine(
    settings: Settings, keys: Keyring | VerifierError, own_start_seconds: float = 0
) -> list[Finding]:
    """`keys` may be why the keystore stayed locked. The seconds were spent on imports and unlocking."""
    state = read_state(settings)
    found = examine_state(settings, state)
    try:
        async for finding in _on_chain(settings, keys, state, own_start_seconds):
            found.append(finding)
    except BadInput as error:
        found.append(failed("chain", error, "Correct the [chain] table."))
    except Unavailable as error:
        found.append(
            failed("chain", error, "Set chain.endpoints to the REST addresses of nodes that answer.")
        )
    names = {finding.id for finding in found}
    found += skipped("it needs a chain of our wire", *(name for name in _NEED_THE_WIRE if name not in names))
    if not settings.engine.needs_weights:
        return found + skipped("the vLLM server has its own", "device", "kernels")
    return [*found, *engine.examine_device(settings)]


async def _on_chain(
    settings: Settings, keys: Keyring | VerifierError, state: State, own_start_seconds: float
) -> AsyncIterator[Finding]:
    async with connect_chain(settings, troubles := Troubles(must_run=True)) as chain:
        for mistake in troubles.found.values():
            yield failed("settings", mistake, "Correct the [chain] table.")
        head = None
        with suppress(Unavailable):
            head = await chain.latest_block()
        seen_at = time.time()
        async for finding in network.examine_endpoints(settings, head):
            yield finding
        if not head:
            raise Unavailable("no endpoint answers")
        for finding in network.examine_head(head, seen_at):
            yield finding
        yield (wire := await network.examine_wire(chain))
        if wire.status == Status.FAIL:
            return
        yield await network.examine_task(chain, state)
        for finding in await network.examine_history(chain, state) + await _as_operator(
            settings, chain, keys, state
        ):
            yield finding
        for finding in await _models(settings, chain, state, own_start_seconds):
            yield finding


async def _as_operator(
    settings: Settings, chain: Chain, keys: Keyring | VerifierError, state: State
) -> list[Finding]:
    try:
        binding = await read_binding(chain, settings.operator)
        if isinstance(keys, VerifierError):
            raise keys
        identity = await keys.identify(settings, binding)
    except BadInput as error:
        key = failed("key", error, "Check [key] and operator; see docs/keys.md.")
        return [key, *skipped("it needs the key", *_NEED_THE_KEY)]
    sender = Sender(chain, identity.key, gas_price=settings.chain.gas_price)
    async with connect_builders(settings, chain, identity, Metrics()) as builders:
        return [
            passed("key", f"{identity.key.address} is active, with nonce {identity.nonce}"),
            *await operator.examine_rotation(settings, chain, sender, keys, binding),
            *await network.examine_builders(chain, builders, state),
            *await operator.examine_standing(settings, chain, identity, sender, state),
        ]


async def _models(settings: Settings, chain: Chain, state: State, own_start_seconds: float) -> list[Finding]:
    found = [await engine.examine_files(settings, chain, served) for served in settings.profiles]
    found = found or [failed("model", "the settings name no Profile", "Add a [[profiles]] table.")]
    if any(finding.status == Status.FAIL for finding in found):
        return found + skipped("it needs the model", *_NEED_THE_MODEL)
    if not state.is_running and state.at_risk:
        return found + skipped("an open duty needs the device first", *_NEED_THE_MODEL)
    if not state.is_running:
        try:
            loaded, seconds = await engine.rehearse_start(settings, chain)
        except VerifierError as error:
            refusal = failed("engine", error, "Check the [engine] table, and what else holds the device.")
            return [*found, refusal, *skipped("it needs the engine", *_NEED_THE_MODEL)]
        seconds += own_start_seconds
    elif (beat := state.heartbeat) and beat.models and beat.start_seconds:
        loaded, seconds = beat.models, beat.start_seconds  # a second copy would take the node's memory
    else:
        return found + skipped("the running node has not loaded its models yet", *_NEED_THE_MODEL)
    if not (block_seconds := await network.measure_block_seconds(chain)):
        return found + skipped("the chain has too few blocks to show its rate", *_NEED_THE_MODEL)
    window = (await chain.task_params()).commit_window_blocks, block_seconds
    for model in loaded:
        found += engine.examine_capacity(model, *window)
    return [*found, engine.examine_start(seconds, *window)]
