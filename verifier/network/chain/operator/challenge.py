"""Paying for a second round of verification."""

from verifier.errors import BadInput
from verifier.network.chain import transactions
from verifier.network.chain.operator.plan import Plan, Position, count
from verifier.network.chain.views import ActiveTask, VerificationRound


async def plan_challenge(position: Position, task_id: bytes) -> Plan:
    chain = position.chain
    task, first, deadline = await _open_to_challenge(position, task_id)
    params, budget = await chain.task_params(task_id), await chain.budget(task_id)
    if not budget:
        raise BadInput(f"the chain shows no budget for Task {task_id.hex()}")
    verifiers, stake = params.challenge_verifier_count, params.challenge_open_bond
    slot = budget.slot(first.generated_token_count, params.selected_verifier_count)
    cost = stake + slot * verifiers
    position.require_funds(cost)
    notes = [
        f"It must be in a block by {position.when(deadline)}.",
        f"It locks {position.money(cost)}: {slot:,} for each of {verifiers} new Verifiers, and a stake of "
        f"{stake:,} that is lost if they agree with round 1.",
        "Round 2 repeats the same metrics. It can overturn lazy or colluding Verifiers, but it cannot "
        "catch forged tokens that come with honest log-probabilities.",
        "A challenge never pays, even when it succeeds.",
    ]
    excluded = {task.assignment.winner_worker} if task.assignment else set()
    excluded |= set(task.round1_verifier_assignment.operators if task.round1_verifier_assignment else ())
    if position.address in excluded:
        notes.append(
            "You took part in round 1. If it is overturned, those who agreed with it lose their pay."
        )
    traps = []
    if (others := len(set(await chain.candidates()) - excluded)) < verifiers:
        traps.append(
            f"Round 2 needs {verifiers} operators that had no part in round 1, and the network has "
            f"{count(others, 'such operator')}. Nobody would be selected, and round 1 would stand."
        )
    return Plan(
        transactions.challenge_message(task_id, cost, position.address),
        f"Challenge the verdict {first.verdict} of Task {task_id.hex()}",
        {"task_id": task_id.hex(), "verdict": first.verdict, "amount": cost, "deadline_height": deadline},
        notes,
        traps,
        spends=cost,
        deadline=deadline,
    )


async def _open_to_challenge(position: Position, task_id: bytes) -> tuple[ActiveTask, VerificationRound, int]:
    chain, name = position.chain, f"Task {task_id.hex()}"
    if not (task := await chain.task(task_id)):
        raise BadInput(f"the chain has no {name}")
    if not task.active or task.settled_height is not None:
        raise BadInput(f"{name} has settled, so it is too late for a challenge")
    if await chain.verification_round(task_id, 2):
        raise BadInput(f"{name} has been challenged already, and there is no round 3")
    first, summary = await chain.verification_round(task_id, 1), task.active.round_summary
    if not first or first.closed_height is None:
        raise BadInput(f"round 1 of {name} has not closed; a challenge must follow its verdict")
    if first.verdict not in ("PASS", "FAIL"):
        raise BadInput(f"round 1 of {name} ended as {first.verdict}; only PASS and FAIL can be challenged")
    if not summary or summary.challenge_close_height is None:
        raise BadInput(f"the chain shows no time to challenge {name} in; try again")
    if position.height >= summary.challenge_close_height:
        raise BadInput(f"the time to challenge {name} ended at height {summary.challenge_close_height:,}")
    return task.active, first, summary.challenge_close_height
