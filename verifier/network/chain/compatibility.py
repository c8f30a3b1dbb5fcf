"""Whether a chain speaks our wire, judged from its parameters and from a real Task."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from verifier.errors import Unavailable
from verifier.network.chain.client import Chain
from verifier.network.errors import Malformed, NotYet

WIRE = "v0.6.1"
MAX_MEMBERS = 30  # of the candidate pool, to ask for their open duties
# The layout of the parameters, which the chain numbers. A release that only adds fields keeps them.
TASK_SCHEMA, HUB_SCHEMA = 1, 2


@dataclass(frozen=True)
class Wire:
    age: Literal["older", "same", "newer"]
    reason: str


async def wire_of(chain: Chain) -> Wire:
    task, hub = await chain.layouts()
    if task.dispatch is None:
        return Wire("older", f"its Task parameters have no dispatch group, which {WIRE} has")
    if task.params_hash and not task.params_hash.startswith("0x"):
        return Wire("older", f"it writes hashes without 0x, which {WIRE} requires")
    if task.schema_version > TASK_SCHEMA or hub.schema_version > HUB_SCHEMA:
        schemas = f"{task.schema_version} and {hub.schema_version}"
        return Wire("newer", f"its parameters have schemas {schemas}, not {TASK_SCHEMA} and {HUB_SCHEMA}")
    try:
        await chain.task_params()
        await chain.hub_params()
    except Malformed as error:
        return Wire("newer", f"its parameters are not laid out as in {WIRE}: {error}")
    return Wire("same", f"its parameters are those of {WIRE}")


async def recent_task(chain: Chain) -> bytes | None:
    """No query lists Tasks, so this looks among other operators' duties, then among past transactions."""
    for operator in (await chain.candidates())[:MAX_MEMBERS]:
        with suppress(Unavailable):  # a duty in round 2 fails the whole query
            if duties := await chain.active_tasks(operator):
                return duties[0].task_id
    with suppress(Unavailable):  # an endpoint may keep no index of transactions
        if (task_id := await chain.last_received_task()) and (task := await chain.task(task_id)):
            return task_id if task.active else None
    return None


async def parse_views(chain: Chain, task_id: bytes) -> list[str]:
    """The names of the views that a duty reads and this Task has. Raises Malformed for one that differs."""
    parsed: list[str] = []

    async def read(name: str, query: Callable[..., Awaitable[object]], *arguments: object) -> None:
        try:
            if await query(task_id, *arguments) and name not in parsed:
                parsed.append(name)
        except NotYet:
            pass
        except Malformed as error:
            raise Malformed(f"the {name} of Task {task_id.hex()} is not as in {WIRE}: {error}") from None

    await read("state", chain.task)
    task = await chain.task(task_id)
    if not task or not task.active:
        return parsed
    await read("parameters", chain.task_params)
    await read("Builders", chain.task_builders)
    await read("receipt", chain.task_facts, 1)
    await read("window", chain.window, 1)
    await read("round", chain.verification_round, 1)
    await read("reports", chain.reports, 1)
    for operator in verifiers.operators if (verifiers := task.verifiers(1)) else ():
        await read("commit", chain.commit, 1, operator)
        await read("reveal", chain.result_receipt, 1, operator)
    await read("settlement", chain.settlement)
    return parsed
