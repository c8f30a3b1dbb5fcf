"""Who may verify a Task, and the two draws among them: the window, and then the Verifiers."""

import random

from verifier.devnet.chain.hub import Hub, Node
from verifier.devnet.chain.params import PERFORMANCE_WEIGHT_PPM, STAKE_WEIGHT_PPM, VERIFIERS_PER_ROUND
from verifier.devnet.chain.state import Round
from verifier.protocol.values import SCALE


def is_eligible(hub: Hub, round_: Round, operator: str) -> bool:
    """Asked three times: when the round opens, when a hand arrives, and at selection."""
    terms = round_.terms
    in_pool = operator in terms.pool.members
    return in_pool and hub.may_verify(hub.nodes[operator], round_.facts.model_id, terms.order_value)


def draw_window(round_: Round) -> list[str]:
    params, eligible = round_.terms.params, round_.eligible
    share = len(eligible) * params.verifier_candidate_ratio_ppm // SCALE
    size = min(max(share, params.verifier_candidate_window_min), params.verifier_candidate_window_max)
    return _beacon(round_, b"window").sample(eligible, min(size, len(eligible)))


def draw_verifiers(hub: Hub, round_: Round) -> list[str]:
    """Nobody, if there are too few hands or one of those drawn is no longer eligible. There is no redraw."""
    beacon = _beacon(round_, b"selection")
    raised = [node for operator, node in hub.nodes.items() if operator in round_.hands]
    raised.sort(key=lambda node: beacon.expovariate(weight(hub, node)))  # a draw without replacement
    drawn = [node.operator for node in raised[:VERIFIERS_PER_ROUND]]
    is_whole = len(drawn) == VERIFIERS_PER_ROUND and all(is_eligible(hub, round_, one) for one in drawn)
    return drawn if is_whole else []


def weight(hub: Hub, node: Node) -> int:
    """In parts per million. Each jailing halves it."""
    stake = min(SCALE, hub.effective_bond(node) * SCALE // (3 * hub.params.service_bond_min_initial))
    return max(1, (stake * STAKE_WEIGHT_PPM // SCALE + PERFORMANCE_WEIGHT_PPM) >> node.jail_count)


def _beacon(round_: Round, purpose: bytes) -> random.Random:
    """Seeded by the Task, so that a seeded run draws the same Verifiers each time."""
    return random.Random(round_.facts.task_id + bytes([round_.number]) + purpose)
