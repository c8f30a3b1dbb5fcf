"""The models and their engine: the files, the memory, the rate, and how long a start takes."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Iterator

from verifier.errors import VerifierError
from verifier.models.folder import find_problems, locate
from verifier.network.chain.client import Chain
from verifier.node.doctor.finding import Finding, Status, failed, judged
from verifier.node.fitness.capacity import has_time, seconds_needed
from verifier.node.models import Models, resolve_profile
from verifier.node.reporting.heartbeat import LoadedModel
from verifier.node.settings import ServedProfile, Settings
from verifier.node.waiting import Background

_USUAL_TASK_TOKENS = 2048  # a node that cannot take this many would turn most Tasks away
_EVIDENCE_BYTES_PER_TOKEN = 400  # an output token's, with 20 alternatives


async def examine_files(settings: Settings, chain: Chain, served: ServedProfile) -> Finding:
    with_weights = settings.engine.needs_weights
    try:
        model = await resolve_profile(settings, chain, served)
        folder = await asyncio.to_thread(locate, model, served.model_dir, with_weights=with_weights)
    except VerifierError as error:
        return failed(
            "model", error, "Correct its [[profiles]] table: model_id, version, manifest, model_dir."
        )
    problems = await asyncio.to_thread(list, find_problems(model.manifest, folder, with_weights=with_weights))
    detail = f"{model.name}: " + ("; ".join(problems[:3]) or "every file has the manifest's hash")
    return judged("model", not problems, detail, f"Download revision {model.manifest.source.revision} again.")


async def rehearse_start(settings: Settings, chain: Chain) -> tuple[list[LoadedModel], float]:
    """Load every model as the node would. With the seconds until each had scored."""
    async with Background() as background:
        models, started = Models(settings, chain, background, None), time.monotonic()
        try:
            for key in models.configured:
                await models.load_once(key)
                await models.score_a_token(key)
            seconds = time.monotonic() - started
            return [await models.when_warm(key) for key in models.configured], seconds
        finally:
            await asyncio.to_thread(models.close)


def examine_capacity(model: LoadedModel, window_blocks: int, block_seconds: float) -> Iterator[Finding]:
    usual = min(_USUAL_TASK_TOKENS, model.context_length)
    detail = f"{model.name}: {model.memory or f'the engine takes Tasks of {model.longest_task:,} tokens'}"
    fix = "No hand is raised for a longer Task. Lower engine.weight_memory to leave room, or free the device."
    yield judged(
        "memory", model.longest_task >= usual, detail, fix, Status.WARN if model.longest_task else Status.FAIL
    )

    def is_late(tokens: int) -> bool:
        needed = seconds_needed(tokens, 0, model.tokens_per_second, tokens * _EVIDENCE_BYTES_PER_TOKEN)
        return not has_time(needed, window_blocks, block_seconds)

    longest = bisect_left(range(1, model.longest_task + 1), True, key=is_late)
    detail = (
        f"{model.name}: {model.tokens_per_second:,.0f} tokens/s, "
        f"so a Task of up to {longest:,} tokens is scored in half the commit window"
    )
    fix = "No hand is raised for a longer Task. Keep more of the weights on a GPU, or use a faster one."
    is_fast = longest >= min(usual, model.longest_task)
    yield judged("speed", is_fast, detail, fix, Status.WARN if longest else Status.FAIL)


def examine_start(start_seconds: float, window_blocks: int, block_seconds: float) -> Finding:
    detail = (
        f"{start_seconds:.1f} s from a start to the first score; "
        f"the commit window is {window_blocks * block_seconds:.0f} s"
    )
    fix = (
        "A crash before a duty is scored would probably cost a jailing. Put the model on a faster disk, "
        "or set duties.max_at_risk = 1 so that it costs only one."
    )
    return judged("start", has_time(start_seconds, window_blocks, block_seconds), detail, fix, Status.WARN)


def examine_device(settings: Settings) -> Iterator[Finding]:
    from verifier.engine.device import describe
    from verifier.engine.model.selftest import self_test

    try:
        device = describe(settings.engine.device)
    except VerifierError as error:
        yield failed(
            "device", error, "Install the NVIDIA driver and a CUDA build of torch, or set engine.device."
        )
        return
    fix = "Use a GPU, unless the speed above is enough."
    yield judged("device", device.device != "cpu", f"{device.device}: {device.name}", fix, Status.WARN)
    checks = self_test(settings.engine.device)
    wrong = "; ".join(f"{check.name}: {check.detail}" for check in checks if not check.ok)
    fix = "Do not run the node on this stack. Reinstall torch and triton at the versions in constraints.txt."
    yield judged("kernels", not wrong, wrong or f"self-test: {len(checks)} of {len(checks)} passed", fix)
