"""One duty, from a raised hand to settlement.

A step that the record shows as done returns at once, so a restart or a retry runs the same list again.
No step gives up by itself: each waits or tries until the chain shows that the round is over.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from verifier.node.duty.archive import keep_receipt, upload_bundle
from verifier.node.duty.assessing import assess, watch_for_dispute
from verifier.node.duty.commit import ForeignCommit, land_commit
from verifier.node.duty.deliberation import commit_or_report
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.outcome import await_ending, await_settlement, catch_up, record_outcome
from verifier.node.duty.retention import await_expiry
from verifier.node.duty.reveal import await_reveal_phase, compare, land_reveal, sign_reveal
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.selection import await_draw, read_selection
from verifier.node.duty.state import Duty
from verifier.node.waiting import Background, first_of

_CHORE_SECONDS = 60  # for which `done` waits; what is left then is taken up again at the next start


async def _take_part(duty: Duty, scoring: Scoring) -> None:
    """All that the chain asks of a Verifier in a round."""
    with suppress(ForeignCommit):
        await read_selection(duty)
        await commit_or_report(duty, scoring)
        await land_commit(duty)
        compared = await compare(duty, scoring.evidence)
        await await_reveal_phase(duty)
        await sign_reveal(duty, scoring.evidence, compared)
        await land_reveal(duty)


async def serve(duty: Duty) -> None:
    """Returns when nothing is left to do. Whatever goes wrong is logged and tried again."""
    async with Background() as background:
        background.start(duty.keep_stored())
        background.start(watch_for_dispute(duty))
        await _surely(await_draw, duty)
        if not duty.record.finished:
            serving = background.start(_serve_round(duty))
            await duty.until(lambda: duty.record.outcome)
            await _surely(await_settlement, duty)
            await first_of(_finish_chores(duty, serving), _give_up_chores(duty))
            await duty.save(finished_at=time.time())
        duty.done.set()
        await duty.until(lambda: duty.is_stored)


async def _serve_round(duty: Duty) -> None:
    """The steps, and beside them the chores, which can neither change nor delay the vote.

    The Task's data is in memory only for as long as this runs.
    """
    async with Background() as background:
        scoring = Scoring(duty, Evidence(duty, background))
        assessing = background.start(_surely(assess, duty, scoring))
        uploading = background.start(_surely(upload_bundle, duty))
        receipt = background.start(_surely(keep_receipt, duty))
        if not duty.record.outcome:
            await _surely(_close, duty, scoring, receipt)
        chores = background.start(_finish_chores(duty, assessing, uploading, receipt))
        await asyncio.wait([chores], timeout=_CHORE_SECONDS)
        duty.done.set()
        await chores


async def _close(duty: Duty, scoring: Scoring, receipt: asyncio.Task[None]) -> None:
    """Take part until the round is over, and record how our part ended."""
    async with Background() as background:
        background.start(_surely(_take_part, duty, scoring))
        ending = await await_ending(duty)
    await catch_up(duty, ending)
    if duty.record.outcome:  # a foreign commit closed it, and the wait for settlement has taken over
        return
    if duty.record.reveal_height:
        await asyncio.wait([receipt], timeout=2 * duty.grace_seconds)
    await record_outcome(duty, ending)


async def _finish_chores(duty: Duty, *chores: asyncio.Task[None]) -> None:
    await asyncio.wait(chores)
    await _surely(partial(keep_receipt, is_final=True), duty)


async def _give_up_chores(duty: Duty) -> None:
    await asyncio.sleep(_CHORE_SECONDS)
    await await_expiry(duty)
    duty.log("the evidence expired before the assessment and the receipt were complete", logging.WARNING)


async def _surely(step: Callable[..., Awaitable[None]], duty: Duty, *more: object) -> None:
    name = getattr(step, "func", step).__name__.strip("_").replace("_", " ")
    await duty.retry(partial(step, duty, *more), name)
