"""From a raised hand to the chain's facts about the duty that it led to."""

import time

from verifier.errors import Unavailable
from verifier.network.chain.views import Task
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Outcome, Step
from verifier.node.journal.reserve import bytes_for_duty

_EARLY_LOOK_BLOCKS = 20  # between looks, before the draw is due
_LATE_DRAW_BLOCKS = 5  # the chain puts a draw off when a block has no room for it


async def await_draw(duty: Duty) -> None:
    """Returns when we are selected, or with the duty finished when we are not."""
    clock = duty.services.clock
    if duty.record.step == Step.ASSIGNED:
        await duty.reach(Step.ASSIGNED)  # nothing has stored it yet, unless this is a restart
    if duty.record.step not in (Step.RAISED, Step.UNANSWERED):
        return None
    _raise_hand(duty)
    while True:
        # Both are read before the query, so that they are no newer than its answer.
        is_drawn = clock.height > (duty.record.draw_height or 2**63) + _LATE_DRAW_BLOCKS
        is_too_late = clock.is_past(duty.record.assignment_deadline or 0)
        task = await duty.task()
        assignment = task.verifiers(duty.verify_round)
        if assignment and duty.operator in assignment.operators:
            if duty.record.step == Step.UNANSWERED:
                await duty.reach(Step.RAISED, "the draw came late")
            return None
        if assignment:
            return await _finish(duty, Outcome.PASSED_OVER, "others were selected")
        if task.active and (is_too_late or task.settled_height or task.active.core.task_phase == "FAILED"):
            return await _finish(duty, Outcome.PASSED_OVER, "nobody was selected")
        if task.terminal or duty.is_forgotten:
            return await _finish(duty, Outcome.UNKNOWN, "the chain no longer says who was selected")
        await _note_silence(duty, task, is_drawn)
        await duty.pause(min(_EARLY_LOOK_BLOCKS, (duty.record.draw_height or 0) - clock.height))


def _raise_hand(duty: Duty) -> None:
    """After a restart the model is cold, and a hand that may never have left is better kept down."""
    services, hand, until = duty.services, duty.record.handraise, duty.record.hand_until
    if hand and until and services.models.engine((hand.model_id, hand.profile_version)):
        services.candidacy.raise_hand(hand, until)


async def _note_silence(duty: Duty, task: Task, is_drawn: bool) -> None:
    """There is no second draw, so a hand that it left unanswered gives up its place under the cap."""
    if duty.record.step == Step.RAISED and is_drawn and task.active:
        await duty.reach(Step.UNANSWERED, "the draw selected nobody")
    elif duty.record.step == Step.UNANSWERED and not is_drawn:
        await duty.reach(Step.RAISED, "the draw is still to come")


async def _finish(duty: Duty, outcome: Outcome, why: str) -> None:
    await duty.close(outcome, why, finished_at=time.time(), pruned=True)


async def read_selection(duty: Duty) -> None:
    """Store all that the chain says about the duty, so that no later step needs a file to know it."""
    services = duty.services
    if duty.record.facts:
        if not duty.record.profile:  # version 1 of the journal kept none
            await duty.save(profile=await services.models.profile(duty.model_key))
        return
    assignment = (await duty.task()).verifiers(duty.verify_round)
    builders = await duty.ask(services.chain.task_builders)
    if not assignment or not builders:
        raise Unavailable("the chain does not show the Task's Verifiers and Builders")
    facts = await duty.ask(services.chain.task_facts, duty.verify_round)
    profile = await services.models.profile((facts.model_id, facts.profile_version))
    await duty.reach(
        Step.SELECTED,
        facts=facts,
        profile=profile,
        builders=builders,
        selected=assignment.operators,
        worker=facts.worker_address,
        tokens=facts.token_count,
        reserved_bytes=bytes_for_duty(facts.generated_token_count, profile.required_top_k),
        selected_height=assignment.open_verify_height,
        commit_deadline=assignment.commit_deadline_height,
        verify_deadline=assignment.verify_deadline_height,
    )
