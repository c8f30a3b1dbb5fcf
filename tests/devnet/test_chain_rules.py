"""The chain's state machine, with no server in front of it."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.devnet import World, bundled_model, modelless_task
from verifier.devnet.chain import draws, duties, support
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rules import Conflict, Missing, Refused, TooEarly, Unauthorized, no_effect
from verifier.devnet.chain.state import Conduct
from verifier.devnet.peers import Ballot, Script, summary_for
from verifier.errors import BadInput
from verifier.protocol.judgment import Verdict, judge

PROFILE = bundled_model().profile
MODEL = PROFILE.model_id
FACTS = modelless_task().facts
VOTE, SILENT, REPORT, COMMIT = Script(), Script("silent"), Script("report"), Script("commit")
REJECT, UNSURE = Script(vote=Verdict.REJECT), Script(vote=Verdict.INCONCLUSIVE)


@pytest.mark.parametrize("verdict", Verdict)
def test_a_scripted_summary_gets_its_verdict(verdict):
    summary = summary_for(verdict, PROFILE, 40)
    assert judge(summary, PROFILE.metrics, PROFILE.verification_thresholds) == verdict


def test_reveal_begins_early_only_when_all_have_committed():
    world = World(VOTE, VOTE, Script(delay=6))
    round_ = world.finish(world.open())
    assert round_.reveal_height == round_.selected_height + 7
    assert round_.reveal_deadline == round_.reveal_height + 10
    assert round_.closed_height == round_.reveal_height + 1

    world.peers[2].script = SILENT
    round_ = world.finish(world.open())
    assert round_.reveal_height == round_.commit_deadline == round_.selected_height + 20
    assert round_.closed_height == round_.reveal_deadline


@pytest.mark.parametrize(
    ("script", "conduct"),
    [
        (Script(delay=19), Conduct.REVEALED),
        (Script(delay=20), Conduct.MISSED),
        (Script(reveal_delay=9), Conduct.REVEALED),
        (Script(reveal_delay=10), Conduct.MISSED),
    ],
)
def test_a_message_included_at_its_deadline_counts_and_a_block_later_does_not(script, conduct):
    world = World(script, VOTE, VOTE)
    round_ = world.finish(world.open())
    world.step(2)
    assert round_.conduct(world.names[0]) == conduct


def test_an_identical_repeat_does_nothing_and_a_different_one_conflicts():
    world = World(SILENT, VOTE, VOTE)
    round_ = world.open()
    ballot = world.ballot(round_)
    for make in (ballot.commit, ballot.reveal):
        message = make()
        world.include(message)
        assert duties.accept_message(world.chain, message) is no_effect
        with pytest.raises(Conflict):
            duties.accept_message(world.chain, world.resign(message, expiry_height=999))
    assert round_.verdict == "PASS"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"chain_id": "another"}, "chain_id"),
        ({"expiry_height": 1}, "expired"),
        ({"service_authorization_nonce": 2}, "nonce"),
        ({"commit_hash": bytes(32)}, "zero"),
        ({"verify_round": 2}, "round 2 not found"),
        ({"task_id": bytes(32)}, "not found"),
    ],
)
def test_a_bad_commit_is_refused(changes, reason):
    world = World(SILENT, VOTE, VOTE)
    commit = world.resign(world.ballot(world.open()).commit(), **changes)
    with pytest.raises(Refused, match=reason):
        duties.accept_commit(world.chain, commit)


def test_only_a_selected_operators_service_key_can_commit():
    world = World(SILENT, VOTE, VOTE, SILENT)
    round_ = world.assign()
    by_operator_key = world.ballot(round_).commit().signed_with(world.peers[0].operator.operator_key)
    for commit in (by_operator_key, world.ballot(round_, 3).commit()):
        with pytest.raises(Unauthorized):
            duties.accept_commit(world.chain, commit)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"salt": b"s" * 32}, "does not open"),
        ({"verifier_value_root": b"r" * 32}, "does not open"),
        ({"generation_params_digest": b"g" * 32}, "generation_params_digest"),
        ({"metric_leaf_count": 39}, "leaf count"),
        ({"metric_summary": summary_for(Verdict.PASS, PROFILE, 39)}, "leaf count"),
        (
            {"metric_summary": summary_for(Verdict.PASS, PROFILE, 40).replace(union_js_p99_fp_1e6=None)},
            "absent",
        ),
        ({"metric_root": bytes(32)}, "zero"),
        ({"expiry_height": 2}, "expired"),
    ],
)
def test_a_bad_reveal_is_refused(changes, reason):
    world = World(SILENT, COMMIT, COMMIT)
    ballot = world.ballot(world.open())
    world.include(ballot.commit())
    with pytest.raises(Refused, match=reason):
        duties.accept_reveal(world.chain, world.resign(ballot.reveal(), **changes))


def test_a_reveal_needs_the_reveal_phase_and_a_commit():
    world = World(SILENT, COMMIT, COMMIT)
    round_ = world.open()
    with pytest.raises(TooEarly):
        duties.accept_reveal(world.chain, world.ballot(round_).reveal())
    world.step_to(round_.commit_deadline)
    with pytest.raises(Refused, match="commit is required"):
        duties.accept_reveal(world.chain, world.ballot(round_).reveal())


def report(world, round_, place, bitmap):
    sender = world.peers[place].operator.service_key.address
    return duties.accept_report(world.chain, round_.facts.task_id, 1, bitmap, sender)


def test_a_report_is_well_formed_final_and_sent_by_the_service_key():
    world = World(SILENT, SILENT, SILENT)
    round_ = world.open()
    for bitmap in (b"", b"\x00", b"\x08", b"\x07\x00"):
        with pytest.raises(Refused, match="bitmap"):
            report(world, round_, 0, bitmap)
    with pytest.raises(Unauthorized):
        duties.accept_report(world.chain, round_.facts.task_id, 1, b"\x07", world.names[0])
    report(world, round_, 0, b"\x03")()
    assert report(world, round_, 0, b"\x03") is no_effect
    with pytest.raises(Conflict):
        report(world, round_, 0, b"\x07")
    world.include(world.ballot(round_, 2).commit())
    with pytest.raises(Refused, match="already committed"):
        report(world, round_, 2, b"\x07")
    world.finish(round_)
    with pytest.raises(Refused, match="deadline"):
        report(world, round_, 1, b"\x07")


def test_selection_follows_the_windows_and_takes_only_raised_hands():
    world = World(VOTE, VOTE, VOTE, Script(raises_hand=False))
    round_ = world.announce()
    opened = world.chain.height
    assert round_.window is None
    world.step_to(opened + 21)
    assert set(round_.window) == set(world.names) and not round_.selected
    world.step()
    assert set(round_.selected) == set(world.names[:3])


def test_a_round_with_too_few_hands_fails_at_the_assignment_deadline_and_blames_nobody():
    world = World(VOTE, VOTE, Script(raises_hand=False))
    round_ = world.finish(world.announce())
    assert (round_.verdict, round_.closed_height) == ("VERIFY_UNAVAILABLE", round_.clock.opened + 60)
    world.settle(round_)
    assert world.jails() == [0, 0, 0]


def test_a_handraise_must_fit_its_window_and_its_task():
    world = World(*[Script(raises_hand=False)] * 5)
    round_ = world.announce()
    with pytest.raises(TooEarly):
        duties.accept_handraise(world.chain, world.ballot(round_).handraise(world.chain))
    world.step()
    inside, outside = (
        [peer for peer in world.peers if (peer.address in round_.window) == wanted]
        for wanted in (True, False)
    )
    assert (len(inside), len(outside)) == (4, 1)
    with pytest.raises(Unauthorized, match="window"):
        duties.accept_handraise(world.chain, Ballot(round_, outside[0].operator).handraise(world.chain))
    hand = Ballot(round_, inside[0].operator).handraise(world.chain)
    for changes in ({"output_hash": b"o" * 32}, {"member": hand.member.replace(slot_version=2)}):
        with pytest.raises(Refused, match="does not match"):
            duties.accept_handraise(
                world.chain, hand.replace(**changes).signed_with(inside[0].operator.service_key)
            )
    world.step_to(round_.clock.proposal_close)
    duties.accept_handraise(world.chain, hand, "b")()
    assert (round_.hands, round_.attesters) == ([inside[0].address], {"b"})
    world.step()
    with pytest.raises(Refused, match="closed"):
        duties.accept_handraise(world.chain, hand)


def test_only_a_new_hand_makes_its_builder_an_attester():
    world = World(*[Script(raises_hand=False)] * 3)
    round_ = world.announce()
    world.step()
    hand = world.ballot(round_).handraise(world.chain)
    duties.accept_handraise(world.chain, hand, "b")()
    assert duties.accept_handraise(world.chain, hand, "c") is no_effect
    with pytest.raises(Unauthorized, match="Task Builder"):
        duties.accept_handraise(world.chain, world.ballot(round_, 1).handraise(world.chain), "d")
    assert round_.attesters == {"b"}


def test_nobody_is_selected_if_one_of_those_drawn_has_become_ineligible():
    world = World(VOTE, VOTE, VOTE)
    round_ = world.announce()
    world.step(2)
    assert len(round_.hands) == 3
    world.nodes[0].lower_bond(10**9)
    assert not world.finish(round_).selected
    assert [(node.hands, node.liabilities) for node in world.nodes] == [(set(), {})] * 3


def test_a_task_keeps_the_parameters_builders_and_pool_that_it_was_recorded_with():
    world = World(SILENT, SILENT, SILENT)
    round_ = world.announce(dispatcher=1, receipt_delay=3)
    world.hub.params = replace(world.hub.params, commit_window_blocks=99)
    world.hub.departed = frozenset("b")
    latecomer = world.add(VOTE)
    with pytest.raises(Missing):
        world.chain.round(round_.facts.task_id, 1)
    world.step_to(round_.clock.selection)
    assert round_.builders == ("b", "c", "a") and latecomer.address not in round_.eligible
    assert round_.commit_deadline == round_.terms.record_height + 3 + 22 + 20
    later = world.open()
    assert (later.builders, later.commit_deadline - later.selected_height) == (("a", "c"), 99)
    assert latecomer.address in later.eligible


@pytest.mark.parametrize(
    ("bond", "jailings", "expected"),
    [
        (10**6, 0, 866_666),
        (3 * 10**6, 0, 10**6),
        (10**12, 0, 10**6),
        (3 * 10**6, 1, 500_000),
        (10**6, 2, 216_666),
    ],
)
def test_a_hands_weight_follows_its_stake_and_halves_with_each_jailing(bond, jailings, expected):
    world = World()
    node = world.hub.nodes[world.add(VOTE, bond).address]
    node.jail_count = jailings
    assert draws.weight(world.hub, node) == expected


def test_the_worker_and_nodes_without_bond_or_support_are_not_eligible():
    world = World(VOTE, VOTE, VOTE)
    world.add(VOTE, bond=999_999)
    support.declare(world.hub, world.names[1], MODEL, inference=True, verification=False)()
    assert world.announce(FACTS.replace(worker_address=world.names[0])).eligible == [world.names[2]]


def test_a_jailed_node_is_drawn_less_often():
    world = World(*[SILENT] * 6, commit_window_blocks=10_000, objective_forgery_slash_bps=1)
    world.hub.nodes[world.names[0]].jail_count = 2
    drawn = Counter(name for _ in range(300) for name in world.announce(verifiers=()).selected)
    assert 2 * drawn[world.names[0]] < min(drawn[name] for name in world.names[1:])


def test_a_challenge_needs_a_verdict_an_open_window_and_new_verifiers():
    world = World(VOTE, VOTE, VOTE)
    round_ = world.open()
    with pytest.raises(Refused, match="PASS or FAIL"):
        world.chain.challenge(round_.facts.task_id)
    with pytest.raises(Refused, match="already had a part"):
        world.chain.challenge(world.finish(round_).facts.task_id, world.names)
    world.step(6)
    with pytest.raises(Refused, match="window has closed"):
        world.chain.challenge(round_.facts.task_id)


@given(
    st.lists(
        st.builds(
            Script,
            st.sampled_from(["vote", "commit", "report", "silent"]),
            st.sampled_from(Verdict),
            st.integers(0, 22),
            st.integers(0, 12),
        ),
        min_size=3,
        max_size=3,
    )
)
def test_every_duty_is_counted_once_and_leaves_nothing_behind(scripts):
    world = World(*scripts, max_evidence_retention_blocks=3, task_terminal_summary_retention_blocks=3)
    world.open()
    world.step(60)
    for name, node in world.hub.nodes.items():
        totals = world.ledger.totals[name]
        assert totals.revealed + totals.reported + totals.stranded + totals.missed == totals.selected == 1
        assert (node.jail_count, node.liabilities, node.open_duties) == (totals.faults, {}, {})
    assert not world.chain.tasks and not world.ledger.duties


def test_memory_does_not_grow_with_finished_tasks():
    world = World(*[REPORT] * 3, max_evidence_retention_blocks=5, task_terminal_summary_retention_blocks=5)
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        for _ in range(200):
            world.assign()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 200 * 100  # a Task that is kept takes several thousand bytes


@pytest.mark.parametrize("setting", [{"commit_window_blocks": 0}, {"verify_open_deadline_blocks": 22}])
def test_impossible_parameters_are_refused_by_name(setting):
    with pytest.raises(BadInput, match=next(iter(setting))):
        Params(**setting)
