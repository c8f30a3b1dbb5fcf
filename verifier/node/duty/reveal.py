"""From the start of the reveal phase to a stored, signed reveal; and the upload of our bundle."""

import asyncio
import logging

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from verifier.errors import Unavailable
from verifier.network.errors import Advice
from verifier.network.hedge import together
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Step
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES
from verifier.protocol.bundles import Bundle
from verifier.protocol.messages import ResultReceipt
from verifier.protocol.profile import Profile
from verifier.protocol.result import Result, build_result
from verifier.protocol.values import Values
from verifier.task.receipt import unpack_values

_MANIFEST, _PROOF = "manifest", "aggregate_proof"
Compared = tuple[Result, Values, Values]  # and our values, and the Worker's


async def compare_stored(duty: Duty, profile: Profile) -> Compared | None:
    """From the journal alone. None if it lacks the Worker's values."""
    if not (their_data := await duty.blob(WORKER_VALUES)):
        return None
    our_data, root = await duty.blob(OWN_VALUES) or b"", duty.record.value_root or b""

    def compare() -> Compared:
        ours, worker = unpack_values(our_data, "the journal"), unpack_values(their_data, "the journal")
        return build_result(duty.facts, profile, duty.operator, ours, root, worker), ours, worker

    return await asyncio.to_thread(compare)


async def prepare_reveal(duty: Duty, profile: Profile, compared: Compared | None) -> Compared | None:
    """Call only in the reveal phase. With no valid Worker values there is no reveal: we invent none."""
    clock, identity = duty.services.clock, duty.services.identity
    while not (compared := compared or await compare_stored(duty, profile)):
        if clock.height >= duty.deadline:
            return None
        await clock.tick()
    result = compared[0]
    assert duty.record.salt
    reveal = result.reveal(duty.record.salt, identity.nonce, duty.deadline).signed_with(identity.key)
    await duty.save(
        {_MANIFEST: result.bundle.manifest, _PROOF: result.bundle.artifacts[_PROOF]},
        step=Step.COMPARED,
        signed_reveal=reveal.model_dump_json(),
        verdict=result.verdict,
        detail=result.verdict,
    )
    return compared


async def upload_bundle(duty: Duty, reveal: ResultReceipt) -> None:
    """To every Builder. The chain does not ask for it, so it runs beside the reveal and never ahead of it."""
    bundle = Bundle(await duty.blob(_MANIFEST) or b"", {_PROOF: await duty.blob(_PROOF) or b""})

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Unavailable) and getattr(error, "advice", None) != Advice.STOP

    async def upload(operator: str) -> None:
        if await duty.has_blob(name := f"confirmation {operator}"):
            return
        pause = wait_exponential(multiplier=duty.services.clock.block_seconds)
        retrying = AsyncRetrying(
            retry=retry_if_exception(may_pass), wait=pause, stop=stop_after_attempt(5), reraise=True
        )
        try:
            confirmation = await retrying.wraps(duty.services.builders.call)(
                operator, lambda builder: builder.store_bundle(duty.facts, bundle, reveal)
            )
        except Unavailable as error:
            duty.log("the bundle was not stored", logging.WARNING, builder=operator, error=str(error))
        else:
            await duty.save({name: confirmation.model_dump_json().encode()})

    await together(*map(upload, duty.builders))
