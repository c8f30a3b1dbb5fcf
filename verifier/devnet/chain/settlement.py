"""What a Task does to its Verifiers once its rounds are over: pay, faults, and the release of liability."""

from verifier.devnet.chain.hub import Hub, Node
from verifier.devnet.chain.params import BPS, VERIFIERS_PER_ROUND
from verifier.devnet.chain.state import Conduct, Round, Task
from verifier.devnet.chain.support import renew


def settle(hub: Hub, task: Task) -> None:
    params = task.terms.params
    overturned = task.rounds[1].cluster if task.challenge_outcome == "DIVERGED" else []
    recovered = 0  # from the overturned, for the challenger
    for round_ in task.rounds.values():
        for operator in round_.selected:
            node, conduct = hub.nodes[operator], round_.conduct(operator)
            liability = node.liabilities.pop(round_.seat)
            if operator in round_.contradicted:
                _jail(hub, node, liability * params.objective_forgery_slash_bps // BPS)
            elif conduct in (Conduct.STRANDED, Conduct.MISSED) and operator in round_.commits:
                _jail(hub, node, liability * params.result_reveal_missing_slash_bps // BPS)
            elif conduct.is_fault:
                _jail(hub, node, 0)
            elif operator in overturned and (slash := liability * params.challenge_fault_slash_bps // BPS):
                _jail(hub, node, slash)
                recovered += slash
            else:
                is_paid = operator in (round_.reveals if round_.number == 2 else round_.cluster)
                _credit(hub, node, round_, is_paid=is_paid and operator not in overturned)
    if task.challenger:
        _repay_challenger(hub, task, task.challenger, recovered)


def _jail(hub: Hub, node: Node, slash: int) -> None:
    if node.immune:
        return
    if slash:
        node.lower_bond(slash)
    node.jail_count += 1
    node.clean_duties = 0
    if not node.banned and node.jail_count >= hub.params.tombstone_jail_count_threshold:
        node.banned = True
        hub.announce_key(node)


def _credit(hub: Hub, node: Node, round_: Round, *, is_paid: bool) -> None:
    """Any duty without a fault counts towards clearing a jail, whether paid, outvoted or excused."""
    fee, operator = round_.terms.slot_fee, node.operator
    if is_paid and round_.number == 1:
        round_.pay[operator] = fee - fee * round_.terms.params.maintenance_rate_bps // BPS
        hub.earnings[operator] = hub.earnings.get(operator, 0) + round_.pay[operator]
    elif is_paid:  # round 2's fees need no claim
        round_.pay[operator] = fee
        hub.fund(operator, fee)
    renew(hub, node, round_.facts.model_id, activates=is_paid)
    if node.jail_count and not node.banned:
        node.clean_duties += 1
        if node.clean_duties >= hub.params.jail_clear_normal_action_count:
            node.jail_count -= 1
            node.clean_duties = 0


def _repay_challenger(hub: Hub, task: Task, challenger: str, recovered: int) -> None:
    """At best it gets back what it locked."""
    params, spent = task.terms.params, sum(task.rounds[2].pay.values())
    lost_bps = {"CONCURRED": BPS, "DIVERGED": 0}.get(
        task.challenge_outcome or "", params.challenge_inconclusive_bond_slash_bps
    )
    bond = params.challenge_open_bond - params.challenge_open_bond * lost_bps // BPS
    hub.fund(challenger, bond + VERIFIERS_PER_ROUND * task.terms.slot_fee - spent + min(spent, recovered))
