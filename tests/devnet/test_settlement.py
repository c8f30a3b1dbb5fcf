"""What each conduct earns or costs, once its Task has settled."""

import pytest

from support.devnet import World
from verifier.devnet.chain import bonds
from verifier.devnet.chain.rules import Refused
from verifier.devnet.peers import Script
from verifier.protocol.judgment import Verdict

VOTE, SILENT, REPORT, COMMIT = Script(), Script("silent"), Script("report"), Script("commit")
REJECT, UNSURE = Script(vote=Verdict.REJECT), Script(vote=Verdict.INCONCLUSIVE)
BOND, LIABILITY = 10**9, 3 * 10**7
SLOT = 40  # 40 tokens at 30 uusdc, of which the three Verifiers share a tenth
CONDUCTS = {"commits": VOTE, "reports": REPORT, "is silent": SILENT}
TABLE = {  # the two peers, and our fate if we commit, report, or do nothing
    ("commits", "commits"): ("safe", "jailed", "jailed"),
    ("commits", "reports"): ("safe", "excused", "jailed"),
    ("commits", "is silent"): ("safe", "jailed", "jailed"),
    ("reports", "reports"): ("jailed", "excused", "jailed"),
    ("reports", "is silent"): ("jailed", "excused", "jailed"),
    ("is silent", "is silent"): ("jailed", "jailed", "jailed"),
}


def fate(world, round_, place=0):
    world.settle(round_)
    conduct = world.ledger.duty(round_.facts.task_id, world.names[place]).conduct
    assert conduct.is_fault == bool(world.jails()[place])
    return {"revealed": "safe", "excused": "excused"}.get(conduct, "jailed")


@pytest.mark.parametrize(
    ("one", "other", "ours", "expected"),
    [(*peers, ours, cell) for peers, row in TABLE.items() for ours, cell in zip(CONDUCTS, row, strict=True)],
)
def test_each_cell_of_the_conduct_table(one, other, ours, expected):
    world = World(CONDUCTS[ours], CONDUCTS[one], CONDUCTS[other])
    assert fate(world, world.open()) == expected


@pytest.mark.parametrize(("attesters", "expected"), [("", "jailed"), ("ac", "jailed"), ("ab", "excused")])
def test_a_narrow_report_helps_only_if_it_names_every_builder_that_attested(attesters, expected):
    world = World(REPORT, Script("report", names=(0, 1)), SILENT)
    round_ = world.open()
    round_.attesters = set(attesters)
    assert fate(world, round_) == expected


def test_a_reporter_is_excused_by_its_peers_reports_whatever_its_own_names():
    world = World(Script("report", names=(2,)), REPORT, REPORT)
    assert fate(world, world.open()) == "excused"


def test_a_commit_voids_its_senders_report():
    world = World(REPORT, Script("report", commits_after=5), VOTE)
    round_ = world.open()
    assert [fate(world, round_, place) for place in range(3)] == ["jailed", "safe", "safe"]


@pytest.mark.parametrize(
    ("scripts", "verdict", "conducts", "pay"),
    [
        ((VOTE, VOTE, VOTE), "PASS", "revealed revealed revealed", [SLOT] * 3),
        ((VOTE, REJECT, VOTE), "PASS", "revealed revealed revealed", [SLOT, 0, SLOT]),
        ((REJECT, REJECT, VOTE), "FAIL", "revealed revealed revealed", [SLOT, SLOT, 0]),
        ((VOTE, REJECT, UNSURE), "NO_CONSENSUS", "revealed revealed revealed", [0] * 3),
        ((UNSURE, UNSURE, UNSURE), "NO_CONSENSUS", "revealed revealed revealed", [0] * 3),
        ((VOTE, VOTE, SILENT), "PASS", "revealed revealed missed", [SLOT, SLOT, 0]),
        ((VOTE, COMMIT, COMMIT), "VERIFY_FAILED", "revealed missed missed", [0] * 3),
        ((VOTE, SILENT, REPORT), "VERIFY_FAILED", "stranded missed unexcused", [0] * 3),
        ((VOTE, REPORT, REPORT), "VERIFY_UNAVAILABLE", "stranded excused excused", [0] * 3),
    ],
)
def test_only_the_winning_cluster_is_paid_and_nothing_counts_before_settlement(
    scripts, verdict, conducts, pay
):
    world = World(*scripts)
    round_ = world.finish(world.open())
    assert (round_.verdict, world.jails(), world.hub.earnings) == (verdict, [0, 0, 0], {})
    assert [node.reserved for node in world.nodes] == [LIABILITY] * 3
    world.settle(round_)
    entries = [world.ledger.duty(round_.facts.task_id, name) for name in world.names]
    assert [entry.conduct for entry in entries] == conducts.split()
    assert (
        [entry.pay for entry in entries] == [world.hub.earnings.get(name, 0) for name in world.names] == pay
    )
    assert world.jails() == [int(word not in ("revealed", "excused")) for word in conducts.split()]
    assert [(node.reserved, node.bond) for node in world.nodes] == [(0, BOND)] * 3


@pytest.mark.parametrize(
    ("script", "challenge_window", "after_selection"),
    [
        (VOTE, 100, 2 + 100),  # the challenge window, from the last reveal
        (VOTE, 5, 1 + 10 + 10),  # the evidence window, from the reveal deadline
        (UNSURE, 100, 1 + 10 + 10),  # no verdict to challenge
        (REPORT, 100, 20),  # no reveal phase
    ],
)
def test_a_task_settles_a_margin_after_its_last_window(script, challenge_window, after_selection):
    world = World(*[script] * 3, challenge_open_window_blocks=challenge_window, settle_margin_blocks=7)
    round_ = world.open()
    task = world.settle(round_)
    assert task.rounds_closed_height == round_.selected_height + after_selection == task.finality_height - 7


def test_maintenance_and_slashes_follow_their_parameters():
    world = World(VOTE, VOTE, COMMIT, maintenance_rate_bps=2500, result_reveal_missing_slash_bps=1000)
    world.settle(world.open())
    assert list(world.hub.earnings.values()) == [30, 30]
    assert [node.bond for node in world.nodes] == [BOND, BOND, BOND - LIABILITY // 10]


def test_no_bond_holds_more_than_33_unsettled_duties():
    world = World(VOTE, VOTE, VOTE, challenge_open_window_blocks=100)
    rounds = [world.announce(verifiers=()) for _ in range(35)]
    assert sum(bool(round_.selected) for round_ in rounds) == 33
    world.settle(rounds[0])
    assert world.announce(verifiers=()).selected


def test_clean_duties_forgive_a_jail_and_three_jails_ban_for_good():
    world = World(SILENT, VOTE, VOTE, jail_clear_normal_action_count=2)
    counts = []
    for script in (SILENT, VOTE, REJECT, SILENT, SILENT, VOTE, SILENT):
        world.peers[0].script = script
        world.settle(world.open())
        counts.append(world.jails()[0])
    assert counts == [1, 1, 0, 1, 2, 2, 3]
    assert world.names[0] not in world.announce().eligible
    assert not world.nodes[0].is_active
    with pytest.raises(Refused, match="not found"):
        bonds.unbond(world.hub, world.names[0], 1)


def test_an_excused_duty_clears_a_jail_too():
    world = World(REPORT, REPORT, REPORT)
    world.nodes[0].jail_count = 2
    world.settle(world.open())
    assert world.jails() == [1, 0, 0]


def challenged(script, **params):
    world = World(VOTE, VOTE, REJECT, script, script, script, challenge_open_bond=1000, **params)
    first = world.finish(world.assign())
    world.hub.fund("opener", 1000 + 3 * SLOT)
    with pytest.raises(Refused, match="max_total_debit"):
        world.chain.challenge(first.facts.task_id, opener="opener", max_debit=999 + 3 * SLOT)
    with pytest.raises(Refused, match="insufficient funds"):
        world.chain.challenge(first.facts.task_id, opener="pauper", max_debit=10**6)
    world.chain.challenge(first.facts.task_id, opener="opener", max_debit=10**6)()
    assert world.hub.accounts["opener"].balance == 0
    return world, world.settle(first)


@pytest.mark.parametrize(
    ("script", "outcome", "returned", "first_pay", "second_pay", "second_jails"),
    [
        (VOTE, "CONCURRED", 0, SLOT, SLOT, 0),
        (REJECT, "DIVERGED", 1000, 0, SLOT, 0),
        (UNSURE, "UNRESOLVED", 1000, SLOT, SLOT, 0),
        (REPORT, "UNRESOLVED", 1000 + 3 * SLOT, SLOT, 0, 0),
        (SILENT, "EXPIRED", 1000 + 3 * SLOT, SLOT, 0, 1),
        (Script(raises_hand=False), "UNAVAILABLE", 1000 + 3 * SLOT, SLOT, 0, 0),
    ],
)
def test_a_challenge_never_profits_its_opener(script, outcome, returned, first_pay, second_pay, second_jails):
    world, task = challenged(script)
    hub = world.hub
    assert (task.challenge_outcome, task.effective.number) == (outcome, 2 if outcome == "DIVERGED" else 1)
    assert (hub.accounts["opener"].balance, hub.earnings.get(world.names[0], 0)) == (returned, first_pay)
    assert getattr(hub.accounts.get(world.names[3]), "balance", 0) == second_pay
    assert world.names[3] not in hub.earnings
    assert world.jails() == [0] * 3 + [second_jails] * 3


def test_an_overturned_cluster_is_jailed_only_where_it_is_also_slashed():
    world, _ = challenged(REJECT, challenge_fault_slash_bps=100)
    assert world.jails() == [1, 1, 0, 0, 0, 0]
    assert world.nodes[0].bond == BOND - LIABILITY // 100
    assert world.hub.accounts["opener"].balance == 1000 + 3 * SLOT


def test_round_2s_whole_clock_is_fixed_when_it_opens():
    _, task = challenged(VOTE)
    second = task.rounds[2]
    heights = (
        second.clock.window_drawn,
        second.selected_height,
        second.commit_deadline,
        second.reveal_deadline,
    )
    assert [height - second.clock.opened for height in heights] == [1, 7, 37, 57]
    assert not set(second.selected) & set(task.rounds[1].selected)
