"""The operator's standing: keys, fees, bond, support and jail."""

from collections.abc import Iterator

from verifier.errors import BadInput
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.chain.views import ServiceKey
from verifier.network.identity import Identity
from verifier.node.doctor.finding import Finding, Status, failed, judged, passed
from verifier.node.doctor.state import State, read_state
from verifier.node.fitness.exposure import Exposure
from verifier.node.fitness.rotation import require_fees
from verifier.node.keys import Keyring
from verifier.node.settings import Settings
from verifier.node.standing import Standing, read_standing


async def examine_rotation(
    settings: Settings, chain: Chain, sender: Sender, keys: Keyring, binding: ServiceKey
) -> list[Finding]:
    try:
        if not binding.pending_rotation or not (successor := await keys.successor(settings, binding)):
            return []
        await require_fees(chain, sender, successor)
    except BadInput as error:
        return [failed("rotation", error, "No hand is raised until then. The node needs no restart.")]
    return [
        passed(
            "rotation", f"{successor.address} takes over at block {binding.pending_rotation.effective_height}"
        )
    ]


async def examine_standing(
    settings: Settings, chain: Chain, identity: Identity, sender: Sender, state: State
) -> list[Finding]:
    faults = [record for record in state.unfinished if record.fault]
    standing = await read_standing(settings, chain, identity, sender, faults)
    later = read_state(settings)  # a running node may have taken a duty since
    exposure = Exposure.of(standing, state.unfinished + later.unfinished, later.has_revealed, settings.duties)
    found = [_fees(standing, identity, settings.duties.max_at_risk)]
    if problem := await sender.price_problem():
        found.append(
            failed("price", problem, "Set chain.gas_price to what it asks, or use another endpoint.")
        )
    return [*found, _bond(standing), *_support(standing), _jail(exposure)]


def _fees(standing: Standing, identity: Identity, cap: int) -> Finding:
    needed = standing.fees_for(max(cap, 1))
    fix = f"Send at least {standing.amount(needed - standing.balance)} to {identity.key.address}."
    severity = Status.WARN if standing.balance >= standing.fees_for(1) else Status.FAIL
    return judged("fees", standing.balance >= needed, standing.amount(standing.balance), fix, severity)


def _bond(standing: Standing) -> Finding:
    stakes = (state.min_stake for state in standing.profiles.values() if state)
    if problem := standing.bond_problem(max(standing.bond_needed, *stakes, 0)):
        return failed("bond", problem.detail, problem.fix)
    detail = f"{standing.amount(standing.bond_in_effect)} in effect, {standing.free_bond:,} of it free"
    is_free = standing.free_bond >= standing.hub.liability(0, standing.bond_in_effect)
    return judged("bond", is_free, detail, "Wait: each duty frees its part when it settles.", Status.WARN)


def _support(standing: Standing) -> Iterator[Finding]:
    for model_id in standing.support:
        model, left = f"model {model_id.hex()[:12]}", standing.epochs_left(model_id)
        if not left:
            when = " once the bond is in effect" if standing.bond_problem() else ""
            yield failed(
                "support", f"{model}: undeclared or lapsed", f"Run `verifier operator declare`{when}."
            )
            continue
        is_stuck = standing.is_running_out(model_id)
        fix = "Only a completed duty renews it. Once it has lapsed, run `verifier operator declare`."
        yield judged("support", not is_stuck, f"{model}: fresh for {left} epochs", fix, Status.WARN)


def _jail(exposure: Exposure) -> Finding:
    if problem := exposure.problem:
        return failed("jail", problem.detail, problem.fix)
    detail = f"{exposure.jailings} of the {exposure.ban} jailings that ban an operator"
    if coming := exposure.faults + exposure.strangers:
        detail += f", and up to {coming} more when duties settle"
    fix = "See `verifier board` for why. Each clean duty then takes one away."
    return judged("jail", not exposure.strikes, detail, fix, Status.WARN)
