"""What the chain says in public about one Task, read once."""

import asyncio
from dataclasses import dataclass

from verifier.audit.evidence import Sources
from verifier.errors import Unavailable
from verifier.network.chain import views
from verifier.network.chain.client import Chain
from verifier.protocol.facts import TaskFacts
from verifier.protocol.profile import Profile

MAX_VERIFIERS = 256
DECIDED = "PASS", "FAIL"


class UnknownTask(Unavailable):
    """The chain never had it, or has forgotten even its summary."""


@dataclass(frozen=True)
class Participation:
    operator: str
    commit: views.CommitState | None
    result: views.ResultReceiptState | None
    reported: bool  # the data as unavailable. A later commit voids a report
    contradicted: tuple[int, ...]  # the positions at which value evidence against it was accepted


@dataclass(frozen=True)
class PublicRound:
    facts: TaskFacts  # with this round's number
    assignment: views.VerifierAssignment
    state: views.VerificationRound | None
    participations: tuple[Participation, ...]  # in the order of selection


@dataclass(frozen=True)
class PublicTask:
    facts: TaskFacts
    profile: Profile
    rounds: dict[int, PublicRound]
    effective_round: int
    past_retention: bool  # cleanup may have begun, so an absent row proves nothing
    key: views.ServiceKey | None  # of the operator that was asked about


async def _read_round(chain: Chain, facts: TaskFacts, assignment: views.VerifierAssignment) -> PublicRound:
    """Later events are read first, so that a round which moves on meanwhile never looks contradictory."""
    place = facts.task_id, facts.verify_round
    if len(assignment.operators) > MAX_VERIFIERS:
        raise Unavailable(f"the endpoint lists over {MAX_VERIFIERS} Verifiers for one round")
    state, participations = await chain.verification_round(*place), []
    reporters = {report.verifier_operator_address for report in await chain.reports(*place)}
    for operator in assignment.operators:
        contradicted = tuple(row.position for row in await chain.value_evidence(*place, operator))
        result = await chain.result_receipt(*place, operator)
        commit = await chain.commit(*place, operator)
        reported = operator in reporters and not commit
        participations.append(Participation(operator, commit, result, reported, contradicted))
    return PublicRound(facts, assignment, state, tuple(participations))


async def _read(chain: Chain, task_id: bytes, operator: str | None) -> PublicTask:
    task = await chain.task(task_id)
    if not task:
        raise UnknownTask(f"the chain {await chain.chain_id()} has no Task {task_id.hex()}")
    if not task.active:
        verdict = task.terminal.verdict if task.terminal else ""
        raise Unavailable(
            f"the chain has cleaned this Task up, and keeps only its verdict, {verdict or 'none'}"
        )
    facts = await chain.task_facts(task_id, 1)
    state = await chain.profile(facts.model_id, facts.profile_version)
    if not state:
        raise Unavailable("the chain does not serve the Task's Profile")
    rounds = {
        number: await _read_round(chain, facts.replace(verify_round=number), assignment)
        for number in (1, 2)
        if (assignment := task.verifiers(number)) and assignment.operators
    }
    core, height = task.active.core, (await chain.latest_block()).height
    # The chain names the effective round only at finality. Until then it is the last one that decided.
    decided = [number for number, one in rounds.items() if one.state and one.state.verdict in DECIDED]
    final = core.task_finality_height
    return PublicTask(
        facts=facts,
        profile=state.profile,
        rounds=rounds,
        effective_round=core.effective_verify_round or max(decided, default=1),
        past_retention=bool(final and height >= final + core.evidence_retention_blocks_snapshot),
        key=await chain.service_key(operator) if operator else None,
    )


def read_public(
    sources: Sources, task_id: bytes, chain_id: str | None = None, operator: str | None = None
) -> PublicTask:
    async def read() -> PublicTask:
        async with Chain(sources.chain, chain_id, ca_file=sources.ca_file) as chain:
            return await _read(chain, task_id, operator)

    return asyncio.run(read())
