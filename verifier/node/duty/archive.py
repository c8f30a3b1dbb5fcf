"""What a reveal leaves behind: our bundle with the Builders, and the receipt on our disk."""

import asyncio
import logging
from datetime import UTC, datetime

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from verifier.errors import Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.builders.objects import StorageConfirmation
from verifier.network.errors import Advice
from verifier.network.hedge import together
from verifier.node.duty.delivery import under_current_key
from verifier.node.duty.reveal import MANIFEST, PROOF, compare_stored
from verifier.node.duty.selection import read_selection
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Outcome
from verifier.node.journal.store import OWN_VALUES, WITHOUT_VALUES
from verifier.protocol.bundles import Bundle
from verifier.task.receipt import Milestone, Receipt, Signatures, write_receipt

_UPLOAD_TRIES = 5


async def upload_bundle(duty: Duty) -> None:
    """To every Builder. The chain does not ask for it, so it runs beside the reveal and never ahead of it."""
    await duty.until(lambda: duty.record.signed_reveal or duty.record.outcome)
    if duty.record.outcome or not (reveal := duty.record.signed_reveal):
        return
    bundle = Bundle(await duty.blob(MANIFEST) or b"", {PROOF: await duty.blob(PROOF) or b""})

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Unavailable) and getattr(error, "advice", None) != Advice.STOP

    async def store(builder: Builder) -> StorageConfirmation:
        return await builder.store_bundle(duty.facts, bundle, under_current_key(duty, reveal))

    async def upload(operator: str) -> None:
        if await duty.blob(name := f"confirmation {operator}"):
            return
        pause = wait_exponential(multiplier=duty.services.clock.block_seconds)
        retrying = AsyncRetrying(
            retry=retry_if_exception(may_pass),
            wait=pause,
            stop=stop_after_attempt(_UPLOAD_TRIES),
            reraise=True,
        )
        try:
            confirmation = await retrying.wraps(duty.services.builders.call)(operator, store)
        except Unavailable as error:
            duty.log("the bundle was not stored", logging.WARNING, builder=operator, error=str(error))
        else:
            await duty.save({name: confirmation.model_dump_json().encode()})

    await together(*map(upload, duty.record.builders))


async def keep_receipt(duty: Duty, *, is_final: bool = False) -> None:
    """The receipt holds the salt, so it is written only for a reveal that has left.

    One that could not wait for the assessment is written again with it, from the values in the journal.
    """
    services = duty.services
    await duty.until(lambda: duty.record.reveal_height or duty.record.outcome)
    has_left = duty.record.reveal_height or duty.record.outcome in (Outcome.REVEALED, Outcome.UNKNOWN)
    if not (has_left and duty.record.signed_reveal and await duty.blob(OWN_VALUES)):
        return
    if not is_final:
        await duty.until(lambda: duty.record.assessment or duty.record.uncompared, duty.grace_seconds)
    await read_selection(duty)
    model, compared = (await services.models.verifier(duty.model_key)).model, await compare_stored(duty)
    record, passages = duty.record, await services.on_disk(services.journal.passages, duty.record)
    assert compared and record.salt and record.signed_commit and record.signed_reveal
    key = record.reveal_public_key or services.identity.key.public_key  # version 1 of the journal kept none
    receipt = Receipt.of(
        duty.facts,
        model,
        compared.result,
        record.salt,
        placeholder=False,
        stack=record.stack,
        assessment=record.assessment,
        uncompared=record.uncompared,
        signatures=Signatures(
            service_public_key=key,
            commit_public_key=None if record.commit_public_key == key else record.commit_public_key,
            commit=record.signed_commit,
            reveal=record.signed_reveal,
        ),
        timeline=tuple(
            Milestone(step=item.step, time=datetime.fromtimestamp(item.time, UTC), height=item.height)
            for item in passages
        ),
    )
    folder = record.receipt_folder(services.settings.state_dir)
    await asyncio.to_thread(write_receipt, folder, receipt, compared.ours, compared.worker, durable=True)
    if is_final or record.assessment or record.uncompared:
        await duty.save(WITHOUT_VALUES)
